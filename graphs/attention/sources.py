"""Where term matrices come from: a graph's file, or the model."""

from collections.abc import Sequence
from functools import cached_property
from itertools import combinations
from typing import Protocol

import numpy as np

from graphs.attention.softmax import Floats
from graphs.names import Triple
from graphs.tables import GraphData
from graphs.terms import TermMatrix


class NotStoredError(LookupError):
    """The graph's file does not hold these QK terms. `Tracer`'s method of the same name computes them."""


class TermSource(Protocol):
    def matrix(self, triple: Triple) -> TermMatrix: ...

    def similarity(self, triples: Sequence[Triple]) -> Floats:
        """Triple x triple: how alike their terms are, as a cosine."""

    def rival_keys(self, triple: Triple, top: int) -> list[int]:
        """Keys that the `top` strongest inhibitory terms are on, as far as they can be found here."""


class StoredTerms:
    def __init__(self, data: GraphData) -> None:
        self._data = data

    def matrix(self, triple: Triple) -> TermMatrix:
        if triple not in self._data.matrices:
            raise NotStoredError(
                f"the terms of head {triple.head} from {triple.query} to {triple.key} are not stored: "
                "compute them with Tracer.for_graph(graph).qk(graph, ...)"
            )
        return self._data.matrices[triple]

    def similarity(self, triples: Sequence[Triple]) -> Floats:
        result = np.eye(len(triples))
        for (i, first), (j, second) in combinations(enumerate(triples), 2):
            if (pair := frozenset((first, second))) not in self._cosines:
                raise NotStoredError(
                    f"how alike heads {first.head} and {second.head} are is not stored: compute it with "
                    "Tracer.for_graph(graph).together(graph, ...)"
                )
            result[i, j] = result[j, i] = self._cosines[pair]
        return result

    def rival_keys(self, triple: Triple, top: int) -> list[int]:
        return [
            own.key for own in self._data.matrices if own[:2] == triple[:2] and own.key not in (0, triple.key)
        ]

    @cached_property
    def _cosines(self) -> dict[frozenset[Triple], float]:
        triples, table = list(self._data.matrices), self._data.term_likenesses
        rows = zip(table.first, table.second, table.cosine.tolist(), strict=True)
        return {frozenset((triples[i], triples[j])): cosine for i, j, cosine in rows}
