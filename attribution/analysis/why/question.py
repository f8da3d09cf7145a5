"""The number that `why` explains, and the words for it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from attribution.engine.objective import Objective, log_odds_objective
from attribution.tracing.objectives import make_objective, odds_tokens
from attribution.tracing.request import TraceRequest
from attribution.tracing.state import PromptState
from graphs.schema.kinds import Kind
from graphs.schema.names import Head, Triple
from graphs.schema.tokens import quote

_NAMED_TOKENS = 3


@dataclass(frozen=True)
class Question:
    objective: Objective
    words: str
    token: int  # the prediction to show
    traced: list[Triple]  # the score, if it is one
    is_of_tokens: bool
    is_odds: bool = False

    def share_kept(self, value: float, gap: float, values: Tensor) -> Tensor:
        """Of the probability, if it is log-odds, and otherwise of the gap to the twins."""
        if self.is_odds:
            return values.sigmoid() / values.new_tensor(value).sigmoid()
        return 1 - (value - values) / (gap or math.inf)


def question_of(state: PromptState, request: TraceRequest) -> Question:
    forward = state.forward

    def named(tokens: Sequence[int]) -> str:
        words = [quote(state.model.vocabulary.text_of(token)) for token in tokens[:_NAMED_TOKENS]]
        return " or ".join(words) + (f" or {len(tokens) - len(words):,} more" if tokens[len(words) :] else "")

    if tokens := odds_tokens(forward, request):
        objective = log_odds_objective(forward, request.position, tokens)
        return Question(
            objective, f"the log-odds of {named(tokens)}", tokens[0], [], is_of_tokens=True, is_odds=True
        )
    objective = make_objective(state.basis, request)
    first, *others = objective.outputs
    tokens = [node.index for node in objective.outputs if node.kind == Kind.LOGIT]
    words = f"the direction in layer {first.layer - 1}" if first.kind == Kind.DIRECTION else str(first)
    traced = []
    if request.metric is not None:
        words, tokens = request.metric.metric.description, request.metric.metric.tokens
    elif tokens:
        rival = "the mean" if request.against is None else f"that of {named([request.against])}"
        words = f"the {'weighted ' * bool(request.weights)}logit of {named(tokens)} less {rival}"
    elif first.kind == Kind.QUERY:
        traced = [Triple(Head(first.layer - 1, first.index), first.position, others[0].position)]
        words = f"the score of head {traced[0].head} from {first.position} to "
        words += " less that to ".join(str(node.position) for node in others)
    likeliest = int(forward.probabilities(request.position).argmax())
    return Question(
        objective,
        words,
        next(iter(tokens), likeliest),
        traced,
        is_of_tokens=first.kind == Kind.LOGIT and not request.weights,
    )
