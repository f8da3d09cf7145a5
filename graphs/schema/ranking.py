"""The one way in which anything is ranked: by size, with ties in their own order."""

import numpy as np
from numpy.typing import NDArray


def check_top(top: int | None) -> None:
    if top is not None and top < 0:
        raise ValueError(f"top is {top}: ask for zero or more rows")


def largest(values: NDArray[np.floating], top: int | None) -> NDArray[np.intp]:
    """The indices of the `top` values of largest size, or of all."""
    check_top(top)
    return np.argsort(-np.abs(values), kind="stable")[:top]
