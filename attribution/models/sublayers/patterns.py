"""Attention patterns, a tile of queries at a time. No position x position matrix is ever held whole.

The tiles depend on the prompt's length alone, so a pattern that is worked out again has the same bits.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

TILE_QUERIES = 128


def soft_capped(x: Tensor, cap: float | None) -> Tensor:
    return x if cap is None else (x / cap).tanh() * cap


@dataclass(frozen=True)
class Scoring:
    """From queries and keys to attention. Its tensors broadcast against head x query x key."""

    scale: float
    window: int | None = None
    soft_cap: float | None = None
    slopes: Tensor | None = None
    sink_logits: Tensor | None = None

    def softmax(
        self, scores: Float[Tensor, "... key"], log: bool = False, with_sink: bool = False
    ) -> Float[Tensor, "... key"]:
        """The attention, or its logarithm, from scores that are -inf where a key is hidden.

        `with_sink`, a learned sink stands after the keys.
        """
        if self.soft_cap is not None:
            scores = soft_capped(scores, self.soft_cap).where(scores.isfinite(), -torch.inf)
        n_keys = scores.shape[-1]
        if self.sink_logits is not None:
            scores = torch.cat([scores, self.sink_logits.expand_as(scores[..., :1])], dim=-1)
        found = scores.log_softmax(-1) if log else scores.softmax(-1)
        return found if with_sink or self.sink_logits is None else found[..., :n_keys]


@dataclass(frozen=True)
class HeadInputs:
    """What each query head sees. The queries are the last positions of the keys, which may be cached."""

    query: Float[Tensor, "... head query d_head"]  # after any QK-norm and rotation, as is `key`
    key: Float[Tensor, "... head key d_head"]
    value: Float[Tensor, "... head key d_head"]
    # The inputs of the QK-norms, by side.
    unnormed: Mapping[str, Float[Tensor, "... query head d_head"]] = field(default_factory=dict)

    def query_at(self, position: int) -> Float[Tensor, "... head 1 d_head"]:
        return self.query.narrow(-2, position - self.key.shape[-2], 1)

    def with_side(self, side: str, value: Tensor) -> "HeadInputs":
        changed: dict[str, Any] = {side: value}
        return replace(self, **changed)

    def behind(self, past: "HeadInputs", n: int) -> "HeadInputs":
        """Puts the keys and values of `past`'s first `n` positions before its own."""

        def joined(old: Tensor, new: Tensor) -> Tensor:
            return torch.cat([old[..., :n, :].expand(*new.shape[:-2], -1, -1), new], dim=-2)

        return HeadInputs(self.query, joined(past.key, self.key), joined(past.value, self.value))


@dataclass(frozen=True)
class Tile:
    """Some queries, and the keys that any of them sees."""

    heads: HeadInputs
    queries: slice
    keys: slice
    scoring: Scoring

    @property
    def _diagonal(self) -> int:
        """The column of the first query's own key."""
        return self.heads.key.shape[-2] - self.heads.query.shape[-2] + self.queries.start - self.keys.start

    def scores(self) -> Float[Tensor, "... head query key"]:
        """`scale * q . k` and any bias for the distance, before the soft cap and the mask."""
        query = self.heads.query[..., self.queries, :]
        key = self.heads.key[..., self.keys, :]
        scores = (query @ key.mT).mul_(self.scoring.scale)
        if self.scoring.slopes is None:
            return scores
        rows, columns = (torch.arange(n, device=scores.device) for n in scores.shape[-2:])
        return scores.sub_(self.scoring.slopes * (self._diagonal + rows[:, None] - columns))

    def masked(self, scores: Float[Tensor, "... query key"]) -> Float[Tensor, "... query key"]:
        """Hides the keys that a query cannot see, in place. Pythia's scores pass any mask but -inf."""
        diagonal = self._diagonal
        n_queries = scores.shape[-2]
        square = torch.ones(n_queries, n_queries, dtype=torch.bool, device=scores.device)
        scores[..., diagonal:].masked_fill_(square.triu(1), -torch.inf)
        if (window := self.scoring.window) is not None:
            scores[..., :n_queries].masked_fill_(square.tril(diagonal - window), -torch.inf)
        return scores

    def pattern(self) -> Float[Tensor, "... head query key"]:
        return self.scoring.softmax(self.masked(self.scores()))


def tiles(heads: HeadInputs, scoring: Scoring) -> list[Tile]:
    n_queries = heads.query.shape[-2]
    n_keys = heads.key.shape[-2]
    cached = n_keys - n_queries
    found = []
    for start in range(0, n_queries, TILE_QUERIES):
        stop = min(start + TILE_QUERIES, n_queries)
        first_key = max(0, cached + start + 1 - (scoring.window or n_keys))
        found.append(Tile(heads, slice(start, stop), slice(first_key, cached + stop), scoring))
    return found
