"""Finding examples for what comes without any: the features of published SAEs, and a model's neurons."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch

from dictionaries.corpus.activations import ActivationCache, check_space
from dictionaries.corpus.sampling import Recorder
from dictionaries.corpus.shards import MIN_TOKENS, Shards, n_sequences, split_evenly
from dictionaries.corpus.sources import Sources
from dictionaries.dictionary import Dictionary
from dictionaries.features.description import describe
from dictionaries.features.store import FeatureStore
from dictionaries.features.text_properties import TextProperties
from dictionaries.language_model import LanguageModel
from dictionaries.progress import progress


@torch.no_grad()
def scan(
    model: LanguageModel,
    dictionaries: Sequence[Dictionary],
    store: FeatureStore,
    length: int,
    sources: Sources,
    tokens: int,
) -> None:
    """Runs the dictionaries over the user's text, or the model's own, and stores what they fire on."""
    if tokens < MIN_TOKENS:
        raise ValueError(f"{tokens} tokens are too few to find examples in: ask for at least {MIN_TOKENS}")
    sites = (site for one in dictionaries for site in one.sites if site == one.input or one.mix is not None)
    recorder = Recorder(model, sites, length)
    n = n_sequences(tokens, length)
    store.home.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=store.home, prefix=".", suffix=".partial") as folder:
        shards = Shards(recorder, Path(folder), seed=0)
        n = shards.store_text(sources, n) if sources.names else n
        check_space(store.home, recorder, n * (length - 1), "ask for fewer tokens")
        spans = split_evenly(range(n), recorder.batch_size(length))
        with progress("Reading" if sources.names else "Sampling", n * (length - 1)) as bar:
            for span in spans:
                shards.make(span, bar)
        cache = ActivationCache([shards.path(span) for span in spans])
        describe(model, dictionaries, cache, TextProperties(model, cache), store)
