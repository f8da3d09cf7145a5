"""The QK paper's own prompts, each given to `why` with no twin, target or dictionaries."""

import argparse
from pathlib import Path

import attribution
from scripts.studies.paper_prompts import OPPOSITES, concordance, multiple_choice

PROMPTS = {
    "concordance": concordance()[0]["prompt"],
    "multiple-choice": multiple_choice()[0]["prompt"],
    "opposites-english": OPPOSITES["English"][0].format("small"),
    "opposites-french": OPPOSITES["French"][0].format("petit"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompts", nargs="+", choices=PROMPTS, default=list(PROMPTS))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--device")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--out", type=Path, help="a folder for the graphs, with their tests")
    options = parser.parse_args()
    tracer = attribution.Tracer.load(
        model=options.model, device=options.device, dtype=options.dtype, bos=True
    )
    for name in options.prompts:
        found = tracer.why(str(PROMPTS[name]))
        print(f"\n{found}", flush=True)
        if options.out:
            graph = tracer.trace(found.token_ids, target=found.prediction.token_id)
            tracer.with_why(graph, found).save(options.out / f"{name}.h5")


if __name__ == "__main__":
    main()
