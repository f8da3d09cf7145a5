"""The direct path as bigrams, and a head as skip-trigrams: `source ... destination out`."""

from functools import lru_cache

import torch
from jaxtyping import Float
from torch import Tensor

from attribution.analysis.circuits.factored import FactoredMatrix
from attribution.analysis.circuits.results import Bigram, SkipTrigrams
from attribution.analysis.circuits.weights import Weights
from graphs import TokenValue
from graphs.schema.names import Head
from graphs.schema.ranking import check_top
from graphs.schema.wiring import HeadSide


def bigrams(weights: Weights, first: int | None, top: int) -> list[Bigram]:
    """A token's likeliest successors; or without one, the direct path's highest entries."""
    check_top(top)
    model = weights.model
    direct = weights.direct_path()

    @lru_cache(1)
    def probabilities(token: int) -> Float[Tensor, "vocabulary"]:
        return model.logits(model.transformer.embedding(token)).softmax(-1)

    if first is None:
        pairs = [entry[:2] for entry in direct.top_entries(top)]
    else:
        likeliest = probabilities(first)[: model.n_tokens].topk(min(top, model.n_tokens)).indices
        pairs = [(first, second) for second in likeliest.tolist()]
    text_of = model.vocabulary.text_of
    logits = (float(direct.left[a] @ direct.right[:, b]) for a, b in pairs)
    return [
        Bigram(text_of(a), text_of(b), a, b, logit, float(probabilities(a)[b]))
        for (a, b), logit in zip(pairs, logits, strict=True)
    ]


def _preferences(weights: Weights, head: Head, distance: int) -> FactoredMatrix:
    """Source x destination: the score, less the destination's mean score over all tokens.

    A softmax ignores what is added to a whole row, so raw scores do not compare between destinations.
    """
    weights.check_distance(distance, head)
    attention = weights.blocks[head.layer].attention
    places: dict[HeadSide, int] = {"query": distance, "key": 0}
    sides = []
    for side, position in places.items():
        vectors = torch.cat(
            [attention.one_head(side, head.number, rows) for rows in weights.embeddings(attention.norm)]
        )
        sides.append(attention.rotation(distance + 1)(vectors[:, None], torch.tensor([position]))[:, 0])
    return FactoredMatrix(sides[1] - sides[1].mean(0), attention.scale * sides[0].T)


def skip_trigrams(
    weights: Weights, head: Head, source: int | None, distance: int, top: int, each: int
) -> list[SkipTrigrams]:
    """For one source; or for the `top` whose best score times their best logit is highest."""
    check_top(top)
    check_top(each)
    qk = _preferences(weights, head, distance)
    ov = weights.token_to_logit(weights.ov(head))
    text_of = weights.model.vocabulary.text_of
    n_tokens = weights.model.n_tokens
    if source is None:
        sources = (qk.row_maxima().clamp(min=0) * ov.row_maxima()).topk(min(top, n_tokens)).indices.tolist()
    else:
        sources = [source]

    def highest(values: Float[Tensor, "token"]) -> list[TokenValue]:
        tokens = values.topk(min(each, n_tokens)).indices.tolist()
        return [TokenValue(text_of(token), token, float(values[token])) for token in tokens]

    return [
        SkipTrigrams(text_of(token), token, highest(qk.row(token)), highest(ov.row(token)))
        for token in sources
    ]
