"""Why a head prefers its key: the few QK terms that hold most of its lead, and the heads that write them."""

from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from attribution.tracing.state import PromptState
from attribution.tracing.terms import QKTerms
from graphs import Component, TermMatrix
from graphs.qk.contrasts import contrast, strongest_rivals, with_whole_directions
from graphs.qk.edges import SIDES, QKSide
from graphs.qk.reasons import CLEAR_GAP, ENOUGH, by_size
from graphs.schema.components import BY_TOKEN
from graphs.schema.kinds import Kind
from graphs.schema.names import Head, Triple
from graphs.schema.why import RIVALS, ReasonTerm, Rule
from graphs.wording.labels import caption

_SOURCES = 8
_TERMS = 3
_SEARCHED = 12
_SEARCHED_WRITERS = 40
_WORTH_ADDING = 0.4  # of the first term, once half of the lead is held
_FEEDERS = 3  # on each side
_FEEDERS_LOOK = 0.25  # the least attention
_LEAST_PART = 0.05  # of the lead, for a term or a head to be named

Needs = Mapping[int, bool]  # for each position that was tried, whether its token matters to the attention


class Writer(NamedTuple):
    look: Triple
    side: QKSide
    value: float
    attention_without: float


@dataclass(frozen=True)
class Reasoning:
    """As in `WhyHead`."""

    rival: int | None = None
    lead: float | None = None
    basis: str = ""
    reasons: list[ReasonTerm] = field(default_factory=list)
    held: float | None = None

    @property
    def is_enough(self) -> bool:
        return (self.held or 0.0) >= ENOUGH


def rivals_of(terms: QKTerms, look: Triple) -> list[int]:
    return strongest_rivals(terms.scores(look), look.key, RIVALS)


def by_sources(terms: QKTerms, rules: Mapping[Triple, Sequence[Rule]]) -> QKTerms:
    """In a long prompt, the tokens that the first looks are between and that they need are sources alone."""
    positions = (
        position
        for look, own in rules.items()
        for position in (look.query, look.key, *(p for rule in own for p in rule.positions))
    )
    return terms.in_basis("sources").with_sources(list(dict.fromkeys(positions))[:_SOURCES])


def bases_of(state: PromptState, terms: QKTerms, sources: QKTerms) -> dict[str, QKTerms]:
    """Those that one head's reasons are sought in, with the most telling first."""
    writers = terms.in_basis("writes")
    return ({} if state.dictionaries is None else {"features": terms}) | {
        "sources": sources,
        "writes,sources": writers.facing(sources),
        "sources,writes": sources.facing(writers),
        "writes": writers,
    }


def leading_writers(by_writers: QKTerms, look: Triple, sinks: Container[int]) -> list[Writer]:
    """On each side, the heads that add most to the lead, of those that mostly read one other token."""
    if not (rivals := rivals_of(by_writers, look)):
        return []
    matrix = contrast(*_matrices(by_writers, look, rivals))
    found = []
    for side in SIDES:
        writers = []
        for term in matrix.terms(_SEARCHED_WRITERS, marginal=side):
            writer: Component = getattr(term, side)
            node = writer.node
            is_large = term.value >= max(CLEAR_GAP / 2, _LEAST_PART * abs(matrix.gap or 0.0))
            if not is_large or writer.facts.read in (-1, node.position) or writer.facts.reads_others:
                continue
            its = Triple(Head(node.layer, node.index), node.position, writer.facts.read)
            if its.key not in sinks and by_writers.attention(its) >= _FEEDERS_LOOK:
                writers.append(Writer(its, side, term.value, term.attention_without))
        found += writers[:_FEEDERS]
    return found


def reasoning(bases: Mapping[str, QKTerms], look: Triple, needs: Needs, sinks: Container[int]) -> Reasoning:
    """In the first basis where terms that the rules bear out hold half of the lead.

    Failing that it is the first where any terms do, or else the first that has any.
    """
    first = next(iter(bases.values()))
    if not (rivals := rivals_of(first, look)):
        return Reasoning()
    tried = []
    for basis, terms in bases.items():
        own, *others = _matrices(terms, look, rivals)
        matrix = contrast(own, *others)
        if (lead := matrix.gap or 0.0) < CLEAR_GAP:
            return Reasoning(rivals[0], lead)
        candidates = list(_candidates(matrix, own, needs, sinks))
        borne_out = _fewest(
            Reasoning(rivals[0], lead, basis), [term for term in candidates if not term.refuted]
        )
        if borne_out.is_enough:
            return borne_out
        tried += [borne_out, _fewest(Reasoning(rivals[0], lead, basis), candidates)]
    return max(tried, key=lambda found: (found.is_enough, bool(found.reasons)))


def _matrices(terms: QKTerms, look: Triple, rivals: Sequence[int]) -> list[TermMatrix]:
    found = terms.matrices([look._replace(key=key) for key in (look.key, *rivals)])
    return (
        list(map(with_whole_directions, found))
        if any(c.is_token_feature for c in found[0].queries)
        else found
    )


def _says_something(component: Component, needs: Needs, sinks: Container[int]) -> bool:
    """It says nothing that an MLP wrote it, or that a head did which reads no token that matters.

    What comes from a later token that heads rest on, as they do on the first, is as good as a bias.
    """
    if component.node.kind == Kind.SOURCE:
        return component.node.index not in sinks
    if component.node.kind == Kind.HEAD:
        return not component.facts.reads_others and needs.get(component.facts.read, False)
    return component.is_labelled and component.node.whole.kind != Kind.MLP


def _candidates(
    matrix: TermMatrix, own: TermMatrix, needs: Needs, sinks: Container[int]
) -> Iterator[ReasonTerm]:
    """The largest terms that favour the key and name something on both sides."""
    rows, columns = (
        [_says_something(c, needs, sinks) for c in side] for side in (matrix.queries, matrix.keys)
    )
    is_named = np.outer(rows, columns)
    for term in replace(matrix, values=matrix.values.clip(min=0) * is_named).terms(_SEARCHED):
        assert term.query is not None and term.key is not None
        if term.value <= 0:
            return
        row, column = matrix.queries.index(term.query), matrix.keys.index(term.key)
        on_key = own.values[row, column] if column < len(own.keys) else 0.0
        tokens = (side.facts.token for side in (term.query, term.key) if side.node.kind in BY_TOKEN)
        refuted = {token.position for token in tokens if token and not needs.get(token.position, True)}
        yield ReasonTerm(
            term.query.name,
            term.key.name,
            caption(term.query.facts),
            caption(term.key.facts),
            term.value,
            term.attention_without,
            on_rivals=bool(on_key < term.value / 2),
            refuted=sorted(refuted),
        )


def _fewest(found: Reasoning, candidates: Sequence[ReasonTerm]) -> Reasoning:
    lead = found.lead or 0.0
    chosen: list[ReasonTerm] = []
    for term in candidates[:_TERMS]:
        total = sum(other.value for other in chosen)
        least = _WORTH_ADDING * chosen[0].value if total >= ENOUGH * lead else _LEAST_PART * lead
        if total >= lead or term.value < least:
            break
        chosen.append(term)
    return replace(found, reasons=chosen, held=by_size(sum(term.value for term in chosen), lead))
