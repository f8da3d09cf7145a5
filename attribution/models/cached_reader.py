"""Running sequences a piece at a time, as sampling does."""

import torch
from jaxtyping import Float, Int
from torch import Tensor

from attribution.models.sites import SublayerPass
from attribution.models.sublayers.patterns import HeadInputs
from attribution.models.transformer import Transformer
from dictionaries.sites import Site


class CachedReader:
    """Reads a batch of sequences piece by piece, keeping the keys and values of what it has read."""

    def __init__(self, transformer: Transformer, batch: int, length: int, sites: list[Site]) -> None:
        self._transformer = transformer
        self._length = length
        self._sites = sites
        self._read = 0
        shape = transformer.blocks.shape
        self._cache = [
            transformer.final_norm.weight.new_empty(2, batch, shape.n_heads, length, shape.d_head)
            for _ in range(len(transformer.blocks))
        ]

    def __call__(self, tokens: Int[Tensor, "batch n"]) -> dict[Site, Float[Tensor, "batch n *width"]]:
        """The sites' values at the next `n` tokens."""
        start = self._read
        self._read += tokens.shape[1]
        positions = torch.arange(start, self._read, device=tokens.device)
        x = self._transformer.embed(tokens, positions)
        values_at = {}
        for layer, (block, cache) in enumerate(zip(self._transformer.blocks, self._cache, strict=True)):
            new = block.attention.head_inputs(x, positions, self._length)
            keys, values = cache[:, :, :, : self._read]
            keys[:, :, start:] = new.key
            values[:, :, start:] = new.value
            done = block.forward(x, HeadInputs(new.query, keys, values))
            x = done.output
            for site in (site for site in self._sites if site.block == layer):
                values_at[site] = SublayerPass.of(block, done, site.sublayer.kind).value(site.place)
        return values_at | {site: x for site in self._sites if site.block == len(self._cache)}
