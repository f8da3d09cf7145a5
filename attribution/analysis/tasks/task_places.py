"""The places of all a task's prompts: what stands at each, and which positions a user means by one."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Any

import torch

from attribution.analysis.tasks.cases import Case, Rows
from attribution.analysis.tasks.places import SINK, meanings_of
from attribution.inputs import limits
from attribution.inputs.arguments import listed
from attribution.interventions.patches import At, Positions
from attribution.models.model import Model
from graphs.schema.names import Head, Triple
from graphs.schema.tasks import Place
from graphs.schema.tokens import quote

_TOKENS = 3
_OFFSET = re.compile(r"(.+?)([+-]\d{1,7})", re.ASCII)


def some_tokens(model: Model, counts: Counter[int]) -> str:
    """The commonest tokens in quotes, and whether there are others."""
    shown = " ".join(quote(model.vocabulary.text_of(token)) for token, _ in counts.most_common(_TOKENS))
    return shown + (" ..." if len(counts) > _TOKENS else "")


def places_in(model: Model, cases: Sequence[Case]) -> dict[str, Place]:
    """In the order in which they usually stand."""
    tokens = defaultdict[str, Counter[int]](Counter)
    offsets = Counter[str]()
    for case in cases:
        own = {place: (p, b.tokens[p]) for b in case.branches[::-1] for p, place in enumerate(b.places)}
        for place, (position, token) in own.items():
            tokens[place][token] += 1
            offsets[place] += position - case.length
    meanings: dict[str, str] = {}
    for names_roles, places in sorted({(b.names_roles, b.places) for case in cases for b in case.branches}):
        meanings |= meanings_of(places, not names_roles)  # a user's own roles come last, and so prevail
    found = []
    for name, counts in tokens.items():
        common = "" if name == SINK else some_tokens(model, counts)
        label = f"[{name}] {common}".rstrip()
        found.append(
            Place(name, label, meanings[name], counts.total(), offsets[name] / counts.total(), common)
        )
    found.sort(key=lambda place: (place.name != SINK, place.from_end))
    return {place.name: place for place in found}


def places_named(at: Any) -> list[str]:
    given = (
        at.split(",") if isinstance(at, str) else [] if at is None else listed(at, "places", limits.TARGETS)
    )
    return list(dict.fromkeys(str(place).strip().strip("[]") for place in given))


def position_of(case: Case, place: str) -> int | None:
    """A place is a name, a position, a count from the prompt's end, or one of those with an offset."""
    if place in case.places:
        return case.places.index(place)
    position = None
    if re.fullmatch(r"-?\d{1,7}", place, re.ASCII):
        position = int(place) + case.length * place.startswith("-")
    elif place == "changed":  # another role may have taken its position
        position = max((p for p, token in enumerate(case.twin) if token != case.tokens[p]), default=None)
    elif (match := _OFFSET.fullmatch(place)) and (anchor := position_of(case, match[1])) is not None:
        position = anchor + int(match[2])
    return position if position is not None and 0 <= position < len(case.tokens) else None


def look_in(model: Model, case: Case, head: Head, query: str, key: str) -> Triple | None:
    """The look between two places, if the prompt has both and the head sees the one from the other."""
    if not {query, key} <= set(case.places):
        return None
    look = Triple(head, case.places.index(query), case.places.index(key))
    return look if look.key in model.extent(case.tokens).keys(head.layer, look.query) else None


def check_places(rows: Rows, places: Iterable[str]) -> None:
    for place in places:
        lacking = [case for case in rows.cases if all(position_of(b, place) is None for b in case.branches)]
        if lacking:
            first = lacking[0]
            named = ", ".join(name for name in first.places if not name.startswith("-"))
            others = f", nor have {len(lacking) - 1:,} more rows" if lacking[1:] else ""
            raise ValueError(
                f"{rows.unit} {first.line} has no place {quote(place[:60])}{others}: choose one of {named}, "
                f"or a position from -{first.length} to {len(first.tokens) - 1}, or name it in the row's "
                "roles"
            )


def positions_in(cases: Sequence[Case]) -> Callable[[At], Positions]:
    @cache
    def where(at: At) -> Positions:
        found = torch.zeros(len(cases), len(cases[0].tokens), dtype=torch.bool)
        for row, case in enumerate(cases):
            places = (place for place in at.places if not at.by_name or place in case.places)
            found[row, [p for place in places if (p := position_of(case, place)) is not None]] = True
        return found ^ at.is_elsewhere

    return where
