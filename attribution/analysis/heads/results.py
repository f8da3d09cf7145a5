"""What the studies of one head return."""

from dataclasses import dataclass

from graphs.schema.frames import ShownAsTables

PAIRS_A_LOOK = 5  # the largest terms of one look, which are the ones that count as recurring


@dataclass(frozen=True)
class TermByDistance:
    query: str  # the components' names
    key: str
    query_label: str
    key_label: str
    value: float  # at the distance that they have in the prompt
    values: list[float]  # at each distance from 0 up
    content: float  # mean(values)^2 / mean(values^2): 1 if distance does not matter, 0 if only distance does


@dataclass(frozen=True)
class DistanceProfile(ShownAsTables):
    """A score's terms if the same query and key stood at other distances."""

    head: str
    query: int
    key: int
    scores: list[float]  # at each distance from 0 up, before any soft cap
    terms: list[TermByDistance]


@dataclass(frozen=True)
class Partner:
    feature: str
    label: str
    value: float  # the pair's term for activations of 1 and norm denominators of 1


@dataclass(frozen=True)
class Partners(ShownAsTables):
    head: str
    feature: str
    label: str
    side: str  # that `feature` is on
    distance: int | None  # from key to query, in a rotary model
    sought: list[Partner]
    avoided: list[Partner]


@dataclass(frozen=True)
class RecurringPair:
    """A query and a key feature; or in what a head moves, a source and a target."""

    first: str
    second: str
    first_label: str
    second_label: str
    looks: int  # those in which it is among the strongest
    prompts: int
    mean: float  # its term or its loading in those


@dataclass(frozen=True)
class Look:
    """One query of one prompt, and the key that gets most of its attention."""

    prompt: int  # its line in the file, or its place in the list from 1
    query: int
    key: int
    query_token: str
    key_token: str
    attention: float


@dataclass(frozen=True)
class Behaviour:
    """A cluster of looks whose QK terms are alike."""

    looks: int
    distance: float  # the median, from key to query
    pairs: list[RecurringPair]
    examples: list[Look]  # the most typical


@dataclass(frozen=True)
class HeadProfile(ShownAsTables):
    head: str
    prompts: int
    skipped: dict[int, str]  # by line, why a prompt could not be used
    queries: int
    looks: int  # the queries at which a key other than the sink gets enough attention
    studied: int  # the looks that the rest is from: at most a few of each prompt's, the strongest
    error: float  # the mean share of their terms' size that has an error in it
    pairs: list[RecurringPair]
    moves: list[RecurringPair]
    silhouette: float | None  # of the best split into 2 to 6 clusters, from -1 to 1
    behaviours: list[Behaviour]  # one, unless that split is distinct
