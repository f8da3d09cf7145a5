"""Reading, searching and labelling features. For a folder that qktrace trained, this needs no torch."""

import os
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from dictionaries.features.label_files import read_labels
from dictionaries.features.store import FeatureId, FeatureStore, feature_name, own_store, parse_feature
from dictionaries.manifest import FILE_NAME, read_manifest
from graphs import Feature
from graphs.schema.features import FeatureTable
from graphs.schema.ranking import largest
from graphs.schema.tokens import printable, quote, token_text

if TYPE_CHECKING:
    from dictionaries.collection import Source


class Features:
    """Get one from `Features.load` or `Tracer.features`. A feature is named as `L5:f732`, or as a node."""

    def __init__(self, store: FeatureStore) -> None:
        self._store = store
        self._columns = cache(store.columns)
        self._quoted = cache(lambda token: quote(self._spell(token)))

    @classmethod
    def load(cls, dictionaries: "Source") -> "Features":
        """Of anything that `Tracer.load` takes. The model is not loaded."""
        if isinstance(dictionaries, str | os.PathLike) and (Path(dictionaries) / FILE_NAME).exists():
            return cls(own_store(Path(dictionaries), read_manifest(Path(dictionaries))))
        from dictionaries.collection import Dictionaries, feature_store

        return cls(feature_store(Dictionaries.load(dictionaries)))

    def get(self, name: str) -> Feature:
        layer, index = self._parse(name)
        return self._table(layer, self._store.labels()).feature(index, self._spell)

    def search(self, text: str = "", top: int | None = 20) -> list[Feature]:
        """Features whose label holds `text`, or that fire on, follow or promote a token that does.

        Case is ignored. If some token is `text` as a whole word, tokens that merely contain it do not count.
        An empty search lists the labelled features, and then those that most often fire on one token.
        """
        labels = self._store.labels()
        tables = [self._table(layer, labels) for layer in self._store.widths]
        wanted = text.strip().casefold()
        spelled = [token_text(s).strip().casefold() for s in self._spellings]
        tokens = [token for token, text in enumerate(spelled) if text == wanted]
        tokens = tokens or [token for token, text in enumerate(spelled) if wanted in text]
        relevance = np.concatenate([table.relevance(text.strip(), tokens) for table in tables])
        places = [(table, i) for table in tables for i in range(len(table.index))]
        found = (places[i] for i in largest(relevance, top) if relevance[i] > 0)
        return [table.feature(i, self._spell) for table, i in found]

    def labels(self) -> dict[str, str]:
        """Those that users have set."""
        return {
            feature_name(*feature, self._store.letter): label
            for feature, label in self._store.labels().items()
        }

    def set_labels(self, labels: Mapping[str, str]) -> None:
        """Save labels with the dictionaries, for graphs traced from now on. An empty one removes a label."""
        self._store.update_labels({self._parse(name): label for name, label in labels.items()})

    def import_labels(self, path: str | os.PathLike[str]) -> int:
        """Set the labels in a JSON or CSV file, all or none, and say how many there were."""
        self._store.update_labels(labels := read_labels(Path(path)))
        return len(labels)

    def _parse(self, name: str) -> FeatureId:
        return self._store.checked(*parse_feature(name, self._store.letter))

    @cached_property
    def _spellings(self) -> list[bytes]:
        return self._store.spellings()

    def _spelling(self, token: int) -> bytes:
        return self._spellings[token] if token < len(self._spellings) else f"<unused {token}>".encode()

    def _spell(self, token: int) -> str:
        return token_text(self._spelling(token))

    def _table(self, layer: int, labels: Mapping[FeatureId, str]) -> FeatureTable:
        if not self._store.described:
            raise ValueError(
                "published SAEs come without examples: find some first, with `qktrace features --scan` or "
                "Tracer.scan_features"
            )
        columns = self._columns(layer)  # first, because it checks the declared width
        index = np.arange(self._store.widths[layer], dtype=np.int32)
        given = {
            feature: label
            for (born, feature), label in labels.items()
            if born == layer and feature < len(index)
        }
        label = np.zeros(len(index), dtype=f"U{max([1, *map(len, given.values())])}")
        label[list(given)] = list(given.values())
        try:
            return FeatureTable.of_features(
                layer=np.full_like(index, layer), index=index, label=label, **columns
            )
        except TypeError as error:
            raise ValueError(
                f"the features in {self._store.home} are damaged ({error}): restore them"
            ) from None


class Labeller:
    """Features as they are labelled at one moment, for one pass of the engine."""

    def __init__(self, features: Features) -> None:
        self._features = features
        self._given = features._store.labels()
        self._described = features._store.described
        self._table = cache(lambda layer: features._table(layer, self._given))
        self._quoted = features._quoted
        self.label = cache(self._label)

    def _label(self, layer: int, index: int) -> str:
        if (given := self._given.get((layer, index))) is not None:
            return printable(given)
        return self._table(layer).automatic_label(index, self._quoted) if self._described else "feature"

    def extract(self, features: Iterable[FeatureId]) -> tuple[FeatureTable, dict[int, bytes]]:
        """What a graph carries of these features, and the spellings of the tokens in it."""
        by_layer = defaultdict(set)
        for layer, index in features if self._described else ():
            by_layer[layer].add(index)
        parts = [self._table(layer)[np.array(sorted(by_layer[layer]))] for layer in sorted(by_layer)]
        table = FeatureTable.joined(parts)
        table = replace(
            table, label=np.array([printable(label) for label in table.label.tolist()], dtype=np.str_)
        )
        tokens = table.tokens()
        return table, dict(zip(tokens, map(self._features._spelling, tokens), strict=True))
