"""An affine map, with vectors as rows."""

from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor


@dataclass(frozen=True)
class Linear:
    weight: Float[Tensor, "d_in d_out"]
    bias: Float[Tensor, "d_out"]  # zeros where the model has none

    def __call__(self, x: Float[Tensor, "... d_in"]) -> Float[Tensor, "... d_out"]:
        return torch.nn.functional.linear(x, self.weight.T, self.bias)

    def transposed(self, reading: Float[Tensor, "... d_out"]) -> Float[Tensor, "... d_in"]:
        return reading @ self.weight.T

    def split(self, widths: list[int]) -> list["Linear"]:
        """The maps to consecutive stretches of the output. They share this one's weights."""
        return list(map(Linear, self.weight.split(widths, dim=1), self.bias.split(widths)))
