"""The one reader of tables: CSV, TSV, JSON and JSON Lines, plain or gzipped. Nothing here imports torch."""

import csv
import json
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any

from dictionaries.corpus.text_files import suffix_of

MEGABYTES = 200  # the limit on a table, once it is unzipped
JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
CSV_SUFFIXES = (".csv", ".tsv")

_QUOTING = "put quotes around a whole cell that has any, and double those inside it"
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
    is_text: bool = False  # its format has only strings, so a number is there as its digits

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
    if re.search(r"[\ud800-\udfff]", text):
        return "it has bytes that are not text in UTF-8: save the file as UTF-8"
    return "it has a NUL: give a plain text file" if "\0" in text else None


def parse_json(text: str) -> Any:
    try:
        return json.loads(text, strict=False, object_pairs_hook=_Object)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def read_table(path: Path, lines: Sequence[str], is_header: IsHeader, trim: bool) -> list[Row] | None:
    """The rows of a file's lines, or `None` if they are not JSON and none of them is a header.

    With `trim`, spaces at the start of a CSV cell are dropped. Otherwise they are part of its text.
    """
    start = "".join(islice(filter(str.strip, lines), 2))
    if re.match(r'\s*(\{|\[\s*[{"\]])', start):
        return list(_json_rows(path, lines))
    header = _find_header(lines, is_header, "\t" if suffix_of(path) == ".tsv" else _DELIMITERS)
    if header is not None:
        return list(_csv_rows(path, lines, *header, trim))
    is_json = suffix_of(path) in JSON_SUFFIXES or (suffix_of(path) not in CSV_SUFFIXES and "\n{" in start)
    return list(_json_rows(path, lines)) if is_json else None


def _json_rows(path: Path, lines: Sequence[str]) -> Iterator[Row]:
    """The records of one JSON document, or of one on each line, where a bad line costs only itself."""
    filled = [(number, line) for number, line in enumerate(lines, 1) if line.strip()]
    try:
        document = parse_json("".join(lines))
    except ValueError as error:
        first = filled[0][1].strip() if filled else ""
        if first in ("[", "{") or (first.startswith("[") and not first.endswith("]")):
            raise ValueError(f"{path} is not valid JSON ({error}): mend it") from None
        yield from (row for number, line in filled for row in _json_line(number, line))
        return
    if isinstance(document, _Object) and len(document) == 1:  # as in {"prompts": [{...}, ...]}
        ((key, inner),) = document.items()
        is_wrapper = (
            column_name(key) != "messages"
            and isinstance(inner, list)
            and not all(isinstance(i, int) for i in inner)
        )
        document = inner if is_wrapper else document
    if not isinstance(document, list):
        yield _json_row(filled[0][0], "line", document)
        return
    yield from (_json_row(number, "record", value) for number, value in enumerate(document, 1))


def _json_line(number: int, line: str) -> list[Row]:
    try:
        value = parse_json(line)
    except ValueError as error:
        return [Row(number, "line", problem=f"it is not JSON ({error}): put one whole record on each line")]
    is_batch = isinstance(value, list) and value and all(isinstance(item, _Object) for item in value)
    return [_json_row(number, "line", item) for item in (value if is_batch else [value])]


def _json_row(number: int, unit: str, value: Any) -> Row:
    cells = value.pairs if isinstance(value, _Object) else ()
    problem = _first_problem([value] if not cells else (cell for _, cell in cells))
    return Row(number, unit, cells, None if cells else value, problem)


def _first_problem(values: Iterable[Any]) -> str | None:
    return next(filter(None, (not_text(value) for value in values if isinstance(value, str))), None)


def _find_header(lines: Sequence[str], is_header: IsHeader, delimiters: str) -> tuple[int, str] | None:
    """The index of the first line that names the wanted columns, and the delimiter between them."""
    csv.field_size_limit(max(csv.field_size_limit(), MEGABYTES * 10**6))
    for index, line in enumerate(islice(lines, _HEADER_WITHIN)):
        for delimiter in sorted(delimiters, key=line.count, reverse=True):
            names = list(map(column_name, _header(line, delimiter)))
            above = _header(lines[index - 1], delimiter) if index else []
            # Under a line that is as wide, a name such as `text` is more likely a cell of a table.
            is_under_title = sum(bool(cell.strip()) for cell in above) < sum(map(bool, names))
            hangs_on_one_name = any(is_header([name]) for name in names)
            if is_header(names) and (is_under_title or not hangs_on_one_name):
                return index, delimiter
    return None


def _header(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line[:_LONGEST_HEADER]], delimiter=delimiter, skipinitialspace=True), [])


def _csv_rows(path: Path, lines: Sequence[str], start: int, delimiter: str, trim: bool) -> Iterator[Row]:
    """The rows under the header at `start`. An empty cell is `None`."""
    header = _header(lines[start], delimiter)
    if not trim and f"{delimiter} " in lines[start]:
        trim = True
        warnings.warn(
            f"{path} has spaces in its header, so those before its cells are dropped too: put quotes around "
            "a text that starts with a space",
            stacklevel=2,
        )
    reader = csv.reader(lines[start + 1 :], delimiter=delimiter, skipinitialspace=trim, strict=True)
    names = [name.strip().casefold() for name in header]
    number = start + 2
    try:
        for cells in reader:
            problem = _first_problem(cells)
            if any(cell.strip() or not trim for cell in cells[len(header) :]):
                problem = f"it has more cells than the header: put quotes around a text with {delimiter!r}"
            if any("\t" in cell and "\n" in cell for cell in cells) and delimiter == "\t":
                problem = f"a quote opens a cell that takes in the next rows: {_QUOTING}"
            is_header_again = [cell.strip().casefold() for cell in cells] == names
            if any(cell.strip() for cell in cells) and not is_header_again:
                values = [cell or None for cell in cells] + [None] * len(header)
                yield Row(
                    number, "line", list(zip(header, values, strict=False)), problem=problem, is_text=True
                )
            number = start + 2 + reader.line_num
    except csv.Error as error:
        raise ValueError(f"{path}, line {number} is not CSV ({str(error)!r}): {_QUOTING}") from None
