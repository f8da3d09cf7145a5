"""The few heads that matter to a graph: where each looks, what it moves, and why it looks there."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from graphs.analysis.influence import Scores, effect_per_weight
from graphs.analysis.loadings import leading_triples, sum_loadings
from graphs.qk.contrasts import against_strongest_rival
from graphs.qk.edges import SIDES, QKSide
from graphs.qk.rivals import Inhibitor, Rival, competition
from graphs.qk.sources import NotStoredError, StoredTerms, TermSource
from graphs.qk.together import SIMILARITY, clusters
from graphs.schema.frames import ShownAsTables
from graphs.schema.kinds import Kind
from graphs.schema.names import Triple
from graphs.schema.ranking import check_top, largest
from graphs.schema.records import Component, feature_pairs
from graphs.schema.tables import Floats, GraphData, Ints
from graphs.schema.terms import Term, TermMatrix

HEADS = 5
_LISTED = 3
_EDGES = 2  # into a head's write, and out of it
_WRITERS = 3  # on each side
_SEARCHED = 50  # terms, for positive ones


@dataclass(frozen=True)
class Move:
    """A kept edge, and one head's loading on it."""

    source: Component
    target: Component
    loading: float


@dataclass(frozen=True)
class Reasons:
    """Why a head prefers its key to the strongest rival, or with no rival, the key's own terms."""

    attention: float
    rival: Rival | None
    terms: list[Term]  # the largest that are positive, between features
    between_features: float  # the sum of all such terms; the rest of the gap has a bias or an error
    shares: dict[str, float]  # as `TermMatrix.shares`
    effective_rank: float  # of the terms between features
    searched: bool  # for inhibitory terms, when the graph was traced
    inhibitor: Inhibitor | None  # the strongest, if its removal would move any attention worth naming
    # The heads and MLPs that most favour the key, as marginals: on both sides in a graph with no
    # dictionaries, and otherwise on each side where an error leads.
    writers: list[Term] = field(default_factory=list)
    error_sides: list[str] = field(default_factory=list)  # the sides where an error leads


@dataclass(frozen=True)
class HeadStory:
    head: str
    query: int
    key: int
    roles: list[str]
    importance: float
    moves: list[Move]  # the most important that are positive, between features; or the largest into its write
    error_moved: float  # the share of its importance in edges from or into an error
    reasons: Reasons | None  # `None` if the file lacks its terms
    alike: list[str]  # the other listed heads at these positions whose terms are like its own
    # The last three are of its write from this key, which is a node in a graph with no dictionaries.
    effect: float | None = None
    frozen_effect: float | None = None
    feeds: list[Move] = field(default_factory=list)  # its largest outgoing edges


@dataclass(frozen=True)
class Contributor:
    """A node, with its effect on the graph's target."""

    component: Component
    position: int
    effect: float


@dataclass(frozen=True)
class Explanation(ShownAsTables):
    heads: list[HeadStory]
    covered: float  # the listed heads' share of the importance of all heads between positions
    scores: Scores
    focus: list[str]
    focused_share: float
    warnings: list[str]
    mlps: list[Contributor] = field(default_factory=list)  # with no dictionaries: those of most effect
    neurons: list[Contributor] = field(default_factory=list)


def explain(data: GraphData, source: TermSource, scores: Scores, top: int) -> Explanation:
    check_top(top)
    made = data.provenance
    table = sum_loadings(data.nodes, data.edges)
    triples = leading_triples(data.nodes, table, top)
    cells = table.strongest(table.importance, None)
    per_weight = effect_per_weight(data)
    stories = []
    for triple in triples:
        moves, error_moved = _moves(data, triple, per_weight)
        story = HeadStory(
            head=str(triple.head),
            query=triple.query,
            key=triple.key,
            roles=made.head_roles.get(str(triple.head), []),
            importance=float(table.importance[cells[triple]]) if triple in cells else 0.0,
            moves=moves,
            error_moved=error_moved,
            reasons=_reasons(data, source, triple),
            alike=_alike(source, triple, triples),
        )
        stories.append(_with_write(data, triple, story, per_weight))
    layers = {triple.head.layer for triple in triples}
    bare = [f"layer {layer} has no dictionary" for layer in made.undecomposed if layer in layers]
    return Explanation(
        heads=stories,
        covered=sum(story.importance for story in stories) / (float(table.importance.sum()) or 1.0),
        scores=scores,
        focus=made.focus,
        focused_share=made.focused_share,
        warnings=[*made.warnings, *bare],
        mlps=_strongest(data, [Kind.MLP, Kind.MLP_REST]),
        neurons=_strongest(data, [Kind.NEURON]),
    )


def _strongest(data: GraphData, kinds: Sequence[Kind]) -> list[Contributor]:
    nodes = data.nodes
    rows = data.n_outputs + np.flatnonzero(np.isin(nodes.kind[data.n_outputs :], kinds))
    return [
        Contributor(nodes.component(row), int(nodes.position[row]), float(nodes.effect[row]))
        for row in rows[largest(nodes.effect[rows], _LISTED)]
    ]


def _with_write(data: GraphData, triple: Triple, story: HeadStory, per_weight: Floats) -> HeadStory:
    """The story with what the head's write reads, feeds and does, if that is a node."""
    nodes = data.nodes
    edges = data.edges
    names = np.column_stack([nodes.kind, nodes.layer, nodes.index, nodes.position, nodes.key])
    if not (is_write := (names == (Kind.HEAD_KEY, *triple.head, triple.query, triple.key)).all(1)).any():
        return story
    row = int(is_write.argmax())

    def strongest(rows: Ints) -> list[Move]:
        rows = rows[largest(edges.weight[rows] * per_weight[edges.target[rows]], _EDGES)]
        ends = zip(edges.source[rows], edges.target[rows], edges.weight[rows].tolist(), strict=True)
        return [
            Move(nodes.component(source), nodes.component(target), weight) for source, target, weight in ends
        ]

    return replace(
        story,
        moves=strongest(np.flatnonzero(edges.target == row)),
        feeds=strongest(np.flatnonzero(edges.source == row)),
        effect=float(nodes.effect[row]),
        frozen_effect=float(nodes.frozen_effect[row]),
    )


def _moves(data: GraphData, triple: Triple, per_weight: Floats) -> tuple[list[Move], float]:
    nodes = data.nodes
    edges = data.edges
    head, query, key = triple
    into = (nodes.block == head.layer) & (nodes.position == query)
    rows = np.flatnonzero(into[edges.target] & (nodes.position[edges.source] == key))
    source = edges.source[rows]
    target = edges.target[rows]
    loadings = edges.heads[rows, head.number]
    sizes = np.abs(loadings) * per_weight[target]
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
        matrix = against_strongest_rival(data.extent, source, triple)
    except NotStoredError:
        return None
    searched = list(data.matrices).index(triple) in data.searched
    inhibitors = [term for term in others.inhibitors if term.attention_without - term.attention >= 0.01]
    error_sides = led_by_an_error(matrix)
    return Reasons(
        attention=matrix.attention,
        rival=next(iter(others.rivals), None),
        terms=[term for term in matrix.terms(_SEARCHED, features_only=True) if term.value > 0][:_LISTED],
        between_features=float(matrix.values[feature_pairs(matrix.queries, matrix.keys)].sum()),
        shares=matrix.shares(),
        effective_rank=matrix.factors(features_only=True).effective_rank,
        searched=searched,
        inhibitor=inhibitors[0] if searched and inhibitors else None,
        writers=_writers(data, triple, SIDES if data.provenance.basis == "writes" else error_sides),
        error_sides=list(error_sides),
    )


def led_by_an_error(matrix: TermMatrix) -> list[QKSide]:
    """The sides on which, biases aside, the highest term or the highest marginal is an error's."""
    kinds = [np.array([component.kind for component in side]) for side in (matrix.queries, matrix.keys)]
    unbiased = np.where(np.outer(*(side != "bias" for side in kinds)), matrix.values, -np.inf)
    cell = np.unravel_index(unbiased.argmax(), unbiased.shape)
    found = []
    for side, kind, in_top_term in zip(SIDES, kinds, cell, strict=True):
        top_marginal = np.where(kind != "bias", matrix.marginal(side), -np.inf).argmax()
        if "error" in (kind[in_top_term], kind[top_marginal]):
            found.append(side)
    return found


def _writers(data: GraphData, triple: Triple, sides: Sequence[QKSide]) -> list[Term]:
    try:
        matrix = against_strongest_rival(data.extent, StoredTerms(data, "writes"), triple)
    except NotStoredError:
        return []
    found = []
    for side in sides:
        terms = (term for term in matrix.terms(marginal=side) if getattr(term, side).kind != Kind.BIAS.word)
        found += [term for term in terms if term.value > 0][:_WRITERS]
    return found


def _alike(source: TermSource, triple: Triple, listed: Sequence[Triple]) -> list[str]:
    peers = [other for other in listed if other[1:] == triple[1:]]
    try:
        found = dict(zip(peers, clusters(source.similarity(peers), SIMILARITY), strict=True))
    except NotStoredError:
        return []
    return [str(peer.head) for peer in peers if peer != triple and found[peer] == found[triple]]
