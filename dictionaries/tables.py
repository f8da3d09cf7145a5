"""The one reader of tables: CSV, TSV, JSON and JSON Lines, plain or gzipped. Nothing here imports torch."""

import csv
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any

MEGABYTES = 200  # the limit on a table, once it is unzipped
JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
CSV_SUFFIXES = (".csv", ".tsv")

_DELIMITERS = ",;\t|"
_LONGEST_HEADER = 100_000  # characters
_HEADER_WITHIN = 100  # lines, since a spreadsheet may have a title and remarks above it

IsHeader = Callable[[list[str]], bool]  # takes a line's cells, as column names


class _Object(dict[str, Any]):
    """A JSON object, with each of its keys however often it stands there."""

    def __init__(self, pairs: list[tuple[str, Any]]) -> None:
        super().__init__(pairs)
        self.pairs = pairs


@lru_cache(1024)
def column_name(text: str) -> str:
    """`Feature ID`, `featureId` and `feature_id` are one column."""
    return re.sub(r"[\s-]+|(?<=[a-z])(?=Id\b)", "_", text.strip()).casefold()


@dataclass(frozen=True)
class Row:
    number: int  # its line, or its place in a JSON list
    unit: str  # `line` or `record`
    cells: Sequence[tuple[str, Any]] = ()  # each with its column's name as the file has it
    bare: Any = None  # a JSON value that is no object
    problem: str | None = None  # why it cannot be read

    def filled(self, names: str) -> list[tuple[str, Any]]:
        """The cells that are not empty, of the columns whose names match that regular expression."""
        cells = ((column, value) for column, value in self.cells if value is not None)
        return [(column, value) for column, value in cells if re.fullmatch(names, column_name(column))]

    def get(self, names: str) -> Any:
        """The value in such a column, or `None`. Two such columns must not differ."""
        first, *others = self.filled(names) or [("", None)]
        for column, value in others:
            if value != first[1]:
                raise ValueError(
                    f"the columns {first[0]!r} and {column!r} could both be meant, and they differ: rename "
                    "or remove one"
                )
        return first[1]


def not_text(text: str) -> str | None:
    """What is wrong with text that has a NUL, or bytes that could not be decoded."""
    has_bad_bytes = re.search(r"[\0\ud800-\udfff]", text)
    return "it has a NUL, or bytes that are not text: save the file as UTF-8" if has_bad_bytes else None


def parse_json(text: str) -> Any:
    try:
        return json.loads(text, strict=False, object_pairs_hook=_Object)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def json_rows(path: Path, lines: Sequence[str]) -> Iterator[Row]:
    """The records of one JSON document, or of one on each line, where a bad line costs only itself."""
    filled = [(number, line) for number, line in enumerate(lines, 1) if line.strip()]
    try:
        document = parse_json("".join(lines))
    except ValueError as error:
        first = filled[0][1].strip() if filled else ""
        if first in ("[", "{") or (first.startswith("[") and not first.endswith("]")):
            raise ValueError(f"{path} is not valid JSON ({error}): mend it") from None
        yield from (_json_line(number, line) for number, line in filled)
        return
    if isinstance(document, _Object) and len(document) == 1:  # as in {"prompts": [{...}, ...]}
        ((key, inner),) = document.items()
        is_wrapper = (
            key != "messages" and isinstance(inner, list) and not all(isinstance(i, int) for i in inner)
        )
        document = inner if is_wrapper else document
    if not isinstance(document, list):
        yield _json_row(filled[0][0], "line", document)
        return
    yield from (_json_row(number, "record", value) for number, value in enumerate(document, 1))


def _json_line(number: int, line: str) -> Row:
    try:
        return _json_row(number, "line", parse_json(line))
    except ValueError as error:
        return Row(number, "line", problem=f"it is not JSON ({error}): put one whole record on each line")


def _json_row(number: int, unit: str, value: Any) -> Row:
    cells = value.pairs if isinstance(value, _Object) else ()
    problem = _first_problem([value] if not cells else (cell for _, cell in cells))
    return Row(number, unit, cells, None if cells else value, problem)


def _first_problem(values: Iterable[Any]) -> str | None:
    return next(filter(None, (not_text(value) for value in values if isinstance(value, str))), None)


def find_header(lines: Sequence[str], is_header: IsHeader) -> tuple[int, str] | None:
    """The index of the first line that names the wanted columns, and the delimiter between them."""
    csv.field_size_limit(max(csv.field_size_limit(), MEGABYTES * 10**6))
    for index, line in enumerate(islice(lines, _HEADER_WITHIN)):
        for delimiter in sorted(_DELIMITERS, key=line.count, reverse=True):
            if is_header(list(map(column_name, _header(line[:_LONGEST_HEADER], delimiter)))):
                return index, delimiter
    return None


def _header(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])


def csv_rows(path: Path, lines: Sequence[str], start: int, delimiter: str, trim: bool) -> Iterator[Row]:
    """The rows under the header at `start`. An empty cell is `None`.

    Spaces after a delimiter are dropped with `trim`, or if the header has them. Otherwise they are text.
    """
    header = _header(lines[start], delimiter)
    trim = trim or f"{delimiter} " in lines[start]
    reader = csv.reader(lines[start + 1 :], delimiter=delimiter, skipinitialspace=trim, strict=True)
    names = [name.strip().casefold() for name in header]
    number = start + 2
    try:
        for cells in reader:
            problem = _first_problem(cells)
            if any(cell.strip() for cell in cells[len(header) :]):
                problem = f"it has more cells than the header: put quotes around a text with {delimiter!r}"
            is_header_again = [cell.strip().casefold() for cell in cells] == names
            if any(cell.strip() for cell in cells) and not is_header_again:
                values = [cell or None for cell in cells] + [None] * len(header)
                yield Row(number, "line", list(zip(header, values, strict=False)), problem=problem)
            number = start + 2 + reader.line_num
    except csv.Error as error:
        raise ValueError(f"{path}, line {number} is not CSV ({error}): mend it") from None
