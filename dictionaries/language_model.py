"""What this package needs from a model."""

from collections.abc import Callable
from typing import Protocol

import torch
from jaxtyping import Float, Int
from torch import Tensor

# Takes the next tokens of a batch of sequences, and gives their residuals x_1..x_L, not centred.
ResidualReader = Callable[[Int[Tensor, "batch n"]], Float[Tensor, "batch n layer d_model"]]


class LanguageModel(Protocol):
    @property
    def name(self) -> str:
        """What the model can be loaded by."""

    @property
    def fingerprint(self) -> str:
        """A hash of its weights."""

    @property
    def float16_fingerprint(self) -> str:
        """The hash that they would have after a cast to float16."""

    @property
    def n_layers(self) -> int: ...

    @property
    def d_model(self) -> int: ...

    @property
    def centred(self) -> bool:
        """Whether the model is blind to a residual's mean over d_model."""

    @property
    def context(self) -> int:
        """The most positions that it takes."""

    @property
    def bos(self) -> int: ...

    @property
    def n_tokens(self) -> int:
        """Token ids below this stand for text."""

    @property
    def device(self) -> torch.device: ...

    def encode(self, text: str) -> list[int]:
        """Token ids, without BOS."""

    def spelling(self, token: int) -> bytes: ...

    def reader(self, batch: int, length: int) -> ResidualReader:
        """A fresh reader for `batch` sequences of at most `length` tokens."""

    def logits(self, last: Float[Tensor, "... d_model"]) -> Float[Tensor, "... vocabulary"]:
        """Next-token logits from x_L."""

    def direct_logits(self, directions: Float[Tensor, "n d_model"]) -> Float[Tensor, "n vocabulary"]:
        """What directions add to the logits through the final norm, if its denominator is 1."""

    def run_from(self, layer: int, x: Float[Tensor, "batch n d_model"]) -> Float[Tensor, "batch n d_model"]:
        """x_L of whole sequences, with `x` in place of x_layer."""
