"""Joining two copies of one graph, each of which may hold QK terms or tests that the other lacks."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from graphs.schema.features import FeatureTable
from graphs.schema.names import Head
from graphs.schema.tables import GraphData, units_in

Row = tuple[Head, int]  # a head and a query


def with_terms_of(data: GraphData, other: GraphData, renewed: Collection[Row] = ()) -> GraphData:
    """The graph with the other's routers' terms, and its matrices of `renewed` queries or of new keys."""
    tables = dict(data.stored_matrices)
    for (basis, whose), theirs in other.stored_matrices.items():
        ours = data.matrices_in(basis, whose)
        rows = {*renewed, *(triple[:2] for triple in theirs if triple not in ours)}
        rows -= _clashing(data, other, basis)
        tables[basis, whose] = ours | {triple: theirs[triple] for triple in theirs if triple[:2] in rows}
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


def _clashing(data: GraphData, other: GraphData, basis: str) -> set[Row]:
    """The queries that the two split differently, and at which the other cannot replace every key.

    A contrast subtracts one key's matrix from another's, so all matrices of one query need the same rows.
    """
    found = set()
    for whose in ("prompt", "twin"):
        theirs = other.matrices_in(basis, whose)
        sides = {triple[:2]: matrix.queries for triple, matrix in theirs.items()}
        for triple, matrix in data.matrices_in(basis, whose).items():
            side = sides.get(triple[:2], matrix.queries)
            if triple not in theirs and [c.node for c in side] != [c.node for c in matrix.queries]:
                found.add(triple[:2])
    return found
