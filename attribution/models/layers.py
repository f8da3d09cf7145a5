"""The parts of a transformer, as plain weights. An adapter fills them in; the engine knows nothing else."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from jaxtyping import Float, Int
from torch import Tensor

Projection = Literal["query", "key", "value"]


@dataclass(frozen=True)
class Linear:
    weight: Float[Tensor, "d_in d_out"]
    bias: Float[Tensor, "d_out"]  # zeros where the model has none

    def __call__(self, x: Float[Tensor, "... d_in"]) -> Float[Tensor, "... d_out"]:
        return torch.nn.functional.linear(x, self.weight.T, self.bias)


@dataclass(frozen=True)
class Norm:
    """LayerNorm or RMSNorm. With its denominator frozen it is `linear(x) / denominator + bias`."""

    gain: Float[Tensor, "d_model"]
    bias: Float[Tensor, "d_model"]  # zeros in an RMSNorm
    eps: float
    centres: bool  # LayerNorm takes away the mean over d_model; RMSNorm does not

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
class Attention:
    query: Linear
    key: Linear  # narrower than `query` with grouped queries, as is `value`
    value: Linear
    output: Linear
    n_heads: int
    scale: float  # what q . k is multiplied by
    fused: Callable[[Tensor], Sequence[Tensor]] | None = (
        None  # all three projections, if the model fuses them
    )

    @property
    def d_head(self) -> int:
        return self.query.weight.shape[1] // self.n_heads

    def project(self, normed: Float[Tensor, "... d_model"]) -> list[Float[Tensor, "... head d_head"]]:
        """Queries, keys and values, before any rotation."""
        separate = (self.query, self.key, self.value)
        return list(
            map(self.split, self.fused(normed) if self.fused else (linear(normed) for linear in separate))
        )

    def projection(self, side: Projection) -> Linear:
        return {"query": self.query, "key": self.key, "value": self.value}[side]

    def split(self, projected: Float[Tensor, "... d_out"]) -> Float[Tensor, "... head d_head"]:
        """One vector for each query head: the heads of a group each get a copy of the one they share."""
        heads = projected.unflatten(-1, (-1, self.d_head))
        group = self.n_heads // heads.shape[-2]
        return heads if group == 1 else heads.repeat_interleave(group, dim=-2)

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
    parallel: bool  # the MLP reads the block's input, not the stream after attention


@dataclass(frozen=True)
class Rotation:
    """Rotary embeddings for one sequence length. They turn the first `d_rotary` coordinates of a head."""

    cos: Float[Tensor, "position d_rotary"]
    sin: Float[Tensor, "position d_rotary"]
    quarter_turn: Callable[[Tensor], Tensor]  # the model's own, since it decides which coordinates pair up

    def __call__(
        self, x: Float[Tensor, "... n head d_head"], positions: Int[Tensor, "n"]
    ) -> Float[Tensor, "... n head d_head"]:
        # Two steps, because MPS cannot move a tensor and make it float64 in one.
        cos, sin = (table[positions, None].to(x.device).to(x.dtype) for table in (self.cos, self.sin))
        turned, rest = x.split([cos.shape[-1], x.shape[-1] - cos.shape[-1]], dim=-1)
        return torch.cat([turned * cos + self.quarter_turn(turned) * sin, rest], dim=-1)


Rotate = Callable[[Tensor, Tensor], Tensor]


def no_rotation(length: int) -> Rotate:
    return lambda x, positions: x


@dataclass(frozen=True)
class Transformer:
    """Everything that the engine needs to know about a model's forward pass."""

    token_embedding: Float[Tensor, "vocabulary d_model"]
    position_embedding: Float[Tensor, "context d_model"] | None
    rotation: Callable[[int], Rotate]  # sequence length -> what turns queries and keys at their positions
    blocks: tuple[Block, ...]
    final_norm: Norm
    unembedding: Linear

    def embed(
        self, tokens: Int[Tensor, "... n"], positions: Int[Tensor, "n"]
    ) -> Float[Tensor, "... n d_model"]:
        x = self.token_embedding[tokens]
        return x if self.position_embedding is None else x + self.position_embedding[positions]

    def logits(self, x: Float[Tensor, "... d_model"]) -> Float[Tensor, "... vocabulary"]:
        return self.unembedding(self.final_norm(x))
