"""Labels from JSON, JSON Lines or CSV, as programs and spreadsheets write them."""

import csv
import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from dictionaries.corpus.text_files import read_lines
from dictionaries.features.store import feature_name, letter_of, parse_feature

_LABEL = ("label", "description", "explanation")
_FEATURE = ("name", "feature", "index")
_SHAPE = "give each record a name (L5:f732) and a label, or a layer, a feature and a label"


def read_labels(path: Path) -> dict[str, str]:
    """A record with an empty label is passed over, so that a half-filled sheet erases nothing."""
    lines = list(read_lines(path))
    is_json = "".join(lines).lstrip()[:1] in ("{", "[")
    labels: dict[str, str] = {}
    for where, record in _json_records(path, lines) if is_json else _csv_records(path, lines):
        try:
            feature, label = _entry(record)
        except ValueError as error:
            raise ValueError(f"{path}, {where}: {error}") from None
        if label and labels.setdefault(feature, label) != label:
            raise ValueError(f"{path}, {where}: {feature} has another label above: keep one")
    if not labels:
        raise ValueError(f"{path} has no labels: {_SHAPE}")
    return labels


def _entry(record: Any) -> tuple[str, str]:
    fields = (
        {str(key).strip().lower(): value for key, value in record.items()}
        if isinstance(record, Mapping)
        else {}
    )
    label, feature = (next((key for key in keys if key in fields), None) for keys in (_LABEL, _FEATURE))
    if label is None or feature is None:
        raise ValueError(f"a field is missing: {_SHAPE}")
    if not isinstance(fields[label], str | None):
        raise ValueError(f"the label {fields[label]!r} is not text: put it in quotes")
    text, name = " ".join((fields[label] or "").split()), str(fields[feature]).strip()
    if "layer" in fields and not name.startswith("L"):
        return feature_name(_number(fields["layer"]), _number(name)), text
    letter = letter_of(name)
    return feature_name(*parse_feature(name, letter), letter), text


def _number(value: Any) -> int:
    # A spreadsheet or pandas may have written 732.0. "1.000" could be a thousand, so it is not guessed.
    if (match := re.fullmatch(r"(\d+)(?:[.,]00?)?", str(value).strip(), re.ASCII)) is None:
        raise ValueError(
            f"{value!r} is not a layer's or a feature's number: write plain digits, such as 1732"
        )
    return int(match[1])


def _json_records(path: Path, lines: list[str]) -> Iterator[tuple[str, Any]]:
    def read(text: str) -> Any:
        # Pairs are kept apart, so that a feature that is named twice is noticed.
        return json.loads(text, object_pairs_hook=_named_or_record)

    try:
        documents = [read("".join(lines))]
    except ValueError as error:
        try:
            documents = [read(line) for line in lines if line.strip()]
        except ValueError:
            raise ValueError(f"{path} is not valid JSON ({error}): mend it") from None
    records = (r for document in documents for r in (document if isinstance(document, list) else [document]))
    return ((f"record {number}", record) for number, record in enumerate(records, 1))


def _named_or_record(pairs: list[tuple[str, Any]]) -> Any:
    if all(re.match(r"\s*L\d", key) for key, _ in pairs):
        return [{"name": name, "label": label} for name, label in pairs]
    return dict(pairs)


def _csv_records(path: Path, lines: list[str]) -> Iterator[tuple[str, Any]]:
    """The header is the first line that has a label column and a feature column, by any usual delimiter."""
    for start, line in enumerate(lines):
        for delimiter in ",;\t|":
            header = [
                cell.strip().lower()
                for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            ]
            if set(header) & set(_LABEL) and set(header) & set(_FEATURE):
                yield from _rows(path, lines, start + 1, header, delimiter)
                return
    raise ValueError(f"{path} has no header line such as name,label or layer,feature,label: add one")


def _rows(
    path: Path, lines: list[str], start: int, header: list[str], delimiter: str
) -> Iterator[tuple[str, Any]]:
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        for cells in reader:
            where = f"line {start + reader.line_num}"
            if any(cell.strip() for cell in cells[len(header) :]):
                raise ValueError(
                    f"{path}, {where} has more cells than the header: quote a label with {delimiter!r}"
                )
            if any(cell.strip() for cell in cells) and [cell.strip().lower() for cell in cells] != header:
                yield where, dict(zip(header, cells + [""] * len(header), strict=False))
    except csv.Error as error:
        raise ValueError(f"{path}, line {start + reader.line_num} is not CSV ({error}): mend it") from None
