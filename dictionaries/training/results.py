"""The end of a run: its dictionaries are saved, described and measured."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from jaxtyping import Int
from sae_lens import SAE
from torch import Tensor

from dictionaries import folder
from dictionaries.corpus.cache import ResidualCache
from dictionaries.corpus.held_out import HeldOut
from dictionaries.disk import writing
from dictionaries.features.description import describe
from dictionaries.features.store import FeatureStore
from dictionaries.language_model import LanguageModel
from dictionaries.manifest import (
    Adaptation,
    Convention,
    Corpus,
    Manifest,
    ModelRecord,
    Settings,
    write_manifest,
)
from dictionaries.quality import tally_text
from dictionaries.sae_layers import own_layers
from dictionaries.training.recipe import Recipe


@dataclass(frozen=True)
class Origin:
    """What dictionaries were made from."""

    corpus: Corpus  # its `held_out_tokens` are those of `measured`
    cache: ResidualCache  # where examples are found
    held_out: HeldOut
    measured: HeldOut  # the part of it on which the manifest's quality is taken
    openings: Int[Tensor, "sequence length"]
    earlier: FeatureStore | None = None
    adaptations: tuple[Adaptation, ...] = ()


def write_folder(home: Path, recipe: Recipe, saes: Sequence[SAE], origin: Origin) -> None:
    model, names = recipe.model, list(folder.parts(recipe.kind, recipe.model.n_layers))
    for name, sae in zip(names, saes, strict=True):
        with writing(home / name):
            sae.save_model(home / name)
    folder.write_text(home, origin.held_out, origin.openings)
    layers = own_layers([sae.to(model.device) for sae in saes], model.centred)
    store = FeatureStore(home, dict.fromkeys(layers, recipe.settings.width), required=True)
    describe(model, layers, origin.cache, store, origin.earlier)
    if origin.earlier is not None and (labels := origin.earlier.labels()):
        store.update_labels(labels)
    tally = tally_text(model, layers, origin.measured)
    quality, fingerprint = tuple(map(tally.quality, layers)), folder.fingerprint(home, names)
    manifest = Manifest(
        recipe.kind, fingerprint, *_about(model), origin.corpus, recipe.settings, quality, origin.adaptations
    )
    write_manifest(manifest, home)


def write_bare_folder(home: Path, model: LanguageModel, settings: Settings) -> None:
    """For a model with no blocks, whose only layer is the embeddings. It just names the model."""
    FeatureStore(home, {}, required=True).write_spellings(list(map(model.spelling, range(model.n_tokens))))
    corpus = Corpus("sampled", (), 0, 0, (), 0)
    write_manifest(Manifest("sae", folder.fingerprint(home, []), *_about(model), corpus, settings, ()), home)


def _about(model: LanguageModel) -> tuple[ModelRecord, Convention]:
    sizes = model.n_layers, model.d_model
    return ModelRecord(model.name, model.fingerprint, *sizes, model.float16_fingerprint), Convention(
        model.centred, "none"
    )
