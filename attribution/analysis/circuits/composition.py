"""How much of what one head writes a later head's query, key or value reads."""

from itertools import product

import torch
from jaxtyping import Float
from torch import Tensor

from attribution.analysis.circuits.factored import triangle
from attribution.analysis.circuits.results import Composition
from attribution.analysis.circuits.weights import Weights, reading, writing
from graphs.schema.names import Head

KINDS = ("q", "k", "v")


def _reduced(
    outer: Float[Tensor, "head d_model d_head"], inner: Float[Tensor, "head d_head d_model"]
) -> Tensor:
    """`d_head` rows that stand for `outer @ inner` in any Frobenius norm, with a norm of 1."""
    rows = triangle(outer).to(inner.dtype).to(inner.device) @ inner
    return rows / rows.norm(dim=(1, 2), keepdim=True).clamp(min=torch.finfo(rows.dtype).tiny)


def composition(weights: Weights, kind: str, distance: int) -> list[Composition]:
    """`|W_OV W| / (|W_OV| |W|)`, less what it is for two heads whose subspaces lie at random."""
    if kind not in KINDS:
        raise ValueError(f"the kind is {kind!r}: choose one of {', '.join(KINDS)}")
    weights.check_distance(distance)
    model = weights.model
    writers = list[Tensor]()
    found = []
    baseline = (model.d_model - model.centred) ** -0.5  # the root mean square over all rotations of one
    for layer, block in enumerate(weights.blocks):
        query = reading(block, "query", distance)
        key = reading(block, "key", distance)
        value = reading(block, "value")
        other, reads = {"q": (key, query), "k": (query, key), "v": (writing(block).mT, value)}[kind]
        readers = _reduced(other, reads.mT)
        for earlier, written in enumerate(writers):
            products = (written.flatten(0, 1) @ readers.flatten(0, 1).T).view(
                *written.shape[:2], *readers.shape[:2]
            )
            scores = (products.square().sum((1, 3)).sqrt() - baseline).tolist()
            for source, target in product(range(model.n_heads), repeat=2):
                names = str(Head(earlier, source)), str(Head(layer, target))
                found.append(Composition(*names, scores[source][target], [earlier, layer], [source, target]))
        writers.append(_reduced(value, writing(block)))
    return sorted(found, key=lambda pair: -pair.score)
