"""A term matrix as a few products of a query group and a key group: its singular value decomposition."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from graphs.schema.components import Component, feature_pairs
from graphs.schema.frames import ShownAsTables

_LISTED_SHARE = 0.9  # of a group's squared weights
_MOST_MEMBERS = 6


@dataclass(frozen=True)
class Member:
    component: Component
    weight: float  # a whole group's weights have unit length


@dataclass(frozen=True)
class Factor:
    """It gives a pair the term `strength * query weight * key weight`. The largest members are listed."""

    share: float  # of the sum of squared terms
    strength: float
    value: float  # the sum of its terms, unlisted members' included
    queries: list[Member]
    keys: list[Member]


@dataclass(frozen=True)
class Factors(ShownAsTables):
    effective_rank: float  # exp of the entropy of all factors' shares: r for r equal factors
    factors: list[Factor]
    remainder: float  # with the factors' values, it adds up to the whole matrix


def factorised(
    queries: Sequence[Component],
    keys: Sequence[Component],
    values: NDArray[np.float64],
    share: float,
    features_only: bool,
) -> Factors:
    if not 0 < share <= 1:
        raise ValueError(f"the share to explain is {share}: give a number above 0, up to 1")
    total = float(values.sum())
    if features_only:
        values = values * feature_pairs(queries, keys)
    if not values.any():
        return Factors(0.0, [], total)
    left, strengths, right = np.linalg.svd(values, full_matrices=False)
    shares = strengths**2 / (strengths**2).sum()
    shares = shares[shares > np.finfo(float).eps]
    factors = []
    for i in range(_enough(shares, share)):
        sign = np.sign(left[np.abs(left[:, i]).argmax(), i])  # the first query member counts as positive
        value = strengths[i] * left[:, i].sum() * right[i].sum()
        groups = _members(queries, sign * left[:, i]), _members(keys, sign * right[i])
        factors.append(Factor(float(shares[i]), float(strengths[i]), float(value), *groups))
    return Factors(float(np.exp(-shares @ np.log(shares))), factors, total - sum(f.value for f in factors))


def _enough(descending: NDArray[np.float64], share: float) -> int:
    return min(len(descending), int(np.searchsorted(descending.cumsum(), share)) + 1)


def _members(components: Sequence[Component], weights: NDArray[np.float64]) -> list[Member]:
    order = np.argsort(-np.abs(weights), kind="stable")
    listed = order[: min(_MOST_MEMBERS, _enough(weights[order] ** 2, _LISTED_SHARE))]
    return [Member(components[i], float(weights[i])) for i in listed]
