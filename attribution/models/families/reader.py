"""Reading torch modules into sublayers, for the adapters. The model is never written to."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from accelerate.utils import align_module_device
from torch import Tensor, nn

from attribution.models.sublayers.block import Block
from attribution.models.sublayers.linear import Linear
from attribution.models.sublayers.norm import Norm
from attribution.models.sublayers.rotation import Rotation
from attribution.models.transformer import Blocks, BlockShape, Embedding, Unembedding, working_dtype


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
        """It may be a router, which has a weight as `nn.Linear` has, and perhaps no word of a bias."""
        weight = self.matrix(module)
        zeros = weight.new_zeros(len(weight), dtype=working_dtype(weight.dtype))
        return Linear(
            weight.T, zeros if getattr(module, "bias", None) is None else self.weights(module, "bias")
        )

    def layer_norm(self, module: nn.LayerNorm) -> Norm:
        return Norm(self.weights(module), self.weights(module, "bias"), module.eps, centres=True)

    def rms_norm(self, module: Any, eps: float, offset: float = 0.0) -> Norm:
        weight = self.weights(module)
        return Norm(weight, torch.zeros_like(weight), eps, centres=False, offset=offset)

    def embedding(self, model: Any, scale: float = 1.0) -> Embedding:
        return Embedding(self.matrix(model.get_input_embeddings()), scale)

    def unembedding(self, model: Any, soft_cap: float | None = None) -> Unembedding:
        linear = self.linear(model.get_output_embeddings())
        return Unembedding(linear.stored.T, linear.bias, soft_cap)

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
