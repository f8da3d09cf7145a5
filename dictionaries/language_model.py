"""What this package needs from a model."""

from collections.abc import Callable, Iterable
from typing import Protocol

import torch
from jaxtyping import Float, Int
from torch import Tensor

from dictionaries.sites import Site
from dictionaries.storage.manifest import Precision

# Takes the next tokens of a batch of sequences, and gives each site's value there, not centred. A pattern's
# last axes are the head and the keys so far.
SiteReader = Callable[[Int[Tensor, "batch n"]], dict[Site, Float[Tensor, "batch n *width"]]]
# Takes continuations of some contexts, and gives their residuals as means over the contexts.
BranchReader = Callable[[Int[Tensor, "context batch n"]], Float[Tensor, "batch n layer d_model"]]


class LanguageModel(Protocol):
    @property
    def name(self) -> str:
        """What the model can be loaded by."""

    @property
    def revision(self) -> str:
        """Its branch, tag or commit on the hub. It is empty for main."""

    @property
    def fingerprint(self) -> str:
        """A hash of all of its weights, which its float32 and its bfloat16 copies share."""

    @property
    def weights(self) -> tuple[str, ...]:
        """Hashes of all of its weights."""

    @property
    def identity(self) -> str:
        """A hash of its weights, their precision, its settings and its tokens."""

    @property
    def settings(self) -> dict[str, str]:
        """Hashes of all but its weights that decides what it computes, by name."""

    @property
    def signature(self) -> str:
        """A hash of its `fingerprint` and its `settings`, for what is kept across precisions and upgrades."""

    @property
    def sampled_fingerprints(self) -> tuple[str, str]:
        """Hashes of a sample of its weights, as they are and in float16. Only the oldest files need them."""

    @property
    def n_layers(self) -> int: ...

    @property
    def d_model(self) -> int: ...

    @property
    def n_heads(self) -> int: ...

    @property
    def n_neurons(self) -> int: ...

    @property
    def has_post_norms(self) -> bool: ...

    @property
    def scales_writes(self) -> bool:
        """Whether a constant factor stands between a sublayer's module and the stream."""

    @property
    def centred(self) -> bool:
        """Whether the model is blind to a residual's mean over d_model."""

    @property
    def learned_positions(self) -> bool:
        """Whether it adds a vector for each position to the stream, which rotary models do not."""

    @property
    def context(self) -> int:
        """The most positions that it takes."""

    @property
    def bos(self) -> int: ...

    @property
    def text_starts_with_bos(self) -> bool:
        """Whether a prompt of plain text gets BOS first. A corpus starts its sequences in the same way."""

    @property
    def n_tokens(self) -> int:
        """Token ids below this stand for text."""

    @property
    def device(self) -> torch.device: ...

    @property
    def dtype(self) -> torch.dtype:
        """Of its residuals, which is never half precision."""

    def encode(self, text: str) -> list[int]:
        """Token ids, without BOS."""

    def spelling(self, token: int) -> bytes: ...

    def in_precision(self, precision: Precision) -> "LanguageModel":
        """The same model for forward passes alone, with its large matrix products in that precision."""

    def reader(self, length: int, sites: Iterable[Site]) -> SiteReader:
        """A fresh reader for a batch of sequences of at most `length` tokens."""

    def width(self, site: Site) -> int:
        """How many numbers a token has there. A pattern has that many for each key."""

    def written(self, site: Site, directions: Float[Tensor, "n width"]) -> Float[Tensor, "n d_model"]:
        """Directions at an output site as they reach the stream, but for a post-norm's denominator."""

    def run_with(
        self, site: Site, value: Float[Tensor, "batch n-1 width"], x: Float[Tensor, "batch n d_model"]
    ) -> Float[Tensor, "batch n d_model"]:
        """x_L of whole sequences, if `x` enters the site's block and the site has `value` after the sink."""

    def branching(self, contexts: Int[Tensor, "context length"], n: int) -> BranchReader:
        """A reader for any number of continuations, of `n` tokens each."""

    def embeddings(self, tokens: Int[Tensor, "n"]) -> Float[Tensor, "n d_model"]: ...

    def unembeddings(self, tokens: Int[Tensor, "n"]) -> Float[Tensor, "n d_model"]:
        """The directions in x_L that raise these tokens' logits above the mean logit."""

    def logits(self, last: Float[Tensor, "... d_model"]) -> Float[Tensor, "... vocabulary"]:
        """Next-token logits from x_L."""

    def logits_among(
        self, last: Float[Tensor, "n d_model"], tokens: Int[Tensor, "token"]
    ) -> Float[Tensor, "n token"]:
        """The logits of these tokens alone, before any soft cap."""

    def direct_logits(self, directions: Float[Tensor, "n d_model"]) -> Float[Tensor, "n vocabulary"]:
        """What directions add to the logits through the final norm, if its denominator is 1."""
