"""One model's dictionaries, wherever they came from."""

import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import TypeAlias

import torch
from sae_lens import SAE

from dictionaries import folder
from dictionaries.attached import Attached, ModelMatch
from dictionaries.features.store import FeatureStore, data_folder, own_store, sublayer_store
from dictionaries.language_model import LanguageModel
from dictionaries.layers import Layer
from dictionaries.manifest import (
    FILE_NAME,
    TOKEN_DIRECTIONS,
    DictionaryKind,
    Manifest,
    ModelRecord,
    read_manifest,
    same_weights,
)
from dictionaries.published import loading, sites, sources
from dictionaries.published.circuit_tracer import MappedCoder
from dictionaries.published.sets import CoderSet
from dictionaries.sae_layers import SaeLayer, own_layers
from dictionaries.tokens.calibration import Calibration
from dictionaries.tokens.features import TokenFeatures
from dictionaries.tokens.probe import Measurer

Source: TypeAlias = "str | os.PathLike[str] | SAE | Iterable[SAE] | Dictionaries"


@dataclass(frozen=True, eq=False)
class Dictionaries:
    """Layer `l`, in 1..L, is the input of block `l`; L is the last block's output."""

    source: str  # a folder's absolute path or a release's name; empty for SAE objects
    fingerprint: str
    manifest: Manifest | None  # None for SAEs that qktrace did not train
    _model: ModelRecord
    _saes: Sequence[SAE]
    _layers: Mapping[int, Layer]
    _calibration: Calibration | None = None  # of the token features that they were trained after
    _set: CoderSet | None = None  # if they are of sublayers. They then have no layers

    @classmethod
    @torch.inference_mode(False)
    def load(cls, source: Source) -> "Dictionaries":
        """From a folder, a sae_lens release, a repository on the hub, or objects to copy.

        A folder is qktrace's, sae_lens's, sparsify's or circuit-tracer's. Published sets are used together if
        their names are joined by `+`.
        """
        if isinstance(source, Dictionaries):
            if source.manifest is None:
                mapped = source._set.mapped if source._set else ()
                return cls._published(source.source, [*loading.from_objects(source._saes), *mapped])
            saes = list(map(loading.for_inference, source._saes))
            return cls._own(source.source, source.manifest, saes, source._calibration)
        if not isinstance(source, str | os.PathLike):
            given = [source] if isinstance(source, SAE) else source
            return cls._published(
                "", loading.from_objects(given.values() if isinstance(given, Mapping) else given)
            )
        path = Path(source).resolve()
        # A folder of ours that has lost its manifest must not pass for published SAEs.
        if not (path / FILE_NAME).exists() and not (path / folder.TEXT_FILE).exists():
            names = sources.names_in(os.fspath(source))
            return cls._published(sources.JOINT.join(names), chain.from_iterable(map(sources.read, names)))
        manifest = read_manifest(path)
        saes = folder.read_saes(path, manifest)
        return cls._own(str(path), manifest, saes, folder.read_calibration(path, manifest))

    @classmethod
    def _own(
        cls, source: str, manifest: Manifest, saes: list[SAE], calibration: Calibration | None
    ) -> "Dictionaries":
        saes = [sae.requires_grad_(False) for sae in saes]
        shared = source, manifest.fingerprint, manifest, manifest.model, saes
        if manifest.sublayers:
            return cls(*shared, {}, _set=CoderSet([(source, sae) for sae in saes]))
        return cls(*shared, own_layers(saes, manifest.layers, manifest.convention.centred), calibration)

    @classmethod
    def _published(cls, source: str, given: Iterable[sources.Found]) -> "Dictionaries":
        name = source or "the list"
        found = list(given)
        named = [item for item in found if not isinstance(item, MappedCoder)]
        if len(named) < len(found) or any(loading.is_of_a_sublayer(sae) for _, sae in named):
            coders = CoderSet.of(found)
            return cls(
                source, coders.fingerprint(), None, coders.model(name), coders.modules, {}, _set=coders
            )
        saes = loading.by_layer(named, name)
        if len(sizes := sorted({sae.cfg.d_in for sae in saes.values()})) > 1:
            raise ValueError(
                f"{name} has SAEs for two sizes of residual, {sizes[0]} and {sizes[1]}: give those of one"
            )
        layers = {i: SaeLayer(i, sae.requires_grad_(False), sites.is_centred(sae)) for i, sae in saes.items()}
        model = sites.model_of(list(saes.values()), (), max(saes), sizes[0], name)
        return cls(source, loading.fingerprint(saes), None, model, list(saes.values()), layers)

    @property
    def kind(self) -> DictionaryKind:
        """Any dictionaries of sublayers count as `transcoder`."""
        return "transcoder" if self._set else "sae" if self.manifest is None else self.manifest.kind

    @property
    def model_name(self) -> str:
        """What their model loads by. It is empty if they do not say."""
        return self._model.name

    @property
    def layers(self) -> list[int]:
        """Those that have a dictionary, or for transcoders the blocks that have one."""
        if self._set is not None:
            return sorted({coder.sublayer.block for coder in self._set.coders()})
        return list(self._layers)


def feature_store(dictionaries: Dictionaries) -> FeatureStore:
    """Published SAEs are not ours to write beside, so their examples and labels go to the data folder."""
    if dictionaries.manifest is not None:
        return own_store(Path(dictionaries.source), dictionaries.manifest)
    home = data_folder("published", dictionaries.fingerprint)
    if dictionaries._set is not None:
        widths = {coder.sublayer: coder.features.width for coder in dictionaries._set.coders()}
        return sublayer_store(home, widths, required=False)
    return FeatureStore(
        home, {layer: own.width for layer, own in dictionaries._layers.items()}, required=False
    )


def attach(
    dictionaries: Dictionaries, model: LanguageModel, dtype: torch.dtype, allow_other_weights: bool = False
) -> Attached:
    source, manifest = dictionaries.source or "the list", dictionaries.manifest
    match = check_model(dictionaries._model, source, model, allow_other_weights)
    if manifest is not None and manifest.model.n_layers != model.n_layers:
        raise ValueError(
            f"{source} is for {manifest.model.n_layers} blocks, and the model has {model.n_layers}: train "
            "dictionaries for this one"
        )
    if manifest is not None and model.centred != manifest.convention.centred:
        raise ValueError(f"{source} records another centring than its model's norms use: train again")
    for sae in dictionaries._saes:
        sae.to(device=model.device, dtype=dtype)
    layers, metadata = dictionaries._layers, [sae.cfg.metadata for sae in dictionaries._saes]
    coders = []
    if dictionaries._set is not None:
        dictionaries._set.check_sizes(model)
        coders = dictionaries._set.coders(model.centred, dtype)
        l0 = {}
    elif manifest is not None:
        measured = TOKEN_DIRECTIONS if manifest.token_features else 0
        l0 = {row.layer: row.l0 - measured for row in manifest.quality if row.layer in layers}
    else:
        l0 = {layer: own.l0 for layer, own in zip(layers, metadata, strict=True) if own.l0}
        if not model.centred:  # TransformerLens does not centre a model with RMSNorm, even when asked to
            layers = {i: SaeLayer(i, sae, False) for i, sae in zip(layers, dictionaries._saes, strict=True)}
    context = min((own.context_size for own in metadata if own.context_size), default=None)
    identity = dictionaries.source, dictionaries.fingerprint, manifest, dictionaries.kind
    calibration = dictionaries._calibration
    tokens = None
    if calibration is not None:
        tokens = TokenFeatures(model, calibration, True, Measurer(model, calibration.probe, on_disk=True))
    return Attached(*identity, model, layers, feature_store(dictionaries), context, l0, tokens, match, coders)


def check_model(
    trained: ModelRecord, source: str, model: LanguageModel, allow_other_weights: bool = False
) -> ModelMatch:
    """Refuses any model but the one that dictionaries were trained on, as far as that can be told."""
    name = model.name or "this model"
    if not trained.d_model and trained.n_layers > model.n_layers:
        raise ValueError(
            f"{source} is for {trained.n_layers} blocks or more, and {name} has {model.n_layers}: use the "
            "model that it is for"
        )
    if trained.d_model not in (0, model.d_model) or trained.n_layers > model.n_layers:
        raise ValueError(
            f"{source} has SAEs of size {trained.d_model} up to layer {trained.n_layers}, and {name} has "
            f"residuals of size {model.d_model} up to layer {model.n_layers}: use the model that they are for"
        )
    if _has_other_weights(trained, model):
        difference = f"{source} was trained on {trained.name or 'a model'}, and {name} has other weights"
        if not allow_other_weights:
            raise ValueError(
                f"{difference}: use the same weights, or train dictionaries for these. To trace a fine-tuned "
                "model with its base's dictionaries, say so (--allow-other-weights)"
            )
        return ModelMatch(
            True, f"{difference}, so their features may fit it less well and mean something else"
        )
    names = {Path(either).name.lower() for either in (trained.name, model.name) if either}
    if trained.weights or (len(names) < 2 and not allow_other_weights):
        return ModelMatch()
    has = "a fingerprint of only some weights" if trained.fingerprint else "no fingerprint"
    doubt = (
        f"{source} is for {trained.name or 'a model'}, and has {has} to tell whether {name} is that model: "
        "check with `qktrace evaluate`"
    )
    if not allow_other_weights:
        warnings.warn(doubt, stacklevel=2)
    return ModelMatch(allow_other_weights, doubt)


def _has_other_weights(trained: ModelRecord, model: LanguageModel) -> bool:
    if trained.weights:
        return not same_weights(trained.weights, model.weights)
    ours = {model.fingerprint, model.float16_fingerprint}
    return bool(trained.fingerprint) and ours.isdisjoint({trained.fingerprint, trained.float16_fingerprint})
