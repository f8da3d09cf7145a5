"""Fetching the dictionaries of a sae_lens release, and keeping each in a file that can be mapped into memory.

A mapped matrix is read from the disk where it is used, so a layer takes memory only once a prompt needs it.
"""

import json
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from sae_lens import SAE
from sae_lens.loading.pretrained_sae_loaders import load_sae_config_from_huggingface
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from dictionaries.architectures.adapters import keep_matrices_in
from dictionaries.published import directory, gemma_scope
from dictionaries.published.directory import Entry
from dictionaries.published.hooks import is_same_model
from dictionaries.published.loading import LoadedSae, check_decoder, quietly
from dictionaries.published.plans import Plan
from dictionaries.storage.folder import UNREADABLE
from dictionaries.storage.user_cache import cache_path, read_cached, write_cached
from graphs.io.atomic import replacing


@contextmanager
def _explained(plan: Plan, entry: Entry) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # each release has a loader of its own, and the hub has its errors
        raise ValueError(
            f"cannot load {entry.id} of {_release(plan)}: check that this machine can reach "
            f"{plan.repository} on Hugging Face, or give a folder with the SAEs. The reason: "
            + " ".join(str(error).split())
        ) from error


def _release(plan: Plan) -> str:
    return plan.source.partition(":")[0]


def _fetched(plan: Plan, entry: Entry) -> Path | None:
    """Its weights' file, if the hub's cache has it."""
    found = try_to_load_from_cache(plan.repository, entry.file)
    return Path(found) if isinstance(found, str) else None


def sized(plan: Plan, d_model: int | None) -> Plan:
    """The plan with what is cached already, and with the sizes that the directory lacks.

    Those are in the first dictionary's config, which is a small file. Gemma Scope 2's has none of them.
    """
    cached = frozenset(entry.id for entry in plan.entries if _fetched(plan, entry))
    loader = directory.releases()[_release(plan)].conversion_func
    is_converted = loader not in (None, "gemma_3") or plan.dtype.itemsize == 2
    plan = replace(plan, cached=cached, d_in=d_model, is_converted=is_converted)
    first = plan.entries[0]
    is_known = d_model is not None and all(entry.width for entry in plan.entries)
    if is_known:
        return plan
    if first.file.endswith(gemma_scope.SECOND):
        return replace(plan, d_in=_input_size(plan, first))
    with _explained(plan, first):
        config = load_sae_config_from_huggingface(_release(plan), first.id)
    entries = [replace(entry, width=entry.width or config["d_sae"]) for entry in plan.entries]
    return replace(plan, entries=entries, d_in=config["d_in"])


def _input_size(plan: Plan, entry: Entry) -> int | None:
    """From the size of its file, which is nearly all two matrices. It is unknown with no network."""
    try:
        n_bytes = hf_hub_download(plan.repository, entry.file, dry_run=True).file_size
    except Exception:  # the hub's errors have no one base
        return None
    return n_bytes // (8 * entry.width) - 1 if n_bytes and entry.width else None


def read_release(plan: Plan) -> Iterator[LoadedSae]:
    for entry in plan.entries:
        name = f"{_release(plan)}:{entry.id}"
        original = partial(_original, plan, entry)
        if (sae := _read_copy(_copy_path(plan, entry))) is None:
            _check_once(sae := original(), name, _copy_path(plan, entry))
            sae = _mapped(keep_matrices_in(sae, plan.dtype), plan, entry)
        metadata = sae.cfg.metadata
        if not plan.warnings and metadata.model_name and not is_same_model(metadata.model_name, plan.model):
            warnings.warn(
                f"sae_lens's directory says that {_release(plan)} is for {plan.model}, and its own files say "
                f"{metadata.model_name}. The first is used: give --model to use the other",
                stacklevel=2,
            )
        metadata.model_name = plan.model
        metadata.neuronpedia_id = entry.neuronpedia
        metadata.l0 = metadata.l0 or entry.l0
        yield LoadedSae(name, sae, original, _copy_path(plan, entry))


def _check_once(sae: SAE, name: str, copy: Path | None) -> None:
    """The check reads every weight, which a mapped SAE would otherwise never need."""
    sae.requires_grad_(False).turn_off_forward_pass_hook_z_reshaping()
    mark = None if copy is None else copy.with_suffix(".checked")
    if mark is None or read_cached(mark) is None:
        check_decoder(sae, name)
        if mark is not None:
            write_cached(mark, torch.ones(1))


def _original(plan: Plan, entry: Entry) -> SAE:
    """In float32, as it is published."""
    with _explained(plan, entry), quietly():
        if not entry.file.endswith(gemma_scope.SECOND):
            return SAE.from_pretrained(_release(plan), entry.id)
        file = _fetched(plan, entry) or Path(hf_hub_download(plan.repository, entry.file))
        return gemma_scope.read_gemma_scope(file, f"{plan.repository}/{entry.file}")


def _copy_path(plan: Plan, entry: Entry) -> Path | None:
    """It is named after the file that it is made from, so a newer download gets another."""
    if (file := _fetched(plan, entry)) is None:
        return None
    source = str(file.resolve()), file.stat().st_size, file.stat().st_mtime_ns
    return cache_path(
        "published", _release(plan), entry.id, source, plan.dtype, version("sae-lens"), version("qktrace")
    )


def _mapped(sae: SAE, plan: Plan, entry: Entry) -> SAE:
    """The same SAE from a file. One that needs no conversion is mapped from its download already."""
    if not plan.is_converted or (path := _copy_path(plan, entry)) is None:
        return sae
    with suppress(OSError), replacing(path) as partial_file:  # with no room on the disk, it stays in memory
        weights = {name: weight.contiguous() for name, weight in sae.state_dict().items()}
        save_file(weights, partial_file, {"config": json.dumps(sae.cfg.to_dict())})
    copy = _read_copy(path)
    return sae if copy is None else copy


def _read_copy(path: Path | None) -> SAE | None:
    if path is None:
        return None
    try:
        with safe_open(path, "pt") as file, quietly():
            sae = SAE.from_dict({**json.loads(file.metadata()["config"]), "device": "meta"})
        sae.load_state_dict(load_file(path), assign=True)
    except UNREADABLE:  # it is missing or damaged, and is made again
        return None
    return sae.to("cpu")
