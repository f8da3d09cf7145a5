"""A researcher's work on a graph as tables of entries, and the joining of two edits of one entry.

viewer/assets/joining.js does the same for a page.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

from graphs.schema.sweeps import Sweep

TABLES = ("pinned", "labels", "notes", "supernodes")  # the last says which supernode each node is in
_SEPARATORS = {"labels": " | ", "notes": "\n"}

Entries = Mapping[str, Mapping[str, Any]]  # by table, then by name. `None` is no value


@dataclass(frozen=True)
class Seen:
    """What a graph had when it was last read from a file or saved in it. The rest is its own change."""

    entries: Entries = field(default_factory=lambda: {table: {} for table in TABLES})
    sweeps: Sequence[Sweep] = ()
    revisions: Sequence[str] | None = None  # None if it has never met the file
    # The revisions that graphs made from this one have saved there since. They all share this list.
    saved_since: list[Sequence[str] | None] = field(default_factory=list, compare=False)


def joined(table: str, before: Sequence[Any], ours: Any, theirs: Any) -> Any:
    """The value of an entry that we set to `ours` and now find to be `theirs`.

    `before` has the values that we have seen there and mean to replace. A text that we have not seen is kept.
    """
    if theirs in before or theirs == ours:
        return ours
    if list(before) == [ours] or ours is None:
        return theirs
    if theirs is None or table not in _SEPARATORS:
        return ours
    separator = _SEPARATORS[table]
    old = next(filter(None, reversed(before)), "")
    return separator.join(_both(*(text.split(separator) for text in (old, ours, theirs))))


def _both(old: list[str], ours: list[str], theirs: list[str]) -> list[str]:
    """The lines of two edits of one text. Those that open all three are not repeated."""
    if _place(theirs, ours) is not None:
        return ours
    shared = sum(
        1 for _ in takewhile(lambda lines: len(set(lines)) == 1, zip(old, ours, theirs, strict=False))
    )
    opening = ours[:shared]
    old, ours, theirs = (lines[shared:] for lines in (old, ours, theirs))
    if _place(ours, theirs) is not None:
        return opening + theirs
    if old and (place := _place(old, theirs)) is not None:  # it has been joined to another's text before
        return opening + theirs[:place] + ours + theirs[place + len(old) :]
    return opening + theirs + ours


def _place(part: list[str], lines: list[str]) -> int | None:
    return next((i for i in range(len(lines) + 1) if lines[i : i + len(part)] == part), None)
