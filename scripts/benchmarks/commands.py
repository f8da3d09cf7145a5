"""The commands as a user runs them, each in a new process: its seconds and the most memory that it held.

    python -m scripts.benchmarks.commands [--model M] [--dtype D] [--token-features] [--only SECTION]...

start     The first table of `trace`, beside importing torch and transformers and loading the same model.
commands  trace, explain, qk, steer, verify and task on the multiple-choice prompts.
live      What the live viewer's model does: a trace, one score's terms and a sweep.
warm      A later trace in one process, against a float32 forward pass of transformers' model.

This process never imports torch, because Linux hands a parent's peak memory on to its children.
"""

import argparse
import json
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any
from urllib.request import Request, urlopen

import graphs
from scripts.studies.paper_prompts import multiple_choice

QKTRACE = [sys.executable, "-m", "attribution.cli"]
PLAIN_LOAD = """
import sys, torch, transformers
transformers.AutoTokenizer.from_pretrained(sys.argv[1])
transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=sys.argv[2])
"""
TASK_PROMPTS = 3


def finished(process: "subprocess.Popen[str]") -> float:
    """Waits for it, and gives its peak in GB."""
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


def measured(name: str, command: list[str]) -> float:
    """Prints its seconds and its peak, and gives the seconds to its first line of output, or to its end."""
    start = time.perf_counter()
    with tempfile.TemporaryFile("w+") as errors:
        unbuffered = os.environ | {"PYTHONUNBUFFERED": "1"}
        process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors, text=True, env=unbuffered)
        assert process.stdout is not None
        printed = process.stdout.readline()
        first = time.perf_counter() - start
        printed += process.stdout.read()
        peak = finished(process)
        if process.returncode:
            errors.seek(0)
            raise SystemExit(f"{name} failed:\n{printed}{errors.read()}")
    print(f"{name:28} {time.perf_counter() - start:6.1f} s {peak:5.1f} GB", flush=True)
    return first


class Bench:
    def __init__(self, options: argparse.Namespace, folder: Path) -> None:
        self.options = options
        self.folder = folder
        self.rows = multiple_choice()
        self.graph = str(folder / "graph.h5")
        self.loading = ["--model", options.model, "--dtype", options.dtype, "--bos"]
        self.loading += ["--token-features"] * options.token_features
        self.trace = [*QKTRACE, "trace", str(self.rows[0]["prompt"]), *self.loading, "--out", self.graph]
        measured("first trace", self.trace)  # it fills the caches, unless an earlier run has

    def start(self) -> None:
        plain = [sys.executable, "-c", PLAIN_LOAD, self.options.model, self.options.dtype]
        rounds = [
            (measured("import and load", plain), measured("trace", self.trace))
            for _ in range(self.options.repeats)
        ]
        loading, table = map(statistics.median, zip(*rounds, strict=True))
        print(f"first table {table:.1f} s, import and load {loading:.1f} s: {table / loading:.2f} times")

    def commands(self) -> None:
        head, query, key, node = self._leading()
        task = self.folder / "task.json"
        task.write_text(json.dumps(self.rows[:TASK_PROMPTS]))
        score = ["--head", head, "--query", str(query - 1), "--key", str(key)]
        sweep = ["--node", node, "--side", "key", "--heads", head, "--scale", "0,-1", "--controls", "2"]
        for name, arguments in {
            "explain": ["explain", self.graph, "--stored-only"],
            "qk, not in the file": ["qk", self.graph, *score],
            "steer, 2 scales, 2 controls": ["steer", self.graph, *sweep],
            "verify, 20 ablations": ["verify", self.graph, "--ablations", "20"],
            f"task, {TASK_PROMPTS} pairs": ["task", str(task), *self.loading, "--out", f"{task}.h5"],
        }.items():
            measured(name, [*QKTRACE, *arguments])

    def live(self) -> None:
        head, query, key, node = self._leading()
        command = [*QKTRACE, "view", self.graph, "--live", "--no-browser"]
        server = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True)
        assert server.stdout is not None
        address, _, token = server.stdout.readline().split()[1].partition("?")
        asked: dict[str, Any] = {
            "graphs/0/terms": {"head": head, "query": query - 1, "key": key},
            "graphs/0/terms?again": {"head": head, "query": query - 2, "key": key},
            "graphs/0/sweeps": {"edits": [node], "side": "key", "heads": head, "scales": [0]},
            "graphs": {"prompt": self.rows[1]["prompt"]},
        }
        try:
            for route, body in asked.items():
                start = time.perf_counter()
                url = f"{address}api/{route}{'&' if '?' in route else '?'}{token}"
                urlopen(Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})).read()
                print(f"{route:28} {time.perf_counter() - start:6.1f} s", flush=True)
        finally:
            server.terminate()
        print(f"the server's peak {finished(server):25.1f} GB")

    def warm(self) -> None:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            process.submit(warm_traces, self.options).result()

    def _leading(self) -> tuple[str, int, int, str]:
        """A stored score between two positions, and its strongest key-side component."""
        graph = graphs.load(self.graph)
        head, query, key = next(score for score in graph.stored_qk() if 0 < score[2] < score[1] - 1)
        (term,) = graph.qk(head, query, key).terms(1, marginal="key", features_only=True)
        assert term.key is not None
        return head, query, key, term.key.name


def warm_traces(options: argparse.Namespace) -> None:
    import torch
    from transformers import AutoModelForCausalLM

    import attribution
    from scripts.benchmarks import timing

    tracer = attribution.Tracer.load(
        model=options.model, dtype=options.dtype, token_features=options.token_features, bos=True
    )
    prompt = str(multiple_choice()[0]["prompt"])
    ids = torch.tensor([tracer.run(prompt).token_ids])
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype="float32").requires_grad_(False)
    work = [lambda: model(ids, use_cache=False), lambda: tracer.trace(prompt)]
    plain, traced = timing.in_turns(work, options.repeats)
    print(
        f"{ids.numel()} tokens: forward {statistics.median(plain):.2f} s, trace "
        f"{statistics.median(traced):.2f} s, which is {timing.ratio(traced, plain)} passes",
        flush=True,
    )


def main() -> None:
    sections = ("start", "commands", "live", "warm")
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--token-features", action="store_true")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", choices=sections, action="append")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(options, Path(folder))
        for section in options.only or sections:
            print(f"\n{section}", flush=True)
            getattr(bench, section)()


if __name__ == "__main__":
    main()
