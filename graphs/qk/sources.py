"""Where term matrices come from: a graph's file, or the model."""

from collections.abc import Sequence
from functools import cached_property
from itertools import combinations
from typing import Literal, Protocol, get_args

import numpy as np

from graphs.schema.names import Triple
from graphs.schema.softmax import Floats
from graphs.schema.tables import GraphData
from graphs.schema.terms import TermMatrix

# "features", "writes" or "sources", or one for each side, as in "writes,features". None is the graph's own.
QKBasis = str | None
BASES = ("features", "writes", "sources")
Whose = Literal["difference", "prompt", "twin"]


def whose_terms(of: Whose | None, has_twin: bool) -> Whose:
    """Checks the choice. By default a prompt's terms are less its twin's, if it has one."""
    if of not in (None, *get_args(Whose)):
        raise ValueError(f"the terms cannot be of {of!r}: choose one of {', '.join(get_args(Whose))}")
    if not has_twin and of not in (None, "prompt"):
        raise ValueError(f"there are no terms of the {of} without a twin: trace with a counterfactual")
    return of or ("difference" if has_twin else "prompt")


def side_bases(basis: QKBasis, traced: str) -> tuple[str, str]:
    """The bases of the query side and of the key side, for a prompt that was `traced` in that basis."""
    if not isinstance(basis, str | None):
        raise NotStoredError("no file holds terms along a direction: compute them with Tracer.qk(graph, ...)")
    words = [word.strip() for word in (traced if basis is None else basis).split(",")]
    if len(words) > 2 or not set(words) <= set(BASES):
        raise ValueError(
            f"the basis is {basis!r}: choose features, writes or sources, or one for each side as in "
            "writes,features"
        )
    if "features" in words and traced != "features":
        raise ValueError("there are no features without dictionaries: choose the basis writes or sources")
    return words[0], words[-1]


def basis_name(basis: QKBasis, traced: str) -> str:
    """Its one spelling, under which a graph stores terms."""
    return ",".join(dict.fromkeys(side_bases(basis, traced)))


class NotStoredError(LookupError):
    """The graph's file does not hold these QK terms. `Tracer`'s method of the same name computes them."""


class MatrixSource(Protocol):
    def matrix(self, triple: Triple) -> TermMatrix: ...

    def matrices(self, triples: Sequence[Triple]) -> list[TermMatrix]:
        """Several matrices at once, which a source that computes them does faster."""


class TermSource(MatrixSource, Protocol):
    def similarity(self, triples: Sequence[Triple]) -> Floats:
        """Triple x triple: how alike their terms are, as a cosine."""

    def rival_keys(self, triple: Triple, top: int) -> list[int]:
        """Keys that the `top` strongest inhibitory terms are on, as far as they can be found here."""


class StoredTerms:
    def __init__(self, data: GraphData, basis: QKBasis = None, of_twin: bool = False) -> None:
        self._data = data
        name = basis_name(basis, data.provenance.basis)
        self._matrices = data.matrices_in(name, "twin" if of_twin else "prompt")

    def matrix(self, triple: Triple) -> TermMatrix:
        if triple not in self._matrices:
            raise NotStoredError(
                f"the terms of head {triple.head} from {triple.query} to {triple.key} are not stored: "
                "compute them with Tracer.for_graph(graph).qk(graph, ...)"
            )
        return self._matrices[triple]

    def matrices(self, triples: Sequence[Triple]) -> list[TermMatrix]:
        return list(map(self.matrix, triples))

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
            other.key
            for other in self._matrices
            if other[:2] == triple[:2] and other.key not in (0, triple.key)
        ]

    @cached_property
    def _cosines(self) -> dict[frozenset[Triple], float]:
        triples = list(self._data.matrices)
        table = self._data.term_cosines
        rows = zip(table.first, table.second, table.cosine.tolist(), strict=True)
        return {frozenset((triples[i], triples[j])): cosine for i, j, cosine in rows}
