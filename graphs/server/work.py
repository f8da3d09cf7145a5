"""The page's record of what was done on it: annotations and supernodes, as one JSON document."""

import warnings
from dataclasses import replace
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from graphs.analysis.entries import entries_of, with_changes, with_entries
from graphs.graph import Graph, data_of
from graphs.schema.annotations import Annotations
from graphs.schema.work import TABLES, Entries
from graphs.viewer.page_data import work_document

# By table and name, the values that the page has seen for an entry. Any other text is somebody else's.
Before = dict[str, dict[str, list[str | bool | None]]]


class Work(BaseModel):
    model_config = ConfigDict(strict=True)

    format: Literal["qktrace-annotations"] = "qktrace-annotations"
    format_version: Literal[1] = 1
    graph: str  # the `request` of its provenance
    pinned: list[str]
    labels: dict[str, str]
    notes: dict[str, str]
    supernodes: dict[str, list[str]]
    before: Before = Field(default={}, exclude=True)

    @classmethod
    def of(cls, graph: Graph) -> "Work":
        return cls(**work_document(data_of(graph)))

    @classmethod
    def parse(cls, document: bytes, name: str) -> "Work":
        try:
            return cls.model_validate_json(document.removeprefix(b"\xef\xbb\xbf"))
        except ValidationError as error:
            first = error.errors()[0]
            where = ".".join(map(str, first["loc"])) or "the document"
            raise ValueError(
                f"{name} holds no annotations ({where}: {first['msg'].lower()}): give the page's download"
            ) from None

    def onto(self, graph: Graph, overwrite: bool = False) -> Graph:
        """Joins it to the graph's own annotations and supernodes, or with `overwrite` takes their place."""
        if self.graph != graph.provenance.request:
            raise ValueError("the annotations are of another graph: load them into that one")
        supernodes = {node: name for name, nodes in self.supernodes.items() for node in nodes}
        if absent := supernodes.keys() - {node.name for node in graph.nodes()}:
            warnings.warn(
                f"{len(absent)} grouped nodes, such as {min(absent)}, are not in this graph", stacklevel=2
            )
        pinned = dict.fromkeys(self.pinned, True)
        entries: Entries = {
            "pinned": pinned,
            "labels": self.labels,
            "notes": self.notes,
            "supernodes": supernodes,
        }
        if overwrite:
            bare = Graph(replace(data_of(graph), annotations=Annotations(), supernodes={}))
            return Changes.model_validate(entries).onto(bare)
        before = {
            table: {name: [None] for name in entries[table]} | self.before.get(table, {}) for table in TABLES
        }
        changes = {table: {name: entries[table].get(name) for name in before[table]} for table in TABLES}
        return Changes.model_validate({**changes, "before": before}).onto(graph)


class Changes(BaseModel):
    """Single entries to set, or with `None` to remove. `supernodes` says which one each node is in."""

    pinned: dict[str, bool | None] = {}
    labels: dict[str, str | None] = {}
    notes: dict[str, str | None] = {}
    supernodes: dict[str, str | None] = {}
    before: Before = {}

    def onto(self, graph: Graph) -> Graph:
        data = data_of(graph)
        entries = with_changes(entries_of(data), dict(self), self.before)
        groups = with_entries(data, entries).supernodes
        # Made again by the public methods, which check every name and text.
        bare = Graph(replace(data, annotations=Annotations(), supernodes={}))
        grouped = bare.group(
            {name: [str(data.nodes.name(row)) for row in rows] for name, rows in groups.items()}
        )
        return grouped.annotate(
            pinned=list(entries["pinned"]), labels=entries["labels"], notes=entries["notes"]
        )
