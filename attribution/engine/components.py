"""Components: named vectors at positions, which add up to the residual stream."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from attribution.models.transfers import exact
from graphs.schema.kinds import DEPTH_OFFSETS, KIND_BITS, KINDS, OF_ONE_TOKEN, TARGETS, TOKEN_DIRECTIONS, Kind
from graphs.schema.names import Extent, NodeName

_CHUNK = 512
_KINDS = tuple(Kind)
# What a node's id has room for. Together with a head's key they fill 63 bits.
_LAYERS = 2**8
_POSITIONS = 2**20
_HEADS = 2**8
_KIND_VALUES = 2**KIND_BITS
_IS_TARGET = [kind in TARGETS for kind in Kind]

# Names as rows of numbers, in the order of `NodeName`'s fields: kind, layer, position, index and key.
Names = Int[Tensor, "n 5"]


def names_of(nodes: Sequence[NodeName], device: torch.device) -> Names:
    rows = [(node.kind, node.layer, node.position, node.index, node.key) for node in nodes]
    return torch.tensor(rows, dtype=torch.long, device=device).view(-1, 5)


def node_names(names: Names) -> list[NodeName]:
    return [NodeName(_KINDS[kind], *numbers) for kind, *numbers in names.tolist()]


def check_ids(extent: Extent) -> None:
    """Refuses a model or a prompt whose nodes would not all have ids of their own."""
    limits = {
        "layers": (extent.n_layers, _LAYERS - 2),
        "heads": (extent.n_heads, _HEADS),
        "tokens": (extent.n_positions, _POSITIONS),
    }
    for what, (n, most) in limits.items():
        if n > most:
            raise ValueError(f"there are {n:,} {what}, and qktrace numbers at most {most:,}: use fewer")


def node_ids(names: Names) -> Int[Tensor, "n"]:
    """Packs each name into one number: 8 bits of layer, 20 of position, 28 of index and key, 7 of kind."""
    kind, layer, position, index, key = names.unbind(1)
    unit = index.clamp(min=0) + _HEADS * key.clamp(min=0)  # only a head has a key
    return ((layer * _POSITIONS + position) * (_HEADS * _POSITIONS) + unit) * _KIND_VALUES + kind


def births(names: Names) -> Int[Tensor, "n"]:
    return 2 * names[:, 1] + names.new_tensor(DEPTH_OFFSETS)[names[:, 0]]


@dataclass(frozen=True, eq=False)
class Components:
    """Component `i` is `activation[i] * directions[row[i]]`. They are in order of position.

    A feature that is active at many positions has one direction, so a linear map of all components costs
    only as much as the distinct features.
    """

    depth: int  # of the stream that they are parts of
    names: Names
    activation: Float[Tensor, "n"]
    row: Int[Tensor, "n"]
    directions: Float[Tensor, "row d_model"]

    @classmethod
    def of(
        cls,
        depth: int,
        names: Names,
        directions: Float[Tensor, "n d_model"],
        activation: Tensor | None = None,
    ) -> "Components":
        """Components with a direction each, and by default an activation of 1."""
        activation = directions.new_ones(len(names)) if activation is None else activation
        return cls(depth, names, activation, torch.arange(len(names), device=names.device), directions)

    @classmethod
    def joined(cls, depth: int, parts: Sequence["Components"]) -> "Components":
        """All the parts in one table. At each position they keep their order."""
        rows = []
        n_directions = 0
        for part in parts:
            rows.append(part.row + n_directions)
            n_directions += len(part.directions)
        names = torch.cat([part.names for part in parts])
        order = names[:, 2].argsort(stable=True)
        activation = torch.cat([part.activation for part in parts])
        directions = parts[0].directions if len(parts) == 1 else torch.cat([p.directions for p in parts])
        return cls(depth, names[order], activation[order], torch.cat(rows)[order], directions)

    def __len__(self) -> int:
        return len(self.activation)

    def __getitem__(self, chosen: Bool[Tensor, "n"] | Int[Tensor, "chosen"] | slice) -> "Components":
        used, row = self.row[chosen].unique(return_inverse=True)
        directions = self.directions.index_select(0, used)
        return Components(self.depth, self.names[chosen], self.activation[chosen], row, directions)

    def where(self, chosen: Bool[Tensor, "n"] | Int[Tensor, "chosen"]) -> "Components":
        """As indexing, but it shares all the directions and copies none. That suits a choice of most."""
        return Components(
            self.depth, self.names[chosen], self.activation[chosen], self.row[chosen], self.directions
        )

    @property
    def kind(self) -> Int[Tensor, "n"]:
        return self.names[:, 0]

    @property
    def layer(self) -> Int[Tensor, "n"]:
        """The number in its name."""
        return self.names[:, 1]

    @cached_property
    def position(self) -> Int[Tensor, "n"]:
        return self.names[:, 2].contiguous()

    @property
    def index(self) -> Int[Tensor, "n"]:
        return self.names[:, 3]

    @property
    def key(self) -> Int[Tensor, "n"]:
        return self.names[:, 4]

    @cached_property
    def ids(self) -> Int[Tensor, "n"]:
        return node_ids(self.names)

    @cached_property
    def exact_directions(self) -> Float[Tensor, "row d_model"]:
        """The directions in float64, which every head's QK terms share."""
        return exact(self.directions)

    @cached_property
    def born(self) -> Int[Tensor, "n"]:
        """The depth at which each enters the stream."""
        return births(self.names)

    @property
    def is_new(self) -> Bool[Tensor, "n"]:
        """True for those that are born at this depth."""
        return self.born == self.depth

    @property
    def is_target(self) -> Bool[Tensor, "n"]:
        """Edges lead into units and errors, where they are born."""
        return torch.tensor(_IS_TARGET, device=self.row.device)[self.kind] & self.is_new

    def is_among(self, kinds: Sequence[Kind]) -> Bool[Tensor, "n"]:
        return torch.isin(self.kind, self.kind.new_tensor(kinds))

    @property
    def is_nonzero(self) -> Bool[Tensor, "n"]:
        least = self.directions.amin(1)  # on a CPU, `aminmax` and `any` take several times as long as both
        most = self.directions.amax(1)
        return ((least != 0) | (most != 0))[self.row] & (self.activation != 0)

    def span(self, positions: range) -> slice:
        """Where those at a range of positions stand in the table."""
        ends = self.row.new_tensor([positions.start, positions.stop])
        return slice(*torch.searchsorted(self.position, ends).tolist())

    def at(self, position: int) -> "Components":
        return self[self.span(range(position, position + 1))]

    def vectors(self, span: slice = slice(None)) -> Float[Tensor, "n d_model"]:
        return self.directions.index_select(0, self.row[span]).mul_(self.activation[span, None])

    def dot(self, by_position: Float[Tensor, "position d_model"]) -> Float[Tensor, "n"]:
        """Dots each component with its position's vector."""
        products = []
        for span in self._chunks():
            directions = self.directions.index_select(0, self.row[span])
            products.append(directions.mul_(by_position.index_select(0, self.position[span])).sum(1))
        return torch.cat(products) * self.activation

    def total(self, n_positions: int) -> Float[Tensor, "position d_model"]:
        """Adds up the components at each position."""
        result = self.directions.new_zeros(n_positions, self.directions.shape[1])
        for span in self._chunks():
            result.index_add_(0, self.position[span], self.vectors(span))
        return result

    def _chunks(self) -> list[slice]:
        return [slice(start, start + _CHUNK) for start in range(0, max(len(self), 1), _CHUNK)]


def named(
    kind: Tensor | int,
    layer: Tensor | int,
    position: Tensor,
    index: Tensor | int = -1,
    key: Tensor | int = -1,
) -> Names:
    """Builds names from their columns, of which all but the positions may be one number."""
    given = kind, layer, position, index, key
    columns = (column if isinstance(column, Tensor) else position.new_full((), column) for column in given)
    return torch.stack(torch.broadcast_tensors(*columns), dim=-1).view(-1, 5)


def places_of(wanted: Int[Tensor, "n"], ids: Int[Tensor, "id"]) -> Int[Tensor, "n"]:
    """Where each of `wanted` stands among the distinct `ids`, or -1 if it is not there."""
    if not len(ids):
        return torch.full_like(wanted, -1)
    ascending, order = ids.sort()
    nearest = torch.searchsorted(ascending, wanted).clamp_(max=len(ids) - 1)
    return order[nearest].where(ascending[nearest] == wanted, -1)


def same_position(
    sources: Int[Tensor, "source"], targets: Int[Tensor, "target"]
) -> list[tuple[slice, slice]]:
    """For each position that has a target, its span in the two ascending lists."""
    positions = targets.unique_consecutive()
    bounds = (
        torch.searchsorted(ascending, positions, right=right).tolist()
        for ascending in (sources, targets)
        for right in (False, True)
    )
    return [(slice(a, b), slice(c, d)) for a, b, c, d in zip(*bounds, strict=True)]


_WHOLES = [whole if (whole := KINDS[kind].whole) in TOKEN_DIRECTIONS else kind for kind in Kind]


def unit_ids(names: Names, whole_directions: bool = False) -> Int[Tensor, "n"]:
    """With `whole_directions`, a token's classes and its own part are one unit."""
    kind, layer, _, index, _ = names.unbind(1)
    if whole_directions:
        kind = kind.new_tensor(_WHOLES)[kind]
    is_numbered = ~torch.isin(kind, kind.new_tensor([*OF_ONE_TOKEN, *TOKEN_DIRECTIONS]))
    return ((index + 1) * is_numbered * _LAYERS + layer) * _KIND_VALUES + kind


def unit_id(unit: NodeName) -> int:
    return int(unit_ids(names_of([unit], torch.device("cpu"))))


def unit_of(id_: int) -> NodeName:
    rest, kind = divmod(id_, _KIND_VALUES)
    index, layer = divmod(rest, _LAYERS)
    return NodeName(Kind(kind), layer, index=index - 1)


def summed(
    ids: Int[Tensor, "n"], values: Float[Tensor, "n ..."]
) -> tuple[Int[Tensor, "id"], Float[Tensor, "id ..."]]:
    """The distinct ids, and the sum of the values of each."""
    distinct, place = ids.unique(return_inverse=True)
    return distinct, values.new_zeros(len(distinct), *values.shape[1:]).index_add_(0, place, values)
