"""Prompts in files: one alone, one a line, or one a row of a table. Nothing here imports torch."""

import os
import re
import unicodedata
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError

from attribution.inputs import limits
from attribution.inputs.arguments import listed
from attribution.inputs.targets import chat, parsed, score_if_given, tokens_in
from dictionaries import tables
from dictionaries.corpus.text_files import check_line, read_at_most, suffix_of
from dictionaries.tables import Row, column_name

if TYPE_CHECKING:
    from attribution.models.model import Prompt

Prompts = str | os.PathLike[str] | Iterable[Any]  # a file of them, or a list of prompts or of records

_PROMPT_KEYS = ("prompt", "text", "token_ids", "messages")
_NUMBER_KEYS = ("position", "query", "key", "versus")
_JSON_KEYS = (*_NUMBER_KEYS, "token_ids", "messages", "weights", "roles")
# The public data sets of auto-circuit and of feature-circuits, each by its column of prompts. An empty name
# is for a column that is passed over.
_LAYOUTS = {
    "clean": {
        "clean": "prompt",
        "corrupt": "counterfactual",
        "answers": "target",
        "wrong_answers": "against",
    },
    "clean_prefix": {
        "clean_prefix": "prompt",
        "patch_prefix": "counterfactual",
        "clean_answer": "target",
        "patch_answer": "against",
        "case": "",
    },
}
_NAME = re.compile(r"\w[\w .,+=@-]{0,99}")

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
    name: str | _Whole | None = None
    counterfactual: str | list[_Whole] | list[dict[str, str]] | None = None
    target: str | _Whole | list[str | _Whole] | dict[str | int, float] | Callable[[Any], Any] | None = None
    against: str | _Whole | list[str | _Whole] | None = None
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
    name: str  # of its graph's file, without the suffix
    prompt: "Prompt"
    target: dict[str, Any]  # those of `target`, `against`, `position` and `metric` that the line gives
    problem: str | None = None
    unit: str = "line"  # what `line` counts: lines, the records of a JSON list, or the items of a Python one
    twin: "Prompt | None" = None
    roles: dict[str, Any] = field(default_factory=dict)


def _hidden_characters(text: str) -> str:
    """In words, what the text has that an editor does not show and a tokenizer does."""
    if len(text) > limits.PROMPT_CHARACTERS:  # it is refused anyway
        return ""
    hidden = {
        "white space at the end of a line or of the prompt": re.search(r"[ \t]\n|\s\Z", text),
        "a no-break space": "\N{NO-BREAK SPACE}" in text,
        "an accent stored apart from its letter": not unicodedata.is_normalized("NFC", text),
    }
    return " and ".join(what for what, present in hidden.items() if present)


def read_prompt(path: Path) -> str:
    """A prompt file's text, less the one final newline that editors add.

    Any other character may be the point of the prompt, so one that an editor hides is kept, with a warning.
    """
    lines = read_at_most(path, limits.PROMPT_MEGABYTES, limits.PROMPT_CHARACTERS)
    for number, line in enumerate(lines, 1):
        check_line(path, number, line)
    text = "".join(lines).removesuffix("\n")
    if found := _hidden_characters(text):
        warnings.warn(f"{path} has {found}, which changes its tokens: it is traced as it is", stacklevel=2)
    return text


def entries_of(prompts: Prompts, as_chat: Chat | None = None) -> list[Entry]:
    """Without a name of its own, a graph is numbered by its prompt. Blank lines do not count."""
    if isinstance(prompts, str | os.PathLike):
        source = os.fspath(prompts)
        if not os.path.isfile(prompts):  # noqa: PTH113, since Path raises on a text too long for a name
            raise FileNotFoundError(f"{source[:200]} is not a file: give one, or a list of prompts")
        rows = _read_rows(Path(prompts))
    else:
        source = "the list"
        rows = _listed_rows(prompts)
    rows = list(map(_in_our_words, rows))
    entries = []
    first_lines = dict[str, int]()
    for count, row in enumerate(rows, 1):
        name = f"{count:05}"
        try:
            record = _record(row)
            name = _name(record, name)
            # Some file systems ignore case.
            if (first := first_lines.setdefault(name.casefold(), row.number)) != row.number:
                raise ValueError(f"{row.unit} {first} has the name {name} too: give each prompt its own")
            prompt = _prompt(record, as_chat)
            target = dict(_target(record))
            roles = {role: place for role, place in (record.roles or {}).items() if place is not None}
            entries.append(
                Entry(row.number, name, prompt, target, None, row.unit, _twin(record, as_chat), roles)
            )
        except ValueError as error:
            entries.append(Entry(row.number, name, "", {}, str(error), row.unit))
    columns = {column for row in rows for column, _ in row.cells}
    if ignored := sorted(name for name in columns if name and column_name(name) not in _Record.model_fields):
        known = ", ".join(_Record.model_fields)
        warnings.warn(f"{source}: {', '.join(ignored[:20])} is not used. The keys are {known}", stacklevel=2)
    return entries


def _in_our_words(row: Row) -> Row:
    """A row of a public layout, with the columns that stand for ours renamed."""
    columns = [column_name(name) for name, _ in row.cells]
    layout = next((names for column, names in _LAYOUTS.items() if column in columns), None)
    if layout is None or any(name in _PROMPT_KEYS for name in columns):
        return row
    return replace(row, cells=[(layout.get(column_name(name), name), value) for name, value in row.cells])


def _listed_rows(prompts: Any) -> list[Row]:
    if hasattr(prompts, "to_dict") and hasattr(prompts, "columns"):  # a data frame iterates over its names
        for name in prompts.select_dtypes("number"):
            if column_name(str(name)) in ("target", "against"):
                warnings.warn(
                    f"the column {name!r} has numbers, which are read as token ids: if they are the tokens' "
                    "text, make them strings",
                    stacklevel=2,
                )
        prompts = prompts.astype(object).where(prompts.notna(), None).to_dict("records")
    if isinstance(prompts, Mapping):
        raise ValueError("the prompts are one dict: give a list of prompts, or of records")
    rows = []
    for number, given in enumerate(listed(prompts, "prompts", limits.PROMPTS), 1):
        is_record = isinstance(given, Mapping) and "input_ids" not in given
        rows.append(
            Row(number, "item", list(given.items())) if is_record else Row(number, "item", bare=given)
        )
    return rows


def prompt_lines(path: Path) -> list[str]:
    return read_at_most(path, tables.MEGABYTES, limits.PROMPTS)


def _read_rows(path: Path) -> list[Row]:
    lines = prompt_lines(path)
    filled = [(number, line.removesuffix("\n")) for number, line in enumerate(lines, 1) if line.strip()]
    texts = [text for _, text in filled]
    is_table = suffix_of(path) in (*tables.CSV_SUFFIXES, *tables.JSON_SUFFIXES) or _is_table(texts)
    rows = tables.read_table(path, lines, _has_prompts, trim=False) if is_table else None
    if rows is None:
        _check_plain(path, filled, is_table)
        rows = [
            Row(number, "line", bare=text, problem=tables.not_text(text), is_text=True)
            for number, text in filled
        ]
    if not rows:
        raise ValueError(f"{path} has no prompts: put one on each line")
    if all(row.cells and not _has_prompts([column_name(name) for name, _ in row.cells]) for row in rows):
        found = ", ".join(name for name, _ in rows[0].cells[:10])
        raise ValueError(f"{path} has no column named {' or '.join(_PROMPT_KEYS)}, only {found}: rename one")
    _warn_of_hidden_characters(path, rows)
    return rows


def _has_prompts(columns: list[str]) -> bool:
    return any(name in _PROMPT_KEYS or name in _LAYOUTS for name in columns)


def _is_table(lines: Sequence[str]) -> bool:
    """For a file that is not named as one: a spreadsheet's .txt with tabs, a JSON list, or JSON Lines."""
    columns = [column_name(name) for line in lines[:1] for name in line[:10_000].split("\t")]
    if len(columns) > 1 and _has_prompts(columns):
        return True
    n_like_json = sum(line.lstrip().startswith(("{", "[", '"')) for line in lines)
    opens_list = re.match(r'\s*\[\s*\{\s*"', "".join(lines[:3]))
    return bool(opens_list) or (2 * n_like_json > len(lines) and any(map(_is_record, lines[:2])))


def _is_record(line: str) -> bool:
    try:
        record = tables.parse_json(line)
    except ValueError:
        return False
    return isinstance(record, dict) and _has_prompts(list(map(column_name, record)))


def _check_plain(path: Path, lines: Sequence[tuple[int, str]], is_csv: bool) -> None:
    """Says what is in doubt when each line is taken as a prompt."""
    if is_csv and lines:
        missing = f"{path} has no column named {' or '.join(_PROMPT_KEYS)}"
        if any(re.search(r'[,;]\S|\t|^"', text) for _, text in lines):  # prose has a space after a comma
            raise ValueError(
                f"{missing}, and starts with {lines[0][1][:80]!r}: name the column of prompts so, or if each "
                "line is one whole prompt, rename the file to .txt"
            )
        warnings.warn(f"{missing}, so every line is a prompt, the first too", stacklevel=2)
    if record := next((number for number, text in lines[:2] if _is_record(text)), None):
        warnings.warn(
            f"line {record} of {path} is traced as text: if the file is JSON Lines, name it .jsonl",
            stacklevel=2,
        )


def _warn_of_hidden_characters(path: Path, rows: Sequence[Row]) -> None:
    for row in (row for row in rows if row.is_text):
        texts = [row.bare, *(value for _, value in _in_our_words(row).filled("prompt|text|counterfactual"))]
        if found := max((_hidden_characters(text) for text in texts if isinstance(text, str)), default=""):
            warnings.warn(
                f"{path} has {found}, first on {row.unit} {row.number}, which changes its tokens: "
                "it is traced as it is",
                stacklevel=2,
            )
            return


def _record(row: Row) -> _Record:
    if row.problem is not None:
        raise ValueError(row.problem)
    if isinstance(row.bare, str):
        return _Record(prompt=row.bare)
    if row.unit == "item" and not row.cells:  # the model checks whatever else Python holds a prompt as
        return _Record.model_construct(token_ids=row.bare)
    if not row.cells:
        raise ValueError('it is not a record: write one like {"prompt": "..."}')
    values = {key: value for key in _Record.model_fields if (value := row.get(key)) is not None}
    for key, value in values.items():
        if isinstance(value, str) and (row.is_text or key in _NUMBER_KEYS):
            values[key] = _typed(key, value)
    try:
        return _Record.model_validate(values)
    except ValidationError as error:
        first = error.errors()[0]
        hint = ', written as JSON with straight quotes, such as {"subject": "keys"}' * (
            first["loc"] == ("roles",)
        )
        raise ValueError(f"its {first['loc'][0]} cannot be used: {first['msg'].lower()}{hint}") from None


def _typed(key: str, text: str) -> Any:
    """A CSV cell holds a number, a list or a table of weights in its text."""
    if key in ("target", "against"):
        return tokens_in(text)
    if key in _JSON_KEYS or (key == "counterfactual" and re.match(r"\[\s*(\d+\s*,|\{)", text)):
        return parsed(text)
    return text


def _name(record: _Record, otherwise: str) -> str:
    name = otherwise if record.name is None else str(record.name).removesuffix(".h5")
    if not _NAME.fullmatch(name):
        raise ValueError(f"{name!r} cannot name a file: use up to 100 letters, digits, spaces and .,+=@-_")
    return name


def _prompt(record: _Record, as_chat: Chat | None) -> "Prompt":
    keys = [key for key in _PROMPT_KEYS if getattr(record, key) is not None]
    if len(keys) != 1:
        found = f", in {' and '.join(keys)}" if keys else ""
        raise ValueError(f"it has {len(keys)} prompts{found}: give one, as {' or '.join(_PROMPT_KEYS)}")
    given = getattr(record, keys[0])
    shared = as_chat or Chat()
    system = shared.system if record.system is None else record.system
    prefill = shared.prefill if record.prefill is None else record.prefill
    if record.messages:  # a system message or an answer of its own stays
        roles = [message.get("role") for message in record.messages]
        before = [] if system is None or "system" in roles else [{"role": "system", "content": system}]
        after = (
            [] if prefill is None or roles[-1] == "assistant" else [{"role": "assistant", "content": prefill}]
        )
        return [*before, *record.messages, *after]
    if system is None and prefill is None and (as_chat is None or not isinstance(given, str)):
        return given
    if not isinstance(given, str):
        raise ValueError("system and prefill go with a prompt that is text or messages: leave them out")
    return chat(given, system, prefill)


def _twin(record: _Record, as_chat: Chat | None) -> "Prompt | None":
    """It is put into a chat just as its prompt is."""
    if (twin := record.counterfactual) is None:
        return None
    key = (
        "prompt"
        if isinstance(twin, str)
        else "messages"
        if twin and isinstance(twin[0], dict)
        else "token_ids"
    )
    if record.messages and key == "prompt":
        raise ValueError("its prompt is messages, and its counterfactual is text: give both as messages")
    return _prompt(record.model_copy(update=dict.fromkeys(_PROMPT_KEYS) | {key: twin}), as_chat)


def _target(record: _Record) -> Iterator[tuple[str, Any]]:
    score = score_if_given(record.head, record.query, record.key, record.versus)
    if score is not None and record.target is not None:
        raise ValueError("it has both a target and a score to trace: leave one out")
    if record.weights is not None and (score is not None or record.target is not None):
        raise ValueError("it has both weights and a target: leave one out")
    target = score or record.target if record.weights is None else record.weights
    found = {
        "target": target,
        "against": record.against,
        "position": record.position,
        "metric": record.metric,
    }
    return ((key, value) for key, value in found.items() if value is not None)
