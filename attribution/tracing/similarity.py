"""How alike two heads' reasons for attending are."""

from collections.abc import Sequence
from functools import cache
from itertools import combinations_with_replacement

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from attribution.engine.components import Components
from graphs.schema.kinds import Kind
from graphs.schema.softmax import Floats


def term_cosines(sides: Sequence[tuple[Components, Components]], matrices: Sequence[Floats]) -> Floats:
    """The cosines between matrices as forms `sum_ij term[i, j] u_i v_j^T`, with unit vectors `u` and `v`.

    So heads of different layers compare, though their components differ. The key's bias, which every key has,
    is left out. Where a key is otherwise one component, a cosine would be a mere sign, and is NaN.
    """

    @cache
    def units(side: Components) -> Tensor:
        return normalize(side.vectors().cpu(), dim=1)

    @cache
    def overlap(first: Components, second: Components) -> Tensor:
        return units(first) @ units(second).T

    forms = [
        (queries, keys, (torch.from_numpy(values) * (keys.kind != Kind.BIAS).cpu()).to(keys.directions.dtype))
        for (queries, keys), values in zip(sides, matrices, strict=True)
    ]
    products = np.zeros((len(forms), len(forms)))
    for (i, (q1, k1, first)), (j, (q2, k2, second)) in combinations_with_replacement(enumerate(forms), 2):
        products[i, j] = products[j, i] = float((overlap(q1, q2) @ second * (first @ overlap(k1, k2))).sum())
    norms = np.sqrt(products.diagonal().clip(np.finfo(np.float32).tiny))
    cosines = (products / np.outer(norms, norms)).clip(-1, 1)
    undivided = [len(keys) < 3 for _, keys in sides]
    cosines[undivided] = np.nan
    cosines[:, undivided] = np.nan
    np.fill_diagonal(cosines, 1)
    return cosines
