"""Prompts in files: one alone, one a line, or one a row of a table. Nothing here imports torch."""

import json
import os
import re
import unicodedata
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from itertools import islice
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError

from attribution.inputs import limits
from attribution.inputs.arguments import listed
from attribution.inputs.layouts import LAYOUTS, PROMPT_COLUMNS, in_our_columns
from attribution.inputs.targets import BareNumber, chat, parsed, score_if_given, tokens_in
from dictionaries import tables
from dictionaries.corpus.text_files import read_lines, suffix_of
from dictionaries.tables import Row, column_name

Prompt = str | Iterable[Any]  # text, token ids or a chat's messages
_MISSPELT = 0.85  # the likeness of two names at which one is taken for the other with a slip

Prompts = str | os.PathLike[str] | Iterable[Any]  # a file of them, or a list of prompts or of records

_NUMBER_KEYS = ("position", "query", "key", "versus", "target_id", "against_id")
_JSON_KEYS = (*_NUMBER_KEYS, "token_ids", "messages", "weights", "roles")
_NO_COLUMN = f"has no column named {' or '.join(PROMPT_COLUMNS)}"
_RECORD_WITH_A_PROMPT = re.compile(rf'"({"|".join([*PROMPT_COLUMNS, *LAYOUTS])})"\s*:', re.IGNORECASE)

# pandas writes a column with gaps as 1.0.
_Whole = Annotated[int, BeforeValidator(lambda x: int(x) if isinstance(x, float) and x.is_integer() else x)]


class _Record(BaseModel):
    model_config = ConfigDict(strict=True)

    prompt: str | None = None
    text: str | None = None
    token_ids: list[_Whole] | None = None
    messages: list[dict[str, str]] | None = None
    system: str | None = None
    prefill: str | None = None
    name: _Whole | Any = None
    counterfactual: str | list[_Whole] | list[dict[str, str]] | None = None
    target: str | _Whole | list[str | _Whole] | dict[str | int, float] | Callable[[Any], Any] | None = None
    against: str | _Whole | list[str | _Whole] | None = None
    target_id: _Whole | list[_Whole] | None = None
    against_id: _Whole | list[_Whole] | None = None
    weights: dict[str | int, float] | None = None
    metric: str | None = None
    roles: dict[str, str | _Whole | list[str | _Whole] | None] | None = None
    position: _Whole | None = None
    head: str | None = None
    query: _Whole | None = None
    key: _Whole | None = None
    versus: _Whole | None = None


@dataclass(frozen=True)
class Chat:
    """What makes a text the user's message of a chat."""

    system: str | None = None
    prefill: str | None = None

    @classmethod
    def if_asked(cls, chat: bool, system: str | None, prefill: str | None) -> "Chat | None":
        return cls(system, prefill) if chat or system is not None or prefill is not None else None


@dataclass(frozen=True)
class Entry:
    line: int
    unit: str  # what `line` counts: lines, the records of a JSON list, or the items of a Python one
    prompt: Prompt = ""
    twin: Prompt | None = None
    target: dict[str, Any] = field(default_factory=dict)  # its `target`, `against`, `position` and `metric`
    roles: dict[str, Any] = field(default_factory=dict)
    name: str | None = None  # of its graph's file
    problem: str | None = None


def read_prompt(path: Path) -> str:
    """A prompt file's text, less the one final newline that editors add."""
    text = "".join(read_lines(path, limits.PROMPT_MEGABYTES)).removesuffix("\n")
    _warn_of_hidden_characters(str(path), [("", text)])
    return text


def prompt_lines(path: Path) -> list[str]:
    lines = list(read_lines(path, tables.MEGABYTES, limits.PROMPTS))
    if any(len(line) > limits.PROMPTS for line in lines):
        limits.check_limit(_most_records("".join(lines)), limits.PROMPTS, "prompts")
    return lines


def _most_records(text: str) -> int:
    """In a JSON document, which may have them all on one line. Making rows of them would take far longer."""
    try:
        document = json.loads(text)
    except (ValueError, RecursionError):
        return 0
    parts = document.values() if isinstance(document, dict) else [document]
    return max((len(part) for part in parts if isinstance(part, list | dict)), default=0)


def entries_of(prompts: Prompts, as_chat: Chat | None = None, twin_column: str | None = None) -> list[Entry]:
    """One entry for each row. A row that cannot be read has its `problem`, and costs no other."""
    if isinstance(prompts, str | os.PathLike):
        source = os.fspath(prompts)
        if not os.path.isfile(prompts):  # noqa: PTH113, since Path raises on a text too long for a name
            raise FileNotFoundError(f"{source[:200]} is not a file: give one, or a list of prompts")
        rows = _read_rows(Path(prompts))
    else:
        source = "the table" if hasattr(prompts, "columns") else "the list"
        rows = _listed_rows(prompts)
    if twin_column and not any(row.filled(re.escape(column_name(twin_column))) for row in rows):
        raise ValueError(f"{source} has no column {twin_column!r} (--twin-column): name one that it has")
    rows = [in_our_columns(row, twin_column) for row in rows]
    columns = {column for row in rows for column, _ in row.cells}
    if ignored := sorted(name for name in columns if name and column_name(name) not in _Record.model_fields):
        missing = sorted(_Record.model_fields.keys() - set(map(column_name, columns)))
        for name in ignored:  # without a misspelt column, the rows would be measured otherwise
            for meant in get_close_matches(column_name(name), missing, 1, _MISSPELT):
                raise ValueError(
                    f"{source} has a column {name!r} and no {meant!r}: mend its name, or remove it"
                )
        known = ", ".join(_Record.model_fields)
        verb = "are" if len(ignored) > 1 else "is"
        warnings.warn(
            f"{source}: {', '.join(ignored[:20])} {verb} not used. The keys are {known}", stacklevel=2
        )
    # Python tells an id from a text by its type. Files and data frames lose that.
    entries = [_entry(row, as_chat, ints_are_ids=source == "the list") for row in rows]
    if rows and rows[0].is_text:
        entries = _without_stray_spaces(source, entries)
    texts = ((f", first on {e.unit} {e.line}", text) for e in entries for text in (e.prompt, e.twin))
    _warn_of_hidden_characters(source, texts)
    return entries


def entry_of_pair(prompt: Any, twin: Any, as_chat: Chat | None) -> Entry:
    """One prompt and its twin, which may be tensors or chats, as no cell of a table's `token_ids` may."""
    _warn_of_hidden_characters("the pair", [("", prompt), ("", twin)])
    return Entry(1, "item", _in_chat(prompt, _Record(), as_chat), _in_chat(twin, _Record(), as_chat))


def _listed_rows(prompts: Any) -> list[Row]:
    if hasattr(prompts, "to_dict") and hasattr(prompts, "columns"):  # a data frame iterates over its names
        prompts = prompts.astype(object).where(prompts.notna(), None).to_dict("records")
    if isinstance(prompts, Mapping):
        raise ValueError("the prompts are one dict: give a list of prompts, or of records")
    return [
        Row(number, "item", list(given.items()))
        if isinstance(given, Mapping) and "input_ids" not in given
        else Row(number, "item", bare=given)
        for number, given in enumerate(listed(prompts, "prompts", limits.PROMPTS), 1)
    ]


def _read_rows(path: Path) -> list[Row]:
    lines = prompt_lines(path)
    is_named_a_table = suffix_of(path) in (*tables.CSV_SUFFIXES, *tables.JSON_SUFFIXES)
    is_table = is_named_a_table or _starts_as_a_table(lines)
    found = tables.read_table(path, lines, _count_known, trim=False) if is_table else None
    rows = listed(_plain_rows(path, lines, is_table) if found is None else found, "prompts", limits.PROMPTS)
    if not rows:
        raise ValueError(f"{path} has no prompts: put one on each line")
    if all(row.cells and not _count_known([column_name(name) for name, _ in row.cells]) for row in rows):
        columns = ", ".join(name for name, _ in rows[0].cells[:10])
        raise ValueError(f"{path} {_NO_COLUMN}, only {columns}: rename one")
    return rows


def _count_known(columns: list[str]) -> int:
    if not any(name in PROMPT_COLUMNS or name in LAYOUTS for name in columns):
        return 0
    return len({*columns} & {*_Record.model_fields, "twin"}.union(*LAYOUTS.values()))


def _starts_as_a_table(lines: Sequence[str]) -> bool:
    """For a file that is not named as one, and so may have any text as a prompt."""
    start = [line[:10_000] for line in islice(filter(str.strip, lines), 3)] or [""]
    if start[0].lstrip().startswith(("{", "[", '"')) and _RECORD_WITH_A_PROMPT.search("".join(start)):
        return True
    headers = (
        (line, [column_name(name.strip('"\n')) for name in re.split("[\t,;|]", line)]) for line in start
    )
    return any(
        len(names) > 1 and _count_known(names) >= (1 if "\t" in line else len(names))
        for line, names in headers
    )


def _plain_rows(path: Path, lines: Sequence[str], is_table: bool) -> list[Row]:
    """Each line as one prompt."""
    rows = [Row(n, "line", bare=line.removesuffix("\n")) for n, line in enumerate(lines, 1) if line.strip()]
    if is_table and rows:
        has_header = rows[0].bare.strip().isidentifier() and any(" " in row.bare for row in rows[1:])
        # Prose has a space after a comma.
        if has_header or any(re.search(r'[,;|]\S|\t|^"', row.bare) for row in rows):
            raise ValueError(
                f"{path} {_NO_COLUMN}, and starts with {rows[0].bare[:80]!r}: name the column of prompts so, "
                "or if each line is one whole prompt, rename the file to .txt"
            )
        warnings.warn(f"{path} {_NO_COLUMN}, so every line is a prompt, the first too", stacklevel=2)
    if record := next((row for row in rows[:2] if _RECORD_WITH_A_PROMPT.search(row.bare)), None):
        warnings.warn(
            f"line {record.number} of {path} is traced as text: if the file is JSON Lines, name it .jsonl",
            stacklevel=2,
        )
    return rows


def _without_stray_spaces(source: str, entries: list[Entry]) -> list[Entry]:
    """A space that starts only a prompt or only its twin was typed after a CSV's separator."""
    tidied = [
        replace(entry, prompt=entry.prompt.lstrip(" "), twin=entry.twin.lstrip(" "))
        if isinstance(entry.prompt, str)
        and isinstance(entry.twin, str)
        and entry.prompt.startswith(" ") != entry.twin.startswith(" ")
        else entry
        for entry in entries
    ]
    if lines := [new.line for new, old in zip(tidied, entries, strict=True) if new is not old]:
        warnings.warn(
            f"{source}, first on line {lines[0]}: a space that starts only one of a prompt and its twin is "
            "dropped. To keep it, use JSON Lines",
            stacklevel=3,
        )
    return tidied


def _warn_of_hidden_characters(source: str, texts: Iterable[tuple[str, Any]]) -> None:
    """Any character may be the point of a prompt, so one that an editor hides is kept, with a warning."""
    for where, text in texts:
        if not isinstance(text, str) or len(text) > limits.PROMPT_CHARACTERS:  # the latter is refused anyway
            continue
        hidden = {
            "white space at the end of a line or of the prompt": re.search(r"[ \t]\n|\s\Z", text),
            "a no-break space": "\N{NO-BREAK SPACE}" in text,
            "an accent stored apart from its letter": not unicodedata.is_normalized("NFC", text),
        }
        if found := " and ".join(what for what, present in hidden.items() if present):
            message = f"{source} has {found}{where}, which changes its tokens: it is traced as it is"
            return warnings.warn(message, stacklevel=3)


def _entry(row: Row, as_chat: Chat | None, ints_are_ids: bool) -> Entry:
    try:
        record = _record(row)
        target = dict(_target(record))
        for side, ids in (("target", record.target_id), ("against", record.against_id)):
            if ids is not None:
                target[side] = ids
            elif side in target and not ints_are_ids:
                target[side] = _with_bare_numbers(target[side], row.is_text)
        return Entry(
            row.number,
            row.unit,
            _prompt(record, as_chat),
            _twin(record, as_chat),
            target,
            {role: place for role, place in (record.roles or {}).items() if place is not None},
            None if record.name is None else str(record.name),
        )
    except ValueError as error:
        return Entry(row.number, row.unit, problem=str(error))


def _record(row: Row) -> _Record:
    if row.problem is not None:
        raise ValueError(row.problem)
    if isinstance(row.bare, str):
        return _Record(prompt=row.bare)
    if row.unit == "item" and not row.cells:  # the model checks whatever else Python holds a prompt as
        return _Record.model_construct(token_ids=row.bare)
    if not row.cells:
        raise ValueError('it is not a record: write one like {"prompt": "..."}')
    present = {column_name(name) for name, _ in row.cells} & _Record.model_fields.keys()
    values = {key: value for key in sorted(present) if (value := row.get(key)) is not None}
    for key, value in values.items():
        if isinstance(value, str) and (row.is_text or key in _NUMBER_KEYS):
            values[key] = _typed(key, value)
    try:
        return _Record.model_validate(values)
    except ValidationError as error:
        first = error.errors()[0]
        key = str(first["loc"][0])
        hint = ', written as JSON with straight quotes, such as {"subject": "keys"}' if key == "roles" else ""
        raise ValueError(f"its {key} cannot be used: {first['msg'].lower()}{hint}") from None


def _typed(key: str, text: str) -> Any:
    """A CSV cell holds a number, a list or a table of weights in its text."""
    if key in ("target", "against"):
        return tokens_in(text)
    if key in _JSON_KEYS or (key == "counterfactual" and re.match(r"\[\s*(\d+\s*,|\{)", text)):
        return parsed(text)
    return text


def _with_bare_numbers(tokens: Any, is_text: bool = False) -> Any:
    """Marks the whole numbers that have no quotes of their own. `04` is no number's spelling."""
    if isinstance(tokens, list):
        return list(map(_with_bare_numbers, tokens))
    if isinstance(tokens, int) and tokens >= 0:
        return BareNumber(str(tokens))
    if is_text and isinstance(tokens, str) and re.fullmatch(r" ?(0|[1-9][0-9]{0,9})(\.0)?", tokens):
        return BareNumber(tokens.removesuffix(".0"))
    return tokens


def _prompt(record: _Record, as_chat: Chat | None) -> Prompt:
    keys = [key for key in PROMPT_COLUMNS if getattr(record, key) is not None]
    if len(keys) != 1:
        found = f", in {' and '.join(keys)}" if keys else ""
        raise ValueError(f"it has {len(keys)} prompts{found}: give one, as {' or '.join(PROMPT_COLUMNS)}")
    return _in_chat(getattr(record, keys[0]), record, as_chat)


def _twin(record: _Record, as_chat: Chat | None) -> Prompt | None:
    if record.messages and isinstance(record.counterfactual, str):
        raise ValueError("its prompt is messages, and its counterfactual is text: give both as messages")
    return None if record.counterfactual is None else _in_chat(record.counterfactual, record, as_chat)


def _in_chat(given: Any, record: _Record, as_chat: Chat | None) -> Prompt:
    """A prompt or a twin with the row's `system` and `prefill`, or else with those that all rows share."""
    shared = as_chat or Chat()
    system = shared.system if record.system is None else record.system
    prefill = shared.prefill if record.prefill is None else record.prefill
    is_asked = system is not None or prefill is not None
    if isinstance(given, str):
        return chat(given, system, prefill) if is_asked or as_chat is not None else given
    if not is_asked:
        return given
    if not (isinstance(given, list) and given and isinstance(given[0], dict)):
        raise ValueError("system and prefill go with a prompt that is text or messages: leave them out")
    roles = [message.get("role") for message in given]  # a system message or an answer of its own stays
    before = [] if system is None or "system" in roles else [{"role": "system", "content": system}]
    after = [] if prefill is None or roles[-1] == "assistant" else [{"role": "assistant", "content": prefill}]
    return [*before, *given, *after]


def _target(record: _Record) -> Iterator[tuple[str, Any]]:
    score = score_if_given(record.head, record.query, record.key, record.versus)
    tokens = record.target if record.target_id is None else record.target_id
    given = {"weights": record.weights, "a target": tokens, "a score to trace": score}
    if len(kinds := [kind for kind, value in given.items() if value is not None]) > 1:
        raise ValueError(f"it has both {kinds[0]} and {kinds[1]}: leave one out")
    target = given[kinds[0]] if kinds else None
    found = {
        "target": target,
        "against": record.against,
        "position": record.position,
        "metric": record.metric,
    }
    return ((key, value) for key, value in found.items() if value is not None)
