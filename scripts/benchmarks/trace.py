"""What a trace costs, and how well its effects predict ablations, each as a ratio from one run.

    python -m scripts.benchmarks.trace [--dictionaries DIR] [--baseline CHECKOUT] [--only SECTION]...
    python -m scripts.benchmarks.trace --device cuda --shape llama-8b --dtype bfloat16 --no-dictionaries

cost       A default trace, with the dictionaries and with none, against one plain forward pass of
           transformers' model. Both multiply with torch's own kernels. Every round takes text that the
           run has not seen, and the cache of measured tokens starts empty.
baseline   A default trace against the same one by the source in CHECKOUT, each in a process of its own.
memory     The peak of a new process that loads the model, then traces and saves the longest prompt.
           On a GPU it is the most that torch had allocated there.
sums       The worst of `Tracer.verify`'s sums, at each length.
edges      Every edge of a short prompt against the rate of a large matrix product. Only the operations of
           matrix products that really run are counted, so work that the engine avoids earns it nothing.
autograd   The same edges against batched autograd.
ablations  `Tracer.verify` on varied prompts.
"""

import argparse
import multiprocessing
import os
import resource
import statistics
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import cache, partial
from itertools import islice, product
from pathlib import Path
from typing import Any

import psutil
import torch
from huggingface_hub.constants import HF_HOME
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import attribution
import dictionaries
from scripts.benchmarks import shapes, timing
from scripts.benchmarks.autograd_baseline import Baseline
from scripts.prompts import SALLY

TIGHT_BUDGET_GB = 0.8
WITHOUT_DICTIONARIES = ("cost", "memory", "sums")
TOLERANCE = 1e-4  # of a block's largest edge
PRODUCT_SIZE = 3072
VARIED_PROMPTS = (
    SALLY,
    "When Mary and John went to the store, John gave a drink to",
    "The Eiffel Tower stands in the middle of the city of",
    "The war lasted from the year 1732 to the year 17",
    "The keys to the old wooden cabinet in the hall",
    "def area(width, height):\n    return width *",
    "Monday, Tuesday, Wednesday, Thursday,",
    "The nurse looked at the chart again, and said that",
    "Shares fell sharply on Friday after the company cut its full-year",
    '"I never want to see you again," she said, and slammed the',
    "Je ne sais pas pourquoi il est parti sans dire un",
    "Water is made of two elements, hydrogen and",
)


class Bench:
    def __init__(self, options: argparse.Namespace) -> None:
        self.folder, self.device, self.repeats = options.dictionaries, options.device, options.repeats
        self.checkout, self.lengths, self.dtype = options.baseline, options.lengths, options.dtype
        self.tight_budget = options.memory_gb
        if self.folder is None:
            self.model = timing.model(options)
            print(f"{self.model}, {self.dtype}")
        elif (manifest := dictionaries.Dictionaries.load(self.folder).manifest) is None:
            raise SystemExit(f"{self.folder} has no manifest: give dictionaries that `qktrace train` wrote")
        else:
            self.model, self.layers = manifest.model.name, range(manifest.model.n_layers)
            self.k = manifest.settings.k
            print(f"{self.model}, k={manifest.settings.k}, width {manifest.settings.width:,}, {self.dtype}")
        self.load = partial(attribution.Tracer.load, model=self.model, device=self.device, dtype=self.dtype)
        self.tracer = self.load(self.folder)
        text = options.text.read_text() if options.text else shapes.prose()
        self.unused = iter(AutoTokenizer.from_pretrained(self.model)(text, verbose=False)["input_ids"])
        self.bos = self.tracer.run("a").token_ids[0]

    def prompts(self, length: int) -> list[list[int]]:
        """One for each round. No stretch of the text is handed out twice."""
        prompts = [[self.bos, *islice(self.unused, length - 1)] for _ in range(self.repeats + 1)]
        if len(prompts[-1]) < length:
            raise SystemExit(f"the text runs out at prompts of {length:,} tokens: give a longer --text")
        return prompts

    def tracers(self) -> dict[str, attribution.Tracer]:
        if self.folder is None:
            return {"no dictionaries": self.tracer}
        return {"dictionaries": self.tracer, "no dictionaries": self.load()}

    def cost(self) -> None:
        model = AutoModelForCausalLM.from_pretrained(self.model, dtype=self.dtype).to(self.device)

        @torch.no_grad()
        def forward(prompts: Iterator[list[int]]) -> None:
            model(torch.tensor([next(prompts)], device=self.device), use_cache=False)

        def trace(tracer: attribution.Tracer, prompts: Iterator[list[int]], graphs: list[Any]) -> None:
            graphs.append(tracer.trace(next(prompts)))

        tracers = self.tracers()
        for length in self.lengths:
            graphs: dict[str, list[Any]] = {name: [] for name in tracers}
            prompts = self.prompts(length)
            traces = (partial(trace, tracers[name], iter(prompts), graphs[name]) for name in tracers)
            passes = partial(forward, iter(prompts))
            plain, encoding, *traced = timing.in_turns([passes, self.encoding(length), *traces], self.repeats)
            beyond = [whole - part for whole, part in zip(traced[0], encoding, strict=True)]
            print(f"{length:5,} tokens: forward {statistics.median(plain):.3g} s")
            for name, seconds in zip(tracers, traced, strict=True):
                print(
                    f"  {name}: {statistics.median(seconds):.2f} s, which is {timing.ratio(seconds, plain)} "
                    f"passes; largest file {max(map(file_bytes, graphs[name])) / 1e6:.1f} MB"
                )
            if self.folder is not None:
                print(f"  dictionaries, beyond their encoding: {timing.ratio(beyond, plain)} passes")

    def encoding(self, length: int) -> Callable[[], object]:
        """Every encoder's product and its top k, on as many rows as a prompt has."""
        if self.folder is None:
            return lambda: None
        files = sorted(self.folder.glob("*/sae_weights.safetensors"))
        encoders = [load_file(file)["W_enc"].to(self.device, copy=True) for file in files]
        x = torch.randn(length - 1, encoders[0].shape[-2], device=self.device)
        return lambda: [(x @ encoder).topk(self.k, sorted=False) for encoder in encoders]

    def baseline(self) -> None:
        if self.checkout is None:
            print("skipped: name another checkout of qktrace with --baseline")
            return

        def trace(process: ProcessPoolExecutor, prompts: Iterator[list[int]]) -> None:
            process.submit(trace_once, self.folder, self.device, next(prompts)).result()

        with ExitStack() as stack:
            checkouts = source_folder(), self.checkout.resolve()
            processes = [stack.enter_context(process_in(checkout)) for checkout in checkouts]
            for length in self.lengths:
                prompts = self.prompts(length)
                work = [partial(trace, process, iter(prompts)) for process in processes]
                ours, theirs = timing.in_turns(work, self.repeats)
                print(
                    f"{length:5,} tokens: {statistics.median(ours):.2f} s here and "
                    f"{statistics.median(theirs):.2f} s there, a ratio of {timing.ratio(ours, theirs, '.2f')}"
                )

    def memory(self) -> None:
        prompt = self.prompts(self.lengths[-1])[0]
        for folder, budget in product(dict.fromkeys([self.folder, None]), (None, self.tight_budget)):
            load = partial(self.load, folder, memory_gb=budget)
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                loaded, peak = process.submit(peak_memory, load, self.device, prompt).result()
            print(
                f"{len(prompt):,} tokens on {self.device}, {'' if folder else 'no '}dictionaries, "
                f"memory_gb={budget}: peak {peak / 1e9:.2f} GB, "
                f"{(peak - loaded) / 1e9:.2f} GB above the loaded model"
            )

    def sums(self) -> None:
        for (name, tracer), length in product(self.tracers().items(), self.lengths):
            result = tracer.verify(tracer.trace(self.prompts(length)[0]), ablations=0)
            worst = max(result.sums, key=lambda check: check.worst)
            print(f"{length:5,} tokens, {name}: {worst.worst:.1e}, in {worst.name}")
            if not result.passed:
                raise SystemExit("a graph's sums do not hold")

    def edges(self) -> None:
        run, square = (
            self.tracer.run(SALLY),
            torch.randn(PRODUCT_SIZE, PRODUCT_SIZE, device=self.device),
        )
        work = {
            "every edge": lambda: [run.edges(layer) for layer in self.layers],
            "a whole unpruned trace, with each edge's parts": lambda: self.tracer.trace(
                SALLY, max_nodes=None
            ),
        }
        n_edges = sum(int(run.edges(layer).weights.count_nonzero()) for layer in self.layers)
        squared, *seconds = timing.in_turns([lambda: square @ square, *work.values()], 2 * self.repeats)
        machine = [2 * PRODUCT_SIZE**3 / taken for taken in squared]
        print(
            f"{len(run.token_ids)} tokens, {n_edges:,} edges; "
            f"the product runs at {statistics.median(machine) / 1e9:.0f} GFLOP/s"
        )
        for (name, each), taken in zip(work.items(), seconds, strict=True):
            with torch.profiler.profile(with_flops=True) as profile:
                each()
            flops = sum(event.flops for event in profile.key_averages() if event.key.endswith("mm"))
            rates = [flops / time for time in taken]
            print(
                f"{name}: {flops / 1e9:.1f} GFLOP in {statistics.median(taken):.2f} s, "
                f"{timing.ratio(rates, machine, '.0%')} of that rate"
            )

    def autograd(self) -> None:
        run = self.tracer.run(SALLY)
        ours = [run.edges(layer) for layer in self.layers]
        baseline = Baseline(self.model, run, ours)
        batch = min(
            (16, 32, 64, 128, 256),
            key=lambda size: timing.timed(partial(baseline.edges, self.layers[-1], size)),
        )
        difference = max(
            float((baseline.edges(layer, batch) - edges.weights).abs().max() / edges.weights.abs().max())
            for layer, edges in enumerate(ours)
        )
        if not difference < TOLERANCE:
            raise SystemExit(f"the two methods differ by {difference:.1e} of a block's largest edge")
        closed, usual = timing.in_turns(
            [
                lambda: [run.edges(i) for i in self.layers],
                lambda: [baseline.edges(i, batch) for i in self.layers],
            ],
            self.repeats,
        )
        print(
            f"closed form {statistics.median(closed):.2f} s; autograd at its best batch, {batch}, "
            f"{statistics.median(usual):.2f} s: {timing.ratio(usual, closed)} times as long. They differ by "
            f"{difference:.1e} of a block's largest edge"
        )

    def ablations(self) -> None:
        results = [self.tracer.verify(self.tracer.trace(prompt)) for prompt in VARIED_PROMPTS]
        print(f"Spearman correlations over {len(results)} prompts, as mean (least): of sizes, and signed")
        for rows in zip(*([*result.nodes, *result.edges] for result in results), strict=True):
            columns = ([getattr(row, name) for row in rows] for name in ("spearman_of_sizes", "spearman"))
            figures = (
                f"{statistics.mean(column):.3f} ({min(column):.3f})"
                for column in columns
                if None not in column
            )
            print(f"{rows[0].predictor:15}{rows[0].over:26}{min(row.count for row in rows):6,}  ", *figures)
        if not all(result.passed for result in results):
            raise SystemExit("a graph's sums do not hold")


def file_bytes(graph: Any) -> int:
    with tempfile.TemporaryDirectory() as folder:
        graph.save(path := Path(folder) / "graph.h5")
        return path.stat().st_size


def process_in(checkout: Path) -> ProcessPoolExecutor:
    """A process that imports qktrace from there. A spawned process starts with its parent's `sys.path`."""
    sys.path.insert(0, str(checkout))
    process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    imported = process.submit(source_folder).result()
    del sys.path[0]
    if imported != checkout:
        raise SystemExit(f"{checkout} is no checkout of qktrace: it was imported from {imported}")
    return process


def source_folder() -> Path:
    return Path(attribution.__file__).parents[1].resolve()


@cache
def loaded_tracer(folder: Path, device: str) -> attribution.Tracer:
    warnings.simplefilter("ignore", UserWarning)
    return attribution.Tracer.load(folder, device=device)


def trace_once(folder: Path, device: str, prompt: list[int]) -> None:
    loaded_tracer(folder, device).trace(prompt)


def peak_memory(load: Callable[[], attribution.Tracer], device: str, prompt: list[int]) -> tuple[int, int]:
    warnings.simplefilter("ignore", UserWarning)
    tracer = load()
    # Weights are mapped from their files, and count once they are read.
    tracer.trace(prompt[:2], max_nodes=20)
    if torch.device(device).type == "cuda":
        loaded = torch.cuda.memory_allocated(device)
        torch.cuda.reset_peak_memory_stats(device)
        tracer.trace(prompt)
        return loaded, torch.cuda.max_memory_allocated(device)
    loaded = psutil.Process().memory_info().rss
    file_bytes(tracer.trace(prompt))
    if sys.platform == "darwin":
        return loaded, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # Linux hands a parent's ru_maxrss on to its child.
    return loaded, 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])


def main() -> None:
    sections = ("cost", "baseline", "memory", "sums", "edges", "autograd", "ablations")
    parser = timing.parser(__doc__)
    parser.add_argument("--only", choices=sections, action="append")
    parser.add_argument("--baseline", type=Path, help="a checkout of another commit of qktrace")
    parser.add_argument("--lengths", type=int, nargs="+", default=[15, 100, 1000], help="of the prompts")
    parser.add_argument("--text", type=Path, help="a UTF-8 file to cut the prompts from")
    parser.add_argument("--memory-gb", type=float, default=TIGHT_BUDGET_GB, help="the tight budget")
    timing.add_tracer_options(parser)
    options = parser.parse_args()
    possible = WITHOUT_DICTIONARIES if options.no_dictionaries else sections
    if refused := set(options.only or ()) - set(possible):
        parser.error(f"{min(refused)} needs dictionaries: leave out --no-dictionaries")
    warnings.simplefilter("ignore", UserWarning)  # long prompts pass the dictionaries' training context
    if options.no_dictionaries:
        timing.print_machine(options)
    options.dictionaries = None if options.no_dictionaries else timing.dictionaries(options)
    with tempfile.TemporaryDirectory() as folder:
        os.environ.setdefault("HF_HOME", HF_HOME)  # which would otherwise move with the cache
        os.environ["XDG_CACHE_HOME"] = folder
        bench = Bench(options)
        for section in options.only or possible:
            print(f"\n{section}", flush=True)
            getattr(bench, section)()


if __name__ == "__main__":
    main()
