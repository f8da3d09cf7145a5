"""Training and adapting dictionaries for a Hugging Face model."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch

from attribution.inputs import defaults, limits
from attribution.inputs.arguments import one_row, scalar
from attribution.models.loading import DeviceMap, ModelSource, chosen_model, load_model
from attribution.models.out_of_memory import noting_remedy
from attribution.models.torch_settings import own_settings
from dictionaries import Manifest
from dictionaries.collection import check_model
from dictionaries.corpus.sources import Paths, Sources
from dictionaries.products import PrecisionChoice, check_precision
from dictionaries.storage.manifest import Architecture, AttentionKind, DictionaryKind, read_manifest
from dictionaries.training.adapting import adapt_dictionaries
from dictionaries.training.plan import Request, check_amounts
from dictionaries.training.run import train_dictionaries
from dictionaries.training.workspace import check_destination
from graphs.schema.names import whole_number


@own_settings()
@noting_remedy()
@torch.inference_mode(False)
def train(
    model: ModelSource,
    out: str | os.PathLike[str],
    *,
    kind: DictionaryKind = "sae",
    preset: str = defaults.PRESET,
    architecture: Architecture = "sparse-topk",
    text: Paths = (),
    dataset: str | os.PathLike[str] | None = None,
    split: str = "train",
    text_field: str = "text",
    focus: str | Sequence[str] = (),
    tokens: int | None = None,
    width: int | None = None,
    k: int = defaults.K,
    context: int | None = None,
    seed: int = 0,
    cache_gb: float = defaults.CACHE_GB,
    overwrite: bool = False,
    revision: str | None = None,
    tokenizer: Any = None,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    device_map: DeviceMap = None,
    token_features: bool = False,
    precision: PrecisionChoice = "auto",
    attention: AttentionKind | None = None,
    layers: int | Iterable[int] | None = None,
    epochs: int | None = None,
    bos: bool | None = None,
) -> Manifest:
    """Train an SAE for each layer of `model`, one crosscoder, or transcoders, in the new folder `out`.

    The corpus is `tokens` tokens of `text` and `dataset`, or without either, of the model's own samples,
    in sequences of `context` tokens, and is gone through `epochs` times. `focus` prompts add sampled contexts
    around their tokens. `width` features are born in each layer, and `k` of them are active at a position.
    `preset` decides whatever is `None`. A run that was killed resumes when the same call is made again.

    With `layers`, only those get a dictionary. An SAE of layer `l` describes what block `l`'s heads read, and
    transcoders are numbered by their blocks.
    With `kind="transcoder"` each MLP gets one. `attention` is then `sae` (the default) for an SAE of each
    attention output, `mtc` for multi-token transcoders, or `heads` for no dictionary there.
    With `token_features`, directions for each token and position are measured, and the dictionaries learn
    only what those leave. They take 3 of the `k`.
    `precision` is that of the model's and the encoder's large matrix products. `auto` chooses bfloat16 where
    the device has instructions for it. Weights and sums stay in float32.
    Sequences start as the model's prompts of plain text do, unless `bos` says that they have BOS or none.
    """
    if layers is not None:
        layers = tuple(whole_number(i, "a layer") for i in one_row(layers, "layers", limits.LAYERS))
    request = Request(
        kind,
        preset,
        architecture,
        Sources.of(text, dataset, split, text_field),
        _prompts(focus),
        tokens=scalar(tokens),
        width=scalar(width),
        k=scalar(k),
        context=scalar(context),
        seed=scalar(seed),
        cache_gb=scalar(cache_gb),
        token_features=token_features,
        precision=precision,
        attention=attention or ("sae" if kind == "transcoder" else None),
        layers=layers,
        epochs=None if epochs is None else whole_number(epochs, "a number of epochs"),
    )
    request.check()
    check_destination(Path(out), overwrite)  # before a model is downloaded
    loaded = load_model(
        model,
        revision=revision,
        tokenizer=tokenizer,
        device=device,
        dtype=dtype,
        device_map=device_map,
        bos=bos,
    )
    return train_dictionaries(loaded, Path(out), request, overwrite)


@own_settings()
@noting_remedy()
@torch.inference_mode(False)
def adapt(
    dictionaries: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    focus: str | Sequence[str],
    tokens: int | None = None,
    seed: int = 0,
    overwrite: bool = False,
    model: ModelSource | None = None,
    revision: str | None = None,
    tokenizer: Any = None,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    device_map: DeviceMap = None,
    precision: PrecisionChoice = "auto",
) -> Manifest:
    """Copy a folder that `train` wrote to `out`, with new features for the tokens of the `focus` prompts.

    They are trained on `tokens` sampled tokens. The old features, and their labels, stay as they are.
    """
    source = Path(dictionaries).resolve()
    tokens = defaults.ADAPTATION_TOKENS if tokens is None else scalar(tokens)
    seed = scalar(seed)
    manifest = read_manifest(source)
    if manifest.kind == "transcoder":
        raise ValueError(f"{source} has transcoders, which cannot be adapted: train new ones with the focus")
    if not _prompts(focus):
        raise ValueError("there is nothing to adapt to: give the prompt that you mean to trace (--focus)")
    if source.is_relative_to(Path(out).resolve()):
        raise ValueError(
            f"{out} holds the dictionaries to adapt, which are never changed: choose a new folder"
        )
    check_precision(precision)
    check_amounts(tokens, seed)
    check_destination(Path(out), overwrite)
    model, revision = chosen_model(model, revision, manifest.model, str(source))
    loaded = load_model(
        model,
        revision=revision,
        tokenizer=tokenizer,
        device=device,
        dtype=dtype,
        device_map=device_map,
        bos=manifest.corpus.starts_with_bos,
    )
    check_model(manifest.model, str(source), loaded)
    return adapt_dictionaries(loaded, source, Path(out), _prompts(focus), tokens, seed, overwrite, precision)


def _prompts(focus: str | Sequence[str]) -> tuple[str, ...]:
    return (focus,) if isinstance(focus, str) else tuple(focus)
