"""One prompt with its attention patterns, norm denominators and MLP outputs held. What is left is linear."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import islice

import torch
from jaxtyping import Float
from torch import Tensor

from attribution.models.attention import attend, tiles
from attribution.models.forward import each_block, normed
from attribution.models.model import Model
from graphs.names import Head


class FrozenPass:
    def __init__(self, model: Model, token_ids: Sequence[int], n_blocks: int | None) -> None:
        self.model, self.blocks, self.extent = model, model.transformer.blocks, model.extent(len(token_ids))
        self.tokens = torch.tensor(token_ids, device=model.device)
        self.embedded = model.transformer.embed(
            self.tokens, torch.arange(len(token_ids), device=model.device)
        )
        self.passes = [
            replace(own, mlp_pre=()) for own in islice(each_block(model.transformer, self.embedded), n_blocks)
        ]
        self.final = self.passes[-1].output if self.passes else self.embedded

    def pattern(self, head: Head) -> Float[Tensor, "query key"]:
        result = self.embedded.new_zeros(len(self.tokens), len(self.tokens))
        for tile in tiles(self.blocks[head.layer].attention, self.passes[head.layer].heads):
            result[tile.queries, tile.keys] = tile.pattern()[head.number]
        return result

    def rows(self, layer: int, query: int) -> Float[Tensor, "head key"]:
        result = self.embedded.new_zeros(self.model.n_heads, len(self.tokens))
        for tile in tiles(self.blocks[layer].attention, self.passes[layer].heads):
            if tile.queries.start <= query < tile.queries.stop:
                result[:, tile.keys] = tile.pattern()[:, query - tile.queries.start]
        return result

    def mixed(self, layer: int, x: Float[Tensor, "... n d_model"]) -> Float[Tensor, "... head n d_head"]:
        """What each head gathers of `x`, a part of the block's input, over any post-norm's denominator."""
        block, at = self.blocks[layer], self.passes[layer]
        normed_x = block.attention_norm.linear(x) / block.attention_norm.denominator(at.input)
        values = block.attention.split(normed_x @ block.attention.value.weight).transpose(-2, -3)
        mixes = [tile.pattern() @ values[..., tile.keys, :] for tile in tiles(block.attention, at.heads)]
        return torch.cat(mixes, dim=-2) / self.post_denominator(layer)

    def attended(self, layer: int, x: Float[Tensor, "n d_model"]) -> Float[Tensor, "n d_model"]:
        """What attention writes for another input, with only its patterns held."""
        block = self.blocks[layer]
        values = block.attention.split(block.attention.value(block.attention_norm(x))).transpose(0, 1)
        mixed = attend(block.attention, replace(self.passes[layer].heads, value=values))
        return normed(block.attention_post_norm, block.attention.output(mixed.flatten(1)))

    def post_denominator(self, layer: int) -> Float[Tensor, "n 1"]:
        norm, attended = self.blocks[layer].attention_post_norm, self.passes[layer].attended
        return torch.ones_like(attended[:, :1]) if norm is None else norm.denominator(attended)

    def from_biases(self, layer: int) -> Float[Tensor, "n d_model"]:
        """What attention writes whatever its input is."""
        block, constant = self.blocks[layer], self.blocks[layer].attended_at_zero
        gained = constant if block.attention_post_norm is None else block.attention_post_norm.linear(constant)
        return gained / self.post_denominator(layer)

    def from_mlp(self, layer: int) -> Float[Tensor, "n d_model"]:
        return normed(self.blocks[layer].mlp_post_norm, self.passes[layer].computed)
