"""The end of a run: its dictionaries are saved, described and measured."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from jaxtyping import Int
from sae_lens import SAE
from torch import Tensor

from dictionaries.architectures.adapters import own_layers
from dictionaries.corpus.activations import ActivationCache
from dictionaries.corpus.shards import HeldOut
from dictionaries.features.description import describe, describe_classes
from dictionaries.features.store import CLASSES_FOLDER, FeatureStore, class_stores, sublayer_store
from dictionaries.features.sublayers import describe_coders
from dictionaries.features.text_properties import TextProperties
from dictionaries.language_model import LanguageModel
from dictionaries.published.hooks import coder_of
from dictionaries.quality import tally_text
from dictionaries.storage import folder
from dictionaries.storage.manifest import (
    TOKENS_FILE,
    Adaptation,
    Convention,
    Corpus,
    Manifest,
    ModelRecord,
    Settings,
    TokenSettings,
    write_manifest,
)
from dictionaries.sublayer_quality import tally_sublayers
from dictionaries.tokens.fitting import TokenFeatures
from dictionaries.training.recipe import Recipe
from dictionaries.training.sublayers import SublayerRecipe
from dictionaries.training.token_features import TokenWork
from graphs.io.atomic import writing


@dataclass(frozen=True)
class Origin:
    """What dictionaries were made from."""

    corpus: Corpus  # its `held_out_tokens` are those of `measured`
    cache: ActivationCache  # where examples are found
    held_out: HeldOut
    measured: HeldOut  # the part of it on which the manifest's quality is taken
    openings: Int[Tensor, "sequence length"]
    exact_model: LanguageModel  # the recipe's may take its products in less precision
    earlier: FeatureStore | None = None
    adaptations: tuple[Adaptation, ...] = ()


def write_folder(
    home: Path, recipe: Recipe, saes: Sequence[SAE], origin: Origin, token_work: TokenWork | None
) -> None:
    model = recipe.model
    names = list(recipe.parts)
    for name, sae in zip(names, saes, strict=True):
        folder.write_sae(home / name, sae, of_rests=token_work is not None)
    folder.write_text(home, origin.held_out, origin.openings)

    layers = own_layers([sae.to(model.device) for sae in saes], recipe.layers, model.centred)
    store = FeatureStore(home, dict.fromkeys(layers, recipe.settings.width), required=True)
    text = TextProperties(model, origin.cache)
    exact = _in_full_precision(recipe, origin)
    describe(exact, layers, origin.cache, text, store, origin.earlier)
    if origin.earlier is not None and (labels := origin.earlier.labels()):
        store.update_labels(labels)
    tokens = None if token_work is None else token_work.features()
    token_settings = None if token_work is None else _write_tokens(home, token_work, text, origin.earlier)

    # Quality is that of the model and the token features as a trace has them, in full precision.
    measured = (
        None
        if tokens is None
        else TokenFeatures(
            exact, tokens.calibration, True, tokens.measure if recipe.precision == "float32" else None
        )
    )
    tally = tally_text(exact, layers, measured, origin.measured)
    quality = tuple(map(tally.quality, layers if tokens is None else range(1, model.n_layers + 1)))
    fingerprint = folder.fingerprint(home, names, has_tokens=tokens is not None)
    record, convention = _about(model)
    made = origin.corpus, recipe.settings, quality, origin.adaptations, token_settings
    write_manifest(
        Manifest(
            recipe.kind,
            fingerprint,
            record,
            convention,
            *made,
            precision=recipe.precision,
            only_layers=recipe.only_layers,
        ),
        home,
    )


def write_sublayers(home: Path, recipe: SublayerRecipe, saes: Sequence[SAE], origin: Origin) -> None:
    model = recipe.model
    names = list(recipe.parts)
    for name, sae in zip(names, saes, strict=True):
        folder.write_sae(home / name, sae, of_rests=False)
    folder.write_text(home, origin.held_out, origin.openings)

    coders = [
        coder_of(sae.to(model.device), name, model.centred) for name, sae in zip(names, saes, strict=True)
    ]
    widths = {coder.sublayer: coder.features.width for coder in coders}
    exact = _in_full_precision(recipe, origin)
    describe_coders(exact, coders, recipe.layout, origin.cache, sublayer_store(home, widths, required=True))
    quality = tuple(tally.quality() for tally in tally_sublayers(exact, coders, origin.measured))
    manifest = Manifest(
        recipe.kind,
        folder.fingerprint(home, names),
        *_about(model),
        origin.corpus,
        recipe.settings,
        quality,
        precision=recipe.precision,
        attention=recipe.attention,
        only_layers=recipe.only_layers,
    )
    write_manifest(manifest, home)


def _in_full_precision(recipe: Recipe, origin: Origin) -> LanguageModel:
    return recipe.model if recipe.precision == "float32" else origin.exact_model.hurried("float32")


def _write_tokens(
    home: Path, work: TokenWork, text: TextProperties, earlier: FeatureStore | None
) -> TokenSettings:
    """An adaptation leaves the token features as they are, with their descriptions and labels."""
    features = work.features()
    with writing(home / TOKENS_FILE):
        shutil.copyfile(work.file, home / TOKENS_FILE)
        if earlier is not None:
            shutil.copytree(earlier.home / CLASSES_FOLDER, home / CLASSES_FOLDER)
    if earlier is None:
        describe_classes(features, work.table.tokens, text, class_stores(home, features.n_classes))
    assert features.calibration.classes is not None
    return TokenSettings(features.n_classes, int(features.calibration.classes.k))


def write_bare_folder(home: Path, model: LanguageModel, settings: Settings) -> None:
    """For a model with no blocks, whose only layer is the embeddings. It just names the model."""
    FeatureStore(home, {}, required=True).write_spellings(list(map(model.spelling, range(model.n_tokens))))
    corpus = Corpus("sampled", (), 0, 0, (), 0)
    write_manifest(Manifest("sae", folder.fingerprint(home, []), *_about(model), corpus, settings, ()), home)


def _about(model: LanguageModel) -> tuple[ModelRecord, Convention]:
    sizes = model.n_layers, model.d_model
    record = ModelRecord(model.name, model.fingerprint, *sizes, model.float16_fingerprint, model.weights)
    return record, Convention(model.centred, "none")
