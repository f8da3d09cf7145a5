"""Taking components out of the real model, one at a time, beside what the graph predicts of that."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from attribution.engine.activations import Activations
from attribution.engine.arrays import to_numpy
from attribution.engine.assembly import Masks, eligible
from attribution.engine.components import Components
from attribution.engine.edges import into_components
from attribution.engine.effects import Effects
from attribution.engine.nodes import keys_of, rows_of
from attribution.engine.objective import Objective
from attribution.engine.readings import reading_vectors
from attribution.engine.rerun import batch_size, rerun_block
from attribution.targets import Reading
from attribution.verification.agreement import agreement
from attribution.verification.results import Ablation, Agreement
from dictionaries.progress import progress
from graphs.influence import influence
from graphs.names import Kind
from graphs.tables import Floats, GraphData

_EDGES_A_SOURCE = 10  # its strongest: the weakest of a graph's edges would measure only rounding


def _drawn(masks: Masks, count: int, seed: int) -> Masks:
    """At most `count` of all that the masks allow, at random."""
    allowed = torch.cat(list(masks))
    order = torch.randperm(int(allowed.sum()), generator=torch.Generator().manual_seed(seed))
    return allowed.masked_scatter(allowed, (order < count).to(allowed.device)).split(list(map(len, masks)))


def _removable(components: Components, keys: Tensor) -> Bool[Tensor, "component"]:
    """The graph's nodes but for biases and the sink, which the model is never without."""
    return torch.isin(components.keys, keys) & (components.kind != Kind.BIAS) & (components.kind != Kind.SINK)


def _changes(run: Activations, removed: Components, layer: int) -> Iterator[Float[Tensor, "batch n d_model"]]:
    """How x_layer changes without each component. A clean copy runs in each batch, and rounds as they do."""
    for first in range(0, len(removed), step := batch_size(run)):
        own = removed[first : first + step]
        start, copies = int(own.position[0]), torch.arange(len(own), device=run.model.device)
        x = run.stream[own.layer][start:].repeat(len(own) + 1, 1, 1)
        x[copies, own.position - start] -= own.vectors()
        for block in range(own.layer, layer):
            x = rerun_block(run, block, x)
        yield torch.nn.functional.pad(x[:-1] - x[-1], (0, 0, start, 0))


def ablate_nodes(
    run: Activations, objective: Objective, effects: Effects, data: GraphData, count: int, seed: int
) -> tuple[list[Agreement], list[Ablation]]:
    """A random draw of the active features that have a path to the outputs, and one of the kept nodes."""
    keys, candidates = keys_of(run, data.nodes), eligible(run, objective.outputs)
    layers = [(run.components(layer), mask) for layer, mask in enumerate(candidates)]
    features = _drawn([mask & (own.kind == Kind.FEATURE) for own, mask in layers], count, seed)
    kept = _drawn([mask & _removable(own, keys) for own, mask in layers], count, seed)
    chosen = [first | second for first, second in zip(features, kept, strict=True)]

    clean, columns, names = run.stream[objective.layer], [], []
    with progress("Ablating", sum(int(mask.sum()) for mask in chosen), unit="nodes") as bar:
        for layer, mask in enumerate(chosen):
            own, falls = run.components(layer)[mask], [clean[0, :0]]
            for change in _changes(run, own, objective.layer):
                falls.append(objective.total(clean) - objective.total(clean + change))
                bar.update(len(change))
            names += own.names()
            numbers = torch.cat(falls), effects.of(run, layer)[mask], effects.frozen(own)
            columns.append((own.keys, features[layer][mask], kept[layer][mask], *numbers))
    own_keys, *rest = (torch.cat(column) for column in zip(*columns, strict=True))
    is_feature, is_kept, measured, effect, frozen = map(to_numpy, rest)

    # What the graph says is read from the graph.
    rows, in_graph, nodes = rows_of(keys, own_keys), to_numpy(torch.isin(own_keys, keys)), data.nodes
    effect, frozen = (
        np.where(in_graph, own[rows], new)
        for own, new in ((nodes.effect, effect), (nodes.frozen_effect, frozen))
    )
    found = [
        agreement(name, over, predicted[drawn], measured[drawn])
        for over, drawn in (("random features", is_feature), ("kept nodes", is_kept))
        for name, predicted in (("effect", effect), ("frozen_effect", frozen))
    ]
    found.append(
        agreement("influence", "kept nodes", influence(data)[rows][is_kept], measured[is_kept], signed=False)
    )
    listed = zip(map(str, names), in_graph.tolist(), effect.tolist(), measured.tolist(), strict=True)
    return found, [Ablation(*row) for row in listed]


def ablate_edges(run: Activations, data: GraphData, count: int, seed: int) -> list[Agreement]:
    """Kept sources are taken out of one block's input, and the kept features above are measured."""
    keys, layers = keys_of(run, data.nodes), range(run.model.n_layers)
    if not layers:
        return []
    above = [run.components(layer + 1) for layer in layers]
    targets = [own[own.is_native & (own.kind == Kind.FEATURE) & torch.isin(own.keys, keys)] for own in above]
    sources = _drawn(
        [_removable(run.components(i), keys) & bool(len(targets[i])) for i in layers], count, seed
    )
    by_layer = [
        _edge_trials(run, run.components(i)[sources[i]], targets[i]) for i in layers if sources[i].any()
    ]
    found = []
    for reading in by_layer[0] if by_layer else ():
        predicted, value, activation, crossing = np.concatenate([own[reading] for own in by_layer], axis=1)
        found += [
            agreement(reading, "value", predicted, value),
            agreement(reading, "value, across positions", predicted[crossing > 0], value[crossing > 0]),
            agreement(reading, "activation", predicted, activation),
        ]
    return found


def _edge_trials(run: Activations, sources: Components, targets: Components) -> dict[str, Floats]:
    """By reading: each edge, the falls in its target's value and activation, and whether it crosses.

    The first three are shares of the target's activation, so that layers compare.
    """
    layer, dictionary = targets.layer, run.dictionaries.layers[targets.layer]
    readings: Sequence[Reading] = ("decoder", "encoder") if dictionary.has_encoder else ("decoder",)
    vectors = {reading: reading_vectors(run, targets, reading)[0] for reading in readings}
    positions, place = targets.position.unique(return_inverse=True)
    values: dict[str, list[Tensor]] = {reading: [] for reading in readings}
    activations = []
    for change in (change for batch in _changes(run, sources, layer) for change in batch):
        for reading in readings:
            values[reading].append(-vectors[reading].dot(change))
        after = dictionary.encode((run.stream[layer] + change)[positions])[place, targets.index]
        activations.append(1 - after / targets.activation)

    trials: dict[str, Floats] = {}
    for reading in readings:
        unit = targets.vectors().square().sum(1) if reading == "decoder" else targets.activation
        weights = torch.cat(
            [piece.weights() for piece in into_components(run, sources, targets, reading)], dim=1
        )
        crossing = (sources.position[:, None] != targets.position).to(weights.dtype)
        table = torch.stack(
            [weights / unit, torch.stack(values[reading]) / unit, torch.stack(activations), crossing]
        )
        top = table[0].abs().topk(min(_EDGES_A_SOURCE, len(targets))).indices
        table = table.gather(2, top.expand(4, -1, -1)).flatten(1)
        trials[reading] = to_numpy(table[:, table[0] != 0])
    return trials
