"""From the tokens, weights or function that a user gives to a metric that has been checked."""

import math
from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import Any, NamedTuple, cast, get_args

import torch

from attribution.engine.objective import Measurement, OfLogits
from attribution.inputs import limits
from attribution.inputs.arguments import as_dict, one_row, scalar
from attribution.inputs.targets import Token
from attribution.models.model import Model
from graphs.schema.kinds import Kind
from graphs.schema.metrics import Measure, Metric
from graphs.schema.names import NodeName, is_node_name
from graphs.schema.tokens import quote, token_text

_PROBES = ((1, 0), (-4, 2), (15, -100), (-50, 0))  # sizes and means of the logits that tell functions apart
_NAMED_TOKENS = 3


def token_id(model: Model, token: Token) -> int:
    """Of a token that is given as text, as an id or as a name such as `logit:5`."""
    node = NodeName.match(token) if isinstance(token, str) else None
    return model.vocabulary.single(node.index if node is not None and node.kind == Kind.LOGIT else token)


def token_ids(model: Model, given: Any, what: str) -> list[int]:
    """The distinct ids of one or more tokens."""
    if not (tokens := one_row(given, what, limits.TARGETS)):
        raise ValueError(f"the list of {what} is empty: give a token, or None")
    return list(dict.fromkeys(token_id(model, token) for token in tokens))


def check_apart(model: Model, targets: Sequence[int], rivals: Sequence[int]) -> None:
    if shared := set(targets) & set(rivals):
        raise ValueError(
            f"{quote(model.vocabulary.text_of(min(shared)))} is both a target and what it is measured "
            "against, so their difference is zero: choose different tokens"
        )


def weights_of(target: Mapping[Any, Any], n_tokens: int) -> list[float]:
    if n_tokens < len(target):
        raise ValueError("two of the weighted targets are one token: give each token one weight")
    weights = list(map(scalar, target.values()))
    for token, weight in zip(target, weights, strict=True):
        if not isinstance(weight, int | float) or not math.isfinite(weight):
            raise ValueError(f"the weight of the target {token!r} is {weight!r}: give a finite number")
    if not any(weights):
        raise ValueError("all weights of the targets are zero, so there is nothing to explain: give others")
    return list(map(float, weights))


def check_measure(measure: Any) -> Measure:
    if callable(measure):
        raise ValueError("metric names what is summed over tokens: give a function as the target")
    if measure not in (None, *get_args(Measure)):
        raise ValueError(f"the metric is {measure!r}: choose one of {', '.join(get_args(Measure))}")
    return cast(Measure, measure or "logit")


def make_metric(model: Model, target: Any, against: Any, measure: Measure | None) -> Measurement:
    """A set's probabilities are summed, and its logits or log-probabilities are averaged."""
    chosen = check_measure(measure)
    target = as_dict(target)
    if callable(target):
        if against is not None or measure is not None:
            raise ValueError("a function of the logits is the whole metric: leave out against and metric")
        return _of_function(model, target)
    if target is None:
        raise ValueError("a metric needs the tokens that it is of: give a target, or weights")
    if isinstance(target, Mapping):
        if against is not None:
            raise ValueError("a metric has both weights and against: give those tokens negative weights")
        tokens = token_ids(model, list(target), "targets")
        weights = weights_of(target, len(tokens))
        terms = [
            f"{w:+g} x {quote(model.vocabulary.text_of(t))}" for t, w in zip(tokens, weights, strict=True)
        ]
        return Measurement(Metric(chosen, f"the {chosen} of {_some(terms)}", tokens, weights))

    targets = token_ids(model, target, "targets")
    rivals = [] if against is None else token_ids(model, against, "tokens to measure against")
    check_apart(model, targets, rivals)
    is_sum = chosen == "probability"
    weights = [
        sign / (1 if is_sum else len(side)) for sign, side in ((1, targets), (-1, rivals)) for _ in side
    ]
    named = [_some([quote(model.vocabulary.text_of(token)) for token in side]) for side in (targets, rivals)]
    mean = "" if is_sum or len(weights) <= 1 + bool(rivals) else "mean "
    less = f", less that of {named[1]}" if rivals else ", less the mean logit" if chosen == "logit" else ""
    return Measurement(Metric(chosen, f"the {mean}{chosen} of {named[0]}{less}", targets + rivals, weights))


class Branch(NamedTuple):
    """A part of a metric, and the tokens that are fed after the prompt for it to be read."""

    fed: list[int]
    metric: Measurement


def is_long_answer(model: Model, given: Any) -> bool:
    """Whether a target, or what it is measured against, is one text of several tokens."""
    return len(_answer(model, given)) > 1


def _answer(model: Model, given: Any) -> list[int]:
    text = given[0] if isinstance(given, list | tuple) and len(given) == 1 else given
    return model.vocabulary.continuation(text) if isinstance(text, str) and not is_node_name(text) else []


def branches(model: Model, target: Any, against: Any, measure: Measure | None) -> list[Branch]:
    """A metric as the sequences that it is read on. Only an answer of several tokens feeds any.

    The first follows the target, and has the other answer up to the token where they part. If that answer
    goes on, its remaining tokens are a second branch.
    """
    if not (is_long_answer(model, target) or is_long_answer(model, against)):
        return [Branch([], make_metric(model, target, against, measure))]
    if check_measure(measure or "log-probability") != "log-probability":
        raise ValueError(
            f"an answer of several tokens has no {measure}: leave out the metric, to sum their "
            "log-probabilities"
        )
    ours = _whole_answer(model, target, "targets")
    theirs = [] if against is None else _whole_answer(model, against, "tokens to measure against")
    shared = len(list(takewhile(lambda pair: pair[0] == pair[1], zip(ours, theirs, strict=False))))
    if theirs and shared == min(len(ours), len(theirs)):
        raise ValueError(
            f"one of {_quoted(model, ours)} and {_quoted(model, theirs)} starts the other, so it is always "
            "at least as likely: choose answers that part"
        )
    terms = [(token, 1.0, at) for at, token in enumerate(ours)][shared:]
    of_theirs = [(token, -1.0, at) for at, token in enumerate(theirs)][shared:]

    def branch(answer: list[int], terms: list[tuple[int, float, int]], rival: list[int]) -> Branch:
        less = f", less that of {_quoted(model, rival)}" if rival else ""
        tokens, weights, offsets = map(list, zip(*terms, strict=True))
        words = f"the log-probability of {_quoted(model, ours)}{less}"
        return Branch(
            answer[:-1], Measurement(Metric("log-probability", words, tokens, weights, "", offsets))
        )

    first = branch(ours, terms + of_theirs[:1], theirs[: shared + 1])
    return [first, branch(theirs, of_theirs[1:], theirs)] if of_theirs[1:] else [first]


def with_fed(model: Model, prompt: Sequence[int], branch: Branch) -> list[int]:
    if len(prompt) + len(branch.fed) > model.context:
        raise ValueError(
            f"the prompt and its answer have {len(prompt) + len(branch.fed) + 1:,} tokens, and "
            f"{model.name or 'the model'} takes at most {model.context:,}: shorten them"
        )
    return [*prompt, *branch.fed]


def _whole_answer(model: Model, given: Any, what: str) -> list[int]:
    if answer := _answer(model, given):
        return answer
    is_plain = not (given is None or callable(given) or isinstance(as_dict(given), Mapping))
    if not is_plain or len(tokens := token_ids(model, given, what)) > 1:
        raise ValueError("an answer of several tokens is set against one other: give one text on each side")
    return tokens


def _quoted(model: Model, answer: Sequence[int]) -> str:
    return quote(token_text(b"".join(map(model.spelling, answer))))


def _some(words: Sequence[str]) -> str:
    more = len(words) - _NAMED_TOKENS
    return " ".join(words[:_NAMED_TOKENS]) + (f" and {more:,} more" if more > 0 else "")


def _of_function(model: Model, function: OfLogits) -> Measurement:
    """Tries the function on fixed logits, so that one that cannot be traced is refused before any work."""
    name = getattr(function, "__name__", type(function).__name__)
    fixed = torch.arange(model.vocabulary.size, dtype=torch.float64).square().sin()
    with torch.enable_grad():
        value = function(fixed.to(model.dtype).to(model.device).requires_grad_().clone())
    if not isinstance(value, torch.Tensor) or value.numel() != 1 or not value.requires_grad:
        raise ValueError(
            f"the function {name} does not give one differentiable number: it gets a tensor of "
            f"{model.vocabulary.size:,} logits, and must compute its result from them with torch"
        )
    described = f"the Python function {name} of the logits"
    values = (function((size * fixed + mean).to(model.dtype).to(model.device)) for size, mean in _PROBES)
    signature = " ".join(f"{float(found.detach()):.4g}" for found in values)
    return Measurement(Metric("function", described, signature=signature), function)


def runnable(measurement: Measurement) -> Measurement:
    if not measurement.is_runnable:
        raise ValueError(
            f"the graph explains {measurement.metric.description}, which no file can hold: in Python, give "
            "it again with Tracer.with_function(graph, function)"
        )
    return measurement
