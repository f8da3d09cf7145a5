"""Naming some of a graph's edges through heads by their ends."""

from dataclasses import dataclass

import numpy as np

from graphs.schema.lookup import Lookup
from graphs.schema.tables import GraphData, Ints


@dataclass(frozen=True)
class Ends:
    """Two nodes or supernodes, or two positions."""

    source: str | None = None
    target: str | None = None
    query: int | None = None
    key: int | None = None

    def rows(self, data: GraphData) -> Ints:
        match self:
            case Ends(str(source), str(target), None, None):
                return _edges_between(data, source, target)
            case Ends(None, None, query, key) if query is not None and key is not None:
                return _edges_at(data, int(query), int(key))
        raise ValueError("say which edges: give a source and a target, or a query and a key")


def _edges_between(data: GraphData, source: str, target: str) -> Ints:
    """From one node or supernode to another."""
    lookup, edges = Lookup(data), data.edges
    rows = np.flatnonzero(
        np.isin(edges.source, lookup.rows(source)) & np.isin(edges.target, lookup.rows(target))
    )
    if not edges.heads[rows].any():
        raise ValueError(
            f"no edge from {source} to {target} goes through a head: choose one that `edges` lists"
        )
    return rows


def _edges_at(data: GraphData, query: int, key: int) -> Ints:
    positions, edges = data.nodes.position, data.edges
    query, key = map(data.extent.position, (query, key))
    rows = np.flatnonzero((positions[edges.target] == query) & (positions[edges.source] == key))
    if not edges.heads[rows].any():
        raise ValueError(
            f"no edge of the graph leads from position {key} to {query}: choose a pair that `heads` lists"
        )
    return rows
