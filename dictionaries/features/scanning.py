"""Finding examples for what comes without any: the features of published SAEs, and a model's neurons."""

import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch

from dictionaries.corpus import sampling
from dictionaries.corpus.activations import ActivationCache, check_space
from dictionaries.corpus.shards import MIN_TOKENS, Shards, n_sequences, split_evenly
from dictionaries.corpus.sources import Sources
from dictionaries.dictionary import Firing
from dictionaries.features.description import describe
from dictionaries.features.store import FeatureStore
from dictionaries.features.sublayers import describe_coders
from dictionaries.features.text_properties import TextProperties
from dictionaries.language_model import LanguageModel
from dictionaries.progress import progress
from dictionaries.splitting import Coder


@torch.no_grad()
def scan(
    model: LanguageModel,
    layers: Mapping[int, Firing],
    store: FeatureStore,
    length: int,
    sources: Sources,
    tokens: int,
) -> None:
    """Runs the layers over the user's text, or the model's own, and stores what they fire on."""
    with _cached(model, store.home, length, sources, tokens) as cache:
        describe(model, layers, cache, TextProperties(model, cache), store)


@torch.no_grad()
def scan_coders(
    model: LanguageModel,
    coders: Sequence[Coder],
    store: FeatureStore,
    length: int,
    sources: Sources,
    tokens: int,
) -> None:
    """The same for dictionaries of sublayers."""
    sites = (site for coder in coders for site in (coder.sites if coder.features.mix else [coder.input]))
    layout = model.layout(sites, length)
    with _cached(model.viewed(layout), store.home, length, sources, tokens) as cache:
        describe_coders(model, coders, layout, cache, store)


@contextmanager
def _cached(
    model: LanguageModel, home: Path, length: int, sources: Sources, tokens: int
) -> Iterator[ActivationCache]:
    if tokens < MIN_TOKENS:
        raise ValueError(f"{tokens} tokens are too few to find examples in: ask for at least {MIN_TOKENS}")
    n = n_sequences(tokens, length)
    home.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=home, prefix=".", suffix=".partial") as folder:
        shards = Shards(model, Path(folder), length, seed=0)
        n = shards.store_text(sources, n) if sources.names else n
        check_space(home, model, n * (length - 1), "ask for fewer tokens")
        spans = split_evenly(range(n), sampling.batch_size(model, length))
        with progress("Reading" if sources.names else "Sampling", n * (length - 1)) as bar:
            for span in spans:
                shards.make(span, bar)
        yield ActivationCache([shards.path(span) for span in spans])
