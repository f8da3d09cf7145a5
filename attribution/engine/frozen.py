"""A block's Jacobian with attention patterns and norm denominators frozen and the MLP linearised.

No autograd runs for a target. Targets go back through the MLP and W_O as one stack, sources go
forward through the norm and W_V as another, and the edges are products of the two stacks.
"""

from dataclasses import dataclass

import torch
from jaxtyping import Float, Int
from torch import Tensor

from attribution.engine.components import Components
from attribution.models.forward import BlockPass
from attribution.models.layers import Block, Mlp


@dataclass(frozen=True)
class Readings:
    """Targets' reading vectors, taken back to each place where a source can enter."""

    position: Int[Tensor, "target"]  # ascending
    residual: Float[Tensor, "target d_model"]  # the reading itself
    mlp: Float[Tensor, "target d_model"]  # of the MLP's input, before its norm
    heads: Float[Tensor, "target head d_head"]  # of each head's mixed value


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


class FrozenBlock:
    def __init__(self, block: Block, at: BlockPass) -> None:
        self._block = block
        self._pattern = at.pattern.detach()
        self._pre = tuple(x.detach() for x in at.mlp_pre)
        self._slopes = mlp_slopes(block.mlp, self._pre)
        self._attention_denominator = block.attention_norm.denominator(at.input.detach())
        self._mlp_denominator = block.mlp_norm.denominator(at.mlp_input.detach())

    def read(self, targets: Components) -> Readings:
        """Each target reads the block's output, at its position, by its own vector."""
        neurons = (targets.directions @ self._block.mlp.down.weight.T)[targets.row]
        mlp = self._through_mlp(neurons, targets.position) * targets.activation[:, None]
        residual = targets.vectors()
        heads = self._through_output(self._after_attention(residual, mlp))
        return Readings(targets.position, residual, mlp, heads)

    def weights(self, readings: Readings, sources: Components) -> Float[Tensor, "source target"]:
        """Every edge from `sources` to the targets. It is zero where the source comes later."""
        values = self._values(sources.directions)
        gates = self._gates(readings)
        weights = values.new_zeros(len(sources), len(readings.position))
        for head in range(values.shape[1]):
            moved = values[:, head] @ readings.heads[:, head].T
            weights.addcmul_(
                moved.index_select(0, sources.row), gates[head].index_select(0, sources.position)
            )
        weights *= sources.activation[:, None]

        in_place = readings.residual + readings.mlp
        for own_sources, own_targets in _same_position(sources.position, readings.position):
            weights[own_sources, own_targets] += sources.vectors(own_sources) @ in_place[own_targets].T
        return weights

    def parts(
        self,
        readings: Readings,
        sources: Components,
        source: Int[Tensor, "edge"],
        target: Int[Tensor, "edge"],
    ) -> Parts:
        """The parts of the edges `sources[source[i]] -> readings[target[i]]`."""
        row, position, activation = sources.row[source], sources.position[source], sources.activation[source]
        values = self._values(sources.directions).transpose(0, 1)
        gate = (self._gates(readings)[:, position, target] * activation).T

        def by_head(reading: Float[Tensor, "target head d_head"]) -> Float[Tensor, "edge head"]:
            return (values @ reading.permute(1, 2, 0))[:, row, target].T * gate

        def in_place(reading: Float[Tensor, "target d_model"]) -> Float[Tensor, "edge"]:
            products = (sources.directions @ reading.T)[row, target] * activation
            return torch.where(position == readings.position[target], products, 0.0)

        heads = by_head(readings.heads)
        direct = heads if self._block.parallel else by_head(self._through_output(readings.residual))
        return Parts(in_place(readings.residual), in_place(readings.mlp), heads, direct)

    def constant(self, readings: Readings) -> Float[Tensor, "target"]:
        """What the targets read when the block's input is zero. It uses nothing of the block's output."""
        attention, mlp = self._block.attention, self._block.mlp
        # A row of the pattern adds up to 1, so the values' bias comes through whole.
        value = attention.split(attention.value(self._block.attention_norm.bias))
        from_attention = self._after_attention(readings.residual, readings.mlp) @ attention.output(
            value.flatten()
        )
        # Each neuron's tangent, followed back to where the MLP's norm gives out only its bias.
        positions, place = readings.position.unique(return_inverse=True)
        neurons = mlp.hidden(*(pre[positions] for pre in self._pre))
        for linear, pre, slope in zip(mlp.inputs, self._pre, self._slopes, strict=True):
            neurons = neurons - slope[positions] * (pre[positions] - linear(self._block.mlp_norm.bias))
        return from_attention + (readings.residual * mlp.down(neurons)[place]).sum(1)

    def pull_back(self, gradient: Float[Tensor, "position d_model"]) -> Float[Tensor, "position d_model"]:
        """A gradient at the block's output as one at its input."""
        attention = self._block.attention
        mlp = self._through_mlp(gradient @ self._block.mlp.down.weight.T, slice(None))
        heads = self._through_output(self._after_attention(gradient, mlp))
        by_key = torch.einsum("hqk,qhe->khe", self._pattern, heads)
        n_shared = attention.value.weight.shape[1] // attention.d_head
        normed = by_key.unflatten(1, (n_shared, -1)).sum(2).flatten(1) @ attention.value.weight.T
        return gradient + mlp + self._block.attention_norm.transposed(normed) / self._attention_denominator

    def _through_mlp(
        self, neurons: Float[Tensor, "n d_mlp"], position: Int[Tensor, "n"] | slice
    ) -> Float[Tensor, "n d_model"]:
        pairs = zip(self._block.mlp.inputs, self._slopes, strict=True)
        first, *others = ((slope[position] * neurons) @ linear.weight.T for linear, slope in pairs)
        return self._block.mlp_norm.transposed(sum(others, first)) / self._mlp_denominator[position]

    def _after_attention(self, residual: Tensor, mlp: Tensor) -> Float[Tensor, "n d_model"]:
        """The reading of what attention writes. In a sequential block the MLP reads that too."""
        return residual if self._block.parallel else residual + mlp

    def _through_output(self, reading: Float[Tensor, "n d_model"]) -> Float[Tensor, "n head d_head"]:
        attention = self._block.attention
        return attention.split(reading @ attention.output.weight.T)

    def _values(self, directions: Float[Tensor, "row d_model"]) -> Float[Tensor, "row head d_head"]:
        """Values before the norm's denominator, which depends on the position and is in `_gates`."""
        attention = self._block.attention
        return attention.split(self._block.attention_norm.linear(directions) @ attention.value.weight)

    def _gates(self, readings: Readings) -> Float[Tensor, "head key target"]:
        return (self._pattern[:, readings.position].mT / self._attention_denominator).contiguous()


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
