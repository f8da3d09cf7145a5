"""QK terms: a pre-softmax score as a matrix of query-side against key-side components."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from graphs.names import Extent, Kind, NodeName, Triple

Versus = int | Literal["rest"] | None
HeldBy = Literal["key", "rivals", "both"]


@dataclass(frozen=True)
class Component:
    """A row or a column of a term matrix."""

    name: str
    label: str
    activation: float  # 1 for all but features

    @property
    def kind(self) -> str:
        return NodeName.parse(self.name).kind.word


@dataclass(frozen=True)
class Term:
    """One entry of a term matrix. In a marginal, the side that was summed over is `None`."""

    query: Component | None
    key: Component | None
    value: float
    held_by: HeldBy | None = None  # in a contrast, which keys have the key-side component


@dataclass(frozen=True, eq=False)
class TermMatrix:
    """Why one head gave one key its score. `values` adds up to `score`, or in a contrast to `gap`."""

    head: str
    query: int
    key: int
    queries: tuple[Component, ...]
    keys: tuple[Component, ...]
    values: NDArray[np.float64]  # queries x keys
    # The forward pass's scores for keys 0..query, not sums of terms: before any cap, and -inf where masked.
    score_row: NDArray[np.float64]
    attention_row: NDArray[np.float64]
    soft_cap: float | None = None
    versus: Versus = None  # in a contrast, what was subtracted
    held_by: tuple[HeldBy, ...] = ()  # in a contrast, one for each of `keys`

    @property
    def score(self) -> float:
        return float(self.score_row[self.key])

    @property
    def capped_score(self) -> float:
        """What the softmax gets: the score after the model's soft cap, if it has one."""
        return float(_capped(self.score_row[self.key], self.soft_cap))

    @property
    def attention(self) -> float:
        return float(self.attention_row[self.key])

    @property
    def sink_gap(self) -> float | None:
        """The score less that of the sink, which takes most of the spare attention if it is in the window."""
        return self.score - float(self.score_row[0]) if np.isfinite(self.score_row[0]) else None

    @property
    def gap(self) -> float | None:
        """In a contrast, the score less the rival's."""
        if self.versus is None:
            return None
        rivals, weights = _rivals(self, self.versus)
        return self.score - float(weights @ self.score_row[rivals])

    def marginal(self, side: Literal["query", "key"]) -> NDArray[np.float64]:
        """Each component of one side against the whole of the other, in the order of `queries` or `keys`."""
        if side not in ("query", "key"):
            raise ValueError(f"a term matrix has no {side!r} marginal: choose query or key")
        return self.values.sum(axis=1 if side == "query" else 0)

    def terms(self, top: int | None = None, *, marginal: Literal["query", "key"] | None = None) -> list[Term]:
        """The terms, or one side's marginals, largest in size first."""
        values = self.values.ravel() if marginal is None else self.marginal(marginal)
        order = largest(values, top)
        if marginal == "query":
            return [Term(self.queries[i], None, float(values[i])) for i in order]
        width = len(self.keys)
        held_by = self.held_by or (None,) * width
        if marginal == "key":
            return [Term(None, self.keys[i], float(values[i]), held_by[i]) for i in order]
        return [
            Term(self.queries[i // width], self.keys[i % width], float(values[i]), held_by[i % width])
            for i in order
        ]

    def shares(self) -> dict[str, float]:
        """How the terms' absolute sizes divide. A term counts under the first of these that it has."""
        rows, columns = (np.array([c.kind for c in side]) for side in (self.queries, self.keys))
        sizes, shares = np.abs(self.values), {}
        total = sizes.sum() or 1.0
        for kind in (Kind.ERROR, Kind.SINK, Kind.BIAS):
            has_it = (rows == kind.word)[:, None] | (columns == kind.word)
            shares[kind.word] = float(sizes[has_it].sum() / total)
            sizes[has_it] = 0
        return {**shares, "features": float(sizes.sum() / total)}  # in layer 0, the embeddings


def _capped(scores: NDArray[np.float64], cap: float | None) -> NDArray[np.float64]:
    return scores if cap is None else cap * np.tanh(scores / cap)


def softmax(scores: NDArray[np.float64], cap: float | None) -> NDArray[np.float64]:
    """Attention from scores as a matrix holds them, along the last axis."""
    capped = np.where(np.isfinite(scores), _capped(scores, cap), -np.inf)
    weights = np.exp(capped - capped.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def largest(values: NDArray[np.floating], top: int | None) -> NDArray[np.intp]:
    """The indices of the `top` values of largest size, or of all."""
    if top is not None and top < 0:
        raise ValueError(f"top is {top}: ask for zero or more rows")
    return np.argsort(-np.abs(values), kind="stable")[:top]


def select_terms(
    extent: Extent, find: Callable[[Triple], TermMatrix], head: str, query: int, key: int, versus: Versus
) -> TermMatrix:
    """The matrix or the contrast that a user asked for, from whatever can `find` single matrices."""
    triple = extent.triple(head, query, key)
    if versus is None:
        return find(triple)
    if isinstance(versus, str):
        if versus != "rest":
            raise ValueError(f"versus is {versus!r}: give a position, or 'rest'")
        if not set(extent.keys(triple.head.layer, triple.query)) - {0, triple.key}:
            raise ValueError(f"query {triple.query} sees no other key but the sink: use 0 in place of rest")
    elif (versus := extent.triple(head, query, versus).key) == triple.key:
        raise ValueError(f"key {triple.key} cannot be its own rival: choose another position, or 'rest'")
    matrix = find(triple)
    rivals, weights = _rivals(matrix, versus)
    others = [find(triple._replace(key=rival)) for rival in rivals]
    return replace(_contrast(matrix, others, weights), versus=versus)


def _rivals(matrix: TermMatrix, versus: int | str) -> tuple[list[int], NDArray[np.float64]]:
    """The rival keys and their weights. The rest are weighted by the softmax among themselves."""
    if isinstance(versus, int):
        return [versus], np.ones(1)
    rivals = [
        key for key in np.flatnonzero(np.isfinite(matrix.score_row)).tolist() if key not in (0, matrix.key)
    ]
    return rivals, softmax(matrix.score_row[rivals], matrix.soft_cap)


def _contrast(matrix: TermMatrix, rivals: Sequence[TermMatrix], weights: NDArray[np.float64]) -> TermMatrix:
    """Columns are matched by feature or token. One that the key lacks is named at the weightiest rival."""
    components: dict[tuple[NodeName, str], Component] = {}
    columns: dict[tuple[NodeName, str], NDArray[np.float64]] = {}
    held_by: dict[tuple[NodeName, str], HeldBy] = {}
    subtracted = sorted(zip(-weights, rivals, strict=True), key=lambda pair: pair[0])
    for weight, part in [(1.0, matrix), *subtracted]:
        holder: HeldBy = "key" if part is matrix else "rivals"
        for component, column in zip(part.keys, part.values.T, strict=True):
            # Only its label tells one token's embedding from another's.
            identity = replace(NodeName.parse(component.name), position=-1), component.label
            components.setdefault(identity, component)
            columns[identity] = columns.get(identity, 0.0) + weight * column
            held_by[identity] = holder if held_by.get(identity, holder) == holder else "both"
    values = np.stack(list(columns.values()), axis=1)
    return replace(matrix, keys=tuple(components.values()), values=values, held_by=tuple(held_by.values()))
