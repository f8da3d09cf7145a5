"""What the studies of SmolLM2-1.7B share: a task finds the heads, and features of their layers say why."""

import json
import warnings
from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import Any, Literal

import attribution
import graphs
from scripts.studies.common import print_outcome, study_parser

MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
SIZES = (10, 30, 100)  # of the circuits that are judged
CONTROLS = 3  # of each kind
SCALES = (1, 0, -2)


class TaskStudy:
    def __init__(self, name: str, description: str | None) -> None:
        parser = study_parser(name, description, "what the study needs, which is trained once")
        parser.set_defaults(model=MODEL, dtype="bfloat16")
        self.options = parser.parse_args()
        self.out = self.options.out
        self.out.mkdir(parents=True, exist_ok=True)
        self.loading = {"device": self.options.device, "dtype": self.options.dtype, "bos": True}
        warnings.filterwarnings("ignore", "on this prompt")  # the studies print the error's share themselves

    def tracer(self, dictionaries: Any = None, **more: Any) -> attribution.Tracer:
        return attribution.Tracer.load(dictionaries, model=self.options.model, **self.loading, **more)

    def task(self, tracer: attribution.Tracer, name: str, rows: Sequence[Any], leading: int) -> graphs.Task:
        """Runs the task with no dictionaries, unless its file is there, and prints its leading heads."""
        task = tracer.task(rows, self.out / f"{name}.h5", leading=leading, sizes=SIZES, held_out=1 / 3)
        print_outcome(task, self.out / f"{name}.html")
        print(
            "Faithfulness:", ", ".join(f"{kept.heads} heads {kept.value:.2f}" for kept in task.faithfulness)
        )
        for account in task.accounts:
            looks = (
                f"[{look.key}] {look.attention:.2f} ({look.twin_attention:.2f})" for look in account.looks[:3]
            )
            routes = (f"{route.side} {route.effect:+.2f}" for route in account.routes)
            print(
                f"{account.head:6} {account.effect:+.2f}, patched {account.patched:+.2f}; from "
                f"[{account.query}] to {', '.join(looks)}; by its {', '.join(routes)}"
            )
        return task

    def with_dictionaries(
        self, heads: Sequence[str], texts: Sequence[str], context: int
    ) -> attribution.Tracer:
        """SAEs of the layers that these heads read, and of no others."""
        layers = sorted(set(map(layer_of, heads)))
        folder = self.options.dictionaries or self.out / f"dictionaries-{'-'.join(map(str, layers))}"
        if not folder.exists():
            corpus = self.out / "corpus.jsonl"
            corpus.write_text("".join(f"{json.dumps({'text': text})}\n" for text in texts), encoding="utf-8")
            sizes: dict[str, Any] = {"tokens": 6000, "context": context, "width": 512, "k": 16, "epochs": 40}
            attribution.train(self.options.model, folder, layers=layers, text=corpus, **sizes, **self.loading)
        tracer = self.tracer(folder)
        if tracer.dictionaries is not None and (manifest := tracer.dictionaries.manifest) is not None:
            explained = (f"{row.variance_explained:.2f} in layer {row.layer}" for row in manifest.quality)
            print(f"\nSAEs trained on {manifest.corpus.tokens:,} tokens explain {', '.join(explained)}")
        return tracer

    def save(self, name: str, graph: graphs.Graph, sweeps: Iterable[graphs.Sweep]) -> None:
        for sweep in sweeps:
            graph = graph.with_sweep(sweep)
        graph.save(self.out / f"{name}.h5", overwrite=True)
        print(f"The page is {graph.export(self.out / f'{name}.html')[0]}")


def layer_of(head: str) -> int:
    return int(head.partition(".")[0])


def looking_at(task: graphs.Task, places: Sequence[str], least: float) -> list[str]:
    """The leading heads that help, and give these places that much attention from the last position."""
    return [
        account.head
        for account in task.accounts
        if account.query == "last"
        and account.effect > 0
        and sum(look.attention for look in account.looks if look.key in places) >= least
    ]


def mean_marginals(matrices: Sequence[graphs.TermMatrix], side: Literal["query", "key"]) -> dict[str, float]:
    """Each unit's marginal, as a mean over the matrices, largest first. An absent one counts as zero."""
    totals: dict[str, float] = defaultdict(float)
    for matrix in matrices:
        components = matrix.queries if side == "query" else matrix.keys
        for component, value in zip(components, matrix.marginal(side).tolist(), strict=True):
            totals[component.name.partition("@")[0]] += value / len(matrices)
    return dict(sorted(totals.items(), key=lambda item: -item[1]))


def learned(marginals: dict[str, float]) -> list[str]:
    """The SAE's features that favour the key, the strongest first."""
    return [unit for unit, value in marginals.items() if ":f" in unit and value > 0]


def print_sweeps(title: str, sweeps: Sequence[graphs.Sweep]) -> None:
    """The target's mean probability and logit at each scale, beside the controls', and each top token."""
    if not sweeps:
        print(f"\n{title}: no prompt has any of them")
        return
    print(f"\n{title}, on {len(sweeps)} prompts")
    for runs in zip(*(sweep.runs for sweep in sweeps), strict=True):
        results = defaultdict(list, edited=[(run.probability, run.logit) for run in runs])
        for run in runs:
            if run.control is not None and run.control_logit is not None:
                results["random"].append((run.control, run.control_logit))
            for control in run.other_controls:
                results[control.kind].append((control.probability, control.logit))
        means = (
            f"{kind} {fmean(p for p, _ in pairs):.2f} ({fmean(logit for _, logit in pairs):+.1f})"
            for kind, pairs in results.items()
        )
        tops = " ".join(f"{run.top[0].token!r} {run.top[0].probability:.2f}" for run in runs)
        print(f"  scale {runs[0].scale:2g}: {', '.join(means)}; {tops}")
