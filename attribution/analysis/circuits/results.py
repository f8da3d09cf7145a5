"""What the analyses of circuits return."""

from dataclasses import dataclass

from graphs import TokenValue
from graphs.schema.frames import ShownAsTables


@dataclass(frozen=True)
class HeadScores:
    head: str
    induction: float  # this and the next two are mean attention on repeated random tokens
    previous_token: float
    duplicate_token: float
    copying: float  # this and the next two are the positivity of eigenvalues, from -1 to 1
    matching: float
    composed_matching: float | None  # with keys read through `composed_with`
    composed_with: str | None  # of the earlier layers' heads, the one that attends most to the previous token
    roles: list[str]


@dataclass(frozen=True)
class Composition:
    source: str
    target: str
    score: float  # less that of random heads
    layers: list[int]  # the source's and the target's
    numbers: list[int]  # theirs, in those layers


@dataclass(frozen=True)
class Bigram:
    first: str
    second: str
    first_id: int
    second_id: int
    logit: float  # the direct path's entry: without biases, and less the mean logit
    probability: float  # that the model would give with no blocks and no position embedding


@dataclass(frozen=True)
class SkipTrigrams:
    """The head raises every `out` at every `destination`: it cannot tie one to the other."""

    source: str
    source_id: int
    destinations: list[TokenValue]  # by their score for the source, less their mean score over all tokens
    outs: list[TokenValue]  # by what it adds to their logits, less the mean, before later norms' denominators


@dataclass(frozen=True)
class HeadPath:
    heads: list[str]  # in the order in which it passes them
    value: float


@dataclass(frozen=True)
class LogitPaths(ShownAsTables):
    """All that follows `logit` adds up to it. The first four are paths from the embeddings through no MLP."""

    token: str
    against: str | None
    position: int
    logit: float  # before any soft cap, less the mean or `against`'s
    direct: float
    heads: list[HeadPath]
    virtual_heads: list[HeadPath]
    longer: float  # through three heads or more
    mlps: float  # from an MLP's output, through any heads
    biases: float


@dataclass(frozen=True)
class ScoreTerm:
    query: str  # embedding, a head such as 0.3, mlp:0 or bias
    key: str
    value: float


@dataclass(frozen=True)
class ScorePaths(ShownAsTables):
    head: str
    query: int
    key: int
    score: float  # the forward pass's, before any soft cap
    attention: float
    composition: dict[str, float]  # the terms summed by the sides that are a head's output: none, q, k and qk
    terms: list[ScoreTerm]


@dataclass(frozen=True)
class OrderLosses(ShownAsTables):
    """Mean next-token losses, in nats."""

    tokens: int
    uniform: float
    by_order: list[float]  # with the paths through at most 0, 1, ... heads
    loss: float  # with all paths, which is the model's own
