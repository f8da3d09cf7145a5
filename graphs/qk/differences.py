"""A prompt's QK terms less its twin's. They add up to the change in the score."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from graphs.qk.sources import MatrixSource, QKBasis, StoredTerms, Whose, whose_terms
from graphs.schema.labels import in_place_of
from graphs.schema.names import Triple
from graphs.schema.records import Component
from graphs.schema.tables import GraphData
from graphs.schema.terms import TermMatrix


def difference(prompt: TermMatrix, twin: TermMatrix) -> TermMatrix:
    """Components are matched by name, and one that a prompt lacks counts as zero there."""
    queries, rows = _matched(prompt.queries, twin.queries)
    keys, columns = _matched(prompt.keys, twin.keys)
    values = np.zeros((len(queries), len(keys)))
    values[: len(prompt.queries), : len(prompt.keys)] = prompt.values
    values[np.ix_(rows, columns)] -= twin.values
    return replace(
        prompt,
        queries=queries,
        keys=keys,
        values=values,
        query_effects=None,
        query_attention=np.empty(0),
        twin_score_row=twin.score_row,
        twin_attention_row=twin.attention_row,
    )


def _matched(
    prompt: Sequence[Component], twin: Sequence[Component]
) -> tuple[tuple[Component, ...], list[int]]:
    """The prompt's components and then the twin's others, and where each of the twin's stands among them."""
    by_name = {component.name: component for component in prompt}
    for theirs in twin:
        ours = by_name.setdefault(theirs.name, replace(theirs, activation=0.0))
        if ours.identity != theirs.identity:
            by_name[ours.name] = replace(ours, label=in_place_of(ours.label, theirs.label))
    place = {name: i for i, name in enumerate(by_name)}
    return tuple(by_name.values()), [place[component.name] for component in twin]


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
