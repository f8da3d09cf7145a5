"""Slopes between two points. Where a gradient estimates a change, these give it exactly."""

from collections.abc import Callable

import torch
from jaxtyping import Float
from torch import Tensor


def secant(function: Callable[[Tensor], Tensor], x: Tensor, other: Tensor) -> Tensor:
    """The slope of an elementwise function. Between points too near to divide by, it is the derivative."""
    with torch.enable_grad():
        middle = ((x + other) / 2).detach().requires_grad_()
        (derivative,) = torch.autograd.grad(function(middle).sum(), middle)
    step = x - other
    is_apart = step.abs() > torch.finfo(x.dtype).eps ** (1 / 3)
    return ((function(x) - function(other)) / step).where(is_apart, derivative)


def read_softmax_change(
    reading: Float[Tensor, "... key"], log_pattern: Float[Tensor, "... key"], other: Float[Tensor, "... key"]
) -> Float[Tensor, "... key"]:
    """Takes a reading of the change in attention to the reading of the change in scores that equals it.

    It is the softmax's own transpose, with the logarithmic mean of the two patterns in place of the pattern.
    """
    apart = (log_pattern - other).abs().nan_to_num(0.0).clamp(min=torch.finfo(other.dtype).eps)
    mean = torch.maximum(log_pattern, other).exp() * -torch.expm1(-apart) / apart
    return mean * (reading - (mean * reading).sum(-1, keepdim=True) / mean.sum(-1, keepdim=True))
