"""Is `why` right? Its heads, rules and reasons on 48 prompts, judged by plain Hugging Face hooks.

heads     The patched effect of its first six heads, against a twin that it never saw, over the best six's.
rules     How often a token that a rule names matters, and one that none names does not, with new substitutes.
reasons   How often at most three terms hold half of a key's lead, and in which basis.
cost      Its time against one plain forward pass, at each of --lengths.

Each prompt's result is kept in --folder, so a stopped run resumes. Empty it after changing the engine.
"""

import argparse
import json
import random
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from statistics import fmean, median
from typing import Any

import torch
from platformdirs import user_cache_path
from transformers import AutoModelForCausalLM

from attribution import Tracer
from graphs import Why
from scripts.benchmarks import shapes, timing
from scripts.benchmarks.hooks import Hooked
from scripts.benchmarks.why_prompts import DEVELOPED_ON, HELD_OUT, Case, cases
from scripts.prompts import GPT2

MODELS = (GPT2, "EleutherAI/pythia-160m", "HuggingFaceTB/SmolLM2-360M")
HALVES = {"developed on": DEVELOPED_ON, "held out": HELD_OUT}
FOLDER = user_cache_path("qktrace") / "benchmark" / "why"
LEAST_GAP = 1.0  # in log-odds. A twin that moves the prediction less has no best heads to speak of
Row = dict[str, Any]


def share_of_best(effects: torch.Tensor, heads: Iterable[str]) -> float:
    named = [effects[tuple(map(int, head.split(".")))] for head in islice(dict.fromkeys(heads), 6)]
    return float(sum(named) / effects.flatten().topk(6).values.sum())


def rule_trials(hooked: Hooked, found: Why) -> list[Row]:
    """For each head and each token up to its query: the attention that a new like and unlike token leave."""
    ids = found.token_ids
    variants = []
    for tried in found.substitutions:
        used = {*ids, *tried.like, *tried.unlike}
        for substitute in hooked.substitutes(ids[tried.position], used, random.Random(tried.position)):
            variants.append([*ids[: tried.position], substitute, *ids[tried.position + 1 :]])
    patterns = hooked.attention([ids, *variants])
    rows = []
    for head in found.heads:
        attention = patterns[:, *head.triple.head, head.query, head.key]
        named = {position for rule in head.rules for position in rule.positions}
        for tried, (like, unlike) in zip(
            found.substitutions, (attention[1:] / attention[0]).view(-1, 2).tolist(), strict=True
        ):
            if tried.position <= head.query:
                is_named = tried.position in named
                rows.append(
                    {"is_a_look": head.is_a_look, "is_named": is_named, "like": like, "unlike": unlike}
                )
    return rows


def judged(tracer: Tracer, hooked: Hooked, case: Case) -> Row:
    found = tracer.why(case.prompt)
    ids, twin, token = found.token_ids, tracer.run(case.twin).token_ids, found.prediction.token_id
    effects = hooked.kept_head_effects(ids, twin, token)
    untested = tracer.trace(case.prompt).explain(12).heads
    return {
        "kind": case.kind,
        "gap": float(hooked.log_odds(ids, token) - hooked.log_odds(twin, token)),
        "tested": share_of_best(effects, (head.head for head in found.heads)),
        "untested": share_of_best(effects, (head.head for head in untested)),
        "trials": rule_trials(hooked, found),
        "heads": [asdict(head) | {"is_a_look": head.is_a_look} for head in found.heads],
        "why": asdict(found),
        "report": str(found),
    }


def results(model: str, chosen: Sequence[Case], options: argparse.Namespace) -> list[Row]:
    loaded = None
    rows = []
    for case in chosen:
        path = options.folder / model.replace("/", "--") / f"{case.name}.json"
        if not path.exists():
            loaded = loaded or (Tracer.load(model=model, device=options.device), Hooked(model))
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps(judged(*loaded, case)))
        rows.append(json.loads(path.read_text()))
    return rows


def how_often(rows: Sequence[Row], holds: Callable[[Row], bool]) -> str:
    return f"{fmean(map(holds, rows)):.1%} of {len(rows):,}" if rows else "none"


def is_plain(head: Row) -> bool:
    """Whether its first term is between what came from its query's token and what came from its key's."""
    return all(f":from{head[side]}@" in head["reasons"][0][side] for side in ("query", "key"))


def summarise(title: str, rows: Sequence[Row]) -> None:
    print(f"\n{title}")
    clear = [row for row in rows if row["gap"] >= LEAST_GAP]
    for name, some in ((f"with a gap of {LEAST_GAP:g} or more", clear), ("in all", rows)):
        tested, untested = ([row[ranking] for row in some] for ranking in ("tested", "untested"))
        print(
            f"  heads    {len(some)} prompts {name}: mean {fmean(tested):.2f}, median {median(tested):.2f}, "
            f"worst {min(tested):.2f}; untested {fmean(untested):.2f}"
        )
    for name, only_looks in (("that look", True), ("in all", False)):
        trials = [trial for row in rows for trial in row["trials"] if trial["is_a_look"] or not only_looks]
        named = how_often([t for t in trials if t["is_named"]], lambda trial: trial["unlike"] <= 0.6)
        others = how_often([t for t in trials if not t["is_named"]], lambda trial: trial["like"] >= 0.5)
        print(f"  rules    of heads {name}: named tokens matter in {named}, and others do not in {others}")
        heads = [head for row in rows for head in row["heads"] if head["is_a_look"] or not only_looks]
        held = [head for head in heads if (head["held"] or 0) >= 0.5]
        refuted = sum(any(term["refuted"] for term in head["reasons"]) for head in held)
        plain = sum(is_plain(head) for head in held)
        bases = ", ".join(
            f"{basis} {n}" for basis, n in Counter(head["basis"] for head in held).most_common()
        )
        print(f"  reasons  {len(held) / len(heads):.1%} of {len(heads)} ({bases})")
        print(
            f"           the rules refute {refuted} of those, and {plain} open on the look's own two tokens"
        )
    reports = [row["report"].splitlines() for row in rows]
    checks = [line for report in reports for line in report if line.startswith("  checked")]
    failed = sum("fails" in line for line in checks)
    print(f"  reports  at most {max(map(len, reports))} lines; {failed} of {len(checks)} checks fail")


def quality(options: argparse.Namespace) -> None:
    found = {
        (m, half): results(m, cases(HALVES[half]), options) for m in options.models for half in options.halves
    }
    for group in (*options.models, *options.halves):
        summarise(group, [row for labels, rows in found.items() if group in labels for row in rows])
    summarise("All", rows := [row for rows in found.values() for row in rows])
    for kind in dict.fromkeys(row["kind"] for row in rows):
        shares = [row["tested"] for row in rows if row["kind"] == kind and row["gap"] >= LEAST_GAP]
        print(f"  {kind:18} {fmean(shares):.2f} on {len(shares)}" if shares else f"  {kind:18} no clear twin")


def cost(options: argparse.Namespace) -> None:
    text = " ".join(case.prompt for kinds in HALVES.values() for case in cases(kinds))
    for name in [shapes.saved(options.shape, options.device)] if options.shape else options.models:
        tracer = Tracer.load(model=name, device=options.device, dtype=options.dtype)
        model = AutoModelForCausalLM.from_pretrained(name, dtype=options.dtype).to(options.device)
        tokens = tracer.run(text).token_ids
        for length in options.lengths:
            ids = list(islice(cycle(tokens), length))
            forward = torch.no_grad()(
                partial(model, torch.tensor([ids], device=options.device), use_cache=False)
            )
            passes, whole = timing.in_turns([forward, partial(tracer.why, ids)], options.repeats)
            ratio = timing.ratio(whole, passes, ".0f")
            print(f"{name}, {length:,} tokens: {median(whole):.1f} s, which is {ratio} passes")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("part", choices=["quality", "cost"])
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--halves", nargs="+", choices=HALVES, default=list(HALVES))
    parser.add_argument("--folder", type=Path, default=FOLDER)
    parser.add_argument("--lengths", nargs="+", type=int, default=[15, 1000])
    parser.add_argument("--shape", choices=shapes.SHAPES, help="for the cost: a random model of this shape")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    {"quality": quality, "cost": cost}[options.part](options)


if __name__ == "__main__":
    main()
