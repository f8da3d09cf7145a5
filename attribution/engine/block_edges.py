"""Edges through a whole frozen block, in closed form.

No autograd runs for a target. Targets go back through the MLP and `W_O` as one stack, sources go forward
through the norm and `W_V` as another, and the edges are products of the two stacks.
"""

from functools import cached_property

from jaxtyping import Float, Int
from torch import Tensor

from attribution.engine.components import Components, same_position
from attribution.engine.edges import Parts, Stream
from attribution.engine.forward import ForwardPass

_CACHED_CELLS = 2**18  # of the edge matrix at a time, so that the heads add up in the processor's cache


class FrozenBlock:
    """A block with some components of its input, which any number of `BlockEdges` share."""

    def __init__(self, forward: ForwardPass, sources: Components) -> None:
        self.forward = forward
        self.sources = sources
        self.layer = sources.depth // 2
        self.block = forward.block(self.layer)
        self.at = forward.block_pass(self.layer)

    @cached_property
    def values(self) -> Float[Tensor, "head row d_head"]:
        """Each distinct source direction through `W_V`. The norm's denominator is in the gates."""
        return self.block.attention.values_of(self.sources.directions).transpose(0, 1)


class BlockEdges:
    """Target `t` reads the block's output at its position, as `readings[t] . x + offsets[t]`."""

    def __init__(self, frozen: FrozenBlock, readings: Components, offsets: Float[Tensor, "target"]) -> None:
        self.sources = frozen.sources
        self.targets = readings.ids
        self._frozen = frozen
        self._readings = readings
        self._offsets = offsets
        self._position = position = readings.position
        block = frozen.block
        at = frozen.at

        # The readings, taken back to each place where a source can enter.
        self._residual = readings.vectors()
        neurons = block.mlp.read_neurons(readings.directions).index_select(0, readings.row)
        neurons *= readings.activation[:, None] / block.mlp.post_norm.denominator(at.mlp.raw)[position]
        self._mlp, self._from_neurons = block.mlp.transposed(at.mlp, neurons, position)
        self._after_attention = block.after_attention(self._residual, self._mlp)
        self._heads = block.attention.read_heads(self._after_attention, at.attention.raw[position])

        # Head x key x target: the attention, over the norm's denominator at the key.
        queries, place = position.unique_consecutive(return_inverse=True)
        pattern = frozen.forward.pattern_rows(frozen.layer, queries).mT
        self._gates = (pattern / block.attention.norm.denominator(at.attention.input))[
            :, :, place
        ].contiguous()

    def weights(self) -> Float[Tensor, "source target"]:
        """Every edge. It is zero where the target's position does not see the source's."""
        sources = self.sources
        moved = self._frozen.values @ self._heads.permute(1, 2, 0)  # head x row x target
        weights = moved.new_zeros(len(sources), len(self.targets))
        first, last = self._position[[0, -1]].tolist()
        window = self._frozen.block.attention.window or last + 1
        seen = sources.span(range(first + 1 - window, last + 1))
        step = max(1, _CACHED_CELLS // len(self.targets))
        for start in range(seen.start, seen.stop, step):
            span = slice(start, min(start + step, seen.stop))
            piece = weights[span]
            row = sources.row[span]
            key = sources.position[span]
            for through_head, gates in zip(moved, self._gates, strict=True):
                piece.addcmul_(through_head.index_select(0, row), gates.index_select(0, key))
            piece *= sources.activation[span, None]

        in_place = self._residual + self._mlp
        for rows, columns in same_position(sources.position, self._position):
            weights[rows, columns] += sources.vectors(rows) @ in_place[columns].T
        return weights

    def parts(self, source: Int[Tensor, "edge"], target: Int[Tensor, "edge"]) -> Parts:
        """Splits the edges from the sources at `source` to the targets at `target` among their paths."""
        sources = self.sources
        block = self._frozen.block
        n_targets = len(self.targets)
        used, row = sources.row[source].unique(return_inverse=True)
        cell = row * n_targets + target
        key = sources.position[source]
        activation = sources.activation[source]
        values = self._frozen.values[:, used]
        directions = sources.directions[used]
        gate = self._gates.flatten(1).index_select(1, key * n_targets + target).mul_(activation)
        in_place = activation * (key == self._position[target])

        def by_head(reading: Float[Tensor, "target head d_head"]) -> Float[Tensor, "edge head"]:
            return (values @ reading.permute(1, 2, 0)).flatten(1).index_select(1, cell).mul_(gate).T

        residual = (directions @ self._residual.T).flatten()[cell] * in_place
        mlp = (directions @ self._mlp.T).flatten()[cell] * in_place
        heads = by_head(self._heads)
        if block.parallel:
            return Parts(residual, mlp, heads, heads)
        direct = block.attention.read_heads(self._residual, self._frozen.at.attention.raw[self._position])
        return Parts(residual, mlp, heads, by_head(direct))

    def constant(self) -> Float[Tensor, "target"]:
        attention = self._frozen.block.attention
        at = self._frozen.at
        from_heads = attention.constant_write(attention.value_at_zero, at.attention.raw[self._position])
        from_mlp = self._frozen.block.mlp.constant_write(at.mlp.raw[self._position])
        from_biases = (self._after_attention * from_heads + self._residual * from_mlp).sum(1)
        return from_biases + self._from_neurons + self._offsets

    def value(self) -> Float[Tensor, "target"]:
        forward = self._frozen.forward
        return self.value_in(lambda depth: forward.centre(forward.stream(depth)))

    def value_in(self, stream: Stream) -> Float[Tensor, "target"]:
        return self._readings.dot(stream(self._readings.depth)) + self._offsets
