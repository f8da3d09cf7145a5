"""The attention sublayer: its norm, `W_Q`, `W_K`, `W_V` and `W_O`, and any QK-norms and post-norm."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from jaxtyping import Float, Int
from torch import Tensor

from attribution.models.sublayers.linear import Linear
from attribution.models.sublayers.norm import NO_NORM, Norm
from attribution.models.sublayers.patterns import TILE_QUERIES, HeadInputs, Scoring, Tile, tiles
from attribution.models.sublayers.rotation import Rotation, no_rotation
from attribution.models.sublayers.sizes import Sizes
from graphs.schema.wiring import HeadSide

# Is shown each tile of a backward pass, its pattern `A`, and `A dT/dA`, which it may overwrite.
Watcher = Callable[[Tile, Float[Tensor, "head query key"], Float[Tensor, "head query key"]], None]


@dataclass(frozen=True)
class AttentionPass:
    input: Float[Tensor, "... position d_model"]
    heads: HeadInputs
    z: Float[Tensor, "... position head d_head"]
    raw: Float[Tensor, "... position d_model"]  # the output of `W_O`
    write: Float[Tensor, "... position d_model"]  # what is added to the stream: `raw` after any post-norm
    resting: Float[Tensor, "head d_head"] | None = None  # the values of BOS, if position 0 has a real token


@dataclass(frozen=True)
class Attention:
    """A score is `soft_capped(scale * rotate(query_norm(q)) . rotate(key_norm(k)) - slope * distance)`.

    `z` is a head's mix of values, before `W_O`.
    """

    norm: Norm
    query: Linear
    key: Linear  # narrower than `query` with grouped queries, as is `value`
    value: Linear
    output: Linear
    n_heads: int
    scale: float
    rotation: Callable[[int], Rotation] = no_rotation  # by sequence length, on which some scalings depend
    fused: Callable[[Tensor], Sequence[Tensor]] | None = None  # all three projections, if they are one
    query_norm: Norm = NO_NORM
    key_norm: Norm = NO_NORM
    post_norm: Norm = NO_NORM
    window: int | None = None  # a query sees this many keys, its own included
    soft_cap: float | None = None
    slopes: Float[Tensor, "head"] | None = None  # ALiBi's
    sink_logits: Float[Tensor, "head"] | None = None  # one more score in each softmax, of a key with no value

    @property
    def d_head(self) -> int:
        return self.query.d_out // self.n_heads

    @property
    def w_o(self) -> Float[Tensor, "head d_head d_model"]:
        return self.output.weight.unflatten(0, (self.n_heads, -1))

    @property
    def is_rotary(self) -> bool:
        return self.rotation(1).cos.shape[-1] > 0

    def sizes(self, n: int) -> Sizes:
        d_heads, d_model = self.output.stored.shape
        tile = self.n_heads * min(n, TILE_QUERIES)
        return Sizes(
            kept=n * (2 * d_model + 6 * d_heads),
            working=3 * n * tile,
            backward=n * (6 * d_model + 8 * d_heads + 6 * tile),
            per_target=3 * self.n_heads * n + 4 * d_model,
        )

    def projection(self, side: HeadSide) -> Linear:
        return {"query": self.query, "key": self.key, "value": self.value}[side]

    def head_norm(self, side: HeadSide) -> Norm:
        return {"query": self.query_norm, "key": self.key_norm, "value": NO_NORM}[side]

    def head_projection(self, side: HeadSide, head: int) -> Linear:
        """One query head's `W_Q`, `W_K` or `W_V`, from d_model to d_head."""
        whole = self.projection(side)
        shared = head * (whole.d_out // self.d_head) // self.n_heads
        return whole.columns(slice(shared * self.d_head, (shared + 1) * self.d_head))

    def one_head(
        self, side: HeadSide, head: int, normed: Float[Tensor, "... d_model"]
    ) -> Float[Tensor, "... d_head"]:
        """One head's query, key or value, after any QK-norm and before any rotation."""
        norm = self.head_norm(side)
        if norm.weight.ndim < 2:
            return norm(self.head_projection(side, head)(normed))
        heads = norm(self.split(self.projection(side)(normed)))  # the norm spans all heads
        return heads[..., head, :].clone()

    def split(self, projected: Float[Tensor, "... d_out"]) -> Float[Tensor, "... head d_head"]:
        """Gives each query head its vector. The heads of a group each get a copy of the one they share."""
        heads = projected.unflatten(-1, (-1, self.d_head))
        group = self.n_heads // heads.shape[-2]
        return heads if group == 1 else heads.repeat_interleave(group, dim=-2)

    def merge(self, side: HeadSide, heads: Float[Tensor, "... head d_head"]) -> Float[Tensor, "... d_out"]:
        """The transpose of `split`: a group's heads add up."""
        n_shared = self.projection(side).d_out // self.d_head
        return heads.unflatten(-2, (n_shared, -1)).sum(-2).flatten(-2)

    def head_inputs(
        self, x: Float[Tensor, "... n d_model"], positions: Int[Tensor, "n"], length: int
    ) -> HeadInputs:
        """The queries, keys and values of `x`, which is at `positions` of a sequence of `length` tokens."""
        normed = self.norm(x)
        separate = (linear(normed) for linear in (self.query, self.key, self.value))
        query, key, value = map(self.split, self.fused(normed) if self.fused else separate)
        rotate = self.rotation(length)
        return HeadInputs(
            query=rotate(self.query_norm(query), positions).transpose(-2, -3),
            key=rotate(self.key_norm(key), positions).transpose(-2, -3),
            value=value.transpose(-2, -3),
            unnormed={"query": query, "key": key},
        )

    def from_own_inputs(
        self,
        side: HeadSide,
        x: Float[Tensor, "... n #head d_model"],
        positions: Int[Tensor, "n"],
        length: int,
    ) -> Float[Tensor, "... head n d_head"]:
        """One side of `head_inputs`, where each head reads a stream of its own."""
        normed = self.norm(x).expand(*x.shape[:-2], self.n_heads, -1)
        heads = torch.stack([self.one_head(side, *own) for own in enumerate(normed.unbind(-2))], dim=-2)
        return (heads if side == "value" else self.rotation(length)(heads, positions)).transpose(-2, -3)

    def part_of(
        self,
        side: HeadSide,
        part: Float[Tensor, "... n d_model"],
        x: Float[Tensor, "... n d_model"],
        unnormed: Float[Tensor, "... n head d_head"] | None,
        positions: Int[Tensor, "n"],
        length: int,
    ) -> Float[Tensor, "... head n d_head"]:
        """What a part of `x` adds to one side of `head_inputs`, with the denominators frozen."""
        added = self.split(self.projection(side).linear(self.norm.frozen(part, x)))
        if unnormed is not None:  # a value has no norm and no rotation
            added = self.rotation(length)(self.head_norm(side).frozen(added, unnormed), positions)
        return added.transpose(-2, -3)

    def scoring(self, head: int | None = None) -> Scoring:
        """That of all heads, or of one."""
        cells = (slice(None), None, None) if head is None else head
        own = (None if values is None else values[cells] for values in (self.slopes, self.sink_logits))
        return Scoring(self.scale, self.window, self.soft_cap, *own)

    def tiles(self, heads: HeadInputs, head: int | None = None) -> list[Tile]:
        """With `head`, the inputs are of that one alone."""
        return tiles(heads, self.scoring(head))

    def pattern(self, heads: HeadInputs) -> Float[Tensor, "... head query key"]:
        """The whole of it, which the engine's own passes never hold."""
        n_keys = heads.key.shape[-2]
        tiles = self.tiles(heads)
        padded = [torch.nn.functional.pad(t.pattern(), (t.keys.start, n_keys - t.keys.stop)) for t in tiles]
        return torch.cat(padded, dim=-2)

    def mix(self, heads: HeadInputs) -> Float[Tensor, "... query head d_head"]:
        """`z = A v`."""
        parts = (tile.pattern() @ heads.value[..., tile.keys, :] for tile in self.tiles(heads))
        return torch.cat([part.transpose(-2, -3) for part in parts], dim=-3)

    def forward(
        self, x: Float[Tensor, "... n d_model"], heads: HeadInputs, z: Float[Tensor, "... n head d_head"]
    ) -> AttentionPass:
        """The rest of the pass, once the heads have mixed their values into `z`."""
        raw = self.output(z.flatten(-2))
        return AttentionPass(x, heads, z, raw, self.post_norm(raw))

    def backward(
        self, at: AttentionPass, gradients: Float[Tensor, "2 position d_model"], watch: Watcher
    ) -> tuple[Float[Tensor, "2 position d_model"], Float[Tensor, "head position d_head"]]:
        """Takes gradients from the write to the input. It also returns the real gradient of `z`."""
        raw = self.post_norm.backward(at.raw, gradients)
        z = self.split(self.output.transposed(raw)).transpose(1, 2)
        sides, value = self._backward_through_pattern(at, z, watch)

        normed = self.value.transposed(self.merge("value", value.transpose(1, 2)))
        positions = torch.arange(len(at.input), device=raw.device)
        unrotate = self.rotation(len(positions)).transposed()
        for side, gradient in sides.items():
            unrotated = unrotate(gradient.transpose(0, 1), positions)
            unnormed = self.head_norm(side).backward(at.heads.unnormed[side], unrotated[None])[0]
            normed[0] += self.projection(side).transposed(self.merge(side, unnormed))
        return self.norm.backward(at.input, normed), z[0].clone()

    def _backward_through_pattern(
        self, at: AttentionPass, z: Float[Tensor, "2 head position d_head"], watch: Watcher
    ) -> tuple[dict[HeadSide, Tensor], Tensor]:
        """The real gradients of the queries and the keys, and both gradients of the values."""
        heads = at.heads
        query, key = heads.query.new_zeros(2, *heads.query.shape)
        value = z.new_zeros(z.shape)
        for tile in self.tiles(heads):
            pattern = tile.pattern()
            for total, gradient in zip(value, z[:, :, tile.queries], strict=True):
                total[:, tile.keys] += pattern.mT @ gradient
            effect = (z[0, :, tile.queries] @ heads.value[:, tile.keys].mT).mul_(pattern)
            scores = torch.addcmul(effect, pattern, effect.sum(-1, keepdim=True), value=-1)
            if self.soft_cap is not None:
                scores *= 1 - (tile.scores() / self.soft_cap).tanh().square()
            query[:, tile.queries] = scores @ heads.key[:, tile.keys]
            key[:, tile.keys] += scores.mT @ heads.query[:, tile.queries]
            if at.resting is not None and tile.keys.start == 0:  # what any sink would give is no effect
                effect[..., 0] -= pattern[..., 0] * (z[0, :, tile.queries] @ at.resting[..., None])[..., 0]
            watch(tile, pattern, effect)
        return {"query": query * self.scale, "key": key * self.scale}, value

    def values_of(self, parts: Float[Tensor, "... d_model"]) -> Float[Tensor, "... head d_head"]:
        """What parts of the input add to each head's value, before the norm's denominator."""
        return self.split(self.value.linear(self.norm.linear(parts)))

    def carry(
        self,
        at: AttentionPass,
        parts: Float[Tensor, "part position d_model"],
        owned: Float[Tensor, "part position"],
    ) -> Float[Tensor, "part position d_model"]:
        """What parts of the input add to the write, with the pattern and the norms frozen. It is linear.

        `owned` is 1 at the positions of a part's tokens. What a head gets by resting on the sink goes to the
        owner of its query, and what a real first token gives beyond that to the owner of position 0.
        """
        first = at.heads.value[:, 0]
        resting = first if at.resting is None else at.resting
        if self.sink_logits is not None:  # heads rest on that, and get nothing by it
            resting = self.value_at_zero
        later = self.values_of(parts[:, 1:]) / self.norm.denominator(at.input[1:])[..., None]
        values = torch.cat([owned[:, :1, None, None] * (first - resting), later], dim=1).transpose(1, 2)
        mixed = []
        for tile in self.tiles(at.heads):
            pattern = tile.pattern()
            on_sink = pattern[..., 0].T[..., None] * (resting - self.value_at_zero) * (tile.keys.start == 0)
            moved = torch.einsum("hqk,phkd->pqhd", pattern, values[..., tile.keys, :])
            mixed.append(moved + owned[:, tile.queries, None, None] * on_sink)
        return self.post_norm.frozen(self.output.linear(torch.cat(mixed, dim=1).flatten(-2)), at.raw)

    def read_values(self, reading: Float[Tensor, "n head d_head"]) -> Float[Tensor, "n head d_model"]:
        """The transpose of `values_of`, for each head apart."""
        by_head = [
            self.head_projection("value", h).transposed(own) for h, own in enumerate(reading.unbind(1))
        ]
        return self.norm.transposed(torch.stack(by_head, dim=1))

    def head_writes(
        self, z: Float[Tensor, "head n d_head"], raw: Float[Tensor, "n d_model"]
    ) -> Float[Tensor, "head n d_model"]:
        """Each head's `z W_O`, through the post-norm as it is frozen at `raw`."""
        return self.post_norm.frozen(z @ self.w_o, raw)

    def read_heads(
        self, reading: Float[Tensor, "... n d_model"], raw: Float[Tensor, "n d_model"]
    ) -> Float[Tensor, "... n head d_head"]:
        """The transpose of `head_writes`: it takes a reading of the write to one of each head's `z`."""
        return self.split(self.output.transposed(self.post_norm.frozen_transposed(reading, raw)))

    def read_input(
        self, reading: Float[Tensor, "n head d_head"], x: Float[Tensor, "n d_model"]
    ) -> Float[Tensor, "n d_model"]:
        """Takes a reading of each head's value to a reading of the input `x` at the key."""
        return self.norm.frozen_transposed(self.value.transposed(self.merge("value", reading)), x)

    @cached_property
    def value_at_zero(self) -> Float[Tensor, "head d_head"]:
        """Each head's value for a zero input, which is all biases."""
        return self.split(self.value(self.norm(torch.zeros_like(self.output.bias))))

    def z_at_zero(self, at: AttentionPass) -> Float[Tensor, "position head d_head"]:
        """`z` for a zero input, with the pattern frozen. A row adds up to 1, less a learned sink's share."""
        if self.sink_logits is None:
            return self.value_at_zero.expand_as(at.z)
        shares = torch.cat([tile.pattern().sum(-1) for tile in self.tiles(at.heads)], dim=1)
        return shares.T[..., None] * self.value_at_zero

    def constant_write(
        self, z: Float[Tensor, "*n head d_head"], raw: Float[Tensor, "n d_model"]
    ) -> Float[Tensor, "n d_model"]:
        """What is written for this `z`, with the post-norm frozen."""
        return self.post_norm.frozen(self.output(z.flatten(-2)).expand_as(raw), raw)
