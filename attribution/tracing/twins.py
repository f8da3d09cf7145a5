"""Checking a counterfactual twin against its prompt, and how effects against it are to be estimated."""

from collections.abc import Sequence
from itertools import zip_longest
from typing import get_args

from attribution.inputs import limits
from attribution.inputs.targets import Estimate
from attribution.models.model import Model, Prompt
from graphs.schema.names import whole_number
from graphs.schema.tokens import quote, texts_in_context

UNCLOSED = (
    "the integrated gradients do not add up to the real change, though steps were added up to the limit: "
    "check that the metric has no jumps, or give more --steps"
)
_SHOWN = 40  # tokens of each prompt


def twin_ids(model: Model, prompt: Sequence[int], counterfactual: Prompt) -> list[int]:
    try:
        twin = model.prompt_ids(counterfactual)
    except ValueError as error:
        raise ValueError(f"the counterfactual cannot be used, because {error}") from None
    if twin == list(prompt):
        raise ValueError("the counterfactual has the same tokens as the prompt: change one or more")
    sink = model.transformer.sink
    skipped = sink.first_position(prompt)
    if twin[0] != prompt[0] and (skipped or sink.first_position(twin)):
        firsts = " and ".join(quote(model.vocabulary.text_of(ids[0])) for ids in (prompt, twin))
        raise ValueError(
            f"the prompt and the counterfactual start with {firsts}, and a special token there is no "
            "component that could differ: start both with the same one, or neither"
        )
    if len(twin) != len(prompt):
        first = next(i for i, (ours, theirs) in enumerate(zip_longest(prompt, twin)) if ours != theirs)
        start = skipped if max(len(prompt), len(twin)) <= _SHOWN else max(skipped, first - _SHOWN // 4)
        raise ValueError(
            f"the prompt has {len(prompt) - skipped} tokens and the counterfactual has "
            f"{len(twin) - skipped}, so their positions do not match. The prompt is "
            f"{_shown(model, prompt, start)} and the counterfactual is {_shown(model, twin, start)}: "
            "choose words that take as many tokens"
        )
    return twin


def _shown(model: Model, token_ids: Sequence[int], start: int) -> str:
    texts = texts_in_context(list(map(model.spelling, token_ids)))
    shown = [f"{i}:{quote(text)}" for i, text in enumerate(texts)][start : start + _SHOWN]
    return f"[{'... ' * (start > 1)}{' '.join(shown)}{' ...' * (len(texts) > start + _SHOWN)}]"


def steps_of(estimate: Estimate | None, steps: int | None) -> int | None:
    """The steps to integrate over: 0 for the prompt's own gradient, and `None` for as many as it takes."""
    if estimate not in (None, *get_args(Estimate)):
        raise ValueError(f"the estimate is {estimate!r}: choose {' or '.join(get_args(Estimate))}")
    if estimate == "gradient":
        if steps is not None:
            raise ValueError("steps are for the integrated estimate: leave them out, or choose that one")
        return 0
    if steps is None:
        return None
    steps = whole_number(steps, "a number of steps")
    if not 1 <= steps <= limits.STEPS:
        raise ValueError(f"steps is {steps}: give from 1 to {limits.STEPS:,}")
    return steps
