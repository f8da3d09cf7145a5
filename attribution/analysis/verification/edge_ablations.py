"""Taking an edge's source out of the input of one real block or sublayer, and measuring the edge's target."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from attribution.analysis.verification.ablations import REMOVABLE, changes_without, drawn
from attribution.analysis.verification.agreement import agreement
from attribution.analysis.verification.results import Agreement
from attribution.engine.bases.basis import Reader
from attribution.engine.bases.residual import ResidualBasis
from attribution.engine.bases.writes import WriteBasis
from attribution.engine.components import Components
from attribution.targets import Reading
from attribution.tracing.host import to_numpy
from attribution.tracing.nodes import NodeIndex, components_in
from attribution.tracing.state import PromptState
from attribution.tracing.target import TracedTarget
from graphs.schema.tables import Floats, GraphData

_STRONGEST = 10  # edges at one end: the weakest of a graph's edges would measure only rounding


def ablate_edges(
    state: PromptState, target: TracedTarget, data: GraphData, count: int, seed: int
) -> list[Agreement]:
    """Sets edges against real ablations. A feature has an activation to measure, and a write has not."""
    index = NodeIndex(data.nodes, state.model.device)
    if isinstance(state.basis, WriteBasis):
        trials = {
            target.reader.reading: _write_trials(state, state.basis, target.reader, data, index, count, seed)
        }
    else:
        assert isinstance(state.basis, ResidualBasis)
        trials = _feature_trials(state, state.basis, index, count, seed)
    found = []
    for reading, (predicted, crossing, value, *activation) in trials.items():
        found += [
            agreement(reading, "value", predicted, value),
            agreement(reading, "value, across positions", predicted[crossing > 0], value[crossing > 0]),
            *(agreement(reading, "activation", predicted, fall) for fall in activation),
        ]
    return found


def _write_trials(
    state: PromptState,
    basis: WriteBasis,
    reader: Reader,
    data: GraphData,
    index: NodeIndex,
    count: int,
    seed: int,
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
        component = components_in(state, index.ids[[row]], depth)[0]
        sources = Components.joined(depth, components_in(state, index.ids[edges.source[incoming]], depth))
        weight = dict(zip(edges.source[incoming].tolist(), edges.weight[incoming].tolist(), strict=True))

        value = basis.value_function(component, reader)
        sources = basis.grown(sources, basis.read_depth(depth))
        clean = state.forward.stream(basis.read_depth(depth))
        removals = zip(sources.position[:, None], sources.vectors()[:, None], strict=True)
        ablated = [value(clean.index_add(0, position, -vector)) for position, vector in removals]
        falls = to_numpy(value(clean) - torch.stack(ablated)).ravel()
        predicted = [weight[source] for source in index.rows(sources.ids).tolist()]
        trials.append(np.array([predicted, to_numpy(sources.position != component.position), falls]))
    return np.concatenate(trials, axis=1)


def _feature_trials(
    state: PromptState, basis: ResidualBasis, index: NodeIndex, count: int, seed: int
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
        _through_one_block(state, basis, table[torch.from_numpy(mask)], above)
        for table, mask, above in zip(tables, chosen, targets, strict=False)
        if mask.any()
    ]
    readings = by_layer[0] if by_layer else ()
    return {reading: np.concatenate([layer[reading] for layer in by_layer], axis=1) for reading in readings}


def _through_one_block(
    state: PromptState, basis: ResidualBasis, sources: Components, targets: Components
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
    for change in (change for batch in changes_without(state, sources, targets.depth) for change in batch):
        for reading in readings:
            values[reading].append(-vectors[reading].dot(change))
        after = basis.activations(targets, state.forward.stream(targets.depth) + change)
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
