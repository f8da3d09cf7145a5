"""The one loop that runs the model.

A trace, a task's batch, a steered run and the sampling of a corpus are all calls of `run`. They differ in
what they edit, in what they record, and in how much of an earlier run they take over.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from attribution.models.sublayers.attention import Attention, AttentionPass
from attribution.models.sublayers.block import BlockPass
from attribution.models.sublayers.feedforward import MlpPass
from attribution.models.sublayers.patterns import HeadInputs
from attribution.models.transformer import Transformer
from graphs.schema.wiring import SIDES, HeadSide

Stream = Float[Tensor, "... position d_model"]
Record = TypeVar("Record")


class ActivationEdit:
    """A change to a run. Each method is a site, which gets the value there and returns the one to use.

    An edit overrides the sites that it changes, and changes no tensor in place. The positions that it gets
    always end at the sequence's last. Gradients flow through whatever it returns.
    """

    def stream(self, layer: int, x: Stream) -> Stream:
        """`x_layer`: a block's input, or the last block's output."""
        return x

    def head_input(
        self, layer: int, side: HeadSide, x: Float[Tensor, "... position #head d_model"]
    ) -> Float[Tensor, "... position #head d_model"]:
        """The stream that each head makes its query, its key or its value from."""
        return x

    def heads(self, layer: int, x: Stream, heads: HeadInputs) -> HeadInputs:
        """The queries, keys and values that were made from `x`, before any prefix is put in front."""
        return heads

    def z(
        self, layer: int, z: Float[Tensor, "... position head d_head"]
    ) -> Float[Tensor, "... position head d_head"]:
        """Each head's output, before `W_O`."""
        return z

    def mlp_input(self, layer: int, x: Stream) -> Stream:
        """The stream that the MLP reads."""
        return x

    def write(self, depth: int, at: AttentionPass | MlpPass, write: Stream) -> Stream:
        """What a sublayer adds to the stream, which is then at `depth`. Its pass `at` stays as it was."""
        return write


@dataclass(frozen=True)
class AddWrites(ActivationEdit):
    """Adds vectors to what some sublayers write."""

    by_depth: Mapping[int, Stream]

    def write(self, depth: int, at: AttentionPass | MlpPass, write: Stream) -> Stream:
        return write + self.by_depth[depth][..., -write.shape[-2] :, :] if depth in self.by_depth else write


@dataclass(frozen=True)
class Prefix:
    """The first `length` positions of an earlier run, which every sequence of a batch continues."""

    length: int
    heads: Callable[[int], HeadInputs]  # by layer

    def before(self, layer: int, new: HeadInputs) -> HeadInputs:
        return new.behind(self.heads(layer), self.length) if self.length else new


class KVCache:
    """A prefix that grows in place with each run that is given it, up to `capacity` positions."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._stored: dict[int, Float[Tensor, "2 ... head capacity d_head"]] = {}
        self._filled: dict[int, int] = {}

    @property
    def length(self) -> int:
        return max(self._filled.values(), default=0)

    def before(self, layer: int, new: HeadInputs) -> HeadInputs:
        *outer, n_new, d_head = new.key.shape
        if layer not in self._stored:
            self._stored[layer] = new.key.new_empty(2, *outer, self.capacity, d_head)
        start = self._filled.get(layer, 0)
        self._filled[layer] = start + n_new
        keys, values = self._stored[layer][..., : start + n_new, :]
        keys[..., start:, :] = new.key
        values[..., start:, :] = new.value
        return HeadInputs(new.query, keys, values)


class RunResult(NamedTuple, Generic[Record]):
    output: Stream  # the stream after the last block that was run
    records: list[Record]  # one for each of those blocks


def run(
    transformer: Transformer,
    inputs: Int[Tensor, "... position"] | Stream,
    edits: Sequence[ActivationEdit] = (),
    *,
    record: Callable[[int, BlockPass], Record] | None = None,
    prefix: Prefix | KVCache | None = None,
    first_layer: int = 0,
    stop_layer: int | None = None,
    length: int | None = None,
    only_last: int = 0,
) -> RunResult[Record]:
    """Runs the blocks from `first_layer` up to `stop_layer`, on token ids or on the stream there.

    The inputs may have any batch axes, and stand after the `prefix`. No position is treated apart.
    `record` is shown each layer's pass, with its writes before any edit, and only its result is kept.
    `length` is that of the whole sequence if it will grow, since some models' rotations depend on it.
    The `stream` site is visited at both ends, so a run that goes on from another edits its input again.
    With `only_last`, the last block works out its output at that many last positions alone.
    """
    stop_layer = len(transformer.blocks) if stop_layer is None else stop_layer
    is_stream = inputs.is_floating_point()
    start = 0 if prefix is None else prefix.length
    end = start + inputs.shape[-2 if is_stream else -1]
    positions = torch.arange(start, end, device=inputs.device)

    step: Callable[..., Any] = partial(_run_block, transformer, edits, prefix, positions, length or end)
    if transformer.blocks.copied_bytes and torch.is_grad_enabled():
        step = partial(checkpoint, step, use_reentrant=False)  # or autograd would hold every offloaded block

    x = _edited_stream(edits, first_layer, inputs if is_stream else transformer.embed(inputs, positions))
    records = []
    for layer in range(first_layer, stop_layer):
        done = step(layer, x, only_last * (layer == stop_layer - 1))
        if record is not None:
            records.append(record(layer, done))
        x = _edited_stream(edits, layer + 1, done.output)
    return RunResult(x, records)


def block_pass(transformer: Transformer, layer: int, x: Stream) -> BlockPass:
    """One block, with no edits, on whole sequences."""
    _, passes = run(transformer, x, record=lambda _, done: done, first_layer=layer, stop_layer=layer + 1)
    return passes[0]


def _edited_stream(edits: Sequence[ActivationEdit], layer: int, x: Stream) -> Stream:
    for edit in edits:
        x = edit.stream(layer, x)
    return x


def _run_block(
    transformer: Transformer,
    edits: Sequence[ActivationEdit],
    prefix: Prefix | KVCache | None,
    positions: Int[Tensor, "position"],
    length: int,
    layer: int,
    x: Stream,
    only_last: int,
) -> BlockPass:
    block = transformer.blocks[layer]
    heads = _head_inputs(block.attention, edits, positions, length, layer, x)
    if prefix is not None:
        heads = prefix.before(layer, heads)
    if only_last:
        x = x[..., -only_last:, :]
        heads = HeadInputs(heads.query[..., -only_last:, :], heads.key, heads.value)

    z = block.attention.mix(heads)
    for edit in edits:
        z = edit.z(layer, z)
    attention = block.attention.forward(x, heads, z)
    from_heads = _edited_write(edits, 2 * layer + 1, attention)

    read = middle = x if block.parallel else x + from_heads
    for edit in edits:
        read = edit.mlp_input(layer, read)
    mlp = block.mlp.forward(read)
    from_mlp = _edited_write(edits, 2 * layer + 2, mlp)

    # The sums are in transformers' order, so that both passes round alike.
    return BlockPass(attention, mlp, from_mlp + from_heads + x if block.parallel else middle + from_mlp)


def _head_inputs(
    attention: Attention,
    edits: Sequence[ActivationEdit],
    positions: Int[Tensor, "position"],
    length: int,
    layer: int,
    x: Stream,
) -> HeadInputs:
    heads = attention.head_inputs(x, positions, length)
    shared = x[..., None, :]
    for side in SIDES:
        read = shared
        for edit in edits:
            read = edit.head_input(layer, side, read)
        if read is not shared:
            heads = heads.with_side(side, attention.from_own_inputs(side, read, positions, length))
    for edit in edits:
        heads = edit.heads(layer, x, heads)
    return heads


def _edited_write(edits: Sequence[ActivationEdit], depth: int, at: AttentionPass | MlpPass) -> Stream:
    write = at.write
    for edit in edits:
        write = edit.write(depth, at, write)
    return write
