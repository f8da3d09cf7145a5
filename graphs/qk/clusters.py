"""The heads that carry the same edges, and which of them attend for the same reasons."""

import math
from dataclasses import dataclass

import numpy as np

from graphs.analysis.loadings import Loadings, sum_loadings
from graphs.qk.sources import TermSource
from graphs.schema.frames import ShownAsTables
from graphs.schema.lookup import Lookup
from graphs.schema.names import Head, Triple
from graphs.schema.softmax import Floats
from graphs.schema.tables import GraphData, Ints

SIMILARITY = 0.5
_APART = 1e6  # the distance of a head that cannot be compared


@dataclass(frozen=True)
class ClusteredHead:
    head: str
    query: int  # with `key`, where it loads most on those edges
    key: int
    attention: float
    loading: float  # signed, summed over the edges
    importance: float  # as in `HeadLoading`, which unlike `loading` compares between layers
    cluster: int  # heads with one number have alike QK terms; numbered from 0 in the order of the list


@dataclass(frozen=True)
class HeadClusters(ShownAsTables):
    heads: list[ClusteredHead]
    similarity: list[list[float | None]]  # cosines between QK terms; `None` where a key has no features


@dataclass(frozen=True)
class Ends:
    """Some of a graph's edges through heads, by their ends: two nodes or supernodes, or two positions."""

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


def clusters(cosines: Floats, least: float) -> list[int]:
    """Clusters heads by average linkage, until no two clusters are as alike as `least`."""
    if not -1 <= least <= 1:
        raise ValueError(f"the similarity is {least}: choose a cosine from -1 to 1")
    if len(cosines) < 2:
        return [0] * len(cosines)
    from scipy.cluster.hierarchy import fcluster, linkage  # slow to import

    distances = np.nan_to_num(1 - cosines[np.triu_indices(len(cosines), 1)], nan=_APART).clip(0)
    found = fcluster(linkage(distances, "average"), 1 - least, "distance").tolist()
    numbers = dict[int, int]()
    return [numbers.setdefault(label, len(numbers)) for label in found]


def together(data: GraphData, terms: TermSource, ends: Ends, top: int, similarity: float) -> HeadClusters:
    if top < 1:
        raise ValueError(f"top is {top}: ask for one or more heads")
    table = ends.loadings(data)
    places: dict[Head, Triple] = {}
    totals: dict[Head, Floats] = {}
    for triple, cell in table.strongest(table.size, None).items():
        places.setdefault(triple.head, triple)
        totals[triple.head] = totals.get(triple.head, 0.0) + np.array(
            [table.signed[cell], table.importance[cell]]
        )
    heads = sorted(totals, key=lambda head: -abs(totals[head][1 if ends.source is None else 0]))[:top]
    triples = [places[head] for head in heads]
    cosines = terms.similarity(triples)
    found = []
    for triple, cluster in zip(triples, clusters(cosines, similarity), strict=True):
        loading, importance = totals[triple.head].tolist()
        attention = terms.matrix(triple).attention
        found.append(
            ClusteredHead(str(triple.head), triple.query, triple.key, attention, loading, importance, cluster)
        )
    return HeadClusters(found, [[None if math.isnan(x) else x for x in row] for row in cosines.tolist()])
