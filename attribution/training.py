"""Training dictionaries for a Hugging Face model."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from attribution import defaults
from attribution.models.loading import ModelSource, load_model
from dictionaries import Manifest
from dictionaries.training import Plan, check_destination, train_dictionaries

PathLike = str | os.PathLike[str]


@torch.inference_mode(False)
def train(
    model: ModelSource,
    out: PathLike,
    *,
    text: PathLike | Sequence[PathLike] = (),
    focus: str | Sequence[str] = (),
    tokens: int = defaults.TOKENS,
    width: int | None = None,
    k: int = defaults.K,
    context: int | None = None,
    seed: int = 0,
    tokenizer: Any = None,
    device: str | torch.device | None = None,
) -> Manifest:
    """Train a TopK SAE for each layer of `model`, and save them in the new folder `out`.

    The corpus is `tokens` tokens of the `text` files, or without any, of the model's own samples, in
    sequences of `context` tokens. `focus` prompts add sampled contexts around their tokens. `width` is
    the number of features in a layer, by default 4 x d_model, and `k` of them are active at a position.
    """
    plan = Plan(
        text=tuple(map(Path, [text] if isinstance(text, str | os.PathLike) else text)),
        focus=(focus,) if isinstance(focus, str) else tuple(focus),
        tokens=tokens,
        width=width,
        k=k,
        context=context,
        seed=seed,
    )
    check_destination(Path(out))  # before a model is downloaded
    return train_dictionaries(load_model(model, tokenizer=tokenizer, device=device), Path(out), plan)
