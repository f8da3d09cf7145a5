"""The weakly causal crosscoder, as a sae_lens architecture.

A feature born in layer `j` reads `x_j`, and has a decoder for each of layers `j..L`. To sae_lens the input
is all L residuals end to end, and the features are those of all birth layers end to end.
Layers count from 0 in this file: index 0 is x_1.
"""

from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Float
from sae_lens import SAE, SAEConfig, TrainingSAEConfig, register_sae_class
from sae_lens import register_sae_training_class as register_training_class
from sae_lens.saes.sae import TrainStepInput, TrainStepOutput
from torch import Tensor, nn

from dictionaries.architectures.topk import SparseTrainingSAE, decode, select, top_k_activations

ARCHITECTURE = "weakly_causal_crosscoder"


def pair(born: Any, layer: Any) -> Any:
    """Where `W_dec` has the decoders from one birth layer to one layer: layer by layer, oldest first."""
    return layer * (layer + 1) // 2 + born


@dataclass
class CrosscoderConfig(SAEConfig):
    """`d_in` is `n_layers * d_model`, and `d_sae` is `n_layers * width`."""

    n_layers: int = 1
    k: int = 32  # of the features born in one layer

    @classmethod
    def architecture(cls) -> str:
        return ARCHITECTURE


@dataclass
class CrosscoderTrainingConfig(TrainingSAEConfig, CrosscoderConfig):
    @classmethod
    def architecture(cls) -> str:
        return ARCHITECTURE


class Crosscoder(SAE):
    def initialize_weights(self) -> None:
        n = self.cfg.n_layers
        width, d_model = self.cfg.d_sae // n, self.cfg.d_in // n

        def zeros(*shape: int) -> Tensor:
            return torch.zeros(shape, dtype=self.dtype, device=self.device)

        self.W_enc = nn.Parameter(zeros(n, d_model, width))
        self.b_enc = nn.Parameter(zeros(n, width))
        self.W_dec = nn.Parameter(zeros(pair(0, n), width, d_model))
        self.b_dec = nn.Parameter(zeros(n, d_model))

    def encode_layer(self, born: int, x: Float[Tensor, "... d_model"]) -> Float[Tensor, "... width"]:
        pre = (x - self.b_dec[born]) @ self.W_enc[born] + self.b_enc[born]
        return top_k_activations(pre, self.cfg.k)

    def encode(self, x: Float[Tensor, "... d_in"]) -> Float[Tensor, "... d_sae"]:
        layers = x.unflatten(-1, self.b_dec.shape).unbind(-2)
        return torch.cat([self.encode_layer(born, residual) for born, residual in enumerate(layers)], dim=-1)

    def decode(self, feature_acts: Float[Tensor, "... d_sae"]) -> Float[Tensor, "... d_in"]:
        tables = (table.flatten(0, 1) for table in self.W_dec.split(list(range(1, self.cfg.n_layers + 1))))
        layers = [feature_acts[..., : len(table)] @ table for table in tables]
        return torch.cat(layers, dim=-1) + self.b_dec.flatten()

    @torch.no_grad()
    def fold_activation_whitening(
        self,
        mean: Float[Tensor, "layer d_model"],
        whitening_matrix: Float[Tensor, "layer d_model d_model"],
        unwhitening_matrix: Float[Tensor, "layer d_model d_model"],
    ) -> None:
        """Each layer has a whitening of its own. One that mixed layers would let a feature read ahead."""
        for layer, (forth, back) in enumerate(zip(whitening_matrix, unwhitening_matrix, strict=True)):
            self.W_enc[layer] = forth @ self.W_enc[layer].to(forth)
            self.b_dec[layer] = self.b_dec[layer].to(back) @ back + mean[layer]
            for decoders in self.W_dec[pair(0, layer) : pair(0, layer + 1)]:
                decoders.copy_(decoders.to(back) @ back)


class TrainingCrosscoder(Crosscoder, SparseTrainingSAE):
    """Its loss is the squared error summed over layers. A dead feature is revived in its own layer."""

    def initialize_weights(self) -> None:
        Crosscoder.initialize_weights(self)
        self.W_enc.data = self.W_enc.data.mT.contiguous().mT

    def encode_with_hidden_pre(self, x: Float[Tensor, "... d_in"]) -> tuple[Tensor, Tensor]:
        pre = torch.einsum("...ld,ldf->...lf", x.unflatten(-1, self.b_dec.shape) - self.b_dec, self.W_enc)
        return self.encode(x), (pre + self.b_enc).flatten(-2)

    def training_forward_pass(self, step_input: TrainStepInput) -> TrainStepOutput:
        n, width = self.b_enc.shape
        x = step_input.sae_in.unflatten(1, self.b_dec.shape).transpose(0, 1)
        chosen = select(
            x,
            self.W_enc.mT,
            self.b_enc,
            self.b_dec,
            None,
            self.cfg.k,
            step_input.dead_neuron_mask,
            self.precision,
        )

        layer, born = torch.tril_indices(n, n).to(x.device)
        rows = (chosen.features[born] + (pair(born, layer) * width)[:, None, None]).flatten(0, 1)
        dead = pair(chosen.dead // width, chosen.dead // width) * width + chosen.dead % width
        values = chosen.values.index_select(0, born).flatten(0, 1)
        written, dead_decoders = decode(self.W_dec.flatten(0, 1), rows, values, dead)
        by_layer = written.view(len(born), *x.shape[1:]).split(list(range(1, n + 1)))
        error = x - self.b_dec[:, None] - torch.stack([parts.sum(0) for parts in by_layer])
        mse, auxk = error.square().sum((0, 2)).mean(), chosen.auxk_loss(error, dead_decoders)
        flat = [part.transpose(0, 1).flatten(1) for part in (x - error, chosen.activations(), chosen.scores)]
        losses = {"mse_loss": mse, "auxiliary_reconstruction_loss": auxk}
        return TrainStepOutput(step_input.sae_in, *flat, mse + auxk, losses)


register_sae_class(ARCHITECTURE, Crosscoder, CrosscoderConfig)
register_training_class(ARCHITECTURE, TrainingCrosscoder, CrosscoderTrainingConfig)
