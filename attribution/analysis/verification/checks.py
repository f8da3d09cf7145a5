"""From errors to a verdict. A NaN never passes."""

import numpy as np
from numpy.typing import ArrayLike

from attribution.analysis.verification.results import Check
from graphs.schema.tables import Floats


def relative(errors: ArrayLike, sizes: ArrayLike) -> Floats:
    return np.asarray(errors, dtype=float) / np.maximum(sizes, np.finfo(np.float32).tiny)


def check(name: str, errors: ArrayLike, limit: float) -> Check:
    errors = np.nan_to_num(np.abs(np.asarray(errors, dtype=float)), nan=np.finfo(float).max)
    worst = float(errors.max(initial=0))
    return Check(name, errors.size, worst, limit, worst <= limit)
