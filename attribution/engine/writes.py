"""What heads and neurons write, and how they read, as functions of one sublayer's pass.

A head writes `A[q, k] (v[k] - v[0]) W_O` from key `k`. A pattern's row adds up to 1, so what is left is
`v[0] W_O`, which is the same at every position of every prompt and counts as a bias. A neuron writes its
activation times its row of `W_out`. A post-norm is frozen, and scales all of them. Nothing here is centred.

Where a prompt starts with a real token, `v[0]` stands for the value that BOS would have there. What a head
writes from key 0 is then what that token gives beyond a bare sink. A learned sink has no value, so
in a model with one, `v[0]` stands for 0.
"""

from collections.abc import Iterator

import torch
from jaxtyping import Float, Int
from torch import Tensor

from attribution.engine.forward import ForwardPass
from attribution.models.sublayers.attention import Attention, AttentionPass
from attribution.models.sublayers.experts import Experts, routing_of
from attribution.models.sublayers.feedforward import Feedforward, MlpPass
from attribution.models.sublayers.patterns import Tile
from attribution.models.transfers import is_on_host
from graphs.schema.kinds import Kind
from graphs.schema.names import NodeName

_PADDED_BLINDLY = 256  # vectors. For so few, asking a GPU for the longest row costs more than it saves


def sink_values(at: AttentionPass) -> Float[Tensor, "head d_head"]:
    """`v[0]`."""
    return at.heads.value[:, 0] if at.resting is None else at.resting


def key_values(at: AttentionPass) -> Float[Tensor, "head key d_head"]:
    """`v[k] - v[0]`."""
    return at.heads.value - sink_values(at)[:, None]


def head_sums(
    attention: Attention,
    at: AttentionPass,
    rows: Int[Tensor, "n"] | slice,
    baseline: Float[Tensor, "*n head d_head"],
) -> Float[Tensor, "head n d_model"]:
    """What each head writes at these rows, beyond what it would if every key had the `baseline` value."""
    return attention.head_writes((at.z[rows] - baseline).transpose(0, 1), at.raw[rows])


def _through_own_head(
    vectors: Float[Tensor, "n d_in"], head: Int[Tensor, "n"], weights: Float[Tensor, "head d_in d_out"]
) -> Float[Tensor, "n d_out"]:
    """Multiplies each vector by its own head's matrix. The heads' vectors are padded to one length."""
    counts = torch.nn.functional.one_hot(head, len(weights)).cumsum(0)
    slot = counts.gather(1, head[:, None])[:, 0] - 1
    is_measured = len(slot) > (0 if is_on_host(slot) else _PADDED_BLINDLY)
    padded = vectors.new_zeros(
        len(weights), int(slot.max()) + 1 if is_measured else len(slot), vectors.shape[1]
    )
    padded[head, slot] = vectors
    return (padded @ weights)[head, slot]


def head_key_directions(
    attention: Attention,
    at: AttentionPass,
    head: Int[Tensor, "n"],
    row: Int[Tensor, "n"],
    key: Int[Tensor, "n"],
) -> Float[Tensor, "n d_model"]:
    """`(v[k] - v[0]) W_O`: what a head writes from a key for each unit of attention."""
    values = at.heads.value[head, key] - sink_values(at)[head]
    return attention.post_norm.frozen(_through_own_head(values, head, attention.w_o), at.raw[row])


def head_key_readings(
    attention: Attention,
    at: AttentionPass,
    head: Int[Tensor, "n"],
    row: Int[Tensor, "n"],
    key: Int[Tensor, "n"],
    reading: Float[Tensor, "n d_model"],
) -> tuple[Float[Tensor, "n d_model"], Float[Tensor, "n"]]:
    """Takes readings of `head_key_directions` to readings of the input at the key, and their constants."""
    of_value = _through_own_head(
        attention.post_norm.frozen_transposed(reading, at.raw[row]), head, attention.w_o.mT
    )
    w_v = attention.value.weight.T.unflatten(0, (-1, attention.d_head))  # a group of heads shares one
    of_normed = _through_own_head(of_value, head * len(w_v) // attention.n_heads, w_v)
    constants = (of_value * (attention.value_at_zero - sink_values(at))[head]).sum(1)
    return attention.norm.frozen_transposed(of_normed, at.input[key]), constants


def head_key_effects(
    forward: ForwardPass, layer: int, gradients: Float[Tensor, "gradient position d_model"]
) -> Iterator[tuple[Tile, Float[Tensor, "gradient head query key"]]]:
    """`gradient . write` for every head, query and key, but on the host for tiles with no gradient."""
    attention, at = forward.block(layer).attention, forward.block_pass(layer).attention
    values = key_values(at)
    for tile in attention.tiles(at.heads):
        if not is_on_host(gradients) or gradients[:, tile.queries].any():
            z = attention.read_heads(gradients[:, tile.queries], at.raw[tile.queries]).transpose(1, 2)
            yield tile, (z @ values[:, tile.keys].mT).mul_(tile.pattern())


def leading_keys(
    at: AttentionPass, pattern: Float[Tensor, "head n key"]
) -> tuple[Int[Tensor, "head n"], Float[Tensor, "head n"]]:
    """The key that each head takes most from, by `A |v[k] - v[0]|`, and its share of that over all keys."""
    sizes = pattern * key_values(at).norm(dim=-1)[:, None]
    largest, key = sizes.max(-1)
    return key, largest / sizes.sum(-1).clamp(min=torch.finfo(sizes.dtype).tiny)


def mlp_sums(mlp: Feedforward, at: MlpPass, rows: slice) -> Float[Tensor, "n d_model"]:
    """What all the neurons write together: the MLP's output less its bias."""
    return at.write[rows] - mlp.constant_write(at, rows)


def neuron_effects(
    forward: ForwardPass, layer: int, rows: Int[Tensor, "n"] | slice, gradient: Float[Tensor, "n d_model"]
) -> Float[Tensor, "n d_mlp"]:
    """`gradient . write` for every neuron at these rows."""
    mlp, at = forward.block(layer).mlp, forward.block_pass(layer).mlp
    return mlp.read_neurons(at, rows, gradient).mul_(mlp.activations(at, rows))


def write_direction(
    forward: ForwardPass, node: NodeName, rows: slice
) -> tuple[Float[Tensor, "row"], Float[Tensor, "row d_model"]]:
    """A write's activation at these rows, and its vector for each unit of that. An expert's is its weight."""
    block = forward.block(node.layer)
    at = forward.block_pass(node.layer)
    row = forward.positions[rows] - forward.span.start
    index = torch.full_like(row, node.index)
    ones = forward.residuals[0].new_ones(len(row))
    if node.kind == Kind.NEURON:
        return block.mlp.activations(at.mlp, row, index), block.mlp.neuron_directions(index, at.mlp.raw[row])
    if node.kind == Kind.EXPERT:
        assert isinstance(block.mlp, Experts)
        weight = routing_of(at.mlp).by_expert[row, node.index]
        return weight, block.mlp.output_of(node.index, at.mlp.input[row])
    if node.kind == Kind.MLP:
        return ones, mlp_sums(block.mlp, at.mlp, rows)
    if node.kind == Kind.HEAD:
        resting = sink_values(at.attention)
        return ones, head_sums(block.attention, at.attention, rows, resting)[node.index]
    keys = torch.full_like(row, node.key)
    directions = head_key_directions(block.attention, at.attention, index, row, keys)
    return forward.pattern_rows(node.layer, row)[node.index, :, node.key], directions
