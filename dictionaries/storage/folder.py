"""The files of a dictionary folder. docs/reference/file-formats.md is their specification."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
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
from dictionaries.sites import Site
from dictionaries.storage.manifest import TOKENS_FILE, AttentionKind, DictionaryKind, Manifest
from dictionaries.tokens.calibration import Calibration
from graphs.io.atomic import writing

UNREADABLE = (OSError, ValueError, KeyError, TypeError, RuntimeError, SafetensorError)
TEXT_FILE = "text.safetensors"
# Put before an SAE's architecture, it makes sae_lens refuse one that would be wrong on a whole residual.
AFTER_TOKENS_MARK = "trained_on_what_qktrace_token_features_leave:"
_RESTORE = "restore the folder, or train again"
_HOOKS = {
    ("attention", "stream"): "hook_resid_pre",
    ("attention", "normalised"): "ln1.hook_normalized",
    ("attention", "write"): "hook_attn_out",
    ("mlp", "normalised"): "ln2.hook_normalized",
    ("mlp", "write"): "hook_mlp_out",
}


@dataclass(frozen=True)
class Part:
    """One sae_lens object, which is trained alone and saved in the subfolder `name`."""

    name: str
    kind: DictionaryKind
    sites: tuple[Site, ...]  # an SAE's one, a transcoder's input and output, or a crosscoder's every layer
    pattern: Site | None = None  # the attention that carries a multi-token transcoder's features

    @property
    def all_sites(self) -> tuple[Site, ...]:
        return self.sites if self.pattern is None else (*self.sites, self.pattern)


def parts(kind: DictionaryKind, attention: AttentionKind | None, outputs: Sequence[Site]) -> list[Part]:
    """Those that reconstruct these sites."""
    if kind == "crosscoder":
        return [Part("crosscoder", kind, tuple(outputs))]
    return [_part(output, attention) for output in outputs]


def _part(output: Site, attention: AttentionKind | None) -> Part:
    if output.is_residual:
        return Part(f"layer_{output.block}", "sae", (output,))
    sublayer = output.sublayer
    name = f"{sublayer.kind}_{sublayer.block}"
    if sublayer.kind == "attention" and attention == "sae":
        return Part(name, "sae", (output,))
    pattern = Site(sublayer, "pattern") if sublayer.kind == "attention" else None
    return Part(name, "transcoder", (Site(sublayer, "normalised"), output), pattern)


def hook_name(site: Site, n_layers: int) -> str:
    """sae_lens's name for a site of a part."""
    if site == Site.residual(n_layers):
        return f"blocks.{n_layers - 1}.hook_resid_post"
    return f"blocks.{site.block}.{_HOOKS[site.sublayer.kind, site.place]}"


def fingerprint(folder: Path, its_parts: Sequence[Part], has_tokens: bool) -> str:
    """A hash of every file that decides what the dictionaries compute."""
    digest = hashlib.sha256()
    paths = [
        folder / part.name / name for part in its_parts for name in (SAE_CFG_FILENAME, SAE_WEIGHTS_FILENAME)
    ]
    for path in [*paths, folder / TOKENS_FILE] if has_tokens else paths:
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:32]


def write_sae(path: Path, sae: SAE, after_token_features: bool) -> None:
    with writing(path):
        sae.save_model(path)
        if after_token_features:
            config = sae.cfg.to_dict() | {"architecture": AFTER_TOKENS_MARK + sae.cfg.architecture()}
            (path / SAE_CFG_FILENAME).write_text(json.dumps(config), encoding="utf-8")


def _unmarked(path: Path, device: str, cfg_overrides: dict[str, Any] | None) -> tuple[dict[str, Any], Any]:
    config, weights = sae_lens_disk_loader(path, device, cfg_overrides)
    return config | {"architecture": config["architecture"].removeprefix(AFTER_TOKENS_MARK)}, weights


def read_calibration(folder: Path, manifest: Manifest) -> Calibration | None:
    return Calibration.load(folder / TOKENS_FILE, _RESTORE) if manifest.token_features else None


def read_saes(folder: Path, manifest: Manifest) -> list[SAE]:
    its_parts = parts(manifest.kind, manifest.attention, manifest.outputs)
    saes = [_read_part(folder / part.name, part.sites[0], manifest) for part in its_parts]
    has_tokens = manifest.token_features is not None
    if has_tokens and not (folder / TOKENS_FILE).is_file():
        raise ValueError(f"{folder} has lost its {TOKENS_FILE}: {_RESTORE}")
    if fingerprint(folder, its_parts, has_tokens) != manifest.fingerprint:
        raise ValueError(f"the SAEs in {folder} are not the ones that its manifest describes: {_RESTORE}")
    return saes


def check_declared_size(path: Path) -> None:
    """sae_lens allocates what a config declares, before it looks at the weights."""
    config = json.loads((path / SAE_CFG_FILENAME).read_bytes())
    held = (path / SAE_WEIGHTS_FILENAME).stat().st_size
    if int(config["d_in"]) * int(config["d_sae"]) > held * int(config.get("n_layers", 1)):
        raise ValueError(f"{SAE_CFG_FILENAME} declares more weights than {SAE_WEIGHTS_FILENAME} holds")


def _read_part(path: Path, reads: Site, manifest: Manifest) -> SAE:
    converter = _unmarked if manifest.token_features else sae_lens_disk_loader
    try:
        check_declared_size(path)
        sae = SAE.load_from_disk(path, converter=converter)
    except UNREADABLE as error:
        raise ValueError(f"{path} cannot be read ({error}): {_RESTORE}") from error
    n = manifest.model.n_layers if isinstance(sae, Crosscoder) else 1
    if (sae.cfg.d_in, sae.cfg.d_sae) != (n * manifest.model.d_model, n * manifest.settings.width):
        raise ValueError(f"{path} is not of the size that the manifest declares: {_RESTORE}")
    if not all(weight.isfinite().all() for weight in sae.parameters()):
        raise ValueError(f"{path} has NaN or infinite weights: {_RESTORE}")
    hook, expected = sae.cfg.metadata.hook_name, hook_name(reads, manifest.model.n_layers)
    if hook != expected and not isinstance(sae, Crosscoder):
        raise ValueError(f"{path} holds an SAE for {hook}, and {reads} is {expected}: {_RESTORE}")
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
        raise ValueError(f"{folder / TEXT_FILE} cannot be read ({error}): {_RESTORE}") from error
