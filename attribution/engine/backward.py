"""One block's backward pass, for two gradients at once: the unmodified model's and the frozen model's.

It is written out, because autograd would hold every layer's patterns and upcast weights until the end.
The two gradients share each product with a weight matrix. Along the first axis, the real one comes first.
"""

from collections.abc import Callable

import torch
from jaxtyping import Float
from torch import Tensor

from attribution.engine.frozen import mlp_slopes
from attribution.models.attention import HeadInputs, Tile, tiles
from attribution.models.forward import BlockPass
from attribution.models.layers import Attention, Block, Norm, Projection

# Is shown each tile, its pattern `A`, and `A dT/dA`, which it may overwrite.
Watcher = Callable[[Tile, Float[Tensor, "head query key"], Float[Tensor, "head query key"]], None]


def _through_norm(norm: Norm | None, x: Tensor, gradients: Float[Tensor, "2 ..."]) -> Float[Tensor, "2 ..."]:
    """A live denominator takes away the part of the gradient that would only rescale `x`."""
    if norm is None:
        return gradients
    denominator = norm.denominator(x)
    result, unit = norm.transposed(gradients).div_(denominator), norm.centre(x) / denominator
    result[0] -= unit * (result[0] * unit).mean(-1, keepdim=True)
    return result


def _through_attention(
    attention: Attention, heads: HeadInputs, mixed: Float[Tensor, "2 head position d_head"], watch: Watcher
) -> tuple[Tensor, Tensor, Tensor]:
    """The real gradients of the queries and of the keys, and both gradients of the values."""
    query, key = heads.query.new_zeros(2, *heads.query.shape)
    value = mixed.new_zeros(mixed.shape)
    for tile in tiles(attention, heads):
        pattern, own = tile.pattern(), mixed[:, :, tile.queries]
        for total, gradient in zip(value, own, strict=True):
            total[:, tile.keys] += pattern.mT @ gradient
        effect = (own[0] @ heads.value[:, tile.keys].mT).mul_(pattern)
        scores = torch.addcmul(effect, pattern, effect.sum(-1, keepdim=True), value=-1)
        if attention.soft_cap is not None:
            scores *= 1 - (tile.scores() / attention.soft_cap).tanh().square()
        query[:, tile.queries] = scores @ heads.key[:, tile.keys]
        key[:, tile.keys] += scores.mT @ heads.query[:, tile.queries]
        watch(tile, pattern, effect)
    return query * attention.scale, key * attention.scale, value


def pull_back(
    block: Block, at: BlockPass, gradients: Float[Tensor, "2 position d_model"], watch: Watcher
) -> tuple[Float[Tensor, "2 position d_model"], Float[Tensor, "head position d_head"]]:
    """Gradients at the block's output as gradients at its input, and the real one of each head's output."""
    attention, length = block.attention, gradients.shape[1]
    neurons = _through_norm(block.mlp_post_norm, at.computed, gradients) @ block.mlp.down.weight.T
    pairs = zip(block.mlp.inputs, mlp_slopes(block.mlp, at.mlp_pre), strict=True)
    first, *others = ((slope * neurons) @ linear.weight.T for linear, slope in pairs)
    mlp = _through_norm(block.mlp_norm, at.mlp_input, sum(others, first))

    added = gradients if block.parallel else gradients + mlp
    mixed = _through_norm(block.attention_post_norm, at.attended, added) @ attention.output.weight.T
    by_head = attention.split(mixed).transpose(1, 2)
    query, key, value = _through_attention(attention, at.heads, by_head, watch)

    normed = attention.merge("value", value.transpose(1, 2)) @ attention.value.weight.T
    unrotate, positions = attention.rotation(length).transposed(), torch.arange(length, device=mlp.device)
    sides: dict[Projection, Tensor] = {"query": query, "key": key}
    for side, own in sides.items():
        own = unrotate(own.transpose(0, 1), positions)
        if (norm := attention.head_norm(side)) is not None:
            own = _through_norm(norm, at.heads.unnormed[side], own[None])[0]
        normed[0].addmm_(attention.merge(side, own), attention.projection(side).weight.T)
    return gradients + mlp + _through_norm(block.attention_norm, at.input, normed), by_head[0].clone()
