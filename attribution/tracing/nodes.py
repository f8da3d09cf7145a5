"""Rows of a graph's node table, and finding them again by their ids."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import normalize, pad

from attribution.engine.bases.basis import Basis
from attribution.engine.bases.differences import GraphBasis
from attribution.engine.components import Components, Names, names_of, node_ids, node_names, places_of
from attribution.engine.gradients import Gradients
from attribution.engine.objective import Objective
from attribution.tracing.state import PromptState
from graphs.analysis.supernodes import LEAST_SIMILARITY
from graphs.schema.kinds import DICTIONARY_PARTS, WRITES, Kind
from graphs.schema.tables import Cosines, Ints, Nodes, stacked


def to_numpy(tensor: Tensor) -> NDArray[Any]:
    """Floats keep their precision, and indices become 32-bit."""
    array = tensor.detach().cpu().numpy()
    return array.astype(np.int32) if array.dtype == np.int64 else array


class NodeIndex:
    """The rows of a node table, by node id."""

    def __init__(self, nodes: Nodes, device: torch.device) -> None:
        columns = np.column_stack([nodes.kind, nodes.layer, nodes.position, nodes.index, nodes.key])
        self.ids = node_ids(torch.from_numpy(columns).to(device, torch.long))
        self._ascending, self._rows = self.ids.sort()

    def has(self, ids: Int[Tensor, "n"]) -> Bool[Tensor, "n"]:
        return self._ascending[self._place(ids)] == ids

    def rows(self, ids: Int[Tensor, "n"]) -> Ints:
        """The row of an id that is not there means nothing."""
        return to_numpy(self._rows[self._place(ids)])

    def _place(self, ids: Int[Tensor, "n"]) -> Int[Tensor, "n"]:
        return torch.searchsorted(self._ascending, ids).clamp_(max=len(self.ids) - 1)


def _table(
    state: PromptState, names: Names, activations: Sequence[Tensor], effect: Tensor, frozen_effect: Tensor
) -> Nodes:
    """`activations` are the prompt's, and then any twin's."""
    kind, layer, position, index, key = to_numpy(names.T.contiguous())
    zeros = np.zeros_like(to_numpy(effect))
    reads = np.tile(np.array([-1, 0], np.int32), (len(names), 1))
    rows = np.flatnonzero(kind == Kind.HEAD).tolist()
    heads = node_names(names[rows])
    state.labels.prepare_heads((head.layer, head.position) for head in heads)
    for row, head in zip(rows, heads, strict=True):
        reads[row] = state.labels.read_by(head)
    return Nodes(
        kind=kind.astype(np.int8),
        layer=layer,
        position=position,
        index=index,
        key=key,
        read=reads[:, 0],
        reads_others=reads[:, 1].astype(bool),
        activation=to_numpy(activations[0]),
        twin_activation=to_numpy(activations[1]) if activations[1:] else zeros.copy(),
        effect=to_numpy(effect),
        frozen_effect=to_numpy(frozen_effect),
        value=zeros,
        constant=zeros.copy(),
        dropped=zeros.copy(),
        dropped_abs=np.zeros((len(names), len(Kind)), dtype=zeros.dtype),
    )


def output_nodes(state: PromptState, objective: Objective) -> Nodes:
    """An output's effect is its own part of T."""
    effect = objective.weight * objective.explained
    activation = torch.ones_like(effect) if objective.component is None else objective.component.activation
    activations = [activation] * (2 if state.twin else 1)
    return _table(state, names_of(objective.outputs, effect.device), activations, effect, effect)


def component_nodes(state: PromptState, gradients: Gradients, groups: Sequence[Components]) -> Nodes:
    """The rows of one or more groups of components, each at its birth. What they read is filled in later."""
    names = torch.cat([group.names for group in groups])
    activations = [torch.cat([group.activation for group in groups])]
    if state.twin is not None:
        activations = [_activations_in(side.basis, groups) for side in (state, state.twin)]
    return _table(
        state,
        names,
        activations,
        effect=torch.cat([state.basis.effects(group, gradients.real) for group in groups]),
        frozen_effect=torch.cat([state.basis.effects(group, gradients.frozen) for group in groups]),
    )


def _activations_in(basis: Basis, groups: Sequence[Components]) -> Float[Tensor, "n"]:
    """Those of the components of these names in one prompt. An absent one's is zero."""
    tables = [basis.components(group.depth) for group in groups]
    found = (
        pad(table.activation, (0, 1))[places_of(group.ids, table.ids)]
        for group, table in zip(groups, tables, strict=True)
    )
    return torch.cat(list(found))


def components_in(basis: GraphBasis, ids: Int[Tensor, "id"], depth: int) -> list[Components]:
    """The components with these ids, by the depth of their birth, from `depth` down."""
    tables = (basis.components(born) for born in reversed(basis.depths) if born <= depth)
    return [table[table.is_new & torch.isin(table.ids, ids)] for table in tables]


def node_cosines(nodes: Nodes, groups: Sequence[Components]) -> Cosines:
    """The pairs of nodes that supernodes can be made from later, when the vectors are no longer at hand.

    They join the copies of one concept that each layer's dictionary finds again. Writes have no such copies.
    """
    found = [Cosines(np.empty(0, np.int32), np.empty(0, np.int32), nodes.effect[:0])]
    if np.isin(nodes.kind, [*WRITES, *DICTIONARY_PARTS]).any():
        return found[0]
    like = groups[0].directions
    index = NodeIndex(nodes, like.device)
    vectors = like.new_zeros(len(nodes), like.shape[1])
    for group in groups:
        kept = index.has(group.ids)
        vectors[index.rows(group.ids[kept])] = normalize(group.vectors()[kept], dim=1)
    place = nodes.position.astype(np.int64) * 256 + nodes.kind
    order = np.argsort(place, kind="stable").astype(np.int32)
    for rows in np.split(order, np.flatnonzero(np.diff(place[order])) + 1):
        if len(rows) < 2:
            continue
        together = vectors[rows]
        layers = nodes.layer[rows]
        cosine = to_numpy(together @ together.T)
        first, second = np.nonzero((cosine >= LEAST_SIMILARITY) & (layers[:, None] < layers))
        found.append(Cosines(rows[first], rows[second], cosine[first, second]))
    return stacked(found)
