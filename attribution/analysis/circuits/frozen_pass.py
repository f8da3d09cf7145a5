"""One prompt with its attention patterns, norm denominators and MLP outputs held. What is left is linear."""

from dataclasses import replace

import torch
from jaxtyping import Float
from torch import Tensor

from attribution.engine.forward import ForwardPass
from graphs.schema.names import Head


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
    return attention.forward(x, replace(forward.block_pass(layer).attention.heads, value=values), None).write


def from_biases(forward: ForwardPass, layer: int) -> Float[Tensor, "n d_model"]:
    """What attention writes whatever its input is."""
    attention = forward.block(layer).attention
    return attention.constant_write(attention.value_at_zero, forward.block_pass(layer).attention.raw)
