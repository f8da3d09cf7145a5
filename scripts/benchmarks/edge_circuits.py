"""Circuits of edges: the faithfulness of the refined ranking, of the gradients' and of random edges.

python -m scripts.benchmarks.edge_circuits [TASK ...] [--model M]

64 pairs rank and refine, and 32 others judge. The time is that of adding edges to the finished task, and so
covers the judging too.
"""

import argparse
import time
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import attribution
import graphs
from scripts import prompts

PAIRS = 96
TASKS = {
    "indirect-object": (prompts.indirect_object(PAIRS, flipped=True), None),
    "greater-than": (prompts.greater_than(PAIRS), "probability"),
    "agreement": (prompts.agreement(PAIRS), None),
}


def show(name: str, task: graphs.Task, seconds: float) -> None:
    print(f"{name}: {task.chosen_on} pairs rank and {task.held_out} judge, in {seconds:.0f} s")
    print("edges", *(f"{point.edges:,}" for point in task.edge_faithfulness), "area", sep=" | ")
    for ranking in ("value", "unrefined", "random"):
        values = (f"{getattr(point, ranking):z.2f}" for point in task.edge_faithfulness)
        print(ranking, *values, f"{task.edge_areas[ranking]:.4f}", sep=" | ")
    print("error", *(f"{point.error:.2f}" for point in task.edge_faithfulness), sep=" | ", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("tasks", nargs="*", default=list(TASKS), help=", ".join(TASKS))
    parser.add_argument("--model", default=prompts.GPT2)
    parser.add_argument("--seed", type=int, default=1, help="the settings were chosen with seed 0")
    options = parser.parse_args()
    tracer = attribution.Tracer.load(model=options.model)
    for name in options.tasks:
        rows, metric = TASKS[name]
        with TemporaryDirectory() as folder:
            study = partial(tracer.task, rows, Path(folder) / "task.h5", leading=0, sizes=[0], held_out=1 / 3)
            study = partial(study, metric=metric, seed=options.seed)
            study()
            start = time.perf_counter()
            show(name, study(edges=True), time.perf_counter() - start)


if __name__ == "__main__":
    main()
