"""The names of nodes, heads and positions, the same in the API, the commands and the files."""

import operator
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import NamedTuple


class Kind(IntEnum):
    """The numbers are part of the file format."""

    TOKEN = 0
    POSITION = 1
    FEATURE = 2
    ERROR = 3
    BIAS = 4
    SINK = 5
    LOGIT = 6
    DIRECTION = 7
    QUERY = 8  # one side of an attention score
    KEY = 9

    @property
    def word(self) -> str:
        return self._name_.lower()


# These are no components. They read one layer directly, and count as the layer above it.
READOUTS = (Kind.LOGIT, Kind.DIRECTION, Kind.QUERY, Kind.KEY)

_COMPONENT = re.compile(r"L(\d+):(?:f(\d+)|(token|position|error|bias|sink))@(-?\d+)", re.ASCII)
_LOGIT = re.compile(r"logit:(\d+)", re.ASCII)
_DIRECTION = re.compile(r"direction:(\d+)@(-?\d+)", re.ASCII)
_SIDE = re.compile(r"(query|key):(\d+)\.(\d+)@(-?\d+)", re.ASCII)
_HEAD = re.compile(r"(\d+)\.(\d+)", re.ASCII)


@dataclass(frozen=True)
class NodeName:
    kind: Kind
    layer: int = -1  # a logit's name has no layer and no position
    position: int = -1
    index: int = -1  # a feature's number, a logit's token id, or the number of a score's head

    def __str__(self) -> str:
        if self.kind == Kind.LOGIT:
            return f"logit:{self.index}"
        if self.kind in READOUTS:
            head = "" if self.kind == Kind.DIRECTION else f".{self.index}"
            return f"{self.kind.word}:{self.layer - 1}{head}@{self.position}"
        what = f"f{self.index}" if self.kind == Kind.FEATURE else self.kind.word
        return f"L{self.layer}:{what}@{self.position}"

    @classmethod
    def parse(cls, name: str) -> "NodeName":
        if (node := cls.match(name)) is None:
            raise ValueError(
                f"{name!r} is not a node name: write one like L5:f732@6, L5:error@6, L5:bias@6, L5:sink@0, "
                "L0:token@6, L0:position@6, logit:25737 or key:5.5@6"
            )
        return node

    @classmethod
    def match(cls, name: str) -> "NodeName | None":
        if match := _DIRECTION.fullmatch(name):
            return cls(Kind.DIRECTION, int(match[1]) + 1, int(match[2]))
        if match := _SIDE.fullmatch(name):
            return cls(Kind[match[1].upper()], int(match[2]) + 1, int(match[4]), int(match[3]))
        if match := _LOGIT.fullmatch(name):
            return cls(Kind.LOGIT, index=int(match[1]))
        if match := _COMPONENT.fullmatch(name):
            layer, feature, word, position = match.groups()
            kind = Kind.FEATURE if word is None else Kind[word.upper()]
            return cls(kind, int(layer), int(position), -1 if feature is None else int(feature))
        return None


class Head(NamedTuple):
    layer: int
    number: int

    def __str__(self) -> str:
        return f"{self.layer}.{self.number}"


class Triple(NamedTuple):
    """One head looking from one position to another."""

    head: Head
    query: int
    key: int


@dataclass(frozen=True)
class Extent:
    """The size of a model and a prompt. It turns what a user wrote into checked indices."""

    model: str
    n_layers: int
    n_heads: int
    n_positions: int
    windows: Sequence[int | None]  # by block: how many keys a query sees, if not all

    def keys(self, layer: int, query: int) -> range:
        """The positions that a query sees in a block."""
        return range(max(0, query + 1 - (self.windows[layer] or self.n_positions)), query + 1)

    def head(self, name: str) -> Head:
        # As a float, 3.10 would be head 3.1.
        match = _HEAD.fullmatch(name.strip()) if isinstance(name, str) else None
        if match is None:
            raise ValueError(f"{name!r} is not a head: write the layer and the head as text, like '5.10'")
        head = Head(int(match[1]), int(match[2]))
        if not self.n_layers:
            raise ValueError(f"{self.model or 'the model'} has no blocks, and so no head {name}: use another")
        if head.layer >= self.n_layers or head.number >= self.n_heads:
            raise ValueError(
                f"head {name} does not exist: {self.model or 'the model'} has layers 0-{self.n_layers - 1} "
                f"and heads 0-{self.n_heads - 1}"
            )
        return head

    def position(self, position: int) -> int:
        position = operator.index(position)
        if not -self.n_positions <= position < self.n_positions:
            raise ValueError(
                f"position {position} does not exist: the prompt has positions 0-{self.n_positions - 1}, "
                "with BOS at 0"
            )
        return position % self.n_positions

    def triple(self, head: str, query: int, key: int) -> Triple:
        triple = Triple(self.head(head), self.position(query), self.position(key))
        if triple.key not in (seen := self.keys(triple.head.layer, triple.query)):
            where = "comes after" if triple.key > triple.query else f"is outside head {head}'s window at"
            raise ValueError(
                f"key {triple.key} {where} query {triple.query}, so it is masked and has no score: "
                f"choose a key from {seen[0]} to {seen[-1]}"
            )
        return triple

    def node(self, name: str) -> NodeName:
        node = NodeName.parse(name)
        if node.kind == Kind.LOGIT:
            return node
        if node.layer > self.n_layers + (node.kind in READOUTS):
            raise ValueError(
                f"node {name} does not exist: {self.model or 'the model'} has residual layers "
                f"0-{self.n_layers}"
            )
        return replace(node, position=self.position(node.position))
