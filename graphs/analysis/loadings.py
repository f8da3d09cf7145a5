"""Which heads carry a graph's cross-position edges."""

from dataclasses import dataclass

import numpy as np

from graphs.analysis.influence import all_incoming, share
from graphs.schema.kinds import Kind
from graphs.schema.names import Head, Triple
from graphs.schema.ranking import largest
from graphs.schema.tables import Edges, Floats, Ints, Nodes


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


def sum_loadings(
    nodes: Nodes, edges: Edges, rows: Ints | None = None, writes: Ints | None = None
) -> Loadings:
    """Sums the loadings of the edges at `rows`, or else of all between positions but for the sink's.

    All input to a head's write from one key goes through that head. So the pruned input of `writes` counts
    too, and in the sum over all edges, that of every write. A write's importance is the size of its frozen
    effect, which is what it carries to the outputs before any later head makes up for it.
    """
    if writes is None:
        writes = np.flatnonzero(
            (nodes.kind == Kind.HEAD_KEY) & (nodes.key != nodes.position) & (rows is None)
        )
    through = np.eye(edges.heads.shape[1])[nodes.index[writes]]
    if rows is None:
        crossing = nodes.position[edges.source] != nodes.position[edges.target]
        rows = np.flatnonzero(crossing & (nodes.kind[edges.source] != Kind.SINK))
    target = np.append(edges.target[rows], writes)
    key = np.append(nodes.position[edges.source[rows]], nodes.key[writes])
    loadings = edges.heads[rows]
    signed = np.vstack([loadings, through * nodes.dropped[writes, None]])
    sizes = np.vstack([np.abs(loadings), through * nodes.dropped_abs[writes].sum(1, keepdims=True)])

    n_positions = max(nodes.position.max(), nodes.key.max()) + 1
    shape = (nodes.layer.max() + 1, n_positions, n_positions)
    cells = np.ravel_multi_index((nodes.block[target], nodes.position[target], key), shape)
    places, group = np.unique(cells, return_inverse=True)

    def summed(values: Floats) -> Floats:
        return np.stack([np.bincount(group, column, len(places)) for column in values.T], axis=1)

    carried = np.where(nodes.kind == Kind.HEAD_KEY, nodes.frozen_effect, nodes.effect)
    importance = sizes * share(np.abs(carried), all_incoming(nodes, edges))[target, None]
    place = np.stack(np.unravel_index(places, shape), axis=1)
    return Loadings(place, summed(signed), summed(sizes), summed(importance))


def traced_triples(nodes: Nodes) -> list[Triple]:
    """The score that a graph explains, if it explains one, and its rival's."""
    return [
        Triple(
            Head(int(nodes.layer[i]) - 1, int(nodes.index[i])), int(nodes.position[0]), int(nodes.position[i])
        )
        for i in np.flatnonzero(nodes.kind == Kind.KEY)
    ]
