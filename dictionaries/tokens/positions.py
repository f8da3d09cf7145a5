"""Which token and position each residual belongs to, and the directions of positions.

A position's direction lies on a line through the mean residuals at a few positions, which are called knots.
"""

from dataclasses import dataclass

import torch
from jaxtyping import Float, Int
from torch import Tensor

from dictionaries.dictionary import sink_sized

_EARLY_KNOTS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48)  # the stream changes fastest at the start
_KNOT_SPACING = 32


@dataclass(frozen=True, eq=False)
class TokenPositions:
    """One row for each residual. Position 0 is the sink, and is never among them."""

    token: Int[Tensor, "n"]
    previous: Int[Tensor, "n"]
    position: Int[Tensor, "n"]

    @classmethod
    def of(cls, sequences: Int[Tensor, "batch length"]) -> "TokenPositions":
        """Every position after BOS, sequence by sequence."""
        position = torch.arange(1, sequences.shape[1], device=sequences.device).repeat(len(sequences))
        return cls(sequences[:, 1:].flatten(), sequences[:, :-1].flatten(), position)

    def __len__(self) -> int:
        return len(self.token)

    def __getitem__(self, rows: Tensor | slice) -> "TokenPositions":
        return TokenPositions(self.token[rows], self.previous[rows], self.position[rows])

    def to(self, device: torch.device) -> "TokenPositions":
        return TokenPositions(self.token.to(device), self.previous.to(device), self.position.to(device))


def knots_between(first: int, last: int) -> Int[Tensor, "knot"]:
    inner = (*_EARLY_KNOTS, *range(2 * _KNOT_SPACING, last, _KNOT_SPACING))
    return torch.tensor(sorted({first, last, *(knot for knot in inner if first < knot < last)}))


def knot_weights(knots: Int[Tensor, "knot"], positions: Int[Tensor, "n"]) -> Float[Tensor, "n knot"]:
    """How much of each knot's direction a position has. Past the last knot, nothing changes."""
    places = positions.clamp(knots[0], knots[-1])
    right = torch.searchsorted(knots, places)
    left = (right - 1).clamp(min=0)
    share = (knots[right] - places) / (knots[right] - knots[left]).clamp(min=1)
    weights = share.new_zeros(len(places), len(knots))
    weights.scatter_add_(1, left[:, None], share[:, None])
    return weights.scatter_add_(1, right[:, None], 1 - share[:, None])


def fit_knots(
    knots: Int[Tensor, "knot"], positions: Int[Tensor, "n"], residuals: Float[Tensor, "n d_model"]
) -> Float[Tensor, "knot d_model"]:
    """By least squares, on the CPU."""
    usual = ~sink_sized([residuals]).cpu()
    weights = knot_weights(knots, positions.cpu())[usual].double()
    moments = weights.T @ residuals.cpu()[usual].double()
    return (torch.linalg.pinv(weights.T @ weights, hermitian=True) @ moments).to(residuals.dtype)
