"""Describing the features of published SAEs, which come without examples."""

import tempfile
from pathlib import Path

import torch

from dictionaries.collection import Attached
from dictionaries.corpus import sampling
from dictionaries.corpus.cache import ResidualCache, check_space
from dictionaries.corpus.shards import MIN_TOKENS, Shards, n_sequences, split_evenly
from dictionaries.corpus.sources import Sources
from dictionaries.features.description import describe
from dictionaries.progress import progress


@torch.no_grad()
def scan(attached: Attached, sources: Sources, tokens: int) -> None:
    """Run the dictionaries over the user's text, or the model's own, and store what they fire on."""
    if tokens < MIN_TOKENS:
        raise ValueError(f"{tokens} tokens are too few to find examples in: ask for at least {MIN_TOKENS}")
    if attached.manifest is not None:
        raise ValueError(
            f"{attached.source} has had its examples since it was trained: only published SAEs are scanned"
        )
    length = attached.length
    model, home, n = attached.model, attached.features.home, n_sequences(tokens, length)
    home.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=home, prefix=".", suffix=".partial") as folder:
        shards = Shards(model, Path(folder), length, seed=0)
        n = shards.store_text(sources, n) if sources.names else n
        check_space(home, model, n * (length - 1), "ask for fewer tokens")
        spans = split_evenly(range(n), sampling.batch_size(model, length))
        with progress("Reading" if sources.names else "Sampling", n * (length - 1)) as bar:
            for span in spans:
                shards.make(span, bar)
        describe(
            model, attached.layers, ResidualCache([shards.path(span) for span in spans]), attached.features
        )
