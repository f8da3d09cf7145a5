"""What the checks cost: refusals past a limit, the check of a model's identity, and large graphs.

    python -m scripts.benchmarks.guards [--only refusals] [--only identity] [--only supernodes] [--only sweep]

Each refusal runs in a new process, which may grow by 2 GB once it has imported qktrace and torch.
"""

import argparse
import gzip
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
import psutil
from transformers import AutoModelForCausalLM, AutoTokenizer

from attribution import Tracer
from scripts.benchmarks.timing import in_turns, ratio
from scripts.prompts import GPT2, SALLY

CAPPED = """
import resource, sys, time, psutil
import attribution.tracer, attribution.training, transformers.models.gpt2.modeling_gpt2
from attribution.cli import main
cap = psutil.Process().memory_info().data + 2 * 10**9
resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
start = time.perf_counter()
try:
    main()
finally:
    print(time.perf_counter() - start)
"""
FOLDER = Path(__file__).parents[2] / "tests" / "format_1" / "sae"
REFUSALS = {
    "10^11 scales": "steer g.h5 --node 5.5 --scale=1:0:100000000000",
    "10^8 controls": "steer g.h5 --node 5.5 --controls 100000000",
    "10^6 steered runs": "steer g.h5 --node 5.5 --scale=1:0:1000 --controls 1000",
    "10^9 generated tokens": "steer g.h5 --node 5.5 --generate 1000000000",
    "a prompt of 8 MB": "trace --model model --prompt-file 8mb.txt --out new.h5",
    "a prompt of 0.9 MB": "trace --model model --prompt-file 900kb.txt --out new.h5",
    "that line in --prompts": "trace --model model --prompts 8mb.txt --out new",
    "2 million prompts": "trace --model model --prompts many.txt --out new",
    "a label of 200 kB": f"features {FOLDER} --import long.csv",
    "1 GB of gzipped labels": f"features {FOLDER} --import huge.csv.gz",
    "10^15 training tokens": "train model --out dicts --tokens 1000000000000000",
    "10^9 features a layer": "train model --out dicts --width 1000000000",
}


def refusals() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        AutoModelForCausalLM.from_pretrained(GPT2).save_pretrained(folder / "model")
        AutoTokenizer.from_pretrained(GPT2).save_pretrained(folder / "model")
        Tracer.load(model=folder / "model").trace(SALLY, max_nodes=50).save(folder / "g.h5")
        (folder / "8mb.txt").write_text("the cat " * 10**6)
        (folder / "900kb.txt").write_text("the cat, " * 10**5)
        (folder / "many.txt").write_text("the cat\n" * 2 * 10**6)
        (folder / "long.csv").write_text("name,label\nL1:f0," + "a" * 200_000)
        (folder / "huge.csv.gz").write_bytes(gzip.compress(b"a" * 10**7) * 100)
        for what, command in REFUSALS.items():
            done = subprocess.run(
                [sys.executable, "-c", CAPPED, *command.split()], cwd=folder, capture_output=True, text=True
            )
            message = done.stderr.splitlines()[-1]
            seconds = float(done.stdout.split()[-1])
            print(f"{what:26}{seconds:5.2f} s  status {done.returncode}  {message[-110:]}")


def identity() -> None:
    """A model that qktrace loaded itself needs no check, so it is the baseline for a model object."""
    model = AutoModelForCausalLM.from_pretrained(GPT2)
    checked = Tracer.load(model=model)
    unchecked = Tracer.load(model=GPT2)
    traces = [partial(tracer.trace, SALLY) for tracer in (unchecked, checked)]
    runs = [partial(tracer.run, "The") for tracer in (unchecked, checked)]
    trace, checked_trace, run, checked_run = in_turns([*traces, *runs], 15)
    check = np.subtract(checked_run, run).tolist()
    print(f"a warm trace of {median(trace):.3f} s is with the check {ratio(checked_trace, trace, '.2f')}")
    print(f"the check alone, {median(check):.3f} s, is of that trace {ratio(check, trace, '.3f')}")


def supernodes() -> None:
    """Every two nodes are one supernode."""
    tracer = Tracer.load(model=GPT2)
    large = tracer.trace(SALLY, max_nodes=10_000)
    large = large.prune(max_edges=1_000_000)
    small = large.prune(1_000, max_edges=100_000)
    grouped = []
    for graph in (small, large):
        names = [node.name for node in graph.nodes()]
        grouped.append(graph.group({f"pair {i}": names[i : i + 2] for i in range(0, len(names), 2)}))
    seconds = in_turns([graph.supernodes for graph in grouped], 9)
    for graph, taken in zip(grouped, seconds, strict=True):
        info = graph.info()
        size = f"{info.nodes:,} nodes, {info.edges:,} edges, {info.supernodes:,} supernodes"
        print(f"{size}: {median(taken) * 1e3:.1f} ms")
    print(f"ratio {ratio(seconds[1], seconds[0])}")


def sweep() -> None:
    """How far a sweep of 2,000 scales raises the process's memory, against its budget."""
    budget = 0.4
    tracer = Tracer.load(model=GPT2, memory_gb=budget)
    graph = tracer.trace(SALLY, max_nodes=50)
    process = psutil.Process()
    before = peak = process.memory_info().rss
    with ThreadPoolExecutor(1) as pool:
        job = pool.submit(tracer.steer, graph, "11.5@-1", scales=np.linspace(1, 0, 2000), controls=0)
        while not job.done():
            peak = max(peak, process.memory_info().rss)
            time.sleep(0.005)
    print(
        f"{len(job.result().runs):,} scales: {(peak - before) / 1e9 / budget:.2f} of a budget of {budget} GB"
    )


def main() -> None:
    jobs = {job.__name__: job for job in (refusals, identity, supernodes, sweep)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", action="append", choices=list(jobs))
    for name in parser.parse_args().only or jobs:
        jobs[name]()


if __name__ == "__main__":
    main()
