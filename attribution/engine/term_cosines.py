"""How alike the term matrices of different heads are."""

from collections.abc import Sequence
from functools import cache
from itertools import combinations_with_replacement

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from attribution.engine.components import Components
from attribution.models.transfers import fetched
from graphs.schema.kinds import Kind
from graphs.schema.softmax import Floats


def term_cosines(sides: Sequence[tuple[Components, Components]], matrices: Sequence[Floats]) -> Floats:
    """The cosines between matrices as forms `sum_ij term[i, j] u_i v_j^T`, with unit vectors `u` and `v`.

    So heads of different layers compare, though their components differ. The key's bias, which every key has,
    is left out. Where a key is otherwise one component, a cosine would be a mere sign, and is NaN.
    """

    @cache
    def units(side: Components) -> Tensor:
        return normalize(side.vectors(), dim=1)

    @cache
    def overlap(first: Components, second: Components) -> Tensor:
        return units(first) @ units(second).T

    forms = [
        (queries, keys, torch.from_numpy(values).to(keys.directions) * (keys.kind != Kind.BIAS))
        for (queries, keys), values in zip(sides, matrices, strict=True)
    ]
    found = [
        (overlap(q1, q2) @ second * (first @ overlap(k1, k2))).sum()
        for (q1, k1, first), (q2, k2, second) in combinations_with_replacement(forms, 2)
    ]
    products = np.zeros((len(forms), len(forms)))
    upper = np.triu_indices(len(forms))
    products[upper] = products.T[upper] = list(map(float, fetched(found)))
    norms = np.sqrt(products.diagonal().clip(np.finfo(np.float32).tiny))
    cosines = (products / np.outer(norms, norms)).clip(-1, 1)
    undivided = [len(keys) < 3 for _, keys in sides]
    cosines[undivided] = np.nan
    cosines[:, undivided] = np.nan
    np.fill_diagonal(cosines, 1)
    return cosines
