"""An attribution graph, and the questions that it answers without the model."""

import html
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from graphs import hdf5, supernodes
from graphs.annotations import Annotations, updated
from graphs.attention import explanation
from graphs.attention.contrasts import select_terms
from graphs.attention.ends import Ends
from graphs.attention.sources import StoredTerms
from graphs.attention.together import SIMILARITY, HeadClusters, together
from graphs.comparison import Comparison, compare
from graphs.coverage import dropped, layer_shares
from graphs.edge_lists import EdgeList
from graphs.features import Feature
from graphs.influence import Scores, influence, scores
from graphs.info import Info
from graphs.loadings import sum_loadings
from graphs.lookup import Lookup
from graphs.names import Head, Kind, NodeName
from graphs.paths import strongest_paths
from graphs.ranking import largest
from graphs.records import Edge, HeadEffect, HeadLoading, Node, NodePath, Prediction, Supernode
from graphs.subgraphs import pruned
from graphs.sweeps import Sweep
from graphs.tables import Floats, GraphData, Provenance, Tokens
from graphs.terms import TermMatrix, Versus
from graphs.tokens import token_text

if TYPE_CHECKING:
    import networkx


class Graph:
    """Get one from `Tracer.trace` or `graphs.load`. It never changes: pruning and grouping give a new one.

    Positions may be negative, as in Python.
    """

    def __init__(self, data: GraphData) -> None:
        self._data, self._extent, self._lookup = data, data.extent, Lookup(data)
        self._edges, self._stored = EdgeList(data, self._lookup), StoredTerms(data)

    def __repr__(self) -> str:
        data = self._data
        return (
            f"<Graph of {data.provenance.model or 'a model'}: {len(data.token_ids)} tokens, "
            f"{len(data.nodes)} nodes, {len(data.edges)} edges>"
        )

    @property
    def provenance(self) -> Provenance:
        return self._data.provenance

    @property
    def token_ids(self) -> list[int]:
        """The prompt, with BOS."""
        return list(self._data.token_ids)

    @property
    def tokens(self) -> list[str]:
        return [token_text(self._data.spellings[token]) for token in self._data.token_ids]

    @property
    def predictions(self) -> list[Prediction]:
        """The model's likeliest tokens after `provenance.position`, which by default is the last."""
        return self._predictions(self._data.predictions)

    @property
    def targets(self) -> list[Prediction]:
        """The next tokens that the graph explains. There are none if its outputs are not logits."""
        return self._predictions(self._data.targets)

    @property
    def against(self) -> Prediction | None:
        """The token whose logit is subtracted from the targets', or None where that is the mean."""
        return next(iter(self._predictions(self._data.against)), None)

    @property
    def outputs(self) -> list[Node]:
        """What the graph explains: logits, a feature, an error, a direction or the sides of a score."""
        return [self._node(i) for i in range(self._data.n_outputs)]

    @cached_property
    def scores(self) -> Scores:
        return scores(self._data, self._influence)

    def info(self) -> Info:
        data = self._data
        return Info(
            token_ids=self.token_ids,
            tokens=self.tokens,
            predictions=self.predictions,
            targets=self.targets,
            against=self.against,
            outputs=self.outputs,
            nodes=len(data.nodes),
            edges=len(data.edges),
            term_matrices=len(data.matrices),
            supernodes=len(data.supernodes),
            sweeps=len(data.sweeps),
            scores=self.scores,
            layers=layer_shares(data),
            dropped=dropped(data),
            provenance=data.provenance,
        )

    def node(self, name: str) -> Node:
        return self._node(self._lookup.row(name))

    def nodes(self, top: int | None = None) -> list[Node]:
        """The nodes, by size of effect."""
        return [self._node(i) for i in largest(self._data.nodes.effect, top)]

    def feature(self, name: str) -> Feature:
        """The label and examples of a feature in the graph or its term matrices: `L5:f732`, or a node."""
        node, table = NodeName.parse(name if "@" in name else f"{name}@0"), self._data.features
        rows = np.flatnonzero((table.layer == node.layer) & (table.index == node.index))
        if not len(rows):
            raise ValueError(f"this graph has no examples of {name}: look it up in the dictionaries")
        return table.feature(int(rows[0]), lambda token: token_text(self._data.spellings[token]))

    def edges(
        self,
        *,
        source: str | None = None,
        target: str | None = None,
        head: str | None = None,
        cross_position: bool = False,
        grouped: bool = False,
        top: int | None = None,
    ) -> list[Edge]:
        """Edges by size of weight, or with `head`, those that it loads on by size of its loading.

        `source` and `target` name a node or a supernode. With `grouped`, the edges between two supernodes,
        or a supernode and a node, add up to one, and those within a supernode are left out.
        """
        return self._edges.select(source, target, head, cross_position, grouped, top)

    def paths(self, source: str | None = None, target: str | None = None, *, top: int = 10) -> list[NodePath]:
        """The strongest paths between two nodes or supernodes; by default from any token to any output."""
        data, lookup = self._data, self._lookup
        starts = np.flatnonzero(data.nodes.kind == Kind.TOKEN) if source is None else lookup.rows(source)
        ends = np.arange(data.n_outputs) if target is None else lookup.rows(target)
        weights = data.output_weights if target is None and len(data.targets.token) > 1 else 1.0
        found = []
        for rows, strength, share in strongest_paths(data, starts, ends, weights, top):
            edges = list(map(self._edges.record, rows))
            found.append(NodePath([edges[0].source, *(e.target for e in edges)], edges, strength, share))
        return found

    def prune(self, max_nodes: int | None = None, *, max_edges: int | None = None) -> "Graph":
        """A smaller graph. What goes is added to its targets' `dropped`, so every sum still holds."""
        return Graph(pruned(self._data, max_nodes, max_edges))

    def group(self, groups: Mapping[str, Sequence[str]]) -> "Graph":
        """The graph with these supernodes, each a name and its nodes. An empty list removes a supernode."""
        return Graph(replace(self._data, supernodes=supernodes.by_hand(self._data, self._lookup, groups)))

    def auto_group(self, similarity: float = supernodes.SIMILARITY) -> "Graph":
        """The graph with a supernode for each direction that one position carries through several layers.

        Nodes are joined where their vectors' cosine is at least `similarity`. Earlier supernodes stay.
        """
        return Graph(replace(self._data, supernodes=supernodes.automatic(self._data, similarity)))

    def supernodes(self) -> list[Supernode]:
        """By size of effect."""
        return supernodes.records(self._data, self._lookup)

    def heads(self, top: int | None = None) -> list[HeadEffect]:
        """Where heads look, by size of effect. The sink and self-attention are left out."""
        table = self._data.head_effects
        return [
            HeadEffect(
                head=(name := str(Head(table.layer[i], table.head[i]))),
                query=int(table.query[i]),
                key=int(table.key[i]),
                attention=float(table.attention[i]),
                effect=float(table.effect[i]),
                roles=self.provenance.head_roles.get(name, []),
            )
            for i in largest(table.effect, top)
        ]

    def loadings(self, top: int | None = None) -> list[HeadLoading]:
        """The heads that carry the cross-position edges, by importance. The sink is left out."""
        table = sum_loadings(self._data.nodes, self._data.edges)
        return [
            HeadLoading(str(head), query, key, float(table.size[cell]), float(table.importance[cell]))
            for (head, query, key), cell in table.strongest(table.importance, top).items()
        ]

    def qk(self, head: str, query: int, key: int, *, versus: Versus = None) -> TermMatrix:
        """Stored QK terms, or with `versus` their contrast with another key's. Raises `NotStoredError`."""
        return select_terms(self._extent, self._stored, head, query, key, versus)

    def stored_qk(self) -> list[tuple[str, int, int]]:
        """The (head, query, key) of every term matrix that the graph holds."""
        return [(str(head), query, key) for head, query, key in self._data.matrices]

    def together(
        self,
        *,
        source: str | None = None,
        target: str | None = None,
        query: int | None = None,
        key: int | None = None,
        top: int = 8,
        similarity: float = SIMILARITY,
    ) -> HeadClusters:
        """The heads that load most on some edges, clustered by their QK terms. Raises `NotStoredError`.

        The edges are from one node or supernode to another, with heads by size of loading; or from
        position `key` to position `query`, with heads by importance.
        """
        ends = Ends(source, target, query, key)
        return together(self._data, self._stored, ends, top, similarity)

    def explain(self, top: int = explanation.HEADS) -> explanation.Explanation:
        """The heads that matter most: where each looks, what it moves, and why it looks there."""
        return explanation.explain(self._data, self._stored, self.scores, top)

    def compare(self, other: "Graph", *, top: int = 10) -> Comparison:
        """The heads, edges and stored terms that differ most between two graphs of the same dictionaries."""
        return compare([self._data, other._data], [self._stored, other._stored], top)

    @property
    def sweeps(self) -> list[Sweep]:
        return list(self._data.sweeps)

    def with_sweep(self, sweep: Sweep) -> "Graph":
        """The graph with one more sweep, which is then saved in its file."""
        if sweep.request != self.provenance.request:
            raise ValueError("the sweep was made on another graph: keep it with that one")
        return Graph(replace(self._data, sweeps=[*self._data.sweeps, sweep]))

    @property
    def annotations(self) -> Annotations:
        return self._data.annotations

    def annotate(
        self,
        *,
        pinned: Sequence[str] | None = None,
        labels: Mapping[str, str] | None = None,
        notes: Mapping[str, str] | None = None,
    ) -> "Graph":
        """The graph with these nodes pinned in the viewer, and with more labels and notes, each by name.

        An empty text removes one. A note may be on a supernode, or under the name `""` on the whole graph.
        """

        def node(name: str) -> str:
            return str(self._extent.node(name))

        annotations = updated(
            self.annotations,
            None if pinned is None else map(node, [pinned] if isinstance(pinned, str) else pinned),
            {node(name): label for name, label in (labels or {}).items()},
            {node(name) if NodeName.match(name) else name: note for name, note in (notes or {}).items()},
        )
        return Graph(replace(self._data, annotations=annotations))

    def export(self, path: str | os.PathLike[str], format: str | None = None) -> list[Path]:
        """Write it as `html`, `neuronpedia`, `graphml` or `csv`, by default as the suffix says."""
        from graphs.exports.formats import export  # which builds on this class

        return export(self, Path(path), format)

    def _repr_html_(self) -> str:
        from graphs.viewer.page import inline

        try:
            return inline(self)
        except ValueError as error:  # too large for a page
            return f"<pre>{html.escape(f'{self!r}: {error}')}</pre>"

    def to_networkx(self) -> "networkx.DiGraph[str]":
        """Nodes by name, with the fields of `Node` and `Edge` as attributes."""
        import networkx  # slow to import, and most commands never need it

        result: networkx.DiGraph[str] = networkx.DiGraph(tokens=self.tokens, **asdict(self.provenance))
        for node in map(self._node, range(len(self._data.nodes))):
            attributes = dict(vars(node))
            result.add_node(attributes.pop("name"), **attributes)
        for edge in map(self._edges.record, range(len(self._data.edges))):
            attributes = dict(vars(edge))
            result.add_edge(attributes.pop("source"), attributes.pop("target"), **attributes)
        return result

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one HDF5 file. A file already there stays whole until the new one replaces it."""
        hdf5.write(self._data, Path(path))

    @cached_property
    def _influence(self) -> Floats:
        return influence(self._data)

    def _predictions(self, table: Tokens) -> list[Prediction]:
        return [
            Prediction(token_text(self._data.spellings[token]), token, probability)
            for token, probability in zip(table.token.tolist(), table.probability.tolist(), strict=True)
        ]

    def _node(self, i: int) -> Node:
        nodes = self._data.nodes
        return Node(
            name=self._lookup.names[i],
            kind=Kind(nodes.kind[i]).word,
            layer=int(nodes.layer[i]),
            position=int(nodes.position[i]),
            label=self._data.annotations.labels.get(self._lookup.names[i], str(nodes.label[i])),
            activation=float(nodes.activation[i]),
            effect=float(nodes.effect[i]),
            frozen_effect=float(nodes.frozen_effect[i]),
            influence=float(self._influence[i]),
            value=float(nodes.value[i]),
            constant=float(nodes.constant[i]),
            dropped=float(nodes.dropped[i]),
            dropped_abs=float(nodes.dropped_abs[i].sum()),
            supernode=self._lookup.supernode_of.get(i),
        )


def data_of(graph: Graph) -> GraphData:
    """For the engine, which expands and verifies graphs."""
    return graph._data


def load(path: str | os.PathLike[str]) -> Graph:
    """Read a graph's file. It needs neither torch nor the model."""
    return Graph(hdf5.read(Path(path)))
