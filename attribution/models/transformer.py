"""A whole model. Its weights stay as they are stored, and are brought to the engine a piece at a time."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from attribution.models.layers import Block, Norm, soft_capped

_UPCAST_ROWS = 8192


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


@dataclass(frozen=True)
class BlockSizes:
    n_heads: int
    d_head: int
    mlp_pre: int  # pre-activations at one position: twice the neurons in a gated MLP
    copied_bytes: int  # what bringing a block to the engine takes


class Blocks:
    """The blocks in the engine's precision and on its device.

    One that is stored like that shares the model's weights. Any other is a copy, and only the last is kept.
    """

    def __init__(
        self,
        modules: Sequence[Any],
        read: Callable[[Any], Block],
        copied_bytes: Callable[[Any], int],
        if_none: BlockSizes | None,
    ) -> None:
        """`if_none` is for a family that allows a model with no blocks."""
        self.modules, self._read = list(modules), read
        self._copied = list(map(copied_bytes, self.modules))
        self._held: dict[int, Block] = {}
        self.windows = tuple(block.attention.window for block in self)
        if not self.modules:
            if if_none is None:
                raise ValueError("the model has no blocks: give one with a layer or more")
            self.sizes = if_none
            return
        attention, mlp = self[len(self) - 1].attention, self[len(self) - 1].mlp
        mlp_pre = sum(linear.weight.shape[1] for linear in mlp.inputs)
        self.sizes = BlockSizes(attention.n_heads, attention.d_head, mlp_pre, max(self._copied))

    def __len__(self) -> int:
        return len(self.modules)

    def __iter__(self) -> Iterator[Block]:
        return (self[layer] for layer in range(len(self)))

    def __getitem__(self, layer: int) -> Block:
        if layer not in self._held:
            self._held = {i: block for i, block in self._held.items() if not self._copied[i]}
            with torch.inference_mode(False):
                self._held[layer] = self._read(self.modules[layer])
        return self._held[layer]


@dataclass(frozen=True)
class Embedding:
    table: Float[Tensor, "vocabulary d_model"]  # in the stored precision
    scale: float = 1.0

    def __call__(self, tokens: Int[Tensor, "..."] | int) -> Float[Tensor, "... d_model"]:
        return self.table[tokens].to(working_dtype(self.table.dtype)) * self.scale


@dataclass(frozen=True)
class Unembedding:
    table: Float[Tensor, "vocabulary d_model"]  # in the stored precision
    bias: Float[Tensor, "vocabulary"]
    soft_cap: float | None = None

    def rows(self, tokens: Int[Tensor, "..."] | int) -> Float[Tensor, "... d_model"]:
        return self.table[tokens].to(self.bias.dtype)

    @cached_property
    def mean_row(self) -> Float[Tensor, "d_model"]:
        return torch.stack([piece.sum(0) for piece in self._pieces()]).sum(0) / len(self.table)

    def linear(self, x: Float[Tensor, "... d_model"]) -> Float[Tensor, "... vocabulary"]:
        pieces = [torch.nn.functional.linear(x, piece) for piece in self._pieces()]
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces, dim=-1)

    def _pieces(self) -> Iterator[Float[Tensor, "token d_model"]]:
        rows = len(self.table) if self.table.dtype == self.bias.dtype else _UPCAST_ROWS
        return (piece.to(self.bias.dtype) for piece in self.table.split(rows))


@dataclass(frozen=True)
class Transformer:
    """Everything that the engine needs to know about a model's forward pass."""

    embedding: Embedding
    position_embedding: Float[Tensor, "context d_model"] | None
    blocks: Blocks
    final_norm: Norm
    unembedding: Unembedding

    def embed(
        self, tokens: Int[Tensor, "... n"], positions: Int[Tensor, "n"]
    ) -> Float[Tensor, "... n d_model"]:
        x = self.embedding(tokens)
        return x if self.position_embedding is None else x + self.position_embedding[positions]

    def uncapped_logits(self, x: Float[Tensor, "... d_model"]) -> Float[Tensor, "... vocabulary"]:
        return self.unembedding.linear(self.final_norm(x)).add_(self.unembedding.bias)

    def logits(self, x: Float[Tensor, "... d_model"]) -> Float[Tensor, "... vocabulary"]:
        return soft_capped(self.uncapped_logits(x), self.unembedding.soft_cap)
