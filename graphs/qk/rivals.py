"""Why a head did not look elsewhere: the other keys, and the negative terms that hold them down."""

from dataclasses import dataclass

import numpy as np

from graphs.qk.contrasts import Aligned, strongest_rivals
from graphs.qk.sources import TermSource
from graphs.schema.components import Component
from graphs.schema.frames import ShownAsTables
from graphs.schema.names import Triple
from graphs.schema.ranking import check_top
from graphs.schema.softmax import Floats, attention_after, attention_gained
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


def competition(source: TermSource, triple: Triple, top: int) -> Competition:
    check_top(top)
    matrix = source.matrix(triple)
    attention = matrix.attention_row.tolist()
    scores = matrix.score_row.tolist()
    keys = strongest_rivals(matrix.score_row, matrix.key, top)
    on_sink = attention[0]
    if matrix.sink_logit is not None:  # position 0 is then a key like any other
        keys += [0] if matrix.key and np.isfinite(scores[0]) else []
        keys = sorted(keys, key=lambda key: -scores[key])[:top]
        on_sink = 1 - sum(attention)
    rivals = [Rival(key, attention[key], matrix.score - scores[key]) for key in keys]
    found = [
        scored
        for key in source.rival_keys(triple, top)
        for scored in _inhibitors(matrix, source.matrix(triple._replace(key=key)), top)
    ]
    found.sort(key=lambda scored: (-scored[0], scored[1].value))
    inhibitors = [inhibitor for _, inhibitor in found[:top]]
    return Competition(matrix.head, matrix.query, matrix.key, matrix.attention, on_sink, rivals, inhibitors)


def _inhibitors(matrix: TermMatrix, rival: TermMatrix, top: int) -> list[tuple[float, Inhibitor]]:
    at_key = Aligned([rival, matrix]).sum([0, 1])[:, : len(rival.keys)]
    terms = inhibitory(rival.values, at_key).ravel()
    cells = np.argsort(terms, kind="stable")[: min(top, np.count_nonzero(terms))]
    moved = attention_gained(
        matrix.softmax_row, matrix.soft_cap, np.full(len(cells), rival.key), -terms[cells]
    )
    changes = np.column_stack([-terms[cells], np.zeros(len(cells))])
    after = attention_after(matrix.softmax_row, matrix.soft_cap, [rival.key, matrix.key], changes).tolist()
    found = []
    for cell, size, (without, left) in zip(cells, moved.tolist(), after, strict=True):
        i, j = divmod(cell, len(rival.keys))
        value = float(terms[cell])
        effect = None if rival.gradient_row is None else value * float(rival.gradient_row[rival.key])
        pair = rival.queries[i], rival.keys[j]
        found.append((size, Inhibitor(rival.key, *pair, value, effect, rival.attention, without, left)))
    return found
