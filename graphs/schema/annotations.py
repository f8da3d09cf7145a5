"""What a researcher has added to a graph by hand."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from graphs.schema.sweeps import Sweep
from graphs.schema.why import Findings

TABLES = ("pinned", "labels", "notes", "supernodes")  # the last says which supernode each node is in

Value = str | bool | None  # a text, a supernode's name, `True` for a pin, or nothing
Entries = Mapping[tuple[str, str], Value]  # by table and name


@dataclass(frozen=True)
class Annotations:
    """By node name; a note may also be on a supernode, or under `""` on the graph. Pruning keeps them all."""

    pinned: list[str] = field(default_factory=list)
    labels: dict[str, str] = field(default_factory=dict)
    notes: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Snapshot:
    """What a graph had when it was last read from a file or saved in it. The rest is its own change."""

    entries: Entries = field(default_factory=dict)
    sweeps: Sequence[Sweep] = ()
    revisions: Sequence[str] | None = None  # None if it has never met the file
    why: Findings | None = None
    # The revisions that graphs made from this one have saved there since. They all share this list.
    saved_since: list[Sequence[str] | None] = field(default_factory=list, compare=False)


def check_text(text: str) -> None:
    if not isinstance(text, str) or text != text.encode(errors="replace").decode():
        raise ValueError(f"{text!r} cannot be a label or a note: give valid text")


def renamed(old: Annotations, names: Mapping[str, str]) -> Annotations:
    """The annotations after some nodes have got these new names."""
    labels, notes = (
        {names.get(name, name): text for name, text in texts.items()} for texts in (old.labels, old.notes)
    )
    return Annotations([names.get(name, name) for name in old.pinned], labels, notes)


def updated(
    old: Annotations, pinned: Iterable[str] | None, labels: Mapping[str, str], notes: Mapping[str, str]
) -> Annotations:
    """An empty text removes a label or a note."""
    for text in (*labels.values(), *notes, *notes.values()):
        check_text(text)
    merged = {**old.labels, **labels}, {**old.notes, **notes}
    kept = ({name: text for name, text in texts.items() if text} for texts in merged)
    return Annotations(list(dict.fromkeys(old.pinned if pinned is None else pinned)), *kept)
