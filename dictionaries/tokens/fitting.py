"""Fitting token features to residuals: `x = bias + position + a on(token) + b after(previous) + rest`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import product

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import embedding_bag, normalize, pad

from dictionaries.dictionary import centre
from dictionaries.language_model import LanguageModel
from dictionaries.tokens.calibration import Calibration
from dictionaries.tokens.measuring import Measured, Measurer
from dictionaries.tokens.positions import TokenPositions, knot_weights
from dictionaries.tokens.say_features import SayFeatures

ON, AFTER, POSITION = range(3)  # the order of a row's directions
_EMBEDDINGS_AT_A_TIME = 8192

_RIDGE = 1e-12  # keeps parallel directions from dividing by zero


@dataclass(frozen=True, eq=False)
class TokenFit:
    """One layer's token features, fitted to `y`: a residual, or the error that a dictionary leaves of it."""

    measured: "TokenRows"
    amounts: Float[Tensor, "n 3"]
    directions: Float[Tensor, "n 3 d_model"]
    inverse_gram: Float[Tensor, "n 3 3"]  # zero for a direction whose amount was not fitted, or is zero
    held: Float[Tensor, "1_or_n d_model"]  # what is taken from `y` before the fit
    of_error: bool  # then the position's amount is fitted too. Otherwise it is 1
    unexplained: Float[Tensor, "n 2"]  # the squared length of `y - held`, before and after the fit

    @cached_property
    def total(self) -> Float[Tensor, "n d_model"]:
        return (self.amounts[:, None] @ self.directions)[:, 0]

    def encoders(self, rows: Int[Tensor, "m"], which: Int[Tensor, "m"]) -> tuple[Tensor, Tensor]:
        """Vectors and offsets with `amount = vector . y + offset`, while the same directions are in use."""
        vectors = (self.inverse_gram[rows, which, None] @ self.directions[rows])[:, 0]
        offsets = -(vectors * self.held.expand_as(self.directions[:, 0])[rows]).sum(1)
        return vectors, offsets + ((which == POSITION) & (not self.of_error))


class TokenFeatures:
    """One model's token features. They come `first` if the dictionaries were trained on what they leave."""

    def __init__(
        self,
        model: LanguageModel,
        calibration: Calibration,
        first: bool,
        measure: Callable[[Int[Tensor, "token"]], Measured] | None = None,
    ) -> None:
        self.model = model
        calibration = calibration.to(model.device, model.dtype)
        self.calibration = calibration.centred() if model.centred else calibration
        self.first = first
        self.measure = measure or Measurer(model, calibration.templates)

    @cached_property
    def say_features(self) -> SayFeatures:
        """It depends on the whole text, and so is fitted by a trace alone, to the error that is left."""
        return SayFeatures(self.model)

    @property
    def n_classes(self) -> int:
        classes = self.calibration.classes
        return 0 if classes is None else len(classes.offset)

    def directions(self, tokens: Int[Tensor, "token"]) -> Measured:
        """`on` and `after` of any tokens, in every layer."""
        mean = self.calibration.mean
        return self.measure(tokens) - mean if len(tokens) else mean.new_empty(0, *mean.shape)

    def at(self, places: TokenPositions) -> "TokenRows":
        places = places.to(self.model.device)
        tokens, rows = torch.stack([places.token, places.previous], dim=1).unique(return_inverse=True)
        return TokenRows(self, places, tokens, rows, self.directions(tokens))

    def own_direction(self, side: int, token: int, layer: int) -> Float[Tensor, "d_model"]:
        """A token's direction, less what its classes hold of it."""
        tokens = torch.tensor([token], device=self.model.device)
        return self.at(TokenPositions(tokens, tokens, torch.ones_like(tokens))).own_directions(side, layer)[0]

    def nearest(self, tokens: Int[Tensor, "n"], count: int) -> Int[Tensor, "n count"]:
        """The other tokens whose embeddings are most like theirs."""
        mean = self._mean_embedding
        wanted = normalize(self.model.embeddings(tokens) - mean, dim=1)
        pieces = (normalize(self.model.embeddings(piece) - mean, dim=1) for piece in self._vocabulary())
        cosines = torch.cat([wanted @ piece.T for piece in pieces], dim=1)
        cosines[tokens[:, None] == torch.arange(cosines.shape[1], device=tokens.device)] = -2
        return cosines.topk(min(count, cosines.shape[1] - 1)).indices

    @cached_property
    def _mean_embedding(self) -> Float[Tensor, "d_model"]:
        sums = [self.model.embeddings(piece).sum(0) for piece in self._vocabulary()]
        return torch.stack(sums).sum(0) / self.model.n_tokens

    def _vocabulary(self) -> tuple[Int[Tensor, "token"], ...]:
        return torch.arange(self.model.n_tokens, device=self.model.device).split(_EMBEDDINGS_AT_A_TIME)


@dataclass(frozen=True, eq=False)
class TokenRows:
    """Token features at some places, whose distinct tokens have been measured."""

    features: TokenFeatures
    places: TokenPositions
    tokens: Int[Tensor, "token"]
    rows: Int[Tensor, "n side"]  # where each place's token, and the one before it, stand in `tokens`
    directions: Measured

    @cached_property
    def memberships(self) -> tuple[Int[Tensor, "token k"], Float[Tensor, "token k"]]:
        """Each token's classes, and how much it has of each."""
        if (classes := self.features.calibration.classes) is None:
            return self.tokens[:, None][:, :0], self.directions[:, 0, 0, :0]
        return classes.encode(classes.summary(self.directions))

    def own_directions(self, side: int, layer: int) -> Float[Tensor, "token d_model"]:
        """The tokens' directions, less what their classes hold of them."""
        whole = self.directions[:, side, layer - 1]
        if (classes := self.features.calibration.classes) is None:
            return whole
        members, amounts = self.memberships
        decoder = classes.decoder[side, layer - 1]
        return whole - embedding_bag(members, decoder, per_sample_weights=amounts, mode="sum")

    def bias(self, layer: int) -> Float[Tensor, "1 d_model"]:
        """For a layer with no dictionary, which would have a bias of its own."""
        return self.features.calibration.bias[layer - 1, None]

    def fit(self, layer: int, x: Float[Tensor, "n d_model"]) -> TokenFit:
        """Fits a residual, as the model has it."""
        directions = self._at_places(layer)
        held = self.bias(layer) + directions[:, POSITION]
        y = (centre(x) if self.features.model.centred else x) - held
        amounts, inverse = nonnegative_fit(y, directions[:, :POSITION])
        left = y - (amounts[:, None] @ directions[:, :POSITION])[:, 0]
        amounts = pad(amounts, (0, 1), value=1.0)
        return TokenFit(self, amounts, directions, pad(inverse, (0, 1, 0, 1)), held, False, _squares(y, left))

    def fit_error(self, layer: int, error: Float[Tensor, "n d_model"]) -> TokenFit:
        """Fits what a dictionary leaves. That has most of the position already, so its amount is fitted."""
        directions = self._at_places(layer)
        amounts, inverse = nonnegative_fit(error, directions)
        left = error - (amounts[:, None] @ directions)[:, 0]
        return TokenFit(
            self, amounts, directions, inverse, torch.zeros_like(error[:1]), True, _squares(error, left)
        )

    def _at_places(self, layer: int) -> Float[Tensor, "n 3 d_model"]:
        on = self.directions[:, ON, layer - 1].index_select(0, self.rows[:, ON])
        after = self.directions[:, AFTER, layer - 1].index_select(0, self.rows[:, AFTER])
        # What always follows BOS is the position's direction.
        after[(self.places.position == 1) & (self.places.previous == self.features.model.bos)] = 0
        position = self._knot_weights @ self.features.calibration.positions[layer - 1]
        return torch.stack([on, after, position], dim=1)

    @cached_property
    def _knot_weights(self) -> Float[Tensor, "n knot"]:
        return knot_weights(self.features.calibration.knots, self.places.position).to(self.directions.dtype)


def _squares(*vectors: Float[Tensor, "n d_model"]) -> Float[Tensor, "n vector"]:
    return torch.stack([torch.linalg.vecdot(vector, vector) for vector in vectors], dim=1)


def nonnegative_fit(
    targets: Float[Tensor, "n d_model"], directions: Float[Tensor, "n m d_model"]
) -> tuple[Float[Tensor, "n m"], Float[Tensor, "n m m"]]:
    """The amounts of its directions that come nearest to each target, with none negative.

    It also returns the inverse Gram matrix of the directions in use, with zeros for the others, so that
    `amounts = inverse @ directions @ target`. With so few directions, every subset can be tried.
    """
    gram = (directions @ directions.mT).cpu().double()
    overlaps = (directions @ targets[..., None]).cpu().double()
    sizes = gram.diagonal(dim1=1, dim2=2)
    best = torch.zeros_like(gram)
    best_gain = gram.new_zeros(len(gram))
    for subset in list(product((False, True), repeat=gram.shape[1]))[1:]:
        used = torch.tensor(subset) & (sizes > 0)
        mask = used[:, :, None] & used[:, None]
        diagonal = torch.where(used, _RIDGE * sizes, 1.0).diag_embed()
        inverse = torch.linalg.inv_ex(gram * mask + diagonal).inverse * mask
        amounts = inverse @ overlaps
        gain = (amounts * overlaps).sum((1, 2))  # the fall in the squared error
        better = (amounts >= 0).all(1)[:, 0] & (gain > best_gain)
        best[better] = inverse[better]
        best_gain[better] = gain[better]
    amounts = (best @ overlaps)[..., 0]
    return amounts.to(targets.dtype).to(targets.device), best.to(targets.dtype).to(targets.device)
