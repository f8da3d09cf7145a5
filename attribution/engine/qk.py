"""QK attribution: a pre-softmax score as the sum of query-side x key-side terms.

Frozen sides are in float64, whatever the model uses. Pythia's late scores reach 1e5 while the differences
that matter are below 10, and a matrix of terms is too small for this to cost much.
"""

from typing import Literal

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from attribution.engine.components import Components, named
from attribution.models.sublayers.attention import Attention, AttentionPass
from attribution.models.sublayers.norm import NO_NORM
from attribution.models.transfers import exact
from graphs.schema.kinds import Kind

QKSide = Literal["query", "key"]


def score_terms(
    queries: Float[Tensor, "q_component d_head"], keys: Float[Tensor, "k_component d_head"], scale: float
) -> Float[Tensor, "q_component k_component"]:
    """Each query-side component against each key-side one. The entries add up to the score."""
    return scale * queries @ keys.T


def with_distances(side: Components, attention: Attention) -> Components:
    """With ALiBi, each position has one more component. It is no vector: it meets only the other side's."""
    if attention.slopes is None:
        return side
    names = named(Kind.DISTANCE, side.depth // 2, side.position.unique_consecutive())
    zeros = side.directions.new_zeros(len(names), side.directions.shape[1])
    return Components.joined(side.depth, [side, Components.of(side.depth, names, zeros)])


def head_input(
    attention: Attention, head: int, side: QKSide, x: Float[Tensor, "... position d_model"], position: int
) -> Float[Tensor, "... d_head"]:
    """One head's query or key at one position, with nothing frozen."""
    unrotated = attention.one_head(side, head, attention.norm(x[..., position, :]))
    positions = torch.tensor([position], device=x.device)
    return attention.rotation(x.shape[-2])(unrotated[..., None, None, :], positions)[..., 0, 0, :]


class FrozenSide:
    """One head's queries or keys, as an affine function of the residual at each position.

    The sides of one layer may share the `denominator` of its norm.
    """

    def __init__(
        self,
        attention: Attention,
        at: AttentionPass,
        head: int,
        side: QKSide,
        denominator: Tensor | None = None,
    ) -> None:
        norm = attention.norm
        self._rotation = attention.rotation(len(at.input))
        self._input = at.input
        self._side = side
        self._slope = None if attention.slopes is None else exact(attention.slopes[head]) / attention.scale
        projection = attention.head_projection(side, head)
        weight = exact(projection.stored)  # W_Q or W_K
        scaled = weight * exact(norm.gain).expand(len(weight))[:, None]
        self._weight = scaled.sub_(scaled.mean(0)) if norm.centres else scaled
        self._device = weight.device
        self._bias = exact(norm.bias).expand(len(weight)) @ weight + exact(projection.bias)
        self.denominator = norm.denominator(exact(at.input)) if denominator is None else denominator
        self._gain: Float[Tensor, "position d_head"] | None = None  # a QK-norm's, over its denominator
        if (head_norm := attention.head_norm(side)) is not NO_NORM:
            unnormed = at.heads.unnormed[side]
            self._gain = exact(head_norm.frozen(torch.ones_like(unnormed), unnormed)[:, head])

    def project(self, components: Components) -> Float[Tensor, "component d_head"]:
        """Each component's part of its position's query or key. The biases join the bias component."""
        rotated = self._rotate(self.unrotated(components), components.position)
        return self.with_distance(rotated, components.position, components.kind == Kind.DISTANCE)

    def with_distance(self, vectors: Tensor, position: Int[Tensor, "n"], has: Bool[Tensor, "n"]) -> Tensor:
        """With ALiBi, two more coordinates, whose product between the sides is `slope * (key - query)`."""
        if self._slope is None:
            return vectors
        at = position.to(self._device).double()
        ones = torch.ones_like(at)
        more = (self._slope * ones, -self._slope * at) if self._side == "query" else (at, ones)
        return torch.cat([vectors, torch.stack(more, dim=1) * has.to(self._device)[:, None]], dim=1)

    def unrotated(self, components: Components) -> Float[Tensor, "component d_head"]:
        linear = (components.exact_directions @ self._weight).index_select(0, components.row.to(self._device))
        linear *= exact(components.activation)[:, None]
        return self._normed(linear, components.position, components.kind == Kind.BIAS)

    def parts(self, vectors: Float[Tensor, "n d_model"], position: int) -> Float[Tensor, "n d_head"]:
        """As `project`, for bare vectors that add up to the residual there. The biases join the last."""
        positions = torch.full((len(vectors),), position)
        is_last = torch.arange(len(vectors)) == len(vectors) - 1
        return self._rotate(self._normed(exact(vectors) @ self._weight, positions, is_last), positions)

    def whole(self, position: int) -> tuple[Float[Tensor, "d_head"], Float[Tensor, "d_head"]]:
        """The query or the key itself, and the bias in it."""
        x = self._input[position]
        linear, bias = self.parts(torch.stack([x, torch.zeros_like(x)]), position)
        return linear + bias, bias

    def reading(self, other: Float[Tensor, "d_head"], position: int) -> Float[Tensor, "d_model"]:
        """The transpose: it takes a reading of the query or the key to a reading of the residual."""
        unrotated = self._rotation.transposed()(other[None, None], torch.tensor([position]))[0, 0]
        gained = unrotated if self._gain is None else unrotated * self._gain[position]
        return self._weight @ gained / self.denominator[position]

    def _normed(self, linear: Tensor, position: Int[Tensor, "n"], is_bias: Bool[Tensor, "n"]) -> Tensor:
        """Divides by the norm's denominator, adds the biases and applies any QK-norm, in place."""
        position, is_bias = position.to(self._device), is_bias.to(self._device)
        normed = linear.div_(self.denominator[position]).addr_(is_bias.double(), self._bias)
        return normed if self._gain is None else normed.mul_(self._gain[position])

    def _rotate(self, x: Float[Tensor, "n d_head"], position: Int[Tensor, "n"]) -> Float[Tensor, "n d_head"]:
        return self._rotation(x[:, None], position)[:, 0]
