"""What the case studies share: their options, their dictionaries, and how they report."""

import argparse
import re
from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
from matplotlib import pyplot
from platformdirs import user_cache_path
from transformers import AutoModelForCausalLM, AutoTokenizer

import attribution
import dictionaries
import graphs

HOME = user_cache_path("qktrace") / "studies"
SCALES = (1.0, 0.5, 0.0, -0.5, -1.0, -1.5, -2.0)


def study_parser(name: str, description: str | None, without: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", help="a Hugging Face name or a folder")
    parser.add_argument("--dictionaries", type=Path, help=f"by default {without}")
    parser.add_argument("--out", type=Path, default=HOME / name, help="where the graph, page and figures go")
    parser.add_argument(
        "--device", default=torch.accelerator.current_accelerator(check_available=True) or "cpu"
    )
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16", "float16"])
    return parser


def print_outcome(task: graphs.Task, page: Path) -> None:
    metric = task.metric
    print(f"The page is {task.export(page)[0]}")
    print(
        f"Right on {metric.right} of {metric.prompts} prompts: {metric.prompt:+.2f}, twins {metric.twin:+.2f}"
    )


class Study:
    """A study of one prompt, with dictionaries that are focused on it."""

    def __init__(self, name: str, description: str | None, model: str) -> None:
        """`model` is for a user who names none."""
        self.name = name
        self.options = options = study_parser(name, description, "quick ones, trained once").parse_args()
        named = options.model or (
            options.dictionaries and dictionaries.Dictionaries.load(options.dictionaries).model_name
        )
        self._source = str(named or model)
        self.model = AutoModelForCausalLM.from_pretrained(self._source, dtype=options.dtype).to(
            options.device
        )
        self.tokenizer = AutoTokenizer.from_pretrained(self._source)
        self._sweeps: list[graphs.Sweep] = []

    def answer(self, prompt: str, right: Sequence[str]) -> int:
        """The model's likeliest token. The study stops, before any training, if that is not `right`."""
        ids = self.tokenizer.encode(prompt, add_special_tokens=False)
        bos = (
            self.tokenizer.eos_token_id
            if self.tokenizer.bos_token_id is None
            else self.tokenizer.bos_token_id
        )
        with torch.no_grad():
            shares = (
                self.model(torch.tensor([[bos, *ids]], device=self.model.device))
                .logits[0, -1]
                .float()
                .softmax(0)
            )

        best = int(shares.argmax())
        print(f"{prompt!r} -> {self.tokenizer.decode([best])!r} {shares[best]:.3f}")
        if self.tokenizer.decode([best]).strip().lower() not in map(str.lower, right):
            raise SystemExit(f"The model does not do this task: it should say {' or '.join(right)}")
        return best

    def load(self, **training: Any) -> attribution.Tracer:
        if (folder := self.options.dictionaries) is None:
            folder = (
                HOME
                / "dictionaries"
                / f"{self.name}-{re.sub(r'[^A-Za-z0-9.]+', '-', Path(self._source).name)}"
            )
            if not folder.exists():
                attribution.train(self.model, folder, tokenizer=self.tokenizer, bos=True, **training)
        self.options.out.mkdir(parents=True, exist_ok=True)
        self.tracer = attribution.Tracer.load(folder, model=self.model, tokenizer=self.tokenizer, bos=True)
        return self.tracer

    def steer(self, title: str, graph: graphs.Graph, edits: Any, **options: Any) -> graphs.Sweep:
        sweep = self.tracer.steer(graph, edits, **{"scales": SCALES, **options})
        print(f"\n{title}: {len(sweep.edits)} edits in {len(sweep.heads)} heads")
        for run in (run for run in sweep.runs if run.scale in (0, -2)):
            top = ", ".join(f"{guess.token!r} {guess.probability:.2f}" for guess in run.top[:3])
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
        for sweep in (sweep for sweep in self._sweeps if sweep.request == graph.provenance.request):
            graph = graph.with_sweep(sweep)
        self.draw("terms", graphs.plot_terms(matrix))
        graph.save(self.options.out / "graph.h5")
        print(f"\nThe page is {graph.export(self.options.out / 'graph.html')[0]}, with the figures beside it")


def print_attention(sweep: graphs.Sweep, query: int) -> None:
    changes = next(run for run in sweep.runs if run.scale == 0).attention
    for change in (change for change in changes if change.query == query):
        where = f"{change.head} from {change.query} to {change.key}"
        print(f"  at scale 0, {where}: {change.before:.2f} -> {change.after:.2f}")


def activation_size(run: attribution.Run, name: str, position: int) -> float:
    """The length of a feature's component at another position or in another prompt; 0 if it is inactive."""
    vector = run.components(int(name[1 : name.index(":")])).get(at(name, position))
    return 0.0 if vector is None else float(vector.norm())


def at(name: str, position: int) -> str:
    return f"{name.partition('@')[0]}@{position}"


def position_of(graph: graphs.Graph, text: str) -> int:
    """Of the token in which `text` first ends."""
    end = "".join(graph.tokens).index(text) + len(text)
    return next(i for i, length in enumerate(accumulate(map(len, graph.tokens))) if length >= end)


def favouring(matrix: graphs.TermMatrix) -> list[tuple[graphs.Component, graphs.Component, float]]:
    """The positive terms between features that the key itself has, largest first."""
    terms = (
        term for term in matrix.terms(200, features_only=True) if term.value > 0 and term.held_by != "rivals"
    )
    return [(term.query, term.key, term.value) for term in terms if term.query and term.key]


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
