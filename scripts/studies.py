"""What the case studies share: their options, their dictionaries, and how they report."""

import argparse
import re
from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any

from matplotlib import pyplot
from toy_training import HOME

import attribution
import graphs

SCALES = (1.0, 0.5, 0.0, -0.5, -1.0, -1.5, -2.0)


class Study:
    def __init__(self, name: str, description: str | None, has_synthetic_version: bool = False) -> None:
        parser = argparse.ArgumentParser(
            description=description, formatter_class=argparse.RawDescriptionHelpFormatter
        )
        parser.add_argument("--model", help="a Hugging Face name or a folder")
        parser.add_argument(
            "--dictionaries", type=Path, help="by default quick ones, trained once with a focus"
        )
        parser.add_argument(
            "--out", type=Path, default=HOME / name, help="where the graph, page and figures go"
        )
        parser.add_argument("--device")
        if has_synthetic_version:
            parser.add_argument(
                "--paper", action="store_true", help="use the paper's prompts, with your model"
            )
        self.name, self.options = name, parser.parse_args()
        if getattr(self.options, "paper", False) and not (self.options.model or self.options.dictionaries):
            parser.error("--paper needs a model that can do the task: give --model or --dictionaries")
        self.options.out.mkdir(parents=True, exist_ok=True)
        self._sweeps: list[graphs.Sweep] = []

    def load(self, model: str | Path | None, **training: Any) -> attribution.Tracer:
        """`model` is the study's own, for a user who names none."""
        options, folder = self.options, self.options.dictionaries
        if folder is None:
            model = options.model or model or ""
            folder = HOME / "dictionaries" / f"{self.name}-{re.sub(r'[^A-Za-z0-9.]+', '-', Path(model).name)}"
            if not folder.exists():
                attribution.train(model, folder, device=options.device, **training)
        self.tracer = attribution.Tracer.load(folder, model=options.model, device=options.device)
        return self.tracer

    def trace(self, prompt: str, answers: Sequence[str], against: str | None = None) -> graphs.Graph:
        """It stops the study if the likeliest next token is none of `answers`, in any case or spacing."""
        run = self.tracer.run(prompt)
        best = run.trace(max_nodes=20).predictions[0]
        print(f"\n{prompt!r} -> {best.token!r} {best.probability:.3f}")
        if best.token.strip().lower() not in (answer.lower() for answer in answers):
            raise SystemExit(f"The model does not do this task: it should say {' or '.join(answers)}")
        return run.trace(target=best.token_id, against=against)

    def steer(self, title: str, graph: graphs.Graph, edits: Any, **options: Any) -> graphs.Sweep:
        sweep = self.tracer.steer(graph, edits, **{"scales": SCALES, **options})
        print(f"\n{title}: {len(sweep.edits)} edits in {len(sweep.heads)} heads")
        for run in (run for run in sweep.runs if run.scale in (0, -2)):
            top = ", ".join(f"{own.token!r} {own.probability:.2f}" for own in run.top[:3])
            control = "none" if run.control is None else f"{run.control:.3f}"
            print(
                f"  scale {run.scale:2g}: p({sweep.target.token!r}) {run.probability:.3f}, control "
                f"{control}; {top}"
            )
        self._sweeps.append(sweep)
        self.draw(f"sweep-{len(self._sweeps)}", graphs.plot_sweep(sweep))
        return sweep

    def draw(self, name: str, ax: Any) -> None:
        ax.figure.savefig(self.options.out / f"{name}.png", dpi=150)
        pyplot.close(ax.figure)

    def finish(self, graph: graphs.Graph, matrix: graphs.TermMatrix) -> None:
        for sweep in (own for own in self._sweeps if own.request == graph.provenance.request):
            graph = graph.with_sweep(sweep)
        self.draw("terms", graphs.plot_terms(matrix))
        graph.save(self.options.out / "graph.h5")
        print(f"\nThe page is {graph.export(self.options.out / 'graph.html')[0]}, with the figures beside it")


def position_of(graph: graphs.Graph, text: str) -> int:
    """Of the token in which `text` first ends."""
    end = "".join(graph.tokens).index(text) + len(text)
    return next(i for i, length in enumerate(accumulate(map(len, graph.tokens))) if length >= end)


def favouring(matrix: graphs.TermMatrix) -> list[tuple[graphs.Component, graphs.Component, float]]:
    """The positive terms between features that the key itself has, largest first."""
    terms = (
        own for own in matrix.terms(200, features_only=True) if own.value > 0 and own.held_by != "rivals"
    )
    return [(own.query, own.key, own.value) for own in terms if own.query and own.key]


def show(graph: graphs.Graph, matrix: graphs.TermMatrix, top: int = 2) -> None:
    roles = "".join(f" ({role})" for role in graph.provenance.head_roles.get(matrix.head, []))
    query, key = (f"{p} {graph.tokens[p]!r}" for p in (matrix.query, matrix.key))
    gap = "" if matrix.gap is None else f", gap {matrix.gap:+.1f}"
    print(
        f"{matrix.head}{roles}: {query} to {key}, attention {matrix.attention:.2f}{gap}, error "
        f"{matrix.shares()['error']:.0%}"
    )
    for first, second, value in favouring(matrix)[:top]:
        print(f"    {value:+.2f}  {first.name} {first.label}  x  {second.name} {second.label}")
