"""Running sequences a piece at a time, as sampling does."""

import torch
from jaxtyping import Float, Int
from torch import Tensor

from attribution.models.sublayers.tiles import HeadInputs
from attribution.models.transformer import Transformer


class CachedReader:
    """Reads a batch of sequences piece by piece, keeping the keys and values of what it has read."""

    def __init__(self, transformer: Transformer, batch: int, length: int, mlp_inputs: bool = False) -> None:
        self._transformer = transformer
        self._length = length
        self._mlp_inputs = mlp_inputs
        self._read = 0
        shape = transformer.blocks.shape
        self._cache = [
            transformer.final_norm.weight.new_empty(2, batch, shape.n_heads, length, shape.d_head)
            for _ in range(len(transformer.blocks))
        ]

    def __call__(self, tokens: Int[Tensor, "batch n"]) -> Float[Tensor, "batch n layer d_model"]:
        """The residuals x_1..x_L of the next `n` tokens, or with `mlp_inputs` each MLP's input and x_L."""
        start = self._read
        self._read += tokens.shape[1]
        positions = torch.arange(start, self._read, device=tokens.device)
        x = self._transformer.embed(tokens, positions)
        residuals = []
        for block, cache in zip(self._transformer.blocks, self._cache, strict=True):
            new = block.attention.head_inputs(x, positions, self._length)
            keys, values = cache[:, :, :, : self._read]
            keys[:, :, start:] = new.key
            values[:, :, start:] = new.value
            done = block.forward(x, HeadInputs(new.query, keys, values))
            x = done.output
            residuals.append(done.mlp.input if self._mlp_inputs else x)
        return torch.stack([*residuals, x] if self._mlp_inputs else residuals, dim=2)
