"""Running some patches over a task's prompts, and their means."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from attribution.analysis.tasks.cases import Case, Rows
from attribution.analysis.tasks.effects import try_prompts
from attribution.analysis.tasks.parts import name_of
from attribution.analysis.tasks.passes import Passes, branches_of
from attribution.analysis.tasks.patch_plan import PatchPlan
from attribution.analysis.tasks.schedule import BatchSizes, Schedule
from attribution.analysis.tasks.sums import Sums, ratio, ratio_moments
from attribution.engine.bases.basis import Basis
from attribution.interventions.batches import Contrasted
from attribution.interventions.patches import Patch
from graphs.schema.frames import Records
from graphs.schema.names import NodeName
from graphs.schema.patching import Donor, Each, PatchedPrompt, Patching, SweptPatch, patched_value
from graphs.schema.softmax import Floats
from graphs.schema.tasks import Place

_FIGURES = ("effect", "standard_error", "share", "share_error")
_PATCHES_A_STAGE = 512  # so that a long sweep of few prompts resumes too


def mean_and_error(values: Floats) -> tuple[float, float | None]:
    n = len(values)
    return float(values.mean()), float(values.std(ddof=1)) / math.sqrt(n) if n > 1 else None


@dataclass(frozen=True)
class PatchStudy:
    passes: Passes
    plan: PatchPlan
    rows: Rows
    donor: Donor
    restore: bool

    def run(
        self, schedule: Schedule, sizes: BatchSizes, each: Each | None, places: Sequence[Place]
    ) -> Patching:
        cases = self.rows.cases
        if self.donor == "mean":
            schedule.run("Averaging", cases, partial(try_prompts, self.passes), sizes)
        patches = self.plan.patches
        firsts = range(0, len(patches), _PATCHES_A_STAGE)
        for i, first in enumerate(firsts):
            work = partial(self._add, f"patches from {first}", patches[first : first + _PATCHES_A_STAGE])
            schedule.run(
                f"Patching, {i + 1} of {len(firsts)}" if firsts[1:] else "Patching", cases, work, sizes
            )
        tables = [np.stack([schedule.sums[f"patches from {i}"][c.number,] for c in cases], 1) for i in firsts]
        table = np.concatenate([tables[0][:2], *(table[2:] for table in tables)])
        if not (is_finite := np.isfinite(table).all(0)).all():
            raise ValueError(
                f"on {self.rows.unit} {cases[int(is_finite.argmin())].line} the metric is NaN or infinite, "
                "with a patch or without: check it, and the model"
            )
        return self._result(table[0], table[1], table[2:], each, places)

    def _add(self, name: str, patches: Sequence[Patch], cases: Sequence[Case]) -> Sums:
        """For each prompt: its metric, its donor's, and then each patch's effect."""
        sums = Sums()
        for branch in branches_of(cases):
            batch = self.passes.contrasted(branch, by_zeros=self.donor == "zero")
            ends = batch.values[[0, 0]] if self.donor == "zero" else batch.values  # zeros have no metric
            if self.restore:
                batch = replace(batch, prompt=batch.baseline, baseline=batch.prompt)
            has_features = any(part.feature for part in self.plan.sources)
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

    def _result(
        self, metric: Floats, of_donor: Floats, effects: Floats, each: Each | None, places: Sequence[Place]
    ) -> Patching:
        cases = self.rows.cases
        gaps = metric - of_donor

        def figures(own: Floats, has: NDArray[np.bool_]) -> dict[str, Any]:
            found = *mean_and_error(own[has]), *ratio(ratio_moments(own[has], gaps[has]))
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
        gap = (None, None) if self.donor == "zero" else mean_and_error(gaps)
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
            skipped=dict(sorted(self.rows.skipped.items())),
            unit=self.rows.unit,
            warnings=self.rows.notes,
        )
