"""The model's own answer to a prompt, and the token of it that depends most on the prompt."""

from collections.abc import Sequence

import torch

from attribution.engine.gradients import backward
from attribution.engine.objective import Measurement, metric_objective
from attribution.interventions.substitutes import Substitutes
from attribution.models.model import Model
from attribution.models.runner import KVCache, run
from attribution.tracing.state import PromptState
from graphs.schema.kinds import Kind
from graphs.schema.metrics import Metric
from graphs.schema.names import NodeName, whole_number

_TRIED = 16  # tokens of the prompt


def greedy_answer(model: Model, prompt: Sequence[int], most: int) -> list[int]:
    """The likeliest token each time. It stops before the end of the text."""
    room = model.context - len(prompt) + 1
    if not 1 <= whole_number(most, "a number of tokens to generate") <= room:
        raise ValueError(
            f"generate is {most}, and the model's context has room for {room:,}: give from 1 to that"
        )
    cache = KVCache(len(prompt) + most - 1)
    answer: list[int] = []
    while len(answer) < most:
        new = torch.tensor(answer[-1:] or prompt, device=model.device)
        last, _ = run(model.transformer, new, prefix=cache, length=cache.capacity, only_last=1)
        if (token := int(model.logits(last[-1]).argmax())) in model.vocabulary.ends and answer:
            break
        answer.append(token)
        if token in model.vocabulary.ends:
            break
    return answer


def most_dependent(state: PromptState, answer: Sequence[int], twin: Sequence[int]) -> int:
    """The number of the answer's token whose log-probability falls most when the prompt is changed.

    `state` is of the prompt with the answer fed. With no twin, each of the prompt's most salient tokens in
    turn gives way to a like one.
    """
    model, forward = state.model, state.forward
    last = len(state.token_ids) - len(answer)
    variants = [[*twin, *answer[:-1]]] if twin else _with_substitutes(state, answer, last)

    def log_probabilities(stream: torch.Tensor) -> torch.Tensor:
        return model.logits(stream[-len(answer) :]).log_softmax(-1)[range(len(answer)), list(answer)]

    own = log_probabilities(forward.residuals[-1])
    falls = torch.zeros_like(own)
    for tokens in variants:
        start = next(p for p, token in enumerate(tokens) if token != state.token_ids[p])
        changed = forward.tokens.new_tensor(tokens[start:])
        stream, _ = run(model.transformer, changed, prefix=forward.prefix(start), only_last=len(answer))
        falls = falls.maximum(own - log_probabilities(stream))
    return int(falls.argmax())


def _with_substitutes(state: PromptState, answer: Sequence[int], last: int) -> list[list[int]]:
    """The prompt's last token stays if it can, since any first token of an answer depends on it."""
    forward = state.forward
    offsets = list(range(len(answer)))
    metric = Measurement(Metric("log-probability", "", list(answer), [1.0] * len(answer), offsets=offsets))
    outputs = tuple(NodeName(Kind.METRIC, forward.n_layers + 1, last + offset) for offset in offsets)
    gradients = backward(forward, metric_objective(forward, outputs, metric), [0], only_real=True)
    saliency = gradients.real[0].norm(dim=1).tolist()
    substitutes = Substitutes(state.model, forward, state.token_ids)
    free = substitutes.free_positions(last - 1) or substitutes.free_positions(last)
    substitutes.prepare(tried := sorted(free, key=lambda position: -saliency[position])[:_TRIED])
    return [[*state.token_ids[:p], substitutes[p].like[0], *state.token_ids[p + 1 :]] for p in tried]
