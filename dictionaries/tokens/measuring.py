"""Measuring what a token leaves in the stream, at its own position and at the next."""

from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
from jaxtyping import Float, Int
from torch import Tensor

from dictionaries.dictionary import centre
from dictionaries.language_model import BranchReader, LanguageModel
from dictionaries.storage.user_cache import cache_path, read_cached, write_cached

# Each context with the follower of the token that is measured in it. Some models make a second attention
# sink of the first full stop or line break, so the contexts have those already. The followers are a name, a
# number and a noun, because a word such as "the" takes little from the token before it.
_CONTEXTS = (
    ("Home. News and views of the day:\n", " Smith"),
    ("Well. He lives in the city with his friend", " 7"),
    ("Index. red, open, 12, table,", " house"),
)
_CONTEXT_TOKENS = 9
_ROWS = 768  # that go through the model at a time
_KEPT_BYTES = 2**28
_DISK_BYTES = 2**29

# The side's axis has the token's own position, and then each follower's.
Measured = Float[Tensor, "token side layer d_model"]


@dataclass(frozen=True, eq=False)
class Templates:
    """The model is run on `[context, token, follower]`. No context ever comes from a prompt."""

    contexts: Int[Tensor, "context length"]  # BOS included
    followers: Int[Tensor, "context *several"]

    @classmethod
    def of(cls, model: LanguageModel) -> "Templates":
        encoded = [model.encode(text) for text, _ in _CONTEXTS]
        length = max(0, min(_CONTEXT_TOKENS, model.context - 3, *map(len, encoded)))
        contexts = [[model.bos, *ids[len(ids) - length :]] for ids in encoded]
        followers = [[model.bos, *model.encode(text)][-1] for _, text in _CONTEXTS]
        return cls(torch.tensor(contexts), torch.tensor(followers))


class Measurer:
    """Gives the mean residuals of tokens over the templates, at these `sides`, and keeps the latest.

    With `on_disk` they are also kept for later runs, until the model's folder of them is full.
    """

    def __init__(
        self, model: LanguageModel, templates: Templates, on_disk: bool = False, sides: slice = slice(None)
    ) -> None:
        self._model = model
        self._templates = templates
        self._on_disk = on_disk
        self._sides = sides
        self._followers = templates.followers.reshape(len(templates.contexts), -1).to(model.device)
        self._kept: OrderedDict[int, Tensor] = OrderedDict()

    def __call__(self, tokens: Int[Tensor, "token"]) -> Measured:
        wanted = tokens.tolist()
        if missing := sorted(set(wanted) - self._kept.keys()):
            self._kept.update(self._read_or_measure(missing) if self._on_disk else self._measure(missing))
        for token in wanted:
            self._kept.move_to_end(token)
        found = torch.stack([self._kept[token] for token in wanted])
        while len(self._kept) * found[0].nbytes > _KEPT_BYTES:
            self._kept.popitem(last=False)
        return found

    def batches(self, tokens: Int[Tensor, "token"]) -> Iterator[Measured]:
        """Measures the tokens in order, and keeps none."""
        n_contexts, n_followers = self._followers.shape
        for batch in tokens.to(self._model.device).split(_ROWS // (n_contexts * (1 + n_followers))):
            followers = self._followers[:, None].expand(-1, len(batch), -1)
            residuals = self._reader(torch.cat([batch[:, None].expand(n_contexts, -1, 1), followers], dim=2))
            yield (centre(residuals) if self._model.centred else residuals)[:, self._sides]

    def _measure(self, tokens: list[int]) -> dict[int, Tensor]:
        rows = (row.clone() for batch in self.batches(torch.tensor(tokens)) for row in batch)
        return dict(zip(tokens, rows, strict=True))

    def _read_or_measure(self, tokens: list[int]) -> dict[int, Tensor]:
        saved = {token: read_cached(self._folder / str(token)) for token in tokens}
        found = {token: row.to(self._model.device) for token, row in saved.items() if row is not None}
        if missing := [token for token in tokens if token not in found]:
            found |= self._measure(missing)
            room = _DISK_BYTES // found[missing[0]].nbytes - sum(1 for _ in self._folder.glob("*"))
            for token in missing[: max(0, room)]:
                write_cached(self._folder / str(token), found[token])
        return found

    @cached_property
    def _folder(self) -> Path:
        templates = self._templates.contexts.tolist(), self._templates.followers.tolist()
        return cache_path("token-directions", self._model.identity, templates, self._sides)

    @cached_property
    def _reader(self) -> BranchReader:
        return self._model.branching(
            self._templates.contexts.to(self._model.device), 1 + self._followers.shape[1]
        )
