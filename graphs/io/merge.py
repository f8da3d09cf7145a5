"""The one rule by which several writers' pins, labels, notes and supernodes are merged.

A save from Python, a page's request and a page's download all come down to a list of `Edit`.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from difflib import SequenceMatcher

from graphs.schema.annotations import TABLES, Annotations, Entries, Value
from graphs.schema.lookup import Lookup
from graphs.schema.tables import GraphData

_SEPARATORS = {"labels": " | ", "notes": "\n"}


@dataclass(frozen=True)
class Edit:
    """Sets one entry, or with the value `None` removes it.

    `before` has the value that the writer started from, and then any of its own that may have reached the
    file since. If it is empty, the edit replaces whatever is there.
    """

    table: str
    name: str
    value: Value
    before: Sequence[Value] = ()


def entries_of(data: GraphData) -> Entries:
    annotations = data.annotations
    groups = {str(data.nodes.name(row)): name for name, rows in data.supernodes.items() for row in rows}
    return {
        **{("pinned", node): True for node in annotations.pinned},
        **{("labels", node): label for node, label in annotations.labels.items()},
        **{("notes", name): note for name, note in annotations.notes.items()},
        **{("supernodes", node): group for node, group in groups.items()},
    }


def with_entries(data: GraphData, entries: Entries) -> GraphData:
    """A node that the graph lacks is left out of its supernode."""
    pinned, labels, notes, groups = (
        {name: str(value) for (own, name), value in entries.items() if own == table} for table in TABLES
    )
    row_of = Lookup(data).row_of
    supernodes = defaultdict(list)
    for node, group in groups.items():
        if node in row_of:
            supernodes[group].append(row_of[node])
    return replace(data, annotations=Annotations(list(pinned), labels, notes), supernodes=dict(supernodes))


def edits_between(old: Entries, new: Entries) -> list[Edit]:
    return [Edit(*entry, new.get(entry), [old.get(entry)]) for entry in {**old, **new}]


def merge(entries: Entries, edits: Iterable[Edit]) -> Entries:
    """The entries after these edits. Text that an edit's writer has not seen is never lost."""
    result = dict(entries)
    for edit in edits:
        result[edit.table, edit.name] = _merged_value(edit, result.get((edit.table, edit.name)))
    return {entry: value for entry, value in result.items() if value}


def _merged_value(edit: Edit, theirs: Value) -> Value:
    ours = edit.value
    if not edit.before or theirs in edit.before:  # nobody else has changed it
        return ours
    if ours is None or list(edit.before) == [ours]:  # their change outweighs a removal, or no change
        return theirs
    if theirs is None or edit.table not in _SEPARATORS:
        return ours
    separator = _SEPARATORS[edit.table]
    our_lines, their_lines, *before = (
        str(text).split(separator) if text else [] for text in (ours, theirs, *edit.before)
    )
    return separator.join(_merged_lines(our_lines, their_lines, before))


def _merged_lines(ours: list[str], theirs: list[str], before: list[list[str]]) -> Iterator[str]:
    """The lines of both texts, without those that one side has removed. Shared lines come once."""
    we_removed = {line for lines in before for line in lines} - set(ours)
    they_removed = set(before[0]) - set(theirs)
    ours = [line for line in ours if line not in they_removed]
    theirs = [line for line in theirs if line not in we_removed]
    for kind, *ends in SequenceMatcher(None, theirs, ours, autojunk=False).get_opcodes():
        their_part, our_part = theirs[ends[0] : ends[1]], ours[ends[2] : ends[3]]
        if kind == "equal":
            yield from our_part
        else:
            yield from (line for line in their_part if not _is_continued(line, our_part))
            yield from (line for line in our_part if not _is_continued(line, their_part))


def _is_continued(line: str, others: list[str]) -> bool:
    """Whether one of `others` is that line with more words after it."""
    return any(re.match(rf"{re.escape(line)}[.,;:!?]*(\s|$)", other) for other in others)
