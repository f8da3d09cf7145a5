"""A task's estimates of head effects against patching every head with plain hooks, and its memory.

It runs the indirect object on GPT-2 small. Each estimate ranks the heads on half of the prompts, and its top
26 are judged on the other half, beside the published 26. The patching is on the first half too. It is
batched, and asks transformers for the last position's logits alone.
"""

import argparse
import json
import resource
import subprocess
import sys
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import attribution
from scripts.benchmarks import timing
from scripts.prompts import INDIRECT_OBJECT_CIRCUIT, indirect_object

ESTIMATES: dict[str, dict[str, Any]] = {
    "gradient": {"estimate": "gradient"},
    "5 steps": {"steps": 5},
    "the default": {},
}


def rows_in(path: Path | None) -> list[dict[str, Any]]:
    if path is None:
        return indirect_object()
    return [
        {
            "prompt": row["clean"],
            "counterfactual": row["corrupt"],
            "target": row["answers"][0],
            "against": row["wrong_answers"][0],
        }
        for row in json.loads(path.read_bytes())["prompts"]
    ]


@torch.no_grad()
def patch_every_head(model: Any, tokenizer: Any, rows: Sequence[dict[str, Any]]) -> dict[str, float]:
    """The mean fall in the logit difference when one head's output is the twin's."""
    n_heads = model.config.n_head
    outputs = [block.attn.c_proj for block in model.transformer.h]
    by_length = defaultdict(list)
    for row in rows:
        by_length[len(tokenizer.encode(row["prompt"]))].append(row)
    falls = defaultdict[str, float](float)
    tensor = partial(torch.tensor, device=model.device)

    def total(ids: torch.Tensor, names: torch.Tensor) -> float:
        logits = model(ids, use_cache=False, logits_to_keep=1).logits[:, -1].gather(1, names)
        return float((logits[:, 0] - logits[:, 1]).sum())

    def patch(twins: torch.Tensor, head: int, module: Any, inputs: Sequence[torch.Tensor]) -> torch.Tensor:
        z = inputs[0].unflatten(-1, (n_heads, -1)).clone()
        z[:, :, head] = twins.unflatten(-1, (n_heads, -1))[:, :, head]
        return z.flatten(-2)

    for batch in by_length.values():
        prompts, twins = (
            tensor([[tokenizer.bos_token_id, *tokenizer.encode(row[side])] for row in batch])
            for side in ("prompt", "counterfactual")
        )
        names = tensor([tokenizer.encode(row["target"] + row["against"]) for row in batch])
        cached: list[torch.Tensor] = []
        hooks = [
            output.register_forward_pre_hook(lambda _, inputs, to=cached: to.append(inputs[0]))
            for output in outputs
        ]
        total(twins, names)
        for hook in hooks:
            hook.remove()
        clean = total(prompts, names)
        for layer, output in enumerate(outputs):
            for head in range(n_heads):
                with output.register_forward_pre_hook(partial(patch, cached[layer], head)):
                    falls[f"{layer}.{head}"] += (clean - total(prompts, names)) / len(rows)
    return falls


def compare(rows: Sequence[dict[str, Any]], source: str, device: str) -> None:
    tracer = attribution.Tracer.load(model=source, device=device)
    published = list(INDIRECT_OBJECT_CIRCUIT)
    tasks = {
        name: tracer.task(rows, leading=0, sizes=[26], keep=published, **asked)
        for name, asked in ESTIMATES.items()
    }
    chosen = [rows[row.line - 1] for row in tasks["gradient"].prompts if not row.held_out]
    model = AutoModelForCausalLM.from_pretrained(source).to(device)
    falls: dict[str, float] = {}
    patching = timing.timed(
        lambda: falls.update(patch_every_head(model, AutoTokenizer.from_pretrained(source), chosen))
    )
    print(f"Patching each of {len(falls)} heads on {len(chosen)} prompts: {patching:.1f} s")
    for name, task in tasks.items():
        seconds = timing.timed(partial(tracer.task, chosen, held_out=0, leading=0, **ESTIMATES[name]))
        pearson = np.corrcoef([(row.effect, falls[row.head]) for row in task.heads], rowvar=False)[0, 1]
        print(
            f"{name}: Pearson {pearson:.3f}, {patching / seconds:.1f} times as fast ({seconds:.1f} s); "
            f"{sum(row.head in published for row in task.heads[:10])} of the top 10 are published; "
            f"faithfulness of the top 26 {task.faithfulness[0].value:.2f}, and of those {task.kept:.2f}"
        )


def peak_gigabytes(n_prompts: int) -> float:
    """Of a whole task in this process, on the smaller distilgpt2 so that many prompts are quick."""
    tracer = attribution.Tracer.load(model="distilbert/distilgpt2", device="cpu")
    tracer.task(indirect_object(n_prompts), estimate="gradient", leading=2, sizes=[4])
    return (
        resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "prompts", type=Path, nargs="?", help="in auto-circuit's layout; by default, templates"
    )
    parser.add_argument(
        "--memory", action="store_true", help="compare the peak memory of 400 and 2,000 prompts"
    )
    parser.add_argument("--shape", choices=["gpt2-small"], help="a random model in place of GPT-2 small")
    parser.add_argument("--device", default="cpu", help="for the estimates; memory is the CPU's")
    parser.add_argument("--peak-of", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.peak_of:
        print(peak_gigabytes(options.peak_of))
    elif options.memory:
        command = [sys.executable, "-m", "scripts.benchmarks.tasks", "--peak-of"]
        few, many = (float(subprocess.check_output([*command, str(n)])) for n in (400, 2000))
        print(f"Peak memory: {few:.2f} GB for 400 prompts, and {many / few:.2f} times that for 2,000")
    else:
        compare(rows_in(options.prompts), timing.model(options), options.device)


if __name__ == "__main__":
    main()
