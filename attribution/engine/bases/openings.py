"""Taking keys, experts and neurons out of their sums: choosing them, and their components.

Where there is a `twin`, an effect is the prompt's less the twin's. A basis with no sums has nothing to open.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from attribution.engine import writes
from attribution.engine.bases.basis import Basis, Splitting
from attribution.engine.components import Components, Names, named, node_ids, node_names
from attribution.engine.edges import Incoming, PointEdges
from attribution.engine.forward import ForwardPass
from attribution.engine.gradients import ByBlock, ByDepth, Gradients
from attribution.engine.top_k import Largest
from attribution.models.sublayers.experts import routing_of
from attribution.models.transfers import is_on_host
from graphs.schema.kinds import Kind
from graphs.schema.names import NodeName

NODES_A_NEURON = 25  # a graph opens one neuron for this many nodes


@dataclass(frozen=True)
class Unlisted:
    """The heads' writes from single keys that were too weak to be opened."""

    count: int = 0
    effect: dict[int, float] = field(default_factory=dict)  # by layer: the sum of their absolute effects


def open_for_graph(
    basis: Basis, gradients: Gradients, max_nodes: int | None, twin: ForwardPass | None
) -> tuple[Basis, Unlisted]:
    """Opens the chosen experts, and the keys and the neurons of most effect. Few neurons may be nodes.

    Describing a neuron takes two passes over the vocabulary, and most say little alone.
    """
    depth = max(gradients.real)
    if max_nodes is None:
        return basis.opening(every_part(basis, depth)), Unlisted()
    experts = [
        chosen_experts(side, basis.summed, depth) for side in (basis.forward, twin) if side is not None
    ]
    real = _where_summed(basis, gradients.real)
    keys, left_out = strongest_keys(basis.forward, [real, gradients.frozen], max_nodes, twin)
    n_neurons = math.ceil(max_nodes / NODES_A_NEURON)
    neurons = strongest_neurons(basis.forward, real, gradients.neurons, n_neurons, twin)
    unlisted = Unlisted(count_keys(basis, depth) - len(keys), left_out)
    return basis.opening(torch.cat([keys, neurons, *experts])), unlisted


def chosen_experts(forward: ForwardPass, summed: Sequence[int], depth: int) -> Names:
    """Those of every position, in the sums that are born by `depth`."""
    positions = forward.positions[forward.first_position :]
    names = [named(Kind.EXPERT, 0, positions[:0])]
    if forward.transformer.blocks.shape.n_experts:
        for layer in (born // 2 - 1 for born in summed if born % 2 == 0 and born <= depth):
            chosen = routing_of(forward.block_pass(layer).mlp).chosen[positions]
            names.append(named(Kind.EXPERT, layer, positions[:, None], chosen))
    return torch.cat(names)


def strongest_parts(
    basis: Basis, node: NodeName, gradients: ByDepth, count: int, twin: ForwardPass | None
) -> list[NodeName]:
    """If the node is a sum, its unopened parts of most effect."""
    is_sum = node.kind in (Kind.HEAD, Kind.MLP, Kind.MLP_REST, Kind.EXPERT, Kind.EXPERT_REST)
    if not is_sum or node.depth not in _where_summed(basis, gradients):
        return []
    names, sizes = _parts_of(basis.forward, node.whole, gradients[node.depth], twin)
    if node.kind != Kind.HEAD:
        sizes *= ~torch.isin(node_ids(names), node_ids(basis.opened))
    if node.kind in (Kind.EXPERT, Kind.EXPERT_REST):
        sizes *= names[:, 3] // basis.forward.transformer.blocks.shape.expert_width == node.index
    return node_names(names[sizes.topk(min(count, int(sizes.count_nonzero()))).indices])


def strongest_inputs(basis: Basis, incoming: Incoming, column: int, count: int) -> list[NodeName]:
    """The heads' writes from one key with the largest edges into a target. MLPs are nodes unopened."""
    if not isinstance(incoming, PointEdges):
        return []
    reading = incoming.readings[column : column + 1]
    vectors = torch.zeros_like(basis.forward.residuals[0]).index_copy_(0, reading.position, reading.vectors)
    everywhere = _where_summed(basis, dict.fromkeys(range(int(reading.depth) + 1), vectors))
    n_opened = int((basis.opened[:, 2] == reading.position).sum())
    return node_names(strongest_keys(basis.forward, [everywhere], count + n_opened)[0])


def head_layers(basis: Splitting, depth: int) -> list[int]:
    """The blocks whose heads are components, and have written by `depth`."""
    return [born // 2 for born in basis.summed if born % 2 and born <= depth]


def count_keys(basis: Basis, depth: int) -> int:
    """How many writes of a head from a key are born by `depth`."""
    seen = keys_seen(basis.forward, basis.forward.positions, head_layers(basis, depth))
    return int(seen.sum()) * basis.forward.transformer.blocks.shape.n_heads


def _where_summed(basis: Basis, gradients: ByDepth) -> ByDepth:
    return {depth: gradients[depth] for depth in basis.summed if depth in gradients}


def keys_seen(forward: ForwardPass, positions: Int[Tensor, "n"], layers: list[int]) -> Int[Tensor, "n layer"]:
    """How many keys other than a bare sink each position sees in each of these layers."""
    windows = [forward.transformer.blocks.windows[layer] or len(forward.span) for layer in layers]
    return (positions[:, None] + 1 - forward.first_position).minimum(positions.new_tensor(windows))


def every_part(basis: Basis, depth: int, neurons: bool = True) -> Names:
    """The names of all the keys, and all the neurons, in the sums that are born by `depth`."""
    blocks = basis.forward.transformer.blocks
    positions = basis.forward.positions[basis.forward.first_position :]
    heads = torch.arange(blocks.shape.n_heads, device=positions.device)
    units = torch.arange(blocks.shape.n_neurons * neurons, device=positions.device)
    names = [named(Kind.NEURON, 0, positions[:0])]
    for layer in head_layers(basis, depth):
        distance = positions[:, None] - positions
        is_seen = (distance >= 0) & (distance < (blocks.windows[layer] or len(positions)))
        query, key = positions[is_seen.nonzero()].T
        names.append(named(Kind.HEAD_KEY, layer, query[:, None], heads, key[:, None]))
    if blocks.shape.n_experts:
        experts = chosen_experts(basis.forward, basis.summed, depth)
        _, layers, places, expert, _ = experts.T[..., None]
        width = blocks.shape.expert_width
        return torch.cat(
            [*names, experts, named(Kind.NEURON, layers, places, expert * width + units[:width])]
        )
    for born in (born for born in basis.summed if born % 2 == 0 and born <= depth):
        names.append(named(Kind.NEURON, born // 2 - 1, positions[:, None], units))
    return torch.cat(names)


def strongest_keys(
    forward: ForwardPass, gradients: Sequence[ByDepth], count: int, twin: ForwardPass | None = None
) -> tuple[Names, dict[int, float]]:
    """The heads' writes from one key that have most effect by any of the gradients.

    It also returns, by layer, the absolute effect of all the others by the first gradient.
    """
    largest = Largest(count)
    totals = forward.residuals[0].new_zeros(forward.n_layers)
    for layer in (layer for layer in range(forward.n_layers) if 2 * layer + 1 in gradients[0]):
        stacked = torch.stack([by_depth[2 * layer + 1] for by_depth in gradients])
        of_twin = None if twin is None else writes.head_key_effects(twin, layer, stacked)
        for tile, effects in writes.head_key_effects(forward, layer, stacked):
            if of_twin is not None:
                effects -= next(of_twin)[1]
            sizes = effects.abs_()
            totals[layer] += sizes[0].sum()
            largest.add(layer, (0, tile.queries.start, tile.keys.start), sizes.amax(0), sizes[0])
    places, found = largest.result(n_axes=3, n_columns=2, like=totals)
    layers, head, query, key = places.T
    left_out = totals.index_add_(0, layers, found[:, 1], alpha=-1).clamp(min=0)
    return named(Kind.HEAD_KEY, layers, query, head, key), dict(enumerate(left_out.tolist()))


def _less_twin(
    effects: Callable[..., Tensor], forward: ForwardPass, twin: ForwardPass | None, *of: Any
) -> Tensor:
    return effects(forward, *of) if twin is None else effects(forward, *of) - effects(twin, *of)


def strongest_neurons(
    forward: ForwardPass, gradients: ByDepth, known: ByBlock, count: int, twin: ForwardPass | None
) -> Names:
    """The neurons, each at one position, that have most effect. Some blocks' own gradients may be `known`."""
    largest = Largest(count)
    for layer in (layer for layer in range(forward.n_layers) if 2 * layer + 2 in gradients):
        gradient = gradients[2 * layer + 2]
        start = forward.first_position
        if is_on_host(gradient):  # the last block matters at one position alone
            start += int(gradient[start:].any(1).byte().argmax())
        rows = slice(start, None)
        if layer in known and twin is None:
            activations = forward.block(layer).mlp.activations(forward.block_pass(layer).mlp, rows)
            effect = known[layer][rows] * activations
        else:
            effect = _less_twin(writes.neuron_effects, forward, twin, layer, rows, gradient[rows])
        largest.add(layer, (start, 0), effect)
    layers, position, neuron = largest.result(n_axes=2, n_columns=1, like=forward.residuals[0])[0].T
    return named(Kind.NEURON, layers, position, neuron)


def leading_neurons(
    forward: ForwardPass,
    layer: int,
    readings: Float[Tensor, "n d_model"],
    positions: Int[Tensor, "n"],
    count: int,
) -> Names:
    """The neurons below `layer` that these readings find most of, summed over their positions.

    Each is named at all of the positions, so that a contrast can match them.
    """
    largest = Largest(count)
    later = positions >= forward.first_position
    for block in range(layer):
        effect = writes.neuron_effects(forward, block, positions[later], readings[later])
        largest.add(block, (0, 0), effect.sum(0, keepdim=True))
    blocks, _, neuron = largest.result(n_axes=2, n_columns=1, like=readings)[0].T
    return named(Kind.NEURON, blocks, positions[later, None], neuron)


def _parts_of(
    forward: ForwardPass,
    whole: NodeName,
    gradient: Float[Tensor, "position d_model"],
    twin: ForwardPass | None,
) -> tuple[Names, Float[Tensor, "n"]]:
    """A head's keys or an MLP's neurons at one position, and the size of each one's effect."""
    row = forward.positions[whole.position, None]
    if whole.kind == Kind.MLP:
        effect = _less_twin(writes.neuron_effects, forward, twin, whole.layer, row, gradient[row])[0]
        neurons = torch.arange(len(effect), device=row.device)
        return named(Kind.NEURON, whole.layer, row, neurons), effect.abs()

    def by_key(side: ForwardPass) -> Float[Tensor, "key"]:
        at = side.block_pass(whole.layer).attention
        per_value = side.block(whole.layer).attention.read_heads(gradient[row], at.raw[row])[0, whole.index]
        pattern = side.pattern_rows(whole.layer, row)[whole.index, 0]
        return pattern * (writes.key_values(at)[whole.index] @ per_value)

    names = named(Kind.HEAD_KEY, whole.layer, row, whole.index, forward.positions)
    return names, _less_twin(by_key, forward, twin).abs()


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
    """The opened neurons and experts of a layer, and at each position the sum of any others."""
    depth = 2 * layer + 2
    mlp = forward.block(layer).mlp
    at = forward.block_pass(layer).mlp
    names = _opened_in(opened, Kind.NEURON, layer)
    _, _, position, neuron, _ = names.T
    directions = forward.centre(mlp.neuron_directions(neuron, at.raw[position]))
    parts = [Components.of(depth, names, directions, mlp.activations(at, position, neuron))]
    n_opened = position.bincount(minlength=len(at.raw))
    left = n_opened < mlp.n_neurons
    if mlp.n_experts:
        experts, is_opened = _expert_components(forward, _opened_in(opened, Kind.EXPERT, layer), parts[0])
        parts.append(experts)
        n_opened += is_opened.sum(1)
        left &= (routing_of(at).is_chosen & ~is_opened).any(1)
    rests = forward.centre(writes.mlp_sums(mlp, at, slice(None)))
    for part in parts:
        rests.index_add_(0, part.position, part.vectors(), alpha=-1)
    left &= forward.positions >= forward.first_position
    kinds = torch.where(n_opened[left] > 0, int(Kind.MLP_REST), int(Kind.MLP))
    return [*parts, Components.of(depth, named(kinds, layer, forward.positions[left]), rests[left])]


def _expert_components(
    forward: ForwardPass, names: Names, neurons: Components
) -> tuple[Components, Bool[Tensor, "position expert"]]:
    """The opened experts that are chosen, less their opened neurons. Their activation is their weight."""
    layer = neurons.depth // 2 - 1
    width = forward.transformer.blocks.shape.expert_width
    routing = routing_of(forward.block_pass(layer).mlp)
    is_opened = torch.zeros_like(routing.logits, dtype=torch.bool)
    is_opened[names[:, 2], names[:, 3]] = True
    neuron, slot = (routing.chosen[neurons.position] == neurons.index[:, None] // width).nonzero().T
    cells = neurons.position[neuron], slot
    taken = neurons.vectors()[neuron] / routing.weights[cells][:, None]
    directions = routing.outputs.index_put(cells, -taken, accumulate=True)
    # Whether it is a rest must not depend on the routing, or a twin's would have another name.
    n_taken = torch.zeros_like(is_opened, dtype=torch.long).index_put_(
        (neurons.position, neurons.index // width), torch.ones_like(neurons.index), accumulate=True
    )
    position, slot = (is_opened & (n_taken < width)).gather(1, routing.chosen).nonzero().T
    expert = routing.chosen[position, slot]
    kinds = torch.where(n_taken[position, expert] > 0, int(Kind.EXPERT_REST), int(Kind.EXPERT))
    names = named(kinds, layer, position, expert)
    found = Components.of(neurons.depth, names, directions[position, slot], routing.weights[position, slot])
    return found, is_opened


def neurons_of(forward: ForwardPass, opened: Names, targets: Components) -> Bool[Tensor, "target neuron"]:
    """The neurons that each of one MLP's components is made of."""
    layer = targets.depth // 2 - 1
    shape = forward.transformer.blocks.shape
    included = torch.ones(len(targets), shape.n_neurons, dtype=torch.bool, device=opened.device)

    def taken_from(rests: Sequence[Kind], kind: Kind) -> tuple[Tensor, Tensor]:
        _, _, position, index, _ = _opened_in(opened, kind, layer).T
        target, part = (
            ((targets.position[:, None] == position) & targets.is_among(rests)[:, None]).nonzero().T
        )
        return target, index[part]

    if shape.n_experts:
        by_expert = included.view(len(targets), shape.n_experts, -1)
        is_own = torch.arange(shape.n_experts, device=opened.device) == targets.index[:, None]
        by_expert &= (is_own | ~targets.is_among([Kind.EXPERT, Kind.EXPERT_REST])[:, None])[..., None]
        by_expert[taken_from([Kind.MLP_REST], Kind.EXPERT)] = False
    included[taken_from([Kind.MLP_REST, Kind.EXPERT_REST], Kind.NEURON)] = False
    alone = (targets.kind == Kind.NEURON).nonzero()[:, 0]
    included[alone] = False
    included[alone, targets.index[alone]] = True
    return included


def _opened_in(opened: Names, kind: Kind, layer: int) -> Names:
    return opened[(opened[:, 0] == kind) & (opened[:, 1] == layer)]
