"""Prompts in files: one alone, or one a line as plain text or as JSON."""

import json
import os
import re
import unicodedata
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError

from attribution.models.model import Prompt
from attribution.targets import chat, score_if_given
from dictionaries.corpus.text_files import read_lines

Prompts = str | os.PathLike[str] | Sequence[Prompt]  # a file of them, or a list

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_PROMPT_KEYS = ("prompt", "text", "token_ids", "messages")
_NAME = re.compile(r"\w[\w .,+=@-]{0,99}")


class _Record(BaseModel):
    model_config = ConfigDict(strict=True, extra="allow")

    prompt: str | None = None
    text: str | None = None
    token_ids: list[int] | None = None
    messages: list[dict[str, str]] | None = None
    system: str | None = None
    prefill: str | None = None
    name: str | int | None = None
    target: str | int | list[str | int] | None = None
    against: str | int | None = None
    position: int | None = None
    head: str | None = None
    query: int | None = None
    key: int | None = None
    versus: int | None = None


@dataclass(frozen=True)
class Chat:
    """What makes a text the user's message of a chat."""

    system: str | None = None
    prefill: str | None = None


@dataclass(frozen=True)
class Entry:
    line: int
    name: str  # of its graph's file, without the suffix
    prompt: Prompt
    target: dict[str, Any]  # those of `target`, `against` and `position` that the line gives
    problem: str | None = None


def _hidden_characters(text: str) -> str:
    """In words, what the text has that an editor does not show and a tokenizer does."""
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
    text = "".join(read_lines(path)).removesuffix("\n")
    if found := _hidden_characters(text):
        warnings.warn(f"{path} has {found}, which changes its tokens: it is traced as it is", stacklevel=2)
    return text


def entries_of(prompts: Prompts) -> list[Entry]:
    if not isinstance(prompts, str | os.PathLike):
        return [Entry(line, "", prompt, {}) for line, prompt in enumerate(prompts, 1)]
    if not Path(prompts).is_file():
        raise FileNotFoundError(f"{prompts} is not a file: give one, or a list of prompts")
    return read_entries(Path(prompts), None)


def read_entries(path: Path, as_chat: Chat | None) -> list[Entry]:
    """Without a name of its own, a graph is numbered by its prompt. Blank lines do not count."""
    lines = [
        (n, line.removesuffix("\n"))
        for n, line in enumerate(read_lines(path, lenient=True), 1)
        if line.strip()
    ]
    if not lines:
        raise ValueError(f"{path} has no prompts: put one on each line")
    if path.suffix.lower() == ".json" and lines[0][1].strip() in ("[", "{"):
        raise ValueError(f"{path} is one JSON document: put one whole record on each line (JSON Lines)")
    is_json = path.suffix.lower() in _JSON_SUFFIXES or any(_is_record(text) for _, text in lines[:2])
    entries = []
    first_lines = dict[str, int]()
    ignored = set[str]()
    for count, (number, text) in enumerate(lines, 1):
        name = f"{count:05}"
        try:
            if re.search(r"[\0\ud800-\udfff]", text):
                raise ValueError("it has a NUL, or bytes that are not text: save the file as UTF-8")
            record = _parsed(text) if is_json else _Record(prompt=text)
            ignored.update(record.model_extra or ())
            name = _name(record, name)
            # Some file systems ignore case.
            if (first := first_lines.setdefault(name.casefold(), number)) != number:
                raise ValueError(f"line {first} has the name {name} too: give each prompt its own")
            entries.append(Entry(number, name, _prompt(record, as_chat), dict(_target(record))))
        except ValueError as error:
            entries.append(Entry(number, name, "", {}, str(error)))
    if ignored:
        known = ", ".join(_Record.model_fields)
        warnings.warn(f"{path}: {', '.join(sorted(ignored))} is not used. The keys are {known}", stacklevel=2)
    if not is_json and (odd := next((line for line in lines if _hidden_characters(line[1])), None)):
        warnings.warn(
            f"{path} has {_hidden_characters(odd[1])}, first on line {odd[0]}, which changes its tokens: "
            "it is traced as it is",
            stacklevel=2,
        )
    return entries


def _is_record(line: str) -> bool:
    try:
        record = json.loads(line, strict=False)
    except (ValueError, RecursionError):
        return False
    return isinstance(record, dict) and not record.keys().isdisjoint(_PROMPT_KEYS)


def _parsed(line: str) -> _Record:
    try:
        value = json.loads(line, strict=False)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"it is not JSON ({error}): put one whole record on each line") from None
    if not isinstance(value, dict | str):
        raise ValueError('it is not a record: write one like {"prompt": "..."}')
    try:
        return _Record.model_validate(value if isinstance(value, dict) else {"prompt": value})
    except ValidationError as error:
        first = error.errors()[0]
        raise ValueError(f"its {first['loc'][0]} cannot be used: {first['msg'].lower()}") from None


def _name(record: _Record, otherwise: str) -> str:
    name = otherwise if record.name is None else str(record.name).removesuffix(".h5")
    if not _NAME.fullmatch(name):
        raise ValueError(f"{name!r} cannot name a file: use up to 100 letters, digits, spaces and .,+=@-_")
    return name


def _prompt(record: _Record, as_chat: Chat | None) -> Prompt:
    given = [value for key in _PROMPT_KEYS if (value := getattr(record, key)) is not None]
    if len(given) != 1:
        raise ValueError(f"it has {len(given)} prompts: give one, as {' or '.join(_PROMPT_KEYS)}")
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
    if system is None and prefill is None and (as_chat is None or not isinstance(given[0], str)):
        return given[0]
    if not isinstance(given[0], str):
        raise ValueError("system and prefill go with a prompt that is text or messages: leave them out")
    return chat(given[0], system, prefill)


def _target(record: _Record) -> Iterator[tuple[str, Any]]:
    score = score_if_given(record.head, record.query, record.key, record.versus)
    if score is not None and record.target is not None:
        raise ValueError("it has both a target and a score to trace: leave one out")
    found = {"target": score or record.target, "against": record.against, "position": record.position}
    return ((key, value) for key, value in found.items() if value is not None)
