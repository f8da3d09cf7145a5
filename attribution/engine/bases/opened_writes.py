"""The components that a sublayer writes, given the keys and the neurons that are `opened`."""

import torch
from jaxtyping import Bool
from torch import Tensor

from attribution.engine import writes
from attribution.engine.components import Components, Names, named
from attribution.engine.forward import ForwardPass
from graphs.schema.kinds import Kind


def key_components(forward: ForwardPass, opened: Names, layer: int) -> list[Components]:
    """The opened keys of a layer's heads. Their activation is the attention."""
    names = _opened_in(opened, Kind.HEAD_KEY, layer)
    if not len(names):
        return [Components.of(2 * layer + 1, names, forward.residuals[0][:0])]
    _, _, query, head, key = names.T
    queries, place = query.unique_consecutive(return_inverse=True)
    attention = forward.pattern_rows(layer, queries)[head, place, key]
    at = forward.block_pass(layer).attention
    directions = writes.head_key_directions(forward.block(layer).attention, at, head, query, key)
    return [Components.of(2 * layer + 1, names, forward.centre(directions), attention)]


def mlp_components(forward: ForwardPass, opened: Names, layer: int) -> list[Components]:
    """The opened neurons of a layer, and at each position the sum of the others, if there are any."""
    depth = 2 * layer + 2
    mlp = forward.block(layer).mlp
    at = forward.block_pass(layer).mlp
    names = _opened_in(opened, Kind.NEURON, layer)
    _, _, position, neuron, _ = names.T
    directions = forward.centre(mlp.neuron_directions(neuron, at.raw[position]))
    neurons = Components.of(depth, names, directions, writes.activations(mlp, at, position, neuron))
    rests = forward.centre(writes.mlp_sums(mlp, at, slice(None))).index_add_(
        0, position, neurons.vectors(), alpha=-1
    )
    n_opened = position.bincount(minlength=len(rests))
    left = (n_opened < mlp.n_neurons) & (forward.positions > 0)
    kinds = torch.where(n_opened[left] > 0, int(Kind.MLP_REST), int(Kind.MLP))
    return [neurons, Components.of(depth, named(kinds, layer, forward.positions[left]), rests[left])]


def neurons_of(forward: ForwardPass, opened: Names, targets: Components) -> Bool[Tensor, "target d_mlp"]:
    """The neurons that each of one MLP's components is made of."""
    _, _, position, neuron, _ = _opened_in(opened, Kind.NEURON, targets.depth // 2 - 1).T
    n_neurons = forward.transformer.blocks.shape.n_neurons
    included = torch.ones(len(targets), n_neurons, dtype=torch.bool, device=position.device)
    target, part = (
        ((targets.position[:, None] == position) & (targets.kind == Kind.MLP_REST)[:, None]).nonzero().T
    )
    included[target, neuron[part]] = False
    alone = (targets.kind == Kind.NEURON).nonzero()[:, 0]
    included[alone] = False
    included[alone, targets.index[alone]] = True
    return included


def _opened_in(opened: Names, kind: Kind, layer: int) -> Names:
    return opened[(opened[:, 0] == kind) & (opened[:, 1] == layer)]
