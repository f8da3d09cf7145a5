"""The one reader of tables: CSV, TSV, JSON and JSON Lines. Nothing here imports torch."""

import csv
import json
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any

from dictionaries.corpus.text_files import suffix_of

MEGABYTES = 200  # the limit on a table, once it is unzipped
JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
CSV_SUFFIXES = (".csv", ".tsv")

_QUOTING = "put quotes around a whole cell that has any, and double those inside it"
_LONGEST_HEADER = 100_000  # characters
_HEADER_WITHIN = 100  # lines, since a spreadsheet may have a title and remarks above it

# How many of these column names the caller knows, or 0 if one that it needs is missing.
CountKnown = Callable[[list[str]], int]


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


def read_table(path: Path, lines: Sequence[str], count_known: CountKnown, trim: bool) -> Iterator[Row] | None:
    """The rows of a file's lines, or `None` if they are not JSON and none of them is a header.

    With `trim`, spaces at the start of a CSV cell are dropped. Otherwise they are part of its text.
    """
    filled = [i for i, line in enumerate(lines) if line.strip()]
    if filled and all(lines[i].startswith("```") for i in (filled[0], filled[-1])):  # copied from Markdown
        lines = [*["\n"] * (filled[0] + 1), *lines[filled[0] + 1 : filled[-1]]]
    start = "".join(islice(filter(str.strip, lines), 2))
    starts_as_json = re.match(r'\s*(\{|\[\s*[{"\]])', start)
    if not starts_as_json and (header := _find_header(path, lines, count_known)):
        return _csv_rows(path, lines, *header, trim)
    has_a_record = suffix_of(path) not in CSV_SUFFIXES and "\n{" in start
    is_json = starts_as_json or has_a_record or suffix_of(path) in JSON_SUFFIXES
    return _json_rows(path, lines, count_known) if is_json else None


def _parse_json(text: str) -> Any:
    try:
        return json.loads(text, strict=False, object_pairs_hook=_Object)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def _json_rows(path: Path, lines: Sequence[str], count_known: CountKnown) -> Iterator[Row]:
    """The records of one JSON document, or of one on each line, where a bad line costs only itself."""
    filled = [(number, line) for number, line in enumerate(lines, 1) if line.strip()]
    try:
        document = _parse_json("".join(lines))
    except ValueError as error:
        starts = [line.strip() for _, line in filled[:2]]
        if any(start == "{" or (start[0] == "[" and start[-1] != "]") for start in starts):
            raise ValueError(f"{path} is not valid JSON ({error}): mend it") from None
        return (row for number, line in filled for row in _json_line(number, line))
    if isinstance(document, _Object):
        document = _records_in(path, document, count_known)
    if isinstance(document, list):
        return (_json_row(number, "record", value) for number, value in enumerate(document, 1))
    return iter([_json_row(filled[0][0], "line", document)])


def _records_in(path: Path, document: _Object, count_known: CountKnown) -> Any:
    """The records that an object holds, or the object itself if it is one."""
    names = list(map(column_name, document))
    if not count_known(names):  # as in {"about": "...", "prompts": [{...}, ...]}
        lists = {key: value for key, value in document.items() if isinstance(value, list) and value}
        found = [key for key in lists if isinstance(lists[key][0], _Object) or len(document) == 1]
        if len(found) > 1:
            raise ValueError(f"{path} has records under {' and under '.join(found)}: keep one of the lists")
        return lists[found[0]] if found else document
    columns = {key: value for key, value in document.items() if isinstance(value, _Object)}
    if count_known(list(map(column_name, columns))):  # as pandas writes a table
        index = dict.fromkeys(row for column in columns.values() for row in column)
        return [_Object([(key, column.get(row)) for key, column in columns.items()]) for row in index]
    is_one_prompt = {"messages", "token_ids"} & set(names)
    if all(isinstance(value, list) for value in document.values()) and not is_one_prompt:
        return [_Object(list(zip(document, row, strict=True))) for row in zip_longest(*document.values())]
    return document


def _json_line(number: int, line: str) -> list[Row]:
    try:
        value = _parse_json(line)
    except ValueError as error:
        return [Row(number, "line", problem=f"it is not JSON ({error}): put one whole record on each line")]
    is_batch = isinstance(value, list) and value and all(isinstance(item, _Object) for item in value)
    return [_json_row(number, "line", item) for item in (value if is_batch else [value])]


def _json_row(number: int, unit: str, value: Any) -> Row:
    return Row(number, unit, value.pairs) if isinstance(value, _Object) else Row(number, unit, bare=value)


def _find_header(path: Path, lines: Sequence[str], count_known: CountKnown) -> tuple[int, str] | None:
    """The index of the first line that names most known columns, and the separator between those names.

    The cells below have no say, because prose is full of commas and apostrophes.
    """
    counts = {}
    for separator in "\t,;|" if suffix_of(path) == ".tsv" else ",;\t|":
        widest_above = 0
        for index, line in enumerate(islice(lines, _HEADER_WITHIN)):
            names = [column_name(name) for name in _names(line, separator) if name]
            count = count_known(names)
            # Below a line that is as wide, one name such as `text` is more likely a cell.
            if count > 1 or (count == 1 and not 1 < len(names) <= widest_above):
                counts[index, separator] = count, -index
            widest_above = max(widest_above, len(names))
    return max(counts, key=counts.__getitem__, default=None)


def _names(line: str, separator: str) -> list[str]:
    return next(csv.reader([line[:_LONGEST_HEADER]], delimiter=separator, skipinitialspace=True), [])


def _csv_rows(path: Path, lines: Sequence[str], start: int, separator: str, trim: bool) -> Iterator[Row]:
    """The rows under the header at `start`. An empty cell is `None`."""
    header = _names(lines[start], separator)
    if not trim and f"{separator} " in lines[start]:
        trim = True
        warnings.warn(
            f"{path} has spaces in its header, so those before its cells are dropped too: put quotes around "
            "a text that starts with a space",
            stacklevel=2,
        )
    names = [name.strip().casefold() for name in header]
    for number, cells in _split(path, lines, start + 1, separator, trim):
        problem = None
        if any(cell.strip() or not trim for cell in cells[len(header) :]):
            problem = f"it has more cells than the header: put quotes around a text with {separator!r}"
        if separator == "\t" and any("\t" in cell and "\n" in cell for cell in cells):
            problem = f"a cell opens with a quote, and takes in the next rows: {_QUOTING}"
        is_header_again = [cell.strip().casefold() for cell in cells] == names
        if any(map(str.strip, cells)) and not is_header_again:
            values = [cell or None for cell in cells[: len(header)]]
            yield Row(number, "line", list(zip_longest(header, values)), problem=problem, is_text=True)


def _split(
    path: Path, lines: Sequence[str], start: int, separator: str, trim: bool
) -> list[tuple[int, list[str]]]:
    """The cells of each row from `start` on, with the number of the row's first line."""
    reader = csv.reader(lines[start:], delimiter=separator, skipinitialspace=trim, strict=True)
    rows = []
    number = start + 1
    usual_limit = csv.field_size_limit(MEGABYTES * 10**6)  # the whole process shares it
    try:
        for cells in reader:
            rows.append((number, cells))
            number = start + 1 + reader.line_num
    except csv.Error:
        raise ValueError(
            f"{path}, line {number}: a cell opens with a quote, and does not end with one: {_QUOTING}"
        ) from None
    finally:
        csv.field_size_limit(usual_limit)
    return rows
