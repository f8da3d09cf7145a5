"""The features born in one layer of an SAE, a transcoder or a crosscoder, as a `Layer`."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Float, Int
from sae_lens import SAE
from torch import Tensor

from dictionaries.architectures.crosscoder import Crosscoder, pair
from dictionaries.coders import HeadMix
from dictionaries.layers import Layer, centre

_SAE_LENS_NORM_EPS = 1e-5


@dataclass(frozen=True)
class SaeLayer:
    layer: int
    sae: SAE
    centred: bool  # it was trained on residuals less their mean over d_model

    @property
    def width(self) -> int:
        return self.sae.cfg.d_sae

    @property
    def reach(self) -> range:
        return range(self.layer, self.layer + 1)

    @property
    def has_encoder(self) -> bool:
        return hasattr(self.sae, "b_enc") or self.sae.cfg.architecture() == "gated"

    def encode(self, x: Float[Tensor, "n d_model"]) -> Float[Tensor, "n width"]:
        return self.sae.encode(self.input(x))

    def input(self, x: Float[Tensor, "n d_model"]) -> Float[Tensor, "n d_model"]:
        return centre(x) if self.centred else x

    def decoder(self, features: Int[Tensor, "..."], layer: int) -> Float[Tensor, "... d_model"]:
        rows = self.sae.W_dec[features]
        return torch.nn.functional.normalize(rows, dim=-1) if self._rescaled else rows

    def scale(self, x: Float[Tensor, "n d_model"]) -> Float[Tensor, "n"] | None:
        match self.sae.cfg.normalize_activations:
            case "layer_norm":
                return x.std(-1)
            case "constant_norm_rescale":
                return self.input(x).norm(dim=-1) / x.shape[-1] ** 0.5
        return None

    def bias(self, x: Float[Tensor, "n d_model"]) -> Float[Tensor, "1_or_n d_model"]:
        cfg, scale = self.sae.cfg, self.scale(x)
        bias = self.sae.b_dec[None] * (cfg.apply_b_dec_to_input or cfg.architecture() != "matching_pursuit")
        if scale is None:
            return bias
        return scale[:, None] * bias + self.input(x).mean(-1, keepdim=True) * self._layer_normed

    def encoder(
        self, features: Int[Tensor, "n"], x: Float[Tensor, "n d_model"]
    ) -> tuple[Float[Tensor, "n d_model"], Float[Tensor, "n"]]:
        sae, rows = self.sae, self.sae.W_enc.T[features]
        if sae.cfg.architecture() == "gated":
            rows, offsets = rows * sae.r_mag[features, None].exp(), sae.b_mag[features]
        elif self.has_encoder:
            offsets = sae.b_enc[features]
        else:
            raise ValueError(
                f"the {sae.cfg.architecture()} SAE of layer {self.layer} has no linear encoder to read by: "
                "use the decoder reading"
            )
        if sae.cfg.apply_b_dec_to_input:
            offsets = offsets - rows @ sae.b_dec
        if self._rescaled:
            norms = sae.W_dec[features].norm(dim=-1)
            rows, offsets = rows * norms[:, None], offsets * norms
        if (scale := self.scale(x)) is not None:
            rows = rows / (scale[:, None] + _SAE_LENS_NORM_EPS * self._layer_normed)
        return centre(rows) if self.centred or self._layer_normed else rows, offsets

    def skipping(self, x: Float[Tensor, "... d_in"]) -> Float[Tensor, "d_in d_out"] | None:
        if not hasattr(self.sae, "W_skip"):
            return None
        return centre(self.sae.W_skip).T if self.centred else self.sae.W_skip.T

    @property
    def mix(self) -> HeadMix | None:
        return HeadMix(self.sae.head_mix, self.sae.cfg.k) if hasattr(self.sae, "head_mix") else None

    @property
    def _rescaled(self) -> bool:
        return getattr(self.sae.cfg, "rescale_acts_by_decoder_norm", False)

    @property
    def _layer_normed(self) -> bool:
        return self.sae.cfg.normalize_activations == "layer_norm"


@dataclass(frozen=True)
class CrosscoderLayer:
    layer: int
    sae: Crosscoder
    centred: bool
    has_encoder = True

    @property
    def width(self) -> int:
        return self.sae.b_enc.shape[1]

    @property
    def reach(self) -> range:
        return range(self.layer, self.sae.cfg.n_layers + 1)

    def encode(self, x: Float[Tensor, "n d_model"]) -> Float[Tensor, "n width"]:
        return self.sae.encode_layer(self.layer - 1, centre(x) if self.centred else x)

    def decoder(self, features: Int[Tensor, "..."], layer: int) -> Float[Tensor, "... d_model"]:
        return self.sae.W_dec[pair(self.layer - 1, layer - 1)][features]

    def scale(self, x: Float[Tensor, "n d_model"]) -> None:
        return None

    def bias(self, x: Float[Tensor, "n d_model"]) -> Float[Tensor, "1 d_model"]:
        return self.sae.b_dec[self.layer - 1, None]

    def encoder(
        self, features: Int[Tensor, "n"], x: Float[Tensor, "n d_model"]
    ) -> tuple[Float[Tensor, "n d_model"], Float[Tensor, "n"]]:
        i = self.layer - 1
        rows = self.sae.W_enc[i].T[features]
        return centre(rows) if self.centred else rows, self.sae.b_enc[i, features] - rows @ self.sae.b_dec[i]


def own_layers(saes: list[SAE], layers: Sequence[int], centred: bool) -> dict[int, Layer]:
    """For what qktrace trains: one crosscoder, or an SAE for each of the layers."""
    if saes and isinstance(only := saes[0], Crosscoder):
        return {layer: CrosscoderLayer(layer, only, centred) for layer in layers}
    return {layer: SaeLayer(layer, sae, centred) for layer, sae in zip(layers, saes, strict=True)}
