"""From a task's rows to its file: alone or under torchrun, resumed, or added to when it is done already."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from attribution.analysis.tasks.cases import Case, split
from attribution.analysis.tasks.parts import Namer, Names
from attribution.analysis.tasks.passes import Passes
from attribution.analysis.tasks.schedule import Schedule
from attribution.analysis.tasks.settings import Settings
from attribution.analysis.tasks.study import Study
from attribution.analysis.tasks.task_places import check_places
from attribution.models.model import unpadded
from attribution.tracing.prompt_batch import exclusive_world
from attribution.tracing.provenance import computation_key
from graphs import Graph, Task, load
from graphs.graph import data_of
from graphs.io.hdf5 import is_hdf5
from graphs.schema.tasks import TaskWarning
from graphs.task import task_of

_TOLD_ROWS = 20


def run_task(
    passes: Passes,
    settings: Settings,
    keep: Names,
    refine: bool | None,
    out: Path | None,
    trace: Callable[..., Graph],
) -> Task:
    """`refine` is `None` if no edges are asked for. `trace` gives the graph of the example."""
    rows = passes.rows
    names, circuit, places = Namer(passes.model, passes.dictionaries).circuit(keep)
    if circuit is not None and not settings.held_out:
        raise ValueError("a circuit to keep is judged on held-out prompts: hold some out")
    cases = rows.cases = split(rows.cases, settings.held_out, settings.seed)
    check_places(rows, places)
    if refine is not None or (circuit and circuit.edges):
        passes.sizes(of_edges=True)  # so that edges that do not fit are refused before any work
    asked = settings, rows.skipped, rows.notes, [case.settings for case in cases]
    request = computation_key(passes.model, passes.dictionaries, asked)
    taken = f"another run is making {out}: wait for it, or choose another file"
    progress_file = out and out.with_name(f"{out.name}.progress")
    with exclusive_world(passes.model.device, progress_file, taken) as world:
        schedule = Schedule(world, progress_file, request)
        study = Study(replace(passes, schedule=schedule, steps=settings.steps), settings)
        for line, problem in sorted(rows.skipped.items())[:_TOLD_ROWS]:
            schedule.tell(f"{rows.unit} {line} is passed over: {problem}")
        data = data_of(load(out)) if out and world.broadcast(lambda: _holds(out, request)) else None
        if data is None and out is not None and out.exists():
            schedule.tell(
                f"{out} is of other prompts or settings, so all is run anew, and it will be set aside."
            )
        ranked = data and data.task and data.task.edge_ranking
        lacks_edges = refine is not None and not (ranked and ranked.is_refined == refine)
        if is_changed := data is None or circuit is not None or lacks_edges:
            study.try_prompts()
        if data is None or data.task is None:
            result = study.result(request)
            data = data_of(_example(trace, study.example(), settings.steps))
        else:
            schedule.tell(f"{out} has this task already.")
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
        schedule.finish()
        world.barrier()
    for message in task.warnings:
        warnings.warn(message, TaskWarning, stacklevel=4)
    return task


def _example(trace: Callable[..., Graph], case: Case, steps: int | None) -> Graph:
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
        return trace(unpadded(case.tokens[: case.length]), **asked)


def _holds(out: Path, request: str) -> bool:
    try:
        found = data_of(load(out)).task if is_hdf5(out) else None
    except ValueError:  # saving sets a damaged file aside
        return False
    return found is not None and found.request == request
