"""LayerNorm and RMSNorm, and the norm that stands wherever a model has none."""

from dataclasses import dataclass
from functools import cached_property

import torch
from jaxtyping import Float
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Norm:
    """`linear(x) / denominator(x) + bias`, over as many of the last axes as the weight has."""

    weight: Float[Tensor, "*normed"]  # d_model; in a QK-norm d_head, or head x d_head if heads share one
    bias: Float[Tensor, "*normed"]  # zeros in an RMSNorm
    eps: float
    centres: bool  # LayerNorm takes away the mean over d_model; RMSNorm does not
    offset: float = 0.0  # Gemma stores its gain less 1

    @cached_property
    def gain(self) -> Float[Tensor, "*normed"]:
        return self.weight + self.offset

    def __call__(self, x: Tensor) -> Tensor:
        if self.centres:
            return torch.nn.functional.layer_norm(x, self.gain.shape, self.gain, self.bias, self.eps)
        return self.gain * (x * (self._mean(x.square()) + self.eps).rsqrt())

    def centre(self, x: Tensor) -> Tensor:
        return x - self._mean(x) if self.centres else x

    def denominator(self, x: Tensor) -> Tensor:
        """The root mean square of the centred `x`. The normed axes are kept, with size 1."""
        return (self._mean(self.centre(x).square()) + self.eps).sqrt()

    def linear(self, x: Tensor) -> Tensor:
        """The centring and the gain, which are the same at every position."""
        return self.centre(x) * self.gain

    def transposed(self, reading: Tensor) -> Tensor:
        """The transpose of `linear`."""
        return self.centre(reading * self.gain)

    def frozen(self, part: Tensor, x: Tensor) -> Tensor:
        """What a part of the input `x` adds to the output, with the denominator held."""
        return self.linear(part) / self.denominator(x)

    def frozen_transposed(self, reading: Tensor, x: Tensor) -> Tensor:
        """The transpose of `frozen`."""
        return self.transposed(reading).div_(self.denominator(x))

    def backward(self, x: Tensor, gradients: Float[Tensor, "real_then_frozen ..."]) -> Tensor:
        """Takes gradients from the output to the input. The real one loses what would only rescale `x`."""
        denominator = self.denominator(x)
        unit = self.centre(x) / denominator
        result = self.transposed(gradients).div_(denominator)
        result[0] -= unit * self._mean(result[0] * unit)
        return result

    def read_change(self, reading: Tensor, x: Tensor, other: Tensor) -> Tensor:
        """The reading of `x - other` that finds exactly what `reading` finds in the change of the output."""
        first = self.denominator(x)
        second = self.denominator(other)
        middle = self.centre(x + other) / 2
        gained = self.transposed(reading)
        rescaling = 2 * self._mean(gained * middle) / (first * second * (first + second))
        return gained * (1 / first + 1 / second) / 2 - middle * rescaling

    def _mean(self, x: Tensor) -> Tensor:
        return x.mean(tuple(range(-self.weight.ndim, 0)), keepdim=True)


class _Identity(Norm):
    """It returns the very tensor that it is given, so a caller must not change a result in place."""

    def __call__(self, x: Tensor) -> Tensor:
        return x

    def denominator(self, x: Tensor) -> Tensor:
        return torch.ones_like(x[..., :1])

    def linear(self, x: Tensor) -> Tensor:
        return x

    def transposed(self, reading: Tensor) -> Tensor:
        return reading

    def frozen(self, part: Tensor, x: Tensor) -> Tensor:
        return part

    def frozen_transposed(self, reading: Tensor, x: Tensor) -> Tensor:
        return reading

    def backward(self, x: Tensor, gradients: Tensor) -> Tensor:
        return gradients

    def read_change(self, reading: Tensor, x: Tensor, other: Tensor) -> Tensor:
        return reading


NO_NORM: Norm = _Identity(torch.tensor(1.0, device="cpu"), torch.tensor(0.0, device="cpu"), 0.0, False)
