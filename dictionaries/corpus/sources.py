"""The user's text, streamed from files, folders, JSON Lines and Hugging Face data sets."""

import json
import os
import re
import unicodedata
import warnings
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

from dictionaries.corpus.text_files import read_lines, suffix_of
from dictionaries.language_model import LanguageModel

Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

_JSON_LINES = (".jsonl", ".ndjson")
_IN_FOLDERS = (".txt", ".text", ".md", ".rst", *_JSON_LINES)
_PASSAGE_CHARACTERS = 2**14
_OPEN_FILES = 64
_BUILDERS = {".parquet": "parquet", ".arrow": "arrow", ".csv": "csv", ".txt": "text"}
_BUILDERS |= dict.fromkeys((".json", *_JSON_LINES), "json")


@dataclass(frozen=True)
class Sources:
    """With no path and no data set, the model writes its own text."""

    paths: tuple[Path, ...] = ()
    dataset: str | None = None  # a name or a path, with `:config` after it if it has several
    split: str = "train"
    field: str = "text"  # of a JSON Lines record, or of a data set's row

    @classmethod
    def of(cls, text: Paths, dataset: str | os.PathLike[str] | None, split: str, field: str) -> "Sources":
        paths = tuple(map(Path, [text] if isinstance(text, str | os.PathLike) else text))
        if missing := [path for path in paths if not path.exists()]:
            raise FileNotFoundError(f"{missing[0]} does not exist: give a text file, or a folder of them")
        return cls(paths, None if dataset is None else os.fspath(dataset), split, field)

    @property
    def names(self) -> tuple[str, ...]:
        dataset = [] if self.dataset is None else [self.dataset]
        names = [path.resolve().name for path in self.paths]
        return (*names, *(Path(name).resolve().name if Path(name).exists() else name for name in dataset))

    def sequences(self, model: LanguageModel, length: int) -> Iterator[list[int]]:
        """Sequences that start as prompts do, taken in turn from each source, starting at its top."""
        streams = [(str(path), self._texts(_files(path))) for path in self.paths]
        if self.dataset is not None:
            streams.append((self.dataset, self._rows(self.dataset)))
        cut = [_cut(model, texts, length, name if len(streams) > 1 else None) for name, texts in streams]
        waiting = deque(chain(*cut[i::_OPEN_FILES]) for i in range(min(len(cut), _OPEN_FILES)))
        while waiting:
            if (sequence := next(stream := waiting.popleft(), None)) is not None:
                waiting.append(stream)
                yield sequence

    def _texts(self, files: Sequence[Path]) -> Iterator[str]:
        for path in files:
            if suffix_of(path) not in (".json", *_JSON_LINES):
                yield from read_lines(path)
                continue
            for number, line in enumerate(read_lines(path), 1):
                if line.strip():
                    yield self._text_of(_record(line, f"{path}, line {number}"), f"{path}, line {number}")

    def _rows(self, dataset: str) -> Iterator[str]:
        for number, row in enumerate(_stream(dataset, self.split), 1):
            yield self._text_of(row, f"{dataset}, row {number}")

    def _text_of(self, record: Any, where: str) -> str:
        if isinstance(record, Mapping):
            if self.field not in record:
                raise ValueError(
                    f"{where} has no field {self.field!r}, only {', '.join(map(repr, record)) or 'none'}: "
                    "name the one with the text (--text-field)"
                )
            record = record[self.field]
        if not isinstance(record, str | None):
            raise ValueError(
                f"{where} holds a {type(record).__name__} where text should be: name a field with text "
                "(--text-field)"
            )
        if record and re.search(r"[\ud800-\udfff]", record):
            raise ValueError(f"{where} has half of an escaped character, such as \\ud83d: mend or remove it")
        return record or ""


def _visible(folder: Path) -> list[Path]:
    found = (file for file in sorted(folder.rglob("*")) if file.is_file())
    return [file for file in found if not any(part[0] == "." for part in file.relative_to(folder).parts)]


def text_files(path: Path) -> list[Path]:
    """The file itself, or those that a folder gives."""
    return [file for file in _visible(path) if suffix_of(file) in _IN_FOLDERS] if path.is_dir() else [path]


def _files(path: Path) -> list[Path]:
    if not (texts := text_files(path)):
        raise ValueError(
            f"{path} has no {', '.join(_IN_FOLDERS)} files: name any other text files one by one"
        )
    if path.is_dir() and (others := sorted(set(_visible(path)) - set(texts))):
        warnings.warn(
            f"{len(others)} files in {path} are not read, such as {others[0].name}: a folder gives only its "
            f"{', '.join(_IN_FOLDERS)} files",
            stacklevel=2,
        )
    return texts


def _record(line: str, where: str) -> Any:
    try:
        return json.loads(line, strict=False)
    except ValueError as error:
        raise ValueError(
            f"{where} is not JSON ({error}): put one whole record on each line, or use --dataset"
        ) from None


def _stream(name: str, split: str) -> Iterator[Any]:
    import datasets  # slow to import, and most runs never need it

    source, _, config = (name, "", "") if Path(name).exists() else name.partition(":")
    path = Path(source)
    try:
        if (path / "state.json").is_file() or (path / "dataset_dict.json").is_file():
            found = datasets.load_from_disk(source)
        elif path.is_file():
            # The last suffix may be that of a compression, which datasets undoes.
            known = [
                _BUILDERS[suffix.lower()] for suffix in path.suffixes[-2:] if suffix.lower() in _BUILDERS
            ]
            if not known:
                raise ValueError(f"its name must end in one of {', '.join(_BUILDERS)}, compressed or not")
            builder = known[-1]
            found = datasets.load_dataset(builder, data_files=source, split="train", streaming=True)
        else:
            found = datasets.load_dataset(source, config or None, streaming=True)
        if isinstance(found, Mapping):
            if split not in found:
                raise ValueError(f"it has the splits {', '.join(map(str, found))}, and no {split} (--split)")
            found = found[split]
        yield from found
    except Exception as error:  # datasets passes on whatever its readers and its HTTP client raise
        raise ValueError(
            f"cannot read the data set {name}: give a path, or a Hugging Face name that this machine can "
            f"reach, as NAME or NAME:CONFIG. The reason: {' '.join(str(error).split())}"
        ) from error


def _passages(texts: Iterable[str]) -> Iterator[str]:
    """The text in pieces that are quick to tokenise, without blank lines or trailing space."""
    passage = ""
    for line in (line for text in texts for line in re.split(r"\r\n?|\n", text)):
        if line := line.lstrip("\N{ZERO WIDTH NO-BREAK SPACE}").rstrip():
            passage += unicodedata.normalize("NFC", line) + "\n"
        start = 0
        # A very long line is cut before a space, where a token starts anyway.
        while len(passage) - start > 2 * _PASSAGE_CHARACTERS:
            end = start + _PASSAGE_CHARACTERS
            end = max(end, passage.find(" ", end, end + _PASSAGE_CHARACTERS))
            yield passage[start:end]
            start = end
        if len(passage := passage[start:]) >= _PASSAGE_CHARACTERS:
            yield passage
            passage = ""
    if passage:
        yield passage


def _cut(model: LanguageModel, texts: Iterable[str], length: int, name: str | None) -> Iterator[list[int]]:
    pending: list[int] = []
    used = False
    opening = [model.bos] if model.text_starts_with_bos else []
    step = length - len(opening)
    for passage in _passages(texts):
        pending += model.encode(passage)
        whole = len(pending) - len(pending) % step
        for start in range(0, whole, step):
            used = True
            yield [*opening, *pending[start : start + step]]
        del pending[:whole]
    if name is not None and not used:
        warnings.warn(f"{name} is not used: it has fewer than {step} tokens", stacklevel=2)
