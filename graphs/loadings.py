"""Which heads carry a graph's cross-position edges."""

from dataclasses import dataclass

import numpy as np

from graphs.influence import all_incoming, share
from graphs.names import Head, Kind, Triple
from graphs.tables import Edges, Floats, Ints, Nodes
from graphs.terms import largest


@dataclass(frozen=True, eq=False)
class Loadings:
    """The kept edges' head loadings, summed for each layer and pair of positions. The sink is left out."""

    place: Ints  # place x (layer, query, key)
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


def sum_loadings(nodes: Nodes, edges: Edges) -> Loadings:
    crossing = (nodes.position[edges.source] != nodes.position[edges.target]) & (
        nodes.kind[edges.source] != Kind.SINK
    )
    source, target, sizes = edges.source[crossing], edges.target[crossing], np.abs(edges.heads[crossing])
    columns = (nodes.layer[target] - 1, nodes.position[target], nodes.position[source])
    shape = (nodes.layer.max() + 1, nodes.position.max() + 1, nodes.position.max() + 1)
    places, group = np.unique(np.ravel_multi_index(columns, shape), return_inverse=True)
    worth = share(np.abs(nodes.effect), all_incoming(nodes, edges))

    def summed(values: Floats) -> Floats:
        return np.stack([np.bincount(group, column, len(places)) for column in values.T], axis=1)

    place = np.stack(np.unravel_index(places, shape), axis=1)
    return Loadings(place, summed(sizes), summed(sizes * worth[target, None]))
