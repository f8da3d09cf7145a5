"""How well predictions match measurements."""

import numpy as np
from numpy.typing import ArrayLike

from attribution.analysis.verification.results import Agreement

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
