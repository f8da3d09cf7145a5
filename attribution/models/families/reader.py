"""Reading torch modules into sublayers, for the adapters. The model is never written to."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from accelerate.utils import align_module_device
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from attribution.models.sublayers.attention import Attention
from attribution.models.sublayers.block import Block
from attribution.models.sublayers.linear import Linear
from attribution.models.sublayers.mlp import Mlp
from attribution.models.sublayers.norm import Norm
from attribution.models.sublayers.rotation import Rotation
from attribution.models.transformer import (
    Blocks,
    BlockShape,
    Embedding,
    Transformer,
    Unembedding,
    working_dtype,
)


def stored(module: Any, name: str) -> Tensor:
    with align_module_device(module):  # accelerate keeps an offloaded weight elsewhere until it is used
        return getattr(module, name).detach()


def working_device(model: Any) -> torch.device:
    """Where the model's first operation runs."""
    return stored(model.get_input_embeddings(), "weight").device


@dataclass(frozen=True)
class WeightReader:
    """Reads weights. A matrix that is on `device` is shared with the model, whatever its precision."""

    device: torch.device

    def weights(self, module: Any, name: str = "weight") -> Tensor:
        weight = stored(module, name).to(self.device)
        return weight.to(working_dtype(weight.dtype))

    def matrix(self, module: Any, name: str = "weight") -> Tensor:
        return stored(module, name).to(self.device)

    def linear(self, module: Any) -> Linear:
        """GPT-2's Conv1D is already d_in x d_out. A router may have no word of a bias."""
        weight = self.matrix(module) if isinstance(module, Conv1D) else self.matrix(module).T
        if getattr(module, "bias", None) is None:
            return Linear(weight, weight.new_zeros(weight.shape[1], dtype=working_dtype(weight.dtype)))
        return Linear(weight, self.weights(module, "bias"))

    def layer_norm(self, module: nn.LayerNorm) -> Norm:
        return Norm(self.weights(module), self.weights(module, "bias"), module.eps, centres=True)

    def rms_norm(self, module: Any) -> Norm:
        """Gemma's has another name for its epsilon, and stores its gain less 1."""
        is_gemma = type(module).__name__.startswith("Gemma")
        weight, eps = self.weights(module), module.eps if is_gemma else module.variance_epsilon
        return Norm(weight, torch.zeros_like(weight), eps, centres=False, offset=float(is_gemma))

    def attention(self, norm: nn.LayerNorm, heads: Any, output: Any, scale: float) -> Attention:
        """With separate projections, behind a LayerNorm."""
        query, key, value = map(self.linear, (heads.q_proj, heads.k_proj, heads.v_proj))
        n_heads = query.d_out // heads.head_dim
        return Attention(self.layer_norm(norm), query, key, value, self.linear(output), n_heads, scale)

    def mlp(self, norm: nn.LayerNorm, up: Any, activation: Callable[[Tensor], Tensor], down: Any) -> Mlp:
        """With no gate, behind a LayerNorm."""
        return Mlp(self.layer_norm(norm), activation, (self.linear(up),), self.linear(down))

    def transformer(
        self,
        model: Any,
        blocks: Blocks,
        final_norm: Norm,
        positions: Tensor | None = None,
        scale: float = 1.0,
        soft_cap: float | None = None,
    ) -> Transformer:
        """`scale` is that of the embeddings, and `soft_cap` that of the logits."""
        embedding = Embedding(self.matrix(model.get_input_embeddings()), scale)
        head = self.linear(model.get_output_embeddings())
        unembedding = Unembedding(head.stored.T, head.bias, soft_cap)
        return Transformer(embedding, positions, blocks, final_norm, unembedding)

    def blocks(
        self, modules: Sequence[Any], read: Callable[[Any], Block], if_none: BlockShape | None = None
    ) -> Blocks:
        def copied_bytes(module: Any) -> int:
            return sum(weight.nbytes for weight in module.parameters() if weight.device != self.device)

        return Blocks(modules, read, copied_bytes, if_none)

    def rotary(
        self, angles: Callable[[Tensor, Tensor], Sequence[Tensor]], quarter_turn: Callable[[Tensor], Tensor]
    ) -> Callable[[int], Rotation]:
        """`angles` is the model's own module. It is asked for a whole sequence, as in the model's pass."""

        @lru_cache(1)
        @torch.inference_mode(False)
        def rotation(length: int) -> Rotation:
            like = torch.empty(0, dtype=torch.float32, device=self.device)
            cos, sin = angles(like, torch.arange(length, device=self.device)[None])
            return Rotation(cos[0], sin[0], quarter_turn).to(self.device)

        return rotation
