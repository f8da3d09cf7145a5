"""Reading, searching and labelling features. For a folder that qktrace trained, this needs no torch."""

import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from dictionaries.features.label_files import read_labels
from dictionaries.features.store import Columns, FeatureGroup, FeatureId, FeatureKind, FeatureStore, own_store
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

_NODE_KINDS = {
    FeatureKind.RESIDUAL: Kind.FEATURE,
    FeatureKind.ATTENTION: Kind.ATTN_FEATURE,
    FeatureKind.MLP: Kind.MLP_FEATURE,
    FeatureKind.NEURON: Kind.NEURON,
    FeatureKind.ON_CLASS: Kind.ON_CLASS,
    FeatureKind.AFTER_CLASS: Kind.AFTER_CLASS,
}
_FEATURE_KINDS = {node_kind: kind for kind, node_kind in _NODE_KINDS.items()}
_WHOLE_WORD = 2.5  # the relevance of a token's own features to a search for it: below only a user's label


def stored_id(unit: Unit) -> FeatureId:
    """Where a store has that feature, neuron or class. A class of any layer is under the first."""
    kind, layer, index = unit
    return FeatureId(_FEATURE_KINDS[kind], 1 if kind in CLASSES else layer, index)


class Features:
    """Get one from `Features.load` or `Tracer.features`. A feature is named as `L5:f732`, or as a node.

    A feature of a transcoder is named as `L4:t732`, and one of attention as `L4:a732`.
    Token features are named as `L5:on25737`, `L5:on" Aunt"` or `L5:afterc12`. They have the same number in
    every layer, so lists give them once, under layer 1.
    """

    _expected_kind = FeatureKind.RESIDUAL  # of a name, if the store has no features at all
    _token_layers = range(0)  # that have token features

    def __init__(self, store: FeatureStore, manifest: Manifest | None = None) -> None:
        self._store = store
        if manifest is not None and manifest.token_features is not None:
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
        return self._cards([self._parse(name)], Labeller(self))[0]

    def search(self, text: str = "", top: int | None = 20) -> list[Feature]:
        """Features whose label holds `text`, or that fire on, follow or promote a token that does.

        Case is ignored. If some token is `text` as a whole word, tokens that merely contain it do not count.
        An empty search lists the labelled features, and then common ones with the best automatic labels.
        """
        labeller = Labeller(self)
        tables = [labeller.group_table(group) for group in self._store.widths]
        wanted = text.strip().casefold()
        spelled = [token_text(s).strip().casefold() for s in self._spellings]
        words = [token for token, text in enumerate(spelled) if text == wanted]
        tokens = words or [token for token, text in enumerate(spelled) if wanted in text]
        relevance = [table.relevance(text.strip(), tokens) for table in tables]
        units = [
            (_NODE_KINDS[kind], layer, i) for (kind, layer), n in self._store.widths.items() for i in range(n)
        ]
        for kind in OWN_TOKENS if wanted and self._token_layers else ():
            units += [(kind, self._token_layers[0], token) for token in words]
            relevance.append(np.full(len(words), _WHOLE_WORD))
        sizes = np.concatenate([np.empty(0), *relevance])
        return self._cards([units[i] for i in largest(sizes, top) if sizes[i] > 0], labeller)

    def labels(self) -> dict[str, str]:
        """Those that users have set."""
        return {str(feature): label for feature, label in self._store.labels().items()}

    def set_labels(self, labels: Mapping[str, str]) -> None:
        """Save labels with the dictionaries, for graphs traced from now on. An empty one removes a label."""
        changes = {}
        for name, label in labels.items():
            if (unit := self._parse(name))[0] in OWN_TOKENS:
                raise ValueError(f"{name} is labelled by its token: rename its node in a graph (annotate)")
            changes[stored_id(unit)] = label
        self._store.update_labels(changes)

    def import_labels(self, path: str | os.PathLike[str]) -> int:
        """Set the labels in a JSON or CSV file, all or none, and say how many there were.

        Neuronpedia's published explanations can be given as they are, as one batch or a folder of them.
        They never replace a label.
        """
        before = self._store.labels()
        labels = {
            stored_id(self._checked((_NODE_KINDS[feature.kind], feature.layer, feature.number))): label
            for feature, label in read_labels(Path(path), self._store, before).items()
        }
        self._store.update_labels(labels)
        replaced = [
            f"{feature} {quote(old)}" for feature, old in before.items() if labels.get(feature, old) != old
        ]
        if replaced:
            warnings.warn(
                f"{path} has replaced {len(replaced):,} earlier labels, such as {', '.join(replaced[:5])}",
                stacklevel=2,
            )
        return len(labels)

    def _parse(self, name: str) -> Unit:
        """What a user's name stands for, if that exists."""
        name = name.strip()
        placed = name if is_node_name(name) else f"{name}@0"
        if is_node_name(placed) and unplaced(with_token_id(placed, lambda _: 0)).kind in TOKEN_FEATURES:
            self._check_has_tokens(name)
            node = unplaced(with_token_id(placed, self._token_id))
            return self._checked((node.kind, node.layer, node.index))
        feature = FeatureId.parse(name, self._store.kinds or [self._expected_kind])
        return self._checked((_NODE_KINDS[feature.kind], feature.layer, feature.number))

    def _checked(self, unit: Unit) -> Unit:
        kind, layer, index = unit
        if kind in TOKEN_FEATURES:
            name = NodeName(kind, layer, index=index).unit
            self._check_has_tokens(name)
            if layer not in self._token_layers:
                raise ValueError(
                    f"{name} does not exist: token features are in layers 1-{self._token_layers[-1]}"
                )
            if kind in OWN_TOKENS and index < len(self._spellings):
                return unit
            has_classes = FeatureKind.ON_CLASS in self._store.kinds
            if kind not in CLASSES or not has_classes:
                classes = ", or a class such as L5:onc12" if has_classes else ""
                raise ValueError(
                    f'{name} has no card: name a token of the model, as in L5:on" Aunt"{classes}'
                )
        self._store.checked(stored_id(unit))
        return unit

    def _check_has_tokens(self, name: str) -> None:
        if not self._token_layers:
            raise ValueError(f"{name} is a token feature, and there are none here: ask for --token-features")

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

    @cached_property
    def _columns(self) -> Callable[[FeatureGroup], Columns]:
        return cache(self._store.columns)

    def _cards(self, units: Sequence[Unit], labeller: "Labeller") -> list[Feature]:
        table = self._table(units, labeller)
        rows = table.rows()
        return [Description(table, rows[unit], self._spelling).feature() for unit in units]

    def _table(self, units: Iterable[Unit], labeller: "Labeller") -> FeatureTable:
        """The descriptions of these, sorted."""
        tables = []
        for (kind, layer), together in groupby(sorted(units), lambda unit: unit[:2]):
            index = np.array([unit[2] for unit in together], dtype=np.int32)
            if kind in OWN_TOKENS:
                table = self._own_tokens(kind, layer, index)
            else:
                table = labeller.group_table(stored_id((kind, layer, 0)).group)[index]
            tables.append(replace(table, layer=np.full_like(index, layer)))
        return FeatureTable.joined(tables)

    def _own_tokens(self, kind: Kind, layer: int, tokens: NDArray[np.int32]) -> FeatureTable:
        """A token's own feature is described by that token, and has nothing in the store."""
        return FeatureTable.of(kind, index=tokens)


class Labeller:
    """Features as they are labelled at one moment, for one call or one pass of the engine."""

    def __init__(self, features: Features) -> None:
        self._features = features
        self._labels = features._store.labels()
        self._described = features._store.described
        self._tables: dict[FeatureGroup, FeatureTable] = {}

    def describe(self, unit: Unit) -> Description | None:
        """Of a class or a learned feature. A published one has none before it is scanned or labelled."""
        feature = stored_id(unit)
        if self._described or feature in self._labels:
            return Description(self.group_table(feature.group), feature.number, self._features._spelling)
        return None

    def extract(self, units: Iterable[Unit]) -> tuple[FeatureTable, dict[int, bytes]]:
        """What a graph carries of these features, and the spellings of the tokens in it."""
        known = (unit for unit in units if self._described or unit[0] not in LEARNED or self.describe(unit))
        table = self._features._table(known, self)
        table = replace(
            table, label=np.array([printable(label) for label in table.label.tolist()], dtype=np.str_)
        )
        tokens = table.tokens()
        return table, dict(zip(tokens, map(self._features._spelling, tokens), strict=True))

    def group_table(self, group: FeatureGroup) -> FeatureTable:
        """Every feature of the group, in order."""
        if group not in self._tables:
            self._tables[group] = self._read(group)
        return self._tables[group]

    def _read(self, group: FeatureGroup) -> FeatureTable:
        store = self._features._store
        if not (self._described or self._labels):
            raise ValueError(
                "published dictionaries come without examples: find some first, with "
                "`qktrace features DICTIONARIES --scan` or Tracer.scan_features, or import their labels"
            )
        # The columns are read first, because that checks the declared width.
        columns = self._features._columns(group) if self._described else {}
        index = np.arange(store.widths[group], dtype=np.int32)
        given = {
            feature.number: label
            for feature, label in self._labels.items()
            if feature.layer == group.layer and feature.kind == group.kind and feature.number < len(index)
        }
        label = np.zeros(len(index), dtype=f"U{max([1, *map(len, given.values())])}")
        label[list(given)] = list(given.values())
        layer = np.full_like(index, group.layer)
        try:
            return FeatureTable.of(_NODE_KINDS[group.kind], layer=layer, index=index, label=label, **columns)
        except TypeError as error:
            raise ValueError(f"the features in {store.home} are damaged ({error}): restore them") from None
