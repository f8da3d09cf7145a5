"""What a steering sweep returns."""

from dataclasses import dataclass
from typing import Literal

from graphs import Component, Prediction

Side = Literal["query", "key", "value", "residual"]


@dataclass(frozen=True)
class AttentionChange:
    head: str
    query: int
    key: int
    before: float
    after: float
    score_before: float
    score_after: float


@dataclass(frozen=True)
class SteeredRun:
    scale: float
    probability: float  # of the graph's first target
    control: float  # the median of `controls`
    controls: list[float]  # that probability with random dictionary directions of the same norm
    logit: float  # that target's, less the mean or the graph's `against`
    top: list[Prediction]
    attention: list[AttentionChange]


@dataclass(frozen=True)
class Sweep:
    side: Side
    nodes: list[Component]
    heads: list[str]
    freeze_others: bool
    target: Prediction  # with its probability in the unmodified model
    runs: list[SteeredRun]
