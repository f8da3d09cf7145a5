"""What a verification returns."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from graphs.schema.frames import ShownAsTables
from graphs.schema.tables import Floats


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


_FEWEST = 3


def agreement(
    predictor: str, over: str, predicted: ArrayLike, measured: ArrayLike, signed: bool = True
) -> Agreement:
    from scipy import stats  # slow to import

    x = np.asarray(predicted, dtype=float)
    y = np.asarray(measured, dtype=float)
    if len(x) < _FEWEST or not (np.ptp(np.abs(x)) and np.ptp(np.abs(y))):
        return Agreement(predictor, over, len(x), None, None, None, None)
    sizes = float(stats.spearmanr(np.abs(x), np.abs(y)).statistic)
    if not signed:
        return Agreement(predictor, over, len(x), sizes, None, None, None)
    spearman, pearson = (float(test(x, y).statistic) for test in (stats.spearmanr, stats.pearsonr))
    return Agreement(predictor, over, len(x), sizes, spearman, pearson, float(x @ y / (x @ x)))


def relative(errors: ArrayLike, sizes: ArrayLike) -> Floats:
    return np.asarray(errors, dtype=float) / np.maximum(sizes, np.finfo(np.float32).tiny)


def check(name: str, errors: ArrayLike, limit: float) -> Check:
    errors = np.nan_to_num(np.abs(np.asarray(errors, dtype=float)), nan=np.finfo(float).max)
    worst = float(errors.max(initial=0))
    return Check(name, errors.size, worst, limit, worst <= limit)
