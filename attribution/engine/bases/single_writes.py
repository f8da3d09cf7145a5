"""One head's or one neuron's write, as steering edits it, and the writes that stand in for it in controls."""

from collections.abc import Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from attribution.engine import writes
from attribution.engine.bases.basis import draw_another
from attribution.engine.components import Components, named
from attribution.engine.forward import ForwardPass
from graphs.schema.kinds import KINDS, Kind
from graphs.schema.names import NodeName

STAND_INS = {
    Kind.HEAD: "the writes of random heads of the same layer",
    Kind.NEURON: "random neurons of the same MLP",
    Kind.MLP: "the MLP's own activations in shuffled order",
}
_ACTIVE_NEURONS = 64  # at a position


def direction(
    forward: ForwardPass, node: NodeName, rows: slice
) -> tuple[Float[Tensor, "row"], Float[Tensor, "row d_model"]]:
    """The write's activation at these rows, and its vector for each unit of that."""
    block = forward.block(node.layer)
    at = forward.block_pass(node.layer)
    row = forward.positions[rows] - forward.span.start
    index = torch.full_like(row, node.index)
    ones = forward.residuals[0].new_ones(len(row))
    if node.kind == Kind.NEURON:
        activations = writes.activations(block.mlp, at.mlp, row, index)
        return activations, block.mlp.neuron_directions(index, at.mlp.raw[row])
    if node.kind == Kind.MLP:
        return ones, writes.mlp_sums(block.mlp, at.mlp, rows)
    if node.kind == Kind.HEAD:
        resting = writes.sink_values(at.attention)
        return ones, writes.head_sums(block.attention, at.attention, rows, resting)[node.index]
    keys = torch.full_like(row, node.key)
    directions = writes.head_key_directions(block.attention, at.attention, index, row, keys)
    return forward.pattern_rows(node.layer, row)[node.index, :, node.key], directions


def stand_in(
    forward: ForwardPass, node: NodeName, generator: torch.Generator
) -> Float[Tensor, "d_model"] | None:
    """Draws one of `STAND_INS`, if the model has any."""
    mlp = forward.block(node.layer).mlp
    rows = slice(node.position, node.position + 1)
    if node.kind == Kind.MLP:
        activations = writes.activations(mlp, forward.block_pass(node.layer).mlp, rows)
        shuffled = activations[:, torch.randperm(mlp.n_neurons, generator=generator)]
        vectors = mlp.post_norm.linear(mlp.down.linear(shuffled))
    else:
        is_head = KINDS[node.kind].sublayer == "attention"
        n_peers = forward.transformer.blocks.shape.n_heads if is_head else mlp.n_neurons
        if n_peers < 2:
            return None
        index = draw_another(n_peers, node.index, generator)
        _, vectors = direction(
            forward, NodeName(Kind.HEAD if is_head else Kind.NEURON, node.layer, index=index), rows
        )
    return vectors[0] if vectors.any() else None


def most_active_neurons(forward: ForwardPass, layer: int, positions: Sequence[int]) -> Components:
    mlp = forward.block(layer).mlp
    at = forward.block_pass(layer).mlp
    rows = forward.positions[list(positions)]
    neurons = writes.activations(mlp, at, rows).abs().topk(min(_ACTIVE_NEURONS, mlp.n_neurons)).indices
    names = named(Kind.NEURON, layer, rows[:, None], neurons)
    _, _, position, neuron, _ = names.T
    directions = mlp.neuron_directions(neuron, at.raw[position])
    return Components.of(2 * layer + 2, names, directions, writes.activations(mlp, at, position, neuron))
