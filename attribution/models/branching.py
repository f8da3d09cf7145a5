"""Running many short continuations of a few contexts, whose keys and values are worked out once."""

import torch
from jaxtyping import Float, Int
from torch import Tensor

from attribution.models.transformer import Transformer


class BranchingReader:
    """Reads continuations of `n` tokens after each of the contexts."""

    def __init__(self, transformer: Transformer, contexts: Int[Tensor, "context length"], n: int) -> None:
        self._transformer = transformer
        self._start = contexts.shape[1]
        self._length = self._start + n
        self._past = []
        positions = torch.arange(self._start, device=contexts.device)
        x = transformer.embed(contexts[:, None], positions)
        for block in transformer.blocks:
            self._past.append(block.attention.head_inputs(x, positions, self._length))
            x = block.forward(x, self._past[-1]).output

    def __call__(self, tokens: Int[Tensor, "context batch n"]) -> Float[Tensor, "batch n layer d_model"]:
        """The continuations' residuals x_1..x_L, averaged over the contexts."""
        positions = torch.arange(self._start, self._length, device=tokens.device)
        x = self._transformer.embed(tokens, positions)
        means = []
        for block, past in zip(self._transformer.blocks, self._past, strict=True):
            heads = block.attention.head_inputs(x, positions, self._length).behind(past, self._start)
            x = block.forward(x, heads).output
            means.append(x.mean(0))
        return torch.stack(means, dim=2)
