"""Every head's whole write at a position, with the biases there. Only the positions in use are held."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from jaxtyping import Float
from torch import Tensor

from attribution.engine import writes
from attribution.engine.forward import ForwardPass

_LEAST_HELD = 8  # positions


class AtPosition(NamedTuple):
    heads: Float[Tensor, "layer head d_model"]
    bias: Float[Tensor, "depth d_model"]  # the part of the stream that is the same in every prompt


class HeadSums:
    def __init__(self, forward: ForwardPass, chunk_bytes: int) -> None:
        self._forward = forward
        self._held: dict[int, AtPosition] = {}
        n_vectors = forward.n_layers * (forward.transformer.blocks.shape.n_heads + 2) + 1
        self.capacity = max(_LEAST_HELD, chunk_bytes // (2 * n_vectors * forward.residuals[0][0].nbytes))

    def prepare(self, positions: Iterable[int]) -> None:
        """Works out as many of these as can be held, in one pass over the blocks."""
        self.at(list(dict.fromkeys(positions))[: self.capacity])

    def at(self, positions: Sequence[int]) -> list[AtPosition]:
        found = {position: self._held[position] for position in positions if position in self._held}
        if missing := sorted(set(positions) - found.keys()):
            found |= zip(missing, map(AtPosition, *self._compute(missing)), strict=True)
            if len(self._held) + len(missing) > self.capacity:
                self._held.clear()
            self._held |= found
        return [found[position] for position in positions]

    def _compute(self, positions: list[int]) -> tuple[Tensor, Tensor]:
        forward = self._forward
        rows = forward.positions[positions]
        x = forward.residuals[0]
        heads = x.new_empty(len(rows), forward.n_layers, forward.transformer.blocks.shape.n_heads, x.shape[1])
        added = x.new_zeros(len(rows), 2 * forward.n_layers + 1, x.shape[1])
        for layer in range(forward.n_layers):
            block = forward.block(layer)
            at = forward.block_pass(layer)
            resting = writes.sink_values(at.attention)
            sums = writes.head_sums(block.attention, at.attention, rows, resting)
            heads[:, layer] = forward.centre(sums).transpose(0, 1)
            added[:, 2 * layer + 1] = block.attention.constant_write(resting, at.attention.raw[rows])
            added[:, 2 * layer + 2] = block.mlp.constant_write(at.mlp.raw[rows])
            if positions[0] == 0:  # BOS is in every prompt, so all that is at its position is constant
                added[0, 2 * layer + 2] = at.mlp.write[0]
        if positions[0] == 0:
            added[0, 0] = x[0]
        return heads, forward.centre(added.cumsum(1))
