"""Choosing each feature's label on two thirds of some text, and testing it on the other third.

A label is a claim about where the feature fires, which is true or false of each row. Its score is the
Pearson correlation of that with the activation.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from dictionaries.features.firings import (
    CHOOSING,
    HELD_OUT,
    UNUSED,
    Firings,
    Ints,
    Mask,
    TextProperties,
    pick,
    ranked,
    sums_by_value,
)
from dictionaries.features.store import LABEL_KINDS, PASSING_SCORE, Columns

Floats = NDArray[np.float64]

_LEAST_HITS = 3  # held-out rows where the label holds and the feature fires
_LEAST_SEQUENCES = 2  # that those hits are in
_NAMED = 3  # tokens
_ALIKE = (8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256)  # how many tokens "and the like" may stand for
_MEMBERS = 32  # of a class, among which its typical tokens are looked for
_SHRINKAGE = 0.3  # rows. It puts a token that was seen often a little before one that was seen once
_WORTH_WIDENING = 0.25  # below this score for the named tokens, their like will not pass
_WINDOWS = (2, 4, 8, 16, 32, 64)
_STRONGEST = 12  # firings of a feature, before which an earlier token is looked for
_POSITION_BINS = 24
_MARGIN = 0.02  # by which a later and less plain kind of label has to be better


@dataclass(frozen=True)
class _Claims:
    """Nested claims of one kind for each feature. Claim `j` holds of the rows whose level is `j` or less."""

    kind: str
    level: Ints  # of each firing's row. It is the number of claims where none holds
    counts: NDArray[np.number]  # feature or 1 x part x level: how many rows are at that level
    tokens: Ints | None = None  # feature x 3
    numbers: Ints | None = None  # feature or 1 x level x 2
    names_by_level: bool = False  # claim `j` names only the first `j + 1` tokens


class _Contest:
    """Keeps the best claim so far for each feature, by its score on the rows that choose."""

    def __init__(self, text: TextProperties, firings: Firings) -> None:
        self.text = text
        self.firings = firings
        width = firings.width
        self._cell = 2 * firings.feature + text.part[firings.row]
        self._rows = np.maximum(1, np.bincount(text.part, minlength=2)[:2, None])
        self._sums, squares = (
            np.bincount(self._cell, values, 2 * width).reshape(width, 2, 1)
            for values in (firings.value, firings.value.astype(np.float64) ** 2)
        )
        self._spreads = squares - self._sums**2 / self._rows
        self.scores = np.full((width, 2), [-1.0, 0.0])
        self.kind = np.zeros(width, dtype=np.int64)
        self.tokens = np.full((width, _NAMED), -1)
        self.numbers = np.zeros((width, 2), dtype=np.int64)
        self.is_hit = np.zeros(len(firings.row), dtype=bool)

    def correlations(self, mass: Floats, count: NDArray[np.number]) -> Floats:
        """Feature x part x claim, from the summed activation and the number of the rows where it holds."""
        scale = np.sqrt(np.maximum(0, self._spreads * count * (1 - count / self._rows)))
        excess = mass - count * self._sums / self._rows
        return np.divide(excess, scale, out=np.zeros(scale.shape), where=scale > 1e-9)

    def mass(self, level: Ints, n_levels: int) -> Floats:
        """Feature x part x level: the summed activation."""
        size = 2 * self.firings.width * (n_levels + 1)
        sums = np.bincount(self._cell * (n_levels + 1) + level, self.firings.value, size)
        return sums.reshape(self.firings.width, 2, -1)[..., :-1].astype(np.float64)

    def enter(self, claims: _Claims) -> Floats:
        """Returns the best score of these claims for each feature, on the rows that choose."""
        mass = self.mass(claims.level, claims.counts.shape[2])
        scores = self.correlations(mass.cumsum(2), claims.counts.cumsum(2))
        level = scores[:, CHOOSING].argmax(1)
        features = np.arange(len(level))
        best = scores[features, :, level]
        wins = best[:, CHOOSING] > self.scores[:, CHOOSING] + _MARGIN
        tokens = np.full_like(self.tokens, -1) if claims.tokens is None else claims.tokens
        if claims.names_by_level:
            tokens = np.where(np.arange(_NAMED) <= level[:, None], tokens, -1)
        numbers = np.zeros((1, mass.shape[2], 2), int) if claims.numbers is None else claims.numbers
        self.scores[wins] = best[wins]
        self.kind[wins] = LABEL_KINDS.index(claims.kind)
        self.tokens[wins] = tokens[wins]
        self.numbers[wins] = numbers[features % len(numbers), level][wins]
        owner = self.firings.feature
        self.is_hit = np.where(wins[owner], claims.level <= level[owner], self.is_hit)
        return best[:, CHOOSING]

    def result(self) -> Columns:
        firings = self.firings
        hits = firings[self.is_hit & (self.text.part[firings.row] == HELD_OUT)]
        sequences = np.unique((hits.feature << 32) + self.text.sequence[hits.row]) >> 32
        passed = (
            (self.scores[:, HELD_OUT] >= PASSING_SCORE)
            & (np.bincount(hits.feature, minlength=firings.width) >= _LEAST_HITS)
            & (np.bincount(sequences, minlength=firings.width) >= _LEAST_SEQUENCES)
        )
        return {
            "label_kind": np.take(LABEL_KINDS, self.kind),
            "label_tokens": self.tokens,
            "label_numbers": self.numbers,
            "label_score": self.scores[:, HELD_OUT],
            "label_passed": passed,
        }


def tested_labels(
    text: TextProperties, firings: Firings, promoted: Ints | None = None, only: str | None = None
) -> Columns:
    """The best label of each feature, whose top tokens are `promoted`. `only` allows one kind, as `on`."""
    firings = firings[text.part[firings.row] != UNUSED]
    # A neuron may fire below zero, and a label says where it does so at all.
    contest = _Contest(text, Firings(firings.row, firings.feature, np.abs(firings.value), firings.width))
    named = {}
    for kind in [only] if only else text.tokens_by_kind:
        types = _telling(contest, text.tokens_by_kind[kind], len(text.types), _NAMED)
        tokens = np.append(text.types, -1)[types]
        level, counts = _among(contest, text.tokens_by_kind[kind], types, np.arange(_NAMED))
        named[kind] = tokens, contest.enter(_Claims(kind, level, counts, tokens, names_by_level=True))
    for kind, (tokens, score) in named.items():
        hopeful = score >= np.maximum(_WORTH_WIDENING, contest.scores[:, CHOOSING] / 2)
        contest.enter(_alike(contest, f"{kind} like", text.tokens_by_kind[kind], tokens, hopeful))
    if only is None:
        for claims in _other_claims(contest, promoted, named["expecting"][1] >= _WORTH_WIDENING):
            contest.enter(claims)
    else:
        by_row = text.tokens_by_kind[only]
        everyone = np.ones(firings.width, dtype=bool)
        contest.enter(_alike(contest, f"{only} like", by_row, _typical(contest, by_row), everyone))
    return contest.result()


def _other_claims(contest: _Contest, promoted: Ints | None, is_expectant: Mask) -> Iterator[_Claims]:
    text = contest.text
    pairs, pair = text.pairs
    best = _telling(contest, pair, len(pairs), 1)
    tokens = np.pad(pairs, [(0, 1), (0, _NAMED - 2)], constant_values=-1)[best[:, 0]]
    level = (pair[contest.firings.row] != best[contest.firings.feature, 0]).astype(np.int64)
    yield _Claims("pair", level, _counts(text, pair, len(pairs))[:, best].transpose(1, 0, 2), tokens)
    for kind, holds in text.flags.items():
        level = (~holds).astype(np.int64)
        yield _Claims(kind, level[contest.firings.row], _counts(text, level, 1)[None, :, :1])
    yield _positions(contest)
    yield _earlier(contest)
    if promoted is not None:  # it fires where the model expects what the feature promotes
        yield _alike(
            contest, "promotes", text.tokens_by_kind["expecting"], promoted[:, :_NAMED], is_expectant
        )


def _counts(text: TextProperties, values: Ints, n_values: int) -> Ints:
    """Part x value: the number of rows. One more column, which a value of -1 reads, is zero."""
    counts = np.bincount(text.part * (n_values + 1) + values, minlength=3 * (n_values + 1))
    counts = counts.reshape(3, -1)[:UNUSED]
    counts[:, -1] = 0
    return counts


def _telling(contest: _Contest, values: Ints, n_values: int, count: int) -> Ints:
    """For each feature, the values that go best with its firing, one at a time. -1 is an empty place."""
    text = contest.text
    firings = contest.firings
    firings = firings[(text.part[firings.row] == CHOOSING) & (values[firings.row] < n_values)]
    feature, value, mass = sums_by_value(firings.feature, values[firings.row], firings.value)
    rows = _counts(text, values, n_values)[CHOOSING]
    mean = np.bincount(feature, mass, firings.width) / max(1, rows.sum())
    strength = (mass - rows[value] * mean[feature]) / np.sqrt(rows[value])
    # Most pairs are one weak firing, and sorting them would take most of the time.
    strongest = np.zeros(firings.width)
    np.maximum.at(strongest, feature, strength)
    kept = strength > 0.25 * strongest[feature]
    chosen = pick(*ranked(feature[kept], strength[kept], firings.width), np.arange(count))
    return np.append(value[kept], -1)[chosen]


def _typical(contest: _Contest, by_row: Ints) -> Ints:
    """Tokens that stand for each class. The most telling ones are common, and may be at its edge."""
    text = contest.text
    firings = contest.firings
    firings = firings[(text.part[firings.row] == CHOOSING) & (by_row[firings.row] < len(text.types))]
    feature, member, mass = sums_by_value(firings.feature, by_row[firings.row], firings.value)
    mean = mass / (_counts(text, by_row, len(text.types))[CHOOSING, member] + _SHRINKAGE)
    chosen = pick(*ranked(feature, mean, firings.width), np.arange(_MEMBERS))
    types = text.exemplars(np.append(member, -1)[chosen], np.append(mean, 0)[chosen] ** 2, _NAMED)
    return np.append(text.types, -1)[types]


def _among(contest: _Contest, by_row: Ints, types: Ints, levels: Ints) -> tuple[Ints, Ints]:
    """The firings' levels and the rows' counts, if each feature's `types` are at those `levels`."""
    firings = contest.firings
    n_types = len(contest.text.types)
    n_levels = int(levels[-1]) + 1
    table = np.full((firings.width, n_types + 1), n_levels, dtype=np.int8)
    np.put_along_axis(table, types, levels.astype(np.int8), axis=1)
    table[:, -1] = n_levels
    rows = _counts(contest.text, by_row, n_types)[:, types].transpose(1, 0, 2)
    counts = np.add.reduceat(rows, np.searchsorted(levels, np.arange(n_levels)), axis=2)
    return table[firings.feature, by_row[firings.row]].astype(np.int64), counts


def _alike(contest: _Contest, kind: str, by_row: Ints, tokens: Ints, hopeful: Mask) -> _Claims:
    """Claims of the tokens whose embeddings are nearest to the mean of the named ones."""
    count = min(_ALIKE[-1], len(contest.text.types))
    types = np.full((len(tokens), count), -1)
    if (hopeful := hopeful & (tokens[:, 0] >= 0)).any():
        types[hopeful] = contest.text.likest(tokens[hopeful].astype(np.int64), count)
    level, counts = _among(contest, by_row, types, np.searchsorted(_ALIKE, np.arange(count), side="right"))
    return _Claims(kind, level, counts, tokens, _numbers(_ALIKE[: counts.shape[2]]))


def _numbers(by_level: Sequence[int]) -> Ints:
    return np.array([[(number, 0) for number in by_level]])


def _positions(contest: _Contest) -> _Claims:
    """The best stretch of positions. Its ends are among a few, which are closer together at the start."""
    text = contest.text
    ends = np.unique(np.geomspace(1, text.position.max() + 1, _POSITION_BINS).round().astype(np.int64))
    stretch = np.searchsorted(ends, text.position, side="right") - 1
    fired_in = stretch[contest.firings.row]
    mass, rows = (
        np.pad(table.cumsum(2), [(0, 0), (0, 0), (1, 0)])
        for table in (
            contest.mass(fired_in, len(ends) - 1),
            _counts(text, stretch, len(ends) - 1)[None, :, :-1],
        )
    )
    first, stop = np.triu_indices(len(ends), 1)
    counts = rows[..., stop] - rows[..., first]
    best = contest.correlations(mass[..., stop] - mass[..., first], counts)[:, CHOOSING].argmax(1)
    owner = contest.firings.feature
    level = ((fired_in < first[best][owner]) | (fired_in >= stop[best][owner])).astype(np.int64)
    numbers = np.column_stack([ends[first[best]], ends[stop[best]] - 1])[:, None]
    return _Claims("position", level, counts[0].T[best][..., None], numbers=numbers)


def _earlier(contest: _Contest) -> _Claims:
    """Claims that one token came at most so many tokens before."""
    text = contest.text
    firings = contest.firings
    on = text.tokens_by_kind["on"]
    n_types = len(text.types)
    chosen = _most_surprising_earlier(contest)
    order = np.argsort(on, kind="stable")
    occurrences = on[order] * len(text) + order
    wanted = chosen[firings.feature]
    last = order[np.maximum(0, np.searchsorted(occurrences, wanted * len(text) + firings.row) - 1)]
    distance = firings.row - last
    found = (on[last] == wanted) & (distance > 0) & (distance < text.position[firings.row])
    level = np.where(found, np.searchsorted(_WINDOWS, distance), len(_WINDOWS))

    # An occurrence is the latest for the rows up to the next one, or to the end of its sequence.
    last_row = np.append(np.flatnonzero(text.position == 1)[1:], len(text))[text.sequence] - 1
    following = np.where(np.append(on[order][1:] == on[order][:-1], False), np.roll(order, -1), len(text))
    stop = np.minimum(following, last_row[order])
    rows_so_far = np.cumsum(text.part == np.array([[CHOOSING], [HELD_OUT]]), axis=1)
    covered = np.zeros((n_types + 1, 2, len(_WINDOWS)))
    for level_of, window in enumerate(_WINDOWS):
        for part, so_far in enumerate(rows_so_far):
            rows = so_far[np.minimum(stop, order + window)] - so_far[order]
            covered[:, part, level_of] = np.bincount(on[order], rows, n_types + 1)
    tokens = np.pad(np.append(text.types, -1)[chosen][:, None], [(0, 0), (0, _NAMED - 1)], constant_values=-1)
    return _Claims("earlier", level, np.diff(covered[chosen], prepend=0), tokens, _numbers(_WINDOWS))


def _most_surprising_earlier(contest: _Contest) -> Ints:
    """For each feature, the type that most stands out before its strongest firings, or -1."""
    text = contest.text
    firings = contest.firings[text.part[contest.firings.row] == CHOOSING]
    strongest = pick(*ranked(firings.feature, firings.value, firings.width), np.arange(_STRONGEST))
    feature, place = np.nonzero(strongest >= 0)
    rows = firings.row[strongest[feature, place]]
    entry, distance = np.nonzero(np.arange(1, 17) < text.position[rows, None])
    on = text.tokens_by_kind["on"]
    feature, earlier, seen = sums_by_value(
        feature[entry], on[rows[entry] - distance - 1], 1 / np.sqrt(1 + distance)
    )
    surprise = seen * np.log(len(text) / (16 * np.bincount(on)[earlier])).clip(min=0.1)
    return np.append(earlier, -1)[pick(*ranked(feature, surprise, firings.width), np.arange(1))[:, 0]]
