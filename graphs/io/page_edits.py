"""What a page hands over, as edits: its requests to the server, and the file that it downloads."""

from codecs import BOM_UTF8
from collections.abc import Iterable
from dataclasses import replace
from typing import Literal

from pydantic import BaseModel, ConfigDict, ValidationError

from graphs.analysis.supernodes import check_name
from graphs.io.merge import Edit, entries_of, merge, with_entries
from graphs.schema.annotations import TABLES, Entries, Value, check_text
from graphs.schema.lookup import Lookup
from graphs.schema.names import is_node_name
from graphs.schema.tables import GraphData

_Before = dict[str, dict[str, list[Value]]]  # each edit's `before`, by table and name


class Patch(BaseModel):
    """Single entries to set, or with `None` to remove. `supernodes` says which one each node is in."""

    pinned: dict[str, bool | None] = {}
    labels: dict[str, str | None] = {}
    notes: dict[str, str | None] = {}
    supernodes: dict[str, str | None] = {}
    before: _Before = {}

    def edits(self) -> list[Edit]:
        return [
            Edit(table, name, value or None, self.before.get(table, {}).get(name, ()))
            for table in TABLES
            for name, value in getattr(self, table).items()
        ]


class Download(BaseModel):
    """All that a page showed. An entry that is only in `before` was removed there."""

    model_config = ConfigDict(strict=True)

    format: Literal["qktrace-annotations"] = "qktrace-annotations"
    format_version: Literal[1] = 1
    graph: str  # the `request` of its provenance
    pinned: list[str]
    labels: dict[str, str]
    notes: dict[str, str]
    supernodes: dict[str, list[str]]
    before: _Before = {}

    @classmethod
    def parse(cls, content: bytes, name: str) -> "Download":
        try:
            return cls.model_validate_json(content.removeprefix(BOM_UTF8))
        except ValidationError as error:
            first = error.errors()[0]
            where = ".".join(map(str, first["loc"])) or "the document"
            raise ValueError(
                f"{name} holds no annotations ({where}: {first['msg'].lower()}): give the page's download"
            ) from None

    def onto(self, data: GraphData, overwrite: bool) -> tuple[GraphData, list[str]]:
        """As `apply_edits`. With `overwrite` it takes the place of the graph's own entries."""
        if self.graph != data.provenance.request:
            raise ValueError("the annotations are of another graph: load them into that one")
        shown: Entries = {
            **{("pinned", node): True for node in self.pinned},
            **{("labels", node): label for node, label in self.labels.items()},
            **{("notes", name): note for name, note in self.notes.items()},
            **{("supernodes", node): group for group, nodes in self.supernodes.items() for node in nodes},
        }
        before: dict[tuple[str, str], list[Value]] = {entry: [None] for entry in shown}
        if overwrite:
            data = with_entries(data, {})
        else:
            before |= {
                (table, name): old for table in TABLES for name, old in self.before.get(table, {}).items()
            }
        return apply_edits(
            data, (Edit(*entry, shown.get(entry) or None, old) for entry, old in before.items())
        )


def apply_edits(data: GraphData, edits: Iterable[Edit]) -> tuple[GraphData, list[str]]:
    """The graph with the edits that fit it, and why each other is left out. One never holds up the rest."""
    lookup = Lookup(data)
    fitting, problems = [], []
    for edit in edits:
        try:
            fitting.append(_checked(edit, data, lookup))
        except ValueError as error:
            problems.append(str(error))
    return with_entries(data, merge(entries_of(data), fitting)), problems


def left_out(problems: list[str]) -> str:
    others = f" ({len(problems):,} entries are left out in all)" if len(problems) > 1 else ""
    return problems[0] + others


def _checked(edit: Edit, data: GraphData, lookup: Lookup) -> Edit:
    """With its node's name as the graph spells it."""
    is_of_node = edit.table != "notes" or is_node_name(edit.name)
    name = str(data.extent.node(edit.name)) if is_of_node else edit.name
    check_text(name)
    if isinstance(edit.value, str):
        check_text(edit.value)
        if edit.table == "supernodes":
            check_name(edit.value)
            if name not in lookup.row_of:
                raise ValueError(f"{name} cannot join a supernode, because the file does not have that node")
    return replace(edit, name=name)
