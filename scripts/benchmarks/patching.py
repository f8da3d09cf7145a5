"""A sweep of all heads, side by side with TransformerLens's, on GPT-2 small and the indirect object.

python -m scripts.benchmarks.patching [--pairs 16]

Both start from the text of pairs of one length, and patch each head's output at all positions.
"""

import argparse
from collections.abc import Sequence

import numpy as np
import torch
from transformer_lens import patching
from transformer_lens.model_bridge import TransformerBridge

import attribution
from scripts import prompts
from scripts.benchmarks import timing


def by_lens(model: TransformerBridge, rows: Sequence[prompts.Row]) -> np.ndarray:
    clean, twins = (
        model.to_tokens([str(row[name]) for row in rows]) for name in ("prompt", "counterfactual")
    )
    right, wrong = ([model.to_single_token(str(row[name])) for row in rows] for name in ("target", "against"))

    def metric(logits: torch.Tensor) -> torch.Tensor:
        return (logits[range(len(rows)), -1, right] - logits[range(len(rows)), -1, wrong]).mean()

    with torch.no_grad():
        _, cache = model.run_with_cache(twins, names_filter=lambda name: name.endswith("hook_z"))
        patched = patching.get_act_patch_attn_head_out_all_pos(model, clean, cache, metric)
        return (metric(model(clean)) - patched).cpu().numpy().ravel()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--pairs", type=int, default=16)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--repeats", type=int, default=1)
    options = parser.parse_args()
    timing.print_machine(options)
    tracer = attribution.Tracer.load(model=prompts.GPT2, device=options.device)
    lens = TransformerBridge.boot_transformers(prompts.GPT2, device=options.device)
    for name, flipped in (("three other names", False), ("the repeated name flipped", True)):
        step = len(prompts.TEMPLATES)
        rows = prompts.indirect_object(step * options.pairs, flipped)[::step]
        found: dict[str, np.ndarray] = {}

        def ours(rows: Sequence[prompts.Row] = rows, found: dict[str, np.ndarray] = found) -> None:
            found["ours"] = np.array([patch.effect for patch in tracer.patch(rows, each="heads").sweep])

        def theirs(rows: Sequence[prompts.Row] = rows, found: dict[str, np.ndarray] = found) -> None:
            found["theirs"] = by_lens(lens, rows)

        rounds = [[timing.timed(work) for work in (ours, theirs)] for _ in range(options.repeats)]
        fast, slow = zip(*rounds, strict=True)
        print(
            f"{name}: {np.median(fast):.1f} s against {np.median(slow):.1f} s, which is "
            f"{timing.ratio(slow, fast)} times as fast. The effects differ by at most "
            f"{np.abs(found['ours'] - found['theirs']).max():.1e}",
            flush=True,
        )


if __name__ == "__main__":
    main()
