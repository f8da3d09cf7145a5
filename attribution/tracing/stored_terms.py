"""Which term matrices a graph carries."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain, product, zip_longest

import numpy as np
import torch

from attribution.engine.gradients import Gradients
from attribution.tracing.state import PromptState
from attribution.tracing.terms import QKTerms
from graphs import TermMatrix
from graphs.analysis.loadings import Loadings, sum_loadings, traced_triples
from graphs.io.term_merge import with_terms_of
from graphs.qk.contrasts import contrast, strongest_rivals
from graphs.qk.edges import SIDES
from graphs.schema.components import kinds_of
from graphs.schema.kinds import Kind
from graphs.schema.names import Head, Triple
from graphs.schema.tables import (
    Cosines,
    Edges,
    GraphData,
    HeadEffects,
    Ints,
    Nodes,
    TermTables,
    matrices_of,
    stacked,
    units_in,
)

_TRIPLES = 24  # from each of three rankings
_RIVALS = 2  # of a leading head
_TERMS_A_QUERY = 300_000  # of those that are added to a graph later
_COMPARED = 12  # heads at one pair of positions
_LONGEST_SIDE = 200  # beyond it, a matrix lists only the leading features of sublayers, and sums the others
_LISTED = 12  # on each side of a matrix, by each of three measures


@dataclass(frozen=True)
class _Limits:
    terms: int
    rivals: int  # of a head that does not lead
    sums_long_sides: bool
    searches: bool  # every key, for the strongest inhibitory term


_OF_LAYERS = _Limits(terms=1_000_000, rivals=_RIVALS, sums_long_sides=False, searches=True)
# Every head below is a row and a column, and a search would work out every head's sum at every key.
_OF_WRITES = _Limits(terms=300_000, rivals=1, sums_long_sides=True, searches=False)


@dataclass(frozen=True)
class TermsToStore:
    """Fields of `GraphData`."""

    # The ranked triples', each followed by its rivals'. With dictionaries, the leading ones by writers too.
    stored_matrices: TermTables
    searched: Ints
    term_cosines: Cosines


def store_terms(
    state: PromptState,
    nodes: Nodes,
    edges: Edges,
    head_effects: HeadEffects,
    gradients: Gradients,
    leading: Sequence[Triple],
) -> TermsToStore:
    """The terms of the `leading` heads, of those behind them, and of as many others as the limits allow."""
    loadings = sum_loadings(nodes, edges)
    leading = list(dict.fromkeys([*traced_triples(nodes)[:1], *leading]))
    terms = QKTerms(state, gradients)
    limits = _OF_WRITES if state.basis.is_cumulative else _OF_LAYERS
    of_features = state.dictionaries is not None
    terms.prepare_rows(leading)
    pairs = [_with_rival(terms, triple) for triple in leading]
    by_writers = by_triple(terms.in_basis("writes") if of_features else terms, list(chain(*pairs)))
    behind = [_behind(contrast(*map(by_writers.__getitem__, pair))) for pair in pairs]
    n_rivals = {}
    n_terms = 0
    is_large = False
    for triple in _ranked(nodes, [*leading, *chain(*behind)], loadings, head_effects):
        if n_terms < limits.terms or triple in leading:
            n_rivals[triple] = _RIVALS if triple in leading else limits.rivals
            size = state.basis.side_size(triple.head.layer, triple.query)
            if size > _LONGEST_SIDE and limits.sums_long_sides:
                is_large = True
                size = _LONGEST_SIDE
            n_terms += (1 + n_rivals[triple]) * size**2

    chosen = list(n_rivals)
    terms.prepare_rows(chosen)
    rivals = {triple: strongest_rivals(terms.scores(triple), triple.key, n) for triple, n in n_rivals.items()}
    terms.prepare([*chosen, *(triple._replace(key=key) for triple in chosen for key in rivals[triple])])
    twin = None if state.twin is None else QKTerms(state.twin)
    if is_large and of_features:
        wanted = product(filter(None, (terms, twin)), sorted(chosen))
        leaders = [source.leading_units(triple, rivals[triple], _LISTED) for source, triple in wanted]
        units = torch.cat(leaders).unique()
        terms = terms.listing(units)
        twin = None if twin is None else twin.listing(units)
    searched = leading if limits.searches else []
    stored = {}
    for triple in sorted(chosen):
        keys = [triple.key, *rivals[triple], *(terms.rival_keys(triple, 1) if triple in searched else ())]
        stored[triple] = [triple._replace(key=key) for key in keys]
    found = by_triple(terms, list(dict.fromkeys(chain(*stored.values()))))
    matrices = {other: found[other] for triple in chosen for other in stored[triple]}
    tables = {(state.basis.name, "prompt"): matrices}
    if twin:
        tables[state.basis.name, "twin"] = by_triple(twin, sorted(matrices))
    if of_features:
        tables["writes", "prompt"] = by_writers
    if of_features and twin:
        tables["writes", "twin"] = by_triple(twin.in_basis("writes"), list(by_writers))
    return TermsToStore(
        stored_matrices=tables,
        searched=np.flatnonzero([triple in searched for triple in matrices]),
        term_cosines=_cosines(terms, matrices, chosen, loadings),
    )


def with_stored(state: PromptState, data: GraphData, stored: TermsToStore) -> GraphData:
    """A copy of the graph that has these terms in place of its own, and describes their features."""
    features, spellings = state.labels.extract(units_in(matrices_of(stored.stored_matrices)))
    return replace(data, **vars(stored), features=features, spellings=data.spellings | spellings)


def with_keys(
    state: PromptState, data: GraphData, terms: QKTerms, basis: str, look: Triple, rivals: Sequence[int]
) -> GraphData:
    """The graph with the matrices of a key and of its rivals, strongest first, up to a limit.

    The keys that it has at that query are worked out again, so that all are split alike.
    """
    held = {
        triple.key: matrix for triple, matrix in data.matrices_in(basis).items() if triple[:2] == look[:2]
    }
    if is_by_sources := "sources" in basis:  # those that stand alone in the file stay so
        sides = (component.node for matrix in held.values() for component in (*matrix.queries, *matrix.keys))
        terms = terms.with_sources(sorted({node.index for node in sides if node.kind == Kind.SOURCE}))
    keys = list(dict.fromkeys([*held, look.key, *rivals]))[: _TERMS_A_QUERY // terms.size(look, 0)]
    if not keys or len(keys) < len(held) + (not is_by_sources):
        return data
    triples = [look._replace(key=key) for key in keys]
    tables = {(basis, "prompt"): by_triple(terms, triples)}
    if state.twin:
        tables[basis, "twin"] = by_triple(QKTerms(state.twin).like(terms), triples)
    stored = TermsToStore(tables, data.searched[:0], data.term_cosines)
    return with_terms_of(data, with_stored(state, data, stored), [look[:2]])


def _with_rival(terms: QKTerms, triple: Triple) -> list[Triple]:
    rivals = strongest_rivals(terms.scores(triple), triple.key, 1)
    return [triple, *(triple._replace(key=key) for key in rivals)]


def _behind(by_writers: TermMatrix) -> list[Triple]:
    """On each side, the head that writes most of the key's lead, at the key that its label names."""
    found = []
    for side, components in zip(SIDES, (by_writers.queries, by_writers.keys), strict=True):
        marginals = by_writers.marginal(side) * (kinds_of(components) == Kind.HEAD)
        if marginals.max() <= 0:
            continue
        writer = components[int(marginals.argmax())]
        node = writer.node
        if writer.facts.read >= 0:
            found.append(Triple(Head(node.layer, node.index), node.position, writer.facts.read))
    return found


def by_triple(terms: QKTerms, triples: Sequence[Triple]) -> dict[Triple, TermMatrix]:
    return dict(zip(triples, terms.matrices(triples), strict=True))


def _ranked(nodes: Nodes, leading: Sequence[Triple], loadings: Loadings, heads: HeadEffects) -> list[Triple]:
    """Those that are given, and then in turn those of most importance, loading and effect."""
    columns = (column[:_TRIPLES].tolist() for column in (heads.layer, heads.head, heads.query, heads.key))
    rankings = (
        loadings.strongest(loadings.importance, _TRIPLES),
        loadings.strongest(loadings.size, _TRIPLES),
        [Triple(Head(layer, head), query, key) for layer, head, query, key in zip(*columns, strict=True)],
    )
    return list(dict.fromkeys(filter(None, chain(traced_triples(nodes), leading, *zip_longest(*rankings)))))


def _cosines(
    terms: QKTerms, matrices: dict[Triple, TermMatrix], ranked: Sequence[Triple], loadings: Loadings
) -> Cosines:
    """Compares the most important heads at each pair of positions."""
    row = {triple: i for i, triple in enumerate(matrices)}
    by_pair: dict[tuple[int, int], list[Triple]] = {}
    for triple in dict.fromkeys([*loadings.strongest(loadings.importance, _TRIPLES), *ranked]):
        if triple in matrices:
            by_pair.setdefault(triple[1:], []).append(triple)
    found = [Cosines(np.empty(0, np.int32), np.empty(0, np.int32), np.empty(0))]
    for peers in (triples[:_COMPARED] for triples in by_pair.values() if len(triples) > 1):
        cosines = terms.cosines({triple: matrices[triple] for triple in peers})
        rows = np.array([row[triple] for triple in peers], np.int32)
        i, j = np.triu_indices(len(peers), 1)
        found.append(Cosines(rows[i], rows[j], cosines[i, j]))
    return stacked(found)
