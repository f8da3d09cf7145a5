"""The sparse TopK step against stock sae_lens's default one, in one run.

    python -m scripts.benchmarks.training [--widths 4096 16384] [--tokens N] [--text PATH]

Both sides get the same residuals, first weights, batches and learning rates, and they take turns step by
step, so that drift hits both. Dead features are revived on both. The residuals are those of one layer of
the model, on its own samples or on the text, and are held in memory: only training is timed.
"""

import argparse
import os
import platform
import time
from pathlib import Path

import torch
from sae_lens import SAETrainer, TopKTrainingSAE, TopKTrainingSAEConfig
from sae_lens.config import SAETrainerConfig
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from dictionaries import FusedSAETrainer, SparseTopKTrainingSAE

MODEL, LAYER, CONTEXT, K, HELD_OUT = "distilbert/distilgpt2", 3, 64, 32, 4096


@torch.no_grad()
def residuals(n_tokens: int, text: Path | None, device: str) -> Tensor:
    """Without position 0, centred, and scaled to unit variance a coordinate."""
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(MODEL).to(device),
        AutoTokenizer.from_pretrained(MODEL),
    )
    n = -(-n_tokens // (CONTEXT - 1))
    sequences = torch.full((n, 1), tokenizer.bos_token_id, device=device)
    if text is None:
        sampling = {
            "do_sample": True,
            "top_k": 0,
            "min_length": CONTEXT,
            "max_length": CONTEXT,
            "pad_token_id": 0,
        }
        sequences = torch.cat(
            [model.generate(s, attention_mask=torch.ones_like(s), **sampling) for s in sequences.split(128)]
        )
    else:
        ids = tokenizer(text.read_text(encoding="utf-8"), verbose=False).input_ids[: n * (CONTEXT - 1)]
        if len(ids) < n * (CONTEXT - 1):
            raise SystemExit(f"{text} has {len(ids):,} tokens, and {n * (CONTEXT - 1):,} are needed")
        sequences = torch.cat([sequences, torch.tensor(ids, device=device).view(n, -1)], dim=1)
    passes = (model.base_model(part, output_hidden_states=True) for part in sequences.split(32))
    x = torch.cat([done.hidden_states[LAYER][:, 1:].flatten(0, 1) for done in passes])[:n_tokens]
    x -= x.mean(1, keepdim=True)
    return (x - x.mean(0)) / (x - x.mean(0)).std()


def compare(x: Tensor, width: int, batch: int) -> None:
    trained, held_out = x[:-HELD_OUT], x[-HELD_OUT:]
    steps = torch.randperm(len(trained))[: len(trained) // batch * batch].view(-1, batch)
    schedule = SAETrainerConfig(
        total_training_samples=steps.numel(),
        train_batch_size_samples=batch,
        lr=2e-3,
        lr_end=0.0,
        lr_decay_steps=len(steps) // 2,
        dead_feature_window=max(1, len(steps) // 5),
        device=str(x.device),
    )
    stock, sparse = (
        kind(TopKTrainingSAEConfig(d_in=x.shape[1], d_sae=width, k=K, device=str(x.device)))
        for kind in (TopKTrainingSAE, SparseTopKTrainingSAE)
    )
    sparse.load_state_dict(stock.state_dict())
    trainers = {
        "stock": SAETrainer(schedule, stock, iter(())),
        "sparse": FusedSAETrainer(schedule, sparse, iter(())),
    }
    seconds = dict.fromkeys(trainers, 0.0)
    for rows in steps:
        for name, trainer in trainers.items():
            start = time.perf_counter()
            trainer.step(trained[rows])
            if x.device.type != "cpu":
                torch.accelerator.synchronize()
            seconds[name] += time.perf_counter() - start
    for name, trainer in trainers.items():
        with torch.no_grad():
            explained = (
                1
                - (held_out - trainer.sae(held_out)).square().sum()
                / (held_out - held_out.mean(0)).square().sum()
            )
        rate, ratio = steps.numel() / seconds[name], seconds["stock"] / seconds[name]
        print(
            f"{width:6}{name:>8}{rate:12,.0f}{ratio:8.2f}{explained:20.4f}{int(trainer.dead_neurons.sum()):7}",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--widths", type=int, nargs="+", default=[4096, 16384])
    parser.add_argument("--tokens", type=int, default=49_152)
    parser.add_argument("--batch", type=int, default=512)
    parser.add_argument("--text", type=Path)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()
    torch.manual_seed(0)
    x = residuals(options.tokens + HELD_OUT, options.text, options.device)
    print(
        f"layer {LAYER} of {MODEL}, k={K}, {options.tokens:,} tokens in batches of {options.batch}, float32"
    )
    print(f"{options.device}, {platform.machine()}, {os.cpu_count()} cores")
    print(f"{'width':>6}{'step':>8}{'tokens/s':>12}{'ratio':>8}{'variance explained':>20}{'dead':>7}")
    for width in options.widths:
        compare(x, width, options.batch)


if __name__ == "__main__":
    main()
