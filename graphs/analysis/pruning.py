"""Choosing a graph's nodes by effect before any edge is computed, and pruning a graph further."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from graphs.analysis.influence import effect_per_weight, kept_incoming
from graphs.schema.kinds import DEPTH_OFFSETS, KINDS, LASTING, OF_SUBLAYERS, READOUTS, TARGETS, Kind
from graphs.schema.names import Extent, NodeName
from graphs.schema.ranking import largest
from graphs.schema.tables import Edges, Floats, GraphData, Ints, Mask, Nodes, shown_units, taken

_OF_MLPS = [kind for kind, traits in KINDS.items() if traits.sublayer == "mlp"]


@dataclass(frozen=True, eq=False)
class Footprints:
    """Where each node stands in the stream, and what it reads. That decides which edges can exist."""

    kind: Ints
    position: Ints
    born: Ints  # it is a source at the depths from this one
    last: Ints  # to this one
    reads: Ints  # the depth of its sources, or -1 if no edge leads into it
    first: Ints  # their positions run from this one
    stop: Ints  # to just before this one


def footprints(
    extent: Extent, lasting: Sequence[Kind], kind: Ints, layer: Ints, position: Ints, key: Ints
) -> Footprints:
    """Of nodes, from the columns of their names. `lasting` kinds stay in the stream."""
    born = 2 * layer + np.take(DEPTH_OFFSETS, kind)
    block = (born - 1) // 2
    of_mlp = np.isin(kind, _OF_MLPS)
    reads = np.where(np.isin(kind, (*TARGETS, *READOUTS)), 2 * block + (of_mlp & (not extent.parallel)), -1)
    windows = np.array([window or extent.n_positions for window in (*extent.windows, None)])
    through_attention = ~of_mlp & ~np.isin(kind, READOUTS)
    first = np.where(through_attention, position + 1 - windows[block], position).clip(0)
    return Footprints(
        kind=kind,
        position=position,
        born=born,
        last=np.where(np.isin(kind, lasting), 2 * extent.n_layers, born),
        reads=reads,
        first=np.where(key >= 0, key, first),
        stop=np.where(key >= 0, key, position) + 1,
    )


def footprints_of(extent: Extent, names: Sequence[NodeName]) -> Footprints:
    """Of the outputs of a graph."""
    columns = np.array([(name.kind, name.layer, name.position, name.key) for name in names]).T
    return footprints(extent, (), *columns)


def _read_cells(extent: Extent, targets: Footprints, rows: Ints | slice = slice(None)) -> Mask:
    """Depth x position: the cells of the stream that these targets read."""
    starts = np.zeros((2 * extent.n_layers + 1, extent.n_positions + 1), dtype=np.int32)
    np.add.at(starts, (targets.reads[rows], targets.first[rows]), 1)
    np.add.at(starts, (targets.reads[rows], targets.stop[rows]), -1)
    return starts.cumsum(1)[:, :-1] > 0


def reaching(extent: Extent, nodes: Footprints, outputs: Footprints) -> Mask:
    """Which of the nodes have a path to an output, through one another."""
    read = _read_cells(extent, outputs)
    read_later = np.zeros(extent.n_positions, dtype=bool)
    found = np.zeros(len(nodes.kind), dtype=bool)
    for depth in range(len(read) - 1, -1, -1):
        read_later |= read[depth]
        rows = np.flatnonzero(nodes.born == depth)
        position = nodes.position[rows]
        found[rows] = np.where(nodes.last[rows] > depth, read_later[position], read[depth, position])
        read |= _read_cells(extent, nodes, rows[found[rows] & (nodes.reads[rows] >= 0)])
    return found


def count_edges(extent: Extent, nodes: Footprints) -> int:
    """How many edges can join the nodes."""
    changes = np.zeros((2 * extent.n_layers + 2, extent.n_positions + 1), dtype=np.int64)
    np.add.at(changes, (nodes.born, nodes.position + 1), 1)
    np.add.at(changes, (nodes.last + 1, nodes.position + 1), -1)
    sources_before = changes.cumsum(0).cumsum(1)  # depth x position
    rows = nodes.reads >= 0
    depth = nodes.reads[rows]
    return int((sources_before[depth, nodes.stop[rows]] - sources_before[depth, nodes.first[rows]]).sum())


def priority(kind: Ints, effect: Floats, frozen_effect: Floats) -> Floats:
    """The size by which nodes are chosen: that of the effect, or for a head's write, of its larger one.

    Later heads often make up for a head that carries the answer, and then only its frozen effect is large.
    """
    return np.maximum(np.abs(effect), np.abs(frozen_effect) * (kind == Kind.HEAD_KEY))


def choose_nodes(extent: Extent, nodes: Footprints, effect: Floats, outputs: Footprints, budget: int) -> Mask:
    """Chooses at most `budget` nodes, by size of effect, each with a way up to the outputs.

    A node that no kept target reads brings one with it, and so on upwards: the strongest write that reads
    it, or among features and errors the strongest in the next layer.
    """
    if budget >= len(effect):
        return np.ones(len(effect), dtype=bool)
    read = _read_cells(extent, outputs)  # by something that is kept
    order = np.argsort(-np.abs(effect), kind="stable")
    order = order[nodes.born[order] <= outputs.reads.max()]
    depths = nodes.reads[order]
    readers = [order[depths == depth] for depth in range(len(read))]
    kept = np.zeros(len(effect), dtype=bool)

    is_write = np.isin(nodes.kind, OF_SUBLAYERS)

    @cache
    def strongest_reader(depth: int, last: int, position: int) -> int | None:
        """The strongest node that reads that position, at the depths from `depth` to `last`."""
        if depth > last:
            return None
        rows = readers[depth]
        here = rows[(nodes.first[rows] <= position) & (position < nodes.stop[rows])][:1].tolist()
        if here and not is_write[here[0]]:
            return here[0]
        above = strongest_reader(depth + 1, last, position)
        return max(here if above is None else [*here, above], key=lambda row: abs(effect[row]), default=None)

    def way_up(node: int) -> list[int] | None:
        born = int(nodes.born[node])
        last = int(nodes.last[node])
        position = int(nodes.position[node])
        if read[born : last + 1, position].any():
            return [node]
        reader = strongest_reader(born, last, position)
        rest = None if reader is None else way_up(reader)
        return rest and [node, *rest]

    for candidate in order.tolist():
        if budget == 0:
            break
        if not kept[candidate] and (path := way_up(candidate)) and len(path) <= budget:
            budget -= len(path)
            kept[path] = True
            for node in (node for node in path if nodes.reads[node] >= 0):
                read[nodes.reads[node], nodes.first[node] : nodes.stop[node]] = True
    return kept


def node_budget(max_nodes: int | None, n_outputs: int) -> int | None:
    """What is left for the nodes below the outputs."""
    if max_nodes is not None and max_nodes <= n_outputs:
        raise ValueError(
            f"max_nodes is {max_nodes}, and the targets take {n_outputs}: allow at least {n_outputs + 1}"
        )
    return None if max_nodes is None else max_nodes - n_outputs


def pruned(data: GraphData, max_nodes: int | None, max_edges: int | None) -> GraphData:
    limits = {"nodes": max_nodes, "edges": max_edges}
    if not (asked := " and ".join(f"{n:,} {what}" for what, n in limits.items() if n is not None)):
        raise ValueError("there is nothing to prune to: give max_nodes, max_edges or both")
    nodes = np.ones(len(data.nodes), dtype=bool)
    edges = data.edges
    budget = node_budget(max_nodes, data.n_outputs)
    if budget is not None and budget < len(nodes) - data.n_outputs:
        nodes = connected(data.nodes, edges, data.n_outputs, _strongest_nodes(data, budget))
    data = subgraph(data, nodes, nodes[edges.source] & nodes[edges.target])
    if max_edges is not None and max_edges < len(data.edges):
        data = subgraph(data, np.ones(len(data.nodes), dtype=bool), _strongest_edges(data, max_edges))
    revisions = [*data.provenance.revisions, f"pruned to {asked}"]
    return replace(data, provenance=replace(data.provenance, revisions=revisions))


def _strongest_nodes(data: GraphData, budget: int) -> Mask:
    """Chooses nodes by the rule that tracing uses."""
    nodes = data.nodes
    lasting = LASTING[data.provenance.dictionaries_kind]
    wired = footprints(data.extent, lasting, nodes.kind, nodes.layer, nodes.position, nodes.key)
    is_output = np.arange(len(nodes)) < data.n_outputs
    outputs = taken(wired, is_output)
    sizes = priority(nodes.kind, nodes.effect, nodes.frozen_effect)
    chosen = choose_nodes(data.extent, taken(wired, ~is_output), sizes[~is_output], outputs, budget)
    return np.append(is_output[is_output], chosen)


def connected(nodes: Nodes, edges: Edges, n_outputs: int, chosen: Mask) -> Mask:
    """Those of the chosen nodes that have a path to an output among them."""
    found = np.arange(len(nodes)) < n_outputs
    into_depth = nodes.depth[edges.target]
    usable = chosen[edges.source]
    for depth in np.flatnonzero(np.bincount(into_depth))[::-1]:
        rows = np.flatnonzero(usable & (into_depth == depth))
        found[edges.source[rows[found[edges.target[rows]]]]] = True
    return found


def _strongest_edges(data: GraphData, budget: int) -> Mask:
    """Chooses edges by what their weight is worth. Each node keeps its best."""
    edges = data.edges
    order = largest(edges.weight * effect_per_weight(data)[edges.target], None)
    chosen = np.zeros(len(edges), dtype=bool)
    chosen[order[np.unique(edges.source[order], return_index=True)[1]]] = True
    if (needed := int(chosen.sum())) > budget:
        raise ValueError(
            f"max_edges is {budget}, and the nodes need {needed} to stay connected: allow that many, or "
            "lower max_nodes"
        )
    chosen[order[~chosen[order]][: budget - needed]] = True
    return chosen


def subgraph(data: GraphData, nodes: Mask, edges: Mask) -> GraphData:
    """Keeps these nodes and edges. The other edges are added to their targets' `dropped`."""
    lost = taken(data.edges, ~edges)
    kept = taken(data.edges, edges)
    row = nodes.cumsum(dtype=np.int32) - 1
    dropped = data.nodes.dropped + np.bincount(lost.target, lost.weight, minlength=len(nodes))
    dropped_abs = data.nodes.dropped_abs + kept_incoming(data.nodes, lost)
    dtype = data.nodes.dropped.dtype
    table = taken(
        replace(data.nodes, dropped=dropped.astype(dtype), dropped_abs=dropped_abs.astype(dtype)), nodes
    )
    alike = taken(data.node_cosines, nodes[data.node_cosines.first] & nodes[data.node_cosines.second])
    supernodes = {name: [int(row[i]) for i in rows if nodes[i]] for name, rows in data.supernodes.items()}

    shown = shown_units(table, data.described_matrices)
    return replace(
        data,
        nodes=table,
        edges=replace(kept, source=row[kept.source], target=row[kept.target]),
        node_cosines=replace(alike, first=row[alike.first], second=row[alike.second]),
        supernodes={name: rows for name, rows in supernodes.items() if rows},
        features=data.features[np.flatnonzero([unit in shown for unit in data.features.rows()])],
    )
