"""Peak memory of a whole training run, on a corpus and on ten times as much.

    python -m scripts.benchmarks.memory [--model M] [--tokens N] [--text PATH]

Each run is a process of its own, and the figure is the most that the system ever had resident for it.
Memory does grow up to one batch of the model's, 256 sequences at most, so the small corpus is that large.
"""

import argparse
import multiprocessing
import resource
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import attribution


def peak_bytes(model: str, tokens: int, width: int, text: list[Path]) -> tuple[int, int]:
    with tempfile.TemporaryDirectory() as folder:
        manifest = attribution.train(
            model, Path(folder) / "out", tokens=tokens, width=width, text=text, device="cpu"
        )
    unit = 1 if sys.platform == "darwin" else 1024
    return manifest.corpus.tokens, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default="EleutherAI/pythia-70m-deduped")
    parser.add_argument("--tokens", type=int, default=256 * 63)
    parser.add_argument("--width", type=int, default=512)
    parser.add_argument("--text", type=Path, action="append", default=[])
    options = parser.parse_args()
    peaks = []
    for wanted in (options.tokens, 10 * options.tokens):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            tokens, peak = process.submit(
                peak_bytes, options.model, wanted, options.width, options.text
            ).result()
        print(f"{tokens:12,} tokens: {peak / 1e9:.2f} GB", flush=True)
        peaks.append(peak)
    print(f"ratio: {peaks[1] / peaks[0]:.2f}")


if __name__ == "__main__":
    main()
