"""The forward pass, in two steps a block, so that sampling and steering can step in between.

It does transformers' operations in transformers' order. Pythia's scores reach 1e5, so a change in the
last bit of a query moves its attention in the third digit, and the pass would no longer be the model's.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from jaxtyping import Float, Int
from torch import Tensor

from attribution.models.attention import HeadInputs, attend
from attribution.models.layers import Block, Norm
from attribution.models.transformer import Transformer


@dataclass(frozen=True)
class BlockPass:
    """One block on one input, with all that its linearisation needs."""

    input: Float[Tensor, "... position d_model"]
    heads: HeadInputs
    attended: Float[Tensor, "... position d_model"]  # what attention writes, before any post-norm
    mlp_input: Float[Tensor, "... position d_model"]  # before the MLP's norm
    mlp_pre: tuple[Float[Tensor, "... position d_mlp"], ...]
    computed: Float[Tensor, "... position d_model"]  # what the MLP writes, before any post-norm
    output: Float[Tensor, "... position d_model"]


def normed(norm: Norm | None, x: Tensor) -> Tensor:
    return x if norm is None else norm(x)


def project(
    block: Block, x: Float[Tensor, "... n d_model"], positions: Int[Tensor, "n"], length: int
) -> HeadInputs:
    """`x` is at `positions` of a sequence of `length` tokens."""
    attention, rotate = block.attention, block.attention.rotation(length)
    query, key, value = attention.project(block.attention_norm(x))
    unnormed = {} if attention.query_norm is attention.key_norm is None else {"query": query, "key": key}
    query = rotate(normed(attention.query_norm, query), positions)
    key = rotate(normed(attention.key_norm, key), positions)
    return HeadInputs(query.transpose(-2, -3), key.transpose(-2, -3), value.transpose(-2, -3), unnormed)


def finish(
    block: Block,
    x: Float[Tensor, "... n d_model"],
    heads: HeadInputs,
    gains: Float[Tensor, "... n head"] | None = None,
) -> BlockPass:
    """`gains` scale each head's output."""
    mixed = attend(block.attention, heads)
    attended = block.attention.output((mixed if gains is None else mixed * gains[..., None]).flatten(-2))
    from_heads = normed(block.attention_post_norm, attended)
    mlp_input = x if block.parallel else x + from_heads
    mlp_normed = block.mlp_norm(mlp_input)
    pre = tuple(linear(mlp_normed) for linear in block.mlp.inputs)
    computed = block.mlp.down(block.mlp.hidden(*pre))
    from_mlp = normed(block.mlp_post_norm, computed)
    output = from_mlp + from_heads + x if block.parallel else mlp_input + from_mlp
    return BlockPass(x, heads, attended, mlp_input, pre, computed, output)


def run_block(block: Block, x: Float[Tensor, "... position d_model"]) -> BlockPass:
    length = x.shape[-2]
    return finish(block, x, project(block, x, torch.arange(length, device=x.device), length))


def each_block(
    transformer: Transformer, x: Float[Tensor, "... position d_model"], first: int = 0
) -> Iterator[BlockPass]:
    """The passes of the blocks from `first` on, whose input is `x`."""
    for layer in range(first, len(transformer.blocks)):
        yield (done := run_block(transformer.blocks[layer], x))
        x = done.output


class CachedReader:
    """Reads a batch of sequences piece by piece, keeping the keys and values of what it has read."""

    def __init__(self, transformer: Transformer, batch: int, length: int) -> None:
        self._transformer, self._length, sizes = transformer, length, transformer.blocks.sizes
        self._cache = [
            transformer.final_norm.weight.new_empty(2, batch, sizes.n_heads, length, sizes.d_head)
            for _ in range(len(transformer.blocks))
        ]
        self._read = 0

    def __call__(self, tokens: Int[Tensor, "batch n"]) -> Float[Tensor, "batch n layer d_model"]:
        """The residuals x_1..x_L of the next `n` tokens."""
        start, self._read = self._read, self._read + tokens.shape[1]
        positions = torch.arange(start, self._read, device=tokens.device)
        x = self._transformer.embed(tokens, positions)
        residuals = []
        for block, cache in zip(self._transformer.blocks, self._cache, strict=True):
            new = project(block, x, positions, self._length)
            keys, values = cache[:, :, :, : self._read]
            keys[:, :, start:], values[:, :, start:] = new.key, new.value
            x = finish(block, x, HeadInputs(new.query, keys, values)).output
            residuals.append(x)
        return torch.stack(residuals, dim=2)
