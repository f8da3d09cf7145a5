"""The components of one layer: vectors that add up, position by position, to its residual."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from dictionaries.decomposition import Decomposition
from graphs.names import Kind, NodeName

_CHUNK = 512
_KINDS = tuple(Kind)


def node_keys(kind: Tensor, layer: Tensor, position: Tensor, index: Tensor) -> Int[Tensor, "n"]:
    """One number for each node's name."""
    return (layer * 2**20 + position) * 2**32 + kind + len(Kind) * index.clamp(min=0)


@dataclass(frozen=True)
class Components:
    """Component `i` is `activation[i] * directions[row[i]]`, at `position[i]`.

    A feature that is active at many positions has one direction, so a linear map of all components
    costs only as much as the distinct features.
    """

    layer: int
    kind: Int[Tensor, "n"]
    born: Int[Tensor, "n"]  # the layer that names it: earlier than `layer` only for a crosscoder's feature
    position: Int[Tensor, "n"]  # ascending
    index: Int[Tensor, "n"]  # a feature's number; otherwise -1
    activation: Float[Tensor, "n"]
    row: Int[Tensor, "n"]
    directions: Float[Tensor, "row d_model"]

    def __len__(self) -> int:
        return len(self.kind)

    def __getitem__(self, chosen: Bool[Tensor, "n"] | Int[Tensor, "chosen"] | slice) -> "Components":
        used, row = self.row[chosen].unique(return_inverse=True)
        columns = (self.kind, self.born, self.position, self.index, self.activation)
        kind, born, position, index, activation = (column[chosen] for column in columns)
        return Components(self.layer, kind, born, position, index, activation, row, self.directions[used])

    @cached_property
    def keys(self) -> Int[Tensor, "n"]:
        """The same in every layer that a node is a component of."""
        return node_keys(self.kind, self.born, self.position, self.index)

    @property
    def is_native(self) -> Bool[Tensor, "n"]:
        return self.born == self.layer

    @property
    def is_target(self) -> Bool[Tensor, "n"]:
        """Edges lead into errors, and into features where they are born; never into a bias or the sink."""
        return ((self.kind == Kind.FEATURE) & self.is_native) | (self.kind == Kind.ERROR)

    @property
    def in_stream(self) -> Bool[Tensor, "n"]:
        """False for a zero vector, such as the bias in layer 0 and at the sink."""
        return (self.directions != 0).any(1)[self.row]

    def at(self, position: int) -> "Components":
        return self[self.span(position)]

    def span(self, position: int) -> slice:
        return slice(
            *torch.searchsorted(self.position, self.row.new_tensor([position, position + 1])).tolist()
        )

    def vectors(self, span: slice = slice(None)) -> Float[Tensor, "n d_model"]:
        return self.directions.index_select(0, self.row[span]).mul_(self.activation[span, None])

    def dot(self, by_position: Float[Tensor, "position d_model"]) -> Float[Tensor, "n"]:
        """Each component dotted with its position's vector."""
        products = (
            self.directions.index_select(0, self.row[span]).mul_(
                by_position.index_select(0, self.position[span])
            )
            for span in self._spans()
        )
        return torch.cat([product.sum(1) for product in products]) * self.activation

    def total(self, n_positions: int) -> Float[Tensor, "position d_model"]:
        result = self.directions.new_zeros(n_positions, self.directions.shape[1])
        for span in self._spans():
            result.index_add_(0, self.position[span], self.vectors(span))
        return result

    def _spans(self) -> list[slice]:
        return [slice(start, start + _CHUNK) for start in range(0, max(len(self), 1), _CHUNK)]

    def names(self, span: slice = slice(None)) -> list[NodeName]:
        columns = (column[span].tolist() for column in (self.kind, self.born, self.position, self.index))
        return [NodeName(_KINDS[kind], *rest) for kind, *rest in zip(*columns, strict=True)]


def lone_feature(node: NodeName, decoder: Float[Tensor, "1 d_model"]) -> Components:
    """A feature that is not active."""
    alone = _at_each_position(node.layer, Kind.FEATURE, decoder, node.position)
    return replace(alone, index=torch.full_like(alone.index, node.index), activation=alone.activation * 0)


def embedding_components(
    token: Float[Tensor, "position d_model"], position: Float[Tensor, "position d_model"] | None
) -> Components:
    """Layer 0, which needs no dictionary."""
    sink = token[0] if position is None else token[0] + position[0]
    parts = [_at_each_position(0, Kind.TOKEN, token[1:])]
    if position is not None:
        parts.append(_at_each_position(0, Kind.POSITION, position[1:]))
    return _with_sink_and_bias(parts, sink, torch.zeros_like(sink)[None], len(token))


def dictionary_components(layer: int, sink: Float[Tensor, "d_model"], rest: Decomposition) -> Components:
    """A later layer, from the residual at position 0 and the decomposition of all the others."""
    features = Components(
        layer=layer,
        kind=torch.full_like(rest.row, Kind.FEATURE),
        born=rest.born,
        position=rest.position + 1,
        index=rest.feature,
        activation=rest.activation,
        row=rest.row,
        directions=rest.decoder,
    )
    errors = _at_each_position(layer, Kind.ERROR, rest.error)
    return _with_sink_and_bias([features, errors], sink, rest.bias, len(errors) + 1)


def _at_each_position(
    layer: int, kind: Kind, vectors: Float[Tensor, "n d_model"], first: int = 1
) -> Components:
    row = torch.arange(len(vectors), device=vectors.device)
    kinds, born, index = (torch.full_like(row, value) for value in (kind, layer, -1))
    return Components(layer, kinds, born, row + first, index, vectors.new_ones(len(row)), row, vectors)


def _with_sink_and_bias(
    parts: list[Components],
    sink: Float[Tensor, "d_model"],
    bias: Float[Tensor, "1_or_n d_model"],
    n_positions: int,
) -> Components:
    layer = parts[0].layer
    biases = _at_each_position(layer, Kind.BIAS, sink.expand(n_positions, -1), first=0)
    # The sink's bias is zero in the stream. It is there for the attention biases to join in QK terms.
    biases = replace(biases, row=biases.row.clamp(max=len(bias)), directions=torch.cat([bias[:1] * 0, bias]))
    parts = [_at_each_position(layer, Kind.SINK, sink[None], first=0), *parts, biases]
    rows, offset = [], 0
    for part in parts:
        rows.append(part.row + offset)
        offset += len(part.directions)
    position, order = torch.cat([part.position for part in parts]).sort(stable=True)
    return Components(
        layer=layer,
        kind=torch.cat([part.kind for part in parts])[order],
        born=torch.cat([part.born for part in parts])[order],
        position=position,
        index=torch.cat([part.index for part in parts])[order],
        activation=torch.cat([part.activation for part in parts])[order],
        row=torch.cat(rows)[order],
        directions=torch.cat([part.directions for part in parts]),
    )
