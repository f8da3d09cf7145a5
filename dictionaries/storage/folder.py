"""The files of a dictionary folder. docs/reference/file-formats.md is their specification."""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from jaxtyping import Int
from sae_lens import SAE
from sae_lens.constants import SAE_CFG_FILENAME, SAE_WEIGHTS_FILENAME
from sae_lens.loading.pretrained_sae_loaders import sae_lens_disk_loader
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from dictionaries.architectures import transcoder  # noqa: F401, since it registers its architecture
from dictionaries.architectures.crosscoder import Crosscoder
from dictionaries.corpus.shards import HeldOut
from dictionaries.sites import Sublayer
from dictionaries.storage.manifest import TOKENS_FILE, DictionaryKind, Manifest, hook_name
from dictionaries.tokens.calibration import Calibration
from graphs.io.atomic import writing

UNREADABLE = (OSError, ValueError, KeyError, TypeError, RuntimeError, SafetensorError)
TEXT_FILE = "text.safetensors"
# Put before an SAE's architecture, it makes sae_lens refuse one that would be wrong on a whole residual.
REST_MARK = "trained_on_what_qktrace_token_features_leave:"


def parts(kind: DictionaryKind, layers: Sequence[int]) -> dict[str, range]:
    """The subfolders that sae_lens opens, each with the layers that it reads."""
    if kind == "crosscoder":
        return {"crosscoder": range(1, len(layers) + 1)}
    return {f"layer_{i}": range(i, i + 1) for i in layers}


def name_of(sublayer: Sublayer) -> str:
    """That of the subfolder with its dictionary."""
    return f"{sublayer.kind}_{sublayer.block}"


def fingerprint(folder: Path, names: Sequence[str], has_tokens: bool = False) -> str:
    """A hash of every file that decides what the dictionaries compute."""
    digest = hashlib.sha256()
    paths = [folder / part / name for part in names for name in (SAE_CFG_FILENAME, SAE_WEIGHTS_FILENAME)]
    for path in [*paths, folder / TOKENS_FILE] if has_tokens else paths:
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:32]


def write_sae(path: Path, sae: SAE, of_rests: bool) -> None:
    with writing(path):
        sae.save_model(path)
        if of_rests:
            config = sae.cfg.to_dict() | {"architecture": REST_MARK + sae.cfg.architecture()}
            (path / SAE_CFG_FILENAME).write_text(json.dumps(config), encoding="utf-8")


def _unmarked(path: Path, device: str, cfg_overrides: dict[str, Any] | None) -> tuple[dict[str, Any], Any]:
    config, weights = sae_lens_disk_loader(path, device, cfg_overrides)
    return config | {"architecture": config["architecture"].removeprefix(REST_MARK)}, weights


def read_calibration(folder: Path, manifest: Manifest) -> Calibration | None:
    if manifest.token_features is None:
        return None
    return Calibration.load(folder / TOKENS_FILE, "restore the folder, or train again")


def read_saes(folder: Path, manifest: Manifest) -> list[SAE]:
    # A dictionary of the residual stream has to be for its own layer. Any other says where it reads.
    names: dict[str, int | None] = dict.fromkeys(map(name_of, manifest.sublayers))
    names = names or {name: layers[0] for name, layers in parts(manifest.kind, manifest.layers).items()}
    saes = [_read_part(folder / name, layer, manifest) for name, layer in names.items()]
    has_tokens = manifest.token_features is not None
    if has_tokens and not (folder / TOKENS_FILE).is_file():
        raise ValueError(f"{folder} has lost its {TOKENS_FILE}: restore the folder, or train again")
    if fingerprint(folder, list(names), has_tokens) != manifest.fingerprint:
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


def _read_part(path: Path, layer: int | None, manifest: Manifest) -> SAE:
    try:
        check_declared_size(path)
        sae = SAE.load_from_disk(
            path, converter=_unmarked if manifest.token_features else sae_lens_disk_loader
        )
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
    if layer is None or isinstance(sae, Crosscoder):
        return sae
    expected = hook_name(layer, manifest.model.n_layers)
    if sae.cfg.metadata.hook_name != expected:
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
