"""`says(t)`: what the stream holds where the model is about to repeat the token `t`."""

from dataclasses import dataclass
from functools import cached_property

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.nn.functional import normalize

from dictionaries.language_model import LanguageModel
from dictionaries.tokens.measuring import Measurer, Templates

# The model reads "... Velvet t. Velvet", and so expects t. Saved graphs are reloaded with what these
# constants give, so they must never change.
_CONTEXT = "Note. It is called Velvet"
_FOLLOWERS = ". Velvet"
_MOST_FOLLOWERS = 4
_MEAN_TOKENS = 48
_LEAST_PROMOTION = 0.12  # the cosine with the token's unembedding. Below it, nothing has been copied yet
_LEAST_COSINE = 0.2  # with the error


@dataclass(frozen=True)
class SayFit:
    """The rows whose errors have a `says`, and each one's token, amount and direction."""

    row: Int[Tensor, "n"]
    token: Int[Tensor, "n"]
    amount: Float[Tensor, "n"]
    direction: Float[Tensor, "n d_model"]


@dataclass(frozen=True)
class SayCandidates:
    """The distinct tokens of a text, which the model may repeat later in it."""

    tokens: Int[Tensor, "token"]
    first_position: Int[Tensor, "token"]
    directions: Float[Tensor, "token layer d_model"]
    promotes: Bool[Tensor, "token layer"]

    def fit(self, layer: int, error: Float[Tensor, "row d_model"], positions: Int[Tensor, "row"]) -> SayFit:
        """Takes from each error the one earlier token's direction that is most like it, if any is."""
        directions = self.directions[:, layer - 1]
        cosines = normalize(error) @ normalize(directions).T
        allowed = self.promotes[:, layer - 1] & (self.first_position < positions[:, None])
        best, chosen = cosines.where(allowed, 0.0).max(1)
        row = (best >= _LEAST_COSINE).nonzero()[:, 0]
        direction = directions[chosen[row]]
        amount = (error[row] * direction).sum(1) / direction.square().sum(1)
        return SayFit(row, self.tokens[chosen[row]], amount, direction)


class SayFeatures:
    def __init__(self, model: LanguageModel) -> None:
        self._model = model
        room = model.context - 2  # beside BOS and the token
        followers = model.encode(_FOLLOWERS)[-min(_MOST_FOLLOWERS, max(1, room)) :] or [model.bos]
        context = model.encode(_CONTEXT)
        context = context[max(0, len(context) + len(followers) - room) :]
        templates = Templates(torch.tensor([[model.bos, *context]]), torch.tensor([followers]))
        self._measure = Measurer(model, templates, on_disk=True, sides=slice(-1, None))

    def directions(self, tokens: Int[Tensor, "token"]) -> Float[Tensor, "token layer d_model"]:
        return self._measure(tokens)[:, -1] - self._mean

    def candidates(self, text: Int[Tensor, "position"], start: int) -> SayCandidates:
        """The tokens from `start` on, of which there is at least one."""
        tokens, place = text[start:].unique(return_inverse=True)
        positions = torch.arange(start, len(text), device=text.device)
        first = torch.full_like(tokens, len(text)).scatter_reduce_(0, place, positions, "amin")
        directions = self.directions(tokens)
        cosines = torch.cosine_similarity(directions, self._model.unembeddings(tokens)[:, None], dim=2)
        return SayCandidates(tokens, first, directions, cosines >= _LEAST_PROMOTION)

    @cached_property
    def _mean(self) -> Float[Tensor, "layer d_model"]:
        """Over tokens that are spread evenly through the vocabulary."""
        tokens = torch.arange(_MEAN_TOKENS) * self._model.n_tokens // _MEAN_TOKENS
        return self._measure(tokens)[:, -1].mean(0)
