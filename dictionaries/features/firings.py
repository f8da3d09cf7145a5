"""Where features fire in some text, and the properties of its rows from which a label predicts that."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.functional import normalize

from dictionaries.corpus.activations import ActivationCache, Role
from dictionaries.language_model import LanguageModel
from dictionaries.products import product

Ints = NDArray[np.int64]

Mask = NDArray[np.bool_]

_EXPECTED_TOKENS = 4096  # the text's commonest, among which the model's prediction is looked for
_ROWS = 2048
_COPIED_TOKENS = 6
_FEATURES = 256  # at a time
_OPENING_QUOTE = "\N{LEFT DOUBLE QUOTATION MARK}".encode()
_CLOSING_QUOTE = "\N{RIGHT DOUBLE QUOTATION MARK}".encode()
CHOOSING, HELD_OUT, UNUSED = range(3)


@dataclass(frozen=True)
class Firings:
    """Every nonzero activation, in order of row and then feature."""

    row: Ints
    feature: Ints
    value: NDArray[np.float32]
    width: int

    def __getitem__(self, chosen: NDArray[np.bool_]) -> "Firings":
        return Firings(self.row[chosen], self.feature[chosen], self.value[chosen], self.width)


def ranked(group: Ints, size: NDArray[np.floating], n_groups: int) -> tuple[Ints, Ints]:
    """An order by group and then by falling size, and where each group starts in it."""
    # A positive float's bits sort as it does, so one sort of integers does both.
    order = np.argsort((group << 32) - size.astype(np.float32).view(np.int32))
    return order, np.searchsorted(group[order], np.arange(n_groups + 1))


def pick(order: Ints, starts: Ints, ranks: Ints) -> Ints:
    """For each group, the entries at `ranks` of its order, or -1 past its end."""
    places = starts[:-1, None] + ranks
    return np.append(order, -1)[np.where(places < starts[1:, None], places, len(order))]


def sums_by_value(
    feature: Ints, value: Ints, size: NDArray[np.floating]
) -> tuple[Ints, Ints, NDArray[np.float64]]:
    """The distinct pairs of a feature and a value, such as a token, each with its summed size."""
    from scipy.sparse import coo_array  # slow to import, and a trace never needs it

    shape = (int(feature.max(initial=0)) + 1, int(value.max(initial=0)) + 1)
    summed = coo_array((size.astype(np.float64), (feature, value)), shape=shape).tocsr().tocoo()
    return summed.row.astype(np.int64), summed.col.astype(np.int64), summed.data


class TextProperties:
    """One entry for each row of a cache. The text's distinct tokens are its `types`."""

    def __init__(self, model: LanguageModel, cache: ActivationCache) -> None:
        self._model = model
        self._cache = cache
        self.token: Ints = cache.column("token").numpy()
        self.previous: Ints = cache.column("previous").numpy()
        self.position: Ints = cache.column("position").numpy()
        self.role: Ints = cache.column("role").numpy()
        self.sequence: Ints = np.cumsum(self.position == 1) - 1
        # Every third sequence plays no part in choosing a label, and tests it.
        self.part: Ints = np.where(self.sequence % 3 == 2, HELD_OUT, CHOOSING)
        self.part[(self.role == Role.PREFIX) | self._is_copied()] = UNUSED
        self.types: Ints = np.unique(np.append(self.token, self.previous))

    def __len__(self) -> int:
        return len(self.token)

    @cached_property
    def tokens_by_kind(self) -> dict[str, Ints]:
        """For each kind of label that names tokens, each row's type. It is `len(types)` where it has none."""
        on = np.searchsorted(self.types, self.token)
        after = np.where(self.position > 1, np.searchsorted(self.types, self.previous), len(self.types))
        following = np.where(np.append(self.position[1:] > 1, False), np.roll(on, -1), len(self.types))
        return {"on": on, "after": after, "before": following, "expecting": self._expected(on)}

    @cached_property
    def pairs(self) -> tuple[Ints, Ints]:
        """The distinct pairs of a token and the one before it, and each row's."""
        keys, pair = np.unique((self.previous << 32) + self.token, return_inverse=True)
        return np.column_stack([keys & 0xFFFFFFFF, keys >> 32]), pair

    @cached_property
    def flags(self) -> dict[str, Mask]:
        """For each kind of label that names nothing, the rows where it holds."""
        spellings = list(map(self._model.spelling, self.types.tolist()))

        def running(opening: tuple[bytes, ...], closing: tuple[bytes, ...] = ()) -> Ints:
            steps = [sum(map(text.count, opening)) - sum(map(text.count, closing)) for text in spellings]
            step = np.array(steps)[self.tokens_by_kind["on"]]
            total = step.cumsum()
            return total - (total - step)[self.position == 1][self.sequence]

        return {
            "repeat": self._seen_before(self.token),
            "repeated phrase": self._seen_before(self.pairs[1]),
            "quotes": (running((b'"',)) % 2 == 1) | (running((_OPENING_QUOTE,), (_CLOSING_QUOTE,)) > 0),
            "brackets": running((b"(", b"[", b"{"), (b")", b"]", b"}")) > 0,
        }

    def likest(self, exemplars: Ints, count: int) -> Ints:
        """For each row of token ids, the types whose embeddings are nearest to their mean, nearest first."""
        mean, units = self._likeness
        found = []
        for ids in torch.from_numpy(exemplars).to(self._model.device).split(_FEATURES):
            each = normalize(self._model.embeddings(ids.clamp(min=0).flatten()).float() - mean)
            centres = (each.unflatten(0, ids.shape) * (ids >= 0)[..., None]).sum(1)
            found.append(product(centres, units).topk(min(count, len(units))).indices.cpu())
        return torch.cat(found).numpy()

    def exemplars(self, members: Ints, weights: NDArray[np.floating], count: int) -> Ints:
        """For each row of types, the few whose mean embedding points most nearly as their weighted mean does.

        They are chosen one at a time. A type of -1 is an empty place.
        """
        units = self._likeness[1].cpu()[members]
        is_free = torch.from_numpy(members >= 0)
        wanted = (torch.from_numpy(weights).to(units)[:, None] @ units).mT
        total = torch.zeros_like(units[:, 0])
        rows = np.arange(len(members))
        chosen = []
        for _ in range(count):
            cosines = (normalize(total[:, None] + units, dim=2) @ wanted)[..., 0]
            best = cosines.masked_fill(~is_free, -torch.inf).argmax(1).numpy()
            chosen.append(np.where(is_free[rows, best], members[rows, best], -1))
            total += units[rows, best]
            is_free[rows, best] = False
        return np.stack(chosen, axis=1)

    @cached_property
    def _likeness(self) -> tuple[torch.Tensor, torch.Tensor]:
        """The types' mean embedding, and their unit directions from it."""
        embeddings = self._model.embeddings(torch.from_numpy(self.types).to(self._model.device)).float()
        mean = embeddings.mean(0)
        return mean, normalize(embeddings - mean)

    def _expected(self, on: Ints) -> Ints:
        model = self._model
        common = np.argsort(-np.bincount(on, minlength=len(self.types)), kind="stable")[:_EXPECTED_TOKENS]
        tokens = torch.from_numpy(self.types[common]).to(model.device)
        pieces = (rows for shard in self._cache.last(model.n_layers) for rows in shard.split(_ROWS))
        best = [model.logits_among(x.to(model.device, model.dtype), tokens).argmax(1).cpu() for x in pieces]
        return common[torch.cat(best).numpy()]

    def _is_copied(self) -> Mask:
        """The rows that end a passage which an earlier sequence has too. They would test nothing new."""
        passages = np.column_stack([np.roll(self.token, back) for back in range(_COPIED_TOKENS)])
        _, first, passage = np.unique(passages, axis=0, return_index=True, return_inverse=True)
        return (self.position >= _COPIED_TOKENS) & (self.sequence[first[passage]] != self.sequence)

    def _seen_before(self, values: Ints) -> Mask:
        seen = np.ones(len(self), dtype=bool)
        seen[np.unique((self.sequence << 32) + values, return_index=True)[1]] = False
        return seen
