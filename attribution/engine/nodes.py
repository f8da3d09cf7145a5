"""Rows of a graph's node table."""

from collections.abc import Sequence
from dataclasses import fields

import numpy as np
import torch
from jaxtyping import Bool, Int
from torch import Tensor

from attribution.engine.activations import Activations
from attribution.engine.arrays import to_numpy
from attribution.engine.components import node_keys
from attribution.engine.edges import Accounts
from attribution.engine.effects import Effects
from attribution.engine.labels import label
from attribution.engine.objective import Objective
from graphs.names import READOUTS, NodeName
from graphs.supernodes import LEAST_SIMILARITY
from graphs.tables import N_SOURCE_KINDS, Floats, Ints, Likenesses, Nodes, stacked


def _table(
    run: Activations, names: Sequence[NodeName], activation: Floats, effect: Floats, frozen_effect: Floats
) -> Nodes:
    return Nodes(
        kind=np.array([name.kind for name in names], dtype=np.int8),
        layer=np.array([name.layer for name in names], dtype=np.int32),
        position=np.array([name.position for name in names], dtype=np.int32),
        index=np.array([name.index for name in names], dtype=np.int32),
        label=np.array([label(run, name) for name in names], dtype=np.str_),
        activation=activation,
        effect=effect,
        frozen_effect=frozen_effect,
        value=np.zeros_like(effect),
        constant=np.zeros_like(effect),
        dropped=np.zeros_like(effect),
        dropped_abs=np.zeros((len(names), N_SOURCE_KINDS), dtype=effect.dtype),
    )


def output_nodes(run: Activations, objective: Objective) -> Nodes:
    """An output's effect is its own part of T."""
    effect = to_numpy(objective.weight * objective.value)
    activation = (
        np.ones_like(effect) if objective.component is None else to_numpy(objective.component.activation)
    )
    return _table(run, objective.outputs, activation, effect, effect)


def component_nodes(
    run: Activations, effects: Effects, layer: int, chosen: Bool[Tensor, "component"]
) -> Nodes:
    own = run.components(layer)[chosen]
    numbers = own.activation, effects.of(run, layer)[chosen], effects.frozen(own)
    return _table(run, own.names(), *map(to_numpy, numbers))


def settle(nodes: Nodes, rows: Ints, accounts: Accounts) -> None:
    for field in fields(accounts):
        getattr(nodes, field.name)[rows] = getattr(accounts, field.name)


def keys_of(run: Activations, nodes: Nodes) -> Int[Tensor, "node"]:
    columns = (nodes.kind, nodes.layer, nodes.position, nodes.index)
    return node_keys(*(torch.from_numpy(column.astype(np.int64)).to(run.model.device) for column in columns))


def rows_of(keys: Int[Tensor, "node"], wanted: Int[Tensor, "n"]) -> Ints:
    """Where each of `wanted` stands among `keys`. The row of one that is not there means nothing."""
    ascending, rows = keys.sort()
    return to_numpy(rows[torch.searchsorted(ascending, wanted).clamp(max=len(keys) - 1)])


def likenesses(run: Activations, nodes: Nodes) -> Likenesses:
    """What supernodes are made from later, when the vectors are no longer at hand."""
    keys, vectors = keys_of(run, nodes), run.stream[0].new_zeros(len(nodes), run.model.d_model)
    for layer in np.unique(nodes.layer[~np.isin(nodes.kind, READOUTS)]).tolist():
        all_ = run.components(layer)
        own = all_[all_.is_native & torch.isin(all_.keys, keys)]
        vectors[rows_of(keys, own.keys)] = torch.nn.functional.normalize(own.vectors(), dim=1)
    place = nodes.position.astype(np.int64) * 256 + nodes.kind
    order, found = np.argsort(place, kind="stable").astype(np.int32), []
    for rows in np.split(order, np.flatnonzero(np.diff(place[order])) + 1):
        own_vectors, layers = vectors[rows], nodes.layer[rows]
        cosine = to_numpy(own_vectors @ own_vectors.T)
        first, second = np.nonzero((cosine >= LEAST_SIMILARITY) & (layers[:, None] < layers))
        found.append(Likenesses(rows[first], rows[second], cosine[first, second]))
    return stacked(found)
