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
    gain: float = 1.0  # of the matrix, for a model that scales what a sublayer writes

    @property
    def d_in(self) -> int:
        return len(self.stored)

    @property
    def d_out(self) -> int:
        return len(self.bias)

    @property
    def weight(self) -> Float[Tensor, "d_in d_out"]:
        """The whole matrix. From half precision that is a copy, which a product never needs."""
        return self._gained(self.stored.to(self.bias.dtype))

    def rows(self, inputs: Int[Tensor, "..."] | int) -> Float[Tensor, "... d_out"]:
        return self._gained(self.stored[inputs].to(self.bias.dtype))

    def __call__(self, x: Float[Tensor, "... d_in"]) -> Float[Tensor, "... d_out"]:
        # transformers' own operation, so that both passes round alike
        if self.stored.dtype == x.dtype and self.gain == 1:
            return torch.nn.functional.linear(x, self.stored.T, self.bias)
        return self.linear(x) + self.bias

    def linear(self, x: Float[Tensor, "... d_in"]) -> Float[Tensor, "... d_out"]:
        """The map without its bias."""
        return self._gained(times(x, self.stored))

    def transposed(self, reading: Float[Tensor, "... d_out"]) -> Float[Tensor, "... d_in"]:
        return self._gained(times(reading, self.stored.T))

    def columns(self, outputs: Int[Tensor, "n"] | slice) -> "Linear":
        """The map to some of the outputs."""
        return Linear(self.stored[:, outputs], self.bias[outputs], self.gain)

    def split(self, widths: list[int]) -> list["Linear"]:
        """The maps to consecutive stretches of the output. They share this one's weights."""
        parts = zip(self.stored.split(widths, dim=1), self.bias.split(widths), strict=True)
        return [Linear(*part, self.gain) for part in parts]

    def scaled(self, factor: float) -> "Linear":
        return self if factor == 1 else Linear(self.stored, self.bias * factor, self.gain * factor)

    def _gained(self, x: Tensor) -> Tensor:
        return x if self.gain == 1 else x * self.gain
