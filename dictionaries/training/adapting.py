"""Adapting dictionaries to a prompt, by adding features for what they miss around its tokens.

The old features are frozen. A few thousand tokens cannot improve them, only make them forget, and this
way their numbers, examples and labels stay true.
"""

from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from jaxtyping import Float
from sae_lens import SAE, TrainingSAE
from torch import Tensor

from dictionaries.corpus import sampling
from dictionaries.corpus.activations import ActivationCache, Role, check_space
from dictionaries.corpus.sampling import seeded
from dictionaries.corpus.shards import Shards, count_contexts, focus_tokens
from dictionaries.distributed import join_world
from dictionaries.features.store import own_store
from dictionaries.language_model import LanguageModel
from dictionaries.products import PrecisionChoice, chosen_precision
from dictionaries.published.loading import for_inference
from dictionaries.sites import residual_sites
from dictionaries.storage import folder
from dictionaries.storage.folder import Part
from dictionaries.storage.manifest import Adaptation, Manifest, read_manifest
from dictionaries.training import initialization
from dictionaries.training.loop import TrainingLoop
from dictionaries.training.plan import check_memory, checkpoint_bytes
from dictionaries.training.recipe import Recipe
from dictionaries.training.results import RunText, model_record, write_folder
from dictionaries.training.token_features import TokenSubtractor
from dictionaries.training.whitening import Whitening
from dictionaries.training.workspace import workspace

_FEATURES_A_TOKEN = 6  # new features in a layer, for each distinct token of the prompts
_BATCH = 512
_MEASURED_TOKENS = 2000


@torch.no_grad()
def adapt_dictionaries(
    exact_model: LanguageModel,
    source: Path,
    out: Path,
    focus: tuple[str, ...],
    tokens: int,
    seed: int,
    overwrite: bool,
    choice: PrecisionChoice,
) -> Manifest:
    """The caller has checked that `source` is for this model."""
    precision = chosen_precision(choice, exact_model.device)
    model = exact_model.in_precision(precision)
    old, prompts = read_manifest(source), focus_tokens(model, focus)
    saes, (held_out, openings) = folder.read_saes(source, old), folder.read_text(source)
    n_contexts = tokens // sampling.FOCUS_TOKENS
    added = _FEATURES_A_TOKEN * count_contexts(prompts, 1, n_contexts)
    settings = replace(old.settings, width=old.settings.width + added)
    check_memory(model, old.kind, len(old.layers), settings.width, _BATCH)
    identity = {
        "source": old.fingerprint,
        "model": exact_model.identity,
        "focus": focus,
        "tokens": tokens,
        "seed": seed,
        "precision": precision,
    }
    with join_world(model.device) as world, workspace(out, identity, overwrite, world) as space:
        recorder = sampling.Recorder(model, residual_sites(model.n_layers), settings.context)
        if world.is_main and space.plan() is None:
            rows = n_contexts * sampling.MEAN_FOCUS_LENGTH
            checkpoints = checkpoint_bytes(model, old.kind, len(old.layers), settings.width)
            check_space(space.folder, recorder, rows, "free some space", checkpoints)
            space.save_plan({})
        # The prefixes are trained on too: they teach the new features to be silent on other text.
        shards = Shards(recorder, space.folder, seed)
        paths = shards.fill([], world, contexts=range(n_contexts), prompts=prompts, openings=lambda: openings)
        subtractor = TokenSubtractor(recorder, space.folder, world, source) if old.token_features else None
        if subtractor is not None:
            subtractor.subtract(1, paths, seed)
        cache = ActivationCache(paths)
        is_focus = cache.column("role") == Role.FOCUS
        in_training = replace(settings, seed=seed, batch=_BATCH, learning_rate=2e-3, decay=0.0)
        steps = range(max(1, len(cache) // _BATCH))  # one pass: the initialisation does most of the work
        parts = folder.parts(old.kind, old.attention, old.outputs)
        recipe = Recipe(model, parts, in_training, len(steps), precision, frozen=old.settings.width)
        loop = TrainingLoop(recipe, recorder, space.folder / "checkpoints", world)
        initialise = partial(_initialise, loop, dict(zip(parts, saes, strict=True)), cache)
        loop.fit(cache, torch.arange(len(cache)), steps, initialise, "Training")
        if world.is_main:
            adapted = list(loop.results())
            for before, after in zip(saes, adapted, strict=True):
                initialization.copy_features(before, after)  # whitening there and back has rounded them
            measured = held_out.first(_MEASURED_TOKENS)
            corpus = replace(
                old.corpus,
                held_out_tokens=int(measured.unseen.sum()),
                focus=tuple(dict.fromkeys(old.corpus.focus + focus)),
                focus_tokens=old.corpus.focus_tokens + int(is_focus.sum()),
            )
            history = *old.adaptations, Adaptation(old.fingerprint, recipe.frozen, focus, tokens, seed)
            draft = replace(old, model=model_record(model), corpus=corpus, settings=settings)
            draft = replace(draft, adaptations=history, precision=precision)
            text = RunText(cache, held_out, measured, openings)
            result, earlier = space.fresh_result(), own_store(source, old)
            write_folder(result, draft, recipe, adapted, text, exact_model, subtractor, earlier)
            space.publish(result, overwrite)
    return read_manifest(space.out)


def _initialise(
    loop: TrainingLoop,
    old: dict[Part, SAE],
    cache: ActivationCache,
    sae: TrainingSAE,
    part: Part,
    whitening: Whitening,
    examples: Float[Tensor, "site n d_model"],
) -> None:
    whitened = for_inference(old[part])
    whitening.reversed().fold_into(whitened)
    for weight in sae.parameters():
        weight.zero_()
    initialization.copy_features(whitened, sae)
    is_focus = cache.column("role") == Role.FOCUS
    # A prompt's token and the one after it are what the prompt's own residuals are most like.
    near = is_focus & ~is_focus.roll(2)
    wanted, others = (
        whitening(loop.activations(cache, part, rows.nonzero()[:, 0])) for rows in (near, ~near)
    )
    generator = seeded(loop.recipe.settings.seed, "start", part.sites[0].block)
    initialization.from_errors(sae, loop.recipe.frozen, others, wanted, generator)
