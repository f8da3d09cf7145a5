"""QK terms: a pre-softmax score as a matrix of query-side against key-side components."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from graphs.schema.components import Component, kinds_of
from graphs.schema.factors import Factors, factorised
from graphs.schema.frames import Records
from graphs.schema.kinds import ERRORS, TOKEN_FEATURES, Kind
from graphs.schema.ranking import largest
from graphs.schema.softmax import Floats, attention_after, capped

if TYPE_CHECKING:
    import pandas

Versus = int | Literal["rest"] | None
HeldBy = Literal["key", "rivals", "both"]

_SHOWN = 15  # terms, in a notebook
_CELLS = 2**22  # terms x keys at a time


@dataclass(frozen=True)
class Term:
    """One entry of a term matrix. In a marginal, the side that was summed over is `None`.

    `effect` and `attention_without` are of removing it: from the key, in a contrast from the rivals too, and
    for a query marginal from every key, as steering that component would.
    """

    query: Component | None
    key: Component | None
    value: float
    effect: float | None  # on the graph's target, to first order; `None` where there is no target
    attention_without: float  # what the key would get, exactly
    held_by: HeldBy | None = None  # in a contrast, which keys have the key-side component


class Part(NamedTuple):
    """One key's own terms."""

    key: int
    weight: float  # in a contrast, 1 for the key, and for the rivals -1 in all
    columns: NDArray[np.integer]  # where its columns stand among the whole matrix's
    values: Floats


@dataclass(frozen=True, eq=False, repr=False)
class TermMatrix:
    """Why one head gave one key its score. `values` adds up to `score`, or in a contrast to `gap`.

    In a difference each term is the prompt's less its twin's, and `values` adds up to `change`. Removing a
    term then means giving it the twin's value. All that is not named as the twin's is the prompt's.
    """

    head: str
    query: int
    key: int
    queries: tuple[Component, ...]
    keys: tuple[Component, ...]
    values: Floats  # queries x keys
    # The forward pass's scores for keys 0..query, not sums of terms: before any cap, and -inf where masked.
    score_row: Floats
    attention_row: Floats
    value_norms: Floats  # the length of each key's value vector, to weight its attention by
    gradient_row: Floats | None  # the target's derivative by each of those scores
    query_effects: Floats | None  # for each of `queries`, as in its marginal's `Term`
    query_attention: Floats
    soft_cap: float | None = None
    versus: Versus = None  # in a contrast, what was subtracted
    held_by: tuple[HeldBy, ...] = ()  # in a contrast, one for each of `keys`
    _parts: tuple[Part, ...] = field(default=())  # in a contrast, the key's and then the rivals'
    twin_score_row: Floats | None = None  # in a difference
    twin_attention_row: Floats | None = None
    sink_logit: float | None = None  # the score of a learned sink, which is no key
    layer: int = field(kw_only=True)  # the head's

    def __repr__(self) -> str:
        versus = "" if self.versus is None else f" less {self.versus}"
        size = f"{len(self.queries)} x {len(self.keys)}"
        return f"<TermMatrix of head {self.head} from {self.query} to {self.key}{versus}: {size} terms>"

    @property
    def score(self) -> float:
        return float(self.score_row[self.key])

    @property
    def capped_score(self) -> float:
        """What the softmax gets: the score after the model's soft cap, if it has one."""
        return float(capped(self.score_row, self.soft_cap)[self.key])

    @property
    def softmax_row(self) -> Floats:
        """All scores that share the attention: `score_row`, and after it that of any learned sink."""
        return self.score_row if self.sink_logit is None else np.append(self.score_row, self.sink_logit)

    @property
    def attention(self) -> float:
        return float(self.attention_row[self.key])

    @property
    def sink_gap(self) -> float | None:
        """The score less that of the sink, which takes most of the spare attention if it is in the window."""
        sink = float(self.score_row[0]) if self.sink_logit is None else self.sink_logit
        return self.score - sink if np.isfinite(sink) else None

    @property
    def gap(self) -> float | None:
        """In a contrast, the score less the rival's."""
        return float(sum(p.weight * self.score_row[p.key] for p in self._parts)) if self._parts else None

    @property
    def change(self) -> float | None:
        """In a difference, the score or the gap less the twin's, with the rivals weighted as here."""
        if (twin := self.twin_score_row) is None:
            return None
        weights = [(part.key, part.weight) for part in self._parts] or [(self.key, 1.0)]
        return float(sum(weight * (self.score_row[key] - twin[key]) for key, weight in weights))

    @property
    def twin_attention(self) -> float | None:
        return None if self.twin_attention_row is None else float(self.twin_attention_row[self.key])

    def marginal(self, side: Literal["query", "key"]) -> Floats:
        """Each component of one side against the whole of the other, in the order of `queries` or `keys`."""
        if side not in ("query", "key"):
            raise ValueError(f"a term matrix has no {side!r} marginal: choose query or key")
        return self.values.sum(axis=1 if side == "query" else 0)

    def terms(
        self,
        top: int | None = None,
        *,
        marginal: Literal["query", "key"] | None = None,
        features_only: bool = False,
    ) -> Records[Term]:
        """The terms, or one side's marginals, largest in size first.

        `features_only` leaves out those that name a bias, an error, the sink, a rest or a skip term.
        """
        rows, columns = (
            [not features_only or c.is_feature_or_embedding for c in side]
            for side in (self.queries, self.keys)
        )
        values = self.values.ravel() if marginal is None else self.marginal(marginal)
        listed = np.flatnonzero(
            (rows if marginal == "query" else columns) if marginal else np.outer(rows, columns)
        )
        order = listed[largest(values[listed], top)]
        if marginal == "query" and self.twin_score_row is None:
            effects = [None] * len(values) if self.query_effects is None else self.query_effects.tolist()
            without = self.query_attention.tolist()
            found = (Term(self.queries[i], None, float(values[i]), effects[i], without[i]) for i in order)
            return Records(found, Term)
        n_pieces = 1 + len(order) * len(self._parts) // _CELLS
        pieces = (self._records(values, cells, marginal) for cells in np.array_split(order, n_pieces))
        return Records((term for piece in pieces for term in piece), Term)

    def to_pandas(self) -> "pandas.DataFrame":
        """Every term as a row, largest in size first."""
        return self.terms().to_pandas()

    def _repr_html_(self) -> str:
        facts = f"Head {self.head} from {self.query} to {self.key}: attention {self.attention:.3f}"
        total = f"score {self.score:.4g}" if self.gap is None else f"gap {self.gap:.4g} against {self.versus}"
        total += "" if self.change is None else f", which is {self.change:+.4g} from the twin's"
        table = self.terms(_SHOWN)._repr_html_()
        return f"<p>{facts}, {total}. The largest of {self.values.size:,} terms:</p>{table}"

    def factors(self, share: float = 0.9, *, features_only: bool = False) -> Factors:
        """The fewest query group x key group products that explain `share` of the sum of squared terms."""
        return factorised(self.queries, self.keys, self.values, share, features_only)

    def shares(self) -> dict[str, float]:
        """How the terms' absolute sizes divide, under the names of `sums`."""
        sizes = np.abs(self.values)
        total = sizes.sum() or 1.0
        return {name: float(sizes[cells].sum() / total) for name, cells in self._sorts().items()}

    def sums(self) -> dict[str, float]:
        """The terms added up by the first of `error`, `sink` and `bias` that each has, or else as `features`.

        Where there are `token_features`, the terms between two of those are given apart.
        """
        return {name: float(self.values[cells].sum()) for name, cells in self._sorts().items()}

    def _sorts(self) -> dict[str, NDArray[np.bool_]]:
        rows, columns = kinds_of(self.queries), kinds_of(self.keys)
        left = np.ones(self.values.shape, dtype=bool)
        found = {}
        for sort, kinds in {"error": ERRORS, "sink": [Kind.SINK], "bias": [Kind.BIAS, Kind.DISTANCE]}.items():
            found[sort] = left & np.logical_or.outer(np.isin(rows, kinds), np.isin(columns, kinds))
            left &= ~found[sort]
        measured = [np.isin(side, TOKEN_FEATURES) for side in (rows, columns)]
        if measured[0].any() or measured[1].any():
            found["token_features"] = np.outer(*measured)
            left &= ~found["token_features"]
        return {**found, "features": left}  # in layer 0, the embeddings

    def _records(
        self, values: Floats, cells: NDArray[np.intp], marginal: Literal["query", "key"] | None
    ) -> list[Term]:
        parts = self._parts or (Part(self.key, 1.0, np.arange(len(self.keys)), self.values),)
        rows, columns = np.divmod(cells, 1 if marginal == "query" else len(self.keys))
        removed = np.zeros((len(cells), len(parts)))
        keys = [part.key for part in parts]
        for i, part in enumerate(parts):
            if marginal == "query":
                removed[:, i] = part.values.sum(1)[rows]
                continue
            place = np.full(len(self.keys), -1)  # of each column among the part's
            place[part.columns] = np.arange(len(part.columns))
            terms = part.values.sum(0, keepdims=True) if marginal else part.values
            removed[:, i] = terms[rows, place[columns]] * (place[columns] >= 0)
        attention = attention_after(self.softmax_row, self.soft_cap, keys, -removed)[:, 0]
        gradients = self.gradient_row
        effects = [None] * len(cells) if gradients is None else (removed @ gradients[keys]).tolist()
        queries = [None] if marginal == "key" else self.queries
        key_side = [None] if marginal == "query" else self.keys
        held_by = self.held_by if self.held_by and marginal != "query" else (None,) * len(key_side)
        return [
            Term(queries[i], key_side[j], value, effect, without, held_by[j])
            for i, j, value, effect, without in zip(
                rows, columns, values[cells].tolist(), effects, attention.tolist(), strict=True
            )
        ]
