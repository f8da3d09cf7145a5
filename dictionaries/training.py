"""A whole training run: corpus, fit, labels, quality, and the folder."""

import os
import shutil
import uuid
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch
from jaxtyping import Int
from torch import Tensor

from dictionaries import sampling
from dictionaries.cache import ResidualCache, residual_cache
from dictionaries.fitting import fit
from dictionaries.folder import fingerprint, write_layers
from dictionaries.language_model import LanguageModel
from dictionaries.manifest import Convention, Corpus, Manifest, ModelRecord, Settings, write_manifest
from dictionaries.progress import progress
from dictionaries.quality import measure, unseen_positions
from dictionaries.text_files import read_sequences
from dictionaries.top_tokens import find_top_tokens

_MIN_TOKENS = 500
_MIN_CONTEXT = 8
_HELD_OUT_TOKENS = 8000  # or a tenth of the training tokens, if that is less
_FOCUS_SHARE = 0.06  # focus tokens for each corpus token


@dataclass(frozen=True)
class Plan:
    """What to train on, and how large the dictionaries are. `None` is a choice that suits the model."""

    text: tuple[Path, ...]
    focus: tuple[str, ...]
    tokens: int
    width: int | None
    k: int
    context: int | None
    seed: int


def check_destination(out: Path) -> None:
    if out.exists() and not (out.is_dir() and not any(out.iterdir())):
        raise FileExistsError(
            f"{out} already exists and is left as it is: choose another folder, or remove it"
        )
    if blocking := [parent for parent in out.parents if parent.is_file()]:
        raise NotADirectoryError(
            f"{out} cannot be made, because {blocking[0]} is a file: choose another path"
        )


@torch.no_grad()
def train_dictionaries(model: LanguageModel, out: Path, plan: Plan) -> Manifest:
    """Train a TopK SAE for each layer. `out` appears whole, at the end, or not at all."""
    check_destination(out)
    settings = _settings(model, plan)
    prompts = [_focus_tokens(model, prompt) for prompt in plan.focus]
    generator = torch.Generator().manual_seed(settings.seed)
    length = settings.context
    text, n_trained, n_held_out = _divide_corpus(model, plan, length)
    n_tokens = n_trained * (length - 1)
    per_context = sampling.FOCUS_CONTINUATION + 1
    n_contexts = round(_FOCUS_SHARE * n_tokens / per_context) if prompts else 0
    n_cached = n_tokens + n_contexts * per_context

    with _staged(out) as folder:
        with residual_cache(folder, n_cached, model.n_layers, model.d_model) as cache:
            with progress("Sampling" if text is None else "Reading", n_cached) as bar:
                trained = _store(
                    cache,
                    sampling.sample(model, n_trained, length, generator, bar)
                    if text is None
                    else sampling.read(model, text[:n_trained], bar),
                )
                if prompts:
                    for batch in sampling.sample_focus(model, prompts, trained, n_contexts, generator, bar):
                        cache.append(batch)
            n_focus = len(cache) - n_tokens
            saes = fit(model, cache, torch.arange(len(cache)), settings, generator)
            with progress("Labelling", len(cache)) as bar:
                write_layers(folder, saes, find_top_tokens(saes, cache, bar))

        with progress("Measuring", n_held_out * (length - 1)) as bar:
            held_out = (
                sampling.sample(model, n_held_out, length, generator, bar)
                if text is None
                else sampling.read(model, text[n_trained:], bar)
            )
            quality, n_measured = measure(saes, held_out, trained)

        files = tuple(path.name for path in plan.text)
        manifest = Manifest(
            kind="sae",
            fingerprint=fingerprint(folder, model.n_layers),
            model=ModelRecord(model.name, model.fingerprint, model.n_layers, model.d_model),
            convention=Convention(model.centred, "none"),
            corpus=Corpus("text" if files else "sampled", files, n_tokens, n_measured, plan.focus, n_focus),
            settings=settings,
            quality=quality,
        )
        write_manifest(manifest, folder)
    return manifest


def _settings(model: LanguageModel, plan: Plan) -> Settings:
    width = 4 * model.d_model if plan.width is None else plan.width
    context = min(64, model.context) if plan.context is None else plan.context
    if not 1 <= plan.k <= width:
        raise ValueError(f"k is {plan.k} and the width is {width}: choose a k from 1 to the width")
    if not _MIN_CONTEXT <= context <= model.context:
        raise ValueError(f"a context of {context} cannot be used: choose {_MIN_CONTEXT} to {model.context}")
    if plan.tokens < _MIN_TOKENS:
        raise ValueError(f"{plan.tokens} tokens are too few to train on: ask for at least {_MIN_TOKENS}")
    if not 0 <= plan.seed < 2**63:
        raise ValueError(f"seed {plan.seed} is out of range: choose 0 to 2**63 - 1")
    # Two float32 matrices a layer, each with Adam's two moments.
    needed = 2 * 3 * 4 * width * model.d_model * model.n_layers
    on_gpu = model.device.type == "cuda"
    free = torch.cuda.mem_get_info(model.device)[0] if on_gpu else psutil.virtual_memory().available
    if needed > free:
        raise ValueError(
            f"training {model.n_layers} dictionaries of width {width:,} needs {needed / 1e9:,.1f} GB, and "
            f"{model.device} has {free / 1e9:,.1f} GB free: choose a smaller width"
        )
    return Settings(width, plan.k, context, plan.seed, epochs=3, batch=512, learning_rate=2e-3)


def _focus_tokens(model: LanguageModel, prompt: str) -> list[int]:
    tokens = [token for token in model.encode(prompt) if token != model.bos]
    if not tokens:
        raise ValueError(f"the focus prompt {prompt!r} has no tokens: give the prompt that you mean to trace")
    return tokens


def _divide_corpus(
    model: LanguageModel, plan: Plan, length: int
) -> tuple[Int[Tensor, "sequence length"] | None, int, int]:
    """The user's text if there is any, and how many sequences are trained on and held out."""

    def sequences(tokens: float) -> int:
        return max(1, round(tokens / (length - 1)))

    tokens = plan.tokens
    n_trained, n_held_out = sequences(tokens), sequences(min(_HELD_OUT_TOKENS, tokens / 10))
    if not plan.text:
        return None, n_trained, n_held_out
    text = read_sequences(model, plan.text, length, n_trained + n_held_out)
    needed = sequences(_MIN_TOKENS) + 1
    if len(text) < needed:
        raise ValueError(
            f"{', '.join(map(str, plan.text))}: the text fills {len(text)} sequences of {length - 1} tokens, "
            f"and training needs at least {needed * (length - 1)} tokens: give more text, or none, "
            "and the model samples its own"
        )
    if len(text) < n_trained + n_held_out:
        n_held_out = max(1, min(n_held_out, len(text) // 11))
        n_trained = len(text) - n_held_out
        warnings.warn(
            f"the text has {n_trained * (length - 1):,} tokens to train on, short of {tokens:,}", stacklevel=2
        )
    if not unseen_positions(text[n_trained:], text[:n_trained]).sum() > 1:
        raise ValueError("the text only repeats itself, so none of it can be held out: give more varied text")
    return text, n_trained, n_held_out


def _store(cache: ResidualCache, batches: Iterator[sampling.Batch]) -> Int[Tensor, "sequence length"]:
    sequences = []
    for batch in batches:
        cache.append(batch)
        sequences.append(batch.sequences)
    return torch.cat(sequences)


@contextmanager
def _staged(out: Path) -> Iterator[Path]:
    """A folder beside `out` that takes its name if the block ends well."""
    out = out.resolve()
    staging = out.with_name(f".{out.name}.{uuid.uuid4().hex[:8]}.partial")
    staging.mkdir(parents=True)
    try:
        yield staging
        for path in staging.rglob("*.*"):
            with path.open("rb+") as file:
                os.fsync(file.fileno())
    except BaseException:
        shutil.rmtree(staging, ignore_errors=True)
        raise
    try:
        staging.replace(out)
    except OSError as error:
        raise OSError(
            f"{out} cannot be written ({error.strerror}): the finished dictionaries are in {staging}"
        ) from error
