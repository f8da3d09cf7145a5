"""What a verification returns."""

from dataclasses import dataclass

from graphs.schema.frames import ShownAsTables


@dataclass(frozen=True)
class Check:
    """One kind of sum against the pass of transformers' own model, or of number against a new trace."""

    name: str
    count: int
    worst: float  # relative to the sizes summed; for attention and probabilities, absolute
    limit: float
    passed: bool


@dataclass(frozen=True)
class Agreement:
    """Predictions against measurements. A figure is `None` where there is too little to compute it from."""

    predictor: str  # effect, frozen_effect or influence; for edges, decoder or encoder
    over: str  # what was ablated, or what of the edges' targets was measured
    count: int
    spearman_of_sizes: float | None
    spearman: float | None  # signed, as are the next two; influence has no sign
    pearson: float | None
    slope: float | None  # of measured on predicted, through zero: below 1, the prediction is too large


@dataclass(frozen=True)
class Ablation:
    node: str
    kept: bool  # it is in the graph
    effect: float
    measured: float  # how much the target falls without the node


@dataclass(frozen=True)
class Verification(ShownAsTables):
    passed: bool  # every check of the sums did
    sums: list[Check]
    nodes: list[Agreement]
    edges: list[Agreement]
    ablations: list[Ablation]
