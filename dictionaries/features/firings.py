"""Where features fire in some text, and ranking things within each feature."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]


@dataclass(frozen=True)
class Firings:
    """Every nonzero activation, in order of row and then feature."""

    row: Ints
    feature: Ints
    value: NDArray[np.float32]
    width: int

    def __getitem__(self, chosen: NDArray[np.bool_]) -> "Firings":
        return Firings(self.row[chosen], self.feature[chosen], self.value[chosen], self.width)


def ranked(group: Ints, size: NDArray[np.floating], n_groups: int) -> tuple[Ints, Ints]:
    """An order by group and then by falling size, and where each group starts in it."""
    # A positive float's bits sort as it does, so one sort of integers does both.
    order = np.argsort((group << 32) - size.astype(np.float32).view(np.int32))
    return order, np.searchsorted(group[order], np.arange(n_groups + 1))


def pick(order: Ints, starts: Ints, ranks: Ints) -> Ints:
    """For each group, the entries at `ranks` of its order, or -1 past its end."""
    places = starts[:-1, None] + ranks
    return np.append(order, -1)[np.where(places < starts[1:, None], places, len(order))]


def sums_by_value(
    feature: Ints, value: Ints, size: NDArray[np.floating]
) -> tuple[Ints, Ints, NDArray[np.float64]]:
    """The distinct pairs of a feature and a value, such as a token, each with its summed size."""
    from scipy.sparse import coo_array  # slow to import, and a trace never needs it

    shape = (int(feature.max(initial=0)) + 1, int(value.max(initial=0)) + 1)
    summed = coo_array((size.astype(np.float64), (feature, value)), shape=shape).tocsr().tocoo()
    return summed.row.astype(np.int64), summed.col.astype(np.int64), summed.data
