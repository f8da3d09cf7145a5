"""Weighted sums of term matrices: a key's terms less its rivals', and a prompt's less its twin's."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from operator import attrgetter

import numpy as np

from graphs.qk.sources import MatrixSource, QKBasis, StoredTerms, Whose, whose_terms
from graphs.schema.components import Component, in_place_of, whole_direction
from graphs.schema.names import Extent, Triple
from graphs.schema.softmax import Floats, softmax
from graphs.schema.tables import GraphData, Ints
from graphs.schema.terms import HeldBy, Part, TermMatrix, Versus

Match = Callable[[Component], Hashable]


def _united(sides: Iterable[Sequence[Component]], match: Match) -> tuple[tuple[Component, ...], list[Ints]]:
    """The first of each set of matching components, and where those of each side stand among them."""
    firsts: dict[Hashable, tuple[int, Component]] = {}
    places = [
        np.array([firsts.setdefault(match(c), (len(firsts), c))[0] for c in side], dtype=int)
        for side in sides
    ]
    return tuple(component for _, component in firsts.values()), places


class Aligned:
    """Term matrices on shared rows and columns. A component that a matrix lacks counts as zero there."""

    def __init__(self, matrices: Sequence[TermMatrix], match: Match = attrgetter("identity")) -> None:
        self._matrices = matrices
        self.queries, self.rows = _united((matrix.queries for matrix in matrices), match)
        self.keys, self.columns = _united((matrix.keys for matrix in matrices), match)

    def sum(self, weights: Iterable[float]) -> Floats:
        values = np.zeros((len(self.queries), len(self.keys)))
        for matrix, weight, *cells in zip(self._matrices, weights, self.rows, self.columns, strict=True):
            values[np.ix_(*cells)] += weight * matrix.values
        return values


def contrast_weights(scores: Floats, key: int, rivals: Sequence[int], cap: float | None) -> Floats:
    """For each key of a row: 1 for `key`, and for the rivals minus the softmax among them."""
    weights = np.zeros(len(scores))
    weights[key] = 1
    if rivals:
        weights[list(rivals)] = -softmax(scores[list(rivals)], cap)
    return weights


def contrast(matrix: TermMatrix, *rivals: TermMatrix) -> TermMatrix:
    """A key's terms less its rivals', which is all that the softmax sees. With no rival it is the matrix.

    Columns are matched by identity. One that the key lacks is named at the weightiest rival that has it.
    """
    if not rivals:
        return matrix
    weights = contrast_weights(matrix.score_row, matrix.key, [rival.key for rival in rivals], matrix.soft_cap)
    members = [matrix, *sorted(rivals, key=lambda rival: weights[rival.key])]
    aligned = Aligned(members)
    parts = tuple(
        Part(member.key, float(weights[member.key]), columns, member.values)
        for member, columns in zip(members, aligned.columns, strict=True)
    )
    of_rivals = set(np.concatenate(aligned.columns[1:]).tolist())
    held_by: list[HeldBy] = [
        "rivals" if j >= len(matrix.keys) else "both" if j in of_rivals else "key"
        for j in range(len(aligned.keys))
    ]
    values = aligned.sum(part.weight for part in parts)
    return replace(matrix, keys=aligned.keys, values=values, held_by=tuple(held_by), _parts=parts)


def difference(prompt: TermMatrix, twin: TermMatrix) -> TermMatrix:
    """A prompt's terms less its twin's, matched by name. They add up to the change in the score."""

    def side(ours: Sequence[Component], theirs: Sequence[Component], places: Ints) -> tuple[Component, ...]:
        found = dict(enumerate(ours))
        for place, other in zip(places.tolist(), theirs, strict=True):
            found[place] = in_place_of(found.get(place) or Component(other.facts, 0.0), other)
        return tuple(found.values())

    aligned = Aligned([prompt, twin], attrgetter("node"))
    return replace(
        prompt,
        queries=side(prompt.queries, twin.queries, aligned.rows[1]),
        keys=side(prompt.keys, twin.keys, aligned.columns[1]),
        values=aligned.sum([1, -1]),
        query_effects=None,
        query_attention=np.empty(0),
        twin_score_row=twin.score_row,
        twin_attention_row=twin.attention_row,
    )


def with_whole_directions(matrix: TermMatrix) -> TermMatrix:
    """The rows and the columns of each token direction summed. Its query marginals are not to be used."""
    (queries, [rows]), (keys, [columns]) = (
        _united([list(map(whole_direction, side))], attrgetter("node"))
        for side in (matrix.queries, matrix.keys)
    )
    values = np.zeros((len(queries), len(keys)))
    np.add.at(values, np.ix_(rows, columns), matrix.values)
    return replace(matrix, queries=queries, keys=keys, values=values)


def strongest_rivals(scores: Floats, key: int, top: int) -> list[int]:
    """The other keys of highest score in a query's row, without the sink."""
    by_score = np.argsort(-scores, kind="stable")[: min(top + 2, int(np.isfinite(scores).sum()))]
    return [other for other in by_score.tolist() if other not in (0, key)][:top]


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


@dataclass(frozen=True)
class TermDifferences:
    prompt: MatrixSource
    twin: MatrixSource

    def matrix(self, triple: Triple) -> TermMatrix:
        return difference(self.prompt.matrix(triple), self.twin.matrix(triple))

    def matrices(self, triples: Sequence[Triple]) -> list[TermMatrix]:
        return list(map(difference, self.prompt.matrices(triples), self.twin.matrices(triples)))


def stored_terms(data: GraphData, basis: QKBasis = None, of: Whose | None = None) -> MatrixSource:
    """The terms in a graph's file: by default, less any twin's."""
    of = whose_terms(of, bool(data.provenance.counterfactual))
    if of == "difference":
        return TermDifferences(StoredTerms(data, basis), StoredTerms(data, basis, of_twin=True))
    return StoredTerms(data, basis, of_twin=of == "twin")
