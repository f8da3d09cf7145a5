"""A whole model. Its weights stay in the precision that they are stored in."""

from collections.abc import Callable, Iterator, Sequence
from copy import copy
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from attribution.models.sublayers.block import Block
from attribution.models.sublayers.norm import NO_NORM, Norm
from attribution.models.sublayers.patterns import soft_capped
from attribution.models.sublayers.sizes import Sizes
from dictionaries.products import times

_SUMMED_ROWS = 512


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


@dataclass(frozen=True)
class BlockShape:
    n_heads: int
    d_head: int
    n_neurons: int
    parallel: bool
    n_experts: int = 0  # among which the neurons are shared out

    @property
    def expert_width(self) -> int:
        return self.n_neurons // self.n_experts


class Blocks:
    """The blocks on the engine's device.

    One that is stored there shares the model's weights. Any other is a copy, and only the last is kept.
    """

    def __init__(
        self,
        modules: Sequence[Any],
        read: Callable[[Any], Block],
        copied_bytes: Callable[[Any], int],
        if_none: BlockShape | None,
    ) -> None:
        """`if_none` is for a family that allows a model with no blocks."""
        self.modules = list(modules)
        self._read = read
        self._copied = list(map(copied_bytes, self.modules))
        self._held: dict[int, Block] = {}
        self.copied_bytes = max(self._copied, default=0)  # what bringing a block to the engine takes
        settings = [(block.attention.scoring(), block.attention.rotation) for block in self]
        self.windows = tuple(scoring.window for scoring, _ in settings)
        self.soft_caps = tuple(scoring.soft_cap for scoring, _ in settings)
        self.rotations = {rotation for _, rotation in settings}  # most models have one for all blocks
        if self.modules:
            last = self[len(self) - 1]
            heads, mlp = last.attention, last.mlp
            self.shape = BlockShape(heads.n_heads, heads.d_head, mlp.n_neurons, last.parallel, mlp.n_experts)
        elif if_none is not None:
            self.shape = if_none
        else:
            raise ValueError("the model has no blocks: give one with a layer or more")

    def converted(self, convert: Callable[[int, Block], Block]) -> "Blocks":
        """The same blocks, each put through `convert` with its layer as it is read."""
        other = copy(self)
        other._read = lambda module: convert(self.modules.index(module), self._read(module))
        other._held = {layer: convert(layer, block) for layer, block in self._held.items()}
        return other

    def sizes(self, n: int) -> Sizes:
        """The sizes of one block on `n` tokens. Any that is at hand will do, since all are alike."""
        return next(iter(self._held.values())).sizes(n) if self.modules else Sizes(0, 0, 0, 0)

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
    norm: Norm = NO_NORM  # what comes out of it counts as the embedding

    def __call__(self, tokens: Int[Tensor, "..."] | int) -> Float[Tensor, "... d_model"]:
        return self.norm(self.table[tokens].to(working_dtype(self.table.dtype)) * self.scale)

    def dot(self, x: Float[Tensor, "... d_model"]) -> Float[Tensor, "... vocabulary"]:
        """Dots `x` with every token's embedding."""
        found = times(self.norm.transposed(x) * self.scale, self.table.T)
        return found if self.norm is NO_NORM else found / self._denominators + (x @ self.norm.bias)[..., None]

    @cached_property
    def _denominators(self) -> Float[Tensor, "vocabulary"]:
        pieces = (piece.to(self.norm.bias.dtype) * self.scale for piece in self.table.split(_SUMMED_ROWS))
        return torch.cat([self.norm.denominator(piece)[:, 0] for piece in pieces])


@dataclass(frozen=True)
class Unembedding:
    table: Float[Tensor, "vocabulary d_model"]  # in the stored precision
    bias: Float[Tensor, "vocabulary"]
    soft_cap: float | None = None

    def rows(self, tokens: Int[Tensor, "..."] | int) -> Float[Tensor, "... d_model"]:
        return self.table[tokens].to(self.bias.dtype)

    @cached_property
    def mean_row(self) -> Float[Tensor, "d_model"]:
        sums = [piece.sum(0, dtype=self.bias.dtype) for piece in self.table.split(_SUMMED_ROWS)]
        return torch.stack(sums).sum(0) / len(self.table)

    def linear(self, x: Float[Tensor, "... d_model"]) -> Float[Tensor, "... vocabulary"]:
        return times(x, self.table.T)


@dataclass(frozen=True)
class Sink:
    """Position 0, where heads rest. What is there is constant if its token is a special one, such as BOS."""

    special_tokens: frozenset[int] = frozenset()
    values: Sequence[Float[Tensor, "head d_head"]] = ()  # by layer, with BOS there
    streams: Sequence[Float[Tensor, "d_model"]] = ()  # by depth, likewise

    def first_position(self, token_ids: Sequence[int]) -> int:
        """The first that has components: 1 after a special token, and otherwise 0."""
        return int(not self.special_tokens.isdisjoint(token_ids[:1]))


@dataclass(frozen=True)
class Transformer:
    """Everything that the engine needs to know about a model's forward pass."""

    embedding: Embedding
    position_embedding: Float[Tensor, "context d_model"] | None
    blocks: Blocks
    final_norm: Norm
    unembedding: Unembedding
    sink: Sink = Sink()

    def embed(
        self, tokens: Int[Tensor, "... n"], positions: Int[Tensor, "n"]
    ) -> Float[Tensor, "... n d_model"]:
        x = self.embedding(tokens)
        return x if self.position_embedding is None else x + self.position_embedding[positions]

    def uncapped_logits(self, x: Float[Tensor, "... d_model"]) -> Float[Tensor, "... vocabulary"]:
        return self.unembedding.linear(self.final_norm(x)).add_(self.unembedding.bias)

    def logits(self, x: Float[Tensor, "... d_model"]) -> Float[Tensor, "... vocabulary"]:
        return soft_capped(self.uncapped_logits(x), self.unembedding.soft_cap)
