"""How long training and the first demo take with token features, against an earlier checkout, in one run.

    python scripts/benchmark_presets.py --baseline CHECKOUT --out FOLDER [--jobs quick demo standard]

Each job is a whole command in a new process: first the baseline's, with plain dictionaries, and then this
checkout's in each precision. The presets are for GPT-2 small, and their dictionaries stay in FOLDER.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
from pathlib import Path

from sally import GPT2

HERE = Path(__file__).parents[1]
DEMO_MODEL = "distilbert/distilgpt2"
COMMAND = "from attribution.cli import main; main()"
# The demo has no option for its precision, so it is shown a processor with no bfloat16 instructions.
WITHOUT_BFLOAT16 = "import torch; torch.cpu.get_capabilities = dict; "


def python(checkout: Path, code: str, *arguments: str) -> float:
    """Seconds. The working folder comes first on the path, so that checkout's code runs."""
    start = time.perf_counter()
    subprocess.run([sys.executable, "-c", code, *arguments], cwd=checkout, check=True, stdout=sys.stderr)
    return time.perf_counter() - start


def run(job: str, side: str, baseline: Path, out: Path) -> float:
    arguments = ["demo"] if job == "demo" else ["train", GPT2, "--preset", job]
    if side == "baseline":
        return python(baseline, COMMAND, *arguments, "--out", str(out))
    if job != "demo":
        arguments += ["--token-features", "--precision", side]
    return python(HERE, WITHOUT_BFLOAT16 * (side == "float32") + COMMAND, *arguments, "--out", str(out))


def variance_explained(folder: Path) -> float:
    manifest = json.loads(next(folder.rglob("manifest.json")).read_text(encoding="utf-8"))
    return statistics.mean(layer["variance_explained"] for layer in manifest["quality"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--baseline", type=Path, required=True)
    parser.add_argument("--out", type=Path, required=True, help="a new folder")
    parser.add_argument("--jobs", nargs="+", choices=["quick", "demo", "standard"], default=["quick", "demo"])
    parser.add_argument(
        "--precisions", nargs="+", choices=["float32", "bfloat16"], default=["float32", "bfloat16"]
    )
    options = parser.parse_args()
    options.out.mkdir(parents=True)
    for model in (GPT2, DEMO_MODEL):  # so that no download is timed
        python(HERE, "import sys, attribution; attribution.Tracer.load(model=sys.argv[1])", model)
    print(f"{'job':10}{'side':10}{'seconds':>9}{'ratio':>7}{'variance explained':>20}")
    for job in options.jobs:
        seconds = {}
        for side in ("baseline", *options.precisions):
            out = options.out.resolve() / f"{job}-{side}"
            seconds[side] = run(job, side, options.baseline, out)
            ratio = seconds[side] / seconds["baseline"]
            print(
                f"{job:10}{side:10}{seconds[side]:9.0f}{ratio:7.2f}{variance_explained(out):20.3f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
