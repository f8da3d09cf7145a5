"""Which term matrices a graph carries."""

from collections.abc import Iterator, Sequence
from itertools import chain, zip_longest

import numpy as np

from attribution.engine.activations import Activations
from attribution.engine.qk import QKTerms
from graphs import TermMatrix
from graphs.loadings import sum_loadings
from graphs.names import Head, Kind, NodeName, Triple
from graphs.tables import Edges, HeadEffects, Nodes

_TRIPLES = 24  # from each of three rankings
_RIVALS = 2
_MOST_TERMS = 1_000_000  # a crosscoder's matrices are large, so fewer of them are stored


def _ranked(outputs: Sequence[NodeName], nodes: Nodes, edges: Edges, heads: HeadEffects) -> Iterator[Triple]:
    """A traced score, then in turn those that the edges load on most and those with most effect."""
    loadings, query = sum_loadings(nodes, edges), outputs[0].position
    columns = (c[:_TRIPLES].tolist() for c in (heads.layer, heads.head, heads.query, heads.key))
    rankings = (
        loadings.strongest(loadings.importance, _TRIPLES),
        loadings.strongest(loadings.size, _TRIPLES),
        [Triple(Head(layer, head), query, key) for layer, head, query, key in zip(*columns, strict=True)],
    )
    traced = (Triple(Head(n.layer - 1, n.index), query, n.position) for n in outputs if n.kind == Kind.KEY)
    return iter(dict.fromkeys(filter(None, chain(traced, *zip_longest(*rankings)))))


def stored_matrices(
    run: Activations, outputs: Sequence[NodeName], nodes: Nodes, edges: Edges, heads: HeadEffects
) -> dict[Triple, TermMatrix]:
    """The ranked triples' matrices, each followed by those of its strongest rival keys."""
    chosen: dict[Triple, list[tuple[Triple, TermMatrix]]] = {}
    n_terms = 0
    for triple in _ranked(outputs, nodes, edges, heads):
        if n_terms < _MOST_TERMS:
            span = run.components(triple.head.layer).span(triple.query)
            chosen[triple], n_terms = [], n_terms + (1 + _RIVALS) * (span.stop - span.start) ** 2
    terms = QKTerms(run)
    for layer in {triple.head.layer for triple in chosen}:
        own = [triple for triple in chosen if triple.head.layer == layer]
        terms.prepare(layer, (triple.query for triple in own))
        for triple in own:
            scores = (matrix := terms.matrix(triple)).score_row
            by_score = np.argsort(-scores, kind="stable")[: min(_RIVALS + 2, np.isfinite(scores).sum())]
            rivals = [triple._replace(key=key) for key in by_score.tolist() if key not in (0, triple.key)]
            chosen[triple] = [(triple, matrix), *((rival, terms.matrix(rival)) for rival in rivals[:_RIVALS])]
    return dict(chain(*chosen.values()))
