"""TopK transcoders and multi-token transcoders, as sae_lens architectures.

sae_lens's trainer hands over one tensor, so in training a row is the input and the target end to end. For a
multi-token transcoder the row's attention follows them, and a batch is whole sequences without the sink.
"""

from dataclasses import dataclass

import torch
from jaxtyping import Float
from sae_lens import TrainingSAEConfig, Transcoder, TranscoderConfig, register_sae_class
from sae_lens import register_sae_training_class as register_training_class
from sae_lens.saes.sae import TrainStepInput, TrainStepOutput
from torch import Tensor, nn

from dictionaries.architectures.topk import Selection, SparseTrainingSAE, decode, select, top_k_activations


@dataclass
class TopKTranscoderConfig(TranscoderConfig):
    apply_b_dec_to_input: bool = False
    k: int = 32
    has_skip: bool = False  # as sparsify's may
    n_heads: int = 0  # of a multi-token transcoder

    @classmethod
    def architecture(cls) -> str:
        return "qktrace_transcoder"


@dataclass
class TranscoderTrainingConfig(TrainingSAEConfig, TopKTranscoderConfig):
    apply_b_dec_to_input: bool = False

    @classmethod
    def architecture(cls) -> str:
        return TopKTranscoderConfig.architecture()


class TopKTranscoder(Transcoder):
    """With `n_heads`, what `encode` gives has to be carried by `head_mix` before it is decoded."""

    def initialize_weights(self) -> None:
        cfg = self.cfg

        def zeros(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.zeros(shape, dtype=self.dtype, device=self.device))

        self.W_enc = zeros(cfg.d_in, cfg.d_sae)
        self.b_enc = zeros(cfg.d_sae)
        self.W_dec = zeros(cfg.d_sae, cfg.d_out)
        self.b_dec = zeros(cfg.d_out)
        if cfg.has_skip:
            self.W_skip = zeros(cfg.d_out, cfg.d_in)
        if cfg.n_heads:
            self.head_mix = zeros(cfg.d_sae, cfg.n_heads)

    def encode(self, x: Float[Tensor, "... d_in"]) -> Float[Tensor, "... d_sae"]:
        return top_k_activations(x @ self.W_enc + self.b_enc, self.cfg.k)

    def forward(self, x: Float[Tensor, "... d_in"]) -> Float[Tensor, "... d_out"]:
        if self.cfg.n_heads:
            raise ValueError("a multi-token transcoder needs the block's attention: use it through a Tracer")
        return self.decode(self.encode(x)) + (x @ self.W_skip.T if self.cfg.has_skip else 0)

    @torch.no_grad()
    def fold_activation_whitening(
        self,
        mean: Float[Tensor, "2 d_model"],
        whitening_matrix: Float[Tensor, "2 d_model d_model"],
        unwhitening_matrix: Float[Tensor, "2 d_model d_model"],
    ) -> None:
        """The first whitening is the input's, and the second the target's."""
        encoder = whitening_matrix[0] @ self.W_enc.to(mean)
        self.b_enc.sub_(mean[0] @ encoder)
        self.W_enc.copy_(encoder)
        self.W_dec.copy_(self.W_dec.to(mean) @ unwhitening_matrix[1])
        self.b_dec.copy_(self.b_dec.to(mean) @ unwhitening_matrix[1] + mean[1])

    @torch.no_grad()
    def fold_decoders_into_mix(self) -> None:
        """Gives each multi-token feature a unit decoder, and its largest head a positive weight."""
        sizes = self.W_dec.norm(dim=1, keepdim=True)
        signs = self.head_mix.gather(1, self.head_mix.abs().argmax(1, keepdim=True)).sign()
        self.head_mix.mul_(signs * sizes)
        self.W_dec.mul_(signs / sizes.clamp(min=torch.finfo(sizes.dtype).tiny))


class TrainingTranscoder(TopKTranscoder, SparseTrainingSAE):
    def initialize_weights(self) -> None:
        TopKTranscoder.initialize_weights(self)
        self.W_enc.data = self.W_enc.data.T.contiguous().T  # feature by feature, as the step goes through it

    def encode_with_hidden_pre(self, x: Float[Tensor, "... d_in"]) -> tuple[Tensor, Tensor]:
        return self.encode(x), x @ self.W_enc + self.b_enc

    def training_forward_pass(self, step_input: TrainStepInput) -> TrainStepOutput:
        cfg = self.cfg
        x, target, attention = step_input.sae_in.tensor_split([cfg.d_in, cfg.d_in + cfg.d_out], dim=1)
        weights = self.W_enc.T[None], self.b_enc[None], torch.zeros_like(x[:1])
        # A dead multi-token feature has no one position whose error it could be revived on.
        is_dead = None if cfg.n_heads else step_input.dead_neuron_mask
        chosen = select(x[None], *weights, None, cfg.k, is_dead, self.precision)
        if cfg.n_heads:
            written = self._carried(chosen, attention)
            dead_decoders = self.W_dec[:0]
        else:
            written, dead_decoders = decode(self.W_dec, chosen.features[0], chosen.values[0], chosen.dead)
        error = target - (out := written + self.b_dec)
        mse = error.square().sum(-1).mean()
        auxk = chosen.auxk_loss(error[None], dead_decoders)
        losses = {"mse_loss": mse, "auxiliary_reconstruction_loss": auxk}
        return TrainStepOutput(target, out, chosen.activations()[0], chosen.scores[0], mse + auxk, losses)

    def _carried(
        self, chosen: Selection, attention: Float[Tensor, "row column"]
    ) -> Float[Tensor, "row d_out"]:
        """Each head has a value at each source, made of the active features, and attends as the model did."""
        n_heads = self.cfg.n_heads
        length = self.cfg.metadata.context_size
        features = chosen.features[0]
        by_head = nn.functional.embedding(features, self.head_mix).mT * chosen.values[0, :, None]
        values = by_head @ self.W_dec.index_select(0, features.flatten()).unflatten(0, features.shape)
        pattern = attention.reshape(-1, length - 1, n_heads, length)[..., 1:]
        return (pattern.mT.flatten(2) @ values.view(len(pattern), -1, self.cfg.d_out)).flatten(0, 1)


register_sae_class(TopKTranscoderConfig.architecture(), TopKTranscoder, TopKTranscoderConfig)
register_training_class(TopKTranscoderConfig.architecture(), TrainingTranscoder, TranscoderTrainingConfig)
