"""The first stages of a task: whether the model does it, and what every head, MLP and feature adds."""

from collections.abc import Sequence

import torch

from attribution.analysis.tasks.cases import Case
from attribution.analysis.tasks.features import add_feature_effects
from attribution.analysis.tasks.passes import Passes, add_activations, add_by_place
from attribution.analysis.tasks.sums import Sums
from attribution.interventions.patching import Contrasted, measure
from graphs.schema.metrics import Metric
from graphs.schema.names import Head

_ABOVE_ZERO = "the metric is above 0"
_LIKELIEST = "the likeliest token is a target"


def rule_of(metric: Metric) -> str:
    """What counts as doing the task. Zero is the line only where some tokens are set against others."""
    has_both_signs = min(metric.weights, default=-1) < 0 < max(metric.weights, default=1)
    is_balanced = metric.measure != "log-probability" or abs(sum(metric.weights)) < 1e-9
    return _ABOVE_ZERO if has_both_signs and is_balanced else _LIKELIEST


def try_prompts(passes: Passes, cases: Sequence[Case]) -> Sums:
    """For each prompt: its metric, whether that is right, and whether its likeliest token is a target."""
    sums = Sums()
    transformer = passes.model.transformer
    done = passes.prompts(cases)
    logits = transformer.uncapped_logits(done.x[-1][:, -1])
    values = torch.stack(
        [case.metric(row, transformer.unembedding.soft_cap) for case, row in zip(cases, logits, strict=True)]
    )
    if cases[0].twin and any(case.metric.function for case in cases):  # tokens' metrics are always finite
        last = passes.twins(cases).x[-1][:, -1]
        values = values.where(
            measure(transformer, [case.metric for case in cases], last).isfinite(), torch.nan
        )
    for case, value, row in zip(cases, values.tolist(), logits, strict=True):
        metric = case.metric.metric
        targets = [token for token, weight in zip(metric.tokens, metric.weights, strict=True) if weight > 0]
        is_target = int(row.argmax()) in targets
        is_right = value > 0 if rule_of(metric) == _ABOVE_ZERO else is_target
        sums.add("prompts", (case.number,), [value, is_right, is_target])
    if not cases[0].twin:
        add_activations(sums, cases, done, values.isfinite())
    return sums


def add_baselines(sums: Sums, cases: Sequence[Case], batch: Contrasted) -> None:
    sums.add_each("baselines", ((case.number,) for case in cases), batch.values[1])


def measure_effects(passes: Passes, keep_gradients: bool, cases: Sequence[Case]) -> Sums:
    sums = Sums()
    batch = passes.contrasted(cases)
    add_baselines(sums, cases, batch)
    gradients = passes.gradients(cases, batch, keep_gradients)
    sums.add_each("steps", ((n,) for n in gradients.steps), [(1, is_open) for is_open in gradients.is_open])
    effects = batch.effects(gradients)
    totals = effects.sum(1).cpu().double()
    sums.add("writers", (), torch.stack([totals, totals.square(), totals > 0, totals < 0]).sum(1))
    add_by_place(sums, "writers by place", cases, effects)
    if passes.dictionaries is not None:
        add_feature_effects(sums, passes, cases, batch, gradients)
    return sums


def patch_heads(passes: Passes, heads: Sequence[Head], cases: Sequence[Case]) -> Sums:
    """The real fall in the metric, with each of these heads in turn patched alone."""
    sums = Sums()
    model = passes.model
    batch = passes.contrasted(cases)
    for head in heads:
        alone = torch.zeros(model.n_layers, model.n_heads, dtype=torch.bool, device=model.device)
        alone[head] = True
        sums.add("patched", head, (batch.values[0] - batch.patched(alone)).sum())
    return sums
