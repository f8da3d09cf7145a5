"""Running sequences a piece at a time, as sampling does."""

import torch
from jaxtyping import Float, Int
from torch import Tensor

from attribution.models.sites import SublayerPass
from attribution.models.sublayers.patterns import HeadInputs
from attribution.models.transformer import Transformer
from dictionaries.corpus.layout import Layout


class CachedReader:
    """Reads a batch of sequences piece by piece, keeping the keys and values of what it has read."""

    def __init__(
        self, transformer: Transformer, batch: int, length: int, layout: Layout | None = None
    ) -> None:
        self._transformer = transformer
        self._length = length
        self._layout = layout
        self._read = 0
        shape = transformer.blocks.shape
        self._cache = [
            transformer.final_norm.weight.new_empty(2, batch, shape.n_heads, length, shape.d_head)
            for _ in range(len(transformer.blocks))
        ]

    def __call__(self, tokens: Int[Tensor, "batch n"]) -> Float[Tensor, "batch n layer d_model"]:
        """The residuals x_1..x_L of the next `n` tokens, or with a layout its columns and x_L."""
        start = self._read
        self._read += tokens.shape[1]
        positions = torch.arange(start, self._read, device=tokens.device)
        x = self._transformer.embed(tokens, positions)
        residuals = []
        for layer, (block, cache) in enumerate(zip(self._transformer.blocks, self._cache, strict=True)):
            new = block.attention.head_inputs(x, positions, self._length)
            keys, values = cache[:, :, :, : self._read]
            keys[:, :, start:] = new.key
            values[:, :, start:] = new.value
            done = block.forward(x, HeadInputs(new.query, keys, values))
            x = done.output
            if (layout := self._layout) is None:
                residuals.append(x[:, :, None])
                continue
            for site in (site for site in layout.widths if site.sublayer.block == layer):
                value = SublayerPass.of(block, done, site.sublayer.kind).value(site.place)
                residuals.append(layout.pack(site, value))
        return torch.cat(residuals if self._layout is None else [*residuals, x[:, :, None]], dim=2)
