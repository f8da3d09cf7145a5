"""From a run's settings to sae_lens objects, and back to dictionaries that are ready to use."""

from collections.abc import Sequence
from dataclasses import dataclass

import sae_lens
import torch
from sae_lens import SAE, TrainingSAE
from sae_lens.config import SAETrainerConfig
from sae_lens.saes.sae import SAEMetadata

from dictionaries.architectures.crosscoder import (
    Crosscoder,
    CrosscoderTrainingConfig,
    TrainingCrosscoder,
    pair,
)
from dictionaries.architectures.topk import SparseTopKTrainingSAE, SparseTrainingSAE
from dictionaries.architectures.transcoder import TopKTranscoder, TrainingTranscoder, TranscoderTrainingConfig
from dictionaries.distributed import World
from dictionaries.language_model import LanguageModel
from dictionaries.published.loading import for_inference
from dictionaries.storage.folder import Part, hook_name
from dictionaries.storage.manifest import Precision, Settings
from dictionaries.training.trainer import DistributedTrainer
from dictionaries.training.whitening import Whitening

# The axis of each weight that runs over features. It is the same in an SAE and in a crosscoder.
FEATURE_AXES = {"W_enc": -1, "b_enc": -1, "threshold": -1, "W_dec": -2}

_JUMP_BANDWIDTH = 0.5  # whitened pre-activations are about 1 in size
_MOST_WEIGHT_DECAY = 2.0  # a short run could not learn against more
_DEAD_RARITY = 128  # a feature is revived once it has been silent this many times longer than is usual


@dataclass(frozen=True)
class Recipe:
    model: LanguageModel
    parts: Sequence[Part]
    settings: Settings
    n_steps: int
    precision: Precision = "float32"  # of the sparse step's one dense product
    frozen: int = 0  # in an adaptation, the features that are there already and do not change

    def sequence_rows(self, part: Part) -> int:
        """How many neighbouring rows it needs together: a multi-token transcoder takes whole sequences."""
        return 1 if part.pattern is None else self.settings.context - 1

    def batch_size(self, part: Part) -> int:
        """In groups of `sequence_rows`."""
        return max(1, self.settings.batch // self.sequence_rows(part))

    def blank(self, part: Part) -> TrainingSAE:
        """On the CPU, with weights that are yet to be filled in."""
        model = self.model
        settings = self.settings
        metadata = SAEMetadata(
            model_name=model.name,
            model_revision=model.revision,
            model_weights=list(model.weights),
            context_size=settings.context,
            prepend_bos=model.text_starts_with_bos,
            seqpos_slice=[1, None],
            centred=model.centred,
        )
        n = len(part.sites) if part.kind == "crosscoder" else 1
        k = settings.k
        shared = {"d_in": n * model.d_model, "d_sae": n * settings.width, "metadata": metadata}
        if part.kind == "crosscoder":
            return TrainingCrosscoder(CrosscoderTrainingConfig(**shared, n_layers=n, k=k))
        metadata.hook_name = hook_name(part.sites[0], model.n_layers)
        if part.kind == "transcoder":
            metadata.hook_name_out = hook_name(part.sites[1], model.n_layers)
            n_heads = 0 if part.pattern is None else model.n_heads
            return TrainingTranscoder(
                TranscoderTrainingConfig(**shared, d_out=model.d_model, k=k, n_heads=n_heads)
            )
        # Saved features have their decoder's norm folded in, and must go on competing as they did.
        top_k = {**shared, "k": k, "rescale_acts_by_decoder_norm": not self.frozen}
        with torch.random.fork_rng(devices=[]):  # sae_lens draws weights of its own from the global generator
            match settings.architecture:
                case "sparse-topk":
                    return SparseTopKTrainingSAE(sae_lens.TopKTrainingSAEConfig(**top_k))
                case "topk":
                    return sae_lens.TopKTrainingSAE(sae_lens.TopKTrainingSAEConfig(**top_k))
                case "batchtopk" if not self.frozen:
                    rate = min(1.0, max(0.01, 20 / self.n_steps))  # its threshold must settle within the run
                    config = sae_lens.BatchTopKTrainingSAEConfig(**top_k, topk_threshold_lr=rate)
                    return sae_lens.BatchTopKTrainingSAE(config)
            # A BatchTopK SAE is saved as a JumpReLU one, so it is adapted as one too.
            config = sae_lens.JumpReLUTrainingSAEConfig(
                **shared,
                jumprelu_sparsity_loss_mode="quadratic",
                target_l0=k,
                jumprelu_bandwidth=_JUMP_BANDWIDTH,
                jumprelu_ste_to_input=True,
                l0_coefficient=0.0 if self.frozen else 1.0,
            )
            return sae_lens.JumpReLUTrainingSAE(config)

    def trainer(self, sae: TrainingSAE, part: Part, world: World) -> DistributedTrainer:
        settings, n_steps = self.settings, self.n_steps
        silence = _DEAD_RARITY * settings.width // (settings.k * settings.batch)
        config = SAETrainerConfig(
            total_training_samples=n_steps * self.batch_size(part),
            train_batch_size_samples=self.batch_size(part),
            lr=settings.learning_rate,
            lr_end=0.0,
            lr_warm_up_steps=n_steps // 20,
            lr_decay_steps=n_steps // 2,
            dead_feature_window=n_steps if self.frozen else max(1, min(n_steps // 5, silence), n_steps // 50),
            device=str(self.model.device),
        )
        for name, parameter in sae.to(self.model.device).named_parameters() if self.frozen else ():
            if name in FEATURE_AXES:
                old = torch.arange(self.frozen, device=parameter.device)
                parameter.register_hook(
                    lambda grad, axis=FEATURE_AXES[name], old=old: grad.index_fill(axis, old, 0)
                )
            else:
                parameter.register_hook(torch.zeros_like)
        if isinstance(sae, SparseTopKTrainingSAE | SparseTrainingSAE):
            sae.precision = self.precision
        trainer = DistributedTrainer(world, config, sae, iter(()))
        decay = min(_MOST_WEIGHT_DECAY, settings.decay / (settings.learning_rate * n_steps))
        trainer.optimizer.param_groups[0].update(weight_decay=decay, decoupled_weight_decay=True)
        return trainer

    @torch.no_grad()
    def finished(self, trained: TrainingSAE, whitening: Whitening) -> SAE:
        """On the CPU. It takes activations as they come, and centres them itself if the model does."""
        whitening.fold_into(trained)
        sae = for_inference(trained)
        if self.model.centred:
            # Training never sees the all-ones direction, so whatever the weights hold along it is noise.
            if not isinstance(sae, TopKTranscoder):  # whose b_dec is not taken from its input
                sae.b_enc -= sae.b_dec.mean(-1, keepdim=True) * sae.W_enc.sum(-2)
            for weight, d_model_axis in ((sae.W_enc, -2), (sae.W_dec, -1), (sae.b_dec, -1)):
                weight -= weight.mean(d_model_axis, keepdim=True)
        if isinstance(sae, TopKTranscoder) and sae.cfg.n_heads:
            sae.fold_decoders_into_mix()
        return sae


def own_weights(sae: SAE) -> list[tuple[torch.Tensor, torch.Tensor, torch.Tensor]]:
    """For each birth layer, views of its encoder rows, its encoder bias and its decoders to itself."""
    if not isinstance(sae, Crosscoder):
        return [(sae.W_enc.data.T, sae.b_enc.data, sae.W_dec.data)]
    layers = range(sae.cfg.n_layers)
    return [(sae.W_enc.data[j].T, sae.b_enc.data[j], sae.W_dec.data[pair(j, j)]) for j in layers]
