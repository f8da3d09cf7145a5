"""The large matrix products of training, taken as fast as the device allows."""

from functools import cache
from typing import Literal, get_args

import torch
from jaxtyping import Float
from torch import Tensor

from dictionaries.manifest import Precision

PrecisionChoice = Literal["auto", Precision]

_LARGEST_PACKED = 2**24  # bytes. Packing makes a copy, for which a large model may leave no room
_USUAL_ROWS = 256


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
        return torch.ops.mkldnn._linear_pointwise(x.to(weight.dtype), weight, None, "none", [], "").to(
            x.dtype
        )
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
