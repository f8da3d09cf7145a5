"""Taking components out of the real model, one at a time, beside what the graph predicts of that."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from attribution.analysis.verification.results import Ablation, Agreement, agreement
from attribution.engine.bases.basis import Basis, Reader
from attribution.engine.bases.residual import ResidualBasis
from attribution.engine.bases.writes import WriteBasis
from attribution.engine.components import Components, node_names
from attribution.inputs.targets import Reading
from attribution.models.runner import AddWrites, run
from attribution.tracing.nodes import NodeIndex, components_in, to_numpy
from attribution.tracing.objectives import TracedTarget
from attribution.tracing.selection import find_candidates
from attribution.tracing.state import PromptState
from dictionaries.progress import progress
from graphs.analysis.influence import influence
from graphs.schema.kinds import ERRORS, NAMED, UNITS
from graphs.schema.tables import Floats, GraphData, Mask

REMOVABLE = (*NAMED, *ERRORS)  # the model is never without its biases and its sink


def drawn(allowed: Mask, count: int, seed: int) -> Mask:
    """At most `count` of those that are allowed, at random."""
    order = torch.randperm(int(allowed.sum()), generator=torch.Generator().manual_seed(seed))
    chosen = allowed.copy()
    chosen[allowed] = order.numpy() < count
    return chosen


def changes_without(
    basis: Basis, step: int, removed: Components, depth: int
) -> Iterator[Float[Tensor, "batch n d_model"]]:
    """How the stream at `depth` changes without each component, `step` of them at a time.

    A clean copy runs in each batch, so that it rounds as the others do.
    """
    forward = basis.forward
    first_layer, of_attention = divmod(removed.depth, 2)
    for first in range(0, len(removed), step):
        batch = removed[first : first + step]
        start = int(batch.position[0])
        clean = forward.residuals[first_layer][start:].repeat(len(batch) + 1, 1, 1)
        taken_out = {
            later: _taken_out(basis.later_write(batch, later), clean, start)
            for later in basis.growing
            if later > 2 * first_layer
        }
        if of_attention:
            taken_out[removed.depth] = _taken_out(batch, clean, start)
        x, middles = run(
            forward.transformer,
            clean if of_attention else clean + _taken_out(batch, clean, start),
            [AddWrites(taken_out)],
            record=lambda layer, done: done.mlp.input if 2 * layer + 1 == depth else None,
            prefix=forward.prefix(start),
            first_layer=first_layer,
            stop_layer=(depth + 1) // 2,
        )
        x = x if not middles or middles[-1] is None else middles[-1]
        yield torch.nn.functional.pad(x[:-1] - x[-1], (0, 0, start, 0))


def _taken_out(removed: Components, like: Float[Tensor, "batch n d_model"], start: int) -> Tensor:
    """For each sequence of the batch, minus its own component at its position."""
    change = torch.zeros_like(like)
    change[range(len(removed)), removed.position - start] = -removed.vectors()
    return change


def ablate_nodes(
    state: PromptState, target: TracedTarget, data: GraphData, count: int, seed: int
) -> tuple[list[Agreement], list[Ablation]]:
    """Ablates a random draw of the units that have a path to the outputs, and one of the kept nodes."""
    objective = target.objective
    index = NodeIndex(data.nodes, state.model.device)
    candidates = find_candidates(state.graph_basis, state.extent, target)
    kind = candidates.footprints.kind
    in_graph = to_numpy(index.has(candidates.ids))
    is_unit = drawn(np.isin(kind, UNITS), count, seed)
    is_kept = drawn(in_graph & np.isin(kind, REMOVABLE), count, seed)
    chosen = is_unit | is_kept
    groups = candidates.groups(chosen)[::-1]

    clean = state.forward.stream(objective.depth)
    step = state.budget.batch_size
    falls = [clean[0, :0]]
    with progress("Ablating", int(chosen.sum()), unit="nodes") as bar:
        for change in (
            change
            for group in groups
            for change in changes_without(state.basis, step, group, objective.depth)
        ):
            falls.append(objective.total(clean) - objective.total(clean + change))
            bar.update(len(change))
    measured = to_numpy(torch.cat(falls))

    # What the graph says is read from the graph.
    rows = index.rows(candidates.ids)[chosen]
    in_graph, is_unit, is_kept = (mask[chosen] for mask in (in_graph, is_unit, is_kept))
    fresh = to_numpy(torch.cat([state.basis.effects(group, target.gradients.frozen) for group in groups]))
    effect = np.where(in_graph, data.nodes.effect[rows], candidates.effect[chosen])
    frozen = np.where(in_graph, data.nodes.frozen_effect[rows], fresh)
    found = [
        agreement(name, over, predicted[draw], measured[draw])
        for over, draw in ((f"random {data.provenance.basis}", is_unit), ("kept nodes", is_kept))
        for name, predicted in (("effect", effect), ("frozen_effect", frozen))
    ]
    found.append(
        agreement("influence", "kept nodes", influence(data)[rows][is_kept], measured[is_kept], signed=False)
    )
    names = (str(name) for group in groups for name in node_names(group.names))
    return found, list(map(Ablation, names, in_graph.tolist(), effect.tolist(), measured.tolist()))


_STRONGEST = 10  # edges at one end: the weakest of a graph's edges would measure only rounding


def ablate_edges(
    state: PromptState, target: TracedTarget, data: GraphData, count: int, seed: int
) -> list[Agreement]:
    """Sets edges against real ablations. A feature has an activation to measure, and a write has not."""
    index = NodeIndex(data.nodes, state.model.device)
    if isinstance(state.basis, WriteBasis):
        trials = {target.reader.reading: _write_trials(state.basis, target.reader, data, index, count, seed)}
    else:
        assert isinstance(state.basis, ResidualBasis)
        trials = _feature_trials(state.basis, state.budget.batch_size, index, count, seed)
    found = []
    for reading, (predicted, crossing, value, *activation) in trials.items():
        found += [
            agreement(reading, "value", predicted, value),
            agreement(reading, "value, across positions", predicted[crossing > 0], value[crossing > 0]),
            *(agreement(reading, "activation", predicted, fall) for fall in activation),
        ]
    return found


def _write_trials(
    basis: WriteBasis, reader: Reader, data: GraphData, index: NodeIndex, count: int, seed: int
) -> Floats:
    """For the strongest edges into some kept targets: the weight, whether it crosses, and the fall."""
    edges = data.edges
    has_edges = np.bincount(edges.target, minlength=len(data.nodes)) > 0
    has_edges[: data.n_outputs] = False
    trials = [np.empty((3, 0))]
    for row in np.flatnonzero(drawn(has_edges, math.ceil(count / _STRONGEST), seed)):
        incoming = np.flatnonzero(edges.target == row)
        incoming = incoming[np.argsort(-np.abs(edges.weight[incoming]))[:_STRONGEST]]
        depth = int(data.nodes.depth[row])
        component = components_in(basis, index.ids[[row]], depth)[0]
        sources = Components.joined(depth, components_in(basis, index.ids[edges.source[incoming]], depth))
        weight = dict(zip(edges.source[incoming].tolist(), edges.weight[incoming].tolist(), strict=True))

        value = basis.value_function(component, reader)
        sources = basis.grown(sources, basis.read_depth(depth))
        clean = basis.forward.stream(basis.read_depth(depth))
        removals = zip(sources.position[:, None], sources.vectors()[:, None], strict=True)
        ablated = [value(clean.index_add(0, position, -vector)) for position, vector in removals]
        falls = to_numpy(value(clean) - torch.stack(ablated)).ravel()
        predicted = [weight[source] for source in index.rows(sources.ids).tolist()]
        trials.append(np.array([predicted, to_numpy(sources.position != component.position), falls]))
    return np.concatenate(trials, axis=1)


def _feature_trials(
    basis: ResidualBasis, step: int, index: NodeIndex, count: int, seed: int
) -> dict[Reading, Floats]:
    """By reading: the trials of some kept sources, each with its strongest edges into kept features."""
    tables = list(map(basis.components, basis.depths))
    targets = [
        table[table.is_new & basis.has_activation(table) & index.has(table.ids)] for table in tables[1:]
    ]
    allowed = [
        to_numpy(index.has(table.ids)) & np.isin(to_numpy(table.kind), REMOVABLE) & bool(len(above))
        for table, above in zip(tables, targets, strict=False)
    ]
    if not allowed:
        return {}
    chosen = np.split(drawn(np.concatenate(allowed), count, seed), np.cumsum(list(map(len, allowed)))[:-1])
    by_layer = [
        _through_one_block(basis, step, table[torch.from_numpy(mask)], above)
        for table, mask, above in zip(tables, chosen, targets, strict=False)
        if mask.any()
    ]
    readings = by_layer[0] if by_layer else ()
    return {reading: np.concatenate([layer[reading] for layer in by_layer], axis=1) for reading in readings}


def _through_one_block(
    basis: ResidualBasis, step: int, sources: Components, targets: Components
) -> dict[Reading, Floats]:
    """By reading: each edge, whether it crosses, and the falls in its target's value and activation.

    All but the second are shares of the target's activation, so that layers compare.
    """
    dictionary = basis.layers.get(targets.depth // 2)
    has_encoder = dictionary is None or dictionary.has_encoder
    readings: Sequence[Reading] = ("decoder", "encoder") if has_encoder else ("decoder",)
    vectors = {reading: basis.readings(targets, Reader(reading, {}))[0] for reading in readings}
    values: dict[Reading, list[Tensor]] = {reading: [] for reading in readings}
    activations = []
    for change in (
        change for batch in changes_without(basis, step, sources, targets.depth) for change in batch
    ):
        for reading in readings:
            values[reading].append(-vectors[reading].dot(change))
        after = basis.activations(targets, basis.forward.stream(targets.depth) + change)
        activations.append(1 - after / targets.activation)

    trials = {}
    for reading in readings:
        unit = targets.vectors().square().sum(1) if reading == "decoder" else targets.activation
        weights = torch.cat(
            [piece.weights() for piece in basis.edges([targets], Reader(reading, {}), sources.ids)], dim=1
        )
        crossing = (sources.position[:, None] != targets.position).to(weights.dtype)
        table = torch.stack(
            [weights / unit, crossing, torch.stack(values[reading]) / unit, torch.stack(activations)]
        )
        top = table[0].abs().topk(min(_STRONGEST, len(targets))).indices
        table = table.gather(2, top.expand(4, -1, -1)).flatten(1)
        trials[reading] = to_numpy(table[:, table[0] != 0])
    return trials
