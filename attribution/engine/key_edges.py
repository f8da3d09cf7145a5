"""Edges into targets that read every key through all of a block's heads, as features of attention do."""

from dataclasses import dataclass
from functools import cached_property

import torch
from jaxtyping import Float, Int
from torch import Tensor

from attribution.engine.components import Components, same_position
from attribution.engine.edges import Parts, Stream


@dataclass(frozen=True)
class Slots:
    """The multi-token features that fire at each key. Each is read by its encoder, through its heads."""

    amounts: Float[Tensor, "target key slot"]
    mix: Float[Tensor, "key slot head"]
    encoders: Float[Tensor, "key slot d_model"]


@dataclass(frozen=True)
class KeyReadings:
    """`value = sum_k sum_h gates[h, k] (heads[h] + what the slots read at k) . stream(depth)[k] + offset`."""

    ids: Int[Tensor, "target"]
    depth: int
    gates: Float[Tensor, "target head key"]  # the attention, over the norm's denominator at the key
    heads: Float[Tensor, "target head d_model"]
    slots: Slots | None
    offset: Float[Tensor, "target"]
    value: Float[Tensor, "target"]

    @cached_property
    def vectors(self) -> Float[Tensor, "key target d_model"]:
        """What each target reads of the stream at each key, through all heads together."""
        vectors = (self.gates.mT @ self.heads).transpose(0, 1)
        if (slots := self.slots) is None:
            return vectors
        amounts = torch.einsum("thk,ksh->kts", self.gates, slots.mix) * slots.amounts.transpose(0, 1)
        return torch.baddbmm(vectors, amounts, slots.encoders)

    def by_head(self, sources: Components) -> Float[Tensor, "source target head"]:
        """The edges from some components, each of which is at a key."""
        vectors = sources.vectors()
        read = (vectors @ self.heads.flatten(0, 1).T).unflatten(1, self.heads.shape[:2])
        if (slots := self.slots) is not None:
            for rows, _ in same_position(sources.position, sources.position):
                key = int(sources.position[rows.start])
                by_slot = (vectors[rows] @ slots.encoders[key].T)[:, None] * slots.amounts[:, key]
                read[rows] += by_slot @ slots.mix[key]
        return read.mul_(self.gates.permute(2, 0, 1)[sources.position])


class KeyEdges:
    """The sources are at the keys. `bias` is the stream there that is in no source, with all of the sink."""

    def __init__(
        self, readings: KeyReadings, sources: Components, bias: Float[Tensor, "key d_model"]
    ) -> None:
        self.sources = sources
        self.targets = readings.ids
        self._readings = readings
        self._bias = bias

    def weights(self) -> Float[Tensor, "source target"]:
        sources = self.sources
        vectors = self._readings.vectors
        weights = vectors.new_zeros(len(sources), len(self.targets))
        keys = torch.arange(len(vectors), device=vectors.device)
        first_seeing = self._readings.gates.any(1).byte().argmax(0).tolist()  # the first target, by key
        for (rows, _), first, read in zip(
            same_position(sources.position, keys), first_seeing, vectors, strict=True
        ):
            directions = sources.directions.index_select(0, sources.row[rows])
            weights[rows, first:] = directions @ read[first:].T
        return weights.mul_(sources.activation[:, None])

    def parts(self, source: Int[Tensor, "edge"], target: Int[Tensor, "edge"]) -> Parts:
        used, place = source.unique(return_inverse=True)
        heads = self._readings.by_head(self.sources.where(used))[place, target]
        nothing = heads.new_zeros(len(source))
        return Parts(nothing, nothing, heads, heads)

    def constant(self) -> Float[Tensor, "target"]:
        return self._read(self._bias)

    def value(self) -> Float[Tensor, "target"]:
        return self._readings.value

    def value_in(self, stream: Stream) -> Float[Tensor, "target"]:
        return self._read(stream(self._readings.depth)[: len(self._bias)])

    def _read(self, x: Float[Tensor, "key d_model"]) -> Float[Tensor, "target"]:
        return (self._readings.vectors @ x[..., None]).sum((0, 2)) + self._readings.offset
