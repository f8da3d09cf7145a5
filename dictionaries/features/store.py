"""The files that describe features, and the user's labels. Nothing here imports torch."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray
from platformdirs import user_data_path
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from dictionaries.sites import LETTERS, Site
from dictionaries.storage.manifest import Manifest, check_not_replaced
from graphs.io.atomic import replacing

Columns = dict[str, NDArray[Any]]  # one row a feature; docs/reference/file-formats.md lists them
FeatureId = tuple[int, int]  # a layer, and a number in it

_NAME = re.compile(r"L(\d+):(f|a|t|n|onc|afterc)(\d+)(?:@-?\d+)?", re.ASCII)
_NOUNS = {
    "f": "feature",
    "a": "attention feature",
    "t": "MLP feature",
    "n": "neuron",
    "onc": "class",
    "afterc": "class",
}

CLASSES_FOLDER = "classes"
_SUBLAYERS_FOLDER = "sublayers"
CLASS_LAYER = 1  # a class is the same in every layer, and is stored under this one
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


def feature_name(layer: int, index: int, letter: str = "f") -> str:
    return f"L{layer}:{letter}{index}"


def letter_of(name: str) -> str:
    """That of a class's name or of a sublayer's feature's, and for any other name `f`."""
    match = _NAME.fullmatch(name.strip())
    return match[2] if match and match[2] != "n" else "f"


def parse_feature(name: str, letter: str = "f") -> FeatureId:
    """Reads a feature's name, or with the letter `n` a neuron's. A node's position is ignored."""
    if (match := _NAME.fullmatch(name.strip())) is None or match[2] != letter:
        raise ValueError(f"{name!r} is not a {_NOUNS[letter]}'s name: write one like L5:{letter}732")
    return int(match[1]), int(match[3])


def _unowned() -> None:
    """A store that is named by its fingerprint, or is still being written, cannot have changed hands."""


@dataclass(frozen=True)
class FeatureStore:
    home: Path
    widths: Mapping[int, int]  # by layer
    required: bool  # descriptions are part of a folder that qktrace trained, so their absence is damage
    letter: str = "f"  # of their names: `n` for a model's neurons
    check_owner: Callable[[], None] = _unowned  # refuses a folder that now has other dictionaries
    parts: Mapping[str, "FeatureStore"] = field(default_factory=dict)  # of sublayers' features, by letter
    neuronpedia: Mapping[str, str] = field(default_factory=dict)  # its ids, by starts of names such as `L5:f`
    unlisted_for: str | None = None  # the model of published dictionaries that are of no sae_lens release

    @property
    def described(self) -> bool:
        return self.required or self._file("vocabulary").is_file()

    @property
    def has_tested_labels(self) -> bool:
        return all(self._file(f"labels_{layer}").exists() for layer in self.widths)

    def part(self, site: Site) -> "FeatureStore":
        return self.parts.get(LETTERS[site.sublayer.kind], self)

    def checked(self, layer: int, index: int) -> FeatureId:
        name = feature_name(layer, index, self.letter)
        noun = _NOUNS[self.letter]
        if layer not in self.widths:
            raise ValueError(f"{name} does not exist: there are {noun}s in layers {list(self.widths)}")
        if noun == "class" and not 0 <= index < self.widths[layer]:
            raise ValueError(f"class {index} does not exist: there are classes 0-{self.widths[layer] - 1}")
        if not 0 <= index < self.widths[layer]:
            raise ValueError(f"{name} does not exist: layer {layer} has {noun}s 0-{self.widths[layer] - 1}")
        return layer, index

    def columns(self, layer: int) -> Columns:
        found = self._read(f"layer_{layer}")
        if self._file(f"labels_{layer}").exists():
            found |= self._read(f"labels_{layer}")
            found["label_kind"] = np.take(LABEL_KINDS, found["label_kind"], mode="clip")
        if {len(column) for column in found.values()} != {self.widths[layer]}:
            raise ValueError(f"{self._file(f'layer_{layer}')} is for other dictionaries: restore the folder")
        return found

    def spellings(self) -> list[bytes]:
        """Of every token, by id."""
        found = self._read("vocabulary")
        data, ends = found["data"].tobytes(), found["offsets"].tolist()
        return [data[start:end] for start, end in pairwise(ends)]

    def write_columns(self, layer: int, columns: Columns) -> None:
        """Examples from training are never replaced, because a scan would not find those of a focus."""
        kinds, codes = np.unique(columns["label_kind"], return_inverse=True)
        columns = columns | {"label_kind": np.array([LABEL_KINDS.index(kind) for kind in kinds], int)[codes]}
        for file, of_labels in ((f"labels_{layer}", True), (f"layer_{layer}", False)):
            if self.required and not of_labels and self._file(file).exists():
                continue
            tensors = {
                name: _compact(c) for name, c in columns.items() if name.startswith(_LABEL) == of_labels
            }
            with replacing(self._file(file)) as temporary:
                save_file(tensors, temporary)

    def write_spellings(self, spellings: Sequence[bytes]) -> None:
        """This comes last, and marks the descriptions as complete."""
        data, offsets = np.frombuffer(b"".join(spellings), np.uint8), np.cumsum([0, *map(len, spellings)])
        with replacing(self._file("vocabulary")) as temporary:
            save_file({"data": data, "offsets": offsets}, temporary)

    def labels(self) -> dict[FeatureId, str]:
        self.check_owner()
        if not (path := self.home / "labels.json").exists():
            return {}
        try:
            return {
                parse_feature(name, self.letter): label.strip()
                for name, label in json.loads(path.read_bytes()).items()
            }
        except (ValueError, AttributeError) as error:
            raise ValueError(f"{path} is damaged ({error}): mend it, or move it away") from None

    def update_labels(self, changes: Mapping[FeatureId, str]) -> None:
        """An empty label takes the user's away. Either all changes are made, or none."""
        changes = {self.checked(*feature): " ".join(label.split()) for feature, label in changes.items()}
        for feature, label in changes.items():
            if len(label) > MOST_LABEL_CHARACTERS:
                raise ValueError(
                    f"the label of {feature_name(*feature, self.letter)} has {len(label):,} characters, and "
                    f"the limit is {MOST_LABEL_CHARACTERS:,}: shorten it"
                )
        self.home.mkdir(parents=True, exist_ok=True)
        with FileLock(self.home / ".labels.lock"), replacing(self.home / "labels.json") as temporary:
            merged = sorted((self.labels() | changes).items())
            document = {feature_name(layer, i, self.letter): label for (layer, i), label in merged if label}
            temporary.write_text(json.dumps(document, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")

    def _file(self, name: str) -> Path:
        self.check_owner()
        return self.home / "features" / f"{name}.safetensors"

    def _read(self, name: str) -> Columns:
        try:
            with safe_open(self._file(name), "np") as file:
                return {key: file.get_tensor(key) for key in list(file.keys())}
        except (OSError, SafetensorError) as error:
            raise ValueError(f"{self._file(name)} cannot be read ({error}): restore the folder") from error


def untested(n: int) -> Columns:
    """The label columns of `n` features that were described before labels had tests."""
    return {
        "label_kind": np.full(n, ""),
        "label_tokens": np.full((n, 3), -1, np.int32),
        "label_numbers": np.zeros((n, 2), np.int32),
        "label_score": np.zeros(n, np.float32),
        "label_passed": np.zeros(n, np.bool_),
    }


def _compact(column: NDArray[Any]) -> NDArray[Any]:
    return np.ascontiguousarray(column, {"f": np.float32, "i": np.int32, "b": np.bool_}[column.dtype.kind])


def class_stores(
    folder: Path, n_classes: int, check_owner: Callable[[], None] = _unowned
) -> dict[str, FeatureStore]:
    """By side: `on` and `after`."""
    return {
        side: FeatureStore(
            folder / CLASSES_FOLDER / side, {CLASS_LAYER: n_classes}, True, f"{side}c", check_owner
        )
        for side in ("on", "after")
    }


def site_store(
    home: Path, widths: Mapping[Site, int], required: bool, check_owner: Callable[[], None] = _unowned
) -> FeatureStore:
    """Of dictionaries with these outputs. Its parts have those of attention and of the MLPs, by block."""
    of_stream = {site.block: width for site, width in widths.items() if site.is_residual}
    of_sublayers = {site.sublayer: width for site, width in widths.items() if not site.is_residual}
    parts = {
        letter: FeatureStore(home / _SUBLAYERS_FOLDER / kind, by_block, required, letter, check_owner)
        for kind, letter in LETTERS.items()
        if (by_block := {sub.block: width for sub, width in of_sublayers.items() if sub.kind == kind})
    }
    return FeatureStore(home, of_stream, required, check_owner=check_owner, parts=parts)


def data_folder(kind: str, fingerprint: str) -> Path:
    """Where the examples and labels go of what has no folder of ours: published SAEs, and neurons."""
    return user_data_path("qktrace") / kind / fingerprint


def published_store(fingerprint: str, widths: Mapping[int, int], letter: str = "f") -> FeatureStore:
    """That of published SAEs of the residual stream, or with another letter, of one kind of sublayer."""
    home = data_folder("published", fingerprint)
    if letter == "f":
        return FeatureStore(home, widths, required=False)
    kind = next(kind for kind in LETTERS if LETTERS[kind] == letter)
    return FeatureStore(home / _SUBLAYERS_FOLDER / kind, widths, False, letter)


def own_store(folder: Path, manifest: Manifest) -> FeatureStore:
    check_owner = partial(check_not_replaced, folder, manifest.fingerprint)
    return site_store(folder, dict.fromkeys(manifest.outputs, manifest.settings.width), True, check_owner)
