"""Joining two copies of one graph, each of which may hold QK terms or tests that the other lacks."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from graphs.schema.features import FeatureTable
from graphs.schema.kinds import Kind
from graphs.schema.names import Head
from graphs.schema.tables import GraphData, units_in

_WHOSE = ("prompt", "twin")
Row = tuple[Head, int]  # a head and a query


def with_terms_of(data: GraphData, other: GraphData, renewed: Collection[Row] = ()) -> GraphData:
    """The graph with the other's routers' terms, and its matrices of `renewed` queries or of new keys."""
    tables = dict(data.stored_matrices)
    for basis, whose in other.stored_matrices:
        ours, theirs = data.matrices_in(basis, whose), other.matrices_in(basis, whose)
        rows = {*renewed, *(triple[:2] for triple in theirs if triple not in ours)}
        clashing = {row for row in rows if not all(_fit(data, other, basis, of, row) for of in _WHOSE)}
        # Other tables go by the order of the graph's own matrices, so none of those can be dropped.
        replaced = clashing.intersection(renewed) if basis != data.provenance.basis else set()
        taken = (rows - clashing) | replaced
        tables[basis, whose] = {triple: ours[triple] for triple in ours if triple[:2] not in replaced}
        tables[basis, whose] |= {triple: theirs[triple] for triple in theirs if triple[:2] in taken}
    joined = replace(data, stored_matrices=tables, spellings=other.spellings | data.spellings)
    searched = {list(one.matrices)[row] for one in (data, other) for row in one.searched}
    missing = units_in(joined.described_matrices) - data.features.rows().keys()
    added = other.features[np.flatnonzero([unit in missing for unit in other.features.rows()])]
    return replace(
        joined,
        routers=list({one.choice: one for one in (*data.routers, *other.routers)}.values()),
        searched=np.flatnonzero([triple in searched for triple in joined.matrices]),
        features=FeatureTable.joined([data.features, added]) if missing else data.features,
    )


def with_tests_of(data: GraphData, other: GraphData) -> GraphData:
    """The graph with the other's terms, and with its tests if it has any."""
    if other.why is None:
        return with_terms_of(data, other)
    return replace(with_terms_of(data, other, [look[:2] for look in other.why.triples]), why=other.why)


def _fit(data: GraphData, other: GraphData, basis: str, whose: str, row: Row) -> bool:
    """Whether one query's matrices of both copies can be subtracted from one another, as in a contrast.

    They need the same rows, and a source token that stands alone in one must not be summed in another.
    """
    both = data.matrices_in(basis, whose) | other.matrices_in(basis, whose)
    matrices = [matrix for triple, matrix in both.items() if triple[:2] == row]
    alone = [{c.node.index for c in matrix.keys if c.node.kind == Kind.SOURCE} for matrix in matrices]
    listed = set().union(*alone)
    return len({tuple(c.node for c in matrix.queries) for matrix in matrices}) <= 1 and all(
        own == {position for position in listed if position <= matrix.key}
        for own, matrix in zip(alone, matrices, strict=True)
    )
