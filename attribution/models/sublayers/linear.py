"""An affine map, with vectors as rows."""

from dataclasses import dataclass

import torch
from jaxtyping import Float, Int
from torch import Tensor

from dictionaries.products import times


@dataclass(frozen=True)
class Linear:
    """Its weights may be stored in half precision. All that it gives is in the precision of its bias."""

    stored: Float[Tensor, "d_in d_out"]
    bias: Float[Tensor, "d_out"]  # zeros where the model has none

    @property
    def d_in(self) -> int:
        return len(self.stored)

    @property
    def d_out(self) -> int:
        return len(self.bias)

    @property
    def weight(self) -> Float[Tensor, "d_in d_out"]:
        """The whole matrix. From half precision that is a copy, which a product never needs."""
        return self.stored.to(self.bias.dtype)

    def rows(self, inputs: Int[Tensor, "..."] | int) -> Float[Tensor, "... d_out"]:
        return self.stored[inputs].to(self.bias.dtype)

    def __call__(self, x: Float[Tensor, "... d_in"]) -> Float[Tensor, "... d_out"]:
        if self.stored.dtype == x.dtype:  # transformers' own operation, so that both passes round alike
            return torch.nn.functional.linear(x, self.stored.T, self.bias)
        return self.linear(x) + self.bias

    def linear(self, x: Float[Tensor, "... d_in"]) -> Float[Tensor, "... d_out"]:
        """The map without its bias."""
        return times(x, self.stored)

    def transposed(self, reading: Float[Tensor, "... d_out"]) -> Float[Tensor, "... d_in"]:
        return times(reading, self.stored.T)

    def columns(self, outputs: Int[Tensor, "n"] | slice) -> "Linear":
        """The map to some of the outputs."""
        return Linear(self.stored[:, outputs], self.bias[outputs])

    def split(self, widths: list[int]) -> list["Linear"]:
        """The maps to consecutive stretches of the output. They share this one's weights."""
        return list(map(Linear, self.stored.split(widths, dim=1), self.bias.split(widths)))
