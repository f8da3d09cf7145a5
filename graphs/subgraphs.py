"""Pruning a graph further, from its own tables."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from graphs.influence import kept_incoming, worth
from graphs.names import Kind, NodeName
from graphs.pruning import Candidates, choose_nodes, node_budget
from graphs.ranking import largest
from graphs.tables import GraphData, shown_features, taken

Mask = NDArray[np.bool_]


def pruned(data: GraphData, max_nodes: int | None, max_edges: int | None) -> GraphData:
    limits = {"nodes": max_nodes, "edges": max_edges}
    if not (asked := " and ".join(f"{n:,} {what}" for what, n in limits.items() if n is not None)):
        raise ValueError("there is nothing to prune to: give max_nodes, max_edges or both")
    nodes, edges = np.ones(len(data.nodes), dtype=bool), data.edges
    if (budget := node_budget(max_nodes, data.n_outputs)) is not None and budget < len(
        nodes
    ) - data.n_outputs:
        nodes = _connected(data, _strongest_nodes(data, budget))
    data = _part(data, nodes, nodes[edges.source] & nodes[edges.target])
    if max_edges is not None and max_edges < len(data.edges):
        data = _part(data, np.ones(len(data.nodes), dtype=bool), _strongest_edges(data, max_edges))
    revisions = [*data.provenance.revisions, f"pruned to {asked}"]
    return replace(data, provenance=replace(data.provenance, revisions=revisions))


def _strongest_nodes(data: GraphData, budget: int) -> Mask:
    """By the rule that tracing uses."""
    nodes, n = data.nodes, data.n_outputs
    is_feature = nodes.kind == Kind.FEATURE
    persists = is_feature & (data.provenance.dictionaries_kind == "crosscoder")
    all_ = Candidates(
        nodes.layer, nodes.position, nodes.effect, is_feature | (nodes.kind == Kind.ERROR), persists
    )
    outputs = [NodeName(Kind(nodes.kind[i]), int(nodes.layer[i]), int(nodes.position[i])) for i in range(n)]
    chosen = choose_nodes(taken(all_, np.arange(n, len(nodes))), budget, data.extent, outputs)
    return np.append(np.ones(n, dtype=bool), chosen)


def _connected(data: GraphData, chosen: Mask) -> Mask:
    """Those of the chosen nodes that have a path to an output among them."""
    edges, found = data.edges, np.arange(len(chosen)) < data.n_outputs
    into_layer = data.nodes.layer[edges.target]
    for layer in np.unique(into_layer)[::-1]:
        found[edges.source[(into_layer == layer) & found[edges.target] & chosen[edges.source]]] = True
    return found


def _strongest_edges(data: GraphData, budget: int) -> Mask:
    """By their share of their target's input times the size of its effect. Each node keeps its best."""
    nodes, edges = data.nodes, data.edges
    order = largest(edges.weight * worth(nodes, edges)[edges.target], None)
    chosen = np.zeros(len(edges), dtype=bool)
    chosen[order[np.unique(edges.source[order], return_index=True)[1]]] = True
    if (needed := int(chosen.sum())) > budget:
        raise ValueError(
            f"max_edges is {budget}, and the nodes need {needed} to stay connected: allow that many, or "
            "lower max_nodes"
        )
    chosen[order[~chosen[order]][: budget - needed]] = True
    return chosen


def _part(data: GraphData, nodes: Mask, edges: Mask) -> GraphData:
    lost, kept, row = taken(data.edges, ~edges), taken(data.edges, edges), nodes.cumsum(dtype=np.int32) - 1
    dropped = data.nodes.dropped + np.bincount(lost.target, lost.weight, minlength=len(nodes))
    dropped_abs = data.nodes.dropped_abs + kept_incoming(data.nodes, lost)
    dtype = data.nodes.dropped.dtype
    table = taken(
        replace(data.nodes, dropped=dropped.astype(dtype), dropped_abs=dropped_abs.astype(dtype)), nodes
    )
    alike = taken(data.likenesses, nodes[data.likenesses.first] & nodes[data.likenesses.second])
    supernodes = {name: [int(row[i]) for i in rows if nodes[i]] for name, rows in data.supernodes.items()}

    shown = shown_features(table, data.matrices.values())
    features = zip(data.features.layer.tolist(), data.features.index.tolist(), strict=True)
    return replace(
        data,
        nodes=table,
        edges=replace(kept, source=row[kept.source], target=row[kept.target]),
        likenesses=replace(alike, first=row[alike.first], second=row[alike.second]),
        supernodes={name: rows for name, rows in supernodes.items() if rows},
        features=data.features[np.flatnonzero([feature in shown for feature in features])],
    )
