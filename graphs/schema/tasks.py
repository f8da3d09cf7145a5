"""What a study of one behaviour over many prompts found. docs/method.md defines each figure.

A *place* is a position that is matched between prompts: a role's name, `last`, or a count from the end.
A *unit* is a head, an MLP or a feature, whatever its position is.
A standard error is over prompts. It is `None` for one prompt alone, and in the file of an earlier release.
"""

import re
from dataclasses import dataclass, field, fields
from typing import Any, Literal

from graphs.schema.kinds import Kind
from graphs.schema.metrics import Metric
from graphs.schema.names import NodeName
from graphs.schema.wiring import HeadSide

Baseline = Literal["twin", "mean"]
BasisName = Literal["writes", "features"]
METRIC = "metric"  # the name of the mean graph's output


class TaskWarning(UserWarning):
    """One of a result's own `warnings`."""


@dataclass(frozen=True)
class TaskMetric:
    """Whether the model does the task. The means are over all prompts."""

    description: str  # of the example prompt's metric
    prompt: float
    twin: float  # on the twins, or on the task's mean residual
    prompts: int
    right: int  # the prompts on which `rule` holds
    rule: str
    likeliest: int | None  # the prompts whose likeliest token is a target, unless the metric is a function


@dataclass(frozen=True)
class PromptResult:
    line: int
    prompt: float  # its metric
    twin: float
    right: bool
    held_out: bool


@dataclass(frozen=True)
class TaskUnit:
    """What a row's name and label stand for, and the page's shorter words for it."""

    kind: str  # as a node's
    layer: int
    index: int  # the number of a head, a feature or a class; otherwise -1
    unmarked: str  # its label without the mark of an automatic one
    caption: str

    @property
    def node(self) -> NodeName:
        return NodeName(Kind[self.kind.upper()], self.layer, index=self.index)


@dataclass(frozen=True)
class MeanHeadEffect:
    head: str
    effect: float
    spread: float  # the standard deviation over prompts
    agreement: float  # the share of prompts on which it has the mean's sign
    place: str  # where most of it is
    patched: float | None  # the real fall in the metric with this head alone patched, if that was run
    roles: list[str]  # what it clearly does on repeated random tokens, if anything
    layer: int
    number: int  # the head's, in its layer
    standard_error: float | None = None
    patched_standard_error: float | None = None


@dataclass(frozen=True)
class MeanEffect:
    """Of an MLP, of a feature, or of a layer's error."""

    name: str
    label: str
    effect: float
    spread: float
    unit: TaskUnit
    standard_error: float | None = None
    place: str | None = None  # where most of an MLP's effect is


@dataclass(frozen=True)
class Place:
    name: str
    label: str  # its name, with the commonest tokens there
    meaning: str  # empty for a role that the user named
    prompts: int  # that have it
    from_end: float  # its mean position, counted from the end
    tokens: str  # the commonest there, as its label shows them

    @property
    def commonest(self) -> str:
        """The first of those, in its quotes."""
        return match[0] if (match := re.match(r'"(\\.|[^"])*"', self.tokens)) else ""


@dataclass(frozen=True)
class MeanLook:
    key: str  # a place
    prompts: int  # that have both it and the query's place
    attention: float  # these two are means over those
    twin_attention: float
    effect: float  # of the change in what the head takes from there
    standard_error: float | None = None


@dataclass(frozen=True)
class MeanWriter:
    name: str
    label: str
    place: str  # where it writes most of this
    effect: float
    unit: TaskUnit
    standard_error: float | None = None


@dataclass(frozen=True)
class Route:
    """The part of a head's effect that comes from the change in one of its inputs."""

    side: HeadSide
    effect: float
    writers: list[MeanWriter]  # the largest parts of that
    standard_error: float | None = None


@dataclass(frozen=True)
class RecurringTerm:
    """A query x key pair that is often among the strongest for a head's key over the other keys."""

    query: str  # units
    key: str
    query_label: str
    key_label: str
    share: float  # of the prompts, in which it is among the strongest
    mean: float  # its term in those
    on_rivals: bool  # it mostly works by lowering the other keys
    # If both sides stand for tokens: the share of those prompts where it is one token.
    same_token: float | None
    in_words: str
    readable: bool  # both labels say what their units stand for
    query_unit: TaskUnit
    key_unit: TaskUnit


@dataclass(frozen=True)
class MeanMarginal:
    name: str
    label: str
    value: float
    unit: TaskUnit


@dataclass(frozen=True)
class RecurringTerms:
    basis: BasisName
    prompts: int  # that have both places, and some other key
    gap: float  # the mean lead of the key over the others, which each prompt's terms add up to
    error: float  # the mean sum of the terms with an error
    pairs: list[RecurringTerm]
    queries: list[MeanMarginal]  # the units that add most to the gap, each against the whole other side
    keys: list[MeanMarginal]


@dataclass(frozen=True)
class LeadingHead:
    """Where a leading head looks, what changes its output, and why it looks there."""

    head: str
    effect: float
    patched: float
    query: str  # the place with most of its effect
    key: str  # the place that it takes most of that from
    looks: list[MeanLook]
    routes: list[Route]
    unrouted: float  # what the routes leave of `effect`. Against twins it is only rounding
    terms: list[RecurringTerms]  # by features, if there are any, and then by writers
    in_short: list[str]  # sentences


@dataclass(frozen=True)
class MeanNode:
    name: str  # a unit at a place, such as L9:h9@last
    label: str
    basis: BasisName
    depth: int
    place: str
    effect: float
    unlisted: float  # the part of `effect` that its listed edges do not give
    unit: TaskUnit
    standard_error: float | None = None


@dataclass(frozen=True)
class MeanEdge:
    source: str
    target: str  # a node, or `metric`
    basis: BasisName
    through: str  # query, key, value, MLP or residual; between features, the head that carries most of it
    weight: float
    standard_error: float | None = None


@dataclass(frozen=True)
class HeadsKept:
    """A point of the faithfulness curve. `value` is `None` if prompts and twins have the same metric."""

    heads: int
    value: float | None
    error: float | None  # its standard error
    random: float | None = None  # the faithfulness of as many random heads
    random_error: float | None = None


@dataclass(frozen=True)
class FeaturesKept:
    features: int
    value: float | None  # with the errors left as the run computes them
    error: float | None
    alone: float | None  # with the errors taken from the twin too
    alone_error: float | None
    random: float | None = None  # these four are the same for as many random ones of the ranked features
    random_error: float | None = None
    random_alone: float | None = None
    random_alone_error: float | None = None


@dataclass(frozen=True)
class EdgesKept:
    edges: int
    value: float | None
    error: float | None
    unrefined: float | None  # that of as many edges, as the gradients rank them
    unrefined_error: float | None
    random: float | None
    random_error: float | None


@dataclass(frozen=True)
class EdgeRanking:
    """Every edge of the model. The lists are in the order of its `Wiring`."""

    is_refined: bool
    d_model: int
    scores: list[float]  # their sizes rank the edges, and their signs are the effects'
    effects: list[float]  # by gradients
    standard_errors: list[float]  # of those; empty if one prompt ranked them


@dataclass(frozen=True)
class TaskRow:
    """A prompt as it was run, so that more can be asked of the task later."""

    line: int
    token_ids: list[int]  # with any tokens of its answer that are fed
    twin: list[int]
    metric: Metric
    places: list[str]  # one for each token
    held_out: bool
    rival: "TaskRow | None"  # the same prompt with the other answer, if that has to be fed too


@dataclass(frozen=True)
class NamedCircuit:
    """The faithfulness of heads and MLPs, of edges, or of features, that the user named."""

    members: list[str]
    value: float | None
    error: float | None
    alone: float | None  # as in `FeaturesKept`
    alone_error: float | None = None

    @property
    def unit(self) -> str:
        """That of the curve that it belongs on."""
        return "features" if self.alone is not None else "edges" if "->" in self.members[0] else "heads"


@dataclass(frozen=True)
class TaskResult:
    metric: TaskMetric
    baseline: Baseline
    steps: int  # the most over which a prompt's gradients were integrated; 0 for each prompt's own
    chosen_on: int  # the prompts that effects are the means of
    held_out: int  # the prompts that faithfulness is measured on
    change: float  # the mean of the metric less the twin's, on the first of those
    embedding_effect: float  # that of the changed tokens, which is the estimate of `change`
    heads: list[MeanHeadEffect]  # every head, the leading ones first and by the size of `patched`
    mlps: list[MeanEffect]
    features: list[MeanEffect]  # the largest
    errors: list[MeanEffect]  # one for each layer with features
    accounts: list[LeadingHead]  # of the leading heads
    places: list[Place]
    nodes: list[MeanNode]  # the mean graph
    edges: list[MeanEdge]
    faithfulness: list[HeadsKept]
    feature_faithfulness: list[FeaturesKept]
    all_features: float | None  # the faithfulness of every feature, ranked or not, with no errors
    kept: float | None  # the faithfulness of the last of `circuits`
    circuits: list[NamedCircuit]
    prompts: list[PromptResult]
    skipped: dict[int, str]  # by line, why a row could not be used
    unit: str  # what a line is in this task's file: a line, a record or an item
    example_line: int  # of the prompt whose graph is in the same file
    warnings: list[str]
    request: str  # a hash of the prompts, the settings, the model and the dictionaries
    embedding_place: str | None = None  # where most of `embedding_effect` is
    asked_steps: int | None = None  # `None` if steps were added until each sum closed
    all_features_error: float | None = None
    edge_faithfulness: list[EdgesKept] = field(default_factory=list)
    # By the figures of that curve: the area between each and 1, from 0.1% to all of the edges.
    edge_areas: dict[str, float] = field(default_factory=dict)
    edge_ranking: EdgeRanking | None = None
    rows: list[TaskRow] = field(default_factory=list)


def printed(task: TaskResult) -> dict[str, Any]:
    """A task's fields, without its prompts' tokens and the score of every edge, which are the bulk of it."""
    return {entry.name: getattr(task, entry.name) for entry in fields(TaskResult) if entry.name not in _BULK}


_BULK = ("edge_ranking", "rows")
