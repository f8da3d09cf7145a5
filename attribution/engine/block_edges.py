"""Edges through a whole frozen block, in closed form.

No autograd runs for a target. The targets go back through the MLP, `W_O` and `W_V` as one stack, and the
attention then says what each reads at each key. An edge is that vector dotted with a source there.
"""

import torch
from jaxtyping import Float, Int
from torch import Tensor

from attribution.engine.components import Components, same_position
from attribution.engine.edges import Parts, Stream
from attribution.engine.forward import ForwardPass

_KEYS_AT_A_TIME = 16  # so many vectors for a target take about the room of its heads' readings


class BlockEdges:
    """Target `t` reads the block's output at its position, as `readings[t] . x + offsets[t]`."""

    def __init__(
        self,
        forward: ForwardPass,
        sources: Components,
        readings: Components,
        offsets: Float[Tensor, "target"],
    ) -> None:
        self.sources = sources
        self.targets = readings.ids
        self._forward = forward
        self._readings = readings
        self._offsets = offsets
        self._position = position = readings.position
        layer = sources.depth // 2
        self._block = block = forward.block(layer)
        self._at = at = forward.block_pass(layer)

        # The readings, taken back to each place where a source can enter.
        self._residual = readings.vectors()
        neurons = block.mlp.read_neurons(at.mlp, position, readings.directions, readings.row)
        neurons *= readings.activation[:, None]
        self._mlp, self._from_neurons = block.mlp.transposed(at.mlp, neurons, position)
        self._after_attention = block.after_attention(self._residual, self._mlp)
        self._heads = block.attention.read_heads(self._after_attention, at.attention.raw[position])

        # Head x key x target: the attention, over the norm's denominator at the key.
        queries, place = position.unique_consecutive(return_inverse=True)
        pattern = forward.pattern_rows(layer, queries).mT
        gates = pattern / block.attention.norm.denominator(at.attention.input)
        self._gates = gates[:, :, place].contiguous()

    def weights(self) -> Float[Tensor, "source target"]:
        """Every edge. It is zero where the target's position does not see the source's."""
        sources = self.sources
        attention = self._block.attention
        by_head = attention.read_values(self._heads)
        in_place = self._residual + self._mlp
        weights = by_head.new_zeros(len(sources), len(self.targets))

        first, last = self._position[[0, -1]].tolist()
        keys = torch.arange(
            max(0, first + 1 - (attention.window or last + 1)), last + 1, device=weights.device
        )
        for some in keys.split(_KEYS_AT_A_TIME):
            # The targets are in order of position, so those that see these keys are the last ones.
            seeing = slice(int(torch.searchsorted(self._position, some[0])), None)
            gates = self._gates[:, some, seeing].permute(2, 1, 0).contiguous()
            vectors = gates @ by_head[seeing]  # target x key x d_model
            target, key = (self._position[seeing, None] == some).nonzero(as_tuple=True)
            vectors[target, key] += in_place[seeing][target]
            for (rows, _), read in zip(same_position(sources.position, some), vectors.unbind(1), strict=True):
                weights[rows, seeing] = sources.directions.index_select(0, sources.row[rows]) @ read.T
        return weights.mul_(sources.activation[:, None])

    def parts(self, source: Int[Tensor, "edge"], target: Int[Tensor, "edge"]) -> Parts:
        """Splits the edges from the sources at `source` to the targets at `target` among their paths."""
        sources = self.sources
        block = self._block
        n_targets = len(self.targets)
        used, row = sources.row[source].unique(return_inverse=True)
        cell = row * n_targets + target
        key = sources.position[source]
        activation = sources.activation[source]
        directions = sources.directions[used]
        values = block.attention.values_of(directions).transpose(0, 1)
        gate = self._gates.flatten(1).index_select(1, key * n_targets + target).mul_(activation)
        in_place = activation * (key == self._position[target])

        def by_head(reading: Float[Tensor, "target head d_head"]) -> Float[Tensor, "edge head"]:
            return (values @ reading.permute(1, 2, 0)).flatten(1).index_select(1, cell).mul_(gate).T

        residual = (directions @ self._residual.T).flatten()[cell] * in_place
        mlp = (directions @ self._mlp.T).flatten()[cell] * in_place
        heads = by_head(self._heads)
        if block.parallel:
            return Parts(residual, mlp, heads, heads)
        direct = block.attention.read_heads(self._residual, self._at.attention.raw[self._position])
        return Parts(residual, mlp, heads, by_head(direct))

    def constant(self) -> Float[Tensor, "target"]:
        attention = self._block.attention
        at = self._at
        z = attention.z_at_zero(at.attention)[self._position]
        from_heads = attention.constant_write(z, at.attention.raw[self._position])
        from_mlp = self._block.mlp.constant_write(at.mlp, self._position)
        from_biases = (self._after_attention * from_heads + self._residual * from_mlp).sum(1)
        return from_biases + self._from_neurons + self._offsets

    def value(self) -> Float[Tensor, "target"]:
        forward = self._forward
        return self.value_in(lambda depth: forward.centre(forward.stream(depth)))

    def value_in(self, stream: Stream) -> Float[Tensor, "target"]:
        return self._readings.dot(stream(self._readings.depth)) + self._offsets
