"""A task from its rows to its file: alone or under torchrun, resumed, or added to when it is done already."""

import sys
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tqdm import tqdm

from attribution.analysis.tasks.cases import Case, read_rows, split
from attribution.analysis.tasks.passes import Passes, StateOf
from attribution.analysis.tasks.schedule import Schedule
from attribution.analysis.tasks.settings import Names, Settings, named_circuit
from attribution.analysis.tasks.study import Study
from attribution.inputs.prompt_files import Entry
from attribution.models.model import Model, unpadded
from attribution.tracing.memory import Budget, task_batch_size
from attribution.tracing.prompt_batch import exclusive_world
from attribution.tracing.provenance import computation_key
from dictionaries.attached import Attached
from graphs import Graph, Task, load
from graphs.graph import data_of
from graphs.io.hdf5 import is_hdf5
from graphs.io.store import check_destination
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

    def run(
        self,
        entries: Sequence[Entry],
        shared: dict[str, Any],
        settings: Settings,
        keep: Names,
        out: Path | None,
    ) -> Task:
        names, circuit = named_circuit(self.model, self.dictionaries, keep)
        if circuit is not None and not settings.held_out:
            raise ValueError("a circuit to keep is judged on held-out prompts: hold some out")
        progress_file = _progress_file(out)
        rows = read_rows(self.model, entries, shared)
        rows.check_enough(settings.min_usable)
        cases = rows.cases = split(rows.cases, settings.held_out, settings.seed)
        by_length = {len(case.tokens): case.tokens for case in cases}
        batch_sizes = {
            n: task_batch_size(self.model, self.budget_of(tokens), n) for n, tokens in by_length.items()
        }
        asked = settings, rows.skipped, rows.notes, [case.settings for case in cases]
        request = computation_key(self.model, self.dictionaries, asked)

        taken = f"another run is making {out}: wait for it, or choose another file"
        with exclusive_world(self.model.device, progress_file, taken) as world:

            def tell(line: str) -> None:
                if world.is_main:
                    tqdm.write(printable(line), sys.stderr)

            for line, problem in sorted(rows.skipped.items())[:_TOLD_ROWS]:
                tell(f"{rows.unit} {line} is passed over: {problem}")
            schedule = Schedule(world, progress_file, request, batch_sizes)
            passes = Passes(self.model, self.dictionaries, self.state_of, schedule.sums, settings.steps)
            study = Study(passes, schedule, settings, rows, tell)
            is_done = world.broadcast(lambda: _holds(out, request))
            if circuit is not None or not is_done:
                study.try_prompts()
            if is_done and out is not None:
                tell(f"{out} has this task already.")
                data = data_of(load(out))
            else:
                result = study.result(request)
                data = replace(data_of(self._example(study.example(), settings.steps)), task=result)
            if circuit is not None and data.task is not None:
                data = replace(data, task=study.with_circuit(data.task, names, circuit))
            task = task_of(Graph(data))
            world.barrier()
            if out is not None and world.is_main and (circuit is not None or not is_done):
                task.save(out)
            schedule.finish()
            world.barrier()
        for message in task.warnings:
            warnings.warn(message, TaskWarning, stacklevel=4)
        return task

    def _example(self, case: Case, steps: int | None) -> Graph:
        asked = dict(case.asked)
        metric = case.metric.metric
        # A trace would weight several logits by their probabilities.
        if metric.weights not in ([], [1], [1, -1]):
            asked["metric"] = metric.measure
        if case.twin:
            asked |= {
                "counterfactual": unpadded(case.twin),
                "estimate": "gradient" if steps == 0 else None,
                "steps": steps or None,
            }
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)  # the graph carries them
            return self.trace(unpadded(case.tokens), **asked)


def _progress_file(out: Path | None) -> Path | None:
    """Refuses an `out` that cannot be written, before any work."""
    if out is None:
        return None
    check_destination(out)
    return out.with_name(f"{out.name}.progress")


def _holds(out: Path | None, request: str) -> bool:
    try:
        found = data_of(load(out)).task if out is not None and is_hdf5(out) else None
    except ValueError:  # saving sets a damaged file aside
        return False
    return found is not None and found.request == request
