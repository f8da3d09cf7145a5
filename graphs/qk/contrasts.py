"""A key's terms less those of its rivals, which is all of them that the softmax sees."""

from dataclasses import replace

import numpy as np

from graphs.qk.rivals import strongest_rivals
from graphs.qk.sources import MatrixSource
from graphs.schema.names import Extent, Triple
from graphs.schema.records import Component
from graphs.schema.softmax import softmax
from graphs.schema.terms import HeldBy, Part, TermMatrix, Versus


def rival_keys(extent: Extent, triple: Triple, versus: Versus) -> list[int]:
    """The keys that `versus` names."""
    head, query, key = triple
    if versus is None:
        return []
    if isinstance(versus, str):
        if versus != "rest":
            raise ValueError(f"versus is {versus!r}: give a position, or 'rest'")
        if not (rivals := [other for other in extent.keys(head.layer, query) if other not in (0, key)]):
            raise ValueError(f"query {query} sees no other key but the sink: use 0 in place of rest")
        return rivals
    if (rival := extent.triple(str(head), query, versus).key) == key:
        raise ValueError(f"key {key} cannot be its own rival: choose another position, or 'rest'")
    return [rival]


def select_terms(
    extent: Extent, source: MatrixSource, head: str, query: int, key: int, versus: Versus
) -> TermMatrix:
    """The matrix or the contrast that a user asked for."""
    triple = extent.triple(head, query, key)
    rivals = rival_keys(extent, triple, versus)
    found = contrast(*source.matrices([triple._replace(key=key) for key in (triple.key, *rivals)]))
    return replace(found, versus=versus if versus == "rest" else rivals[0]) if rivals else found


def against_strongest_rival(extent: Extent, source: MatrixSource, triple: Triple) -> TermMatrix:
    """The contrast with the other key of highest score, or where there is none, the key's own terms."""
    rival = next(iter(strongest_rivals(source.matrix(triple).score_row, triple.key, 1)), None)
    return select_terms(extent, source, str(triple.head), triple.query, triple.key, rival)


def contrast(matrix: TermMatrix, *rivals: TermMatrix) -> TermMatrix:
    """Subtracts the rivals' terms, weighted by the softmax among them. With no rival it is the matrix itself.

    Columns are matched by identity. One that the key lacks is named at the weightiest rival that has it.
    """
    if not rivals:
        return matrix
    weights = softmax(matrix.score_row[[rival.key for rival in rivals]], matrix.soft_cap)
    columns: dict[str, int] = {}
    components: list[Component] = []
    parts = []
    for weight, terms in [
        (1.0, matrix),
        *sorted(zip(-weights, rivals, strict=True), key=lambda pair: pair[0]),
    ]:
        components += [component for component in terms.keys if component.identity not in columns]
        places = [columns.setdefault(component.identity, len(columns)) for component in terms.keys]
        parts.append(Part(terms.key, float(weight), np.array(places), terms.values))
    values = np.zeros((len(matrix.queries), len(columns)))
    for part in parts:
        values[:, part.columns] += part.weight * part.values
    of_rivals = set(np.concatenate([part.columns for part in parts[1:]]).tolist())
    held_by: list[HeldBy] = [
        "rivals" if j >= len(matrix.keys) else "both" if j in of_rivals else "key"
        for j in range(len(columns))
    ]
    return replace(matrix, keys=tuple(components), values=values, held_by=tuple(held_by), _parts=tuple(parts))
