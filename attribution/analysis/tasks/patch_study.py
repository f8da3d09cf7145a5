"""Running some patches over a task's prompts, and their means."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any, get_args

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from attribution.analysis.tasks.cases import Case
from attribution.analysis.tasks.effects import find_mean
from attribution.analysis.tasks.parts import name_of
from attribution.analysis.tasks.passes import Passes, branches_of
from attribution.analysis.tasks.patch_plan import PatchPlan
from attribution.analysis.tasks.samples import ratio_of
from attribution.analysis.tasks.schedule import Schedule
from attribution.analysis.tasks.sums import Sums
from attribution.analysis.tasks.task_places import check_places, places_in
from attribution.engine.bases.basis import Basis
from attribution.interventions.batches import Contrasted
from attribution.interventions.patches import Patch
from attribution.tracing.provenance import computation_key
from dictionaries.distributed import join_world
from dictionaries.storage.user_cache import cache_path
from graphs.io.atomic import check_writable
from graphs.schema.frames import Records
from graphs.schema.kinds import Kind
from graphs.schema.names import NodeName
from graphs.schema.patching import Donor, PatchedPrompt, Patching, SweptPatch, patched_value
from graphs.schema.softmax import Floats
from graphs.schema.tasks import TaskWarning

_FIGURES = ("effect", "standard_error", "share", "share_error")
_PATCHES_A_STAGE = 512  # so that a long sweep of few prompts resumes too


def run_patches(passes: Passes, plan: PatchPlan, donor: Donor | None, restore: bool) -> Patching:
    """Its sums so far are in the user's cache, so that the same call resumes with no file named."""
    rows = passes.rows
    donor = _checked_donor(donor, bool(rows.cases[0].twin), len(rows.cases), restore)
    rows.cases = [case if donor == "twin" else case.without_twin() for case in rows.cases]
    ats = (part.at for part in plan.parts if not part.at.by_name)
    check_places(rows, dict.fromkeys(place for at in ats for place in at.places))
    asked = plan.settings, donor, restore, [case.settings for case in rows.cases]
    request = computation_key(passes.model, passes.dictionaries, asked)
    neurons = sorted({part.layer for part in plan.sources if part.node.kind in (Kind.NEURON, Kind.EXPERT)})
    with join_world(passes.model.device) as world:
        schedule = Schedule(world, _cached_progress(request), request)
        passes = replace(passes, schedule=schedule, with_neurons=neurons)
        found = PatchStudy(passes, plan, donor, restore).run()
        schedule.finish()
    for message in rows.notes:
        warnings.warn(message, TaskWarning, stacklevel=4)
    return found


def _checked_donor(donor: Donor | None, has_twins: bool, n_prompts: int, restore: bool) -> Donor:
    if donor not in (None, *get_args(Donor)):
        raise ValueError(f"the donor is {donor!r:.60}: choose one of {', '.join(get_args(Donor))}")
    chosen = donor or ("twin" if has_twins else "mean")
    if (chosen == "twin" or restore) and not has_twins:
        raise ValueError(
            "the prompts have no twins: give each a counterfactual, or choose the donor mean or zero"
        )
    if restore and chosen != "twin":
        raise ValueError(f"restoring runs the twins with the prompts as donors: leave out the donor {chosen}")
    if chosen == "mean" and n_prompts == 1:
        raise ValueError(
            "the mean of one prompt is that prompt, so nothing would change: give a counterfactual or more "
            "prompts, or choose the donor zero"
        )
    return chosen


def _cached_progress(request: str) -> Path | None:
    """A cache that cannot be written to costs only the chance to resume."""
    path = cache_path("patching", request).with_suffix(".progress")
    try:
        check_writable(path)
    except OSError:
        return None
    return path


@dataclass(frozen=True)
class PatchStudy:
    passes: Passes
    plan: PatchPlan
    donor: Donor
    restore: bool

    def run(self) -> Patching:
        rows = self.passes.rows
        cases = rows.cases
        if self.donor == "mean":
            find_mean(self.passes)
        patches = self.plan.patches
        firsts = range(0, len(patches), _PATCHES_A_STAGE)
        for i, first in enumerate(firsts):
            work = partial(self._add, f"patches from {first}", patches[first : first + _PATCHES_A_STAGE])
            self.passes.run(f"Patching, {i + 1} of {len(firsts)}" if firsts[1:] else "Patching", cases, work)
        sums = self.passes.sums
        tables = [np.stack([sums[f"patches from {i}"][c.number,] for c in cases], 1) for i in firsts]
        table = np.concatenate([tables[0][:2], *(table[2:] for table in tables)])
        if not (is_finite := np.isfinite(table).all(0)).all():
            raise ValueError(
                f"on {rows.unit} {cases[int(is_finite.argmin())].line} the metric is NaN or infinite, "
                "with a patch or without: check it, and the model"
            )
        return self._result(table[0], table[1], table[2:])

    def _add(self, name: str, patches: Sequence[Patch], cases: Sequence[Case]) -> Sums:
        """For each prompt: its metric, its donor's, and then each patch's effect."""
        sums = Sums()
        for branch in branches_of(cases):
            batch = self.passes.contrasted(branch, by_zeros=self.donor == "zero")
            ends = batch.values[[0, 0]] if self.donor == "zero" else batch.values  # zeros have no metric
            if self.restore:
                batch = replace(batch, prompt=batch.baseline, baseline=batch.prompt)
            has_features = any(part.is_feature for part in self.plan.sources)
            features = partial(self._features, branch, batch) if has_features else None
            falls = batch.values[0] - self.passes.patched(branch, batch, patches, features)
            effects = -falls if self.restore else falls
            sums.add_each(name, ((case.number,) for case in cases), torch.cat([ends, effects]).T)
        return sums

    def _features(
        self, cases: Sequence[Case], batch: Contrasted, row: int, residuals: Sequence[Tensor]
    ) -> Callable[[NodeName, int], Tensor]:
        """A mean's features are those of the mean residual, read with the prompt's tokens.

        Where other patches have taken a residual nearer to the twin's, it is read with the twin's tokens.
        """
        case = cases[row]
        ours, theirs = (case.twin, case.tokens) if self.restore else (case.tokens, case.twin or case.tokens)
        live = self.passes.state_of(ours, residuals).basis
        as_twin = cache(lambda: self.passes.state_of(theirs, residuals).basis)
        to_prompt, to_donor = (
            (residuals[-1] - side.x[len(residuals) - 1][row]).norm(dim=-1, keepdim=True)
            for side in (batch.prompt, batch.baseline)
        )
        donor = cache(lambda: self.passes.state_of(theirs, [x[row] for x in batch.baseline.x]).basis)

        def vectors(basis: Basis, node: NodeName, layer: int) -> Tensor:
            activation, directions = basis.direction(node, layer, slice(1, len(ours)))
            return torch.nn.functional.pad(activation[:, None] * directions, (0, 0, 1, 0))

        def change(node: NodeName, layer: int) -> Tensor:
            now = vectors(live, node, layer)
            if self.donor == "twin" and (to_donor < to_prompt).any():
                now = now.where(to_prompt <= to_donor, vectors(as_twin(), node, layer))
            return (0 if self.donor == "zero" else vectors(donor(), node, layer)) - now

        return change

    def _result(self, metric: Floats, of_donor: Floats, effects: Floats) -> Patching:
        rows = self.passes.rows
        cases = rows.cases
        each = self.plan.each
        places = places_in(self.passes.model, cases).values()
        gaps = metric - of_donor

        def figures(own: Floats, has: NDArray[np.bool_]) -> dict[str, Any]:
            found = *ratio_of(own[has]), *ratio_of(own[has], gaps[has])
            return dict(zip(_FIGURES, found, strict=True))

        sweep = []
        for swept, own in zip(self.plan.swept, effects, strict=False):
            has = np.array([any(swept.place in (None, *b.places) for b in case.branches) for case in cases])
            by_prompt = [
                effect if is_there else None for effect, is_there in zip(own.tolist(), has, strict=True)
            ]
            sweep.append(SweptPatch(**vars(swept), **figures(own, has), effects=by_prompt))
        prompts = [
            PatchedPrompt(case.line, float(value), None if self.donor == "zero" else float(other), None, None)
            for case, value, other in zip(cases, metric, of_donor, strict=True)
        ]
        if each is None:
            prompts = [
                replace(row, patched=patched_value(row, effect, self.restore), effect=effect)
                for row, effect in zip(prompts, effects[0].tolist(), strict=True)
            ]
        gap = (None, None) if self.donor == "zero" else ratio_of(gaps)
        own_inputs = self.plan.patches[0].receivers if each is None else ()
        means: dict[str, Any] = (
            dict.fromkeys(_FIGURES) if each else figures(effects[0], np.ones(len(cases), bool))
        )
        return Patching(
            metric=cases[0].branches[-1].metric.metric.description,
            sources=list(
                map(name_of, self.plan.sources if self.plan.receivers or not own_inputs else own_inputs)
            ),
            receivers=list(map(name_of, self.plan.receivers)),
            sides=self.plan.sides,
            at=self.plan.at,
            donor=self.donor,
            restore=self.restore,
            each=each,
            gap=gap[0],
            gap_error=gap[1],
            **means,
            prompts=Records(prompts),
            sweep=Records(sweep, SweptPatch),
            places=[place for place in places if any(swept.place == place.name for swept in self.plan.swept)],
            skipped=dict(sorted(rows.skipped.items())),
            unit=rows.unit,
            warnings=rows.notes,
        )
