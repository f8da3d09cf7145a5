"""Edges into a set of targets: what every way of reading provides, and the simplest way, at one position."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import Protocol

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from attribution.engine.components import Components, same_position
from graphs.schema.kinds import Kind

Stream = Callable[[int], Float[Tensor, "position d_model"]]  # by depth

# The paths of a point reading. Any other is the number of a head.
RESIDUAL = -2
MLP = -1


@dataclass(frozen=True)
class Parts:
    """`residual + mlp + heads.sum(1)` is the weight."""

    residual: Float[Tensor, "edge"]
    mlp: Float[Tensor, "edge"]
    heads: Float[Tensor, "edge head"]
    heads_direct: Float[Tensor, "edge head"]  # without the path head -> MLP


class Incoming(Protocol):
    """The edges from some sources into some targets.

    Conservation: if the sources are all that the targets read, `weights().sum(0) + constant() = value()`.
    """

    @property
    def sources(self) -> Components: ...

    @property
    def targets(self) -> Int[Tensor, "target"]:
        """Their node ids."""

    def weights(self) -> Float[Tensor, "source target"]: ...

    def parts(self, source: Int[Tensor, "edge"], target: Int[Tensor, "edge"]) -> Parts: ...

    def constant(self) -> Float[Tensor, "target"]:
        """What the targets read when every source is zero. It is computed from the weights."""

    def value(self) -> Float[Tensor, "target"]:
        """What the targets read in the forward pass."""

    def value_in(self, stream: Stream) -> Float[Tensor, "target"]:
        """What they would read in another pass's stream."""


@dataclass(frozen=True)
class PointReadings:
    """Targets that each read the stream at one place: `value = vector . stream(depth)[position] + offset`."""

    ids: Int[Tensor, "target"]
    depth: Int[Tensor, "target"]
    position: Int[Tensor, "target"]
    path: Int[Tensor, "target"]  # what its edges go through
    vectors: Float[Tensor, "target d_model"]
    offset: Float[Tensor, "target"]
    value: Float[Tensor, "target"]

    @classmethod
    def joined(cls, parts: Sequence["PointReadings"]) -> "PointReadings":
        return cls(*(torch.cat([getattr(part, column.name) for part in parts]) for column in fields(cls)))

    def __getitem__(self, chosen: Tensor | slice) -> "PointReadings":
        return PointReadings(*(column[chosen] for column in vars(self).values()))

    def by_position(self) -> "PointReadings":
        return self[self.position.argsort(stable=True)]


class PointEdges:
    """An edge is `vector . source`, from each source at the target's position that is born by its depth.

    The readings are in order of position. `bias` is what they read of the stream that is in no source.
    """

    def __init__(
        self, readings: PointReadings, sources: Components, n_heads: int, bias: Tensor | float = 0.0
    ) -> None:
        self.readings = readings
        self.sources = sources
        self.targets = readings.ids
        self._n_heads = n_heads
        self._bias = bias
        self._weights = readings.vectors.new_zeros(len(sources), len(readings.ids))
        for rows, columns in same_position(sources.position, readings.position):
            exists = sources.born[rows, None] <= readings.depth[columns]
            self._weights[rows, columns] = (sources.vectors(rows) @ readings.vectors[columns].T).mul_(exists)

    def weights(self) -> Float[Tensor, "source target"]:
        return self._weights

    def parts(self, source: Int[Tensor, "edge"], target: Int[Tensor, "edge"]) -> Parts:
        weight = self._weights[source, target]
        parts = weight.new_zeros(len(weight), 2 + self._n_heads)
        parts.scatter_(1, self.readings.path[target, None] - RESIDUAL, weight[:, None])
        return Parts(parts[:, 0], parts[:, 1], parts[:, 2:], parts[:, 2:])

    def constant(self) -> Float[Tensor, "target"]:
        return self.readings.offset + self._bias

    def value(self) -> Float[Tensor, "target"]:
        return self.readings.value

    def value_in(self, stream: Stream) -> Float[Tensor, "target"]:
        places = zip(self.readings.depth.tolist(), self.readings.position.tolist(), strict=True)
        inputs = torch.stack([stream(depth)[position] for depth, position in places])
        return (inputs * self.readings.vectors).sum(1) + self.readings.offset


@dataclass(frozen=True)
class Links:
    """The edges from the kept sources, and for each target the weight from all the others."""

    source: Int[Tensor, "edge"]  # places among the sources, and among the targets
    target: Int[Tensor, "edge"]
    parts: Parts
    dropped: Float[Tensor, "target"]
    dropped_abs: Float[Tensor, "target kind"]


def link(incoming: Incoming, kept: Bool[Tensor, "source"]) -> Links:
    weights = incoming.weights()
    rows = kept.nonzero()[:, 0]
    source, target = weights[rows].nonzero(as_tuple=True)
    kinds, kind = incoming.sources.kind.unique(return_inverse=True)
    lost = ((kind == torch.arange(len(kinds), device=kind.device)[:, None]) & ~kept).to(weights.dtype)
    dropped_abs = weights.new_zeros(weights.shape[1], len(Kind))
    dropped_abs[:, kinds] = (lost @ weights.abs()).T
    return Links(
        rows[source], target, incoming.parts(rows[source], target), lost.sum(0) @ weights, dropped_abs
    )
