"""The page's record of what was done on it: annotations and supernodes, as one JSON document."""

import hashlib
from dataclasses import replace
from typing import Literal

from pydantic import BaseModel, ConfigDict, ValidationError

from graphs.annotations import Annotations
from graphs.graph import Graph, data_of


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
        supernodes = {own.name: own.nodes for own in graph.supernodes()}
        return cls(graph=graph.provenance.request, supernodes=supernodes, **vars(graph.annotations))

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

    @property
    def revision(self) -> str:
        return hashlib.sha256(self.model_dump_json().encode()).hexdigest()[:16]

    def onto(self, graph: Graph) -> Graph:
        """In place of the graph's own annotations and supernodes."""
        if self.graph != graph.provenance.request:
            raise ValueError("the annotations are of another graph: load them into that one")
        bare = Graph(replace(data_of(graph), annotations=Annotations(), supernodes={}))
        return bare.group(self.supernodes).annotate(pinned=self.pinned, labels=self.labels, notes=self.notes)
