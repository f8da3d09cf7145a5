"""Path expansion: logits and scores as sums over paths through heads, and the loss by order of path."""

import math
from collections.abc import Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from attribution.circuits.frozen_pass import FrozenPass
from attribution.circuits.results import HeadPath, LogitPaths, OrderLosses, ScorePaths, ScoreTerm
from attribution.circuits.weights import reading, writing
from attribution.engine.sides import FrozenSide, Side, exact
from attribution.models.attention import tiles
from graphs.names import Head, Triple

_CELLS = 2**24  # logits at a time


def _written(
    run: FrozenPass, layer: int, x: Float[Tensor, "... n d_model"]
) -> Float[Tensor, "... n d_model"]:
    return run.mixed(layer, x).transpose(-2, -3).flatten(-2) @ writing(run.blocks[layer]).flatten(0, 1)


def logit_paths(run: FrozenPass, position: int, token: int, against: int | None) -> LogitPaths:
    """Paths through one or two heads are found from the logit down, and all others from the input up."""
    model, norm, unembedding = run.model, run.model.transformer.final_norm, run.model.transformer.unembedding
    row = unembedding.rows(token) - (unembedding.mean_row if against is None else unembedding.rows(against))
    bias = unembedding.bias[token] - (
        unembedding.bias.mean() if against is None else unembedding.bias[against]
    )
    read = norm.transposed(row) / norm.denominator(run.final[position])

    # The stream in six parts: the embedding after 0, 1, 2 and more heads; what MLPs wrote; what biases wrote.
    parts = torch.stack([run.embedded, *[torch.zeros_like(run.embedded)] * 5])
    gathered: list[Tensor] = []
    writers: list[Tensor] = []
    heads, virtual = [], []
    for layer in range(model.n_layers):
        block, at = run.blocks[layer], run.passes[layer]
        writers.append(writing(block))
        out = writers[layer] @ read
        gathered.append(run.mixed(layer, run.embedded))
        values = (gathered[layer][:, position] * out).sum(1).tolist()
        heads += [HeadPath([str(Head(layer, number))], value) for number, value in enumerate(values)]
        # Each head reads one vector, at every key, with these weights.
        vectors = torch.einsum(
            "hmd,hd->hm", reading(block, "value"), out / run.post_denominator(layer)[position]
        )
        by_key = run.rows(layer, position) / block.attention_norm.denominator(at.input)[:, 0]
        for earlier in range(layer):
            wanted = torch.einsum("gdm,hm->ghd", writers[earlier], vectors)
            table = ((by_key @ gathered[earlier]) * wanted).sum(2).tolist()
            virtual += [
                HeadPath([str(Head(earlier, first)), str(Head(layer, second))], value)
                for first, own in enumerate(table)
                for second, value in enumerate(own)
            ]
        parts.index_add_(0, run.tokens.new_tensor([1, 2, 3, 3, 4, 5]), _written(run, layer, parts))
        parts[4] += run.from_mlp(layer)
        parts[5] += run.from_biases(layer)
    direct, _, _, longer, mlps, biases = (parts[:, position] @ read).tolist()
    return LogitPaths(
        token=model.vocabulary.text_of(token),
        against=None if against is None else model.vocabulary.text_of(against),
        position=position,
        logit=float(row @ norm(run.final[position]) + bias),
        direct=direct,
        heads=sorted(heads, key=lambda path: -abs(path.value)),
        virtual_heads=sorted(virtual, key=lambda path: -abs(path.value)),
        longer=longer,
        mlps=mlps,
        biases=biases + float(row @ norm.bias + bias),
    )


def order_losses(run: FrozenPass, orders: int) -> Float[Tensor, "order"]:
    """The summed next-token loss with paths through at most 0, 1, ... `orders` heads, and then the model's.

    Each run records what the heads write, and adds to the stream what they wrote in the run before.
    """
    written, finals = [torch.zeros_like(run.embedded)] * run.model.n_layers, []
    for _ in range(orders + 1):
        x = run.embedded
        for layer, earlier in enumerate(written):
            written[layer] = run.attended(layer, x)
            x = x + earlier + run.from_mlp(layer)
        finals.append(x)

    def loss(x: Float[Tensor, "n d_model"]) -> float:
        step = 1 + _CELLS // run.model.vocabulary.size
        pieces = zip(map(run.model.logits, x[:-1].split(step)), run.tokens[1:].split(step), strict=True)
        return sum(float(torch.nn.functional.cross_entropy(*own, reduction="sum")) for own in pieces)

    return torch.tensor([*map(loss, finals), loss(run.final)], dtype=torch.float64)


def mean_losses(totals: Sequence[Tensor], n_tokens: int, vocabulary: int) -> OrderLosses:
    *by_order, whole = (torch.stack(list(totals)).sum(0) / n_tokens).tolist()
    return OrderLosses(n_tokens, math.log(vocabulary), by_order, whole)


def score_paths(run: FrozenPass, triple: Triple) -> ScorePaths:
    """Each side is the embedding, each earlier head's and MLP's output, and all biases."""
    head, query, key = triple
    names, vectors, places = ["embedding"], [run.embedded[None, [query, key]]], [query, key]
    biases = torch.zeros_like(vectors[0])
    for layer in range(head.layer):
        names += [str(Head(layer, number)) for number in range(run.model.n_heads)]
        vectors.append(run.mixed(layer, run.passes[layer].input)[:, places] @ writing(run.blocks[layer]))
        biases += run.from_biases(layer)[places]
        if run.blocks.sizes.mlp_pre:
            names, vectors = [*names, f"mlp:{layer}"], [*vectors, run.from_mlp(layer)[None, places]]
    block, at, stacked = run.blocks[head.layer], run.passes[head.layer], exact(torch.cat([*vectors, biases]))
    sides: tuple[Side, ...] = ("query", "key")
    queries, keys = (
        FrozenSide(block, at.input, head.number, side).parts(stacked[:, i], places[i])
        for i, side in enumerate(sides)
    )
    names, table = [*names, "bias"], (block.attention.scale * queries @ keys.T).tolist()
    terms = [
        ScoreTerm(q, k, value)
        for q, row in zip(names, table, strict=True)
        for k, value in zip(names, row, strict=True)
    ]
    kinds = dict.fromkeys(("none", "q", "k", "qk"), 0.0)
    for term in terms:
        kinds["q" * term.query[0].isdigit() + "k" * term.key[0].isdigit() or "none"] += term.value
    tile = next(own for own in tiles(block.attention, at.heads) if query < own.queries.stop)
    score = float(tile.scores()[head.number, query - tile.queries.start, key - tile.keys.start])
    attention = float(run.rows(head.layer, query)[head.number, key])
    return ScorePaths(
        str(head), query, key, score, attention, kinds, sorted(terms, key=lambda term: -abs(term.value))
    )
