"""Means over some prompts and ratios of such means, each with its standard error."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from attribution.analysis.tasks.cases import Case
from attribution.analysis.tasks.sums import Key, Sums
from graphs.schema.softmax import Floats

WithError = tuple[float | None, float | None]  # a value and its standard error

_LEAST_WHOLE = 1e-9


def count_independent(cases: Sequence[Case]) -> int:
    """Rows of the same two prompts, whichever of them is the twin, tell little more than one of them does."""
    return len({frozenset(tuple(ids[: case.length]) for ids in (case.tokens, case.twin)) for case in cases})


class Sample:
    """The prompts that have added to some tables, each through `Sums.of`. A `cell` indexes an entry."""

    def __init__(self, sums: Sums, cases: Sequence[Case]) -> None:
        self.sums = sums
        self.n = len(cases)
        self._n_independent = count_independent(cases)

    def mean(self, name: str, key: Key = (), cell: Any = ()) -> tuple[float, float | None]:
        errors = self.standard_errors(name, key, cell)
        return float(self.sums[name][key][cell]) / self.n, None if errors is None else float(errors)

    def standard_errors(self, name: str, key: Key = (), cell: Any = ()) -> Floats | None:
        degrees = self._n_independent - 1
        return np.sqrt(self._scatter(name, key, cell) / self.n / degrees) if degrees else None

    def spread(self, name: str, key: Key = (), cell: Any = ()) -> float:
        """The standard deviation over the prompts."""
        return math.sqrt(self._scatter(name, key, cell) / max(self.n - 1, 1))

    def ratio(self, name: str, key: Key) -> WithError:
        """From a table of `ratio_moments`."""
        return _ratio(self.sums[name][key], self._n_independent)

    def _scatter(self, name: str, key: Key, cell: Any) -> Any:
        total, squares = (self.sums[table][key][cell] for table in (name, f"{name}, squared"))
        return np.maximum(squares - total**2 / self.n, 0)


def ratio_moments(part: Floats, whole: Floats) -> Floats:
    """What some prompts add to the sums that `Sample.ratio` takes."""
    return np.stack([np.ones_like(part), part, whole, part * part, part * whole, whole * whole]).sum(1)


def ratio_of(part: Floats, whole: Floats | None = None, n_independent: int | None = None) -> WithError:
    """From each prompt's own values. With no `whole`, it is the mean."""
    return _ratio(
        ratio_moments(part, np.ones_like(part) if whole is None else whole), n_independent or len(part)
    )


def _ratio(moments: Floats, n_independent: int) -> WithError:
    """The ratio of two means, and its standard error by the delta method."""
    n, part, whole, part_squared, product, whole_squared = moments.tolist()
    if abs(whole) < _LEAST_WHOLE * n:
        return None, None
    value = part / whole
    scatter = max(0.0, part_squared - 2 * value * product + value**2 * whole_squared)
    return value, math.sqrt(scatter * n / (n_independent - 1)) / abs(whole) if n_independent > 1 else None
