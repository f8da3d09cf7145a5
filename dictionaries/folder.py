"""A dictionary folder: `manifest.json`, and for each layer an SAE that sae_lens opens."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from jaxtyping import Float, Int
from sae_lens import SAE
from sae_lens.constants import SAE_CFG_FILENAME, SAE_WEIGHTS_FILENAME
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from dictionaries.decomposition import (
    Decomposition,
    centre_weights,
    decoder_vectors,
    decompose,
    encoder_readings,
)
from dictionaries.language_model import LanguageModel
from dictionaries.manifest import Manifest, hook_name, read_manifest
from dictionaries.top_tokens import TopTokens

_TOP_TOKENS_FILE = "top_tokens.safetensors"


@dataclass(frozen=True)
class Dictionaries:
    """One model's dictionaries. Layer `l`, in 1..L, is the input of block `l`; L is the last output."""

    path: Path
    manifest: Manifest
    _saes: tuple[SAE, ...]
    _top_tokens: tuple[TopTokens, ...]

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        *,
        device: str | torch.device = "cpu",
        dtype: torch.dtype = torch.float32,
    ) -> "Dictionaries":
        folder = Path(path).resolve()
        manifest = read_manifest(folder)
        layers = range(1, manifest.model.n_layers + 1)
        saes, top_tokens = zip(*(_read_layer(folder, layer, manifest) for layer in layers), strict=True)
        if fingerprint(folder, len(layers)) != manifest.fingerprint:
            raise ValueError(
                f"the SAEs in {folder} are not the ones that its manifest describes: restore the folder, "
                "or train again"
            )
        saes = tuple(sae.to(device=device, dtype=dtype).requires_grad_(False) for sae in saes)
        if manifest.convention.centred:
            for sae in saes:
                centre_weights(sae)  # they were saved centred, but only to float32's precision
        return cls(folder, manifest, saes, top_tokens)

    def check_model(self, model: LanguageModel) -> None:
        """Refuse any model but the one that these were trained on."""
        trained = self.manifest.model
        if model.fingerprint != trained.fingerprint:
            raise ValueError(
                f"{self.path} was trained on {trained.name or 'a model'} with weights {trained.fingerprint}, "
                f"and {model.name or 'this model'} has weights {model.fingerprint}: use the same weights "
                "(a cast to float16 changes them), or train dictionaries for these"
            )
        if model.centred != self.manifest.convention.centred:
            raise ValueError(f"{self.path} records another centring than its model's norms use: train again")

    def decompose(self, layer: int, x: Float[Tensor, "position d_model"]) -> Decomposition:
        """Split residuals of `layer`. With a centred convention, the parts add up to the centred `x`."""
        if self.manifest.convention.centred:
            x = x - x.mean(-1, keepdim=True)
        return decompose(self._sae(layer), x)

    def decoder(self, layer: int, features: Int[Tensor, "..."]) -> Float[Tensor, "... d_model"]:
        return decoder_vectors(self._sae(layer), features)

    def encoder(
        self, layer: int, features: Int[Tensor, "n"]
    ) -> tuple[Float[Tensor, "n d_model"], Float[Tensor, "n"]]:
        """Rows and offsets with `pre_activation = row . x + offset`."""
        return encoder_readings(self._sae(layer), features)

    def top_tokens(self, layer: int, feature: int) -> list[tuple[int, float]]:
        """The token ids that a feature fired on most in training, each with its share of the activation."""
        top = self._top_tokens[self._index(layer)]
        pairs = zip(top.tokens[feature].tolist(), top.shares[feature].tolist(), strict=True)
        return [(token, share) for token, share in pairs if share > 0]

    def _sae(self, layer: int) -> SAE:
        return self._saes[self._index(layer)]

    def _index(self, layer: int) -> int:
        if not 1 <= layer <= len(self._saes):
            raise ValueError(f"layer {layer} has no dictionary: {self.path} has layers 1-{len(self._saes)}")
        return layer - 1


def fingerprint(folder: Path, n_layers: int) -> str:
    """A hash of every file that decides what the SAEs compute."""
    digest = hashlib.sha256()
    for layer in range(1, n_layers + 1):
        for name in (SAE_CFG_FILENAME, SAE_WEIGHTS_FILENAME):
            with (folder / f"layer_{layer}" / name).open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:32]


def write_layers(folder: Path, saes: Sequence[SAE], top_tokens: Sequence[TopTokens]) -> None:
    for layer, (sae, top) in enumerate(zip(saes, top_tokens, strict=True), 1):
        sae.save_model(folder / f"layer_{layer}")
        save_file(vars(top), folder / f"layer_{layer}" / _TOP_TOKENS_FILE)


def _read_layer(folder: Path, layer: int, manifest: Manifest) -> tuple[SAE, TopTokens]:
    path = folder / f"layer_{layer}"
    try:
        sae = SAE.load_from_disk(path)
        top_tokens = TopTokens(**load_file(path / _TOP_TOKENS_FILE))
    except (OSError, ValueError, KeyError, TypeError, RuntimeError, SafetensorError) as error:
        raise ValueError(f"{path} cannot be read ({error}): restore the folder, or train again") from error
    expected = hook_name(layer, manifest.model.n_layers)
    if sae.cfg.metadata.hook_name != expected:
        raise ValueError(
            f"{path} holds an SAE for {sae.cfg.metadata.hook_name}, and layer {layer} is {expected}: "
            "restore the folder, or train again"
        )
    return sae, top_tokens
