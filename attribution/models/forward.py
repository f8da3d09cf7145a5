"""The forward pass, in three steps a block, so that sampling and steering can step in between.

It does transformers' operations in transformers' order. Pythia's scores reach 1e5, so a change in the
last bit of a query moves its attention in the third digit, and the pass would no longer be the model's.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from jaxtyping import Float, Int
from torch import Tensor

from attribution.models.layers import Block, Rotate, Transformer


@dataclass(frozen=True)
class HeadInputs:
    """What each query head sees. Queries and keys are already rotated."""

    query: Float[Tensor, "... head position d_head"]
    key: Float[Tensor, "... head position d_head"]
    value: Float[Tensor, "... head position d_head"]


@dataclass(frozen=True)
class BlockPass:
    """One block on one input, with all that its linearisation needs."""

    input: Float[Tensor, "... position d_model"]
    heads: HeadInputs
    pattern: Float[Tensor, "... head query key"]
    mlp_input: Float[Tensor, "... position d_model"]  # before the MLP's norm
    mlp_pre: tuple[Float[Tensor, "... position d_mlp"], ...]
    output: Float[Tensor, "... position d_model"]


def project(
    block: Block, x: Float[Tensor, "... n d_model"], rotate: Rotate, positions: Int[Tensor, "n"]
) -> HeadInputs:
    query, key, value = block.attention.project(block.attention_norm(x))
    query, key = rotate(query, positions), rotate(key, positions)
    return HeadInputs(query.transpose(-2, -3), key.transpose(-2, -3), value.transpose(-2, -3))


def masked_scores(
    block: Block, query: Float[Tensor, "... query d_head"], key: Float[Tensor, "... key d_head"]
) -> Float[Tensor, "... query key"]:
    """Pre-softmax scores. The queries are the last positions of the keys, some of which may be cached."""
    scores = query @ key.mT * block.attention.scale
    n_queries, n_keys = scores.shape[-2:]
    future = torch.ones(n_queries, n_keys, dtype=torch.bool, device=scores.device).triu(
        n_keys - n_queries + 1
    )
    return scores.masked_fill(future, -torch.inf)


def attend(block: Block, heads: HeadInputs) -> Float[Tensor, "... head query key"]:
    return masked_scores(block, heads.query, heads.key).softmax(-1)


def finish(
    block: Block,
    x: Float[Tensor, "... n d_model"],
    heads: HeadInputs,
    pattern: Float[Tensor, "... head n key"],
) -> BlockPass:
    attended = block.attention.output((pattern @ heads.value).transpose(-2, -3).flatten(-2))
    mlp_input = x if block.parallel else x + attended
    normed = block.mlp_norm(mlp_input)
    pre = tuple(linear(normed) for linear in block.mlp.inputs)
    computed = block.mlp.down(block.mlp.hidden(*pre))
    output = computed + attended + x if block.parallel else mlp_input + computed
    return BlockPass(x, heads, pattern, mlp_input, pre, output)


def each_block(
    transformer: Transformer, x: Float[Tensor, "... position d_model"], first: int = 0
) -> Iterator[BlockPass]:
    """The passes of the blocks from `first` on, whose input is `x`."""
    positions = torch.arange(x.shape[-2], device=x.device)
    rotate = transformer.rotation(len(positions))
    for block in transformer.blocks[first:]:
        heads = project(block, x, rotate, positions)
        yield (done := finish(block, x, heads, attend(block, heads)))
        x = done.output


class CachedReader:
    """Reads a batch of sequences piece by piece, keeping the keys and values of what it has read."""

    def __init__(self, transformer: Transformer, batch: int, length: int) -> None:
        self._transformer = transformer
        self._rotate = transformer.rotation(length)
        self._cache = [
            transformer.token_embedding.new_empty(
                2, batch, block.attention.n_heads, length, block.attention.d_head
            )
            for block in transformer.blocks
        ]
        self._read = 0

    def __call__(self, tokens: Int[Tensor, "batch n"]) -> Float[Tensor, "batch n layer d_model"]:
        """The residuals x_1..x_L of the next `n` tokens."""
        start, self._read = self._read, self._read + tokens.shape[1]
        positions = torch.arange(start, self._read, device=tokens.device)
        x = self._transformer.embed(tokens, positions)
        residuals = []
        for block, cache in zip(self._transformer.blocks, self._cache, strict=True):
            new = project(block, x, self._rotate, positions)
            keys, values = cache[:, :, :, : self._read]
            keys[:, :, start:], values[:, :, start:] = new.key, new.value
            heads = HeadInputs(new.query, keys, values)
            x = finish(block, x, heads, attend(block, heads)).output
            residuals.append(x)
        return torch.stack(residuals, dim=2)
