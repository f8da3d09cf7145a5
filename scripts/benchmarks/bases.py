"""Every kind of dictionary side by side on distilgpt2, trained for about the same time, and none.

    python -m scripts.benchmarks.bases [--out FOLDER] [--scale 1]

The prompts are those of explanations.py, and each one's cases are its three leading heads in the
graph with no dictionaries. A kind that is in the folder already is not trained again.
"""

import argparse
import statistics
import time
import warnings
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from platformdirs import user_cache_path

import attribution
from scripts.benchmarks.explanations import OTHERS, REPEATS, carriers, share, top_pairs
from scripts.benchmarks.timing import timed

MODEL = "distilbert/distilgpt2"
# The numbers of tokens make the runs take about as long as one another on 2 cores.
KINDS: dict[str, dict[str, Any]] = {
    "SAEs": {"tokens": 58_000},
    "token features": {"tokens": 50_000, "token_features": True},
    "crosscoder": {"tokens": 42_000, "kind": "crosscoder"},
    "attention SAEs": {"tokens": 33_000, "kind": "transcoder", "attention": "sae"},
    "MTCs": {"tokens": 21_000, "kind": "transcoder", "attention": "mtc"},
    "transcoders alone": {"tokens": 56_000, "kind": "transcoder", "attention": "heads"},
}
TESTED = ("feature", "attn_feature", "mlp_feature", "on_class", "after_class")

Case = tuple[str, dict[str, Any], list[tuple[str, int, int]]]  # a prompt, its target and its heads


def trained(folder: Path, options: dict[str, Any], scale: float) -> float:
    """The seconds that training took, which are kept beside the dictionaries."""
    record = folder.with_suffix(".seconds")
    if not folder.exists():
        asked = options | {"tokens": round(scale * options["tokens"])}
        record.write_text(str(timed(partial(attribution.train, MODEL, folder, precision="float32", **asked))))
    return float(record.read_text())


def cases(tracer: attribution.Tracer) -> Iterator[Case]:
    targets: list[tuple[str, dict[str, Any]]] = []
    for prompt in (prompt for prompts in REPEATS.values() for prompt in prompts):
        *earlier, last = tracer.run(prompt).token_ids
        targets.append(
            (prompt, {"target": earlier[max(i for i, token in enumerate(earlier) if token == last) + 1]})
        )
    for prompt, target, against in (case for listed in OTHERS.values() for case in listed):
        targets.append((prompt, {"target": target, "against": against}))
    for prompt, asked in targets:
        yield prompt, asked, carriers(tracer.trace(prompt, **asked))


def measure(tracer: attribution.Tracer, given: list[Case]) -> dict[str, str]:
    figures = defaultdict(list)
    passed = {}
    tracer.trace(given[0][0])
    for prompt, asked, heads in given:
        start = time.perf_counter()
        scores = tracer.trace(prompt, **asked).scores
        figures["seconds"].append(time.perf_counter() - start)
        figures["errors"].append(scores.error)
        figures["pruned"].append(scores.pruned)
        run = tracer.run(prompt)
        for matrix in (run.qk(*place, versus="rest") for place in heads):
            if matrix.gap is None or matrix.gap <= 0:
                continue
            figures["gaps"].append(matrix.gap)
            figures["in errors"].append(matrix.sums()["error"])
            for side in (side for pair in top_pairs(matrix) for side in pair if side.kind in TESTED):
                test = tracer.features.get(side.name).test
                passed[side.identity] = None if test is None else test.passed
    gap = sum(figures["gaps"])
    return {
        "influence in errors": f"{statistics.mean(figures['errors']):.2f}",
        "influence in pruned nodes": f"{statistics.mean(figures['pruned']):.2f}",
        "cases": str(len(figures["gaps"])),
        "gap with no error": f"{1 - sum(map(abs, figures['in errors'])) / gap:.2f}",
        "labels that pass": share(list(passed.values())),
        "median trace, s": f"{statistics.median(figures['seconds']):.2f}",
    }


def quality(tracer: attribution.Tracer) -> dict[str, str]:
    assert tracer.dictionaries is not None and tracer.dictionaries.manifest is not None
    manifest = tracer.dictionaries.manifest
    by_output = defaultdict(list)
    for row in manifest.quality:
        by_output[f"variance explained: {row.sublayer or 'stream'}"].append(row.variance_explained)
    explained = {title: f"{statistics.mean(values):.2f}" for title, values in by_output.items()}
    return {"tokens": f"{manifest.corpus.tokens:,}", **explained}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--out", type=Path, default=user_cache_path("qktrace") / "benchmark" / "bases")
    parser.add_argument("--scale", type=float, default=1.0, help="train on this many times the tokens")
    options = parser.parse_args()
    warnings.simplefilter("ignore", UserWarning)
    folders = {name: options.out / name.replace(" ", "-") for name in KINDS}
    seconds = {name: trained(folders[name], KINDS[name], options.scale) for name in KINDS}
    plain = attribution.Tracer.load(model=MODEL)
    given = list(cases(plain))
    columns = {}
    for name, folder in folders.items():
        tracer = attribution.Tracer.load(folder)
        columns[name] = {"training, s": f"{seconds[name]:.0f}", **quality(tracer), **measure(tracer, given)}
    columns["none"] = measure(plain, given)
    print(f"{'':32}", *(f"{name:>18}" for name in columns))
    for title in dict.fromkeys(title for column in columns.values() for title in column):
        print(f"{title:32}", *(f"{column.get(title, '-'):>18}" for column in columns.values()))


if __name__ == "__main__":
    main()
