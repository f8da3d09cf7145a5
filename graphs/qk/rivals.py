"""Why a head did not look elsewhere: the other keys, and the negative terms that hold them down."""

from dataclasses import dataclass

import numpy as np

from graphs.qk.sources import TermSource
from graphs.schema.frames import ShownAsTables
from graphs.schema.names import Triple
from graphs.schema.ranking import check_top
from graphs.schema.records import Component
from graphs.schema.softmax import Floats, attention_after, capped
from graphs.schema.terms import TermMatrix

_SHARED = 0.5  # the key has a term too if it has this much of it


@dataclass(frozen=True)
class Rival:
    key: int
    attention: float
    gap: float  # the chosen key's score less its own


@dataclass(frozen=True)
class Inhibitor:
    """A negative term of another key."""

    rival: int  # that key's position
    query: Component
    key: Component
    value: float
    effect: float | None  # on the graph's target, to first order
    attention: float  # the rival's
    attention_without: float  # the rival's without the term, exactly
    left_for_key: float  # what the chosen key would then get


@dataclass(frozen=True)
class Competition(ShownAsTables):
    head: str
    query: int
    key: int
    attention: float
    sink_attention: float
    rivals: list[Rival]  # the other keys but the sink, by attention
    inhibitors: list[Inhibitor]  # by the attention that removing them would move


def inhibitory(terms: Floats, at_key: Floats) -> Floats:
    """A rival's negative terms, and zero for the rest. One that the key shares does not tell them apart."""
    return np.where((terms < 0) & (at_key > _SHARED * terms), terms, 0.0)


def attention_moved(matrix: TermMatrix, keys: np.ndarray, removed: Floats) -> Floats:
    """The attention that each of `keys` gains when a term is `removed` from that key alone."""
    scores = capped(matrix.score_row, matrix.soft_cap)
    log_attention = (scores - np.logaddexp.reduce(scores))[keys]
    rise = capped(matrix.score_row[keys] - removed, matrix.soft_cap) - scores[keys]
    with np.errstate(divide="ignore"):  # a key may have all of the attention
        log_others = np.log1p(-np.exp(log_attention))
    return np.exp(log_attention + rise - np.logaddexp(log_attention + rise, log_others)) - np.exp(
        log_attention
    )


def strongest_rivals(scores: Floats, key: int, top: int) -> list[int]:
    """The other keys of highest score in a query's row, without the sink."""
    by_score = np.argsort(-scores, kind="stable")[: min(top + 2, int(np.isfinite(scores).sum()))]
    return [other for other in by_score.tolist() if other not in (0, key)][:top]


def competition(source: TermSource, triple: Triple, top: int) -> Competition:
    check_top(top)
    matrix = source.matrix(triple)
    attention = matrix.attention_row.tolist()
    scores = matrix.score_row.tolist()
    rivals = [
        Rival(key, attention[key], matrix.score - scores[key])
        for key in strongest_rivals(matrix.score_row, matrix.key, top)
    ]
    found = [
        scored
        for key in source.rival_keys(triple, top)
        for scored in _inhibitors(matrix, source.matrix(triple._replace(key=key)), top)
    ]
    found.sort(key=lambda scored: (-scored[0], scored[1].value))
    inhibitors = [inhibitor for _, inhibitor in found[:top]]
    return Competition(
        matrix.head, matrix.query, matrix.key, matrix.attention, attention[0], rivals, inhibitors
    )


def _inhibitors(matrix: TermMatrix, rival: TermMatrix, top: int) -> list[tuple[float, Inhibitor]]:
    columns = {
        component.identity: column for component, column in zip(matrix.keys, matrix.values.T, strict=True)
    }
    at_key = np.column_stack([columns.get(c.identity, np.zeros(len(matrix.queries))) for c in rival.keys])
    terms = inhibitory(rival.values, at_key).ravel()
    cells = np.argsort(terms, kind="stable")[: min(top, np.count_nonzero(terms))]
    moved = attention_moved(matrix, np.full(len(cells), rival.key), terms[cells])
    changes = np.column_stack([-terms[cells], np.zeros(len(cells))])
    after = attention_after(matrix.score_row, matrix.soft_cap, [rival.key, matrix.key], changes).tolist()
    found = []
    for cell, size, (without, left) in zip(cells, moved.tolist(), after, strict=True):
        i, j = divmod(cell, len(rival.keys))
        value = float(terms[cell])
        effect = None if rival.gradient_row is None else value * float(rival.gradient_row[rival.key])
        pair = rival.queries[i], rival.keys[j]
        found.append((size, Inhibitor(rival.key, *pair, value, effect, rival.attention, without, left)))
    return found
