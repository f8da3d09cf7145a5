"""The strongest paths through a graph, best first, without listing the others."""

import heapq
from collections.abc import Iterator

import numpy as np

from graphs.analysis.influence import all_incoming, share
from graphs.schema.tables import Floats, GraphData, Ints


def strongest_paths(
    data: GraphData, starts: Ints, ends: Ints, end_weights: Floats | float, top: int
) -> Iterator[tuple[list[int], float, float]]:
    """Each path's edges, its strength, and that strength's share of all paths' from `starts` to `ends`.

    Weights grow from layer to layer, so an edge counts as a signed share of its target's absolute input.
    """
    if top < 0:
        raise ValueError(f"top is {top}: ask for zero or more paths")
    if len(np.intersect1d(starts, ends)):
        raise ValueError("the source and the target have a node in common: choose two different ends")
    nodes = data.nodes
    edges = data.edges
    factor = share(edges.weight.astype(float), all_incoming(nodes, edges)[edges.target])
    if data.provenance.reading == "effect":  # an edge builds its target if it has the sign of that effect
        factor[(edges.target >= data.n_outputs) & (nodes.value[edges.target] < 0)] *= -1
    factor[np.isin(edges.source, ends) | np.isin(edges.target, starts)] = 0

    # From each node onwards: the strength of its best path, and that of all its paths.
    best, total = np.zeros((2, len(nodes)))
    best[ends] = total[ends] = end_weights
    into_depth = nodes.depth[edges.target]
    for depth in np.unique(into_depth)[::-1]:
        rows = np.flatnonzero(into_depth == depth)
        source = edges.source[rows]
        target = edges.target[rows]
        size = np.abs(factor[rows])
        np.maximum.at(best, source, size * best[target])
        total += np.bincount(source, size * total[target], minlength=len(nodes))

    # A partial path is queued by the strength of its best completion, so whole ones come out in order.
    queue: list[tuple[float, int, list[int], float]] = [
        (-best[n], int(n), [], 1.0) for n in starts if best[n]
    ]
    heapq.heapify(queue)
    while queue and top:
        _, node, path, strength = heapq.heappop(queue)
        if node in ends:
            top = top - 1
            strength = float(strength * best[node])
            yield path, strength, abs(strength) / float(total[starts].sum())
            continue
        for edge in np.flatnonzero(edges.source == node).tolist():
            after = strength * factor[edge]
            onwards = int(edges.target[edge])
            if after * best[onwards]:
                heapq.heappush(queue, (-abs(after) * best[onwards], onwards, [*path, edge], after))
