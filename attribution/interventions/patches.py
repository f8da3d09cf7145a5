"""Activation and path patching on a batch of prompts: several patches at a time, each in its own run.

A source's change is its donor's value less its value in that run. With no receivers the change goes into the
stream. With receivers it is carried beside the stream, and only they read it.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import NamedTuple, Protocol

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from attribution.engine.bases.subspaces import projected
from attribution.interventions.batches import Contrasted
from attribution.models.runner import ActivationEdit, Stream, run
from attribution.models.sublayers.attention import AttentionPass
from attribution.models.sublayers.feedforward import MlpPass
from graphs.schema.kinds import FEATURES, Kind
from graphs.schema.names import NodeName
from graphs.schema.wiring import HeadSide

Positions = Bool[Tensor, "batch position"]


class At(NamedTuple):
    """Where something is patched."""

    places: tuple[str, ...]
    is_elsewhere: bool = False  # at all positions but those
    by_name: bool = False  # a count from the end does not reach a position that has a role


EVERYWHERE = At((), is_elsewhere=True)


@dataclass(frozen=True)
class Part:
    """A source or a receiver. A residual is a `PROJECTION`: on `units`, or with none the whole stream."""

    node: NodeName  # whose position is not read
    side: HeadSide | None = None  # the input of a head that receives
    at: At = EVERYWHERE
    last_write: int = 0  # the depth of that, for a feature
    units: Float[Tensor, "rank d_model"] | None = None

    @classmethod
    def of(cls, kind: Kind, layer: int, index: int = -1, side: HeadSide | None = None) -> "Part":
        """The logits are the `METRIC` of the last residual's layer."""
        return cls(NodeName(kind, layer, index=index), side)

    @property
    def layer(self) -> int:
        return self.node.layer

    @property
    def is_feature(self) -> bool:
        return self.node.kind in FEATURES

    @property
    def is_in_block(self) -> bool:
        """Whether a sublayer writes it."""
        return self.node.depth > 2 * self.layer


@dataclass(frozen=True)
class Patch:
    sources: Sequence[Part]
    receivers: Sequence[Part] = ()

    @property
    def first_layer(self) -> int:
        return min((part.layer for part in self.sources), default=0)


class Features(Protocol):
    """What only the dictionaries can say."""

    def __call__(
        self, row: int, residuals: Sequence[Tensor]
    ) -> Callable[[NodeName, int], Float[Tensor, "position d_model"]]:
        """For a prompt with these first residuals: a feature's change to its donor's, as a layer has it."""


class _Patching(ActivationEdit):
    """Its tensors have the axes patch x batch x position. Each site is patched at its first visit."""

    def __init__(
        self,
        batch: Contrasted,
        patches: Sequence[Patch],
        where: Callable[[At], Positions],
        features: Features | None,
        start: int,
    ) -> None:
        self._batch = batch
        self._donor = batch.baseline
        self._features = features
        self._start = start
        self._shape = len(patches), *batch.prompt.x[0][:, start:].shape
        self._sources = self._masks([patch.sources for patch in patches], where)
        self._receivers = self._masks([patch.receivers for patch in patches], where)
        self._carried = batch.prompt.x[0].new_zeros(self._shape) if self._receivers else None
        self._before_heads = self._carried  # which is all that an MLP beside the heads reads
        self._residuals = list(batch.prompt.x)  # of the first patch's run, once it has reached them
        self._later: dict[int, Stream] = {}  # by depth, what patched features still have to write

    def _masks(
        self, parts: Sequence[Sequence[Part]], where: Callable[[At], Positions]
    ) -> dict[Part, Bool[Tensor, "patch batch position unit"]]:
        """By the part that stands for all of a site's heads or neurons."""
        shape = self._batch.transformer.blocks.shape
        found: dict[Part, Tensor] = {}
        for number, own in enumerate(parts):
            for part in own:
                site, units, width = replace(part, at=EVERYWHERE), slice(1), 1
                kind, index = part.node.kind, part.node.index
                if kind == Kind.HEAD:
                    site = Part.of(kind, part.layer, side=part.side)
                    units, width = slice(index, index + 1), shape.n_heads
                elif kind in (Kind.NEURON, Kind.EXPERT):
                    size = shape.expert_width if kind == Kind.EXPERT else 1
                    site = Part.of(Kind.NEURON, part.layer)
                    units, width = slice(index * size, (index + 1) * size), shape.n_neurons
                if site not in found:
                    found[site] = torch.zeros(*self._shape[:3], width, dtype=torch.bool)
                found[site][number, ..., units] |= where(part.at)[:, self._start :, None]
        return {site: mask.to(self._batch.prompt.x[0].device) for site, mask in found.items()}

    def stream(self, layer: int, x: Stream) -> Stream:
        n = x.shape[-2]
        self._note_residual(layer, x)
        before = x if self._carried is None else x + self._carried[..., -n:, :]
        new = self._with_features(2 * layer, before, is_write=False)
        for part in [p for p in self._sources if p.node == NodeName(Kind.PROJECTION, layer)]:
            donor = self._donor.x[layer][:, -n:]
            donor = donor if part.units is None else new + projected(donor - new, part.units)
            new = donor.where(self._sources.pop(part)[..., -n:, :], new)
        self._note_residual(layer, x := self._changed(x, before, new))
        return self._read(Part.of(Kind.METRIC, layer), x)

    def _note_residual(self, layer: int, x: Stream) -> None:
        if self._features is not None:
            self._residuals[layer] = torch.cat([self._batch.prompt.x[layer][:, : -x.shape[-2]], x[0]], dim=1)

    def head_input(self, layer: int, side: HeadSide, x: Tensor) -> Tensor:
        if (
            self._carried is None
            or (mask := self._receivers.get(Part.of(Kind.HEAD, layer, side=side))) is None
        ):
            return x
        return x + mask[..., None] * self._carried[..., None, :]

    def mlp_input(self, layer: int, x: Stream) -> Stream:
        return self._read(
            Part.of(Kind.MLP, layer), x, is_before_heads=self._batch.transformer.blocks.shape.parallel
        )

    def write(self, depth: int, at: AttentionPass | MlpPass, write: Stream) -> Stream:
        layer = (depth - 1) // 2
        block = self._batch.transformer.blocks[layer]
        n = write.shape[-2]
        new = write
        if isinstance(at, AttentionPass):
            self._before_heads = self._carried
            if (mask := self._sources.pop(Part.of(Kind.HEAD, layer), None)) is not None:
                z = self._donor.z[layer][:, -n:].where(mask[..., -n:, :, None], at.z)
                new = block.attention.forward(at.input, at.heads, z).write
        else:
            if (mask := self._sources.pop(Part.of(Kind.NEURON, layer), None)) is not None:
                change = (self._donor.neurons[layer][:, -n:] - block.mlp.activations(at)) * mask[..., -n:, :]
                new = block.mlp.post_norm(at.raw + block.mlp.write_neurons(change))
            if (mask := self._sources.pop(Part.of(Kind.MLP, layer), None)) is not None:
                new = self._donor.mlp[layer][:, -n:].where(mask[..., -n:, :], new)
        return self._changed(write, write, self._with_features(depth, new, is_write=True))

    def _changed(self, value: Stream, before: Stream, new: Stream) -> Stream:
        """What the run goes on with, where a patch has turned `before` into `new`."""
        if self._carried is None:
            return new
        if new is not before:
            self._carried = self._carried[..., -new.shape[-2] :, :] + (new - before)
        return value

    def _read(self, receiver: Part, x: Stream, is_before_heads: bool = False) -> Stream:
        carried = self._before_heads if is_before_heads else self._carried
        if carried is None or (mask := self._receivers.get(receiver)) is None:
            return x
        n = x.shape[-2]
        return x + mask[..., -n:, :] * carried[..., -n:, :]

    def _with_features(self, depth: int, value: Stream, is_write: bool) -> Stream:
        """Adds the changes of the features that write at this depth: a sublayer's, or the residual's."""
        born = [
            part
            for part in self._sources
            if part.is_feature and part.node.depth == depth and is_write == part.is_in_block
        ]
        if born and self._features is not None:
            known = self._residuals[: born[0].layer + 1]
            rows = [self._features(row, [x[row] for x in known]) for row in range(self._shape[1])]
            for part in born:
                mask = self._sources.pop(part)
                so_far: Tensor | float = 0.0
                for written in range(depth, part.last_write + 1, 2):
                    changes = torch.stack([row(part.node, written // 2) for row in rows])
                    total = mask * changes[:, self._start :]
                    self._later[written] = self._later.get(written, 0.0) + total - so_far
                    so_far = total
        change = self._later.pop(depth, None)
        return value if change is None else value + change[..., -value.shape[-2] :, :]


def patched(
    batch: Contrasted,
    patches: Sequence[Patch],
    where: Callable[[At], Positions],
    at_a_time: int = 1,
    features: Features | None = None,
) -> Float[Tensor, "patch batch"]:
    """The metric in a real run for each patch. `where` is on the CPU. Either all have receivers, or none."""
    n = batch.prompt.x[0].shape[1]

    def start_of(parts: Sequence[Part]) -> int:
        is_patched = torch.stack([where(part.at) for part in parts]).any(1).any(0)
        is_patched[: batch.start] = False
        return int(is_patched.byte().argmax()) if is_patched.any() else n

    starts = [
        max(start_of(p.sources), start_of(p.receivers or p.sources)) if p.sources else n for p in patches
    ]
    found = batch.values[0].repeat(len(patches), 1)  # a patch that changes nothing is not run
    live = [number for number, start in enumerate(starts) if start < n]
    for numbers in _groups(patches, sorted(live, key=starts.__getitem__), 1 if features else at_a_time):
        some = [patches[number] for number in numbers]
        start = min(starts[numbers[0]], n - batch.span)
        found[numbers] = _run(batch, some, _Patching(batch, some, where, features, start), start)
    return found


def _groups(patches: Sequence[Patch], numbers: Sequence[int], most: int) -> Iterator[list[int]]:
    """Patches that start in one layer share a run."""

    def layers(number: int) -> tuple[int, int]:
        patch = patches[number]
        return patch.first_layer, min((part.layer for part in patch.receivers), default=0)

    for _, group in groupby(sorted(numbers, key=layers), key=layers):
        alike = list(group)
        yield from (alike[i : i + most] for i in range(0, len(alike), most))


def _run(batch: Contrasted, patches: Sequence[Patch], edit: _Patching, start: int) -> Tensor:
    """Until the first receiver the run is the prompt's own, so only the sources' layers are run there."""

    def through(first: int, stop: int | None = None, only_last: int = 0) -> Stream:
        x = batch.prompt.x[first][:, start:].expand(len(patches), -1, -1, -1)
        prefix = batch.prefix(start)
        return run(
            batch.transformer,
            x,
            [edit],
            prefix=prefix,
            first_layer=first,
            stop_layer=stop,
            only_last=only_last,
        ).output

    first = min(part.layer for part in patches[0].receivers or patches[0].sources)
    sources = [part for patch in patches for part in patch.sources]
    written = {layer for p in sources for layer in range(p.layer, max(p.layer + 1, (p.last_write + 1) // 2))}
    for layer in sorted(layer for layer in written if layer < first):
        through(layer, layer + any(p.is_in_block for p in sources))
    return batch.measure(through(first, only_last=batch.span))
