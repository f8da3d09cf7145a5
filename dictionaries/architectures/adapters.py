"""sae_lens's objects as `Dictionary`s: its SAEs and transcoders, and our crosscoder."""

import re
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from jaxtyping import Float, Int
from sae_lens import SAE
from torch import Tensor
from torch.overrides import TorchFunctionMode

from dictionaries.architectures.crosscoder import Crosscoder, pair
from dictionaries.dictionary import Dictionary, HeadMix, centre
from dictionaries.products import times

_SAE_LENS_NORM_EPS = 1e-5
_MATRICES = ("W_enc", "W_dec")
# The architectures whose encoders use their matrix in one product, and for nothing else.
_ONE_PRODUCT = re.compile(r"standard|jumprelu|(abs)?topk|.*transcoder")


def keep_matrices_in(sae: SAE, dtype: torch.dtype) -> SAE:
    """Rounds its two large matrices to half precision, if that is the `dtype`. All else stays as it is."""
    is_rescaled = getattr(sae.cfg, "rescale_acts_by_decoder_norm", False)
    if dtype.itemsize == 2 and _ONE_PRODUCT.fullmatch(sae.cfg.architecture()) and not is_rescaled:
        for name in _MATRICES:
            setattr(sae, name, torch.nn.Parameter(getattr(sae, name).to(dtype), requires_grad=False))
    return sae


def _move(sae: SAE, device: torch.device, dtype: torch.dtype) -> None:
    """Brings it to the engine's device and precision, but for any matrices in half precision."""
    if sae.W_dec.dtype.itemsize > 2:
        sae.to(device=device, dtype=dtype)
        return
    sae.to(device=device)
    for name, weight in sae.named_parameters():
        if name not in _MATRICES:
            weight.data = weight.data.to(dtype)
    sae.dtype = dtype  # which sae_lens casts its input to


class _FullPrecision(TorchFunctionMode):
    """Lets sae_lens's own `encode` multiply by a matrix in half precision, without rounding its input."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        return times(*args) if function is Tensor.matmul else function(*args, **(kwargs or {}))


@dataclass(frozen=True, eq=False)
class SaeDictionary(Dictionary):
    """Any of sae_lens's SAEs or transcoders."""

    sae: SAE
    centred: bool  # it was trained on inputs less their mean over d_model

    @property
    def width(self) -> int:
        return self.sae.cfg.d_sae

    @property
    def has_encoder(self) -> bool:
        return hasattr(self.sae, "b_enc") or self.sae.cfg.architecture() == "gated"

    def encode(self, x: Float[Tensor, "n d_model"]) -> Float[Tensor, "n width"]:
        with _FullPrecision() if self.sae.W_dec.dtype != self._dtype else nullcontext():
            return self.sae.encode(self._centred(x))

    def decoder(self, features: Int[Tensor, "..."], layer: int) -> Float[Tensor, "... d_model"]:
        rows = self.sae.W_dec[features].to(self._dtype)
        return torch.nn.functional.normalize(rows, dim=-1) if self._rescaled else rows

    def scale(self, x: Float[Tensor, "n d_model"]) -> Float[Tensor, "n"] | None:
        match self.sae.cfg.normalize_activations:
            case "layer_norm":
                return x.std(-1)
            case "constant_norm_rescale":
                return self._centred(x).norm(dim=-1) / x.shape[-1] ** 0.5
        return None

    def bias(self, x: Float[Tensor, "n d_model"]) -> Float[Tensor, "1_or_n d_model"]:
        cfg, scale = self.sae.cfg, self.scale(x)
        bias = self.sae.b_dec[None] * (cfg.apply_b_dec_to_input or cfg.architecture() != "matching_pursuit")
        if scale is None:
            return bias
        return scale[:, None] * bias + self._centred(x).mean(-1, keepdim=True) * self._layer_normed

    def encoder(
        self, features: Int[Tensor, "n"], x: Float[Tensor, "n d_model"]
    ) -> tuple[Float[Tensor, "n d_model"], Float[Tensor, "n"]]:
        sae = self.sae
        rows = sae.W_enc.T[features].to(self._dtype)
        if sae.cfg.architecture() == "gated":
            rows, offsets = rows * sae.r_mag[features, None].exp(), sae.b_mag[features]
        elif self.has_encoder:
            offsets = sae.b_enc[features]
        else:
            return super().encoder(features, x)
        if sae.cfg.apply_b_dec_to_input:
            offsets = offsets - rows @ sae.b_dec
        if self._rescaled:
            norms = sae.W_dec[features].norm(dim=-1)
            rows, offsets = rows * norms[:, None], offsets * norms
        if (scale := self.scale(x)) is not None:
            rows = rows / (scale[:, None] + _SAE_LENS_NORM_EPS * self._layer_normed)
        return centre(rows) if self.centred or self._layer_normed else rows, offsets

    def skip_matrix(self, x: Float[Tensor, "... d_in"]) -> Float[Tensor, "d_in d_out"] | None:
        if not hasattr(self.sae, "W_skip"):
            return None
        return centre(self.sae.W_skip).T if self.centred else self.sae.W_skip.T

    @property
    def mix(self) -> HeadMix | None:
        return HeadMix(self.sae.head_mix, self.sae.cfg.k) if hasattr(self.sae, "head_mix") else None

    def placed(self, device: torch.device, dtype: torch.dtype, centres: bool) -> Self:
        """TransformerLens does not centre a model with RMSNorm, even when it is asked to."""
        _move(self.sae, device, dtype)
        return replace(self, centred=self.centred and centres)

    def _centred(self, x: Float[Tensor, "n d_model"]) -> Float[Tensor, "n d_model"]:
        return centre(x) if self.centred else x

    @property
    def _dtype(self) -> torch.dtype:
        return self.sae.b_dec.dtype

    @property
    def _rescaled(self) -> bool:
        return getattr(self.sae.cfg, "rescale_acts_by_decoder_norm", False)

    @property
    def _layer_normed(self) -> bool:
        return self.sae.cfg.normalize_activations == "layer_norm"


@dataclass(frozen=True, eq=False)
class CrosscoderDictionary(SaeDictionary):
    """The features that are born in one layer of a crosscoder."""

    sae: Crosscoder

    @property
    def width(self) -> int:
        return self.sae.b_enc.shape[1]

    @property
    def reach(self) -> range:
        return range(self.layer, self.sae.cfg.n_layers + 1)

    def encode(self, x: Float[Tensor, "n d_model"]) -> Float[Tensor, "n width"]:
        return self.sae.encode_layer(self.layer - 1, self._centred(x))

    def decoder(self, features: Int[Tensor, "..."], layer: int) -> Float[Tensor, "... d_model"]:
        return self.sae.W_dec[pair(self.layer - 1, layer - 1)][features]

    def final_direction(self, features: Int[Tensor, "n"]) -> Float[Tensor, "n d_model"]:
        """Each decoder is of a whole residual, so they do not add up. The last unfaded one is used."""
        directions = first = self.decoder(features, self.layer)
        for later in (self.decoder(features, layer) for layer in self.reach[1:]):
            directions = later.where((later.norm(dim=1) >= first.norm(dim=1) / 2)[:, None], directions)
        return directions

    def bias(self, x: Float[Tensor, "n d_model"]) -> Float[Tensor, "1 d_model"]:
        return self.sae.b_dec[self.layer - 1, None]

    def encoder(
        self, features: Int[Tensor, "n"], x: Float[Tensor, "n d_model"]
    ) -> tuple[Float[Tensor, "n d_model"], Float[Tensor, "n"]]:
        i = self.layer - 1
        rows = self.sae.W_enc[i].T[features]
        return centre(rows) if self.centred else rows, self.sae.b_enc[i, features] - rows @ self.sae.b_dec[i]
