"""A graph's nodes as records."""

from functools import cached_property

from graphs.analysis.influence import influence
from graphs.schema.kinds import Kind
from graphs.schema.lookup import Lookup
from graphs.schema.records import Node
from graphs.schema.tables import Floats, GraphData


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
