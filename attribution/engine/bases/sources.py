"""Sources: the stream split by the prompt token that each part of it came from.

A token's embedding goes forward on its own, through frozen patterns and norms and through each MLP's secant
`act(x) / x`, with a gated product split evenly. What heads get by resting on the sink belongs to the token
that they rest from. Learned position embeddings are one more source, and what is left came from the biases.
"""

from collections.abc import Sequence
from functools import cached_property

import torch
from jaxtyping import Float, Int
from torch import Tensor

from attribution.engine.bases.basis import Splitting, embeddings
from attribution.engine.components import Components, Names, named
from attribution.engine.forward import ForwardPass
from attribution.models.sublayers.block import Block, BlockPass
from graphs.schema.kinds import Kind

ALL_LISTED = 32  # A source costs a forward pass, so in a longer prompt most tokens stay in one sum.
_LEADING = 8  # of a longer prompt's, for each side of a score

Parts = Float[Tensor, "source position d_model"]


def attended(block: Block, at: BlockPass, parts: Parts, owned: Float[Tensor, "source position"]) -> Parts:
    """Takes parts of a block's input to their parts of the stream after its attention."""
    return parts + block.attention.carry(at.attention, parts, owned)


def carried(block: Block, at: BlockPass, parts: Parts, owned: Float[Tensor, "source position"]) -> Parts:
    """Takes parts of a block's input to their parts of its output."""
    middle = attended(block, at, parts, owned)
    return middle + block.mlp.carry(at.mlp, parts if block.parallel else middle)


class SourceBasis(Splitting):
    """It holds the parts of one layer, so layers are cheapest in ascending order."""

    name = "sources"

    def __init__(
        self, forward: ForwardPass, chunk_bytes: int, listed: Int[Tensor, "n"] | None = None
    ) -> None:
        """`listed` are the positions whose tokens stand alone: by default all, if the prompt is short."""
        super().__init__(forward, chunk_bytes)
        every = forward.positions[forward.first_position :]
        if listed is None:
            listed = every if len(every) <= ALL_LISTED else every[:0]
        self.opened = named(Kind.SOURCE, 0, listed, listed)
        self.is_whole = len(listed) == len(every)
        self._kinds = [Kind.SOURCE] * len(listed) + [Kind.SOURCE_REST] * (not self.is_whole)
        self._kinds += [Kind.SOURCE_POSITIONS] * (forward.transformer.position_embedding is not None)
        self._held: tuple[int, Parts] | None = None

    @property
    def held_bytes(self) -> int:
        return len(self._kinds) * self.forward.residuals[0].nbytes

    def opening(self, names: Names) -> "SourceBasis":
        is_source = (names[:, 0] == Kind.SOURCE) & (names[:, 3] >= self.forward.first_position)
        listed = torch.cat([self.opened[:, 3], names[is_source, 3]]).unique()
        if len(listed) == len(self.opened):
            return self
        return SourceBasis(self.forward, self.chunk_bytes, listed)

    def side_size(self, layer: int, position: int) -> int:
        return len(self._kinds) + 1

    def stream(self, depth: int, positions: Sequence[int]) -> Components:
        forward = self.forward
        layer = depth // 2
        at = forward.positions[list(positions)]
        parts = self._parts(layer)
        if depth % 2:
            parts = attended(forward.block(layer), forward.block_pass(layer), parts, self._owned)
        parts = forward.centre(parts[:, at])
        bias = forward.centre(forward.stream(depth)[at]) - parts.sum(0)
        kind = at.new_tensor([*self._kinds, Kind.BIAS])
        index = torch.cat([self.opened[:, 3], at.new_full([len(kind) - len(self.opened)], -1)])
        names = named(kind, layer, at[:, None], index)
        vectors = torch.cat([parts, bias[None]]).transpose(0, 1).flatten(0, 1)
        has_arrived = names[:, 3] <= names[:, 2]
        return Components.of(depth, names[has_arrived], vectors[has_arrived])

    def leading(
        self,
        depth: int,
        positions: Int[Tensor, "n"],
        readings: Float[Tensor, "n d_model"],
        count: int = _LEADING,
    ) -> Int[Tensor, "leading"]:
        """The positions of the tokens that these readings find most of, by one backward pass."""
        forward = self.forward
        tokens = embeddings(forward, slice(None))[0]
        readings = torch.zeros_like(tokens).index_add_(0, positions, readings)[None]
        found = torch.zeros_like(tokens[None, :, 0])
        for below in reversed(range((depth + 1) // 2)):
            block, at = forward.block(below), forward.block_pass(below)
            step = attended if 2 * below + 1 == depth else carried
            with torch.enable_grad():
                inputs = [torch.zeros_like(like).requires_grad_() for like in (readings, found)]
                readings, from_resting = torch.autograd.grad(step(block, at, *inputs), inputs, readings)
            found += from_resting
        sizes = (found + (readings * tokens).sum(-1))[0, forward.first_position :].abs()
        return forward.first_position + sizes.topk(min(count, len(sizes))).indices

    def _parts(self, layer: int) -> Parts:
        reached, parts = self._held if self._held and self._held[0] <= layer else (0, self._embedded())
        self._held = None  # the parts change in place, and would be of no layer if this were interrupted
        for below in range(reached, layer):
            block = self.forward.block(below)
            at = self.forward.block_pass(below)
            step = max(1, self.chunk_bytes // (parts.itemsize * block.sizes(parts.shape[1]).backward))
            for piece, owned in zip(parts.split(step), self._owned.split(step), strict=True):
                piece.copy_(carried(block, at, piece, owned))
        self._held = layer, parts
        return parts

    @cached_property
    def _owned(self) -> Float[Tensor, "source position"]:
        """1 where a source has its tokens. That of the position embeddings has none."""
        forward = self.forward
        is_own = forward.positions == self.opened[:, 3, None]
        is_left = (forward.positions >= forward.first_position) & ~is_own.any(0)
        rows = torch.cat([is_own, is_left[None], torch.zeros_like(is_left)[None]])
        return rows[: len(self._kinds)].to(forward.residuals[0].dtype)

    def _embedded(self) -> Parts:
        tokens, *learned = embeddings(self.forward, slice(None))
        parts = tokens * self._owned[..., None]
        if learned:
            parts[-1, self.forward.first_position :] = learned[0][self.forward.first_position :]
        return parts
