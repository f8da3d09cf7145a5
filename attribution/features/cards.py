"""Reading, searching and labelling features. For a folder that qktrace trained, this needs no torch."""

import os
import warnings
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from dictionaries.features.label_files import read_labels
from dictionaries.features.store import (
    CLASS_LAYER,
    FeatureId,
    FeatureStore,
    class_stores,
    feature_name,
    letter_of,
    own_store,
    parse_feature,
)
from dictionaries.storage.manifest import FILE_NAME, Manifest, read_manifest
from graphs import Feature
from graphs.schema.features import FeatureTable
from graphs.schema.kinds import CLASSES, LEARNED, OWN_TOKENS, TOKEN_FEATURES, Kind
from graphs.schema.names import NodeName, Unit, is_node_name, unplaced, with_token_id
from graphs.schema.ranking import largest
from graphs.schema.tokens import printable, quote, token_text
from graphs.wording.labels import Description

if TYPE_CHECKING:
    from dictionaries.collection import Source

_CODED_KINDS = {"a": Kind.ATTN_FEATURE, "t": Kind.MLP_FEATURE}
_WHOLE_WORD = 2.5  # the relevance of a token's own features to a search for it: below only a user's label


class Features:
    """Get one from `Features.load` or `Tracer.features`. A feature is named as `L5:f732`, or as a node.

    A feature of a transcoder is named as `L4:t732`, and one of attention as `L4:a732`.
    Token features are named as `L5:on25737`, `L5:on" Aunt"` or `L5:afterc12`. They have the same number in
    every layer, so lists give them once, under layer 1.
    """

    def __init__(self, store: FeatureStore, manifest: Manifest | None = None) -> None:
        self._store = store
        self._columns = cache(store.columns)
        self._classes: dict[Kind, Features] = {}
        self._coded = {_CODED_KINDS[letter]: Features(part) for letter, part in store.parts.items()}
        self._token_layers = range(0)  # that have token features
        if manifest is not None and manifest.token_features is not None:
            stores = class_stores(store.home, manifest.token_features.classes, store.check_owner).values()
            self._classes = dict(zip(CLASSES, map(Features, stores), strict=True))
            self._token_layers = range(1, manifest.model.n_layers + 1)

    @classmethod
    def load(cls, dictionaries: "Source") -> "Features":
        """Of anything that `Tracer.load` takes. The model is not loaded."""
        if isinstance(dictionaries, str | os.PathLike) and (Path(dictionaries) / FILE_NAME).exists():
            manifest = read_manifest(Path(dictionaries))
            return cls(own_store(Path(dictionaries).resolve(), manifest), manifest)
        from dictionaries.collection import Dictionaries, feature_store

        loaded = Dictionaries.load(dictionaries)
        return cls(feature_store(loaded), loaded.manifest)

    def get(self, name: str) -> Feature:
        if (node := self._token_feature(name)) is not None:
            return Description(
                self._token_table(node.kind, node.layer, [node.index]), 0, self._spelling
            ).feature()
        owner = self._owner(name)
        layer, index = owner._parse(name)
        return Description(owner._table(layer, owner._store.labels()), index, self._spelling).feature()

    def search(self, text: str = "", top: int | None = 20) -> list[Feature]:
        """Features whose label holds `text`, or that fire on, follow or promote a token that does.

        Case is ignored. If some token is `text` as a whole word, tokens that merely contain it do not count.
        An empty search lists the labelled features, and then common ones with the best automatic labels.
        """
        tables = []
        for owner in (self, *self._coded.values()):
            labels = owner._store.labels()
            tables += [owner._table(layer, labels) for layer in owner._store.widths]
        tables += [self._class_table(kind) for kind in self._classes]
        wanted = text.strip().casefold()
        spelled = [token_text(s).strip().casefold() for s in self._spellings]
        words = [token for token, text in enumerate(spelled) if text == wanted]
        tokens = words or [token for token, text in enumerate(spelled) if wanted in text]
        relevance = [table.relevance(text.strip(), tokens) for table in tables]
        for kind in OWN_TOKENS if wanted and words and self._token_layers else ():
            tables.append(self._token_table(kind, self._token_layers[0], words))
            relevance.append(np.full(len(words), _WHOLE_WORD))
        sizes = np.concatenate([np.empty(0), *relevance])
        places = [(table, i) for table in tables for i in range(len(table.index))]
        found = (places[i] for i in largest(sizes, top) if sizes[i] > 0)
        return [Description(table, i, self._spelling).feature() for table, i in found]

    def labels(self) -> dict[str, str]:
        """Those that users have set."""
        stores = [part._store for part in (self, *self._classes.values(), *self._coded.values())]
        return {
            feature_name(*feature, store.letter): label
            for store in stores
            for feature, label in store.labels().items()
        }

    def set_labels(self, labels: Mapping[str, str]) -> None:
        """Save labels with the dictionaries, for graphs traced from now on. An empty one removes a label."""
        changes: dict[Features, dict[FeatureId, str]] = defaultdict(dict)
        for name, label in labels.items():
            if (node := self._token_feature(name)) is None:
                owner = self._owner(name)
                changes[owner][owner._parse(name)] = label
            elif node.kind in CLASSES:
                changes[self._classes[node.kind]][CLASS_LAYER, node.index] = label
            else:
                raise ValueError(f"{name} is labelled by its token: rename its node in a graph (annotate)")
        for owner, changed in changes.items():
            owner._store.update_labels(changed)

    def import_labels(self, path: str | os.PathLike[str]) -> int:
        """Set the labels in a JSON or CSV file, all or none, and say how many there were.

        Neuronpedia's published explanations can be given as they are, as one batch or a folder of them.
        They never replace a label.
        """
        labels = read_labels(Path(path), self._store, self.labels())
        replaced = [
            f"{name} {quote(old)}" for name, old in self.labels().items() if labels.get(name, old) != old
        ]
        self.set_labels(labels)
        if replaced:
            warnings.warn(
                f"{path} has replaced {len(replaced):,} earlier labels, such as {', '.join(replaced[:5])}",
                stacklevel=2,
            )
        return len(labels)

    def _owner(self, name: str) -> "Features":
        """Those of the sublayers that a name is of, if there are dictionaries of sublayers."""
        if not self._coded:
            return self
        if (kind := _CODED_KINDS.get(letter_of(name))) is None or kind not in self._coded:
            examples = " or ".join(feature_name(4, 732, letter) for letter in self._store.parts)
            raise ValueError(f"{name!r} is no feature of these dictionaries: write one like {examples}")
        return self._coded[kind]

    def _parse(self, name: str) -> FeatureId:
        return self._store.checked(*parse_feature(name, self._store.letter))

    def _token_feature(self, name: str) -> NodeName | None:
        """The token's own feature or the class that this names, if it has the form of either."""
        name = name.strip()
        placed = name if is_node_name(name) else f"{name}@0"
        if (
            not is_node_name(placed)
            or unplaced(with_token_id(placed, lambda _: 0)).kind not in TOKEN_FEATURES
        ):
            return None
        if not self._token_layers:
            raise ValueError(f"{name} is a token feature, and there are none here: ask for --token-features")
        node = unplaced(with_token_id(placed, self._token_id))
        if node.layer not in self._token_layers:
            raise ValueError(
                f"{name} does not exist: token features are in layers 1-{self._token_layers[-1]}"
            )
        if node.kind in self._classes:
            self._classes[node.kind]._store.checked(CLASS_LAYER, node.index)
        elif node.kind not in OWN_TOKENS or node.index >= len(self._spellings):
            classes = ", or a class such as L5:onc12" if self._classes else ""
            raise ValueError(f'{name} has no card: name a token of the model, as in L5:on" Aunt"{classes}')
        return node

    def _token_id(self, text: str) -> int:
        if (spelled := text.encode()) not in self._spellings:
            remedy = f"{quote(' ' + text)} is one" if b" " + spelled in self._spellings else "give one token"
            raise ValueError(f"{quote(text)} is no token of the model: {remedy}")
        # Tokens for raw bytes come first, and are not the ones that text is read as.
        return len(self._spellings) - 1 - self._spellings[::-1].index(spelled)

    @cached_property
    def _spellings(self) -> list[bytes]:
        return self._store.spellings() if self._store.described else []

    def _spelling(self, token: int) -> bytes:
        return self._spellings[token] if token < len(self._spellings) else f"<unused {token}>".encode()

    def _token_table(self, kind: Kind, layer: int, indices: Sequence[int]) -> FeatureTable:
        """The descriptions of some classes, or of some tokens' own features."""
        index = np.array(indices, dtype=np.int32)
        table = self._class_table(kind)[index] if kind in CLASSES else FeatureTable.of(kind, index=index)
        return replace(table, layer=np.full_like(index, layer))

    def _class_table(self, kind: Kind) -> FeatureTable:
        classes = self._classes[kind]
        return classes._table(CLASS_LAYER, classes._store.labels(), kind)

    def _table(self, layer: int, labels: Mapping[FeatureId, str], kind: Kind | None = None) -> FeatureTable:
        kind = _CODED_KINDS.get(self._store.letter, Kind.FEATURE) if kind is None else kind
        if not (self._store.described or labels or self.labels()):
            raise ValueError(
                "published dictionaries come without examples: find some first, with "
                "`qktrace features DICTIONARIES --scan` or Tracer.scan_features, or import their labels"
            )
        # The columns are read first, because that checks the declared width.
        columns = self._columns(layer) if self._store.described else {}
        index = np.arange(self._store.widths[layer], dtype=np.int32)
        given = {
            feature: label
            for (born, feature), label in labels.items()
            if born == layer and feature < len(index)
        }
        label = np.zeros(len(index), dtype=f"U{max([1, *map(len, given.values())])}")
        label[list(given)] = list(given.values())
        try:
            return FeatureTable.of(
                kind, layer=np.full_like(index, layer), index=index, label=label, **columns
            )
        except TypeError as error:
            raise ValueError(
                f"the features in {self._store.home} are damaged ({error}): restore them"
            ) from None


class Labeller:
    """Features as they are labelled at one moment, for one pass of the engine."""

    def __init__(self, features: Features) -> None:
        self._features = features
        owners = {Kind.FEATURE: features, **features._coded}
        self._given = given = {kind: owner._store.labels() for kind, owner in owners.items()}
        self._described = features._store.described
        self._table = cache(lambda kind, layer: owners[kind]._table(layer, given[kind]))
        self._class_table = cache(features._class_table)

    def describe(self, unit: Unit) -> Description | None:
        """Of a class or a learned feature. A published one has none before it is scanned or labelled."""
        kind, layer, index = unit
        if kind in CLASSES:
            return Description(self._class_table(kind), index, self._features._spelling)
        if self._described or (layer, index) in self._given[kind]:
            return Description(self._table(kind, layer), index, self._features._spelling)
        return None

    def extract(self, units: Iterable[Unit]) -> tuple[FeatureTable, dict[int, bytes]]:
        """What a graph carries of these features, and the spellings of the tokens in it."""
        indices = defaultdict(list)
        for kind, layer, index in sorted(units):
            if kind not in LEARNED or self.describe((kind, layer, index)):
                indices[kind, layer].append(index)
        table = FeatureTable.joined([self._rows(*place, chosen) for place, chosen in indices.items()])
        table = replace(
            table, label=np.array([printable(label) for label in table.label.tolist()], dtype=np.str_)
        )
        tokens = table.tokens()
        return table, dict(zip(tokens, map(self._features._spelling, tokens), strict=True))

    def _rows(self, kind: Kind, layer: int, indices: Sequence[int]) -> FeatureTable:
        if kind in LEARNED:
            return self._table(kind, layer)[np.array(indices)]
        return self._features._token_table(kind, layer, indices)
