"""From a task's rows to a result: alone or under torchrun, resumed, or added to when it is done already."""

import sys
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import get_args

from tqdm import tqdm

from attribution.analysis.tasks.cases import Case, Rows, split
from attribution.analysis.tasks.edge_search import edge_batch_sizes
from attribution.analysis.tasks.effects import try_prompts
from attribution.analysis.tasks.parts import Namer, Names
from attribution.analysis.tasks.passes import Passes, StateOf
from attribution.analysis.tasks.patch_plan import PatchPlan
from attribution.analysis.tasks.patch_study import PatchStudy
from attribution.analysis.tasks.schedule import BatchSizes, Schedule
from attribution.analysis.tasks.settings import Settings
from attribution.analysis.tasks.study import Study
from attribution.analysis.tasks.sums import Sums
from attribution.analysis.tasks.task_places import check_places, places_in
from attribution.models.model import Model, unpadded
from attribution.tracing.memory import Budget, task_batch_size
from attribution.tracing.prompt_batch import exclusive_world
from attribution.tracing.provenance import computation_key
from dictionaries.attached import Attached
from dictionaries.distributed import World, join_world
from dictionaries.storage.user_cache import cache_path
from graphs import Graph, Task, load
from graphs.graph import data_of
from graphs.io.atomic import check_writable
from graphs.io.hdf5 import is_hdf5
from graphs.schema.patching import Donor, Each, Patching
from graphs.schema.tasks import TaskWarning
from graphs.schema.tokens import printable
from graphs.task import task_of

_TOLD_ROWS = 20


@dataclass(frozen=True)
class TaskRunner:
    model: Model
    dictionaries: Attached | None
    state_of: StateOf
    budget_of: Callable[[Sequence[int]], Budget]
    trace: Callable[..., Graph]

    def run(self, rows: Rows, settings: Settings, keep: Names, refine: bool | None, out: Path | None) -> Task:
        """`refine` is `None` if no edges are asked for."""
        names, circuit, places = Namer(self.model, self.dictionaries).circuit(keep)
        if circuit is not None and not settings.held_out:
            raise ValueError("a circuit to keep is judged on held-out prompts: hold some out")
        cases = rows.cases = split(rows.cases, settings.held_out, settings.seed)
        check_places(cases, rows.unit, places)
        if refine is not None or (circuit and circuit.edges):
            edge_batch_sizes(self.passes(Sums()), cases)
        asked = settings, rows.skipped, rows.notes, [case.settings for case in cases]
        request = computation_key(self.model, self.dictionaries, asked)
        taken = f"another run is making {out}: wait for it, or choose another file"
        progress_file = out and out.with_name(f"{out.name}.progress")
        with exclusive_world(self.model.device, progress_file, taken) as world:
            study = self._study(world, progress_file, request, settings, rows)
            for line, problem in sorted(rows.skipped.items())[:_TOLD_ROWS]:
                study.tell(f"{rows.unit} {line} is passed over: {problem}")
            data = data_of(load(out)) if out and world.broadcast(lambda: _holds(out, request)) else None
            if data is None and out is not None and out.exists():
                study.tell(
                    f"{out} is of other prompts or settings, so all is run anew, and it will be set aside."
                )
            ranked = data and data.task and data.task.edge_ranking
            lacks_edges = refine is not None and not (ranked and ranked.is_refined == refine)
            if is_changed := data is None or circuit is not None or lacks_edges:
                study.try_prompts()
            if data is None or data.task is None:
                result = study.result(request)
                data = data_of(self._example(study.example(), settings.steps))
            else:
                study.tell(f"{out} has this task already.")
                result = data.task
                data = replace(data, function=cases[0].metric.function)  # which no file holds
            if circuit is not None:
                result = study.with_circuit(result, names, circuit)
            if lacks_edges:
                result = study.with_edges(result, bool(refine))
            task = task_of(Graph(replace(data, task=result)))
            world.barrier()
            if out is not None and world.is_main and is_changed:
                task.save(out)
            study.schedule.finish()
            world.barrier()
        for message in task.warnings:
            warnings.warn(message, TaskWarning, stacklevel=4)
        return task

    def patch(
        self, rows: Rows, plan: PatchPlan, each: Each | None, donor: Donor | None, restore: bool
    ) -> Patching:
        """Its sums so far are in the user's cache, so that the same call resumes with no file named."""
        donor = _checked_donor(donor, bool(rows.cases[0].twin), len(rows.cases), restore)
        ats = (part.at for part in plan.parts if not part.at.by_name)
        rows.cases = [case if donor == "twin" else case.without_twin() for case in rows.cases]
        check_places(rows.cases, rows.unit, dict.fromkeys(place for at in ats for place in at.places))
        places = list(places_in(self.model, rows.cases).values())
        sizes = self.batch_sizes(rows.cases)
        asked = plan.settings, donor, restore, [case.settings for case in rows.cases]
        request = computation_key(self.model, self.dictionaries, asked)
        with join_world(self.model.device) as world:
            schedule = Schedule(world, _cached_progress(request), request)
            neurons = sorted({part.layer for part in plan.sources if part.site in ("neuron", "expert")})
            study = PatchStudy(
                replace(self.passes(schedule.sums), with_neurons=neurons), plan, rows, donor, restore
            )
            found = study.run(schedule, schedule.agreed(sizes), each, places)
            schedule.finish()
        for message in rows.notes:
            warnings.warn(message, TaskWarning, stacklevel=4)
        return found

    def alone(self, rows: Rows, steps: int | None = None) -> Study:
        """For one more question about a task's rows, in this process and with nothing saved."""
        study = self._study(World(), None, "", Settings(steps, 1, (), 0.0, 0, 0.0), rows)
        if not rows.cases[0].twin:
            study.run("Averaging", rows.cases, partial(try_prompts, study.passes))
        return study

    def passes(self, sums: Sums, steps: int | None = None) -> Passes:
        return Passes(self.model, self.dictionaries, self.state_of, sums, steps, self.budget_of)

    def batch_sizes(self, cases: Sequence[Case]) -> BatchSizes:
        longest = {case.shape: max((b.tokens for b in case.branches), key=len) for case in cases}
        return {
            shape: task_batch_size(self.model, self.budget_of(tokens), len(tokens))
            for shape, tokens in longest.items()
        }

    def _study(self, world: World, path: Path | None, request: str, settings: Settings, rows: Rows) -> Study:
        def tell(line: str) -> None:
            if world.is_main:
                tqdm.write(printable(line), sys.stderr)

        sizes = self.batch_sizes(rows.cases)
        schedule = Schedule(world, path, request)
        passes = self.passes(schedule.sums, settings.steps)
        return Study(passes, schedule, settings, rows, tell, schedule.agreed(sizes))

    def _example(self, case: Case, steps: int | None) -> Graph:
        asked = dict(case.asked)
        metric = case.metric.metric
        # A trace would weight several logits by their probabilities.
        if metric.weights not in ([], [1], [1, -1]):
            asked["metric"] = metric.measure
        if case.twin:
            asked |= {
                "counterfactual": unpadded(case.twin[: case.length]),
                "estimate": "gradient" if steps == 0 else None,
                "steps": steps or None,
            }
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)  # the graph carries them
            return self.trace(unpadded(case.tokens[: case.length]), **asked)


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


def _holds(out: Path | None, request: str) -> bool:
    try:
        found = data_of(load(out)).task if out is not None and is_hdf5(out) else None
    except ValueError:  # saving sets a damaged file aside
        return False
    return found is not None and found.request == request
