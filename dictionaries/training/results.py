"""The end of a run: its dictionaries are saved, described and measured."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from jaxtyping import Int
from sae_lens import SAE
from torch import Tensor

from dictionaries.corpus.activations import ActivationCache
from dictionaries.corpus.shards import HeldOut
from dictionaries.evaluation import Reconstructor, tally_text
from dictionaries.features.description import describe, describe_classes
from dictionaries.features.firings import TextProperties
from dictionaries.features.store import CLASSES_FOLDER, FeatureStore
from dictionaries.language_model import LanguageModel
from dictionaries.published.hooks import dictionaries_in
from dictionaries.storage import folder
from dictionaries.storage.manifest import TOKENS_FILE, Manifest, ModelRecord, TokenSettings, write_manifest
from dictionaries.tokens.fitting import TokenFeatures
from dictionaries.training.recipe import Recipe
from dictionaries.training.token_features import TokenSubtractor
from graphs.io.atomic import writing


@dataclass(frozen=True)
class RunText:
    """The text that a run leaves to describe and measure its dictionaries by."""

    examples: ActivationCache
    held_out: HeldOut
    measured: HeldOut  # the part of that on which the manifest's quality is taken
    openings: Int[Tensor, "sequence length"]


def model_record(model: LanguageModel) -> ModelRecord:
    sizes = model.n_layers, model.d_model
    return ModelRecord(
        model.name,
        model.fingerprint,
        *sizes,
        weights=model.weights,
        revision=model.revision,
        settings=model.settings,
    )


def write_folder(
    home: Path,
    draft: Manifest,
    recipe: Recipe,
    saes: Sequence[SAE],
    text: RunText,
    model: LanguageModel,
    subtractor: TokenSubtractor | None,
    earlier: FeatureStore | None = None,
) -> None:
    """`draft` lacks what is found here. `earlier` describes the features that an adaptation has kept.

    Features and quality are those of the model as a trace has it, in full precision.
    """
    is_exact = recipe.precision == "float32"
    dictionaries = []
    for part, sae in zip(recipe.parts, saes, strict=True):
        folder.write_sae(home / part.name, sae, after_token_features=subtractor is not None)
        found = dictionaries_in(sae, part.name)
        dictionaries += [dictionary.placed(model.device, model.dtype, model.centred) for dictionary in found]
    folder.write_text(home, text.held_out, text.openings)

    store = FeatureStore(home, {one.group: one.width for one in dictionaries})
    properties = TextProperties(recipe.model, text.examples)
    describe(model, dictionaries, text.examples, properties, store, earlier)
    if earlier is not None:
        labels = earlier.labels()
        store.update_labels({feature: labels[feature] for feature in labels if feature.group in store.widths})

    tokens = None
    if subtractor is not None:
        draft = replace(draft, token_features=_write_tokens(store, subtractor, properties, earlier))
        trained = subtractor.features()
        tokens = TokenFeatures(model, trained.calibration, True, trained.measure if is_exact else None)
    tallies = tally_text(Reconstructor(model, dictionaries, tokens), text.measured)
    quality = tuple(tally.quality() for tally in tallies.values())
    fingerprint = folder.fingerprint(home, recipe.parts, has_tokens=tokens is not None)
    write_manifest(replace(draft, fingerprint=fingerprint, quality=quality), home)


def _write_tokens(
    store: FeatureStore, subtractor: TokenSubtractor, text: TextProperties, earlier: FeatureStore | None
) -> TokenSettings:
    """An adaptation leaves the token features as they are, with their descriptions and labels."""
    home = store.home
    features = subtractor.features()
    with writing(home / TOKENS_FILE):
        shutil.copyfile(subtractor.file, home / TOKENS_FILE)
        if earlier is not None:
            shutil.copytree(earlier.home / CLASSES_FOLDER, home / CLASSES_FOLDER)
    if earlier is None:
        describe_classes(features, subtractor.table.tokens, text, store)
    assert features.calibration.classes is not None
    return TokenSettings(features.n_classes, int(features.calibration.classes.k))


def write_bare_folder(home: Path, draft: Manifest, model: LanguageModel) -> None:
    """For a model with no blocks, whose only layer is the embeddings. It just names the model."""
    FeatureStore(home, {}).write_spellings(list(map(model.spelling, range(model.n_tokens))))
    write_manifest(replace(draft, kind="sae", fingerprint=folder.fingerprint(home, [], False)), home)
