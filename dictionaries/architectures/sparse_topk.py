"""sae_lens's TopK SAE with the sparse training step. Its loss and gradients are the stock ones."""

from typing import Any

from sae_lens import TopKTrainingSAE
from sae_lens.saes.sae import TrainStepInput, TrainStepOutput

from dictionaries.architectures.sparse_step import decode, select
from dictionaries.manifest import Precision


class SparseTopKTrainingSAE(TopKTrainingSAE):
    """Takes the place of sae_lens's `TopKTrainingSAE`, with the same config, weights and saved form."""

    precision: Precision = "float32"  # of the product that finds the top k

    def initialize_weights(self) -> None:
        super().initialize_weights()
        self.W_enc.data = self.W_enc.data.T.contiguous().T  # feature by feature, as the step goes through it

    def process_state_dict_for_saving(self, state_dict: dict[str, Any]) -> None:
        state_dict["W_enc"] = state_dict["W_enc"].contiguous()

    def training_forward_pass(self, step_input: TrainStepInput) -> TrainStepOutput:
        x, cfg = step_input.sae_in.to(self.dtype), self.cfg
        norms = self.W_dec.detach().norm(dim=-1)[None] if cfg.rescale_acts_by_decoder_norm else None
        weights = self.W_enc.T[None], self.b_enc[None], self.b_dec[None] * cfg.apply_b_dec_to_input
        chosen = select(x[None], *weights, norms, cfg.k, step_input.dead_neuron_mask, self.precision)
        written, dead_decoders = decode(self.W_dec, chosen.features[0], chosen.values.squeeze(0), chosen.dead)
        error = x - (out := written + self.b_dec)
        mse = error.square().sum(-1).mean()
        revival = cfg.aux_loss_coefficient * chosen.revival_loss(error[None], dead_decoders)
        losses = {"mse_loss": mse, "auxiliary_reconstruction_loss": revival}
        return TrainStepOutput(x, out, chosen.activations()[0], chosen.scores[0], mse + revival, losses)
