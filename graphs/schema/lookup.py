"""Between the names that users give and the rows of a graph's node table."""

from collections import defaultdict
from dataclasses import replace
from functools import cached_property

import numpy as np

from graphs.schema.kinds import READOUTS, Kind
from graphs.schema.names import NodeName, is_node_name
from graphs.schema.tables import GraphData, Ints
from graphs.schema.tokens import quote, token_text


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

    def of_token(self, name: str) -> str:
        """The name of the output that is that token's logit, as a trace's target names it, or else `name`."""
        data = self._data
        logits = {
            token_text(data.spellings[token]): f"logit:{token}" for token in data.targets.token.tolist()
        }
        return name if name in data.supernodes or is_node_name(name) else logits.get(name, name)

    def row(self, name: str) -> int:
        if (name := self.of_token(name)) in self.row_of:
            return self.row_of[name]
        node = self._data.extent.node(name)
        if (row := self.row_of.get(str(node))) is not None:
            return row
        if parts := [self.names[row] for row in self.parts(node)]:
            raise ValueError(f"{name} is in this graph as its parts: choose one, such as {parts[0]}")
        if node.kind in READOUTS:
            outputs = ", ".join(self.names[: self._data.n_outputs])
            raise ValueError(f"{name} is not in this graph, which explains {outputs}: trace with that target")
        raise ValueError(
            f"{name} is not in this graph: it is not active on this prompt, or it was pruned "
            "(then expand the graph there, or trace with more nodes)"
        )

    def rows(self, name: str) -> Ints:
        """The row of a node, or those of a supernode's nodes, or of the parts of a sum."""
        name = self.of_token(name)
        supernodes = self._data.supernodes
        if supernodes and name not in supernodes and not is_node_name(name):
            raise ValueError(
                f"{quote(name)} is not a node name, nor one of the graph's supernodes: "
                f"give one such as L5:f732@6 or {quote(next(iter(supernodes)))}"
            )
        return np.array(supernodes.get(name) or self.parts(self._data.extent.node(name)) or [self.row(name)])

    def parts(self, whole: NodeName) -> list[int]:
        """The rows of a head's keys, an MLP's neurons or a token direction's parts, by size of effect."""
        nodes = self._data.nodes
        return sorted(self._parts.get(whole, ()), key=lambda row: -abs(nodes.effect[row]))

    @cached_property
    def _parts(self) -> dict[NodeName, list[int]]:
        found = defaultdict(list)
        for row in range(len(self._data.nodes)):
            node = self._data.nodes.name(row)
            if node.whole.kind != node.kind:
                found[node.whole].append(row)
            if node.kind == Kind.EXPERT_REST:
                found[replace(node, kind=Kind.EXPERT)].append(row)
        return found
