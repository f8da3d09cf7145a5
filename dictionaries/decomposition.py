"""Residuals as exact sums of components: all that the engine asks of any kind of dictionary."""

from dataclasses import dataclass

import torch
from jaxtyping import Float, Int
from sae_lens import SAE
from torch import Tensor


@dataclass(frozen=True)
class Decomposition:
    """`x[p] = sum_i activation_i * decoder[row_i] + bias + error[p]`, over the i with `position_i = p`."""

    position: Int[Tensor, "active"]  # ascending
    row: Int[Tensor, "active"]
    activation: Float[Tensor, "active"]
    feature: Int[Tensor, "row"]  # each feature that is active anywhere has one row
    decoder: Float[Tensor, "row d_model"]
    bias: Float[Tensor, "d_model"]
    error: Float[Tensor, "position d_model"]


@torch.no_grad()
def centre_weights(sae: SAE) -> None:
    """Make every vector that the SAE reads or writes add up to zero. Centred inputs encode as before."""
    if sae.cfg.apply_b_dec_to_input:
        sae.b_enc -= sae.b_dec.mean() * sae.W_enc.sum(0)
    for weight, d_model_axis in ((sae.W_enc, 0), (sae.W_dec, 1), (sae.b_dec, 0)):
        weight -= weight.mean(d_model_axis, keepdim=True)


def decoder_vectors(sae: SAE, features: Int[Tensor, "..."]) -> Float[Tensor, "... d_model"]:
    """What one unit of each feature adds to the reconstruction."""
    rows = sae.W_dec[features]
    rescaled = getattr(sae.cfg, "rescale_acts_by_decoder_norm", False)
    return torch.nn.functional.normalize(rows, dim=-1) if rescaled else rows


def encoder_readings(
    sae: SAE, features: Int[Tensor, "n"]
) -> tuple[Float[Tensor, "n d_model"], Float[Tensor, "n"]]:
    """Rows and offsets with `pre_activation = row . x + offset`."""
    rows, offsets = sae.W_enc.T[features], sae.b_enc[features]
    if sae.cfg.apply_b_dec_to_input:
        offsets = offsets - rows @ sae.b_dec
    if getattr(sae.cfg, "rescale_acts_by_decoder_norm", False):
        norms = sae.W_dec[features].norm(dim=-1)
        return rows * norms[:, None], offsets * norms
    return rows, offsets


def decompose(sae: SAE, x: Float[Tensor, "position d_model"]) -> Decomposition:
    dense = sae.encode(x)
    position, active = dense.nonzero(as_tuple=True)
    feature, row = active.unique(return_inverse=True)
    decoder = decoder_vectors(sae, feature)
    error = x - sae.b_dec - dense[:, feature] @ decoder
    return Decomposition(position, row, dense[position, active], feature, decoder, sae.b_dec, error)
