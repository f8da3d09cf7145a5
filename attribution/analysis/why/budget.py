"""How many changed prompts each step may run. A cost is a number of tokens that go through the model."""

from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeVar

Item = TypeVar("Item")


class Allowances(NamedTuple):
    twins: float
    patching: float
    rules: float
    checks: float

    @classmethod
    def of(cls, n_tokens: int) -> "Allowances":
        """They grow more slowly than the prompt, so a long one gets fewer passes' worth than a short one."""
        return cls(*(share * n_tokens ** (2 / 3) for share in (130, 60, 130, 80)))


def affordable(items: Iterable[Item], cost: Callable[[Item], float], allowance: float) -> list[Item]:
    """The first, and then in order each that what is left of the allowance pays for."""
    found: list[Item] = []
    for item in items:
        if cost(item) <= allowance or not found:
            found.append(item)
            allowance -= cost(item)
    return found
