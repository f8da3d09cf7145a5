"""Dictionaries as the engine takes them. It needs no sae_lens, which takes seconds to import."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal

from dictionaries.dictionary import Dictionary
from dictionaries.features.store import FeatureStore, data_folder
from dictionaries.language_model import LanguageModel
from dictionaries.storage.manifest import DictionaryKind, Manifest
from dictionaries.tokens.calibrating import token_features_of
from dictionaries.tokens.fitting import TokenFeatures

SCAN_LENGTH = 128  # tokens in a sequence, where training did not set it


@dataclass(frozen=True)
class ModelMatch:
    """How a model compares with the one that dictionaries were trained on."""

    other_weights: bool = False  # it is another, and the user has allowed that
    warning: str = ""  # for the reader of a graph


@dataclass(frozen=True, eq=False)
class Attached:
    """Dictionaries that have been checked against a model, on its device."""

    source: str
    fingerprint: str
    manifest: Manifest | None
    kind: DictionaryKind | Literal["tokens"]  # the last has token features and no dictionary
    model: LanguageModel
    members: Sequence[Dictionary]  # in the order in which the model reaches them
    features: FeatureStore
    context: int | None  # the length of the training sequences, if it is known
    tokens: TokenFeatures | None = None
    match: ModelMatch = field(default_factory=ModelMatch)
    dtype: str = "float32"  # or the half precision that their matrices were rounded to

    @cached_property
    def layers(self) -> dict[int, Dictionary]:
        """The dictionaries of the residual stream."""
        return {member.layer: member for member in self.members if member.output.is_residual}

    @cached_property
    def sublayers(self) -> list[Dictionary]:
        """The dictionaries of sublayers. If there are any, there are no `layers`."""
        return [member for member in self.members if not member.output.is_residual]

    @property
    def length(self) -> int:
        """Of the sequences that they are measured on. Published SAEs' whole contexts would be slow."""
        trained = 0 if self.manifest is None else max(0, self.manifest.settings.context)
        return min(trained, self.model.context) or min(
            SCAN_LENGTH, self.context or SCAN_LENGTH, self.model.context
        )

    @property
    def decomposed(self) -> list[int]:
        """The layers that are split into more than an error."""
        return list(self.layers if self.tokens is None else range(1, self.model.n_layers + 1))

    @property
    def neuronpedia_ids(self) -> dict[str, str]:
        """As a graph's provenance has them: by how the features' names start."""
        return {str(group): id_ for group, id_ in self.features.neuronpedia.items()}

    @property
    def token_features(self) -> str:
        """As a graph's provenance says it."""
        return "" if self.tokens is None else "trained" if self.tokens.first else "fitted"


def with_token_features(attached: Attached | None, model: LanguageModel) -> Attached:
    """Adds token features, fitted to the dictionaries' errors, unless they were trained with their own."""
    if not model.n_layers:
        raise ValueError(
            f"{model.name or 'the model'} has no blocks, and so no token features: leave them out"
        )
    if attached is not None and attached.sublayers:
        raise ValueError(
            "token features describe the residual stream, which transcoders do not: leave them out"
        )
    if attached is None:
        store = FeatureStore(data_folder("tokens", model.fingerprint), {})
        attached = Attached("", "", None, "tokens", model, (), store, None)
    return attached if attached.tokens else replace(attached, tokens=token_features_of(model))
