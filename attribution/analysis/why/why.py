"""The steps of `why`, in order. docs/method.md defines each."""

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import fmean
from typing import Any

from torch import Tensor

from attribution.analysis.why.budget import Allowances
from attribution.analysis.why.heads import Effects, patch_heads
from attribution.analysis.why.reasons import leading_writers, reasoning
from attribution.analysis.why.rules import RuleFinder
from attribution.analysis.why.twins import write_twins
from attribution.engine.gradients import backward
from attribution.engine.objective import Objective, log_odds_objective
from attribution.interventions.substitutes import Substitutes
from attribution.interventions.variants import Changes, Variants
from attribution.models.model import Model
from attribution.tracing.objectives import make_objective, odds_tokens
from attribution.tracing.request import TraceRequest
from attribution.tracing.state import PromptState
from attribution.tracing.terms import QKTerms
from dictionaries.progress import progress
from graphs import Prediction, Why
from graphs.schema.kinds import Kind
from graphs.schema.names import Head, Triple
from graphs.schema.tokens import as_typed, quote, texts_in_context
from graphs.schema.why import Feeder, Twin, WhyHead

_SOURCES = 8  # that stand alone in a long prompt
_NAMED_TOKENS = 3
_RULED_OUT = -7.0  # log-odds, which is a probability of a thousandth


@dataclass(frozen=True)
class _Question:
    objective: Objective
    words: str
    token: int  # the prediction to show
    traced: list[Triple]  # the score, if it is one
    is_of_tokens: bool
    is_odds: bool = False

    def share_kept(self, value: float, gap: float, values: Tensor) -> Tensor:
        """Of the probability, if it is log-odds, and otherwise of the gap between the prompt and its twins."""
        if self.is_odds:
            return values.sigmoid() / values.new_tensor(value).sigmoid()
        return 1 - (value - values) / (gap or math.inf)


def _question(state: PromptState, request: TraceRequest) -> _Question:
    forward = state.forward

    def named(tokens: Sequence[int]) -> str:
        words = [quote(state.model.vocabulary.text_of(token)) for token in tokens[:_NAMED_TOKENS]]
        return " or ".join(words) + (f" or {len(tokens) - len(words):,} more" if tokens[len(words) :] else "")

    if tokens := odds_tokens(forward, request):
        objective = log_odds_objective(forward, request.position, tokens)
        return _Question(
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
    return _Question(
        objective, words, next(iter(tokens), likeliest), traced, is_of_tokens=first.kind == Kind.LOGIT
    )


def why(state: PromptState, request: TraceRequest, top: int) -> Why:
    allowances = Allowances.of(len(state.token_ids))
    _make_room(state)
    for note in request.notes:
        warnings.warn(note, stacklevel=4)
    with progress("Testing", round(sum(allowances))) as bar:
        found = _why(state, request, top, allowances, lambda cost: bar.update(min(cost, bar.total - bar.n)))
        bar.update(bar.total - bar.n)
    return found


def _make_room(state: PromptState) -> None:
    """For the twins' outputs, keys and values, and the gradients at every depth."""
    model = state.model
    n = len(state.token_ids)
    numbers = (
        n * model.n_layers * (3 * 4 * model.n_heads * model.transformer.blocks.shape.d_head + model.d_model)
    )
    state.budget.make_room(model.dtype.itemsize * numbers, f"testing a prompt of {n:,} tokens", "shorten it")


def _why(
    state: PromptState,
    request: TraceRequest,
    top: int,
    allowances: Allowances,
    on_run: Callable[[float], object],
) -> Why:
    model, forward, token_ids = state.model, state.forward, state.token_ids
    question = _question(state, request)
    objective = question.objective
    value = float(objective.total(forward.stream(objective.depth)))
    gradients = backward(forward, objective, range(objective.depth + 1), only_real=True)
    variants = Variants(forward, objective, state.budget.batch_size, on_run)
    substitutes = Substitutes(model, forward, token_ids)
    saliency = gradients.real[0].norm(dim=1).tolist()
    free = sorted(substitutes.free_positions(objective.outputs[0].position), key=lambda p: -saliency[p])

    twins: list[Changes] = [
        {p: token for p, token in enumerate(request.counterfactual) if token != token_ids[p]}
    ]
    if not request.counterfactual:
        enough = max(value, -2) - _RULED_OUT if question.is_odds else math.inf
        twins = write_twins(model, variants, substitutes, free, gradients.real[0], allowances.twins, enough)
    donors = list(map(variants.donor, twins))
    on_twins = [float(donor.value) for donor in donors]
    gap = value - fmean(on_twins or [value])
    patched = patch_heads(
        variants, gradients, donors, max(0, top - len(question.traced)), allowances.patching
    )
    effects = dict.fromkeys(question.traced[:top], Effects()) | patched.leading
    del donors, gradients

    terms = QKTerms(state)
    by_writers = terms.in_basis("writes")
    writers = {look: leading_writers(by_writers, look) for look in sorted(effects)}
    looks = list(dict.fromkeys([*effects, *(writer.look for look in effects for writer in writers[look])]))
    finder = RuleFinder(variants, substitutes, looks, partial(question.share_kept, value, gap))
    finder.try_positions(_by_promise(free, twins, list(effects), token_ids), allowances.rules)
    bases = _bases(state, terms, by_writers, finder, list(effects))

    def look_of(look: Triple) -> dict[str, Any]:
        """The fields of `Look`."""
        column = looks.index(look)
        where = {"head": str(look.head), "query": look.query, "key": look.key}
        roles = model.head_roles.get(str(look.head), [])
        return where | {
            "attention": float(finder.attention[column]),
            "roles": roles,
            "rules": finder.trials.rules(column),
        }

    heads = {}
    for look in sorted(effects):  # sources are cheapest from the lowest layer up
        column = looks.index(look)
        found = reasoning(bases, look, partial(finder.trials.needs, column))
        heads[look] = WhyHead(
            **look_of(look),
            **effects[look]._asdict(),
            **vars(found),
            fed_by=[
                Feeder(**look_of(w.look), side=w.side, value=w.value, attention_without=w.attention_without)
                for w in writers[look]
            ],
            check=finder.check(column, allowances.checks / len(effects)),
        )

    text_of = model.vocabulary.text_of
    probability = float(forward.probabilities(request.position)[question.token])
    return Why(
        token_ids=token_ids,
        tokens=texts_in_context(list(map(model.spelling, token_ids))),
        text="".join(as_typed(list(map(model.spelling, token_ids)))),
        position=request.position,
        prediction=Prediction(text_of(question.token), question.token, probability),
        question=question.words,
        is_of_tokens=question.is_of_tokens,
        value=value,
        depends_on=finder.trials.rules(len(looks)),
        twins=[_twin(model, token_ids, *pair) for pair in zip(twins, on_twins, strict=True)],
        gap=gap,
        top=top,
        heads=[heads[look] for look in effects],
        covered=min(1.0, max(0.0, patched.together / gap)) if gap else 0.0,
        together=patched.together,
        all_heads=patched.all_heads,
        opposing=patched.opposing,
        substitutions=finder.substitutions(),
        untried=sorted(set(free) - finder.trials.like.keys()),
    )


def _twin(model: Model, token_ids: Sequence[int], changes: Changes, value: float) -> Twin:
    ids = [changes.get(position, token) for position, token in enumerate(token_ids)]
    texts = texts_in_context(list(map(model.spelling, ids)))
    return Twin(ids, {position: texts[position] for position in sorted(changes)}, value)


def _by_promise(
    free: Sequence[int], twins: Sequence[Changes], looks: Sequence[Triple], token_ids: Sequence[int]
) -> list[int]:
    """The free positions, with those first that the twins change, that heads read, and that repeat those."""
    changed = [position for twin in twins for position in twin]
    first = [*changed, *(p for _, query, key in looks for p in (query, key, key - 1))]
    tokens = {token_ids[position] for position in first}
    copies = [position for position in free if token_ids[position] in tokens]
    allowed = set(free)
    return [
        position for position in dict.fromkeys([*first, *copies[:_SOURCES], *free]) if position in allowed
    ]


def _bases(
    state: PromptState, terms: QKTerms, by_writers: QKTerms, finder: RuleFinder, looks: Sequence[Triple]
) -> dict[str, QKTerms]:
    """Those that reasons are sought in, with the most telling first."""
    needed = [
        p for column in range(len(looks)) for rule in finder.trials.rules(column) for p in rule.positions
    ]
    listed = list(
        dict.fromkeys([*(p for look in looks[:1] for p in look[1:]), *needed, *(look.key for look in looks)])
    )
    by_sources = terms.in_basis("sources").with_sources(listed[:_SOURCES])
    found = {} if state.dictionaries is None else {"features": terms}
    return found | {
        "sources": by_sources,
        "writes,sources": by_writers.facing(by_sources),
        "sources,writes": by_sources.facing(by_writers),
        "writes": by_writers,
    }
