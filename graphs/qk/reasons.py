"""Why a head prefers its key to the strongest rival, how much of that can be read, and how a twin differs."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from graphs.qk.contrasts import (
    against_strongest_rival,
    contrast,
    difference,
    strongest_rivals,
    with_whole_directions,
)
from graphs.qk.edges import SIDES, QKSide
from graphs.qk.rivals import Inhibitor, Rival, competition
from graphs.qk.sources import NotStoredError, StoredTerms, TermSource
from graphs.schema.components import BY_TOKEN, Component, feature_pairs, kinds_of, whole_direction
from graphs.schema.kinds import CLASSES, ERRORS, Kind
from graphs.schema.names import Triple
from graphs.schema.tables import GraphData
from graphs.schema.terms import Term, TermMatrix

CLEAR_GAP = 0.5  # shares of a smaller gap would be noise
ENOUGH = 0.5  # of a gap. An explanation that holds less says so
_TERMS = 3
_REASONS = 4
_CLASS_PAIRS = 2
_SEARCHED_PAIRS = 4  # the largest, of which those that can be read are listed first
_LEAST_REASON = 0.05  # of the gap, or of the largest reason if that is more
_WRITERS = 3  # on each side
_SEARCHED = 50  # terms, for positive ones
_MATTERS = 0.2  # of the effect: a change in attention that gives less is not worth explaining

Obstacle = Literal["error", "unlabelled", "shared", "spread"]


@dataclass(frozen=True)
class Reason:
    """A term in which a token's direction counts as one, with all of its classes.

    A query that is the bias means that every query favours the key's component.
    """

    query: Component
    key: Component
    value: float
    attention_without: float
    on_rival: bool  # most of the value comes from the query's avoiding this component of the rival
    readable: bool  # both labels say what their components stand for
    by_classes: float = 0.0  # the part of `value` that has a class on either side
    class_pairs: list[Term] = field(default_factory=list)  # large terms of that part, readable first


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
    leading: list[Reason] = field(default_factory=list)  # the largest with no error, the readable ones first
    sums: dict[str, float] = field(default_factory=dict)  # as `TermMatrix.sums`
    # The next three are `None` unless the key clearly leads its rival. A share is by size.
    held: float | None = None  # the share of the gap that `leading` holds
    readable: float | None = None  # the same for those of them that can be read
    # What holds most of the rest, if under half can be read or errors hold half.
    obstacle: Obstacle | None = None


def reasons(data: GraphData, source: TermSource, triple: Triple) -> Reasons | None:
    try:
        others = competition(source, triple, 1)
        matrix = against_strongest_rival(data.extent, source, triple)
    except NotStoredError:
        return None
    searched = list(data.matrices).index(triple) in data.searched
    inhibitors = [term for term in others.inhibitors if term.attention_without - term.attention >= 0.01]
    error_sides = led_by_an_error(matrix)
    found = Reasons(
        attention=matrix.attention,
        rival=next(iter(others.rivals), None),
        terms=[term for term in matrix.terms(_SEARCHED, features_only=True) if term.value > 0][:_TERMS],
        between_features=float(matrix.values[feature_pairs(matrix.queries, matrix.keys)].sum()),
        shares=matrix.shares(),
        effective_rank=matrix.factors(features_only=True).effective_rank,
        searched=searched,
        inhibitor=inhibitors[0] if searched and inhibitors else None,
        writers=_writers(data, triple, SIDES if data.provenance.basis == "writes" else error_sides),
        error_sides=list(error_sides),
        sums=matrix.sums(),
    )
    if data.provenance.basis == "writes":
        return found
    keys = [triple.key] if found.rival is None else [triple.key, found.rival.key]
    leading, shared = _leading([source.matrix(triple._replace(key=key)) for key in keys])
    return _judged(replace(found, leading=leading), shared)


def led_by_an_error(matrix: TermMatrix) -> list[QKSide]:
    """The sides on which, biases aside, the highest term or the highest marginal is an error's."""
    sides = matrix.queries, matrix.keys
    kinds = list(map(kinds_of, sides))
    unbiased = np.where(np.outer(*(side != Kind.BIAS for side in kinds)), matrix.values, -np.inf)
    cell = np.unravel_index(unbiased.argmax(), unbiased.shape)
    found = []
    for side, kind, in_top_term in zip(SIDES, kinds, cell, strict=True):
        top_marginal = np.where(kind != Kind.BIAS, matrix.marginal(side), -np.inf).argmax()
        if kind[in_top_term] in ERRORS or kind[top_marginal] in ERRORS:
            found.append(side)
    return found


def _writers(data: GraphData, triple: Triple, sides: Sequence[QKSide]) -> list[Term]:
    try:
        matrix = against_strongest_rival(data.extent, StoredTerms(data, "writes"), triple)
    except NotStoredError:
        return []
    found = []
    for side in sides:
        terms = (term for term in matrix.terms(marginal=side) if getattr(term, side).node.kind != Kind.BIAS)
        found += [term for term in terms if term.value > 0][:_WRITERS]
    return found


def _leading(split: Sequence[TermMatrix]) -> tuple[list[Reason], float]:
    """From the matrices of the key and any rival. It also gives the sum of the terms that they share.

    Those have a bias or the same token on both keys, and so cannot say what tells the two apart.
    """
    at_key, *at_rival = (with_whole_directions(matrix) for matrix in split)
    matrix = contrast(at_key, *at_rival)
    own_columns = {component.identity: j for j, component in enumerate(at_key.keys)}
    of_rival = {component.identity: component for rival in at_rival for component in rival.keys}
    shared = [key.identity for key in at_key.keys if key.node.kind in BY_TOKEN and key.identity in of_rival]
    found: list[Reason] = []
    for term in matrix.terms(_SEARCHED):
        assert term.query is not None and term.key is not None
        any_query = term.query.node.kind == Kind.BIAS
        if term.value <= 0 or not term.key.is_feature_or_embedding or term.key.identity in shared:
            continue
        if not (any_query or term.query.is_feature_or_embedding):
            continue
        if term.value < _LEAST_REASON * max(matrix.gap or 0.0, found[0].value if found else 0.0):
            break
        column = own_columns.get(term.key.identity)
        on_key = 0.0 if column is None else at_key.values[at_key.queries.index(term.query), column]
        on_rival = bool(on_key < term.value / 2)
        key = of_rival[term.key.identity] if on_rival else term.key
        readable = key.is_labelled and (any_query or term.query.is_labelled)
        reason = Reason(term.query, key, term.value, term.attention_without, on_rival, readable)
        found.append(_with_classes(reason, split))
        if len(found) == _REASONS:
            break
    rows = [not query.is_error for query in matrix.queries]
    columns = [key.node.kind == Kind.BIAS or key.identity in shared for key in matrix.keys]
    return sorted(found, key=lambda reason: not reason.readable), float(
        matrix.values[np.ix_(rows, columns)].sum()
    )


def _with_classes(reason: Reason, split: Sequence[TermMatrix]) -> Reason:
    def of_classes(matrix: TermMatrix) -> TermMatrix:
        inside = []
        is_class = []
        for whole, side in ((reason.query, matrix.queries), (reason.key, matrix.keys)):
            inside.append([whole_direction(component).identity == whole.identity for component in side])
            is_class.append(np.isin(kinds_of(side), CLASSES))
        cells = np.outer(inside[0], inside[1]) & np.logical_or.outer(is_class[0], is_class[1])
        return replace(matrix, values=np.where(cells, matrix.values, 0.0))

    def n_unlabelled(pair: Term) -> int:
        return sum(c.node.kind != Kind.BIAS and not c.is_labelled for c in (pair.query, pair.key) if c)

    matrix = contrast(*map(of_classes, split))
    largest = replace(matrix, values=matrix.values.clip(min=0)).terms(_SEARCHED_PAIRS)
    pairs = sorted((pair for pair in largest if pair.value > 0), key=n_unlabelled)
    return replace(reason, by_classes=float(matrix.values.sum()), class_pairs=pairs[:_CLASS_PAIRS])


def by_size(part: float, whole: float = 1.0) -> float:
    """A part's share of a sum, beside the size of all the rest. It cannot pass 1, as `part / whole` can."""
    return abs(part) / (abs(part) + abs(whole - part))


def _judged(found: Reasons, shared: float) -> Reasons:
    if found.rival is None or (gap := found.rival.gap) < CLEAR_GAP:
        return found
    held = sum(reason.value for reason in found.leading) / gap
    readable = sum(reason.value for reason in found.leading if reason.readable) / gap
    rest: dict[Obstacle, float] = {
        "error": found.sums["error"] / gap,
        "unlabelled": held - readable,
        "shared": shared / gap,
    }
    rest["spread"] = 1 - readable - sum(rest.values())
    obstacle: Obstacle | None = "error" if rest["error"] >= ENOUGH else None
    if readable < ENOUGH:
        obstacle = max(rest, key=rest.__getitem__)
    return replace(found, held=by_size(held), readable=by_size(readable), obstacle=obstacle)


@dataclass(frozen=True)
class Change:
    """What differs for one head between a prompt and its twin: its attention, and the terms behind that."""

    effect: float  # of the change in what the head takes from its key
    by_attention: float  # the part of that which the change in attention gives. The rest is the value's
    attention: float
    twin_attention: float
    rival: int | None = None  # the other key of highest score in the prompt
    # The key's lead over it, less the lead in the twin; `None` if no terms are stored.
    gap: float | None = None
    terms: list[Term] = field(default_factory=list)  # the differences that go most that way

    @property
    def is_in_attention(self) -> bool:
        return abs(self.by_attention) >= _MATTERS * abs(self.effect)


def change_of(data: GraphData, triple: Triple) -> Change | None:
    """It is `None` with no twin, and for a traced score, whose own head has no effect on it."""
    table = data.head_effects
    rows = table.rows_of(triple)
    if not (data.provenance.counterfactual and len(rows)):
        return None
    columns = table.effect, table.by_attention, table.attention, table.twin_attention
    effect, by_attention, attention, twin_attention = (float(column[rows[0]]) for column in columns)
    if triple not in data.matrices:
        return Change(effect, by_attention, attention, twin_attention)
    # With no other key, the sink is the rival, and its terms are not stored.
    rivals = [
        triple._replace(key=key) for key in strongest_rivals(data.matrices[triple].score_row, triple.key, 1)
    ]
    if any(rival not in data.matrices for rival in rivals):
        return Change(effect, by_attention, attention, twin_attention)
    matrix = contrast(*(_difference(data, member) for member in (triple, *rivals)))
    rival = rivals[0].key if rivals else None
    terms = _most_changed(matrix, data.provenance.basis == "writes")
    return Change(effect, by_attention, attention, twin_attention, rival, matrix.change, terms)


def _difference(data: GraphData, triple: Triple) -> TermMatrix:
    tables = (data.matrices_in(data.provenance.basis, whose) for whose in ("prompt", "twin"))
    return difference(*(with_whole_directions(table[triple]) for table in tables))


def _most_changed(matrix: TermMatrix, of_writes: bool) -> list[Term]:
    """Pairs of features, or each side's writers, since a pair of writers is seldom large."""
    lists = (
        [matrix.terms(marginal=side, features_only=True) for side in SIDES]
        if of_writes
        else [matrix.terms(_SEARCHED)]
    )
    agreeing = ([term for term in terms if term.value * (matrix.change or 0.0) > 0] for terms in lists)
    return [term for terms in agreeing for term in terms[:_TERMS]]
