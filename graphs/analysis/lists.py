"""A graph's nodes and edges as records. Edges are filtered, ranked, and added up between supernodes."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from graphs.analysis.influence import effect_per_weight, influence
from graphs.schema.kinds import KINDS, Kind
from graphs.schema.lookup import Lookup
from graphs.schema.names import Head
from graphs.schema.ranking import largest
from graphs.schema.records import Edge, Node
from graphs.schema.tables import Floats, GraphData, Ints


class NodeList:
    def __init__(self, data: GraphData, lookup: Lookup) -> None:
        self._data = data
        self._lookup = lookup

    @cached_property
    def influence(self) -> Floats:
        return influence(self._data)

    def record(self, row: int) -> Node:
        nodes = self._data.nodes
        name = self._lookup.names[row]
        return Node(
            name=name,
            kind=Kind(nodes.kind[row]).word,
            layer=int(nodes.layer[row]),
            position=int(nodes.position[row]),
            label=self._data.annotations.labels.get(name, self._data.component(row).label),
            activation=float(nodes.activation[row]),
            effect=float(nodes.effect[row]),
            frozen_effect=float(nodes.frozen_effect[row]),
            influence=float(self.influence[row]),
            value=float(nodes.value[row]),
            constant=float(nodes.constant[row]),
            dropped=float(nodes.dropped[row]),
            dropped_abs=float(nodes.dropped_abs[row].sum()),
            supernode=self._lookup.supernode_of.get(row),
            twin_activation=float(nodes.twin_activation[row])
            if self._data.provenance.counterfactual
            else None,
        )

    def outputs(self) -> list[Node]:
        return [self.record(row) for row in range(self._data.n_outputs)]


class EdgeList:
    def __init__(self, data: GraphData, lookup: Lookup) -> None:
        self._data = data
        self._lookup = lookup

    def select(
        self,
        source: str | None,
        target: str | None,
        head: str | None,
        cross_position: bool,
        grouped: bool,
        top: int | None,
    ) -> list[Edge]:
        nodes = self._data.nodes
        edges = self._data.edges
        chosen = np.ones(len(edges), dtype=bool)
        sizes = edges.weight
        for ends, name in ((edges.source, source), (edges.target, target)):
            if name is not None:
                named = self._lookup.rows(name)
                if grouped:  # a member stands for its supernode, under whose name the sum is given
                    named = self._lookup.rows(self._lookup.supernode_of.get(named[0], name))
                chosen &= np.isin(ends, named)
        if cross_position:
            chosen &= nodes.position[edges.source] != nodes.position[edges.target]
        if head is not None:
            layer, number = self._data.extent.head(head)
            sizes = edges.heads[:, number] * (nodes.block[edges.target] == layer)
        if self._data.provenance.reading == "effect":  # each of several logits counts by its probability
            sizes = sizes * effect_per_weight(self._data)[edges.target]
        rows = np.flatnonzero(chosen)
        if grouped:
            return self._grouped(rows, sizes[rows], head is not None, top)
        rows = rows if head is None else rows[sizes[rows] != 0]
        return [self.record(i) for i in rows[largest(sizes[rows], top)]]

    def record(self, i: int | np.integer) -> Edge:
        edges = self._data.edges
        heads = self._head_names[edges.target[i]]
        return Edge(
            source=self._lookup.names[edges.source[i]],
            target=self._lookup.names[edges.target[i]],
            weight=float(edges.weight[i]),
            residual=float(edges.residual[i]),
            mlp=float(edges.mlp[i]),
            heads=dict(zip(heads, edges.heads[i].tolist(), strict=False)),
            heads_direct=dict(zip(heads, edges.heads_direct[i].tolist(), strict=False)),
        )

    @cached_property
    def _head_names(self) -> list[list[str]]:
        """For each node, the heads that its edges can go through: none for a readout's or a neuron's."""
        nodes = self._data.nodes
        provenance = self._data.provenance
        names = [
            [str(Head(block, head)) for head in range(provenance.n_heads)]
            for block in range(provenance.n_layers)
        ]
        pairs = zip(map(KINDS.__getitem__, nodes.kind.tolist()), nodes.block.tolist(), strict=True)
        return [
            [] if traits.role == "readout" or traits.sublayer == "mlp" or block < 0 else names[block]
            for traits, block in pairs
        ]

    def _grouped(self, rows: Ints, sizes: Floats, nonzero: bool, top: int | None) -> list[Edge]:
        edges = self._data.edges
        lookup = self._lookup
        names, owner = np.unique(
            [lookup.supernode_of.get(i, name) for i, name in enumerate(lookup.names)], return_inverse=True
        )
        source = owner[edges.source[rows]]
        target = owner[edges.target[rows]]
        pairs, pair = np.unique(source * len(names) + target, return_inverse=True)
        totals = np.bincount(pair, sizes, minlength=len(pairs)).astype(float)
        members = np.split(rows[np.argsort(pair, kind="stable")], np.bincount(pair).cumsum()[:-1])
        source, target = np.divmod(pairs, len(names))
        listed = np.flatnonzero((source != target) & ((totals != 0) | (not nonzero)))
        return [
            _summed(str(names[source[i]]), str(names[target[i]]), list(map(self.record, members[i])))
            for i in listed[largest(totals[listed], top)]
        ]


def _summed(source: str, target: str, edges: Sequence[Edge]) -> Edge:
    def by_head(part: str) -> dict[str, float]:
        totals: dict[str, float] = defaultdict(float)
        for edge in edges:
            for head, loading in getattr(edge, part).items():
                totals[head] += loading
        return dict(totals)

    weight, residual, mlp = (sum(getattr(e, part) for e in edges) for part in ("weight", "residual", "mlp"))
    return Edge(source, target, weight, residual, mlp, by_head("heads"), by_head("heads_direct"))
