"""A metric: one number made from the logits, which a graph or a task explains."""

from dataclasses import dataclass, field
from typing import Literal

Measure = Literal["logit", "log-probability", "probability"]


@dataclass(frozen=True)
class Metric:
    """A weighted sum over tokens, or a record of the Python function that stood in its place."""

    measure: Measure | Literal["function"]
    description: str
    tokens: list[int] = field(default_factory=list)
    weights: list[float] = field(default_factory=list)
    signature: str = ""  # a function's value on fixed logits, by which it is known again
    # For an answer of several tokens, which are fed in turn: how many are fed before each token is read.
    offsets: list[int] = field(default_factory=list)

    @property
    def span(self) -> int:
        """How many positions it covers: the prompt's last, and those of the tokens that are fed."""
        return 1 + max(self.offsets, default=0)

    def by_offset(self) -> dict[int, "Metric"]:
        """Its part at each position that has one."""
        if not self.offsets:
            return {0: self}
        parts = {offset: Metric(self.measure, self.description) for offset in sorted(self.offsets)}
        for offset, token, weight in zip(self.offsets, self.tokens, self.weights, strict=True):
            parts[offset].tokens.append(token)
            parts[offset].weights.append(weight)
        return parts
