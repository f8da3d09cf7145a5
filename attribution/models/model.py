"""A loaded model: its layers, its vocabulary and its identity."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from jaxtyping import Float
from torch import Tensor

from attribution.models.forward import CachedReader, each_block
from attribution.models.layers import Transformer
from attribution.models.vocabulary import Vocabulary


@dataclass(frozen=True)
class Model:
    """Also what `dictionaries` trains on: it satisfies that package's `LanguageModel`."""

    name: str  # a hub name or an absolute path; empty for an object that was never saved
    fingerprint: str
    transformer: Transformer
    vocabulary: Vocabulary
    context: int  # the most positions that the model takes

    @property
    def n_layers(self) -> int:
        return len(self.transformer.blocks)

    @property
    def n_heads(self) -> int:
        return self.transformer.blocks[0].attention.n_heads

    @property
    def d_model(self) -> int:
        return self.transformer.token_embedding.shape[1]

    @property
    def centred(self) -> bool:
        return self.transformer.final_norm.centres

    @property
    def device(self) -> torch.device:
        return self.transformer.token_embedding.device

    @property
    def dtype(self) -> torch.dtype:
        return self.transformer.token_embedding.dtype

    @property
    def bos(self) -> int:
        return self.vocabulary.bos

    @property
    def n_tokens(self) -> int:
        return self.vocabulary.n_spelled

    @cached_property
    def mean_unembedding(self) -> Float[Tensor, "d_model"]:
        return self.transformer.unembedding.weight.mean(1)

    def encode(self, text: str) -> list[int]:
        return self.vocabulary.encode(text)

    def spelling(self, token: int) -> bytes:
        return self.vocabulary.bytes_of(token)

    def reader(self, batch: int, length: int) -> CachedReader:
        return CachedReader(self.transformer, batch, length)

    def logits(self, last: Float[Tensor, "... d_model"]) -> Float[Tensor, "... vocabulary"]:
        return self.transformer.logits(last)

    def direct_logits(self, directions: Float[Tensor, "n d_model"]) -> Float[Tensor, "n vocabulary"]:
        return self.transformer.final_norm.linear(directions) @ self.transformer.unembedding.weight

    def run_from(self, layer: int, x: Float[Tensor, "... n d_model"]) -> Float[Tensor, "... n d_model"]:
        for done in each_block(self.transformer, x, layer):
            x = done.output
        return x

    def prompt_ids(self, prompt: str | Sequence[int]) -> list[int]:
        """The prompt's token ids behind exactly one BOS."""
        ids = self.encode(prompt) if isinstance(prompt, str) else [int(token) for token in prompt]
        ids = [self.vocabulary.checked(token) for token in ids]
        while ids and ids[0] == self.bos:
            del ids[0]
        if not ids:
            raise ValueError("the prompt is empty: give at least one token besides BOS")
        if len(ids) >= self.context:
            raise ValueError(
                f"the prompt has {len(ids) + 1} tokens with BOS, and {self.name or 'the model'} takes "
                f"at most {self.context}: shorten it"
            )
        return [self.bos, *ids]
