"""Telling content from position in a rotary model, where a term depends on the distance to its key."""

import warnings

import torch

from attribution.analysis.heads.results import DistanceProfile, TermByDistance
from attribution.engine.qk import QKSide
from attribution.models.model import Model
from attribution.tracing.terms import QKTerms
from graphs.schema.names import Triple
from graphs.schema.terms import TermMatrix

_FARTHEST = 32


def by_distance(
    model: Model,
    terms: QKTerms,
    triple: Triple,
    shown: TermMatrix,
    top: int,
    farthest: int | None,
    features_only: bool,
) -> DistanceProfile:
    """`shown` is the key's matrix, or its contrast with rivals. Only the key moves, and they stay."""
    head, query, key = triple
    attention = model.transformer.blocks[head.layer].attention
    n = len(terms.forward.span)
    if not attention.is_rotary:
        raise ValueError(
            f"{model.name or 'the model'} has no rotary embeddings, so its terms do not depend on distance: "
            "position shows in L0:position, and in what was computed from it"
        )
    limit = model.n_visible(head.layer) - 1
    if farthest is None:
        farthest = min(limit, max(query - key, _FARTHEST))
    if not 1 <= farthest <= limit:
        raise ValueError(
            f"head {head} sees distances up to {limit}, and not {farthest}: choose one from 1 up"
        )
    turns = attention.rotation(n)
    rotation = attention.rotation(max(n, farthest + 1))
    if not torch.allclose(rotation.cos[:n], turns.cos):
        warnings.warn(f"distances stop at {n - 1}: the model rotates a longer prompt otherwise", stacklevel=2)
        rotation = turns
        farthest = n - 1

    matrix = terms.matrix(triple)
    distances = torch.arange(farthest + 1)
    places: dict[QKSide, int] = {"query": query, "key": key}
    queries, keys = (
        terms.frozen(head, side).unrotated(terms.components(side, head.layer, p)).cpu()
        for side, p in places.items()
    )
    keys = rotation(keys[:, None, None], distances[:1])[:, 0, 0]

    def over_distances(one_query: torch.Tensor, one_key: torch.Tensor) -> torch.Tensor:
        return attention.scale * rotation(one_query.expand(len(distances), 1, -1), distances)[:, 0] @ one_key

    found = []
    for term in shown.terms(top, features_only=features_only):
        assert term.query and term.key
        values = queries.new_full(distances.shape, term.value)
        if term.held_by != "rivals":
            row, column = matrix.queries.index(term.query), matrix.keys.index(term.key)
            values += over_distances(queries[row], keys[column]) - float(matrix.values[row, column])
        content = float(values.mean().square() / (values.square().mean() or 1))
        names = term.query.name, term.key.name, term.query.label, term.key.label
        found.append(TermByDistance(*names, term.value, values.tolist(), content))
    scores = over_distances(queries.sum(0), keys.sum(0)) + float(shown.values.sum() - matrix.values.sum())
    return DistanceProfile(str(head), query, key, scores.tolist(), found)
