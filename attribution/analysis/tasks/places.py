"""Naming a prompt's positions so that they match those of other prompts: by role, or from the end."""

import re
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from itertools import accumulate, product
from typing import Any

from graphs.schema.metrics import Metric
from graphs.schema.tokens import quote

SINK = "sink"
LAST = "last"
_MEANINGS = {
    SINK: "position 0, where a head rests when it looks nowhere",
    LAST: "the last position, where the metric is read",
    "target": "where the target token stands in the prompt",
    "against": "where the token that the target is measured against stands",
    "changed": "the last token that the twin changes",
}
_ROLE = re.compile(r"[^\W\d][\w -]{0,39}")
_WORD = rb"[\w\x80-\xff]"


def named_roles(spellings: Sequence[bytes], roles: Mapping[str, Any], first: int) -> dict[int, str]:
    """By position. A role is a position, a text, or a text with the number of its occurrence."""
    found: dict[int, str] = {}
    for role, where in roles.items():
        if not _ROLE.fullmatch(role) or role in (SINK, LAST):
            raise ValueError(
                f"{quote(role[:60])} cannot name a role: use a few words, other than {SINK} and {LAST}"
            )
        position = where if isinstance(where, int) else first + _position_of(spellings[first:], role, where)
        if not (first <= position < len(spellings) or first - len(spellings) <= position < 0):
            raise ValueError(
                f"the role {role} is at position {position}, and the prompt has "
                f"{first}-{len(spellings) - 1}: give one of those"
            )
        if (other := found.setdefault(position % len(spellings), role)) != role:
            raise ValueError(f"the roles {other} and {role} are at one position: leave one out")
    return found


def _position_of(spellings: Sequence[bytes], role: str, where: Any) -> int:
    """That of the token in which the text ends. Whole words go before parts of words."""
    text, occurrence = where if isinstance(where, list) and len(where) == 2 else (where, None)
    if not (isinstance(text, str) and text and isinstance(occurrence, int | None)):
        raise ValueError(
            f'the role {role} is {where!r:.60}: give a text, a position, or a pair such as ["John", 2]'
        )
    prompt = b"".join(spellings)
    wanted = re.escape(text.encode())
    before = b"" if text[0].isspace() else b"(?<!" + _WORD + b")"
    patterns = before + wanted + b"(?!" + _WORD + b")", wanted
    ends = next(filter(None, ([match.end() for match in re.finditer(p, prompt)] for p in patterns)), [])
    if occurrence is None and len(ends) > 1:
        raise ValueError(
            f"the role {role} is {quote(text)}, which is {len(ends)} times in the prompt: say which, as in "
            f"[{quote(text)}, 2]"
        )
    if not 1 <= (occurrence := 1 if occurrence is None else occurrence) <= len(ends):
        which = f" {occurrence} times" if ends else ""
        raise ValueError(
            f"the role {role} is {quote(text)}, which is not{which} in the prompt: give a text that is"
        )
    return bisect_left(list(accumulate(map(len, spellings))), ends[occurrence - 1])


def automatic_roles(tokens: Sequence[int], twin: Sequence[int], metric: Metric, first: int) -> dict[int, str]:
    """Where the one target or the one token against it stands, and the last token that the twin changes."""
    found: dict[int, str] = {}
    for role, sign in (("target", 1), ("against", -1)):
        side = [
            token for token, weight in zip(metric.tokens, metric.weights, strict=True) if sign * weight > 0
        ]
        positions = [
            position for position, token in enumerate(tokens) if position >= first and [token] == side
        ]
        found |= {position: f"{role} {i}" if i > 1 else role for i, position in enumerate(positions, 1)}
    if changed := [position for position, token in enumerate(twin) if token != tokens[position]]:
        found.setdefault(changed[-1], "changed")
    found.pop(len(tokens) - 1, None)  # the last position is one place in all prompts
    return found


def places_of(length: int, roles: Mapping[int, str], first: int) -> tuple[str, ...]:
    """The position after a role is named by it too, because that is where an induction head looks."""
    places = [*[SINK] * first, *(str(position - length) for position in range(first, length - 1)), LAST]
    for position, role in roles.items():
        places[position] = role
        if position + 2 < length and position + 1 not in roles:
            places[position + 1] = f"{role}+1"
    return tuple(places)


def meanings_of(places: Sequence[str], is_automatic: bool) -> dict[str, str]:
    """Each of one prompt's places in words. That of a role that the user named is empty."""
    known = {SINK: _MEANINGS[SINK], LAST: _MEANINGS[LAST]}
    if is_automatic:
        repeats = product(("target", "against"), range(2, len(places)))
        known |= _MEANINGS | {
            f"{role} {i}": f"occurrence {i} of the token at [{role}]" for role, i in repeats
        }
    length = max(
        (position + 1 for position, place in enumerate(places) if place == LAST), default=len(places)
    )
    for position, place in enumerate(places):
        known[str(position - length)] = f"{length - position} tokens from the end, with the last as 1"
        known[f"{place}+1"] = f"the token after [{place}]"
    known |= {place: f"token {i} of an answer" for i, place in enumerate(places[length:], 1)}
    return {place: known.get(place, "") for place in places}
