"""How alike two heads' reasons for attending are."""

from itertools import combinations_with_replacement

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from attribution.engine.activations import Activations
from graphs import TermMatrix
from graphs.attention.softmax import Floats
from graphs.names import Kind, Triple


def term_cosines(run: Activations, matrices: dict[Triple, TermMatrix]) -> Floats:
    """Between the matrices as forms on the residual, `sum_ij term[i, j] u_i v_j^T` with unit `u` and `v`.

    So heads of different layers compare, though their features differ. The key's bias, which every key has,
    is left out. Where a key is otherwise one component, a cosine would be a mere sign, and is NaN.
    """
    places = {(head.layer, position) for head, *positions in matrices for position in positions}
    components = {(layer, position): run.components(layer).at(position) for layer, position in places}
    units = {place: normalize(own.vectors().cpu(), dim=1) for place, own in components.items()}
    overlaps: dict[tuple[tuple[int, int], tuple[int, int]], Tensor] = {}

    def overlap(first: tuple[int, int], second: tuple[int, int]) -> Tensor:
        if (first, second) not in overlaps:
            overlaps[first, second] = units[first] @ units[second].T
        return overlaps[first, second]

    forms = []
    for (head, query, key), matrix in matrices.items():
        values = torch.from_numpy(matrix.values) * (components[head.layer, key].kind != Kind.BIAS).cpu()
        forms.append(((head.layer, query), (head.layer, key), values.to(run.model.dtype)))
    products = np.zeros((len(forms), len(forms)))
    for (i, (q1, k1, first)), (j, (q2, k2, second)) in combinations_with_replacement(enumerate(forms), 2):
        products[i, j] = products[j, i] = float((overlap(q1, q2) @ second * (first @ overlap(k1, k2))).sum())
    norms = np.sqrt(products.diagonal().clip(np.finfo(np.float32).tiny))
    cosines = (products / np.outer(norms, norms)).clip(-1, 1)
    whole = [len(matrix.keys) < 3 for matrix in matrices.values()]
    cosines[whole], cosines[:, whole] = np.nan, np.nan
    np.fill_diagonal(cosines, 1)
    return cosines
