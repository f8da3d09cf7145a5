"""The tokens that each feature fires on most, from which its label is made."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Float, Int
from sae_lens import SAE
from torch import Tensor
from tqdm.auto import tqdm

from dictionaries.cache import ResidualCache

N_TOP_TOKENS = 5
_CHUNK = 2048


@dataclass(frozen=True)
class TopTokens:
    tokens: Int[Tensor, "d_sae top"]  # strongest first
    shares: Float[Tensor, "d_sae top"]  # of the feature's total activation; zero where there is no token


def find_top_tokens(saes: Sequence[SAE], cache: ResidualCache, bar: tqdm) -> list[TopTokens]:
    """Goes through the cache token by token, so that only one token's totals are ever incomplete."""
    shape, device = (len(saes), saes[0].cfg.d_sae), saes[0].device
    best = torch.zeros(*shape, N_TOP_TOKENS, device=device)
    best_tokens = torch.zeros_like(best, dtype=torch.long)
    total, carried = torch.zeros(2, *shape, device=device)
    ordered, rows = cache.tokens.sort(stable=True)
    for start in range(0, len(rows), _CHUNK):
        end = start + _CHUNK
        tokens, group = (x.to(device) for x in ordered[start:end].unique_consecutive(return_inverse=True))
        unfinished = end < len(rows) and ordered[end] == ordered[end - 1]
        for i, (sae, x) in enumerate(zip(saes, cache.read(rows[start:end], device), strict=True)):
            sums = total.new_zeros(len(tokens), shape[1]).index_add_(0, group, sae.encode(x))
            total[i] += sums.sum(0)
            sums[0] += carried[i]
            carried[i] = sums[-1] if unfinished else 0
            sums[-1] -= carried[i]
            best[i], chosen = torch.cat([best[i], sums.T], dim=1).topk(N_TOP_TOKENS)
            best_tokens[i] = torch.cat([best_tokens[i], tokens.expand(shape[1], -1)], dim=1).gather(1, chosen)
        bar.update(len(group))
    shares = best / total.clamp(min=torch.finfo().tiny)[..., None]
    return [TopTokens(*layer) for layer in zip(best_tokens.cpu(), shares.cpu(), strict=True)]
