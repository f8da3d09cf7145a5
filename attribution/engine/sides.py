"""One head's queries and keys as functions of the residual.

Frozen, they are in float64, on the CPU, whatever the model uses. Pythia's late scores reach 1e5 while the
differences that matter are below 10, and a matrix of terms is too small for this to cost anything.
"""

from typing import Literal

import torch
from jaxtyping import Float
from torch import Tensor

from attribution.engine.components import Components
from attribution.models.forward import normed
from attribution.models.layers import Block
from graphs.names import Head, Kind

Side = Literal["query", "key"]


def exact(tensor: Tensor) -> Tensor:
    return tensor.cpu().double()


def head_input(
    block: Block, head: Head, side: Side, x: Float[Tensor, "... position d_model"], position: int
) -> Float[Tensor, "... d_head"]:
    """One head's query or key at one position, with nothing frozen."""
    attention = block.attention
    projected = attention.head_projection(side, head.number)(block.attention_norm(x[..., position, :]))
    unrotated = normed(attention.head_norm(side), projected)[..., None, None, :]
    return attention.rotation(x.shape[-2])(unrotated, torch.tensor([position], device=x.device))[..., 0, 0, :]


class FrozenSide:
    """One head's queries or keys, as `linear(x) + bias` at each position: denominators are frozen."""

    def __init__(self, block: Block, x: Float[Tensor, "position d_model"], head: int, side: Side) -> None:
        norm, projection = block.attention_norm, block.attention.head_projection(side, head)
        self._norm, self._head_norm, self._stream = norm, block.attention.head_norm(side), x
        self._positions, self._rotation = torch.arange(len(x)), block.attention.rotation(len(x))
        weight = exact(projection.weight)
        self._bias = exact(norm.bias) @ weight + exact(projection.bias)
        self._weight = norm.centre(weight.T * exact(norm.gain)).T

    def unrotated(self, components: Components) -> Float[Tensor, "component d_head"]:
        """Each component's part of its position's query or key. The bias joins the bias component."""
        positions, place = components.position.cpu().unique_consecutive(return_inverse=True)
        denominator, gain = self._frozen(positions)
        linear = (exact(components.directions) @ self._weight)[components.row.cpu()]
        linear *= exact(components.activation)[:, None] / denominator[place]
        return (linear + (components.kind.cpu() == Kind.BIAS)[:, None] * self._bias) * gain[place]

    def project(self, components: Components) -> Float[Tensor, "component d_head"]:
        return self._rotation(self.unrotated(components)[:, None], components.position)[:, 0]

    def parts(self, vectors: Float[Tensor, "n d_model"], position: int) -> Float[Tensor, "n d_head"]:
        """Of vectors that add up to the residual there. The bias joins the last."""
        denominator, gain = self._frozen(position)
        linear = vectors @ self._weight / denominator
        linear[-1] += self._bias
        return self._rotation((linear * gain)[:, None, None], self._positions[position, None])[:, 0, 0]

    def whole(self, position: int) -> tuple[Float[Tensor, "d_head"], Float[Tensor, "d_head"]]:
        """The query or the key itself, and the bias in it."""
        x = exact(self._stream[position])
        linear, bias = self.parts(torch.stack([x, torch.zeros_like(x)]), position)
        return linear + bias, bias

    def reading(self, other: Float[Tensor, "d_head"], position: int) -> Float[Tensor, "d_model"]:
        """The transpose of `linear`."""
        denominator, gain = self._frozen(position)
        unrotated = self._rotation.transposed()(other[None, None], self._positions[position, None])[0, 0]
        return self._weight @ (unrotated * gain) / denominator

    def _frozen(self, positions: Tensor | int) -> tuple[Tensor, Tensor]:
        """The norm's denominator, and the QK-norm's gain over its own."""
        x = exact(self._stream[positions])
        denominator = self._norm.denominator(x)
        if self._head_norm is None:
            return denominator, torch.ones_like(denominator)
        unnormed = x @ self._weight / denominator + self._bias
        return denominator, exact(self._head_norm.gain) / self._head_norm.denominator(unnormed)
