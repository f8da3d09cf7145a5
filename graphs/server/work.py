"""The page's record of what was done on it: annotations and supernodes, as one JSON document."""

import warnings
from collections import defaultdict
from dataclasses import replace
from typing import Literal

from pydantic import BaseModel, ConfigDict, ValidationError

from graphs.graph import Graph, data_of
from graphs.schema.annotations import Annotations
from graphs.viewer.document import work_document


class Work(BaseModel):
    model_config = ConfigDict(strict=True)

    format: Literal["qktrace-annotations"] = "qktrace-annotations"
    format_version: Literal[1] = 1
    graph: str  # the `request` of its provenance
    pinned: list[str]
    labels: dict[str, str]
    notes: dict[str, str]
    supernodes: dict[str, list[str]]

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

    def onto(self, graph: Graph) -> Graph:
        """In place of the graph's own annotations and supernodes."""
        if self.graph != graph.provenance.request:
            raise ValueError("the annotations are of another graph: load them into that one")
        bare = Graph(replace(data_of(graph), annotations=Annotations(), supernodes={}))
        supernodes = {node: name for name, nodes in self.supernodes.items() for node in nodes}
        if absent := supernodes.keys() - {node.name for node in graph.nodes()}:
            warnings.warn(
                f"{len(absent)} grouped nodes, such as {min(absent)}, are not in this graph", stacklevel=2
            )
        pinned = dict.fromkeys(self.pinned, True)
        return Changes.model_validate({**dict(self), "pinned": pinned, "supernodes": supernodes}).onto(bare)


class Changes(BaseModel):
    """Single entries to set, or with `None` to remove. `supernodes` says which one each node is in."""

    pinned: dict[str, bool | None] = {}
    labels: dict[str, str | None] = {}
    notes: dict[str, str | None] = {}
    supernodes: dict[str, str | None] = {}

    def onto(self, graph: Graph) -> Graph:
        owners = {node: group.name for group in graph.supernodes() for node in group.nodes} | self.supernodes
        present = {node.name for node in graph.nodes()}
        groups = defaultdict(list)
        for node, name in owners.items():
            if name and node in present:
                groups[name].append(node)
        pinned = [
            name for name, on in (dict.fromkeys(graph.annotations.pinned, True) | self.pinned).items() if on
        ]
        labels, notes = (
            {name: text or "" for name, text in texts.items()} for texts in (self.labels, self.notes)
        )
        ungrouped = Graph(replace(data_of(graph), supernodes={}))
        return ungrouped.group(groups).annotate(pinned=pinned, labels=labels, notes=notes)
