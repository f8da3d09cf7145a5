"""What a sweep costs, and whether steering with heads and features that the tool picks ends induction.

    python -m scripts.benchmarks.steering [--dictionaries DIR] [--only cost|names]...

cost   A sweep of 21 scales against 21 calls with one scale each, with and without controls. Every call has
       its own clean pass, so the ratios are also given with the time of those passes taken out.
names  Key-side steering at scale -2 on four prompts, with the other heads frozen and not.

The dictionaries should be focused on those prompts. By default quick ones are trained and adapted, once.
"""

import argparse
import statistics
from functools import partial
from pathlib import Path

import numpy as np

import attribution
from scripts.benchmarks import timing
from scripts.prompts import SALLY

NAMES = (("Aunt", "Sally"), ("Uncle", "Henry"), ("Doctor", "Miller"), ("Captain", "Morris"))
PROMPTS = {name: SALLY.replace("Aunt", title).replace("Sally", name) for title, name in NAMES}
SCALES = np.linspace(1, -2, 21).tolist()


def focused(options: argparse.Namespace) -> Path:
    source = timing.dictionaries(options)
    folder = options.dictionaries or source.with_name(f"{source.name}-names")
    if not folder.exists():
        attribution.adapt(source, folder, focus=list(PROMPTS.values()), device=options.device)
    return folder


def cost(tracer: attribution.Tracer, repeats: int) -> None:
    graph = tracer.trace(SALLY)
    picked = tracer.steer(graph, "auto", side="key", scales=[0], controls=0)
    steer = partial(tracer.steer, graph, [edit.node for edit in picked.edits], side="key", heads=picked.heads)
    print(f"{len(picked.edits)} features in {len(picked.heads)} heads")

    def apart(controls: int) -> None:
        for scale in SCALES:
            steer(scales=[scale], controls=controls)

    for controls in (8, 0):
        work = (
            partial(steer, scales=SCALES, controls=controls),
            partial(apart, controls),
            partial(tracer.run, graph),
        )
        swept, separate, clean = map(np.array, timing.in_turns(work, repeats))
        steered = (swept - clean).tolist(), (separate - len(SCALES) * clean).tolist()
        print(
            f"{controls} controls: a sweep {statistics.median(swept):.2f} s, separately "
            f"{statistics.median(separate):.2f} s: {timing.ratio(swept.tolist(), separate.tolist(), '.2f')}; "
            f"without the clean passes {timing.ratio(*steered, '.2f')}"
        )


def names(tracer: attribution.Tracer, repeats: int) -> None:
    print("name     heads  features  clean  frozen  its top token  its control  not frozen  its control")
    for name, prompt in PROMPTS.items():
        graph = tracer.trace(prompt, target=f" {name}")
        frozen, free = (
            tracer.steer(graph, "auto", side="key", scales=[-2], freeze_others=on) for on in (True, False)
        )
        (a,), (b,) = frozen.runs, free.runs
        print(
            f"{name:8}{len(frozen.heads):6}{len(frozen.edits):10}{frozen.target.probability:7.3f}"
            f"{a.probability:8.3f}  {a.top[0].token!r:13}{a.control:13.3f}"
            f"{b.probability:12.3f}{b.control:13.3f}"
        )


def main() -> None:
    sections = {"cost": cost, "names": names}
    parser = timing.parser(__doc__)
    parser.add_argument("--only", choices=sections, action="append")
    timing.add_tracer_options(parser)
    options = parser.parse_args()
    load = partial(attribution.Tracer.load, device=options.device, dtype=options.dtype)
    if options.no_dictionaries:
        timing.print_machine(options)
    tracer = load(model=timing.model(options)) if options.no_dictionaries else load(focused(options))
    for section in options.only or sections:
        print(f"\n{section}", flush=True)
        sections[section](tracer, options.repeats)


if __name__ == "__main__":
    main()
