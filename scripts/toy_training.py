"""Training a small model on sequences of words, once, into the user's cache folder."""

import random
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from platformdirs import user_cache_path
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from tqdm import trange
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

HOME = user_cache_path("qktrace") / "studies"
BOS = "<s>"

Writer = Callable[[random.Random], list[str]]  # gives one sequence, without BOS


def tokenizer_of(words: Sequence[str]) -> PreTrainedTokenizerFast:
    """Each word is one token, with a space before it."""
    vocabulary = [BOS, *(f"\N{LOWER ONE EIGHTH BLOCK}{word}" for word in words)]
    inner = Tokenizer(models.WordLevel({token: i for i, token in enumerate(vocabulary)}, unk_token=BOS))
    inner.pre_tokenizer, inner.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    return PreTrainedTokenizerFast(tokenizer_object=inner, bos_token=BOS)


def trained(
    name: str,
    config: Any,
    words: Sequence[str],
    write: Writer,
    steps: int,
    batch: int = 64,
    rate: float = 5e-3,
) -> Path:
    """All sequences must have one length."""
    if (folder := HOME / name).exists():
        return folder
    torch.manual_seed(0)
    model, ids, generator = (
        AutoModelForCausalLM.from_config(config),
        {w: i for i, w in enumerate(words, 1)},
        random.Random(0),
    )
    optimiser = torch.optim.AdamW(model.parameters(), rate, betas=(0.9, 0.98), weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimiser, rate, total_steps=steps, pct_start=0.1, cycle_momentum=False
    )
    for _ in (bar := trange(steps, desc=f"Training {name}", mininterval=5)):
        tokens = torch.tensor([[0, *map(ids.__getitem__, write(generator))] for _ in range(batch)])
        loss = torch.nn.functional.cross_entropy(model(tokens[:, :-1]).logits.mT, tokens[:, 1:])
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
        optimiser.zero_grad()
        schedule.step()
        bar.set_postfix(loss=f"{loss.item():.3f}", refresh=False)
    shutil.rmtree(partial := folder.with_name(f"{name}.partial"), ignore_errors=True)
    model.save_pretrained(partial)
    tokenizer_of(words).save_pretrained(partial)
    return partial.rename(folder)
