"""Dictionaries as the engine takes them. It needs no sae_lens, which takes seconds to import."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from jaxtyping import Float
from torch import Tensor

from dictionaries.decomposition import Decomposition, decompose
from dictionaries.features.store import FeatureStore
from dictionaries.language_model import LanguageModel
from dictionaries.layers import Layer
from dictionaries.manifest import DictionaryKind, Manifest

SCAN_LENGTH = 128  # tokens in a sequence, where training did not set it


@dataclass(frozen=True, eq=False)
class Attached:
    """Dictionaries that have been checked against a model, on its device."""

    source: str
    fingerprint: str
    manifest: Manifest | None
    kind: DictionaryKind
    model: LanguageModel
    layers: Mapping[int, Layer]
    features: FeatureStore
    context: int | None  # the length of the training sequences, if it is known
    l0: Mapping[int, float]  # the active features to expect, in the layers for which that is known

    @property
    def length(self) -> int:
        """Of the sequences that they are measured on. Published SAEs' whole contexts would be slow."""
        own = 0 if self.manifest is None else max(0, self.manifest.settings.context)
        return min(own, self.model.context) or min(
            SCAN_LENGTH, self.context or SCAN_LENGTH, self.model.context
        )

    def decompose(self, stream: Sequence[Float[Tensor, "position d_model"]]) -> Iterator[Decomposition]:
        return decompose(self.layers, stream, self.model.centred)
