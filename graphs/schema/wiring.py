"""Every edge of a model: a source's write as one receiver reads it, over all positions.

Sources and receivers are numbered in the order in which the model computes them, so each receiver reads the
first so many sources. Edges are numbered by receiver, and then by source.
"""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple, get_args

import numpy as np
from numpy.typing import NDArray

from graphs.schema.kinds import Kind
from graphs.schema.names import Extent, Head, NodeName

HeadSide = Literal["query", "key", "value"]
SIDES: tuple[HeadSide, ...] = get_args(HeadSide)
EMBEDDINGS = NodeName(Kind.TOKEN, 0)
LOGITS = NodeName(Kind.METRIC)
_MLP = re.compile(r"L(\d+):mlp|m(\d+)", re.ASCII)
_ENDS = {"embeddings": EMBEDDINGS, "input": EMBEDDINGS, "L0:token": EMBEDDINGS, "logits": LOGITS}
_EDGE = re.compile(r"(.+?)->(.+?)(?:<([qkv])>)?")


def end_name(end: NodeName) -> str:
    if end.kind == Kind.HEAD:
        return str(Head(end.layer, end.index))
    return {Kind.TOKEN: "embeddings", Kind.METRIC: "logits"}.get(end.kind) or end.unit


def match_end(extent: Extent, name: str) -> NodeName | None:
    """A head, an MLP, the embeddings or the logits, in our spelling or in MIB's."""
    if Head.match(name):
        head = extent.head(name)
        return NodeName(Kind.HEAD, head.layer, index=head.number)
    if not (match := _MLP.fullmatch(name)):
        return _ENDS.get(name)
    if (layer := int(match[1] or match[2])) >= extent.n_layers:
        model = extent.model or "the model"
        raise ValueError(f"{name} does not exist: {model} has blocks 0-{extent.n_layers - 1}")
    return NodeName(Kind.MLP, layer)


class Wire(NamedTuple):
    source: NodeName
    receiver: NodeName
    side: HeadSide | None  # of a head

    def __str__(self) -> str:
        return f"{end_name(self.source)}->{end_name(self.receiver)}{f'<{self.side[0]}>' if self.side else ''}"


@dataclass(frozen=True)
class Wiring:
    n_layers: int
    n_heads: int
    parallel: bool  # a block's MLP does not read its heads

    @classmethod
    def of(cls, extent: Extent) -> "Wiring":
        return cls(extent.n_layers, extent.n_heads, extent.parallel)

    @cached_property
    def sources(self) -> list[NodeName]:
        """The embeddings, and then each layer's heads and its MLP."""
        found = [EMBEDDINGS]
        for layer in range(self.n_layers):
            found += [*self._heads(layer), NodeName(Kind.MLP, layer)]
        return found

    @cached_property
    def receivers(self) -> list[tuple[NodeName, HeadSide | None]]:
        """Each layer's queries, keys and values and its MLP, and then the logits."""
        found: list[tuple[NodeName, HeadSide | None]] = []
        for layer in range(self.n_layers):
            found += [(head, side) for side in SIDES for head in self._heads(layer)]
            found.append((NodeName(Kind.MLP, layer), None))
        return [*found, (LOGITS, None)]

    def depth_read(self, receiver: NodeName) -> int:
        """It reads every source that is born at this depth or before."""
        if receiver == LOGITS:
            return 2 * self.n_layers
        return 2 * receiver.layer + (receiver.kind == Kind.MLP and not self.parallel)

    @cached_property
    def exists(self) -> NDArray[np.bool_]:
        """Receiver x source. Its true cells, row by row, are the edges in order."""
        read = np.array([self.depth_read(receiver) for receiver, _ in self.receivers])
        return np.array([source.depth for source in self.sources]) <= read[:, None]

    @cached_property
    def starts(self) -> NDArray[np.integer]:
        """The number of each receiver's first edge, and last that of all edges."""
        return np.concatenate([[0], self.exists.sum(1).cumsum()])

    def __len__(self) -> int:
        return int(self.starts[-1])

    def __getitem__(self, number: int) -> Wire:
        row = int(np.searchsorted(self.starts, number, side="right")) - 1
        return Wire(self.sources[number - self.starts[row]], *self.receivers[row])

    def number(self, wire: Wire) -> int:
        return int(self.starts[self.receivers.index(wire[1:])]) + self.sources.index(wire.source)

    def _heads(self, layer: int) -> list[NodeName]:
        return [NodeName(Kind.HEAD, layer, index=head) for head in range(self.n_heads)]


def wires_named(extent: Extent, name: str) -> list[Wire]:
    """The edge that a name such as `8.6->9.9<q>` stands for. With no side it is all three into a head."""
    match = _EDGE.fullmatch(name.replace(" ", "")) if isinstance(name, str) else None
    source, receiver = (match and match_end(extent, match[end]) for end in (1, 2))
    if not match or source in (None, LOGITS) or receiver in (None, EMBEDDINGS):
        raise ValueError(
            f"{name!r:.80} is not an edge: write one like 8.6->9.9<q>, embeddings->L0:mlp or 9.9->logits"
        )
    assert source is not None and receiver is not None
    if source.depth > Wiring.of(extent).depth_read(receiver):
        raise ValueError(
            f"there is no edge {name}, since {end_name(receiver)} reads the stream before "
            f"{end_name(source)} writes: choose a later receiver"
        )
    if receiver.kind == Kind.HEAD:
        return [Wire(source, receiver, side) for side in SIDES if match[3] in (None, side[0])]
    if match[3]:
        raise ValueError(f"only a head has a query, a key and a value: leave <{match[3]}> out of {name}")
    return [Wire(source, receiver, None)]


def one_wire(extent: Extent, name: str) -> Wire:
    wire, *others = wires_named(extent, name)
    if others:
        raise ValueError(f"{name} is three edges: end it in <q>, <k> or <v>")
    return wire
