"""Which tokens a user means by a target, and by what it is measured against.

Two things are often left open: whether 673 is an id or a text, and whether `John` lacks its leading space.
The model's own predictions decide both, and a note says what was decided.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from statistics import fmean, median
from typing import Any, Literal, NamedTuple

import torch

from attribution.inputs import limits
from attribution.inputs.arguments import as_dict, listed, one_row
from attribution.inputs.prompt_files import Entry
from attribution.inputs.targets import BareNumber, Token, has_own_position
from attribution.models.model import Model
from attribution.models.runner import run
from attribution.tracing.metrics import is_long_answer
from graphs.schema.names import is_node_name
from graphs.schema.tokens import quote

_SIDES = ("target", "against")
_FAR_LIKELIER = 3.0  # in logits, which is 20 times
_ROWS_ASKED = 16  # whether their numbers are ids

_Slip = Literal["missing space", "stray space"]
Asked = dict[str, Any]  # a trace's `target`, `against`, `position` and `metric`


def read_answers(model: Model, entries: Sequence[Entry], shared: Asked) -> tuple[list[Entry], list[str]]:
    """The entries with all that is `Asked` of each as its `target`, and notes on how that was read."""
    shared = {name: held(value) for name, value in shared.items()}
    entries, notes = _read_numbers(
        model, [replace(e, target=_with_shared(e.target, shared)) for e in entries]
    )
    doubts = {}
    for i, entry in enumerate(entries):
        if entry.problem is None and any(entry.target[side] is not None for side in _SIDES):
            try:
                doubts[i] = _doubts(model, _context(model, entry), entry.target)
            except ValueError as error:
                entries[i] = replace(entry, problem=str(error))
    leads = defaultdict(list)
    for doubt in (doubt for row in doubts.values() for doubt in row.values()):
        leads[doubt.slip].append(doubt.lead)
    habits = {slip for slip in leads if median(leads[slip]) > _FAR_LIKELIER}
    respelled = []
    for i, row in doubts.items():
        asked, changes = _respelled(entries[i].target, row, habits)
        entries[i] = replace(entries[i], target=asked)
        respelled += [f"{entries[i].unit} {entries[i].line}, {change}" for change in changes[:1]]
    if respelled:
        notes.append(f"in {len(respelled):,} of {len(entries):,} rows, such as {respelled[0]}")
    return entries, notes


def held(tokens: Any) -> Any:
    """A generator's tokens as a list, which can be read twice."""
    return listed(tokens, "targets", limits.TARGETS) if isinstance(tokens, Iterator) else tokens


def _with_shared(own: Asked, shared: Asked) -> Asked:
    """What a row leaves out is taken from what all rows share, if it suits the row's own target."""
    target = own.get("target")
    unsuited = []
    if has_own_position(target):
        unsuited = ["against", "position", "metric"]
    elif callable(target):
        unsuited = ["against", "metric"]
    elif isinstance(target, Mapping):
        unsuited = ["against"]
    return {**shared, **dict.fromkeys(unsuited), **own}


def _context(model: Model, entry: Entry) -> list[int]:
    """The tokens up to the position where the answer is read."""
    tokens = model.prompt_ids(entry.prompt)
    position = entry.target["position"]
    return tokens[: 1 + model.extent(tokens).position(-1 if position is None else position)]


def _next_logits(model: Model, context: Sequence[int]) -> list[float]:
    tokens = torch.tensor(context, device=model.device)
    return model.logits(run(model.transformer, tokens, only_last=1).output[-1]).tolist()


def _tokens_in(side: Any) -> list[Any]:
    side = as_dict(side)
    return one_row(list(side) if isinstance(side, Mapping) else side, "targets", limits.TARGETS)


def _rewritten(side: Any, meanings: Mapping[Any, Token]) -> Any:
    if isinstance(side := as_dict(side), Mapping):
        return {meanings.get(token, token): weight for token, weight in side.items()}
    return [meanings.get(token, token) for token in _tokens_in(side)]


def _id_of(model: Model, text: str) -> int | None:
    with suppress(ValueError):
        return model.vocabulary.single(text)
    return None


def _first_id(model: Model, text: str) -> int:
    """A text of several tokens is at most as likely as its first."""
    token = _id_of(model, text)
    return model.encode(text)[0] if token is None else token


def _read_numbers(model: Model, entries: list[Entry]) -> tuple[list[Entry], list[str]]:
    """A table's bare numbers are all ids or all texts, whichever the model finds far likelier."""
    numbered = [entry for entry in entries if _numbers(entry)]
    leads = []
    for entry in numbered[:: math.ceil(len(numbered) / _ROWS_ASKED) or 1]:
        with suppress(ValueError):  # the row is refused later
            leads.append(_lead_of_ids(model, entry))
    if not leads:
        return entries, []
    lead = median(leads)
    first = _numbers(numbered[0])[0]
    as_text = f"the text {quote(first.text)}"
    as_id = "an id"
    if first.id < model.vocabulary.size:
        as_id = f"the id of {quote(model.vocabulary.text_of(first.id))}"
    if abs(lead) > _FAR_LIKELIER:
        are_ids, reason = lead > 0, "the model finds that far likelier"
    elif all(isinstance(e.prompt, list) and all(isinstance(t, int) for t in e.prompt) for e in numbered):
        are_ids, reason = True, "the prompts are ids too"
    else:
        problem = (
            f"{first.id} could be {as_id} or {as_text}, and the model prefers neither by much: for ids, name "
            f'the columns target_id and against_id, and for texts write ["{first.text}"]'
        )
        return [replace(entry, problem=problem) if _numbers(entry) else entry for entry in entries], []

    def with_read_numbers(entry: Entry) -> Entry:
        meanings = {number: number.id if are_ids else number.text for number in _numbers(entry)}
        sides = {side: _rewritten(entry.target[side], meanings) for side in _SIDES if _numbers(entry, [side])}
        return replace(entry, target=entry.target | sides)

    read, chosen, other = ("ids", as_id, as_text) if are_ids else ("texts", as_text, as_id)
    note = f"numbers are read as {read}, since {reason}: {first.id} is {chosen}, and not {other}"
    return list(map(with_read_numbers, entries)), [note]


def _numbers(entry: Entry, sides: Sequence[str] = _SIDES) -> list[BareNumber]:
    given = (entry.target[side] for side in sides)
    tokens = (token for side in given for token in (side if isinstance(side, list) else [side]))
    return [token for token in tokens if isinstance(token, BareNumber)]


def _lead_of_ids(model: Model, entry: Entry) -> float:
    """By how many logits the row's numbers are likelier as ids than as texts, with a space or without."""
    logits = _next_logits(model, _context(model, entry))
    return fmean(
        (logits[number.id] if number.id < len(logits) else -1e9)
        - max(logits[_first_id(model, f"{space}{number.id}")] for space in ("", " "))
        for number in _numbers(entry)
    )


class _Doubt(NamedTuple):
    """The answers of one side that are also a token with a leading space, or without theirs."""

    own: dict[str, int]  # those that are one token as they are written
    other: dict[str, Token]  # an id, or a text of several tokens
    lead: float  # by how many logits the other spellings are likelier
    slip: _Slip
    note: str


def with_spaces_checked(model: Model, context: Sequence[int], asked: Asked) -> tuple[Asked, list[str]]:
    """Gives answers the spelling that can follow `context`, and says which it changed."""
    return _respelled(asked, _doubts(model, context, asked), habits=set())


def _doubts(model: Model, context: Sequence[int], asked: Asked) -> dict[str, _Doubt]:
    texts = {side: [token for token in _tokens_in(asked[side]) if isinstance(token, str)] for side in _SIDES}
    written = {*texts["target"], *texts["against"]}  # whoever writes both spellings means both
    before = model.vocabulary.text_of(context[-1])[-1:]
    logits = cache(lambda: _next_logits(model, context))
    found = {}
    for side in _SIDES:
        spellings = {text: _other_spelling(before, text) for text in texts[side]}
        other: dict[str, Token] = {}
        for text, spelling in spellings.items():
            if spelling in written:
                continue
            if (token := _id_of(model, spelling)) is not None:
                other[text] = token
            elif is_long_answer(model, text):
                other[text] = spelling
        if not other:
            continue
        own = {text: token for text in other if (token := _id_of(model, text)) is not None}
        lead = fmean(logits()[_first_id(model, spellings[t])] - logits()[_first_id(model, t)] for t in other)
        first = next(iter(other))
        note = f"{quote(first)} is read as {quote(spellings[first])}, which suits the prompt"
        note += f" (for the former, write logit:{own[first]})" if first in own else ""
        found[side] = _Doubt(own, other, lead, "stray space" if first[0] == " " else "missing space", note)
    return found


def _respelled(asked: Asked, doubts: Mapping[str, _Doubt], habits: set[_Slip]) -> tuple[Asked, list[str]]:
    """Whoever misspells one answer misspells the others too, so clear evidence also settles unclear cases."""
    habits = habits | {doubt.slip for doubt in doubts.values() if doubt.lead > _FAR_LIKELIER}
    changes = []
    for side, doubt in doubts.items():
        # One token is a likelier reading than a word that is cut into pieces.
        is_pieces = not doubt.own and all(isinstance(other, int) for other in doubt.other.values())
        is_changed = (doubt.slip in habits or is_pieces) and doubt.lead > -_FAR_LIKELIER
        changes += [doubt.note] if is_changed else []
        # As ids, they are not checked again.
        asked = asked | {side: _rewritten(asked[side], doubt.other if is_changed else doubt.own)}
    return asked, changes


def _other_spelling(before: str, text: str) -> str:
    """The text with or without a leading space, if that might follow `before`. Otherwise the text itself."""
    if not text.strip() or is_node_name(text):
        return text
    if text[0] != " ":
        return text if before.isspace() else f" {text}"
    return text if before.isalpha() or before in ".,:;!?" else text[1:]
