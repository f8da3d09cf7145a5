"""A key's terms less those of its rivals, which is all of them that the softmax sees."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from graphs.attention.softmax import Floats, softmax
from graphs.attention.sources import TermSource
from graphs.names import Extent
from graphs.records import Component
from graphs.terms import HeldBy, Part, TermMatrix, Versus


def select_terms(
    extent: Extent, source: TermSource, head: str, query: int, key: int, versus: Versus
) -> TermMatrix:
    """The matrix or the contrast that a user asked for."""
    triple = extent.triple(head, query, key)
    if versus is None:
        return source.matrix(triple)
    if isinstance(versus, str):
        if versus != "rest":
            raise ValueError(f"versus is {versus!r}: give a position, or 'rest'")
        rivals = [own for own in extent.keys(triple.head.layer, triple.query) if own not in (0, triple.key)]
        if not rivals:
            raise ValueError(f"query {triple.query} sees no other key but the sink: use 0 in place of rest")
    elif (versus := extent.triple(head, query, versus).key) == triple.key:
        raise ValueError(f"key {triple.key} cannot be its own rival: choose another position, or 'rest'")
    else:
        rivals = [versus]
    matrix = source.matrix(triple)
    others = [source.matrix(triple._replace(key=rival)) for rival in rivals]
    return replace(
        _contrast(matrix, others, softmax(matrix.score_row[rivals], matrix.soft_cap)), versus=versus
    )


def _contrast(matrix: TermMatrix, rivals: Sequence[TermMatrix], weights: Floats) -> TermMatrix:
    """Columns are matched by feature or token. One that the key lacks is named at the weightiest rival."""
    columns: dict[str, int] = {}
    components: list[Component] = []
    parts = []
    for weight, own in [(1.0, matrix), *sorted(zip(-weights, rivals, strict=True), key=lambda pair: pair[0])]:
        components += [component for component in own.keys if component.identity not in columns]
        places = [columns.setdefault(component.identity, len(columns)) for component in own.keys]
        parts.append(Part(own.key, float(weight), np.array(places), own.values))
    values = np.zeros((len(matrix.queries), len(columns)))
    for part in parts:
        values[:, part.columns] += part.weight * part.values
    of_rivals = set(np.concatenate([part.columns for part in parts[1:]]).tolist())
    held_by: list[HeldBy] = [
        "rivals" if j >= len(matrix.keys) else "both" if j in of_rivals else "key"
        for j in range(len(columns))
    ]
    return replace(matrix, keys=tuple(components), values=values, held_by=tuple(held_by), _parts=tuple(parts))
