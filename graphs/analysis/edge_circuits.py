"""Reading a task's ranking of edges: its circuits, and any one edge."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from graphs.schema.frames import Records
from graphs.schema.names import Extent
from graphs.schema.tasks import TaskResult
from graphs.schema.wiring import HeadSide, Wiring, end_name

FAITHFUL = 0.8  # the least that a task's own circuit holds
_UNJUDGED_SHARE = 0.002  # of the edges, for a circuit that no held-out prompts have judged


@dataclass(frozen=True)
class CircuitEdge:
    name: str  # such as 8.6->9.9<q>
    source: str
    receiver: str
    side: HeadSide | None
    rank: int  # from 1
    score: float  # its size gives the rank
    effect: float  # by gradients
    standard_error: float | None


def by_score(scores: Sequence[float]) -> NDArray[np.integer]:
    """The edges' numbers, with the largest score first."""
    return np.argsort(-np.abs(scores), kind="stable")


class RankedEdges:
    def __init__(self, task: TaskResult, extent: Extent) -> None:
        if task.edge_ranking is None:
            raise ValueError(
                "this task's edges have not been ranked: run it again with --edges, which adds them"
            )
        self._curve = task.edge_faithfulness
        self.ranking = task.edge_ranking
        self.wiring = Wiring.of(extent)
        if not len(self.ranking.scores) == len(self.ranking.effects) == len(self.wiring):
            raise ValueError("the task's edges are not those of its model: restore its file, or run it again")
        self.order = by_score(self.ranking.scores)

    @property
    def circuit_size(self) -> int:
        """The fewest on the curve that are faithful."""
        sizes = (point.edges for point in self._curve if point.edges and (point.value or 0) >= FAITHFUL)
        return next(sizes, max(1, int(_UNJUDGED_SHARE * len(self.order))))

    def records(self, numbers: Iterable[int]) -> Records[CircuitEdge]:
        ranking = self.ranking
        wires = ((int(number), self.wiring[int(number)]) for number in numbers)
        found = (
            CircuitEdge(
                str(wire),
                end_name(wire.source),
                end_name(wire.receiver),
                wire.side,
                int(self._ranks[number]),
                ranking.scores[number],
                ranking.effects[number],
                ranking.standard_errors[number] if ranking.standard_errors else None,
            )
            for number, wire in wires
        )
        return Records(found, CircuitEdge)

    @cached_property
    def _ranks(self) -> NDArray[np.integer]:
        return 1 + np.argsort(self.order)
