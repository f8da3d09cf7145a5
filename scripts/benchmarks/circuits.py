"""The time and memory of all three composition tables, and the heads that they and the scores single out.

python -m scripts.benchmarks.circuits [--model MODEL]
"""

import argparse
import resource
import sys
import time

import attribution
from scripts.prompts import GPT2


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default=GPT2)
    parser.add_argument("--device", default="cpu")
    options, start = parser.parse_args(), time.perf_counter()
    circuits = attribution.Circuits.load(options.model, device=options.device)
    loaded = time.perf_counter()
    tables = [circuits.composition("q"), circuits.composition("k"), circuits.composition("v")]
    seconds = time.perf_counter() - loaded
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(
        f"{len(tables[0]):,} pairs each: {seconds:.1f} s, {seconds / (loaded - start):.2f} times the "
        f"{loaded - start:.1f} s of importing and loading; the process peaked at {peak / 1e9:.2f} GB"
    )
    heads = circuits.heads()
    for score in ("previous_token", "duplicate_token", "induction"):
        best = sorted(heads, key=lambda row: -getattr(row, score))[:6]
        print(f"{score}:", ", ".join(f"{row.head} {getattr(row, score):.2f}" for row in best))
    for row in best:
        sources = [f"{pair.source} {pair.score:+.3f}" for pair in tables[1] if pair.target == row.head][:2]
        print(f"K-composition into {row.head}: {', '.join(sources)}")


if __name__ == "__main__":
    main()
