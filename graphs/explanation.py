"""The few heads that matter to a graph: where each looks, what it moves, and why it looks there."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from graphs.analysis.influence import Scores, effect_per_weight
from graphs.analysis.loadings import sum_loadings, traced_triples
from graphs.qk.clusters import SIMILARITY, clusters
from graphs.qk.reasons import Change, Reasons, change_of, reasons
from graphs.qk.sources import NotStoredError, TermSource
from graphs.schema.components import Component
from graphs.schema.frames import ShownAsTables
from graphs.schema.kinds import ERRORS, RESTS, Kind
from graphs.schema.names import Triple
from graphs.schema.ranking import check_top, largest
from graphs.schema.tables import Floats, GraphData, Ints
from graphs.schema.why import Findings
from graphs.wording.reasons import advice, change_in_short, in_short

HEADS = 6  # that are tested, and whose terms a trace stores
_UNTESTED = 5
_LISTED = 3
_EDGES = 2  # into a head's write, and out of it


@dataclass(frozen=True)
class Move:
    """A kept edge, and one head's loading on it."""

    source: Component
    target: Component
    loading: float


@dataclass(frozen=True)
class HeadExplanation:
    head: str
    query: int
    key: int
    roles: list[str]
    importance: float
    moves: list[Move]  # the most important that are positive, between features; or the largest into its write
    error_moved: float  # the share of its importance in kept edges from or into an error
    reasons: Reasons | None  # `None` if the file lacks its terms
    alike: list[str]  # the other listed heads at these positions whose terms are like its own
    # The next three are of its write from this key, which is a node in a graph with no dictionaries.
    effect: float | None = None
    frozen_effect: float | None = None
    feeds: list[Move] = field(default_factory=list)  # its largest outgoing edges
    in_short: str = ""  # why it looks there, and how much of that can be read
    advice: str = ""  # what to try next, if that is little
    change: Change | None = None  # against a twin
    what_differs: str = ""  # that change in a few sentences
    estimate: float | None = None  # its effect by gradients, which ranks the heads of a graph with no tests


@dataclass(frozen=True)
class Contributor:
    """A node, with its effect on the graph's target."""

    component: Component
    position: int
    effect: float


@dataclass(frozen=True)
class Explanation(ShownAsTables):
    heads: list[HeadExplanation]
    # The listed heads' share of the absolute effect of all attention between positions. If they are
    # the heads of `why`, it is `why.covered`.
    covered: float
    scores: Scores
    focus: list[str]
    focused_share: float
    warnings: list[str]
    mlps: list[Contributor] = field(default_factory=list)  # with no dictionaries: those of most effect
    neurons: list[Contributor] = field(default_factory=list)
    mlp_features: list[Contributor] = field(default_factory=list)  # with transcoders
    why: Findings | None = None  # the graph's tests. If it has them, they rank the heads


def explain(data: GraphData, source: TermSource, scores: Scores, top: int | None = None) -> Explanation:
    if top is None:
        top = _UNTESTED if data.why is None else data.why.top
    check_top(top)
    provenance = data.provenance
    table = sum_loadings(data.nodes, data.edges)
    cells = table.strongest(table.importance, None)
    ranked = (data.ranking.triples or list(cells)) if data.why is None else data.why.triples
    triples = list(dict.fromkeys([*traced_triples(data.nodes)[:1], *ranked]))[:top]
    per_weight = effect_per_weight(data)
    estimates = dict(zip(data.ranking.triples, data.ranking.effect.tolist(), strict=True))
    heads = []
    for triple in triples:
        moves, error_moved = _moves(data, triple, per_weight)
        why = reasons(data, source, triple)
        change = change_of(data, triple)
        head = HeadExplanation(
            head=str(triple.head),
            query=triple.query,
            key=triple.key,
            roles=provenance.head_roles.get(str(triple.head), []),
            importance=float(table.importance[cells[triple]]) if triple in cells else 0.0,
            moves=moves,
            error_moved=error_moved,
            reasons=why,
            alike=_alike(source, triple, triples),
            in_short=in_short(why, data.tokens, provenance.basis == "writes"),
            advice=advice(why, provenance, triple),
            change=change,
            estimate=estimates.get(triple),
            what_differs="" if change is None else change_in_short(change, data.tokens),
        )
        heads.append(_with_write(data, triple, head, per_weight))
    layers = {triple.head.layer for triple in triples}
    bare = [f"layer {layer} has no dictionary" for layer in provenance.undecomposed if layer in layers]
    return Explanation(
        heads=heads,
        covered=data.why.covered if data.why and triples == data.why.triples else _covered(data, triples),
        scores=scores,
        focus=provenance.focus,
        focused_share=provenance.focused_share,
        warnings=[*provenance.warnings, *bare],
        mlps=_strongest(data, [*RESTS, *RESTS.values()]),
        neurons=_strongest(data, [Kind.NEURON]),
        mlp_features=_strongest(data, [Kind.MLP_FEATURE]),
        why=data.why,
    )


def _covered(data: GraphData, triples: Sequence[Triple]) -> float:
    """It is by effect, which is measured for every head before any node is pruned. Importance is not."""
    table = data.head_effects
    sizes = np.abs(table.effect)
    listed = sum(float(sizes[table.rows_of(triple)].sum()) for triple in triples)
    return listed / (data.provenance.attention_effect or float(sizes.sum()) or 1.0)


def _strongest(data: GraphData, kinds: Sequence[Kind]) -> list[Contributor]:
    nodes = data.nodes
    rows = data.n_outputs + np.flatnonzero(np.isin(nodes.kind[data.n_outputs :], kinds))
    return [
        Contributor(data.component(row), int(nodes.position[row]), float(nodes.effect[row]))
        for row in rows[largest(nodes.effect[rows], _LISTED)]
    ]


def _with_write(
    data: GraphData, triple: Triple, head: HeadExplanation, per_weight: Floats
) -> HeadExplanation:
    """The head's explanation with what the head's write reads, feeds and does, if that is a node."""
    nodes = data.nodes
    edges = data.edges
    names = np.column_stack([nodes.kind, nodes.layer, nodes.index, nodes.position, nodes.key])
    if not (is_write := (names == (Kind.HEAD_KEY, *triple.head, triple.query, triple.key)).all(1)).any():
        return head
    row = int(is_write.argmax())

    def strongest(rows: Ints) -> list[Move]:
        rows = rows[largest(edges.weight[rows] * per_weight[edges.target[rows]], _EDGES)]
        ends = zip(edges.source[rows], edges.target[rows], edges.weight[rows].tolist(), strict=True)
        return [
            Move(data.component(source), data.component(target), weight) for source, target, weight in ends
        ]

    return replace(
        head,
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
    has_error = np.isin(nodes.kind[source], ERRORS) | np.isin(nodes.kind[target], ERRORS)
    named = sizes * ((loadings > 0) & ~has_error & ~np.isin(nodes.kind[source], [Kind.BIAS, Kind.SINK]))
    moves = [
        Move(data.component(source[i]), data.component(target[i]), float(loadings[i]))
        for i in largest(named, _LISTED)
        if named[i]
    ]
    return moves, float(sizes[has_error].sum() / (sizes.sum() or 1.0))


def _alike(source: TermSource, triple: Triple, listed: Sequence[Triple]) -> list[str]:
    peers = [other for other in listed if other[1:] == triple[1:]]
    try:
        found = dict(zip(peers, clusters(source.similarity(peers), SIMILARITY), strict=True))
    except NotStoredError:
        return []
    return [str(peer.head) for peer in peers if peer != triple and found[peer] == found[triple]]
