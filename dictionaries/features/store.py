"""The files that describe features, and the user's labels. Nothing here imports torch."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray
from platformdirs import user_data_path
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from dictionaries.disk import replacing
from dictionaries.manifest import Manifest

Columns = dict[str, NDArray[Any]]  # one row a feature; docs/file-formats.md lists them
FeatureId = tuple[int, int]  # a layer, and a number in it

_NAME = re.compile(r"L(\d+):([fn])(\d+)(?:@-?\d+)?", re.ASCII)
_NOUNS = {"f": "feature", "n": "neuron"}


def feature_name(layer: int, index: int, letter: str = "f") -> str:
    return f"L{layer}:{letter}{index}"


def parse_feature(name: str, letter: str = "f") -> FeatureId:
    """Reads a feature's name, or with the letter `n` a neuron's. A node's position is ignored."""
    if (match := _NAME.fullmatch(name.strip())) is None or match[2] != letter:
        raise ValueError(f"{name!r} is not a {_NOUNS[letter]}'s name: write one like L5:{letter}732")
    return int(match[1]), int(match[3])


@dataclass(frozen=True)
class FeatureStore:
    home: Path
    widths: Mapping[int, int]  # by layer
    required: bool  # descriptions are part of a folder that qktrace trained, so their absence is damage
    letter: str = "f"  # of their names: `n` for a model's neurons

    @property
    def described(self) -> bool:
        return self.required or self._file("vocabulary").is_file()

    def checked(self, layer: int, index: int) -> FeatureId:
        name = feature_name(layer, index, self.letter)
        noun = _NOUNS[self.letter]
        if layer not in self.widths:
            raise ValueError(f"{name} does not exist: there are {noun}s in layers {list(self.widths)}")
        if not 0 <= index < self.widths[layer]:
            raise ValueError(f"{name} does not exist: layer {layer} has {noun}s 0-{self.widths[layer] - 1}")
        return layer, index

    def columns(self, layer: int) -> Columns:
        found = self._read(f"layer_{layer}")
        if {len(column) for column in found.values()} != {self.widths[layer]}:
            raise ValueError(f"{self._file(f'layer_{layer}')} is for other dictionaries: restore the folder")
        return found

    def spellings(self) -> list[bytes]:
        """Of every token, by id."""
        found = self._read("vocabulary")
        data, ends = found["data"].tobytes(), found["offsets"].tolist()
        return [data[start:end] for start, end in pairwise(ends)]

    def write_columns(self, layer: int, columns: Columns) -> None:
        with replacing(self._file(f"layer_{layer}")) as partial:
            save_file({name: np.ascontiguousarray(column) for name, column in columns.items()}, partial)

    def write_spellings(self, spellings: Sequence[bytes]) -> None:
        """This comes last, and marks the descriptions as complete."""
        data, offsets = np.frombuffer(b"".join(spellings), np.uint8), np.cumsum([0, *map(len, spellings)])
        with replacing(self._file("vocabulary")) as partial:
            save_file({"data": data, "offsets": offsets}, partial)

    def labels(self) -> dict[FeatureId, str]:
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
        self.home.mkdir(parents=True, exist_ok=True)
        with FileLock(self.home / ".labels.lock"), replacing(self.home / "labels.json") as partial:
            merged = sorted((self.labels() | changes).items())
            document = {feature_name(layer, i, self.letter): label for (layer, i), label in merged if label}
            partial.write_text(json.dumps(document, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")

    def _file(self, name: str) -> Path:
        return self.home / "features" / f"{name}.safetensors"

    def _read(self, name: str) -> Columns:
        try:
            with safe_open(self._file(name), "np") as file:
                return {key: file.get_tensor(key) for key in list(file.keys())}
        except (OSError, SafetensorError) as error:
            raise ValueError(f"{self._file(name)} cannot be read ({error}): restore the folder") from error


def data_folder(kind: str, fingerprint: str) -> Path:
    """Where the examples and labels go of what has no folder of ours: published SAEs, and neurons."""
    return user_data_path("qktrace") / kind / fingerprint


def own_store(folder: Path, manifest: Manifest) -> FeatureStore:
    return FeatureStore(
        folder, dict.fromkeys(range(1, manifest.model.n_layers + 1), manifest.settings.width), required=True
    )
