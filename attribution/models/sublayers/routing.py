"""A router, and products in which each row meets the matrix of its own expert."""

from dataclasses import dataclass

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from attribution.models.sublayers.linear import Linear
from attribution.models.sublayers.secants import read_softmax_change
from dictionaries.products import times


class Dispatch:
    """Rows in order of their experts. The host must know how many each has, so this waits for the device."""

    def __init__(self, expert: Int[Tensor, "row"]) -> None:
        self.expert = expert
        self._order = expert.argsort(stable=True)
        self._back = self._order.argsort()
        self._counts = expert.bincount(minlength=1).tolist()

    def times(self, x: Float[Tensor, "... row d_in"], matrices: Float[Tensor, "expert d_in d_out"]) -> Tensor:
        """An expert with no rows is never read."""
        pieces = x.index_select(-2, self._order).split(self._counts, dim=-2)
        found = [times(piece, matrices[i]) for i, piece in enumerate(pieces) if self._counts[i]]
        if not found:
            return x.new_zeros(*x.shape[:-1], matrices.shape[2])
        return torch.cat(found, dim=-2).index_select(-2, self._back)


@dataclass(frozen=True)
class Routing:
    """What a router did in one pass. A slot is one of a position's chosen experts, the strongest first."""

    logits: Float[Tensor, "... position expert"]
    chosen: Int[Tensor, "... position slot"]
    weights: Float[Tensor, "... position slot"]
    outputs: Float[Tensor, "... position slot d_model"]  # before the weights, and without any biases
    dispatch: Dispatch  # of all slots, flattened

    @property
    def by_expert(self) -> Float[Tensor, "... position expert"]:
        """The weights, with 0 for an expert that is not chosen."""
        return torch.zeros_like(self.logits).scatter_add(-1, self.chosen, self.weights)

    @property
    def is_chosen(self) -> Bool[Tensor, "... position expert"]:
        return torch.zeros_like(self.logits, dtype=torch.bool).scatter_(-1, self.chosen, True)


@dataclass(frozen=True)
class Router:
    linear: Linear  # from the normed stream to a logit for each expert
    n_chosen: int
    renormalises: bool  # the softmax is among the chosen experts alone, and not among all

    def choose(self, logits: Float[Tensor, "... expert"]) -> tuple[Tensor, Tensor]:
        """The chosen experts and their weights."""
        chosen = logits.topk(self.n_chosen).indices
        return chosen, self.weights(logits, chosen)

    def weights(self, logits: Tensor, chosen: Int[Tensor, "... slot"]) -> Float[Tensor, "... slot"]:
        if self.renormalises:
            return logits.gather(-1, chosen).softmax(-1)
        return logits.softmax(-1).gather(-1, chosen)

    def backward(self, at: Routing, of_weights: Float[Tensor, "... slot"]) -> Float[Tensor, "... d_model"]:
        """Takes a gradient from the weights to the normed input. The choice itself has none."""
        with torch.enable_grad():
            logits = at.logits.detach().requires_grad_()
            (of_logits,) = torch.autograd.grad(self.choose(logits)[1], logits, of_weights)
        return self.linear.transposed(of_logits)

    def read_change(
        self, reading: Float[Tensor, "... expert"], at: Routing, other: Routing
    ) -> Float[Tensor, "... d_model"]:
        """Takes a reading of the change in the weights to the one of the normed input's that equals it.

        Where the choice differs, the weights also jump. That goes to the margin between the experts that came
        and those that went, which must have changed sign.
        """
        is_among = at.is_chosen | other.is_chosen | (not self.renormalises)
        smooth = (side.logits.where(is_among, -torch.inf).log_softmax(-1) for side in (at, other))
        of_logits = read_softmax_change(reading, *smooth)
        change = at.logits - other.logits
        jump = (reading * (at.by_expert - other.by_expert) - of_logits * change).sum(-1, keepdim=True)
        moved = at.is_chosen.to(change.dtype) - other.is_chosen.to(change.dtype)
        margin = (moved * change).sum(-1, keepdim=True)
        return self.linear.transposed(of_logits + moved * jump / margin.where(margin > 0, torch.inf))
