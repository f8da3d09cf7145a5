"""The features born in one layer, whatever kind of dictionary they belong to. It needs no sae_lens."""

from typing import Protocol

from jaxtyping import Float, Int
from torch import Tensor


def centre(x: Float[Tensor, "... d_model"]) -> Float[Tensor, "... d_model"]:
    return x - x.mean(-1, keepdim=True)


class Firing(Protocol):
    """Units that fire on `x` and write a direction each. That is all that describing them takes."""

    @property
    def width(self) -> int: ...

    @property
    def reach(self) -> range:
        """The layers that these features have decoders for. The first is where they are born."""

    def encode(self, x: Float[Tensor, "n d_model"]) -> Float[Tensor, "n width"]: ...

    def decoder(self, features: Int[Tensor, "..."], layer: int) -> Float[Tensor, "... d_model"]: ...


class Layer(Firing, Protocol):
    """`x ~ scale(x) * encode(x) @ decoder(all, layer) + bias(x)`, plus what older features write.

    `x` is the residual as the model has it. Each layer applies its own centring and normalisation.
    """

    @property
    def has_encoder(self) -> bool:
        """Whether a pre-activation is linear in `x`, as `encoder` needs."""

    def scale(self, x: Float[Tensor, "n d_model"]) -> Float[Tensor, "n"] | None:
        """Only for an SAE that normalises each token."""

    def bias(self, x: Float[Tensor, "n d_model"]) -> Float[Tensor, "1_or_n d_model"]: ...

    def encoder(
        self, features: Int[Tensor, "n"], x: Float[Tensor, "n d_model"]
    ) -> tuple[Float[Tensor, "n d_model"], Float[Tensor, "n"]]:
        """Rows and offsets with `pre_activation = row . x + offset`, any normalisation frozen at `x`."""
