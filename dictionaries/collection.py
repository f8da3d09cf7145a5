"""One model's dictionaries, wherever they came from."""

import os
import sys
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import TypeAlias

import torch
from sae_lens import SAE
from tqdm import tqdm

from dictionaries.architectures.adapters import SaeDictionary
from dictionaries.attached import Attached, ModelMatch
from dictionaries.dictionary import Dictionary
from dictionaries.features.store import FeatureStore, data_folder, own_store
from dictionaries.language_model import LanguageModel
from dictionaries.memory import Host
from dictionaries.published import hooks, loading, locating, sets
from dictionaries.published.circuit_tracer import MappedTranscoder
from dictionaries.published.plans import Plan, check_room
from dictionaries.storage import folder
from dictionaries.storage.manifest import (
    FILE_NAME,
    TOKEN_DIRECTIONS,
    DictionaryKind,
    Manifest,
    ModelRecord,
    at_revision,
    changed_setting,
    read_manifest,
    same_weights,
)
from dictionaries.tokens.calibration import Calibration
from dictionaries.tokens.fitting import TokenFeatures
from dictionaries.tokens.measuring import Measurer

Source: TypeAlias = "str | os.PathLike[str] | SAE | Iterable[SAE] | Dictionaries"


@dataclass(frozen=True, eq=False)
class Dictionaries:
    """Layer `l`, in 1..L, is the input of block `l`; L is the last block's output."""

    source: str  # a folder's absolute path or a release's name; empty for SAE objects
    fingerprint: str
    manifest: Manifest | None  # None for SAEs that qktrace did not train
    _model: ModelRecord
    _members: Sequence[Dictionary]  # in the order in which the model reaches them
    _calibration: Calibration | None = None  # of the token features that they were trained after
    _doubts: Sequence[str] = ()  # about which model they are for

    @classmethod
    def load(cls, source: Source, *, dtype: torch.dtype = torch.float32) -> "Dictionaries":
        """From a folder, a sae_lens release, a repository on the hub, or objects to copy.

        A folder is qktrace's, sae_lens's, sparsify's, Gemma Scope's or circuit-tracer's. Published sets are
        used together if their names are joined by `+`. With a half-precision `dtype`, their matrices are
        held in it.
        """
        return load_for(source, dtype, None)

    @staticmethod
    def plan(source: str, *, dtype: torch.dtype = torch.float32, d_model: int | None = None) -> list[Plan]:
        """What `load` would fetch, for each set that is on the hub. No weight is fetched to find that out.

        Where the directory lacks their sizes, a config is fetched, unless the model's `d_model` is given.
        """
        planned = (locating.plan(name, dtype) for name in locating.names_in(source))
        plans = [plan for plan in planned if plan is not None]
        for i, plan in enumerate(plans):
            with suppress(ValueError):  # with no network, all but the size is still known
                plans[i] = locating.sized(plan, d_model)
        return plans

    @classmethod
    def _own(
        cls, source: str, manifest: Manifest, saes: list[SAE], calibration: Calibration | None
    ) -> "Dictionaries":
        found = (hooks.dictionaries_in(sae.requires_grad_(False), source) for sae in saes)
        measured = TOKEN_DIRECTIONS if manifest.token_features else 0
        l0 = {row.output: row.l0 - measured for row in manifest.quality}
        members = [replace(member, l0=l0[member.output]) for member in chain.from_iterable(found)]
        return cls(source, manifest.fingerprint, manifest, manifest.model, members, calibration)

    @classmethod
    def _published(cls, source: str, found: Iterable[locating.Found]) -> "Dictionaries":
        members, fingerprint, model = sets.assemble(source, found)
        return cls(source, fingerprint, None, model, members)

    @property
    def kind(self) -> DictionaryKind:
        """Any dictionaries of sublayers count as `transcoder`."""
        if self.manifest is not None:
            return self.manifest.kind
        return "sae" if self._members[0].output.is_residual else "transcoder"

    @property
    def model_name(self) -> str:
        """What their model loads by. It is empty if they do not say."""
        return self._model.name

    @property
    def layers(self) -> list[int]:
        """Those that have a dictionary, or for transcoders the blocks that have one."""
        return sorted({member.layer for member in self._members})

    @property
    def _saes(self) -> list[SAE]:
        return list(dict.fromkeys(one.sae for one in self._members if isinstance(one, SaeDictionary)))


@torch.inference_mode(False)
def load_for(
    source: Source, asked: torch.dtype | None, host_of: Callable[[str], Host] | None
) -> Dictionaries:
    """`host_of` describes the model that they will be used with, given the name of the one they are for."""
    dtype = asked or torch.float32
    if isinstance(source, Dictionaries):
        if asked is not None and _half_in(source) not in (None, asked):
            raise ValueError(
                f"the dictionaries were rounded to {_half_in(source)} as they were loaded: for {asked}, give "
                "their name or their folder"
            )
        if source.manifest is not None:
            saes = list(map(loading.for_inference, source._saes))
            return Dictionaries._own(source.source, source.manifest, saes, source._calibration)
        found: list[locating.Found] = [
            *loading.from_objects(source._saes, _half_in(source) or dtype),
            *(member for member in source._members if isinstance(member, MappedTranscoder)),
        ]
        return replace(source, _members=sets.assemble(source.source, found)[0])
    if not isinstance(source, str | os.PathLike):
        given = [source] if isinstance(source, SAE) else source
        objects = given.values() if isinstance(given, Mapping) else given
        return Dictionaries._published("", loading.from_objects(objects, dtype))
    path = Path(source).resolve()
    # A folder of ours that has lost its manifest must not pass for published SAEs.
    if not (path / FILE_NAME).exists() and not (path / folder.TEXT_FILE).exists():
        return _by_names(locating.names_in(os.fspath(source)), dtype, host_of)
    manifest = read_manifest(path)
    saes = folder.read_saes(path, manifest)
    return Dictionaries._own(str(path), manifest, saes, folder.read_calibration(path, manifest))


def _half_in(dictionaries: Dictionaries) -> torch.dtype | None:
    """The half precision that their matrices were rounded to, if they were."""
    mapped = (member for member in dictionaries._members if isinstance(member, MappedTranscoder))
    dtypes = [sae.W_dec.dtype for sae in dictionaries._saes]
    dtypes += [member.decoders.dtype for member in mapped if member.unrounded_digest]
    return next((dtype for dtype in dtypes if dtype.itemsize == 2), None)


def _by_names(
    names: Sequence[str], dtype: torch.dtype, host_of: Callable[[str], Host] | None
) -> Dictionaries:
    """Everything that can be refused without the weights is refused first."""
    plans = {name: plan for name in names if (plan := locating.plan(name, dtype)) is not None}
    doubts = [doubt for plan in plans.values() for doubt in plan.warnings]
    for doubt in doubts:
        warnings.warn(doubt, stacklevel=2)
    named = next((plan.model for plan in plans.values() if plan.model), "")
    host = host_of(named) if host_of is not None and plans else None
    plans = {
        name: locating.sized(plan, None if host is None else host.d_model) for name, plan in plans.items()
    }
    if host is not None:
        for plan in plans.values():
            n_layers = max(plan.layers, default=0) + plan.is_of_sublayers
            d_model = 0 if plan.is_of_sublayers else plan.d_in or 0
            _check_sizes(ModelRecord(plan.model, "", n_layers, d_model), plan.source, host)
    if plans:
        check_room(list(plans.values()), host)
    for plan in (plan for plan in plans.values() if plan.disk_bytes or len(plan.cached) < len(plan.entries)):
        tqdm.write(str(plan), sys.stderr)
    found = chain.from_iterable(locating.read(name, plans.get(name), dtype) for name in names)
    return replace(Dictionaries._published(locating.JOINT.join(names), found), _doubts=doubts)


def feature_store(dictionaries: Dictionaries, model: LanguageModel | None = None) -> FeatureStore:
    """Published SAEs are not ours to write beside, so their examples and labels go to the data folder."""
    if dictionaries.manifest is not None:
        return own_store(Path(dictionaries.source), dictionaries.manifest)
    members = {member.group: member for member in dictionaries._members}
    is_listed = all(map(locating.is_release, dictionaries.source.split(locating.JOINT)))
    return FeatureStore(
        data_folder("published", dictionaries.fingerprint),
        {group: member.width for group, member in members.items()},
        neuronpedia={
            group: member.neuronpedia_id for group, member in members.items() if member.neuronpedia_id
        },
        model="" if model is None else model.signature,
        unlisted_for=None if is_listed else dictionaries.model_name,
    )


def attach(dictionaries: Dictionaries, model: LanguageModel, allow_other_weights: bool = False) -> Attached:
    source, manifest = dictionaries.source or "the list", dictionaries.manifest
    match = check_model(dictionaries._model, source, model, allow_other_weights)
    if manifest is not None and manifest.model.n_layers != model.n_layers:
        raise ValueError(
            f"{source} is for {manifest.model.n_layers} blocks, and the model has {model.n_layers}: train "
            "dictionaries for this one"
        )
    if manifest is not None and model.centred != manifest.convention.centred:
        raise ValueError(f"{source} records another centring than its model's norms use: train again")
    for member in dictionaries._members if dictionaries.kind == "transcoder" else ():
        sets.check_sizes(member, model)
    tokens = None
    if (calibration := dictionaries._calibration) is not None:
        tokens = TokenFeatures(model, calibration, True, Measurer(model, calibration.templates, on_disk=True))
    contexts = (sae.cfg.metadata.context_size for sae in dictionaries._saes)
    return Attached(
        source=dictionaries.source,
        fingerprint=dictionaries.fingerprint,
        manifest=manifest,
        kind=dictionaries.kind,
        model=model,
        members=[member.placed(model.device, model.dtype, model.centred) for member in dictionaries._members],
        features=feature_store(dictionaries, model),
        context=min(filter(None, contexts), default=None),
        tokens=tokens,
        match=replace(match, warning="; ".join(filter(None, [match.warning, *dictionaries._doubts]))),
        dtype=str(_half_in(dictionaries) or torch.float32).removeprefix("torch."),
    )


def _check_sizes(trained: ModelRecord, source: str, model: LanguageModel | Host) -> None:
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


def check_model(
    trained: ModelRecord, source: str, model: LanguageModel, allow_other_weights: bool = False
) -> ModelMatch:
    """Refuses any model but the one that dictionaries were trained on, as far as that can be told."""
    name = at_revision(model.name or "this model", model.revision)
    theirs = at_revision(trained.name or "a model", trained.revision)
    _check_sizes(trained, source, model)
    other = (
        "weights" if _has_other_weights(trained, model) else changed_setting(trained.settings, model.settings)
    )
    if other:
        difference = f"{source} was trained on {theirs}, and {name} has other {other}"
        if not allow_other_weights:
            raise ValueError(
                f"{difference}: use the same {other}, or train dictionaries for these. To trace a "
                "fine-tuned model with its base's dictionaries, say so (--allow-other-weights)"
            )
        return ModelMatch(
            True, f"{difference}, so their features may fit it less well and mean something else"
        )
    names = {(Path(one.name).name.lower(), one.revision) for one in (trained, model) if one.name}
    if trained.weights or (len(names) < 2 and not allow_other_weights):
        return ModelMatch()
    has = "a fingerprint of only some weights" if trained.fingerprint else "no fingerprint"
    doubt = (
        f"{source} is for {theirs}, and has {has} to tell whether {name} is that model: "
        "check with `qktrace evaluate`"
    )
    if not allow_other_weights:
        warnings.warn(doubt, stacklevel=2)
    return ModelMatch(allow_other_weights, doubt)


def _has_other_weights(trained: ModelRecord, model: LanguageModel) -> bool:
    if trained.weights:
        return not same_weights(trained.weights, model.weights)
    if not trained.fingerprint:
        return False
    return {trained.fingerprint, trained.float16_fingerprint}.isdisjoint(model.sampled_fingerprints)
