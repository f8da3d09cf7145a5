"""An attribution graph, and the questions that it answers without the model."""

import html
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from graphs.analysis import supernodes
from graphs.analysis.influence import Scores, scores
from graphs.analysis.info import Info, info
from graphs.analysis.lists import EdgeList, NodeList
from graphs.analysis.loadings import sum_loadings
from graphs.analysis.paths import strongest_paths
from graphs.analysis.pruning import pruned
from graphs.explanation import Explanation, explain
from graphs.exports.formats import export
from graphs.exports.graphml import network
from graphs.io import store
from graphs.qk.clusters import SIMILARITY, Ends, HeadClusters, together
from graphs.qk.comparison import Comparison, compare
from graphs.qk.contrasts import select_terms, stored_terms
from graphs.qk.edges import qk_edges
from graphs.qk.sources import QKBasis, StoredTerms, Whose
from graphs.schema.annotations import Annotations, updated
from graphs.schema.features import Feature
from graphs.schema.frames import Records
from graphs.schema.kinds import DESCRIBED, TOKEN_FEATURES, Kind
from graphs.schema.lookup import Lookup
from graphs.schema.names import Head, is_node_name, unplaced, with_token_id
from graphs.schema.ranking import largest
from graphs.schema.records import Edge, HeadEffect, HeadLoading, Node, NodePath, Prediction, QKEdge, Supernode
from graphs.schema.sweeps import Sweep
from graphs.schema.tables import GraphData, Provenance
from graphs.schema.terms import TermMatrix, Versus
from graphs.viewer.page import inline
from graphs.why import Why

if TYPE_CHECKING:
    import networkx


class Graph:
    """Get one from `Tracer.trace` or `graphs.load`. It never changes: pruning and grouping give a new one.

    Positions may be negative, as in Python.
    """

    def __init__(self, data: GraphData) -> None:
        self._data = data
        self._extent = data.extent
        self._lookup = Lookup(data)
        self._nodes = NodeList(data, self._lookup)
        self._edges = EdgeList(data, self._lookup)
        self._stored = StoredTerms(data)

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
        """The prompt, with any BOS."""
        return list(self._data.token_ids)

    @property
    def tokens(self) -> list[str]:
        return list(self._data.tokens)

    @property
    def predictions(self) -> list[Prediction]:
        """The model's likeliest tokens after `provenance.position`, which by default is the last."""
        return self._data.listed(self._data.predictions)

    @property
    def twin_tokens(self) -> list[str]:
        """The counterfactual's. If there is one, every effect and edge is the prompt's less the twin's."""
        return list(self._data.twin_tokens)

    @property
    def targets(self) -> list[Prediction]:
        """The next tokens that the graph explains. There are none if its outputs are not logits."""
        return self._data.listed(self._data.targets)

    @property
    def against(self) -> Prediction | None:
        """The token whose logit is subtracted from the targets', or None where that is the mean."""
        return next(iter(self._data.listed(self._data.against)), None)

    @property
    def outputs(self) -> list[Node]:
        """What the graph explains: logits, a metric, a node, a direction or the sides of a score."""
        return self._nodes.outputs()

    @cached_property
    def scores(self) -> Scores:
        return scores(self._data, self._nodes.influence)

    def info(self) -> Info:
        return info(self._data, self._nodes)

    def node(self, name: str) -> Node:
        return self._nodes.record(self._lookup.row(name))

    def nodes(self, top: int | None = None) -> Records[Node]:
        """The nodes, by size of effect."""
        return Records(map(self._nodes.record, largest(self._data.nodes.effect, top).tolist()), Node)

    def feature(self, name: str) -> Feature:
        """The description of a feature or a neuron that the graph has: `L5:f732`, `L2:n1331`, or a node."""
        node = unplaced(with_token_id(name, self._extent.token_id))
        description = self._data.contexts[0].describe((node.kind, node.layer, node.index))
        if description is None:
            where = "in the model (--model)" if node.kind == Kind.NEURON else "in the dictionaries"
            advice = "only features, classes and neurons have any"
            if node.kind in DESCRIBED:
                advice = f"look it up {where}"
            elif node.kind in TOKEN_FEATURES:
                advice = "it is a direction that was measured, and its label says all that is known of it"
            raise ValueError(f"this graph has no examples of {name}: {advice}")
        return description.feature()

    def edges(
        self,
        *,
        source: str | None = None,
        target: str | None = None,
        head: str | None = None,
        cross_position: bool = False,
        grouped: bool = False,
        top: int | None = None,
    ) -> Records[Edge]:
        """Edges by size of weight, or with `head`, those that it loads on by size of its loading.

        `source` and `target` name a node or a supernode. With `grouped`, the edges between two supernodes,
        or a supernode and a node, add up to one, and those within a supernode are left out.
        """
        return Records(self._edges.select(source, target, head, cross_position, grouped, top), Edge)

    def qk_edges(
        self,
        *,
        side: str | None = None,
        source: str | None = None,
        target: str | None = None,
        head: str | None = None,
        top: int | None = None,
    ) -> Records[QKEdge]:
        """Query and key edges, by size of importance: what steers the heads whose terms are stored.

        `side` is `query` or `key`. `target` is a head at a position, such as `L9:h9@14` or `L9:h9k2@14`.
        """
        return Records(qk_edges(self._data, side, head, source, target, top), QKEdge)

    def paths(
        self, source: str | None = None, target: str | None = None, *, top: int = 10
    ) -> Records[NodePath]:
        """The strongest paths between two nodes or supernodes; by default from any token to any output."""
        data = self._data
        lookup = self._lookup
        starts = np.flatnonzero(data.nodes.kind == Kind.TOKEN) if source is None else lookup.rows(source)
        ends = np.arange(data.n_outputs) if target is None else lookup.rows(target)
        is_weighted = len(data.targets.token) > 1 or self.provenance.target_weights
        weights = data.output_weights if target is None and is_weighted else 1.0
        found = Records(of=NodePath)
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

    def supernodes(self) -> Records[Supernode]:
        """By size of effect."""
        return Records(supernodes.records(self._data, self._lookup), Supernode)

    def heads(self, top: int | None = None) -> Records[HeadEffect]:
        """Where heads look, by size of effect. BOS and self-attention are left out."""
        table = self._data.head_effects
        has_twin = bool(self.provenance.counterfactual)
        found = [
            HeadEffect(
                head=(name := str(Head(table.layer[i], table.head[i]))),
                query=int(table.query[i]),
                key=int(table.key[i]),
                attention=float(table.attention[i]),
                effect=float(table.effect[i]),
                roles=self.provenance.head_roles.get(name, []),
                twin_attention=float(table.twin_attention[i]) if has_twin else None,
                by_attention=float(table.by_attention[i]) if has_twin else None,
            )
            for i in largest(table.effect, top)
        ]
        return Records(found, HeadEffect)

    def loadings(self, top: int | None = None) -> Records[HeadLoading]:
        """The heads that carry the cross-position edges, by importance. BOS is left out."""
        table = sum_loadings(self._data.nodes, self._data.edges)
        found = [
            HeadLoading(str(head), query, key, float(table.size[cell]), float(table.importance[cell]))
            for (head, query, key), cell in table.strongest(table.importance, top).items()
        ]
        return Records(found, HeadLoading)

    def qk(
        self,
        head: str,
        query: int,
        key: int,
        *,
        versus: Versus = None,
        basis: QKBasis = None,
        of: Whose | None = None,
    ) -> TermMatrix:
        """Stored QK terms, or with `versus` their contrast with another key's. Raises `NotStoredError`.

        With `basis="writes"` the components are the heads and MLPs that wrote each side, in any graph,
        and with `sources` the tokens that each side came from.
        Against a twin the terms are the `difference`, unless they are `of` the `prompt` or the `twin`.
        """
        return select_terms(self._extent, stored_terms(self._data, basis, of), head, query, key, versus)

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

    def explain(self, top: int | None = None) -> Explanation:
        """The heads that matter most: where each looks, what it moves, and why it looks there.

        They are those that patching found, if the graph has its tests, and otherwise five by an estimate.
        """
        return explain(self._data, self._stored, self.scores, top)

    @property
    def why(self) -> Why | None:
        """The tests of its heads, if `Tracer.with_why` has added them."""
        return None if self._data.why is None else Why(**vars(self._data.why))

    def compare(self, other: "Graph", *, top: int = 10) -> Comparison:
        """The heads, edges and stored terms that differ most between two graphs of the same dictionaries."""
        return compare([self._data, data_of(other)], [self._stored, other._stored], top)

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
            {node(name) if is_node_name(name) else name: note for name, note in (notes or {}).items()},
        )
        return Graph(replace(self._data, annotations=annotations))

    def export(
        self,
        path: str | os.PathLike[str],
        format: str | None = None,
        *,
        model_id: str | None = None,
        source_set: str | None = None,
        overwrite: bool = False,
    ) -> list[Path]:
        """Write it as `html`, `neuronpedia`, `graphml` or `csv`, by default as the suffix says.

        `model_id` and `source_set` are Neuronpedia's, for where the graph itself does not tell them.
        Without `overwrite`, the only file that is replaced is an earlier export that nobody has changed.
        """
        return export(self._data, Path(path), format, overwrite, model_id=model_id, source_set=source_set)

    def _repr_html_(self) -> str:
        try:
            return inline(self._data)
        except ValueError as error:  # too large for a page
            return f"<pre>{html.escape(f'{self!r}: {error}')}</pre>"

    def to_networkx(self) -> "networkx.DiGraph[str]":
        """Nodes by name, with the fields of `Node` and `Edge` as attributes."""
        return network(self._data)

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write one HDF5 file, keeping the annotations and sweeps that others have saved there.

        Work that does not fit this graph is set aside in another file, with a warning that names it.
        `overwrite` replaces all that the file has. Without it, a file that is no graph is refused.
        """
        self._data = store.save(self._data, Path(path), overwrite)


def data_of(graph: Graph) -> GraphData:
    """For the engine, which expands and verifies graphs."""
    if not isinstance(graph, Graph):
        raise ValueError(
            f"{graph!r:.60} is not a graph: give what Tracer.trace(prompt) or graphs.load(path) returns"
        )
    return graph._data


def change_file(path: Path, change: Callable[[Graph], Graph]) -> Graph:
    """Applies `change` to the graph that the file holds, with other writers kept waiting."""
    return Graph(store.update(path, lambda data: data_of(change(Graph(data)))))


def load(path: str | os.PathLike[str]) -> Graph:
    """Read a graph's file. It needs neither torch nor the model."""
    return Graph(store.read(Path(path)))
