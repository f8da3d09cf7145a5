"""The one way in which anything is ranked: by size, with ties in their own order."""

import numpy as np
from numpy.typing import NDArray

_FEW = 8


def check_top(top: int | None) -> None:
    if top is not None and top < 0:
        raise ValueError(f"top is {top}: ask for zero or more rows")


def largest(values: NDArray[np.floating], top: int | None) -> NDArray[np.intp]:
    """The indices of the `top` values of largest size, or of all."""
    check_top(top)
    sizes = -np.abs(values)
    if top and sizes.ndim == 1 and len(sizes) > _FEW * top:  # only those that can be among them are sorted
        rows = np.flatnonzero(~(sizes > np.partition(sizes, top - 1)[top - 1]))
        return rows[np.argsort(sizes[rows], kind="stable")[:top]]
    return np.argsort(sizes, kind="stable")[:top]
