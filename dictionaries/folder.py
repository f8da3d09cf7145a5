"""The files of a dictionary folder. docs/file-formats.md is their specification."""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path

import torch
from jaxtyping import Int
from sae_lens import SAE
from sae_lens.constants import SAE_CFG_FILENAME, SAE_WEIGHTS_FILENAME
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from dictionaries.architectures.crosscoder import Crosscoder
from dictionaries.corpus.held_out import HeldOut
from dictionaries.disk import writing
from dictionaries.manifest import DictionaryKind, Manifest, hook_name

UNREADABLE = (OSError, ValueError, KeyError, TypeError, RuntimeError, SafetensorError)
TEXT_FILE = "text.safetensors"


def parts(kind: DictionaryKind, n_layers: int) -> dict[str, range]:
    """The subfolders that sae_lens opens, each with the layers that it reads."""
    layers = range(1, n_layers + 1)
    return {"crosscoder": layers} if kind == "crosscoder" else {f"layer_{i}": range(i, i + 1) for i in layers}


def fingerprint(folder: Path, names: Sequence[str]) -> str:
    """A hash of every file that decides what the dictionaries compute."""
    digest = hashlib.sha256()
    for part in names:
        for name in (SAE_CFG_FILENAME, SAE_WEIGHTS_FILENAME):
            with (folder / part / name).open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:32]


def read_saes(folder: Path, manifest: Manifest) -> list[SAE]:
    names = parts(manifest.kind, manifest.model.n_layers)
    saes = [_read_part(folder / name, layers[0], manifest) for name, layers in names.items()]
    if fingerprint(folder, list(names)) != manifest.fingerprint:
        raise ValueError(
            f"the SAEs in {folder} are not the ones that its manifest describes: restore the folder, "
            "or train again"
        )
    return saes


def check_declared_size(path: Path) -> None:
    """sae_lens allocates what a config declares, before it looks at the weights."""
    config, held = (
        json.loads((path / SAE_CFG_FILENAME).read_bytes()),
        (path / SAE_WEIGHTS_FILENAME).stat().st_size,
    )
    if int(config["d_in"]) * int(config["d_sae"]) > held * int(config.get("n_layers", 1)):
        raise ValueError(f"{SAE_CFG_FILENAME} declares more weights than {SAE_WEIGHTS_FILENAME} holds")


def _read_part(path: Path, layer: int, manifest: Manifest) -> SAE:
    try:
        check_declared_size(path)
        sae = SAE.load_from_disk(path)
    except UNREADABLE as error:
        raise ValueError(f"{path} cannot be read ({error}): restore the folder, or train again") from error
    n_layers = manifest.model.n_layers if isinstance(sae, Crosscoder) else 1
    if (sae.cfg.d_in, sae.cfg.d_sae) != (
        n_layers * manifest.model.d_model,
        n_layers * manifest.settings.width,
    ):
        raise ValueError(
            f"{path} is not of the size that the manifest declares: restore the folder, or train again"
        )
    if not all(weight.isfinite().all() for weight in sae.parameters()):
        raise ValueError(f"{path} has NaN or infinite weights: restore the folder, or train again")
    expected = hook_name(layer, manifest.model.n_layers)
    if not isinstance(sae, Crosscoder) and sae.cfg.metadata.hook_name != expected:
        raise ValueError(
            f"{path} holds an SAE for {sae.cfg.metadata.hook_name}, and layer {layer} is {expected}: "
            "restore the folder, or train again"
        )
    return sae


def write_text(folder: Path, held_out: HeldOut, openings: Int[Tensor, "sequence length"]) -> None:
    """The held-out text, for evaluation, and the starts of some training sequences, for adaptation."""
    columns = {"held_out": held_out.sequences.int(), "unseen": held_out.unseen, "openings": openings.int()}
    with writing(folder / TEXT_FILE):
        save_file({name: column.contiguous() for name, column in columns.items()}, folder / TEXT_FILE)


def read_text(folder: Path) -> tuple[HeldOut, Int[Tensor, "sequence length"]]:
    try:
        columns = load_file(folder / TEXT_FILE)
        held_out = HeldOut(columns["held_out"].long(), columns["unseen"].to(torch.bool))
        return held_out, columns["openings"].long()
    except UNREADABLE as error:
        raise ValueError(
            f"{folder / TEXT_FILE} cannot be read ({error}): restore the folder, or train again"
        ) from error
