"""Reading torch modules into the engine's layers, for the adapters.

Weights are detached and shared with the model, which is never written to. Only half-precision
weights are copied, because the engine works in float32 or better.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from attribution.models.layers import Linear, Norm, Rotation


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def weights(parameter: Tensor) -> Tensor:
    return parameter.detach().to(working_dtype(parameter.dtype))


def linear(module: nn.Linear) -> Linear:
    weight = weights(module.weight).T
    return Linear(weight, weight.new_zeros(weight.shape[1]) if module.bias is None else weights(module.bias))


def layer_norm(module: nn.LayerNorm) -> Norm:
    return Norm(weights(module.weight), weights(module.bias), module.eps, centres=True)


def rms_norm(module: Any) -> Norm:
    gain = weights(module.weight)
    return Norm(gain, torch.zeros_like(gain), module.variance_epsilon, centres=False)


def rotary(
    module: nn.Module, quarter_turn: Callable[[Tensor], Tensor], device: torch.device
) -> Callable[[int], Rotation]:
    """Angles come from the model's own module, for a whole sequence: some scalings depend on its length."""

    def rotation(length: int) -> Rotation:
        like = torch.empty(0, dtype=torch.float32, device=device)
        cos, sin = module(like, torch.arange(length, device=device)[None])
        return Rotation(cos[0], sin[0], quarter_turn)

    return rotation
