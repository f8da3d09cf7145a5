"""A model's weights with the norms' gains and centring folded in. Vectors are rows.

A norm's denominator belongs to a position, and is left out; so are biases. Only a token brings its own.
"""

import re
from functools import cached_property

import torch
from jaxtyping import Float
from torch import Tensor

from attribution.circuits.factored import FactoredMatrix
from attribution.models.layers import Block, Norm, Projection
from attribution.models.model import Model
from graphs.names import Head

_PART = re.compile(r"([a-z]+):(\d+)(?:\.(\d+))?", re.ASCII)


def reading(block: Block, side: Projection, distance: int = 0) -> Float[Tensor, "head d_model d_head"]:
    """What a query, a key or a value reads. A query is turned by `distance` against the key."""
    attention = block.attention
    heads = attention.split(block.attention_norm.transposed(attention.projection(side).weight.T).T)
    if (norm := attention.head_norm(side)) is not None:
        heads = norm.linear(heads)
    if side != "value":
        heads = attention.rotation(distance + 1)(heads, torch.tensor([distance if side == "query" else 0]))
    return heads.transpose(0, 1) * (attention.scale if side == "query" else 1)


def _written(block: Block, post_norm: Norm | None, weight: Tensor) -> Float[Tensor, "n d_model"]:
    return block.attention_norm.centre(weight if post_norm is None else post_norm.linear(weight))


def writing(block: Block) -> Float[Tensor, "head d_head d_model"]:
    weight = _written(block, block.attention_post_norm, block.attention.output.weight)
    return weight.unflatten(0, (block.attention.n_heads, -1))


class Weights:
    def __init__(self, model: Model) -> None:
        self.model, self.blocks = model, model.transformer.blocks

    @cached_property
    def embedding(self) -> Float[Tensor, "token d_model"]:
        """Each token's, at the size that a norm gives it."""
        norm = self.model.transformer.final_norm
        rows = self.raw_embedding()
        return norm.centre(rows) / norm.denominator(rows)

    @cached_property
    def unembedding(self) -> Float[Tensor, "d_model token"]:
        """To the logits less their mean, which the softmax ignores."""
        transformer = self.model.transformer
        rows = transformer.unembedding.rows(torch.arange(self.model.n_tokens, device=self.model.device))
        return transformer.final_norm.transposed(rows - rows.mean(0)).T

    def raw_embedding(self) -> Float[Tensor, "token d_model"]:
        return self.model.transformer.embedding(torch.arange(self.model.n_tokens, device=self.model.device))

    def check_distance(self, distance: int) -> None:
        if not 0 <= distance < self.model.context:
            raise ValueError(f"the distance is {distance}: choose one from 0 to {self.model.context - 1}")

    def qk(self, head: Head, distance: int, tokens: bool = False) -> FactoredMatrix:
        """Query x key."""
        self.check_distance(distance)
        block, factors = self.blocks[head.layer], []
        sides: tuple[Projection, ...] = ("query", "key")
        for side in sides:
            factor = reading(block, side, distance)[head.number]
            factors.append(self._of_tokens(block, head, side, factor) if tokens else factor)
        return FactoredMatrix(factors[0], factors[1].T)

    def ov(self, head: Head) -> FactoredMatrix:
        block = self.blocks[head.layer]
        return FactoredMatrix(reading(block, "value")[head.number], writing(block)[head.number])

    def token_to_logit(self, matrix: FactoredMatrix) -> FactoredMatrix:
        return FactoredMatrix(self.embedding @ matrix.left, matrix.right @ self.unembedding)

    def between(self, writer: str, reader: str) -> FactoredMatrix:
        """The virtual weights from what one part writes to what a later one reads."""
        (first, written), (second, read) = self._writer(writer), self._reader(reader)
        if first >= second:
            raise ValueError(f"{reader} does not read what {writer} writes: choose a reader that comes later")
        return FactoredMatrix(written, read)

    def _of_tokens(
        self, block: Block, head: Head, side: Projection, factor: Tensor
    ) -> Float[Tensor, "token d_head"]:
        if (norm := block.attention.head_norm(side)) is None:
            return self.embedding @ factor
        unnormed = block.attention.head_projection(side, head.number)(block.attention_norm(self.embedding))
        return self.embedding @ factor / norm.denominator(unnormed)

    def _part(self, name: str, kinds: tuple[str, ...], other: str) -> tuple[str, int, slice]:
        match = _PART.fullmatch(name)
        if match is None or match[1] not in kinds or (match[3] and match[1] in ("mlp", "gate")):
            forms = ", ".join(f"{kind}:L" + ("" if kind in ("mlp", "gate") else "[.H]") for kind in kinds)
            raise ValueError(f"{name!r} is no such part of the model: write {other}, or one of {forms}")
        layer, number = self.model.extent(1).head(f"{match[2]}.{match[3] or 0}")
        if match[1] in ("mlp", "gate") and len(self.blocks[layer].mlp.inputs) * bool(
            self.blocks.sizes.mlp_pre
        ) < 1 + (match[1] == "gate"):
            raise ValueError(f"the model's blocks have no {match[1]}: choose another part")
        return match[1], layer, slice(number, number + 1) if match[3] else slice(None)

    def _writer(self, name: str) -> tuple[float, Float[Tensor, "n d_model"]]:
        """With its place in the order of the model's steps."""
        if name == "embedding":
            return -1, self.embedding
        kind, layer, heads = self._part(name, ("attention", "mlp"), "embedding")
        block = self.blocks[layer]
        if kind == "mlp":
            return layer + 0.5, _written(block, block.mlp_post_norm, block.mlp.down.weight)
        return layer, writing(block)[heads].flatten(0, 1)

    def _reader(self, name: str) -> tuple[float, Float[Tensor, "d_model n"]]:
        if name == "unembedding":
            return len(self.blocks), self.unembedding
        kind, layer, heads = self._part(name, ("query", "key", "value", "mlp", "gate"), "unembedding")
        block, sides = self.blocks[layer], dict[str, Projection](query="query", key="key", value="value")
        if kind in sides:
            return layer, reading(block, sides[kind])[heads].transpose(0, 1).flatten(1)
        linear = block.mlp.inputs[0 if kind == "gate" else -1]
        return layer + 0.5 * (not block.parallel), block.mlp_norm.transposed(linear.weight.T).T
