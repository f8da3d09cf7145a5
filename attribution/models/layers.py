"""The parts of a transformer, as plain weights. An adapter fills them in; the engine knows nothing else."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import torch
from jaxtyping import Float, Int
from torch import Tensor

Projection = Literal["query", "key", "value"]


def soft_capped(x: Tensor, cap: float | None) -> Tensor:
    return x if cap is None else (x / cap).tanh() * cap


@dataclass(frozen=True)
class Linear:
    weight: Float[Tensor, "d_in d_out"]
    bias: Float[Tensor, "d_out"]  # zeros where the model has none

    def __call__(self, x: Float[Tensor, "... d_in"]) -> Float[Tensor, "... d_out"]:
        return torch.nn.functional.linear(x, self.weight.T, self.bias)


@dataclass(frozen=True)
class Norm:
    """LayerNorm or RMSNorm. With its denominator frozen it is `linear(x) / denominator + bias`."""

    weight: Float[Tensor, "d_model"]  # d_head in a QK-norm
    bias: Float[Tensor, "d_model"]  # zeros in an RMSNorm
    eps: float
    centres: bool  # LayerNorm takes away the mean over d_model; RMSNorm does not
    offset: float = 0.0  # Gemma stores its gain less 1

    @cached_property
    def gain(self) -> Float[Tensor, "d_model"]:
        return self.weight + self.offset

    def centre(self, x: Float[Tensor, "... d_model"]) -> Float[Tensor, "... d_model"]:
        return x - x.mean(-1, keepdim=True) if self.centres else x

    def denominator(self, x: Float[Tensor, "... d_model"]) -> Float[Tensor, "... 1"]:
        return (self.centre(x).square().mean(-1, keepdim=True) + self.eps).sqrt()

    def linear(self, x: Float[Tensor, "... d_model"]) -> Float[Tensor, "... d_model"]:
        return self.centre(x) * self.gain

    def transposed(self, reading: Float[Tensor, "... d_model"]) -> Float[Tensor, "... d_model"]:
        """The transpose of `linear`: it takes a reading of the output to a reading of the input."""
        return self.centre(reading * self.gain)

    def __call__(self, x: Float[Tensor, "... d_model"]) -> Float[Tensor, "... d_model"]:
        if self.centres:
            return torch.nn.functional.layer_norm(x, self.gain.shape, self.gain, self.bias, self.eps)
        return self.gain * (x * (x.square().mean(-1, keepdim=True) + self.eps).rsqrt())


@dataclass(frozen=True)
class Mlp:
    """`down(activation(up(x)))`, or with a gate, `down(activation(gate(x)) * up(x))`."""

    inputs: tuple[Linear, ...]  # (up,) or (gate, up)
    activation: Callable[[Tensor], Tensor]
    down: Linear

    def hidden(self, *pre: Float[Tensor, "... d_mlp"]) -> Float[Tensor, "... d_mlp"]:
        """The neurons, from one pre-activation for each of `inputs`. It acts on each neuron alone."""
        return self.activation(pre[0]) * pre[1] if len(pre) == 2 else self.activation(pre[0])


@dataclass(frozen=True)
class Rotation:
    """Rotary embeddings for one sequence length. They turn the first `d_rotary` coordinates of a head."""

    cos: Float[Tensor, "position d_rotary"]
    sin: Float[Tensor, "position d_rotary"]
    quarter_turn: Callable[[Tensor], Tensor]  # the model's own, since it decides which coordinates pair up

    def __call__(
        self, x: Float[Tensor, "... n head d_head"], positions: Int[Tensor, "n"]
    ) -> Float[Tensor, "... n head d_head"]:
        if not self.cos.shape[-1]:
            return x
        # Two steps, because MPS cannot move a tensor and make it float64 in one.
        cos, sin = (table[positions, None].to(x.device).to(x.dtype) for table in (self.cos, self.sin))
        turned, rest = x.split([cos.shape[-1], x.shape[-1] - cos.shape[-1]], dim=-1)
        return torch.cat([turned * cos + self.quarter_turn(turned) * sin, rest], dim=-1)

    def to(self, device: torch.device) -> "Rotation":
        return Rotation(self.cos.to(device), self.sin.to(device), self.quarter_turn)

    def transposed(self) -> "Rotation":
        return Rotation(self.cos, -self.sin, self.quarter_turn)


def no_rotation(length: int) -> Rotation:
    return Rotation(torch.empty(length, 0), torch.empty(length, 0), lambda x: x)


@dataclass(frozen=True)
class Attention:
    """A score is `soft_capped(scale * rotate(query_norm(q)) . rotate(key_norm(k)))`."""

    query: Linear
    key: Linear  # narrower than `query` with grouped queries, as is `value`
    value: Linear
    output: Linear
    n_heads: int
    scale: float  # what q . k is multiplied by
    rotation: Callable[[int], Rotation] = no_rotation  # by sequence length, on which some scalings depend
    fused: Callable[[Tensor], Sequence[Tensor]] | None = None  # all three projections, if they are one
    query_norm: Norm | None = None  # an RMSNorm over each head's d_head
    key_norm: Norm | None = None
    window: int | None = None  # a query sees this many keys, its own included
    soft_cap: float | None = None

    @property
    def d_head(self) -> int:
        return self.query.weight.shape[1] // self.n_heads

    def project(self, normed: Float[Tensor, "... d_model"]) -> list[Float[Tensor, "... head d_head"]]:
        """Queries, keys and values, before any QK-norm and rotation."""
        separate = (self.query, self.key, self.value)
        return list(
            map(self.split, self.fused(normed) if self.fused else (linear(normed) for linear in separate))
        )

    @property
    def is_rotary(self) -> bool:
        return self.rotation(1).cos.shape[-1] > 0

    def projection(self, side: Projection) -> Linear:
        return {"query": self.query, "key": self.key, "value": self.value}[side]

    def head_norm(self, side: Projection) -> Norm | None:
        return {"query": self.query_norm, "key": self.key_norm, "value": None}[side]

    def split(self, projected: Float[Tensor, "... d_out"]) -> Float[Tensor, "... head d_head"]:
        """One vector for each query head: the heads of a group each get a copy of the one they share."""
        heads = projected.unflatten(-1, (-1, self.d_head))
        group = self.n_heads // heads.shape[-2]
        return heads if group == 1 else heads.repeat_interleave(group, dim=-2)

    def merge(self, side: Projection, heads: Float[Tensor, "... head d_head"]) -> Float[Tensor, "... d_out"]:
        """The transpose of `split`: a group's heads add up."""
        n_shared = self.projection(side).weight.shape[1] // self.d_head
        return heads.unflatten(-2, (n_shared, -1)).sum(-2).flatten(-2)

    def head_projection(self, side: Projection, head: int) -> Linear:
        """The d_model -> d_head map that one query head uses."""
        whole = self.projection(side)
        shared = head * (whole.weight.shape[1] // self.d_head) // self.n_heads
        columns = slice(shared * self.d_head, (shared + 1) * self.d_head)
        return Linear(whole.weight[:, columns], whole.bias[columns])


@dataclass(frozen=True)
class Block:
    attention_norm: Norm
    attention: Attention
    mlp_norm: Norm
    mlp: Mlp
    parallel: bool = False  # the MLP reads the block's input, not the stream after attention
    attention_post_norm: Norm | None = None  # an RMSNorm of what attention writes, before it is added
    mlp_post_norm: Norm | None = None

    @cached_property
    def attended_at_zero(self) -> Float[Tensor, "d_model"]:
        """What attention writes for a zero input: a pattern's row adds up to 1, and passes the bias on."""
        return self.attention.output(
            self.attention.split(self.attention.value(self.attention_norm.bias)).flatten()
        )

    @cached_property
    def mlp_pre_at_zero(self) -> tuple[Float[Tensor, "d_mlp"], ...]:
        return tuple(linear(self.mlp_norm.bias) for linear in self.mlp.inputs)
