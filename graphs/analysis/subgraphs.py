"""Pruning a graph further, from its own tables."""

from dataclasses import replace

import numpy as np

from graphs.analysis.influence import effect_per_weight, kept_incoming
from graphs.analysis.pruning import choose_nodes, node_budget, priority, wiring
from graphs.schema.kinds import LASTING
from graphs.schema.ranking import largest
from graphs.schema.tables import Edges, GraphData, Mask, Nodes, shown_units, taken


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
    wired = wiring(data.extent, lasting, nodes.kind, nodes.layer, nodes.position, nodes.key)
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
