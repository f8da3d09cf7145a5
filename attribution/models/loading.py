"""From a hub name, a folder or a transformers object to a checked `Model`."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from pickle import UnpicklingError
from typing import Any, TypeAlias

import torch
from huggingface_hub.errors import GatedRepoError
from safetensors import SafetensorError
from transformers import (
    CONFIG_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    PreTrainedConfig,
    PreTrainedModel,
)

from attribution.models.devices import choose_device, choose_dtype
from attribution.models.families.reader import WeightReader, working_device
from attribution.models.families.registry import FAMILIES, check_family, context_of
from attribution.models.fingerprint import weight_hashes
from attribution.models.guard import Watch
from attribution.models.hooks import check_hooks
from attribution.models.inspection import MERGE, check_forwards, check_modules, private_copy, uncompiled
from attribution.models.model import Model
from attribution.models.reference import reference_pass
from attribution.models.runner import run
from attribution.models.torch_settings import own_settings
from attribution.models.transformer import Sink, Transformer, working_dtype
from attribution.models.vocabulary import Vocabulary
from dictionaries.distributed import local_device
from dictionaries.memory import Host, free_bytes
from dictionaries.storage.manifest import ModelRecord, at_revision

ModelSource: TypeAlias = str | os.PathLike[str] | PreTrainedModel
DeviceMap: TypeAlias = str | Mapping[str, int | str | torch.device] | None

# Another order of rounding alone moves Pythia's logits by up to about 1e-3.
_MISMATCH_LIMIT = 1e-2
_OTHER_TASK = re.compile(r"For(?!CausalLM|ConditionalGeneration)[A-Z]")  # as in GPT2ForSequenceClassification
_NO_CONVERSION = "DISABLE_SAFETENSORS_CONVERSION"


@own_settings()
def load_model(
    source: ModelSource,
    *,
    revision: str | None = None,
    tokenizer: Any = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    device_map: DeviceMap = None,
    bos: bool | None = None,
) -> Model:
    """A model object is used where it is and as it is; `device` and `dtype` may only confirm that.

    It does not know its `revision`, which is therefore taken on trust.
    """
    if device_map is not None and device not in (None, "auto"):
        raise ValueError(f"both the device {device} and a device map are given: leave one out")
    if isinstance(source, str | os.PathLike):
        name = _absolute_if_folder(os.fspath(source))
        chosen = choose_device(device if device_map is not None else local_device(device))
        given = _read(name, revision, choose_dtype(dtype, chosen), device_map)
        given = given.to(chosen) if device_map is None else given
    else:
        given = source
        name = _absolute_if_folder(getattr(source, "name_or_path", ""))
        _check_object(uncompiled(given), device, dtype, device_map)
        _check_revision(name, revision)
    check_modules(given)
    check_forwards(given)
    check_hooks(given)
    module = private_copy(given)
    transformer = FAMILIES[module.config.model_type].adapt(module, WeightReader(working_device(module)))
    tokenizer = _tokenizer(name, revision, tokenizer)
    ends = getattr(getattr(module, "generation_config", None), "eos_token_id", None)
    vocabulary = Vocabulary(tokenizer, module.config, ends, chat_template_kwargs)
    transformer = replace(transformer, sink=_sink(transformer, vocabulary))
    model = Model(
        name,
        revision="" if revision in (None, "main") else str(revision),
        hash_weights=cache(partial(weight_hashes, transformer)),
        watch=Watch(None if isinstance(source, str | os.PathLike) else given),
        module=module,
        transformer=transformer,
        vocabulary=vocabulary,
        context=context_of(module.config),
        forces_bos=bos,
    )
    _check_adapter(model)
    return model


@torch.no_grad()
def _sink(transformer: Transformer, vocabulary: Vocabulary) -> Sink:
    bos = torch.tensor([vocabulary.bos], device=transformer.final_norm.weight.device)
    last, passes = run(transformer, bos, record=lambda _, done: done.attention)
    streams = [x[0] for at in passes for x in (at.input, at.input + at.write)]
    values = [at.heads.value[:, 0] for at in passes]
    if passes and transformer.blocks[len(passes) - 1].attention.sink_logits is not None:
        # Heads rest on a learned sink, which has no value. What they take from position 0 is no constant.
        return Sink(frozenset(), list(map(torch.zeros_like, values)), [*streams, last[0]])
    return Sink(vocabulary.special, values, [*streams, last[0]])


def _tokenizer(name: str, revision: str | None, given: Any) -> Any:
    """With mistral-common installed, transformers would choose a class that cannot spell its tokens."""
    if type(given).__name__ == "MistralCommonBackend":
        raise ValueError(
            "a MistralCommonBackend does not tell its tokens' bytes: leave out tokenizer=, or load it with "
            "AutoTokenizer.from_pretrained(name, mistral_format=False)"
        )
    if given is not None:
        return given
    if not name:
        raise ValueError("the model object has no name to load a tokenizer by: pass tokenizer=")
    with _explained(name, revision):
        return AutoTokenizer.from_pretrained(name, revision=revision, mistral_format=False)


def chosen_model(
    given: ModelSource | None, revision: str | None, recorded: ModelRecord, dictionaries: str
) -> tuple[ModelSource, str | None]:
    """The model and the revision that were given, or else those that the dictionaries have recorded."""
    if given is not None:
        return given, revision
    if not recorded.name:
        raise ValueError(
            f"{dictionaries or 'the SAEs'}: no model is named there, so give one (--model, model=)"
        )
    return recorded.name, revision or recorded.revision or None


def _absolute_if_folder(name: str) -> str:
    path = Path(name).expanduser()
    return str(path.resolve()) if name and path.is_dir() else name


@contextmanager
def _explained(name: str, revision: str | None) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, SafetensorError, UnpicklingError) as error:
        reason = " ".join(str(error).split())
        if isinstance(error.__cause__, GatedRepoError):
            raise ValueError(
                f"model {name} is gated: accept its terms on its Hugging Face page, and log in with "
                "`hf auth login` or HF_TOKEN"
            ) from error
        raise ValueError(
            f"cannot load model {at_revision(name, revision)}: give a Hugging Face name that this machine "
            f"can reach, or a folder with config.json, weights and a tokenizer. transformers said: {reason}"
        ) from error


@contextmanager
def _without_conversion() -> Iterator[None]:
    """Given only .bin files, transformers would ask the hub to open a pull request that converts them."""
    is_ours = _NO_CONVERSION not in os.environ
    os.environ.setdefault(_NO_CONVERSION, "1")
    try:
        yield
    finally:
        if is_ours:
            os.environ.pop(_NO_CONVERSION, None)


def _check_revision(name: str, revision: str | None) -> None:
    """transformers would pass over a folder's revision in silence."""
    if revision not in (None, "main") and Path(name).is_dir():
        raise ValueError(
            f"{name or 'the model'} is not on the hub, and so has no revision {revision!r}: leave that out"
        )


def _check_config(name: str, config: Mapping[str, Any], built: PreTrainedConfig | None) -> None:
    check_family(name, config["model_type"], built)
    if config.get("quantization_config") is not None:
        raise ValueError(f"{name} is quantised, so its weights cannot be read: load a checkpoint that is not")
    # With tied embeddings it would load as a language model, though it was not trained to be one.
    if other := next(filter(_OTHER_TASK.search, config.get("architectures") or ()), None):
        raise ValueError(
            f"{name} was saved as a {other}, which does not predict the next token: give a causal language "
            "model"
        )


def outline(source: ModelSource, revision: str | None = None) -> PreTrainedModel:
    """The model with no weights, from its config alone. A gated or an unsupported one is refused."""
    if not isinstance(source, str | os.PathLike):
        _check_object(uncompiled(source), None, None, None)
        return uncompiled(source)
    _check_name(name := _absolute_if_folder(os.fspath(source)), revision)
    with _explained(name, revision), torch.device("meta"):
        return AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(name, revision=revision))


def _check_name(name: str, revision: str | None) -> None:
    """Refuses all that can be refused before any weights are downloaded."""
    is_folder = Path(name).is_dir()
    if not is_folder and (Path(name).is_absolute() or name.startswith((".", "~")) or name.count("/") > 1):
        raise FileNotFoundError(
            f"there is no model folder {name}: say where the model is now (--model, model=)"
        )
    if is_folder and (Path(name) / "adapter_config.json").exists():
        raise ValueError(
            f"{name} holds an adapter (adapter_config.json), which the graph would ignore: {MERGE}, and save "
            "the result in a folder of its own"
        )
    _check_revision(name, revision)
    with _explained(name, revision):
        config, _ = PreTrainedConfig.get_config_dict(name, revision=revision)
        if "model_type" not in config:
            raise ValueError("it has no config.json that names a model_type")
        is_known = config["model_type"] in CONFIG_MAPPING
        built = (
            AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=False) if is_known else None
        )
    _check_config(name, config, built)


def _read(name: str, revision: str | None, dtype: torch.dtype, device_map: DeviceMap) -> PreTrainedModel:
    _check_name(name, revision)
    with _explained(name, revision), _without_conversion():
        module, report = AutoModelForCausalLM.from_pretrained(
            name,
            revision=revision,
            dtype=dtype,
            device_map=device_map,
            weights_only=True,  # so that a .bin file can run no code
            output_loading_info=True,
        )
    if missing := sorted(report["missing_keys"]):
        raise ValueError(
            f"{name} lacks {len(missing)} weights, such as {missing[0]}: give a whole causal language model"
        )
    return module


def _check_object(
    module: Any, device: str | torch.device | None, dtype: str | torch.dtype | None, device_map: DeviceMap
) -> None:
    kind = type(module).__name__
    if not isinstance(module, PreTrainedModel) and hasattr(module, "peft_config"):
        raise ValueError(f"a {kind} has an adapter, which the graph would ignore: {MERGE}")
    if not isinstance(module, PreTrainedModel):
        raise ValueError(f"a {kind} is not a transformers model: give a hub name, a folder or such a model")
    _check_config(kind, vars(module.config) | {"model_type": module.config.model_type}, module.config)
    if module.get_output_embeddings() is None:
        raise ValueError(f"a {kind} has no unembedding: load it with AutoModelForCausalLM")
    if device_map is not None:
        raise ValueError("a model object stays where it is: give device_map= to from_pretrained instead")
    found = working_device(module)
    if found.type == "meta":
        raise ValueError(f"the {kind} has no weights, only their shapes: load it with from_pretrained")
    if device not in (None, "auto") and torch.empty(0, device=choose_device(device)).device != found:
        raise ValueError(f"the model object is on {found}, not {device}: move it with .to() first")
    if dtype is not None and choose_dtype(dtype, found) not in (module.dtype, working_dtype(module.dtype)):
        raise ValueError(f"the model object is {module.dtype}, not {dtype}: cast it with .to() first")


@torch.no_grad()
def _check_adapter(model: Model) -> None:
    """Refuse a model whose own forward pass is not the one that the adapter describes."""
    length = min(12, model.context)
    tokens = torch.randint(model.n_tokens, (length,), generator=torch.Generator().manual_seed(0))
    tokens[0] = model.bos
    tokens = tokens.to(model.device)
    positions = torch.arange(length, device=model.device)
    ours = model.logits(run(model.transformer, tokens).output)
    theirs = reference_pass(model, tokens, positions).logits

    name = model.name or type(model.module).__name__
    if not theirs.isfinite().all():
        raise ValueError(f"{name} gives NaN or infinite logits: its weights are damaged, so fetch it again")
    ours, theirs = (logits - logits.mean(-1, keepdim=True) for logits in (ours, theirs))
    mismatch = float((ours - theirs).norm() / theirs.norm().clamp(min=torch.finfo(theirs.dtype).tiny))
    if not mismatch <= _MISMATCH_LIMIT:
        raise ValueError(
            f"{name} does not compute what the {model.module.config.model_type} adapter describes (their "
            f"logits differ by {mismatch:.1%}): load it again, with no patches to transformers"
        )


def host_of(
    given: ModelSource | None,
    revision: str | None,
    dictionaries: str,
    device: str | torch.device | None,
    dtype: str | torch.dtype | None,
    device_map: DeviceMap,
    named: str,
) -> Host:
    """The model that was given, or else the one that the dictionaries have `named`."""
    module = outline(*chosen_model(given, revision, ModelRecord(named, "", 0, 0), dictionaries))
    config = module.config.get_text_config()
    chosen = module.device
    weight_bytes = 0  # a model object has taken its memory, and a device map spreads the weights
    if chosen.type == "meta":
        chosen = choose_device(local_device(device))
        weight_bytes = module.num_parameters() * choose_dtype(dtype, chosen).itemsize * (device_map is None)
    name, sizes = module.name_or_path or "the model", (config.num_hidden_layers, config.hidden_size)
    free = free_bytes(chosen) - weight_bytes
    return Host(name, *sizes, free, chosen.type == "cpu", free_bytes(torch.device("cpu")))
