"""A block's Jacobian with attention patterns and norm denominators frozen and the MLP linearised.

No autograd runs for a target. Targets go back through the MLP and W_O as one stack, sources go
forward through the norm and W_V as another, and the edges are products of the two stacks.
"""

from dataclasses import dataclass
from functools import cached_property

import torch
from jaxtyping import Float, Int
from torch import Tensor

from attribution.engine.activations import Activations
from attribution.engine.components import Components
from attribution.models.layers import Mlp, Norm

_CACHED_CELLS = 2**18  # of the edge matrix at a time, so that the heads add up in the processor's cache


@dataclass(frozen=True)
class Readings:
    """Targets' reading vectors, taken back to each place where a source can enter."""

    position: Int[Tensor, "target"]  # ascending
    residual: Float[Tensor, "target d_model"]  # the reading itself
    size: Float[Tensor, "target"]
    neurons: Float[Tensor, "target d_mlp"]  # times `size`, the reading of the MLP's neurons
    slopes: tuple[Float[Tensor, "distinct_position d_mlp"], ...]
    mlp: Float[Tensor, "target d_model"]  # of the MLP's input, before its norm
    heads: Float[Tensor, "target head d_head"]  # of each head's mixed value
    gates: Float[Tensor, "head key target"]  # attention over the norm's denominator at the key


@dataclass(frozen=True)
class Parts:
    """`residual + mlp + heads.sum(1)` is the weight."""

    residual: Float[Tensor, "edge"]
    mlp: Float[Tensor, "edge"]
    heads: Float[Tensor, "edge head"]
    heads_direct: Float[Tensor, "edge head"]  # without the path head -> MLP


def mlp_slopes(mlp: Mlp, pre: tuple[Tensor, ...]) -> tuple[Float[Tensor, "position d_mlp"], ...]:
    """Each neuron's derivative by each of its pre-activations, from the model's own activation function."""
    with torch.enable_grad():
        leaves = [x.detach().requires_grad_() for x in pre]
        return torch.autograd.grad(mlp.hidden(*leaves).sum(), leaves)


def _read_through(
    norm: Norm | None, x: Float[Tensor, "position d_model"], reading: Tensor, position: Int[Tensor, "n"]
) -> Float[Tensor, "n d_model"]:
    """A reading of a frozen norm's output, as one of its input `x`."""
    return reading if norm is None else norm.transposed(reading).div_(norm.denominator(x)[position])


class FrozenBlock:
    """From some components of a block's input to any targets in its output."""

    def __init__(self, run: Activations, sources: Components) -> None:
        self._run, self._sources = run, sources
        self._block, self._at = run.model.transformer.blocks[sources.layer], run.block_pass(sources.layer)

    def read(self, targets: Components) -> Readings:
        """Each target reads the block's output, at its position, by its own vector."""
        block, at, position = self._block, self._at, targets.position
        positions, place = position.unique_consecutive(return_inverse=True)
        directions, size = targets.directions, targets.activation[:, None]
        if (post_norm := block.mlp_post_norm) is not None:
            directions, size = (
                post_norm.transposed(directions),
                size / post_norm.denominator(at.computed)[position],
            )
        neurons = (directions @ block.mlp.down.weight.T).index_select(0, targets.row)
        slopes = mlp_slopes(block.mlp, tuple(pre[positions] for pre in at.mlp_pre))
        first, *others = (
            slope.index_select(0, place).mul_(neurons) @ linear.weight.T
            for linear, slope in zip(block.mlp.inputs, slopes, strict=True)
        )
        mlp = _read_through(block.mlp_norm, at.mlp_input, sum(others, first), position).mul_(size)

        residual = targets.vectors()
        heads = self._through_output(self._after_attention(residual, mlp), position)
        pattern = self._run.pattern_rows(self._sources.layer, positions).mT
        gates = (pattern / block.attention_norm.denominator(at.input))[:, :, place]
        return Readings(position, residual, size[:, 0], neurons, slopes, mlp, heads, gates.contiguous())

    def weights(self, readings: Readings) -> Float[Tensor, "source target"]:
        """Every edge into the targets. It is zero where the target's position does not see the source's."""
        sources, n_targets = self._sources, len(readings.position)
        moved = self._values @ readings.heads.permute(1, 2, 0)  # head x row x target
        weights = moved.new_zeros(len(sources), n_targets)
        first, last = (self._run.extent.keys(sources.layer, int(readings.position[i])) for i in (0, -1))
        start, stop = torch.searchsorted(
            sources.position, sources.row.new_tensor([first.start, last.stop])
        ).tolist()
        step = max(1, _CACHED_CELLS // n_targets)
        for span in (slice(i, min(i + step, stop)) for i in range(start, stop, step)):
            piece, row, position = weights[span], sources.row[span], sources.position[span]
            for own, gates in zip(moved, readings.gates, strict=True):
                piece.addcmul_(own.index_select(0, row), gates.index_select(0, position))
            piece *= sources.activation[span, None]

        in_place = readings.residual + readings.mlp
        for own_sources, own_targets in _same_position(sources.position, readings.position):
            weights[own_sources, own_targets] += sources.vectors(own_sources) @ in_place[own_targets].T
        return weights

    def parts(self, readings: Readings, source: Int[Tensor, "edge"], target: Int[Tensor, "edge"]) -> Parts:
        """The parts of the edges from the sources at `source` to the targets at `target`."""
        sources, n_targets = self._sources, len(readings.position)
        used, row = sources.row[source].unique(return_inverse=True)
        position, activation, cell = (
            sources.position[source],
            sources.activation[source],
            row * n_targets + target,
        )
        values, directions = self._values[:, used], sources.directions[used]
        gate = readings.gates.flatten(1).index_select(1, position * n_targets + target).mul_(activation)
        in_place = activation * (position == readings.position[target])

        def by_head(reading: Float[Tensor, "target head d_head"]) -> Float[Tensor, "edge head"]:
            return (values @ reading.permute(1, 2, 0)).flatten(1).index_select(1, cell).mul_(gate).T

        residual, mlp = (
            (directions @ r.T).flatten()[cell] * in_place for r in (readings.residual, readings.mlp)
        )
        heads = by_head(readings.heads)
        if self._block.parallel:
            return Parts(residual, mlp, heads, heads)
        return Parts(
            residual, mlp, heads, by_head(self._through_output(readings.residual, readings.position))
        )

    def constant(self, readings: Readings) -> Float[Tensor, "target"]:
        """What the targets read when the block's input is zero. It uses nothing of the block's output."""
        block, at, position = self._block, self._at, readings.position
        reading = self._after_attention(readings.residual, readings.mlp)
        from_heads = (
            _read_through(block.attention_post_norm, at.attended, reading, position) @ block.attended_at_zero
        )
        # Each neuron's tangent, followed back to where the MLP's norm gives out only its bias.
        positions, place = position.unique_consecutive(return_inverse=True)
        pre = tuple(own[positions] for own in at.mlp_pre)
        neurons = block.mlp.hidden(*pre)
        for own, at_zero, slope in zip(pre, block.mlp_pre_at_zero, readings.slopes, strict=True):
            neurons = neurons - slope * (own - at_zero)
        from_neurons = neurons.index_select(0, place).mul_(readings.neurons).sum(1) * readings.size
        from_bias = (
            _read_through(block.mlp_post_norm, at.computed, readings.residual, position) @ block.mlp.down.bias
        )
        return from_heads + from_neurons + from_bias

    @cached_property
    def _values(self) -> Float[Tensor, "head row d_head"]:
        """Before the norm's denominator, which depends on the position and is in the gates."""
        norm, attention = self._block.attention_norm, self._block.attention
        return attention.split(norm.linear(self._sources.directions) @ attention.value.weight).transpose(0, 1)

    def _after_attention(self, residual: Tensor, mlp: Tensor) -> Float[Tensor, "n d_model"]:
        """The reading of what attention adds. In a sequential block the MLP reads that too."""
        return residual if self._block.parallel else residual + mlp

    def _through_output(
        self, reading: Float[Tensor, "n d_model"], position: Int[Tensor, "n"]
    ) -> Float[Tensor, "n head d_head"]:
        reading = _read_through(self._block.attention_post_norm, self._at.attended, reading, position)
        return self._block.attention.split(reading @ self._block.attention.output.weight.T)


def _same_position(
    sources: Int[Tensor, "source"], targets: Int[Tensor, "target"]
) -> list[tuple[slice, slice]]:
    """For each position with a target, its span in the two ascending lists."""
    positions = targets.unique_consecutive()
    bounds = (
        torch.searchsorted(ascending, positions, right=right).tolist()
        for ascending in (sources, targets)
        for right in (False, True)
    )
    return [(slice(a, b), slice(c, d)) for a, b, c, d in zip(*bounds, strict=True)]
