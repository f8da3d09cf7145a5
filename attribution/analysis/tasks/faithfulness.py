"""The stage that judges circuits: real runs on held-out prompts, with all else taken from the baseline."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from attribution.analysis.tasks.cases import Case
from attribution.analysis.tasks.effects import add_baselines
from attribution.analysis.tasks.passes import Passes
from attribution.analysis.tasks.sums import Key, Sums
from attribution.engine.components import Components, places_of, unit_ids
from attribution.interventions.feature_patching import run_keeping
from attribution.interventions.patching import Contrasted, measure
from graphs.schema.kinds import FEATURES
from graphs.schema.names import Head

_LEAST_CHANGE = 1e-9


@dataclass(frozen=True)
class Circuits:
    """Each circuit is the first so many of a list."""

    name: str
    heads: Sequence[Head] = ()
    head_counts: Sequence[int] = ()
    features: Sequence[int] = ()  # the ids of units
    feature_counts: Sequence[int | None] = ()  # `None` keeps every feature, listed or not


def judge(passes: Passes, circuits: Circuits, cases: Sequence[Case]) -> Sums:
    sums = Sums()
    model = passes.model
    batch = passes.contrasted(cases)
    if circuits.name == "curve":
        add_baselines(sums, cases, batch)
    for count in circuits.head_counts:
        outside = torch.ones(model.n_layers, model.n_heads, dtype=torch.bool)
        for head in circuits.heads[:count]:
            outside[head] = False
        _add(sums, (circuits.name, "heads", count), batch, batch.patched(outside.to(model.device)))
    # All features with the errors would be the model itself.
    runs = [(count, errors) for count in circuits.feature_counts for errors in (True, False)]
    if runs := [run for run in runs if run != (None, True)]:
        for run, values in zip(
            runs, _with_features(passes, circuits.features, runs, cases, batch), strict=True
        ):
            _add(sums, (circuits.name, "features", *run), batch, values)
    return sums


def _with_features(
    passes: Passes,
    ranked: Sequence[int],
    runs: Sequence[tuple[int | None, bool]],
    cases: Sequence[Case],
    batch: Contrasted,
) -> Float[Tensor, "run batch"]:
    """The metric in runs that each keep so many features, and perhaps the errors."""
    ids = torch.tensor(ranked, dtype=torch.long, device=passes.model.device)
    found = []
    for case, (prompt, baseline) in zip(cases, passes.states(cases, batch), strict=True):
        step = prompt.budget.batch_size
        last = []
        for some in (runs[first : first + step] for first in range(0, len(runs), step)):
            keeps = partial(_keeps, ids, some)
            last.append(run_keeping(prompt.basis, baseline.basis, keeps, len(some), batch.start))
        found.append(measure(passes.model.transformer, [case.metric] * len(runs), torch.cat(last)))
    return torch.stack(found, dim=1)


def _keeps(
    ranked: Int[Tensor, "feature"], runs: Sequence[tuple[int | None, bool]], table: Components
) -> Bool[Tensor, "run component"]:
    """All that is no feature goes with the errors: a bias, a skip term and a rest."""
    rank = places_of(unit_ids(table.names), ranked)
    is_feature = table.is_among(FEATURES)
    return torch.stack(
        [
            (is_feature if count is None else (rank >= 0) & (rank < count)) | (~is_feature & errors)
            for count, errors in runs
        ]
    )


def _add(sums: Sums, key: Key, batch: Contrasted, circuit: Float[Tensor, "batch"]) -> None:
    prompt, baseline = batch.values.cpu().double()
    kept = circuit.cpu().double() - baseline
    whole = prompt - baseline
    moments = torch.stack([torch.ones_like(kept), kept, whole, kept * kept, kept * whole, whole * whole])
    sums.add("faithfulness", key, moments.sum(1))


def faithfulness(sums: Sums, *key: object) -> tuple[float | None, float | None]:
    """The ratio of the two means, and its standard error over prompts."""
    n, kept, whole, kept_squared, product, whole_squared = sums["faithfulness"][key].tolist()
    if abs(whole) < _LEAST_CHANGE * n:
        return None, None
    value = kept / whole
    scatter = max(0.0, kept_squared - 2 * value * product + value**2 * whole_squared)
    return value, math.sqrt(scatter * n / (n - 1)) / abs(whole) if n > 1 else None
