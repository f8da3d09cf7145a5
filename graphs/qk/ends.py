"""Naming some of a graph's edges through heads by their ends."""

from dataclasses import dataclass

import numpy as np

from graphs.analysis.loadings import Loadings, sum_loadings
from graphs.schema.lookup import Lookup
from graphs.schema.tables import GraphData, Ints


@dataclass(frozen=True)
class Ends:
    """Two nodes or supernodes, or two positions."""

    source: str | None = None
    target: str | None = None
    query: int | None = None
    key: int | None = None

    def loadings(self, data: GraphData) -> Loadings:
        """The heads' summed loadings on those edges."""
        match self:
            case Ends(str(source), str(target), None, None):
                return sum_loadings(data.nodes, data.edges, _edges_between(data, source, target))
            case Ends(None, None, query, key) if query is not None and key is not None:
                return _loadings_at(data, int(query), int(key))
        raise ValueError("say which edges: give a source and a target, or a query and a key")


def _edges_between(data: GraphData, source: str, target: str) -> Ints:
    """The rows of the edges from one node or supernode to another."""
    lookup = Lookup(data)
    edges = data.edges
    rows = np.flatnonzero(
        np.isin(edges.source, lookup.rows(source)) & np.isin(edges.target, lookup.rows(target))
    )
    if not edges.heads[rows].any():
        raise ValueError(
            f"no edge from {source} to {target} goes through a head: choose one that `edges` lists"
        )
    return rows


def _loadings_at(data: GraphData, query: int, key: int) -> Loadings:
    positions = data.nodes.position
    edges = data.edges
    query, key = map(data.extent.position, (query, key))
    rows = np.flatnonzero((positions[edges.target] == query) & (positions[edges.source] == key))
    writes = np.flatnonzero((positions == query) & (data.nodes.key == key))
    if not (edges.heads[rows].any() or len(writes)):
        raise ValueError(
            f"no edge of the graph leads from position {key} to {query}: choose a pair that `heads` lists"
        )
    return sum_loadings(data.nodes, edges, rows, writes)
