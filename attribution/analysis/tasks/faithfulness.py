"""The stage that judges circuits: real runs on held-out prompts, with all else taken from the baseline."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import product

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from numpy.typing import NDArray
from torch import Tensor

from attribution.analysis.tasks.cases import Case
from attribution.analysis.tasks.effects import add_baselines
from attribution.analysis.tasks.passes import Passes
from attribution.analysis.tasks.samples import Sample, WithError, ratio_moments
from attribution.analysis.tasks.sums import Key, Sums
from attribution.engine.components import Components, places_of, unit_ids
from attribution.interventions.batches import Contrasted, measure
from attribution.interventions.edge_runs import EdgeRun, edge_mask
from attribution.interventions.feature_patching import run_keeping
from attribution.interventions.patches import Part, Patch
from graphs.schema.kinds import FEATURES, Kind
from graphs.schema.names import Head


@dataclass(frozen=True)
class CircuitSet:
    """Some circuits that are judged together. Their keys name them in the sums."""

    name: str
    patches: Mapping[Key, Patch] = field(default_factory=dict)  # of all that is outside each
    edges: Mapping[Key, NDArray[np.integer]] = field(default_factory=dict)  # their numbers
    # The ids of units. A circuit is the first so many of a list, or with `None` every feature, listed or not.
    features: Mapping[str, Sequence[int]] = field(default_factory=dict)
    feature_counts: Sequence[int | None] = ()


def without(heads: Iterable[Head]) -> Patch:
    return Patch([Part.of(Kind.HEAD, *head) for head in heads])


def judged(passes: Passes, circuits: CircuitSet, title: str) -> Callable[..., WithError]:
    """Runs them on the held-out prompts, and gives the faithfulness of a circuit by its key."""
    sizes = passes.sizes(of_edges=bool(circuits.edges))
    passes.schedule.run(circuits.name, passes.rows.held_out, partial(judge, passes, circuits), sizes, title)
    sample = Sample(passes.sums, passes.rows.held_out)
    return lambda *key: sample.ratio("faithfulness", (circuits.name, *key))


def judge(passes: Passes, circuits: CircuitSet, cases: Sequence[Case]) -> Sums:
    sums = Sums()
    values = Sums()  # of the batch's prompts
    for branch, batch in passes.branches(cases):
        if circuits.name == "curve":
            add_baselines(sums, branch, batch)
        values.add("ends", (), batch.values)
        for key, found in _runs(passes, circuits, branch, batch):
            values.add("circuits", key, found)
    prompt, baseline = values["ends"][()]
    for key, circuit in values["circuits"].items():
        sums.add("faithfulness", (circuits.name, *key), ratio_moments(circuit - baseline, prompt - baseline))
    return sums


def _runs(
    passes: Passes, circuits: CircuitSet, cases: Sequence[Case], batch: Contrasted
) -> Iterator[tuple[Key, Float[Tensor, "batch"]]]:
    yield from zip(
        circuits.patches, passes.patched(cases, batch, list(circuits.patches.values())), strict=True
    )
    for key, numbers in circuits.edges.items():
        yield key, EdgeRun(passes.wiring, batch, edge_mask(passes.wiring, numbers, batch.values)).values
    # All features with the errors would be the model itself.
    runs = [run for run in product(circuits.feature_counts, (True, False)) if run != (None, True)]
    if circuits.features:
        keys = [(name, *run) for name in circuits.features for run in runs]
        yield from zip(
            keys, _with_features(passes, circuits.features.values(), runs, cases, batch), strict=True
        )


def _with_features(
    passes: Passes,
    rankings: Iterable[Sequence[int]],
    runs: Sequence[tuple[int | None, bool]],
    cases: Sequence[Case],
    batch: Contrasted,
) -> Float[Tensor, "run batch"]:
    """The metric in runs that each keep so many of a ranking's features, and perhaps the errors."""
    ids = [torch.tensor(ranked, dtype=torch.long, device=passes.model.device) for ranked in rankings]
    found = []
    for case, (prompt, baseline) in zip(cases, passes.states(cases, batch), strict=True):
        step = prompt.budget.batch_size
        last = []
        for ranked, first in product(ids, range(0, len(runs), step)):
            keeps = partial(_keeps, ranked, some := runs[first : first + step])
            x = run_keeping(prompt.basis, baseline.basis, keeps, len(some), batch.start)
            last.append(x[:, None, -batch.span :])
        found.append(measure(passes.model.transformer, [case.metric], torch.cat(last))[:, 0])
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
