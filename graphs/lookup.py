"""Between the names that users give and the rows of a graph's node table."""

from functools import cached_property

import numpy as np

from graphs.names import READOUTS, NodeName
from graphs.tables import GraphData, Ints
from graphs.tokens import quote


class Lookup:
    def __init__(self, data: GraphData) -> None:
        self._data = data

    @cached_property
    def names(self) -> list[str]:
        return [str(self._data.nodes.name(i)) for i in range(len(self._data.nodes))]

    @cached_property
    def row_of(self) -> dict[str, int]:
        return {name: i for i, name in enumerate(self.names)}

    @cached_property
    def supernode_of(self) -> dict[int, str]:
        return {row: name for name, rows in self._data.supernodes.items() for row in rows}

    def row(self, name: str) -> int:
        node = self._data.extent.node(name)
        if (row := self.row_of.get(str(node))) is not None:
            return row
        if node.kind in READOUTS:
            outputs = ", ".join(self.names[: self._data.n_outputs])
            raise ValueError(f"{name} is not in this graph, which explains {outputs}: trace with that target")
        raise ValueError(
            f"{name} is not in this graph: it is not active on this prompt, or it was pruned "
            "(then expand the graph there, or trace with more nodes)"
        )

    def rows(self, name: str) -> Ints:
        """Of a node, or of a supernode's nodes."""
        supernodes = self._data.supernodes
        if supernodes and name not in supernodes and NodeName.match(name) is None:
            raise ValueError(
                f"{quote(name)} is not a node name, nor one of the graph's supernodes: "
                f"give one such as L5:f732@6 or {quote(next(iter(supernodes)))}"
            )
        return np.array(supernodes.get(name) or [self.row(name)])
