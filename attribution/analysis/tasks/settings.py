"""What a user asks of a task besides its prompts, checked before any is run."""

from collections.abc import Iterable
from dataclasses import dataclass

from attribution.inputs import limits
from attribution.inputs.arguments import listed
from attribution.models.model import Model
from graphs.schema.names import whole_number


@dataclass(frozen=True)
class Settings:
    steps: int | None
    leading: int
    sizes: tuple[int, ...]  # of the circuits of heads on the curve
    held_out: float
    seed: int


def checked_settings(
    model: Model, steps: int | None, leading: int, sizes: Iterable[int] | None, held_out: float, seed: int
) -> Settings:
    n_heads = model.n_layers * model.n_heads
    if not n_heads:
        raise ValueError(f"{model.name or 'the model'} has no heads for a task to rank: use another")
    if not 0 <= whole_number(leading, "a number of leading heads") <= limits.LEADING_HEADS:
        raise ValueError(f"leading is {leading}: give from 0 to {limits.LEADING_HEADS} heads")
    if not (isinstance(held_out, int | float) and 0 <= held_out < 1):
        raise ValueError(f"held_out is {held_out!r}: give a share of the prompts, from 0 to below 1")
    counts = _usual_sizes(n_heads)
    if sizes is not None:
        counts = [whole_number(size, "a size") for size in listed(sizes, "sizes", limits.SIZES)]
    if odd := [count for count in counts if not 0 <= count <= n_heads]:
        raise ValueError(f"a circuit cannot have {odd[0]} heads: give sizes from 0 to {n_heads}")
    ascending = tuple(sorted(set(counts)))
    return Settings(
        steps, min(int(leading), n_heads), ascending, float(held_out), whole_number(seed, "a seed")
    )


def _usual_sizes(n_heads: int) -> list[int]:
    """Each is the sum of the two before, so they are evenly spaced on a logarithmic axis."""
    sizes = [0, 1, 2, 4]
    while sizes[-1] < n_heads:
        sizes.append(sizes[-1] + sizes[-2])
    return [size for size in sizes if size < 0.75 * n_heads] + [n_heads]
