"""The cards of token features that were fitted at trace time, beside any dictionary's features."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray

from attribution.engine.bases.tokens import DIRECTION_OF
from attribution.features.cards import Features
from attribution.models.guard import uses_model
from dictionaries.attached import Attached
from dictionaries.features.store import FeatureStore
from dictionaries.tokens.fitting import TokenFeatures
from graphs.schema.features import FeatureTable
from graphs.schema.kinds import Kind

_ALIKE = 4  # tokens on a card. Each has to be measured


def features_of(attached: Attached) -> Features:
    if attached.tokens is None or attached.tokens.first:
        return Features(attached.features, attached.manifest)
    return FittedFeatures(attached.features, attached.tokens)


class FittedFeatures(Features):
    """With no classes, a token's card lists like tokens, which share much of its direction."""

    def __init__(self, store: FeatureStore, tokens: TokenFeatures) -> None:
        super().__init__(store)
        self._tokens = tokens
        self._model = tokens.model
        self._token_layers = range(1, tokens.model.n_layers + 1)
        self._alike: dict[int, tuple[np.ndarray, np.ndarray]] = {}  # tokens, and token x side x layer cosines

    @cached_property
    def _spellings(self) -> list[bytes]:
        return list(map(self._spelling, range(self._tokens.model.n_tokens)))

    def _spelling(self, token: int) -> bytes:
        return self._tokens.model.spelling(token)

    def _own_tokens(self, kind: Kind, layer: int, tokens: NDArray[np.int32]) -> FeatureTable:
        self._find_alike(sorted(set(tokens.tolist()) - self._alike.keys()))
        alike, cosines = map(np.stack, zip(*(self._alike[token] for token in tokens.tolist()), strict=True))
        cosines = cosines[:, :, DIRECTION_OF[kind], layer - 1]
        order = np.argsort(-cosines, axis=1)
        return replace(
            super()._own_tokens(kind, layer, tokens),
            related_tokens=np.take_along_axis(alike, order, axis=1),
            related_values=np.take_along_axis(cosines, order, axis=1),
        )

    @uses_model
    def _find_alike(self, tokens: Sequence[int]) -> None:
        """They are chosen by their embeddings, because measuring the whole vocabulary would take minutes."""
        if not tokens:
            return
        token_ids = torch.tensor(tokens, device=self._tokens.model.device)
        others = self._tokens.nearest(token_ids, _ALIKE)
        theirs = self._tokens.directions(others.flatten()).unflatten(0, others.shape)
        cosines = torch.cosine_similarity(self._tokens.directions(token_ids)[:, None], theirs, dim=-1)
        found = zip(others.int().cpu().numpy(), cosines.float().cpu().numpy(), strict=True)
        self._alike.update(zip(tokens, found, strict=True))
