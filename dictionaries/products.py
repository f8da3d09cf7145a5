"""Products with large weights, taken as fast as the device allows.

`times` keeps the precision of its input, whatever the weights are stored in. The engine uses nothing else.
`product` may round its input to bfloat16, which only training can afford.
"""

from functools import cache
from typing import Any, Literal, get_args

import torch
from jaxtyping import Float
from torch import Tensor

from dictionaries.storage.manifest import Precision

PrecisionChoice = Literal["auto", Precision]

_LARGEST_PACKED = 2**24  # bytes. Packing makes a copy, for which a large model may leave no room
_USUAL_ROWS = 256
_CPU_PIECE = 2**23  # bytes that are cast at a time: so few stay in the processor's cache
_DEVICE_PIECE = 2**27
_LEAST_FOR_ONEDNN = 3 * 2**18  # weights. For fewer, preparing for each new shape takes what it saves
_FEW_ROWS = 24


def times(x: Float[Tensor, "... d_in"], weight: Float[Tensor, "d_in d_out"]) -> Float[Tensor, "... d_out"]:
    """`x @ weight`, in the precision and on the device of `x`. Its gradient is by `x` alone.

    A weight that is stored otherwise is cast a piece at a time, so no whole copy of it is ever made.
    """
    if x.requires_grad and torch.is_grad_enabled():
        return _Times.apply(x, weight)
    if not (x.numel() and weight.numel()):
        return x.new_zeros(*x.shape[:-1], weight.shape[1])
    if (weight.dtype, weight.device) == (x.dtype, x.device):
        # If a large weight is stored input by input, oneDNN is faster than MKL only for few rows.
        is_slow = weight.stride(1) == 1 and x.numel() > _FEW_ROWS * len(weight)
        return x @ weight if is_slow else _piece_product(x, weight)
    size = (_CPU_PIECE if x.is_cpu else _DEVICE_PIECE) // x.itemsize
    d_in, d_out = weight.shape
    if weight.stride(0) == 1:  # the pieces follow the order in which it is stored
        pieces = weight.split(max(1, size // d_in), dim=1)
        return torch.cat([_piece_product(x, piece.to(x)) for piece in pieces], dim=-1)
    step = max(1, size // d_out)
    total = x.new_zeros(*x.shape[:-1], d_out)
    for part, piece in zip(x.split(step, dim=-1), weight.split(step), strict=True):
        total += _piece_product(part, piece.to(x))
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


def _piece_product(x: Tensor, weight: Float[Tensor, "d_in d_out"]) -> Tensor:
    if weight.numel() >= _LEAST_FOR_ONEDNN and (_suits_onednn(weight) or _suits_onednn(weight.T)):
        return _onednn_product(x.contiguous(), weight.T)
    return x @ weight


def _onednn_product(x: Tensor, weight: Float[Tensor, "d_out d_in"]) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")


def check_precision(choice: PrecisionChoice) -> None:
    if choice not in get_args(PrecisionChoice):
        raise ValueError(f"the precision is {choice!r}: choose one of {', '.join(get_args(PrecisionChoice))}")


def chosen_precision(choice: PrecisionChoice, device: torch.device) -> Precision:
    """`auto` is bfloat16 where the device has instructions for it. Elsewhere it would be emulated, slowly."""
    if choice != "auto":
        return choice
    if device.type == "cuda":
        return "bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float32"
    return "bfloat16" if device.type == "cpu" and _cpu_has_bfloat16() else "float32"


def rounded(weight: Tensor, precision: Precision) -> Tensor:
    """A copy in bfloat16, or for float32 the weight itself."""
    return weight.bfloat16() if precision == "bfloat16" else weight


def prepared(weight: Float[Tensor, "d_out d_in"], precision: Precision) -> Tensor:
    """A weight for many calls of `product`, and for nothing else: it may be in oneDNN's own layout."""
    weight = rounded(weight, precision).contiguous()
    if _suits_onednn(weight) and 0 < weight.nbytes <= _LARGEST_PACKED:
        return torch.ops.mkldnn._reorder_linear_weight(weight, _USUAL_ROWS)
    return weight


def product(x: Float[Tensor, "... d_in"], weight: Float[Tensor, "d_out d_in"]) -> Float[Tensor, "... d_out"]:
    """`x @ weight.T`, taken in the weight's precision and given in that of `x`. It has no gradient."""
    if not (x.numel() and len(weight)):  # as in the MLP of an attention-only model
        return x.new_zeros(*x.shape[:-1], len(weight))
    if weight.is_mkldnn or _suits_onednn(weight):
        return _onednn_product(x.to(weight.dtype), weight).to(x.dtype)
    return torch.nn.functional.linear(x.to(weight.dtype), weight).to(x.dtype)


def _suits_onednn(weight: Tensor) -> bool:
    """torch would give a float32 product to MKL, which is slower. oneDNN is slow with a strided weight."""
    if not (weight.is_cpu and weight.is_contiguous() and torch.backends.mkldnn.is_available()):
        return False
    return weight.dtype == torch.float32 or (weight.dtype == torch.bfloat16 and _cpu_has_bfloat16())


@cache
def _cpu_has_bfloat16() -> bool:
    has = torch.cpu.get_capabilities()
    return bool(has.get("avx512_bf16") or has.get("amx_bf16"))
