"""Fitting a TopK SAE to every layer of a residual cache, with sae_lens's trainer."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from jaxtyping import Float, Int
from sae_lens import SAE, TopKTrainingSAEConfig
from sae_lens.config import SAETrainerConfig
from sae_lens.saes.sae import SAEMetadata
from sae_lens.training.activation_scaler import ActivationWhitening
from sae_lens.training.multi_sae_trainer import MultiSAETrainer
from torch import Tensor
from tqdm.auto import tqdm

from dictionaries import progress
from dictionaries.cache import ResidualCache
from dictionaries.decomposition import centre_weights
from dictionaries.language_model import LanguageModel
from dictionaries.manifest import Settings, hook_name
from dictionaries.sparse_topk import SparseTopKTrainingSAE

_WHITENING_ROWS = 8192
_INITIAL_LEAN = 0.5
_INITIAL_ENCODER_NORM = 0.6


class _Trainer(MultiSAETrainer):
    """With fused Adam, and a bar that moves at every step: a whole run may be a few hundred."""

    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        for trainer in self.trainers.values():
            for group in trainer.optimizer.param_groups:
                group["fused"] = True

    def _update_pbar(self, step_outputs: Any, pbar: tqdm, update_interval: int = 1) -> None:
        vars(pbar).update(progress.style(), desc="Training")
        pbar.update(self.n_training_samples - pbar.n)


def fit(
    model: LanguageModel,
    cache: ResidualCache,
    rows: Int[Tensor, "n"],
    settings: Settings,
    generator: torch.Generator,
) -> list[SAE]:
    """SAEs for layers 1..L that take residuals as they come. `rows` is one epoch, repeats included."""
    names = [hook_name(layer, model.n_layers) for layer in range(1, model.n_layers + 1)]
    batch = min(settings.batch, len(rows))
    n_steps = settings.epochs * (len(rows) // batch)

    def batches() -> Iterator[dict[str, Tensor]]:
        for _ in range(settings.epochs):
            shuffled = rows[torch.randperm(len(rows), generator=generator)]
            for chosen in shuffled[: len(rows) // batch * batch].split(batch):
                yield dict(zip(names, cache.read(chosen, model.device), strict=True))

    saes, whitenings = {}, {}
    drawn = rows[torch.randperm(len(rows), generator=generator)[:_WHITENING_ROWS]]
    for name, residuals in zip(names, cache.read(drawn, torch.device("cpu")), strict=True):
        whitenings[name] = whitening = _half_whitening(residuals)
        examples = (residuals - whitening.mean.float()) @ whitening.matrix.float()
        saes[name] = _initial_sae(model, name, settings, examples, generator)

    config = SAETrainerConfig(
        total_training_samples=n_steps * batch,
        train_batch_size_samples=batch,
        lr=settings.learning_rate,
        lr_end=0.0,
        lr_warm_up_steps=n_steps // 20,
        lr_decay_steps=n_steps // 2,
        dead_feature_window=max(1, n_steps // 5),
        feature_sampling_window=n_steps + 1,
        device=str(model.device),
    )
    trainer = _Trainer(cfg=config, saes=saes, hook_names={n: n for n in names}, data_provider=batches())
    for name, whitening in whitenings.items():
        # The trainer applies it to each batch, and folds it into the weights at the end.
        trainer.trainers[name].activation_scaler.whitening = whitening
    with torch.enable_grad():
        trainer.fit()
    return [_for_inference(saes[name], model.centred) for name in names]


def _half_whitening(residuals: Float[Tensor, "n d_model"]) -> ActivationWhitening:
    """Covariance to the power -1/4, scaled to unit variance a coordinate.

    A few directions hold most of a residual's variance, and a raw loss spends the dictionary on them.
    Whitening in full would spend it on the faintest directions instead.
    """
    residuals = residuals.double()
    variances, axes = torch.linalg.eigh(residuals.T.cov())
    variances = variances.clamp(min=max(1e-4 * float(variances.mean()), 1e-12))
    gains = variances**-0.25 / variances.sqrt().mean().sqrt()
    return ActivationWhitening(residuals.mean(0), axes * gains, (axes / gains).T.contiguous())


def _initial_sae(
    model: LanguageModel,
    name: str,
    settings: Settings,
    examples: Float[Tensor, "n d_model"],
    generator: torch.Generator,
) -> SparseTopKTrainingSAE:
    metadata = SAEMetadata(
        model_name=model.name,
        hook_name=name,
        context_size=settings.context,
        prepend_bos=True,
        seqpos_slice=[1, None],
        centred=model.centred,
    )
    config = TopKTrainingSAEConfig(d_in=model.d_model, d_sae=settings.width, k=settings.k, metadata=metadata)
    with torch.random.fork_rng(devices=[]):  # sae_lens draws weights of its own from the global generator
        sae = SparseTopKTrainingSAE(config)
    # Directions lean towards real residuals. All the way there, they start out alike and many die.
    unit = partial(torch.nn.functional.normalize, dim=1)
    noise = unit(torch.randn(settings.width, model.d_model, generator=generator))
    directions = unit(noise + _INITIAL_LEAN * unit(examples[torch.arange(settings.width) % len(examples)]))
    sae.W_dec.data = directions
    # Stored feature by feature, the order in which the sparse step reads and writes it.
    sae.W_enc.data = (_INITIAL_ENCODER_NORM * directions).T
    return sae


@torch.no_grad()
def _for_inference(trained: SparseTopKTrainingSAE, centred: bool) -> SAE:
    state = {name: value.contiguous() for name, value in trained.state_dict().items()}
    sae = SAE.from_dict({**trained.cfg.get_inference_sae_cfg_dict(), "device": "meta"})
    sae.load_state_dict(state, assign=True)
    if centred:
        # Training never sees the all-ones direction, so whatever the weights hold along it is noise.
        centre_weights(sae)
    return sae.to(trained.device)
