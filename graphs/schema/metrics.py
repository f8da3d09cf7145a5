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
