"""Attention, a tile of queries at a time. No position x position matrix is ever held whole.

The tiles depend on the prompt's length alone, so a pattern that is worked out again has the same bits.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from jaxtyping import Float
from torch import Tensor

from attribution.models.layers import Attention, soft_capped

TILE_QUERIES = 128


@dataclass(frozen=True)
class HeadInputs:
    """What each query head sees. The queries are the last positions of the keys, which may be cached."""

    query: Float[Tensor, "... head query d_head"]  # after any QK-norm and rotation, as is `key`
    key: Float[Tensor, "... head key d_head"]
    value: Float[Tensor, "... head key d_head"]
    unnormed: Mapping[str, Float[Tensor, "... query head d_head"]] = field(default_factory=dict)  # by side

    def behind(self, past: "HeadInputs", n: int) -> "HeadInputs":
        """With the keys and values of `past`'s first `n` positions before its own."""
        key, value = (
            torch.cat([old[..., :n, :].expand(*new.shape[:-2], -1, -1), new], dim=-2) if n else new
            for old, new in ((past.key, self.key), (past.value, self.value))
        )
        return HeadInputs(self.query, key, value)


@dataclass(frozen=True)
class Tile:
    """Some queries, and the keys that any of them sees."""

    attention: Attention
    heads: HeadInputs
    queries: slice
    keys: slice

    def scores(self) -> Float[Tensor, "... head query key"]:
        """Before the soft cap and the mask."""
        query, key = self.heads.query[..., self.queries, :], self.heads.key[..., self.keys, :]
        return (query @ key.mT).mul_(self.attention.scale)

    def masked(self, scores: Float[Tensor, "... query key"]) -> Float[Tensor, "... query key"]:
        """In place. The mask is -inf, because Pythia's scores pass any finite stand-in."""
        cached = self.heads.key.shape[-2] - self.heads.query.shape[-2]
        own = cached + self.queries.start - self.keys.start  # the column of the first query's own key
        n_queries, window = scores.shape[-2], self.attention.window
        square = torch.ones(n_queries, n_queries, dtype=torch.bool, device=scores.device)
        scores[..., own:].masked_fill_(square.triu(1), -torch.inf)
        if window is not None:
            scores[..., :n_queries].masked_fill_(square.tril(own - window), -torch.inf)
        return scores

    def pattern(self) -> Float[Tensor, "... head query key"]:
        return self.masked(soft_capped(self.scores(), self.attention.soft_cap)).softmax(-1)


def tiles(attention: Attention, heads: HeadInputs) -> list[Tile]:
    n_queries, n_keys = heads.query.shape[-2], heads.key.shape[-2]
    cached, found = n_keys - n_queries, []
    for start in range(0, n_queries, TILE_QUERIES):
        stop = min(start + TILE_QUERIES, n_queries)
        first_key = max(0, cached + start + 1 - (attention.window or n_keys))
        found.append(Tile(attention, heads, slice(start, stop), slice(first_key, cached + stop)))
    return found


def attend(attention: Attention, heads: HeadInputs) -> Float[Tensor, "... query head d_head"]:
    """Each head's mix of values."""
    mixed = (tile.pattern() @ heads.value[..., tile.keys, :] for tile in tiles(attention, heads))
    return torch.cat([part.transpose(-2, -3) for part in mixed], dim=-3)
