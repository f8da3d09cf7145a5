"""The files that describe features, and the user's labels. Nothing here imports torch."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray
from platformdirs import user_data_path
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from dictionaries.sites import Site
from dictionaries.storage.manifest import Manifest, check_not_replaced
from graphs.io.atomic import replacing

Columns = dict[str, NDArray[Any]]  # one row a feature; docs/reference/file-formats.md lists them

CLASSES_FOLDER = "classes"
# What an automatic label claims. The numbers are part of the format. The first is for one that has no test.
LABEL_KINDS = (
    "",
    *("on", "after", "before", "expecting"),
    *("on like", "after like", "before like", "expecting like"),
    *("pair", "repeat", "repeated phrase", "quotes", "brackets", "position", "earlier", "promotes"),
)
MOST_LABEL_CHARACTERS = 5_000
PASSING_SCORE = 0.5  # of a label's test
_LABEL = "label_"  # these columns have a file of their own, which older folders lack


class FeatureKind(StrEnum):
    """Each value is the letter in such a feature's name."""

    RESIDUAL = "f"
    ATTENTION = "a"
    MLP = "t"
    NEURON = "n"
    ON_CLASS = "onc"
    AFTER_CLASS = "afterc"

    @property
    def noun(self) -> str:
        nouns = {"f": "feature", "a": "attention feature", "t": "MLP feature", "n": "neuron"}
        return nouns.get(self, "class")


_SUBFOLDERS = {
    FeatureKind.ATTENTION: "sublayers/attention",
    FeatureKind.MLP: "sublayers/mlp",
    FeatureKind.ON_CLASS: f"{CLASSES_FOLDER}/on",
    FeatureKind.AFTER_CLASS: f"{CLASSES_FOLDER}/after",
}
_NAME = re.compile(rf"L(\d+):({'|'.join(FeatureKind)})(\d+)(?:@-?\d+)?", re.ASCII)


class FeatureGroup(NamedTuple):
    """Features that are stored together: one dictionary's, one MLP's neurons, or one side's classes."""

    kind: FeatureKind
    layer: int

    @classmethod
    def of(cls, output: Site) -> "FeatureGroup":
        """That of the dictionary which reconstructs this site."""
        if output.is_residual:
            return cls(FeatureKind.RESIDUAL, output.block)
        return cls(FeatureKind.MLP if output.sublayer.kind == "mlp" else FeatureKind.ATTENTION, output.block)

    def __str__(self) -> str:
        """How its features' names start, such as `L5:f`."""
        return f"L{self.layer}:{self.kind}"


# By side. A class is the same in every layer, and is stored under the first.
CLASS_GROUPS = {
    "on": FeatureGroup(FeatureKind.ON_CLASS, 1),
    "after": FeatureGroup(FeatureKind.AFTER_CLASS, 1),
}


class FeatureId(NamedTuple):
    kind: FeatureKind
    layer: int
    number: int

    @classmethod
    def parse(cls, name: str, kinds: Sequence[FeatureKind]) -> "FeatureId":
        """Reads a name that a user wrote, which must be of one of these kinds. A position is ignored."""
        if (match := _NAME.fullmatch(name.strip())) is None or match[2] not in kinds:
            noun = "neuron" if FeatureKind.NEURON in kinds else "feature"
            examples = " or ".join(str(cls(kind, 5, 732)) for kind in kinds if kind.noun != "class")
            raise ValueError(f"{name!r} is not a {noun}'s name: write one like {examples}")
        return cls(FeatureKind(match[2]), int(match[1]), int(match[3]))

    @property
    def group(self) -> FeatureGroup:
        return FeatureGroup(self.kind, self.layer)

    def __str__(self) -> str:
        return f"{self.group}{self.number}"


@dataclass(frozen=True)
class FeatureStore:
    home: Path
    widths: Mapping[FeatureGroup, int]
    required: bool = False  # descriptions are part of a folder that qktrace trained: their absence is damage
    owner: str = ""  # the fingerprint of that folder's dictionaries when it was opened
    neuronpedia: Mapping[FeatureGroup, str] = field(default_factory=dict)  # the dictionaries' ids there
    unlisted_for: str | None = None  # the model of published dictionaries that are of no sae_lens release
    model: str = ""  # the signature of the model in use, if any. Examples found with another do not count

    @property
    def kinds(self) -> list[FeatureKind]:
        return list(dict.fromkeys(group.kind for group in self.widths))

    @property
    def described(self) -> bool:
        if self.required or not self._vocabulary.is_file():
            return self.required
        scanned = _read(self._vocabulary).get("model")  # which scans by earlier releases lack
        return scanned is None or self.model in ("", scanned.tobytes().decode())

    @property
    def has_tested_labels(self) -> bool:
        return all(self._file(group, "labels").exists() for group in self.widths)

    def check_owner(self) -> None:
        """Refuses a folder that now has other dictionaries."""
        if self.owner:
            check_not_replaced(self.home, self.owner)

    def checked(self, feature: FeatureId) -> FeatureId:
        noun = feature.kind.noun
        if feature.group not in self.widths:
            layers = [group.layer for group in self.widths if group.kind == feature.kind]
            where = f"{noun}s in layers {layers}" if layers else f"no {noun}s here"
            raise ValueError(f"{feature} does not exist: there are {where}")
        if not 0 <= feature.number <= (last := self.widths[feature.group] - 1):
            if feature.group in CLASS_GROUPS.values():
                raise ValueError(f"class {feature.number} does not exist: there are classes 0-{last}")
            raise ValueError(f"{feature} does not exist: layer {feature.layer} has {noun}s 0-{last}")
        return feature

    def columns(self, group: FeatureGroup) -> Columns:
        found = _read(self._file(group, "layer"))
        if {len(column) for column in found.values()} == {self.widths[group]}:
            found |= self._label_columns(group)
        if {len(column) for column in found.values()} != {self.widths[group]}:
            raise ValueError(f"{self._file(group, 'layer')} is for other dictionaries: restore the folder")
        return found

    def spellings(self) -> list[bytes]:
        """Of every token, by id."""
        found = _read(self._vocabulary)
        data, ends = found["data"].tobytes(), found["offsets"].tolist()
        return [data[start:end] for start, end in pairwise(ends)]

    def write_columns(self, group: FeatureGroup, columns: Columns) -> None:
        """Examples from training are never replaced, because a scan would not find those of a focus."""
        kinds, codes = np.unique(columns["label_kind"], return_inverse=True)
        columns = columns | {"label_kind": np.array([LABEL_KINDS.index(kind) for kind in kinds], int)[codes]}
        of_labels = {name: columns.pop(name) for name in list(columns) if name.startswith(_LABEL)}
        _write(self._file(group, "labels"), {name: _compact(column) for name, column in of_labels.items()})
        if not (self.required and self._file(group, "layer").exists()):
            _write(self._file(group, "layer"), {name: _compact(column) for name, column in columns.items()})

    def write_spellings(self, spellings: Sequence[bytes]) -> None:
        """This comes last, and marks the descriptions as complete."""
        data, offsets = np.frombuffer(b"".join(spellings), np.uint8), np.cumsum([0, *map(len, spellings)])
        model = {"model": np.frombuffer(self.model.encode(), np.uint8)} if self.model else {}
        _write(self._vocabulary, {"data": data, "offsets": offsets, **model})

    def forget_scan(self) -> None:
        """Before another is written, so that a stop half-way leaves no mix of two."""
        if not self.required:
            self._vocabulary.unlink(missing_ok=True)

    def labels(self) -> dict[FeatureId, str]:
        return {feature: label for kind in self.kinds for feature, label in self._labels_of(kind).items()}

    def update_labels(self, changes: Mapping[FeatureId, str]) -> None:
        """An empty label takes the user's away. If any change is refused, none is made."""
        changes = {self.checked(feature): " ".join(label.split()) for feature, label in changes.items()}
        for feature, label in changes.items():
            if len(label) > MOST_LABEL_CHARACTERS:
                raise ValueError(
                    f"the label of {feature} has {len(label):,} characters, and the limit is "
                    f"{MOST_LABEL_CHARACTERS:,}: shorten it"
                )
        for kind in {feature.kind for feature in changes}:
            folder = self._folder(kind)
            folder.mkdir(parents=True, exist_ok=True)
            with FileLock(folder / ".labels.lock"), replacing(folder / "labels.json") as temporary:
                merged = sorted((self._labels_of(kind) | changes).items())
                document = {
                    str(feature): label for feature, label in merged if label and feature.kind == kind
                }
                text = json.dumps(document, indent=2, ensure_ascii=False)
                temporary.write_text(text + "\n", encoding="utf-8")

    def _labels_of(self, kind: FeatureKind) -> dict[FeatureId, str]:
        """The file is the user's to edit, so it names features as they would."""
        if not (path := self._folder(kind) / "labels.json").exists():
            return {}
        try:
            by_name = json.loads(path.read_bytes())
            return {FeatureId.parse(name, [kind]): label.strip() for name, label in by_name.items()}
        except (ValueError, AttributeError) as error:
            raise ValueError(f"{path} is damaged ({error}): mend it, or move it away") from None

    def _label_columns(self, group: FeatureGroup) -> Columns:
        """Features that were described before labels had tests have no such file, and get blank ones."""
        if (path := self._file(group, "labels")).exists():
            found = _read(path)
            return found | {"label_kind": np.take(LABEL_KINDS, found["label_kind"], mode="clip")}
        n = self.widths[group]
        return {
            "label_kind": np.full(n, ""),
            "label_tokens": np.full((n, 3), -1, np.int32),
            "label_numbers": np.zeros((n, 2), np.int32),
            "label_score": np.zeros(n, np.float32),
            "label_passed": np.zeros(n, np.bool_),
        }

    def _folder(self, kind: FeatureKind) -> Path:
        self.check_owner()
        return self.home / _SUBFOLDERS.get(kind, "")

    def _file(self, group: FeatureGroup, stem: str) -> Path:
        return self._folder(group.kind) / "features" / f"{stem}_{group.layer}.safetensors"

    @property
    def _vocabulary(self) -> Path:
        self.check_owner()
        return self.home / "features" / "vocabulary.safetensors"


def _read(path: Path) -> Columns:
    try:
        with safe_open(path, "np") as file:
            return {key: file.get_tensor(key) for key in list(file.keys())}
    except (OSError, SafetensorError) as error:
        raise ValueError(f"{path} cannot be read ({error}): restore the folder") from error


def _write(path: Path, columns: Columns) -> None:
    with replacing(path) as temporary:
        save_file(columns, temporary)


def _compact(column: NDArray[Any]) -> NDArray[Any]:
    return np.ascontiguousarray(column, {"f": np.float32, "i": np.int32, "b": np.bool_}[column.dtype.kind])


def data_folder(kind: str, fingerprint: str) -> Path:
    """Where the examples and labels go of what has no folder of ours: published SAEs, and neurons."""
    return user_data_path("qktrace") / kind / fingerprint


def own_store(folder: Path, manifest: Manifest) -> FeatureStore:
    """That of a folder which qktrace trained."""
    widths = dict.fromkeys(map(FeatureGroup.of, manifest.outputs), manifest.settings.width)
    if manifest.token_features is not None:
        widths |= dict.fromkeys(CLASS_GROUPS.values(), manifest.token_features.classes)
    return FeatureStore(folder, widths, required=True, owner=manifest.fingerprint)
