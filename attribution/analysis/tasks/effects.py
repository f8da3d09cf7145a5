"""The first stages of a task: whether the model does it, and what every head, MLP and feature adds."""

from collections.abc import Sequence
from functools import partial

import torch

from attribution.analysis.tasks.cases import Case
from attribution.analysis.tasks.features import add_feature_effects
from attribution.analysis.tasks.passes import (
    Passes,
    add_activations,
    add_by_place,
    add_by_prompt,
    branches_of,
)
from attribution.analysis.tasks.sums import Sums
from attribution.interventions.batches import Contrasted, measure
from attribution.interventions.patches import Part, Patch
from graphs.schema.kinds import Kind
from graphs.schema.metrics import Metric
from graphs.schema.names import Head

_ABOVE_ZERO = "the metric is above 0"
_LIKELIEST = "the likeliest token is a target"


def rule_of(metric: Metric) -> str:
    """What counts as doing the task. Zero is the line only where some tokens are set against others."""
    has_both_signs = min(metric.weights, default=-1) < 0 < max(metric.weights, default=1)
    is_balanced = metric.measure != "log-probability" or metric.offsets or abs(sum(metric.weights)) < 1e-9
    return _ABOVE_ZERO if has_both_signs and is_balanced else _LIKELIEST


def try_prompts(passes: Passes, cases: Sequence[Case]) -> Sums:
    """For each prompt: its metric, whether that is right, and whether its likeliest tokens are a target."""
    sums = Sums()
    transformer = passes.model.transformer
    done = {branch: passes.prompts(branch) for branch in branches_of(cases)}
    values = torch.stack([measure(transformer, [c.metric for c in b], own.x[-1]) for b, own in done.items()])
    values = values.sum(0)
    if cases[0].twin and any(case.metric.function for case in cases):  # tokens' metrics are always finite
        last = passes.twins(cases).x[-1]
        values = values.where(measure(transformer, [c.metric for c in cases], last).isfinite(), torch.nan)
    read = done[tuple(cases)].x[-1][:, cases[0].length - 1 :]
    likeliest = transformer.uncapped_logits(read).argmax(-1).tolist()
    for case, value, tokens in zip(cases, values.tolist(), likeliest, strict=True):
        is_target = all(
            dict(zip(part.tokens, part.weights, strict=True)).get(tokens[offset], 0) > 0
            for offset, part in case.metric.metric.by_offset().items()
        )
        is_right = value > 0 if rule_of(case.metric.metric) == _ABOVE_ZERO else is_target
        sums.add("prompts", (case.number,), [value, is_right, is_target])
    for is_rival, (branch, own) in enumerate(() if cases[0].twin else done.items()):
        is_new = torch.arange(len(branch[0].tokens), device=values.device) >= is_rival * cases[0].length
        add_activations(sums, branch, own, values.isfinite()[:, None] & is_new)
    return sums


def find_mean(passes: Passes) -> None:
    """Takes the task's mean, if that is the baseline, for a study that does not try the prompts."""
    if not passes.rows.cases[0].twin:
        passes.run("Averaging", passes.rows.cases, partial(try_prompts, passes))


def add_baselines(sums: Sums, cases: Sequence[Case], batch: Contrasted) -> None:
    sums.add_each("baselines", ((case.number,) for case in cases), batch.values[1])


def measure_effects(passes: Passes, keep_gradients: bool, cases: Sequence[Case]) -> Sums:
    sums = Sums()
    for branch, batch in passes.branches(cases):
        add_baselines(sums, branch, batch)
        gradients = passes.gradients(branch, batch, keep_gradients)
        counts = [(1, is_open) for is_open in gradients.is_open]
        sums.add_each("steps", ((n,) for n in gradients.steps), counts)
        effects = batch.effects(gradients)
        add_by_prompt(sums, "writers", branch, effects.sum(1))
        add_by_place(sums, "writers by place", branch, effects)
        if passes.dictionaries is not None:
            add_feature_effects(sums, passes, branch, batch, gradients, is_rival=branch[0] is not cases[0])
    for case in cases:
        totals = sums.of(case.number)["writers"][()]
        sums.add("signs", (), [totals > 0, totals < 0])
    return sums


def patch_heads(passes: Passes, heads: Sequence[Head], cases: Sequence[Case]) -> Sums:
    """The real fall in the metric, with each of these heads in turn patched alone."""
    sums = Sums()
    patches = [Patch([Part.of(Kind.HEAD, *head)]) for head in heads]
    for branch, batch in passes.branches(cases):
        for head, values in zip(heads, passes.patched(branch, batch, patches), strict=True):
            add_by_prompt(sums, "patched", branch, batch.values[0] - values, head)
    return sums
