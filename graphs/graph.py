"""An attribution graph, and the questions that it answers without the model."""

import os
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from graphs import hdf5
from graphs.features import Feature
from graphs.influence import Scores, influence, scores
from graphs.loadings import sum_loadings
from graphs.names import Extent, Head, Kind, NodeName, Triple
from graphs.records import Edge, HeadEffect, HeadLoading, Info, Node, Prediction
from graphs.tables import Floats, GraphData, Provenance, Tokens
from graphs.terms import TermMatrix, Versus, largest, select_terms
from graphs.tokens import token_text

if TYPE_CHECKING:
    import networkx


class NotStoredError(LookupError):
    """The graph's file does not hold these QK terms. `Tracer.qk` computes them."""


class Graph:
    """Get one from `Tracer.trace` or `graphs.load`. Positions may be negative, as in Python."""

    def __init__(self, data: GraphData) -> None:
        self._data = data
        made = data.provenance
        self._extent = Extent(made.model, made.n_layers, made.n_heads, len(data.token_ids))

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
        """The model's likeliest next tokens."""
        return self._predictions(self._data.predictions)

    @property
    def targets(self) -> list[Prediction]:
        """The next tokens that the graph explains."""
        return self._predictions(self._data.targets)

    @property
    def against(self) -> Prediction | None:
        """The token whose logit is subtracted from the targets', or None where that is the mean."""
        return next(iter(self._predictions(self._data.against)), None)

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
            nodes=len(data.nodes),
            edges=len(data.edges),
            term_matrices=len(data.matrices),
            scores=self.scores,
            provenance=data.provenance,
        )

    def node(self, name: str) -> Node:
        return self._node(self._row(name))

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
        top: int | None = None,
    ) -> list[Edge]:
        """Edges by size of weight, or with `head`, those that it loads on by size of its loading."""
        nodes, edges = self._data.nodes, self._data.edges
        chosen, sizes = np.ones(len(edges), dtype=bool), edges.weight
        if source is not None:
            chosen &= edges.source == self._row(source)
        if target is not None:
            chosen &= edges.target == self._row(target)
        if cross_position:
            chosen &= nodes.position[edges.source] != nodes.position[edges.target]
        if head is not None:
            layer, number = self._extent.head(head)
            sizes = edges.heads[:, number]
            chosen &= (nodes.layer[edges.target] == layer + 1) & (sizes != 0)
        rows = np.flatnonzero(chosen)
        return [self._edge(i) for i in rows[largest(sizes[rows], top)]]

    def heads(self, top: int | None = None) -> list[HeadEffect]:
        """Where heads look, by size of effect. The sink and self-attention are left out."""
        table = self._data.head_effects
        return [
            HeadEffect(
                head=str(Head(table.layer[i], table.head[i])),
                query=int(table.query[i]),
                key=int(table.key[i]),
                attention=float(table.attention[i]),
                effect=float(table.effect[i]),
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

    def to_networkx(self) -> "networkx.DiGraph[str]":
        """Nodes by name, with the fields of `Node` and `Edge` as attributes."""
        import networkx  # slow to import, and most commands never need it

        result: networkx.DiGraph[str] = networkx.DiGraph(tokens=self.tokens, **asdict(self.provenance))
        for node in map(self._node, range(len(self._data.nodes))):
            attributes = dict(vars(node))
            result.add_node(attributes.pop("name"), **attributes)
        for edge in map(self._edge, range(len(self._data.edges))):
            attributes = dict(vars(edge))
            result.add_edge(attributes.pop("source"), attributes.pop("target"), **attributes)
        return result

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one HDF5 file. A file already there stays whole until the new one replaces it."""
        hdf5.write(self._data, Path(path))

    @cached_property
    def _influence(self) -> Floats:
        return influence(self._data)

    @cached_property
    def _names(self) -> list[str]:
        return [str(self._data.nodes.name(i)) for i in range(len(self._data.nodes))]

    @cached_property
    def _rows(self) -> dict[str, int]:
        return {name: i for i, name in enumerate(self._names)}

    def _row(self, name: str) -> int:
        node = self._extent.node(name)
        if (row := self._rows.get(str(node))) is not None:
            return row
        if node.kind == Kind.LOGIT:
            logits = ", ".join(f"logit:{token}" for token in self._data.targets.token)
            raise ValueError(f"{name} is not in this graph, which explains {logits}: trace with that target")
        raise ValueError(
            f"{name} is not in this graph: it is not active on this prompt, or it was pruned "
            "(then trace with more nodes)"
        )

    def _stored(self, triple: Triple) -> TermMatrix:
        if triple not in self._data.matrices:
            raise NotStoredError(
                f"the terms of head {triple.head} from {triple.query} to {triple.key} are not stored: "
                "compute them with Tracer.for_graph(graph).qk(graph, ...)"
            )
        return self._data.matrices[triple]

    def _predictions(self, table: Tokens) -> list[Prediction]:
        return [
            Prediction(token_text(self._data.spellings[token]), token, probability)
            for token, probability in zip(table.token.tolist(), table.probability.tolist(), strict=True)
        ]

    def _node(self, i: int) -> Node:
        nodes = self._data.nodes
        return Node(
            name=self._names[i],
            kind=Kind(nodes.kind[i]).word,
            layer=int(nodes.layer[i]),
            position=int(nodes.position[i]),
            label=str(nodes.label[i]),
            activation=float(nodes.activation[i]),
            effect=float(nodes.effect[i]),
            frozen_effect=float(nodes.frozen_effect[i]),
            influence=float(self._influence[i]),
            value=float(nodes.value[i]),
            constant=float(nodes.constant[i]),
            dropped=float(nodes.dropped[i]),
            dropped_abs=float(nodes.dropped_abs[i].sum()),
        )

    @cached_property
    def _head_names(self) -> list[list[str]]:
        """For each layer of targets, the heads of the block below. Embeddings and logits have none."""
        layers, heads = range(self._extent.n_layers), range(self._extent.n_heads)
        return [[], *([str(Head(layer, head)) for head in heads] for layer in layers), []]

    def _edge(self, i: int) -> Edge:
        edges = self._data.edges
        heads = self._head_names[self._data.nodes.layer[edges.target[i]]]
        return Edge(
            source=self._names[edges.source[i]],
            target=self._names[edges.target[i]],
            weight=float(edges.weight[i]),
            residual=float(edges.residual[i]),
            mlp=float(edges.mlp[i]),
            heads=dict(zip(heads, edges.heads[i].tolist(), strict=False)),
            heads_direct=dict(zip(heads, edges.heads_direct[i].tolist(), strict=False)),
        )


def load(path: str | os.PathLike[str]) -> Graph:
    """Read a graph's file. It needs neither torch nor the model."""
    return Graph(hdf5.read(Path(path)))
