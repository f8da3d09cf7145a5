"""A model's weights with the norms' gains and centring folded in. Vectors are rows.

A norm's denominator belongs to a position, and is left out; so are biases. Only an embedding is normed.
"""

import re
from collections.abc import Iterator, Sequence
from functools import cached_property

import torch
from jaxtyping import Float
from torch import Tensor

from attribution.analysis.circuits.factored import FactoredMatrix
from attribution.models.model import Model
from attribution.models.sublayers.block import Block
from attribution.models.sublayers.norm import Norm
from graphs.schema.names import Head
from graphs.schema.wiring import HeadSide

_TOKENS = 8192  # at a time: a large vocabulary's table takes gigabytes in float32
_PART = re.compile(r"([a-z]+):(\d+)(?:\.(\d+))?", re.ASCII)


def reading(block: Block, side: HeadSide, distance: int = 0) -> Float[Tensor, "head d_model d_head"]:
    """What a query, a key or a value reads. A query is turned by `distance` against the key."""
    attention = block.attention
    heads = attention.split(block.attention.norm.transposed(attention.projection(side).weight.T).T)
    heads = attention.head_norm(side).linear(heads)
    if side != "value":
        heads = attention.rotation(distance + 1)(heads, torch.tensor([distance if side == "query" else 0]))
    return heads.transpose(0, 1) * (attention.scale if side == "query" else 1)


def _written(block: Block, post_norm: Norm, weight: Tensor) -> Float[Tensor, "n d_model"]:
    return block.attention.norm.centre(post_norm.linear(weight))


def writing(block: Block) -> Float[Tensor, "head d_head d_model"]:
    weight = _written(block, block.attention.post_norm, block.attention.output.weight)
    return weight.unflatten(0, (block.attention.n_heads, -1))


class Weights:
    def __init__(self, model: Model) -> None:
        self.model = model
        self.blocks = model.transformer.blocks

    def embeddings(self, norm: Norm | None = None) -> Iterator[Float[Tensor, "token d_model"]]:
        """The embeddings in pieces, at the size that a norm gives them, or through the whole of `norm`."""
        final = self.model.transformer.final_norm
        for rows in map(self.model.transformer.embedding, self._pieces()):
            yield final.centre(rows) / final.denominator(rows) if norm is None else norm(rows)

    def unembeddings(self) -> Iterator[Float[Tensor, "token d_model"]]:
        """The map from the residual to the logits less their mean, which the softmax ignores."""
        norm = self.model.transformer.final_norm
        unembedding = self.model.transformer.unembedding
        return (norm.transposed(unembedding.rows(tokens) - self._mean_row) for tokens in self._pieces())

    def from_tokens(self, factor: Float[Tensor, "d_model n"]) -> Float[Tensor, "token n"]:
        return torch.cat([rows @ factor for rows in self.embeddings()])

    def direct_path(self) -> FactoredMatrix:
        return FactoredMatrix(torch.cat(list(self.embeddings())), torch.cat(list(self.unembeddings())).T)

    def check_distance(self, distance: int, head: Head | None = None) -> None:
        limit = self.model.context if head is None else self.model.n_visible(head.layer)
        if not 0 <= distance < limit:
            raise ValueError(
                f"the distance is {distance}: choose one that can be seen, from 0 to {limit - 1}"
            )

    def qk(self, head: Head, distance: int) -> FactoredMatrix:
        """A head's QK circuit, as query x key."""
        self.check_distance(distance, head)
        query = reading(self.blocks[head.layer], "query", distance)
        key = reading(self.blocks[head.layer], "key")
        return FactoredMatrix(query[head.number], key[head.number].T)

    def ov(self, head: Head) -> FactoredMatrix:
        block = self.blocks[head.layer]
        return FactoredMatrix(reading(block, "value")[head.number], writing(block)[head.number])

    def token_to_logit(self, matrix: FactoredMatrix) -> FactoredMatrix:
        logits = torch.cat([rows @ matrix.right.T for rows in self.unembeddings()])
        return FactoredMatrix(self.from_tokens(matrix.left), logits.T)

    def between(self, writer: str, reader: str) -> FactoredMatrix:
        """The virtual weights from what one part writes to what a later one reads."""
        first, written = self._writer(writer)
        second, read = self._reader(reader)
        if first >= second:
            raise ValueError(f"{reader} does not read what {writer} writes: choose a reader that comes later")
        return FactoredMatrix(written, read)

    def _pieces(self) -> Sequence[Tensor]:
        return torch.arange(self.model.n_tokens, device=self.model.device).split(_TOKENS)

    @cached_property
    def _mean_row(self) -> Float[Tensor, "d_model"]:
        sums = (self.model.transformer.unembedding.rows(tokens).sum(0) for tokens in self._pieces())
        return torch.stack(list(sums)).sum(0) / self.model.n_tokens

    def _part(self, name: str, kinds: tuple[str, ...], other: str) -> tuple[str, int, slice]:
        kind, _, rest = name.partition(":")
        match = _PART.fullmatch(f"{kind}:{Head.match(rest) or rest}")
        if match is None or match[1] not in kinds or (match[3] and match[1] in ("mlp", "gate")):
            forms = ", ".join(f"{kind}:L" + ("" if kind in ("mlp", "gate") else "[.H]") for kind in kinds)
            raise ValueError(f"{name!r} is no such part of the model: write {other}, or one of {forms}")
        layer, number = self.model.extent().head(f"{match[2]}.{match[3] or 0}")
        n_inputs = 1 + self.blocks[layer].mlp.has_gate if self.model.n_neurons else 0
        if n_inputs < {"mlp": 1, "gate": 2}.get(match[1], 0):
            raise ValueError(f"the model's blocks have no {match[1]}: choose another part")
        return match[1], layer, slice(number, number + 1) if match[3] else slice(None)

    def _writer(self, name: str) -> tuple[float, Float[Tensor, "n d_model"]]:
        """With its place in the order of the model's steps."""
        if name == "embedding":
            return -1, torch.cat(list(self.embeddings()))
        kind, layer, heads = self._part(name, ("attention", "mlp"), "embedding")
        block = self.blocks[layer]
        if kind == "mlp":
            return layer + 0.5, _written(block, block.mlp.post_norm, block.mlp.output_rows(self._neurons))
        return layer, writing(block)[heads].flatten(0, 1)

    def _reader(self, name: str) -> tuple[float, Float[Tensor, "d_model n"]]:
        if name == "unembedding":
            return len(self.blocks), torch.cat(list(self.unembeddings())).T
        kind, layer, heads = self._part(name, ("query", "key", "value", "mlp", "gate"), "unembedding")
        block = self.blocks[layer]
        sides = dict[str, HeadSide](query="query", key="key", value="value")
        if kind in sides:
            return layer, reading(block, sides[kind])[heads].transpose(0, 1).flatten(1)
        rows = block.mlp.input_rows(self._neurons, of_gate=kind == "gate")
        return layer + 0.5 * (not block.parallel), block.mlp.norm.transposed(rows).T

    @property
    def _neurons(self) -> Tensor:
        return torch.arange(self.model.n_neurons, device=self.model.device)
