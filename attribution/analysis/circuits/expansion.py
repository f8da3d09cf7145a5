"""Path expansion: logits and scores as sums over paths through heads, and the loss by order of path."""

from dataclasses import replace

import torch
from jaxtyping import Float
from torch import Tensor

from attribution.analysis.circuits.results import HeadPath, LogitPaths, ScorePaths, ScoreTerm
from attribution.analysis.circuits.weights import reading, writing
from attribution.engine.forward import ForwardPass
from attribution.engine.objective import logit_objective
from attribution.engine.qk import FrozenSide, score_terms
from attribution.engine.writes import head_sums
from attribution.models.vocabulary import Vocabulary
from graphs.schema.kinds import Kind
from graphs.schema.names import Head, NodeName, Triple


def pattern(forward: ForwardPass, head: Head) -> Float[Tensor, "query key"]:
    result = forward.residuals[0].new_zeros(len(forward.span), len(forward.span))
    for tile in forward.block(head.layer).attention.tiles(forward.block_pass(head.layer).attention.heads):
        result[tile.queries, tile.keys] = tile.pattern()[head.number]
    return result


def gathered(
    forward: ForwardPass, layer: int, x: Float[Tensor, "... n d_model"]
) -> Float[Tensor, "... head n d_head"]:
    """Each head's `z` from `x`, which is a part of the block's input, over any post-norm's denominator."""
    attention = forward.block(layer).attention
    at = forward.block_pass(layer).attention
    values = attention.values_of(x / attention.norm.denominator(at.input)).transpose(-2, -3)
    mixes = [tile.pattern() @ values[..., tile.keys, :] for tile in attention.tiles(at.heads)]
    return torch.cat(mixes, dim=-2) / attention.post_norm.denominator(at.raw)


def attended(forward: ForwardPass, layer: int, x: Float[Tensor, "n d_model"]) -> Float[Tensor, "n d_model"]:
    """What attention writes for another input, with only its patterns held."""
    attention = forward.block(layer).attention
    values = attention.split(attention.value(attention.norm(x))).transpose(0, 1)
    heads = replace(forward.block_pass(layer).attention.heads, value=values)
    return attention.forward(x, heads, attention.mix(heads)).write


def from_biases(forward: ForwardPass, layer: int) -> Float[Tensor, "n d_model"]:
    """What attention writes whatever its input is."""
    attention = forward.block(layer).attention
    at = forward.block_pass(layer).attention
    return attention.constant_write(attention.z_at_zero(at), at.raw)


_CELLS = 2**24  # logits at a time


def logit_paths(
    forward: ForwardPass, vocabulary: Vocabulary, position: int, token: int, against: int | None
) -> LogitPaths:
    """Splits a logit into paths: through one or two heads from the logit down, and others upwards."""
    logit = logit_objective(
        forward, (NodeName(Kind.LOGIT, forward.n_layers + 1, position, token),), against
    ).readings
    read = logit.vectors[0]
    embedded = forward.residuals[0]

    # The stream in six parts: the embedding after 0, 1, 2 and more heads; what MLPs wrote; what biases wrote.
    parts = torch.stack([embedded, *[torch.zeros_like(embedded)] * 5])
    from_embedding: list[Tensor] = []  # by layer, each head's `z`
    writers: list[Tensor] = []  # by layer, each head's `W_O`
    heads = []
    virtual = []
    for layer in range(forward.n_layers):
        block = forward.block(layer)
        at = forward.block_pass(layer)
        writers.append(writing(block))
        out = writers[layer] @ read
        from_embedding.append(gathered(forward, layer, embedded))
        values = (from_embedding[layer][:, position] * out).sum(1).tolist()
        heads += [HeadPath([str(Head(layer, number))], value) for number, value in enumerate(values)]
        # Each head reads one vector, at every key, with these weights.
        out = out / block.attention.post_norm.denominator(at.attention.raw[position])
        vectors = torch.einsum("hmd,hd->hm", reading(block, "value"), out)
        pattern = forward.pattern_rows(layer, forward.positions[position, None])[:, 0]
        by_key = pattern / block.attention.norm.denominator(at.attention.input)[:, 0]
        for earlier in range(layer):
            wanted = torch.einsum("gdm,hm->ghd", writers[earlier], vectors)
            table = ((by_key @ from_embedding[earlier]) * wanted).sum(2).tolist()
            virtual += [
                HeadPath([str(Head(earlier, first)), str(Head(layer, second))], value)
                for first, row in enumerate(table)
                for second, value in enumerate(row)
            ]
        written = gathered(forward, layer, parts).transpose(-2, -3).flatten(-2) @ writers[layer].flatten(0, 1)
        parts.index_add_(0, forward.tokens.new_tensor([1, 2, 3, 3, 4, 5]), written)
        parts[4] += at.mlp.write
        parts[5] += from_biases(forward, layer)
    direct, _, _, longer, mlps, biases = (parts[:, position] @ read).tolist()
    return LogitPaths(
        token=vocabulary.text_of(token),
        against=None if against is None else vocabulary.text_of(against),
        position=position,
        logit=float(logit.value),
        direct=direct,
        heads=sorted(heads, key=lambda path: -abs(path.value)),
        virtual_heads=sorted(virtual, key=lambda path: -abs(path.value)),
        longer=longer,
        mlps=mlps,
        biases=biases + float(logit.offset),
    )


def order_losses(forward: ForwardPass, orders: int) -> Float[Tensor, "order"]:
    """The summed next-token loss with paths through at most 0, 1, ... `orders` heads, and then the model's.

    Each run records what the heads write, and adds to the stream what they wrote in the run before.
    """
    transformer = forward.transformer
    written = [torch.zeros_like(forward.residuals[0])] * forward.n_layers
    finals = []
    for _ in range(orders + 1):
        x = forward.residuals[0]
        for layer, earlier in enumerate(written):
            written[layer] = attended(forward, layer, x)
            x = x + earlier + forward.block_pass(layer).mlp.write
        finals.append(x)

    def loss(x: Float[Tensor, "n d_model"]) -> float:
        step = 1 + _CELLS // len(transformer.unembedding.table)
        pieces = zip(map(transformer.logits, x[:-1].split(step)), forward.tokens[1:].split(step), strict=True)
        return sum(float(torch.nn.functional.cross_entropy(*piece, reduction="sum")) for piece in pieces)

    return torch.tensor([*map(loss, finals), loss(forward.residuals[-1])], dtype=torch.float64)


def score_paths(forward: ForwardPass, triple: Triple) -> ScorePaths:
    """Expands a score into terms between the embedding, each earlier head and MLP, and all biases.

    These are the write basis's terms, but for what counts as a bias. As in the Framework, a head keeps what
    it reads from the sink, and an MLP keeps its own bias.
    """
    head, query, key = triple
    rows = forward.positions[[query, key]]
    shape = forward.transformer.blocks.shape
    names = ["embedding"]
    heads: set[str] = set()
    vectors = [forward.residuals[0][None, rows]]
    biases = torch.zeros_like(vectors[0])
    for layer in range(head.layer):
        earlier = forward.block(layer).attention
        done = forward.block_pass(layer)
        names += [str(Head(layer, number)) for number in range(shape.n_heads)]
        heads.update(names[-shape.n_heads :])
        vectors.append(
            head_sums(earlier, done.attention, rows, baseline=earlier.z_at_zero(done.attention)[rows])
        )
        biases += from_biases(forward, layer)[rows]
        if shape.n_neurons:
            names.append(f"mlp:{layer}")
            vectors.append(done.mlp.write[None, rows])
    names.append("bias")
    at_query, at_key = torch.cat([*vectors, biases]).unbind(1)

    attention = forward.block(head.layer).attention
    at = forward.block_pass(head.layer).attention
    queries = FrozenSide(attention, at, head.number, "query").parts(at_query, query)
    keys = FrozenSide(attention, at, head.number, "key").parts(at_key, key)
    terms = [
        ScoreTerm(q, k, value)
        for q, row in zip(names, score_terms(queries, keys, attention.scale).tolist(), strict=True)
        for k, value in zip(names, row, strict=True)
    ]
    if attention.slopes is not None:
        terms.append(ScoreTerm("distance", "distance", float(attention.slopes[head.number]) * (key - query)))
    kinds = dict.fromkeys(("none", "q", "k", "qk"), 0.0)
    for term in terms:
        kinds["q" * (term.query in heads) + "k" * (term.key in heads) or "none"] += term.value
    return ScorePaths(
        head=str(head),
        query=query,
        key=key,
        score=float(forward.score_rows(head.layer, rows[:1])[head.number, 0, key]),
        attention=float(forward.pattern_rows(head.layer, rows[:1])[head.number, 0, key]),
        composition=kinds,
        terms=sorted(terms, key=lambda term: -abs(term.value)),
    )
