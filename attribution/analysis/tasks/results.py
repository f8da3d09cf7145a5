"""What the later questions about a task return. Nothing here imports torch."""

from dataclasses import dataclass

from attribution.inputs.targets import Direction
from graphs.analysis.edge_circuits import CircuitEdge
from graphs.schema.frames import Records, ShownAsTables
from graphs.schema.why import Findings


@dataclass(frozen=True)
class Mean:
    value: float | None  # `None` for a share of nothing
    error: float | None  # its standard error over prompts


@dataclass(frozen=True)
class EdgeTerm:
    """An edge's source against one source of the head's other side, in the key's lead over its rivals."""

    other: (
        str  # a place, or `positions`, `bias`, or `rest` for the tokens of a long prompt that are not listed
    )
    label: str
    term: Mean
    change: Mean  # what it loses when the edge alone carries the baseline's value
    on_rivals: bool  # that change is mostly in the other keys' scores


@dataclass(frozen=True)
class EdgeTerms:
    query: str  # places
    key: str
    prompts: int
    lead: Mean
    term: Mean  # these two are the sums over the other side
    change: Mean
    terms: list[EdgeTerm]  # by the size of `change`


@dataclass(frozen=True)
class OpenedEdge:
    """One edge of a task. Only one into a query or a key has `terms` and `tests`."""

    name: str
    patched: Mean  # the real fall in the metric, over all prompts, with this edge alone from the baseline
    ranked: CircuitEdge | None  # if the task's edges have been ranked
    terms: EdgeTerms | None
    tests: Findings | None  # of the head's look in one prompt. Its first head has the rules and their check


@dataclass(frozen=True)
class RankHeld:
    """What the first so many pairs of directions do on held-out prompts."""

    rank: int
    share: Mean  # of the key's lead, that the terms between them hold
    query_swapped: Mean  # the attention to the key, with that subspace of the query from the baseline
    key_swapped: Mean
    random_query_swapped: Mean  # the same for a random subspace of what the head reads
    random_key_swapped: Mean


@dataclass(frozen=True)
class HeadSubspace(ShownAsTables):
    """Get one from `Tracer.subspace`. The directions are rows of unit length, with the leading pair first."""

    head: str
    query: str  # places
    key: str
    versus: list[str]  # the rivals' places. With none they are all other keys
    found_on: int  # prompts
    held_out: int
    singular_values: list[float]  # each as a share of the sum of all
    lead: Mean  # all that follows is on the held-out prompts
    attention: Mean
    query_swapped: Mean  # with all of the query from the baseline
    key_swapped: Mean
    ranks: Records[RankHeld]
    query_directions: Direction
    key_directions: Direction
