"""The steps of `why`, in order. docs/method.md defines each."""

import math
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from statistics import fmean
from typing import Any

from attribution.analysis.why.budget import Allowances
from attribution.analysis.why.heads import Effects, patch_heads
from attribution.analysis.why.question import question_of
from attribution.analysis.why.reasons import bases_of, by_sources, leading_writers, reasoning
from attribution.analysis.why.rules import RuleFinder
from attribution.analysis.why.twins import write_twins
from attribution.engine.gradients import backward
from attribution.interventions.substitutes import Substitutes
from attribution.interventions.variants import Changes, Variants
from attribution.models.model import Model
from attribution.tracing.request import TraceRequest
from attribution.tracing.state import PromptState
from attribution.tracing.terms import QKTerms
from dictionaries.dictionary import sink_sized
from dictionaries.progress import progress
from graphs import Prediction, Why
from graphs.explanation import HEADS
from graphs.schema.names import Triple
from graphs.schema.tokens import as_typed, texts_in_context
from graphs.schema.why import RIVALS, Feeder, Twin, WhyHead

_COPIES = 8  # of the tokens that heads read, which are tried before other tokens
_RULED_OUT = -7.0  # log-odds, which is a probability of a thousandth


def why(state: PromptState, request: TraceRequest, top: int, watch: Callable[[float], object] | None) -> Why:
    allowances = Allowances.of(len(state.token_ids))
    _make_room(state)
    for note in request.notes:
        warnings.warn(note, stacklevel=4)
    total = round(sum(allowances))
    spent = 0.0

    def on_run(cost: float) -> None:
        nonlocal spent
        bar.update(step := min(cost, total - spent))
        spent += step
        if watch is not None:
            watch(spent / total)

    with progress("Testing", total) as bar:
        found = _why(state, request, top, allowances, on_run)
        bar.update(total - spent)
    return found


def _make_room(state: PromptState) -> None:
    """For three twins' passes, each layer's gradients and changes, and one head's terms by writers."""
    model = state.model
    n = len(state.token_ids)
    d_heads = model.n_heads * model.transformer.blocks.shape.d_head
    of_runs = n * ((3 * 4 + 2) * d_heads + 3 * model.d_model)
    of_terms = 5 * min(n, RIVALS + 2) * model.n_heads * model.d_model  # with their copies in float64
    numbers = model.n_layers * (of_runs + of_terms)
    state.budget.make_room(model.dtype.itemsize * numbers, f"testing a prompt of {n:,} tokens", "shorten it")


def _why(
    state: PromptState,
    request: TraceRequest,
    top: int,
    allowances: Allowances,
    on_run: Callable[[float], object],
) -> Why:
    model, forward, token_ids = state.model, state.forward, state.token_ids
    question = question_of(state, request)
    objective = question.objective
    value = float(objective.total(forward.stream(objective.depth)))
    gradients = backward(forward, objective, range(objective.depth + 1), only_real=True)
    variants = Variants(forward, objective, state.budget.batch_size, on_run)
    substitutes = Substitutes(model, forward, token_ids)
    saliency = gradients.real[0].norm(dim=1).tolist()
    last = request.position if request.metric else objective.outputs[0].position  # a fed answer stays
    free = sorted(substitutes.free_positions(last), key=lambda p: -saliency[p])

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

    sinks = set(sink_sized(forward.residuals).nonzero()[:, 0].tolist()) - {0}
    writers = {
        look: leading_writers(QKTerms(state).in_basis("writes"), look, sinks) for look in sorted(effects)
    }
    looks = list(dict.fromkeys([*effects, *(writer.look for look in effects for writer in writers[look])]))
    finder = RuleFinder(variants, substitutes, looks, partial(question.share_kept, value, gap))
    finder.try_positions(_by_promise(free, twins, list(effects), token_ids), allowances.rules)
    rules = {look: finder.trials.rules(column) for column, look in enumerate(looks)}
    sources = by_sources(QKTerms(state), {look: rules[look] for look in effects})

    def look_of(look: Triple) -> dict[str, Any]:
        """The fields of `Look`."""
        column = looks.index(look)
        named = {position for rule in rules[look] for position in rule.positions}
        return {
            "head": str(look.head),
            "query": look.query,
            "key": look.key,
            "attention": float(finder.attention[column]),
            "roles": model.head_roles.get(str(look.head), []),
            "rules": rules[look],
            "partly": [
                p for p, matters in finder.trials.needed(column).items() if matters and p not in named
            ],
        }

    heads = {}
    for look in sorted(effects):  # sources are cheapest from the lowest layer up
        column = looks.index(look)
        found = reasoning(bases_of(state, QKTerms(state), sources), look, finder.trials.needed(column), sinks)
        heads[look] = WhyHead(
            **look_of(look),
            **effects[look]._asdict(),
            **vars(found),
            fed_by=[
                Feeder(**look_of(w.look), side=w.side, value=w.value, attention_without=w.attention_without)
                for w in writers[look]
            ],
            check=finder.check(column, allowances.checks / HEADS),
        )

    text_of = model.vocabulary.text_of
    spellings = list(map(model.spelling, token_ids))
    probability = float(forward.probabilities(request.position)[question.token])
    return Why(
        token_ids=token_ids,
        tokens=texts_in_context(spellings),
        text="".join(as_typed(spellings)),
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
    return [position for position in dict.fromkeys([*first, *copies[:_COPIES], *free]) if position in allowed]
