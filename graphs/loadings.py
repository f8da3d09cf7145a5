"""Which heads carry a graph's cross-position edges."""

from dataclasses import dataclass

import numpy as np

from graphs.influence import worth
from graphs.names import Head, Kind, Triple
from graphs.ranking import largest
from graphs.tables import Edges, Floats, Ints, Nodes


@dataclass(frozen=True, eq=False)
class Loadings:
    """The kept edges' head loadings, summed for each layer and pair of positions."""

    place: Ints  # place x (layer, query, key)
    signed: Floats  # place x head
    size: Floats  # place x head: the sum of absolute loadings
    # place x head: each loading as a share of its target's input, times the size of that target's effect.
    # Edge weights grow with the residual from layer to layer; this is in the logit's units everywhere.
    importance: Floats

    def strongest(self, measure: Floats, top: int | None) -> dict[Triple, tuple[int, int]]:
        """The triples that are largest in `size` or `importance`, in order, each with its cell there."""
        cells = zip(*np.unravel_index(largest(measure.ravel(), top), measure.shape), strict=True)
        return {self._triple(*cell): cell for cell in cells if self.size[cell] > 0}

    def _triple(self, place: int, head: int) -> Triple:
        layer, query, key = self.place[place].tolist()
        return Triple(Head(layer, int(head)), query, key)


def sum_loadings(nodes: Nodes, edges: Edges, rows: Ints | None = None) -> Loadings:
    """Over the edges at `rows`, or else all between positions, without the sink's."""
    if rows is None:
        crossing = nodes.position[edges.source] != nodes.position[edges.target]
        rows = np.flatnonzero(crossing & (nodes.kind[edges.source] != Kind.SINK))
    source, target, loadings = edges.source[rows], edges.target[rows], edges.heads[rows]
    columns = (nodes.layer[target] - 1, nodes.position[target], nodes.position[source])
    shape = (nodes.layer.max() + 1, nodes.position.max() + 1, nodes.position.max() + 1)
    places, group = np.unique(np.ravel_multi_index(columns, shape), return_inverse=True)

    def summed(values: Floats) -> Floats:
        return np.stack([np.bincount(group, column, len(places)) for column in values.T], axis=1)

    place, sizes = np.stack(np.unravel_index(places, shape), axis=1), np.abs(loadings)
    return Loadings(place, summed(loadings), summed(sizes), summed(sizes * worth(nodes, edges)[target, None]))


def traced_triples(nodes: Nodes) -> list[Triple]:
    """The score that a graph explains, if it explains one, and its rival's."""
    return [
        Triple(
            Head(int(nodes.layer[i]) - 1, int(nodes.index[i])), int(nodes.position[0]), int(nodes.position[i])
        )
        for i in np.flatnonzero(nodes.kind == Kind.KEY)
    ]


def leading_triples(nodes: Nodes, loadings: Loadings, top: int) -> list[Triple]:
    """A traced score, and then those of most importance."""
    return [*traced_triples(nodes)[:1], *loadings.strongest(loadings.importance, top)][:top]
