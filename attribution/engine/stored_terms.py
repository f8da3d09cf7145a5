"""Which term matrices a graph carries."""

from collections.abc import Iterator, Sequence
from itertools import chain, zip_longest

import numpy as np

from attribution.engine.activations import Activations
from attribution.engine.effects import Effects
from attribution.engine.qk import QKTerms
from attribution.engine.similarity import term_cosines
from graphs import TermMatrix
from graphs.attention.explanation import HEADS
from graphs.attention.rivals import strongest_rivals
from graphs.loadings import Loadings, leading_triples, sum_loadings, traced_triples
from graphs.names import Head, Triple
from graphs.tables import Edges, HeadEffects, Ints, Likenesses, Nodes, stacked

_TRIPLES = 24  # from each of three rankings
_RIVALS = 2
_COMPARED = 12  # heads at one pair of positions
_MOST_TERMS = 1_000_000  # a crosscoder's matrices are large, so fewer of them are stored


def _ranked(
    nodes: Nodes, leading: Sequence[Triple], loadings: Loadings, heads: HeadEffects
) -> Iterator[Triple]:
    """Those that an explanation lists, then in turn those of most loading and those of most effect."""
    columns = (c[:_TRIPLES].tolist() for c in (heads.layer, heads.head, heads.query, heads.key))
    rankings = (
        loadings.strongest(loadings.importance, _TRIPLES),
        loadings.strongest(loadings.size, _TRIPLES),
        [Triple(Head(layer, head), query, key) for layer, head, query, key in zip(*columns, strict=True)],
    )
    return iter(dict.fromkeys(filter(None, chain(traced_triples(nodes), leading, *zip_longest(*rankings)))))


def stored_matrices(
    run: Activations, nodes: Nodes, edges: Edges, effects: Effects
) -> tuple[dict[Triple, TermMatrix], Ints, Likenesses]:
    """The ranked triples' matrices, each followed by its rivals'; which were searched; how alike they are."""
    loadings, n_terms = sum_loadings(nodes, edges), 0
    leading = leading_triples(nodes, loadings, HEADS)
    chosen: dict[Triple, dict[Triple, TermMatrix]] = {}
    for triple in _ranked(nodes, leading, loadings, effects.heads):
        if n_terms < _MOST_TERMS or triple in leading:
            span = run.components(triple.head.layer).span(triple.query)
            chosen[triple], n_terms = {}, n_terms + (1 + _RIVALS) * (span.stop - span.start) ** 2
    terms = QKTerms(run, effects)
    for layer in {triple.head.layer for triple in chosen}:
        own = [triple for triple in chosen if triple.head.layer == layer]
        terms.prepare(layer, (triple.query for triple in own))
        for triple in own:
            chosen[triple][triple] = matrix = terms.matrix(triple)
            keys = strongest_rivals(matrix, _RIVALS) + (
                terms.rival_keys(triple, 1) if triple in leading else []
            )
            chosen[triple] |= {
                rival: terms.matrix(rival) for rival in (triple._replace(key=key) for key in keys)
            }
    matrices = dict(chain(*(own.items() for own in chosen.values())))
    return (
        matrices,
        np.flatnonzero([triple in leading for triple in matrices]),
        _likenesses(run, matrices, list(chosen), loadings),
    )


def _likenesses(
    run: Activations, matrices: dict[Triple, TermMatrix], ranked: Sequence[Triple], loadings: Loadings
) -> Likenesses:
    """Among the most important heads at each pair of positions."""
    row, none = {triple: i for i, triple in enumerate(matrices)}, np.empty(0, np.int32)
    by_pair: dict[tuple[int, int], list[Triple]] = {}
    for triple in dict.fromkeys([*loadings.strongest(loadings.importance, _TRIPLES), *ranked]):
        if triple in matrices:
            by_pair.setdefault(triple[1:], []).append(triple)
    found = [Likenesses(none, none, np.empty(0))]
    for peers in (own[:_COMPARED] for own in by_pair.values() if len(own) > 1):
        cosines = term_cosines(run, {triple: matrices[triple] for triple in peers})
        rows, (i, j) = np.array([row[triple] for triple in peers], np.int32), np.triu_indices(len(peers), 1)
        found.append(Likenesses(rows[i], rows[j], cosines[i, j]))
    return stacked(found)
