"""What the user asks for, checked, and laid out in shards and rounds."""

import hashlib
import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

import torch

from dictionaries.corpus import sampling
from dictionaries.corpus.activations import check_space, token_bytes
from dictionaries.corpus.shards import MIN_TOKENS, Shards, count_contexts, n_sequences, split_evenly
from dictionaries.corpus.sources import Sources, text_files
from dictionaries.language_model import LanguageModel
from dictionaries.memory import free_bytes
from dictionaries.products import PrecisionChoice, check_precision
from dictionaries.sites import Site, Sublayer, SublayerKind
from dictionaries.storage.manifest import (
    TOKEN_DIRECTIONS,
    Architecture,
    AttentionKind,
    DictionaryKind,
    Settings,
    every_layer,
)
from dictionaries.training.presets import FOR_TRANSCODERS, PRESETS, WITH_TOKEN_FEATURES, Preset

MIN_CONTEXT = 8
_MOST_EPOCHS = 1_000
_CONTEXTS_A_TOKEN = 150
_FOCUS_SHARE = 0.12  # at most this many focus tokens for each corpus token

_HASHED_BYTES = 2**28


@dataclass(frozen=True)
class Request:
    """`None` leaves the choice to the preset."""

    kind: DictionaryKind
    preset: str
    architecture: Architecture
    sources: Sources
    focus: tuple[str, ...]
    tokens: int | None
    width: int | None
    k: int
    context: int | None
    seed: int
    cache_gb: float
    token_features: bool = False
    precision: PrecisionChoice = "auto"
    attention: AttentionKind | None = None  # for transcoders, and for no other kind
    layers: tuple[int, ...] | None = None  # that get a dictionary; by default all
    epochs: int | None = None

    def check(self) -> None:
        """All that can be refused before a model is downloaded."""
        options = {
            "kind": get_args(DictionaryKind),
            "preset": PRESETS,
            "architecture": get_args(Architecture),
            **({} if self.attention is None else {"attention": get_args(AttentionKind)}),
        }
        for name, choices in options.items():
            if (value := getattr(self, name)) not in choices:
                raise ValueError(f"{name} is {value!r}: choose one of {', '.join(choices)}")
        if self.kind != "sae" and self.architecture != "sparse-topk":
            raise ValueError(
                f"a {self.kind} cannot be {self.architecture}: leave the architecture at sparse-topk"
            )
        self._check_attention()
        if self.layers is not None and self.kind == "crosscoder":
            raise ValueError("a crosscoder spans every layer: leave out the layers, or train SAEs")
        if self.epochs is not None and not 1 <= self.epochs <= _MOST_EPOCHS:
            raise ValueError(f"epochs is {self.epochs}: choose 1 to {_MOST_EPOCHS:,} passes over the corpus")
        if self.layers == ():
            raise ValueError("the list of layers is empty: name one or more, or leave it out for all")
        if not 0 < self.cache_gb < math.inf:
            raise ValueError(f"a cache of {self.cache_gb} GB cannot be used: give a size above 0")
        check_precision(self.precision)
        check_amounts(self.n_tokens, self.seed, sampled=not self.sources.names)

    def _check_attention(self) -> None:
        if self.attention and self.kind != "transcoder":
            raise ValueError(
                "attention says what goes with transcoders: add --kind transcoder, or leave it out"
            )
        if self.attention and self.token_features:
            raise ValueError(
                "token features describe the residual stream, which transcoders do not: choose one"
            )
        if self.attention == "mtc" and self.focus:
            raise ValueError(
                "multi-token transcoders train on whole sequences, which a focus does not give: leave it "
                "out, and give text like your prompts"
            )

    @property
    def amounts(self) -> Preset:
        if self.kind == "transcoder":
            return FOR_TRANSCODERS[self.preset]
        return (WITH_TOKEN_FEATURES if self.token_features else PRESETS)[self.preset]

    @property
    def n_tokens(self) -> int:
        return self.amounts.tokens if self.tokens is None else self.tokens

    def chosen_layers(self, model: LanguageModel) -> tuple[int, ...]:
        """Those that get a dictionary, in order."""
        possible = every_layer(self.kind, model.n_layers)
        if wrong := [layer for layer in self.layers or () if layer not in possible]:
            meaning = "blocks" if self.kind == "transcoder" else "layers"
            raise ValueError(
                f"layer {wrong[0]} can have no dictionary: {model.name or 'the model'} has {meaning} "
                f"{possible.start}-{possible.stop - 1}"
            )
        return tuple(sorted(set(self.layers or possible)))

    def outputs(self, model: LanguageModel) -> list[Site]:
        """The sites that get a dictionary, in order."""
        layers = self.chosen_layers(model)
        if self.kind != "transcoder":
            return list(map(Site.residual, layers))
        has: dict[SublayerKind, bool] = {"attention": self.attention != "heads", "mlp": model.n_neurons > 0}
        sites = [Site(Sublayer(block, kind), "write") for block in layers for kind in has if has[kind]]
        if not sites:
            lacks = "MLPs: choose --attention sae or mtc" if model.n_layers else "blocks: use another"
            raise ValueError(f"there is nothing to train, because {model.name or 'the model'} has no {lacks}")
        return sites

    def settings(self, model: LanguageModel) -> Settings:
        preset = self.amounts
        k = self.k
        width = preset.expansion * model.d_model if self.width is None else self.width
        context = min(preset.context, model.context) if self.context is None else self.context
        if not 1 <= k <= width:
            raise ValueError(f"k is {k} and the width is {width}: choose a k from 1 to the width")
        if self.token_features and k <= TOKEN_DIRECTIONS:
            raise ValueError(
                f"k is {k}, and token features take {TOKEN_DIRECTIONS} of that: choose a larger k, so that "
                "some learned features are active too"
            )
        if self.token_features and not model.n_layers:
            raise ValueError("the model has no blocks, and so no token features: leave them out")
        if not MIN_CONTEXT <= context <= model.context:
            raise ValueError(
                f"a context of {context} cannot be used: choose {MIN_CONTEXT} to {model.context}"
            )
        check_memory(model, self.kind, len(self.chosen_layers(model)), width, preset.batch)
        schedule = self.epochs or preset.epochs, preset.batch, preset.learning_rate, preset.decay
        learned = k - TOKEN_DIRECTIONS * self.token_features
        return Settings(self.architecture, width, learned, context, self.seed, *schedule)

    def identity(self) -> dict[str, Any]:
        """What must be the same for a run to resume, besides its model and settings."""
        sources = self.sources
        text = [f"{path.resolve()} ({_state_of(text_files(path))})" for path in sources.paths]
        if sources.dataset and (local := Path(sources.dataset)).exists():
            text.append(_state_of(sorted(filter(Path.is_file, [local, *local.rglob("*")]))))
        chosen = {name: getattr(sources, name) for name in ("dataset", "split", "field")}
        return {
            "kind": self.kind,
            "attention": self.attention,
            "token_features": self.token_features,
            "tokens": self.n_tokens,
            "focus": self.focus,
            "text": text,
            "cache_gb": self.cache_gb,
            **chosen,
        }


def _state_of(files: Sequence[Path]) -> str:
    """It changes when they are edited. Their times stand for text that would take too long to read."""
    size = sum(file.stat().st_size for file in files)
    digest = hashlib.sha256()
    for file in files:
        digest.update(file.read_bytes() if size <= _HASHED_BYTES else str(file.stat().st_mtime_ns).encode())
    return f"{size} bytes, hash {digest.hexdigest()[:16]}"


def check_amounts(tokens: int, seed: int, sampled: bool = True) -> None:
    if sampled:
        sampling.check_sampled(tokens)
    if tokens < MIN_TOKENS:
        raise ValueError(f"{tokens} tokens are too few to train on: ask for at least {MIN_TOKENS}")
    if not 0 <= seed < 2**63:
        raise ValueError(f"seed {seed} is out of range: choose 0 to 2**63 - 1")


def _weight_bytes(model: LanguageModel, kind: DictionaryKind, n: int, width: int) -> int:
    """Of the dictionaries of `n` layers."""
    matrices = {"sae": 2 * n, "crosscoder": n + n * (n + 1) // 2, "transcoder": 4 * n}
    return 4 * width * model.d_model * matrices[kind]


def checkpoint_bytes(model: LanguageModel, kind: DictionaryKind, n_layers: int, width: int) -> int:
    """A checkpoint is three times its weights, and the next is written beside it. The result is one more."""
    return (6 if kind == "crosscoder" else 4) * _weight_bytes(model, kind, n_layers, width)


def check_memory(model: LanguageModel, kind: DictionaryKind, n_layers: int, width: int, batch: int) -> None:
    whole = _weight_bytes(model, kind, n_layers, width)
    at_once = n_layers if kind == "crosscoder" else 1
    trained = whole * at_once // max(1, n_layers)
    # In training: gradients, two of Adam's moments, a copy to save, and a few arrays of batch x features.
    in_training = 6 * trained + 5 * 4 * batch * at_once * width
    needs = {torch.device("cpu"): max(whole, 3 * trained), model.device: max(whole, in_training)}
    for device, needed in needs.items():
        if needed > (free := free_bytes(device)):
            raise ValueError(
                f"dictionaries of width {width:,} for {n_layers} layers need {needed / 1e9:,.1f} GB, "
                f"and {device} has {free / 1e9:,.1f} GB free: choose a smaller width, or fewer layers"
            )


@dataclass(frozen=True)
class Round:
    """As much of the corpus as the cache holds. Every dictionary is trained on it before it is deleted."""

    shards: list[range]  # of the corpus's sequences
    contexts: range  # of the focus contexts
    steps: range


@dataclass(frozen=True)
class Plan:
    """Decided once and saved, so that a resumed run cuts its corpus in the same places."""

    n_trained: int  # sequences
    n_held_out: int  # the sequences after those
    n_contexts: int
    shard: int  # the most sequences in one
    round: int  # the most shards in one

    def rounds(self, settings: Settings) -> list[Round]:
        shards = split_evenly(range(self.n_trained), self.shard)
        rounds, step = [], 0
        for group in split_evenly(range(len(shards)), self.round):
            in_round = shards[group.start : group.stop]
            contexts = range(*(self.n_contexts * i // len(shards) for i in (group.start, group.stop)))
            tokens = sum(map(len, in_round)) * (settings.context - 1) + len(contexts) * sampling.FOCUS_TOKENS
            n_steps = settings.epochs * max(1, tokens // settings.batch)
            rounds.append(Round(in_round, contexts, range(step, step := step + n_steps)))
        return rounds


def make_plan(request: Request, settings: Settings, shards: Shards, prompts: list[list[int]]) -> Plan:
    """Any text is tokenised here, because only then is its size known."""
    recorder = shards.recorder
    model = recorder.model
    length = settings.context
    tokens = request.n_tokens
    n_trained = n_sequences(tokens, length)
    n_held_out = n_sequences(min(request.amounts.held_out_tokens, tokens / 10), length)
    wanted = n_trained + n_held_out
    if request.sources.names and (found := shards.store_text(request.sources, wanted, spare=1)) < wanted:
        n_held_out = max(1, min(n_held_out, found // 11))
        n_trained = found - n_held_out
        warnings.warn(
            f"the text has {n_trained * (length - 1):,} tokens to train on, short of {tokens:,}", stacklevel=2
        )
    tokens = n_trained * (length - 1)
    most_contexts = round(_FOCUS_SHARE * tokens / sampling.FOCUS_TOKENS)
    n_contexts = count_contexts(prompts, _CONTEXTS_A_TOKEN, most_contexts)
    rows = tokens + n_contexts * sampling.MEAN_FOCUS_LENGTH
    fits = max(1, int(request.cache_gb * 1e9 / token_bytes(recorder) * n_trained / rows))  # sequences
    shard = min(fits, recorder.batch_size(length))
    checkpoints = checkpoint_bytes(model, request.kind, len(request.chosen_layers(model)), settings.width)
    if request.token_features:  # two directions for each distinct token, of which there are fewer than this
        checkpoints += 2 * token_bytes(recorder) * min(model.n_tokens, rows)
    remedy = "lower --cache-gb or the width, or train into a folder on another disk"
    check_space(shards.folder, recorder, min(rows, rows * fits // n_trained), remedy, checkpoints)
    return Plan(n_trained, n_held_out, n_contexts, shard, fits // shard)
