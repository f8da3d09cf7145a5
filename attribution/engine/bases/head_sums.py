"""Every head's whole write at a position, with the biases there. Only the positions in use are held."""

from collections.abc import Callable, Container, Iterable, Sequence
from typing import NamedTuple

from jaxtyping import Float
from torch import Tensor

from attribution.engine import writes
from attribution.engine.forward import ForwardPass

_LEAST_HELD = 8  # positions

Biases = Callable[[int], Float[Tensor, "position d_model"]]  # by depth: what a sublayer adds to the bias


class AtPosition(NamedTuple):
    heads: Float[Tensor, "layer head d_model"]  # of the `layers`
    bias: Float[Tensor, "depth d_model"]  # the part of the stream that is in no component


class HeadSums:
    """The sublayers at the `split_depths` have dictionaries, which have their own `biases` and no heads."""

    def __init__(
        self,
        forward: ForwardPass,
        chunk_bytes: int,
        split_depths: Container[int] = (),
        biases: Biases | None = None,
    ) -> None:
        self.layers = [layer for layer in range(forward.n_layers) if 2 * layer + 1 not in split_depths]
        self._forward = forward
        self._split_depths = split_depths
        self._biases = biases
        self._held: dict[int, AtPosition] = {}
        n_vectors = len(self.layers) * forward.transformer.blocks.shape.n_heads + 2 * forward.n_layers + 1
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
        heads = x.new_empty(len(rows), len(self.layers), forward.transformer.blocks.shape.n_heads, x.shape[1])
        added = x.new_zeros(len(rows), 2 * forward.n_layers + 1, x.shape[1])
        for layer in range(forward.n_layers):
            block = forward.block(layer)
            at = forward.block_pass(layer)
            resting = writes.sink_values(at.attention)
            if layer in self.layers:
                sums = writes.head_sums(block.attention, at.attention, rows, resting)
                heads[:, self.layers.index(layer)] = forward.centre(sums).transpose(0, 1)
            added[:, 2 * layer + 1] = block.attention.constant_write(resting, at.attention.raw[rows])
            added[:, 2 * layer + 2] = block.mlp.constant_write(at.mlp, rows)
            for depth in (2 * layer + 1, 2 * layer + 2):
                if self._biases is not None and depth in self._split_depths:
                    added[:, depth] = self._biases(depth)[rows]
            if positions[0] < forward.first_position:  # all that is at a bare sink is constant
                added[0, 2 * layer + 1] = at.attention.write[0]
                added[0, 2 * layer + 2] = at.mlp.write[0]
        if positions[0] < forward.first_position:
            added[0, 0] = x[0]
        return heads, forward.centre(added.cumsum(1))
