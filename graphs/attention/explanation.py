"""The few heads that matter to a graph: where each looks, what it moves, and why it looks there."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from graphs.attention.contrasts import select_terms
from graphs.attention.rivals import Inhibitor, Rival, competition
from graphs.attention.sources import NotStoredError, TermSource
from graphs.attention.together import SIMILARITY, clusters
from graphs.influence import Scores, worth
from graphs.loadings import leading_triples, sum_loadings
from graphs.names import Kind, Triple
from graphs.ranking import check_top, largest
from graphs.records import Component, feature_pairs
from graphs.tables import Floats, GraphData
from graphs.terms import Term

HEADS = 5
_LISTED = 3
_SEARCHED = 50  # terms, for positive ones


@dataclass(frozen=True)
class Move:
    """A kept edge, and one head's loading on it."""

    source: Component
    target: Component
    loading: float


@dataclass(frozen=True)
class Reasons:
    """From the contrast with the strongest rival, or where there is none, from the key's own terms."""

    attention: float
    rival: Rival | None
    terms: list[Term]  # the largest that are positive, between features
    between_features: float  # the sum of all such terms; the rest of the gap has a bias or an error
    shares: dict[str, float]  # as `TermMatrix.shares`
    effective_rank: float  # of the terms between features
    searched: bool  # for inhibitory terms, when the graph was traced
    inhibitor: Inhibitor | None  # the strongest, if its removal would move any attention worth naming


@dataclass(frozen=True)
class HeadStory:
    head: str
    query: int
    key: int
    roles: list[str]
    importance: float
    moves: list[Move]  # the most important that are positive, between features
    error_moved: float  # the share of its importance in edges from or into an error
    reasons: Reasons | None  # `None` if the file lacks its terms
    alike: list[str]  # the other listed heads at these positions whose terms are like its own


@dataclass(frozen=True)
class Explanation:
    heads: list[HeadStory]
    covered: float  # the listed heads' share of the importance of all heads between positions
    scores: Scores
    focus: list[str]
    focused_share: float
    warnings: list[str]


def explain(data: GraphData, source: TermSource, scores: Scores, top: int) -> Explanation:
    check_top(top)
    table = sum_loadings(data.nodes, data.edges)
    triples, cells = leading_triples(data.nodes, table, top), table.strongest(table.importance, None)
    stories, worths = [], worth(data.nodes, data.edges)
    for triple in triples:
        importance = float(table.importance[cells[triple]]) if triple in cells else 0.0
        moves, error = _moves(data, triple, worths)
        reasons, alike = _reasons(data, source, triple), _alike(source, triple, triples)
        head, query, key = triple
        stories.append(
            HeadStory(
                str(head),
                query,
                key,
                data.provenance.head_roles.get(str(head), []),
                importance,
                moves,
                error,
                reasons,
                alike,
            )
        )
    covered = sum(story.importance for story in stories) / (float(table.importance.sum()) or 1.0)
    made = data.provenance
    bare = [
        f"layer {layer} has no dictionary"
        for layer in made.undecomposed
        if layer in {t.head.layer for t in triples}
    ]
    return Explanation(stories, covered, scores, made.focus, made.focused_share, [*made.warnings, *bare])


def _moves(data: GraphData, triple: Triple, worths: Floats) -> tuple[list[Move], float]:
    nodes, edges, (head, query, key) = data.nodes, data.edges, triple
    into = (nodes.layer == head.layer + 1) & (nodes.position == query)
    rows = np.flatnonzero(into[edges.target] & (nodes.position[edges.source] == key))
    source, target, loadings = edges.source[rows], edges.target[rows], edges.heads[rows, head.number]
    sizes = np.abs(loadings) * worths[target]
    has_error = (nodes.kind[source] == Kind.ERROR) | (nodes.kind[target] == Kind.ERROR)
    named = sizes * ((loadings > 0) & ~has_error & (nodes.kind[source] != Kind.BIAS))
    moves = [
        Move(nodes.component(source[i]), nodes.component(target[i]), float(loadings[i]))
        for i in largest(named, _LISTED)
        if named[i]
    ]
    return moves, float(sizes[has_error].sum() / (sizes.sum() or 1.0))


def _reasons(data: GraphData, source: TermSource, triple: Triple) -> Reasons | None:
    try:
        others = competition(source, triple, 1)
        rival = next(iter(others.rivals), None)
        matrix = select_terms(
            data.extent, source, str(triple.head), *triple[1:], rival.key if rival else None
        )
    except NotStoredError:
        return None
    inhibitor = next(
        (own for own in others.inhibitors if own.attention_without - own.attention >= 0.01), None
    )
    terms = [term for term in matrix.terms(_SEARCHED, features_only=True) if term.value > 0][:_LISTED]
    between = float(matrix.values[feature_pairs(matrix.queries, matrix.keys)].sum())
    searched = list(data.matrices).index(triple) in data.searched
    rank = matrix.factors(features_only=True).effective_rank
    return Reasons(
        matrix.attention,
        rival,
        terms,
        between,
        matrix.shares(),
        rank,
        searched,
        inhibitor if searched else None,
    )


def _alike(source: TermSource, triple: Triple, listed: Sequence[Triple]) -> list[str]:
    peers = [own for own in listed if own[1:] == triple[1:]]
    try:
        found = dict(zip(peers, clusters(source.similarity(peers), SIMILARITY), strict=True))
    except NotStoredError:
        return []
    return [str(own.head) for own in peers if own != triple and found[own] == found[triple]]
