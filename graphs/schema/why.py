"""What `why` found: the heads that patching bears out, each with its reasons, its rules and their check."""

from dataclasses import dataclass, field
from typing import Literal

from graphs.schema.names import Head, Triple
from graphs.schema.records import Prediction

LEAST_LOOK = 0.1  # with less attention than this, a head is not said to look at a key

RIVALS = 31  # that a lead is over: all other keys, in a prompt whose sources are all listed
RuleKind = Literal["exact", "like", "match"]


@dataclass(frozen=True)
class Twin:
    """A counterfactual prompt, from which patched heads take their outputs."""

    token_ids: list[int]
    changes: dict[int, str]  # its other tokens, by position
    value: float  # of the question


@dataclass(frozen=True)
class Rule:
    """What is needed at some positions: the `exact` token, any token `like` it, or tokens that `match`."""

    kind: RuleKind
    positions: list[int]
    kept: float  # the share that is left, on average, when the rule is broken


@dataclass(frozen=True)
class Check:
    """The mean attention on new prompts, which were not used to find the rules."""

    fits: float  # on those that keep every rule, and have like tokens wherever any are plausible
    breaks: float | None  # on the same prompts with one rule broken, if there is any
    prompts: int  # that fit and differ from one another
    changed: list[int]  # the positions at which those that fit differ from the prompt


@dataclass(frozen=True)
class ReasonTerm:
    """A QK term of a key's lead over its rivals. Its sides are names of components."""

    query: str
    key: str
    query_label: str
    key_label: str
    value: float
    attention_without: float
    on_rivals: bool  # it mostly lowers the other keys
    refuted: list[int]  # the positions of tokens that it names, and that the attention does not need


@dataclass(frozen=True)
class Look:
    """A head's attention from one position to another, and what that needs of the prompt."""

    head: str
    query: int
    key: int
    attention: float
    roles: list[str]  # what the head clearly does on repeated random tokens, if anything
    rules: list[Rule]
    partly: list[int]  # the positions of other tokens that matter, too little or too unevenly for a rule

    @property
    def is_a_look(self) -> bool:
        """False for a head that works in place, or gives its key little attention."""
        return self.key != self.query and self.attention >= LEAST_LOOK

    @property
    def triple(self) -> Triple:
        if (head := Head.match(self.head)) is None:
            raise ValueError(f"{self.head!r} is not a head")
        return Triple(head, self.query, self.key)


@dataclass(frozen=True)
class Feeder(Look):
    """An earlier head that writes part of a later one's lead."""

    side: Literal["query", "key"]
    value: float  # that part
    attention_without: float  # the later head's, without it


@dataclass(frozen=True)
class WhyHead(Look):
    """Its effects are means over the twins, in the units of the question."""

    patched: float  # how far the question's value falls when the head has its output on a twin
    effect: float  # the estimate of that by gradients
    direct: float  # the part of that estimate that passes through no later sublayer
    through_mlps: float  # the part that a later MLP reads first. Later heads read the rest
    rival: int | None  # the other key of highest score; `None` if there is only the sink
    lead: float | None  # the key's score less the mean of its rivals', as their softmax weighs them
    basis: str  # of the reasons, as `qk` takes it
    reasons: list[ReasonTerm]
    held: float | None  # their share of the lead, by size, if the key clearly leads
    fed_by: list[Feeder]
    check: Check


@dataclass(frozen=True)
class Substitution:
    """The tokens that stood in one position while the rules were found and checked."""

    position: int
    like: list[int]
    unlike: list[int]


@dataclass(frozen=True)
class Findings:
    """Positions index `token_ids`."""

    token_ids: list[int]
    tokens: list[str]
    text: str  # the whole prompt
    position: int  # whose next token is predicted
    prediction: Prediction  # the first token of the question, or if it has none, the likeliest
    question: str  # the number that is explained, in words
    is_of_tokens: bool  # the question is the log-odds of the prediction, or its logit
    value: float
    depends_on: list[Rule]  # what that needs of the prompt
    twins: list[Twin]
    gap: float  # the value less its mean on the twins
    top: int  # how many heads were asked for. Fewer are listed if no more take the value towards the twins'
    heads: list[WhyHead]  # by `patched`. If the question is a head's score, that head is first
    covered: float  # the share of the gap that goes when they are patched together, from 0 to 1
    together: float  # that fall itself
    all_heads: float  # the fall when every head is patched. The MLPs and the direct path hold the rest
    opposing: dict[str, float]  # the patched effect of the head that works most against the question, if any
    substitutions: list[Substitution]
    untried: list[int]  # the positions that the budget of runs left out of the rules
    # The tokens that the model generated, if the prediction is one of those, and the position of the first.
    answer: list[str] = field(default_factory=list)
    answer_start: int | None = None

    @property
    def triples(self) -> list[Triple]:
        return [head.triple for head in self.heads]
