"""The names of nodes, heads and positions, the same in the API, the commands and the files."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from graphs.schema.kinds import KINDS, OF_SUBLAYERS, READOUTS, Kind
from graphs.schema.tokens import unquote


def _pattern(kind: Kind) -> re.Pattern[str]:
    """Only a position may be negative. A readout's name has no `L5:`, and a logit's no position."""
    numbers = {name: rf"(?P<{name}>\d+)" for name in ("read", "index", "key")}
    layer = "" if kind in READOUTS else r"L(?P<layer>\d+):"
    position = "" if kind == Kind.LOGIT else r"@(?P<position>-?\d+)"
    return re.compile(layer + KINDS[kind].template.replace(".", r"\.").format(**numbers) + position, re.ASCII)


_PATTERNS = {kind: _pattern(kind) for kind in Kind}
# As 5.10, as its nodes L5:h10, and as papers and other tools write it: L5H10 and a5.h10.
_HEAD = re.compile(r"(\d+)\.(\d+)|L(\d+):?h(\d+)|a(\d+)\.h(\d+)", re.ASCII | re.IGNORECASE)
_BY_TEXT = re.compile(
    r"(L\d+:(?:on|after|says))(?!(?:c?\d+)?(?:@[-\d:]*)?$)(.+?)(@[-\d:]+)?", re.ASCII | re.DOTALL
)

Unit = tuple[Kind, int, int]  # a feature or a neuron: its kind, layer and number
TokenId = Callable[[str], int]  # gives the id of a token's text, or says why it has none


def with_token_id(name: str, token_id: TokenId) -> str:
    """Turns a name such as `L5:on" Aunt"@6` into `L5:on25737@6`. Any other name stays as it is.

    The quotes may be left out, because a shell removes them.
    """
    if (match := _BY_TEXT.fullmatch(name)) is None:
        return name
    return f"{match[1]}{token_id(unquote(match[2]))}{match[3] or ''}"


@dataclass(frozen=True)
class NodeName:
    kind: Kind
    layer: int = -1  # a logit's name has no layer and no position
    position: int = -1
    index: int = -1  # the number of a feature, a class, a neuron or a head, or a token id
    key: int = -1  # the position that a head's write is from

    def __str__(self) -> str:
        return self.unit if self.kind == Kind.LOGIT else f"{self.unit}@{self.position}"

    @property
    def unit(self) -> str:
        """Its name with no position, such as `L5:f732`."""
        return self.in_layer if self.kind in READOUTS else f"L{self.layer}:{self.in_layer}"

    @property
    def in_layer(self) -> str:
        """Its name among those of its layer, such as `f732`. A `*` stands for any token, as in `on*`."""
        index = "*" if self.index < 0 else self.index
        return KINDS[self.kind].template.format(read=self.layer - 1, index=index, key=self.key)

    @property
    def dictionary(self) -> str:
        """How the names of its dictionary's features start, such as `L5:f`."""
        return f"L{self.layer}:{KINDS[self.kind].template.format(index='')}"

    @property
    def depth(self) -> int:
        """Where it is born."""
        return 2 * self.layer + KINDS[self.kind].depth_offset

    @property
    def whole(self) -> "NodeName":
        """The head, the MLP or the token direction that it is a part of, or else itself."""
        if (kind := KINDS[self.kind].whole) is None:
            return self
        return NodeName(kind, self.layer, self.position, self.index if kind == Kind.HEAD else -1)

    @classmethod
    def parse(cls, name: str) -> "NodeName":
        if (node := cls.match(name)) is None:
            raise ValueError(
                f"{name!r} is not a node name: write one like L4:h11k5@6, L4:h11@6, L2:n1331@6, L2:mlp@6, "
                "L5:f732@6, L4:t732@6, L4:a732@6, L5:on@6, L5:on25737@6, L5:afterc12@6, L8:says25737@14, "
                "L5:error@6, L0:token@6, logit:25737 or key:5.5@6"
            )
        return node

    @classmethod
    def match(cls, name: str) -> "NodeName | None":
        unit, at, position = name.partition("@")
        if at and (head := Head.match(unit)):
            name = f"L{head.layer}:h{head.number}@{position}"
        for kind, pattern in _PATTERNS.items():
            if match := pattern.fullmatch(name):
                fields = {part: int(number) for part, number in match.groupdict().items()}
                if kind == Kind.POSITION and fields["layer"]:
                    return cls(Kind.POSITION_FEATURE, **fields)
                if "read" in fields:
                    fields["layer"] = fields.pop("read") + 1
                return cls(kind, **fields)
        return None


def is_node_name(name: str) -> bool:
    """Whether it has the form of one, with a token's id or with its text."""
    return NodeName.match(with_token_id(name, lambda text: 0)) is not None


def unplaced(name: str) -> NodeName:
    """Parses a name that a user typed, whatever its position is, and if it has none. The result is at 0."""
    unit = name.partition("@")[0]
    return NodeName.match(f"{unit}@0") or NodeName.parse(unit)


def whole_number(value: Any, what: str) -> int:
    """A whole number as JSON, pandas, numpy or torch may hold it, such as 1.0 or a tensor of one entry."""
    number = value.item() if math.prod(getattr(value, "shape", [0])) == 1 else value
    if isinstance(number, bool) or not isinstance(number, int | float) or number % 1 != 0:
        raise ValueError(f"{value!r:.60} cannot be {what}: give a whole number")
    return int(number)


class Head(NamedTuple):
    layer: int
    number: int

    def __str__(self) -> str:
        return f"{self.layer}.{self.number}"

    @classmethod
    def match(cls, name: object) -> "Head | None":
        """Only text names one: as a float, 3.10 would be head 3.1."""
        match = _HEAD.fullmatch(name.strip()) if isinstance(name, str) else None
        return match and cls(*map(int, filter(None, match.groups())))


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
    parallel: bool  # a block's MLP reads the block's input, not the stream after attention
    token_id: TokenId = field(compare=False)
    first_position: int = 1  # that has components: 0 if the prompt starts with a real token

    def keys(self, layer: int, query: int) -> range:
        """The positions that a query sees in a block."""
        return range(max(0, query + 1 - (self.windows[layer] or self.n_positions)), query + 1)

    def head(self, name: str) -> Head:
        if (head := Head.match(name)) is None:
            raise ValueError(f"{name!r} is not a head: write the layer and the head as text, like '5.10'")
        if not self.n_layers:
            raise ValueError(f"{self.model or 'the model'} has no blocks, and so no head {name}: use another")
        if head.layer >= self.n_layers or head.number >= self.n_heads:
            raise ValueError(
                f"head {name} does not exist: {self.model or 'the model'} has layers 0-{self.n_layers - 1} "
                f"and heads 0-{self.n_heads - 1}"
            )
        return head

    def position(self, position: int) -> int:
        position = whole_number(position, "a position")
        if not -self.n_positions <= position < self.n_positions:
            raise ValueError(
                f"position {position} does not exist: the prompt has positions 0-{self.n_positions - 1}"
                + ", with BOS at 0" * self.first_position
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
        node = NodeName.parse(with_token_id(name, self.token_id))
        return node if node.kind == Kind.LOGIT else self.check_node(node)

    def check_node(self, node: NodeName) -> NodeName:
        """Refuses one that the model and the prompt cannot have, and counts its position from the start."""
        if node.layer > self.n_layers + (node.kind in READOUTS):
            raise ValueError(
                f"node {node} does not exist: {self.model or 'the model'} has residual layers "
                f"0-{self.n_layers}"
            )
        node = replace(node, position=self.position(node.position))
        if node.kind in OF_SUBLAYERS:
            self._check_write(node)
        return node

    def _check_write(self, node: NodeName) -> None:
        if node.layer >= self.n_layers:
            raise ValueError(
                f"node {node} does not exist: {self.model or 'the model'} has blocks 0-{self.n_layers - 1}"
            )
        if node.whole.kind == Kind.HEAD:
            self.head(head := f"{node.layer}.{node.index}")
            if node.kind == Kind.HEAD_KEY:
                self.triple(head, node.position, node.key)
        if self.first_position and 0 in (node.position, node.key):
            raise ValueError(
                f"node {node} does not exist: position 0 has BOS or another special token, so what is "
                "written there or read from there counts as a bias. Choose a later position"
            )
