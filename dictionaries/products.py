"""Products with large weights that are held in another precision, or on another device, than their input.

`times` keeps the precision of its input, and the engine uses nothing else. `product` rounds its input to the
weight's precision, which only training can afford.
"""

from typing import Any, Literal, get_args

import torch
from jaxtyping import Float
from torch import Tensor

from dictionaries.storage.manifest import Precision

PrecisionChoice = Literal["auto", Precision]

_CPU_PIECE = 2**23  # bytes that are cast at a time: so few stay in the processor's cache
_DEVICE_PIECE = 2**27


def times(x: Float[Tensor, "... d_in"], weight: Float[Tensor, "d_in d_out"]) -> Float[Tensor, "... d_out"]:
    """`x @ weight`, in the precision and on the device of `x`. Its gradient is by `x` alone.

    A weight that is stored otherwise is cast a piece at a time, so no whole copy of it is ever made.
    """
    if (weight.dtype, weight.device) == (x.dtype, x.device) or not weight.numel():
        return x @ weight.to(x)
    if x.requires_grad and torch.is_grad_enabled():
        return _Times.apply(x, weight)
    size = (_CPU_PIECE if x.is_cpu else _DEVICE_PIECE) // x.itemsize
    d_in, d_out = weight.shape
    if weight.stride(0) == 1:  # the pieces follow the order in which it is stored
        pieces = weight.split(max(1, size // d_in), dim=1)
        return torch.cat([x @ piece.to(x) for piece in pieces], dim=-1)
    step = max(1, size // d_out)
    total = x.new_zeros(*x.shape[:-1], d_out)
    for part, piece in zip(x.split(step, dim=-1), weight.split(step), strict=True):
        total += part @ piece.to(x)
    return total


class _Times(torch.autograd.Function):
    """autograd would keep every cast piece until the backward pass. This keeps the weight as it is stored."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor) -> Tensor:
        context.weight = weight
        return times(x, weight)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return times(gradient, context.weight.T), None


def check_precision(choice: PrecisionChoice) -> None:
    if choice not in get_args(PrecisionChoice):
        raise ValueError(f"the precision is {choice!r}: choose one of {', '.join(get_args(PrecisionChoice))}")


def chosen_precision(choice: PrecisionChoice, device: torch.device) -> Precision:
    """`auto` is bfloat16 where the device has instructions for it. Elsewhere it would be emulated, slowly."""
    if choice != "auto":
        return choice
    if device.type == "cuda":
        return "bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float32"
    has = torch.cpu.get_capabilities() if device.type == "cpu" else {}
    return "bfloat16" if has.get("avx512_bf16") or has.get("amx_bf16") else "float32"


def rounded(weight: Tensor, precision: Precision) -> Tensor:
    """A copy in bfloat16, or for float32 the weight itself."""
    return weight.bfloat16() if precision == "bfloat16" else weight


def product(x: Float[Tensor, "... d_in"], weight: Float[Tensor, "d_out d_in"]) -> Float[Tensor, "... d_out"]:
    """`x @ weight.T`, taken in the weight's precision and given in that of `x`."""
    return torch.nn.functional.linear(x.to(weight.dtype), weight).to(x.dtype)
