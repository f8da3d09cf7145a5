"""Published SAEs from a folder or from objects, each with its decoder checked."""

import json
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from sae_lens import SAE, TrainingSAE, Transcoder
from sae_lens.constants import ACTIVATION_SCALER_CFG_FILENAME, SAE_CFG_FILENAME, SAE_WEIGHTS_FILENAME
from sae_lens.registry import SAE_CLASS_REGISTRY, SAE_TRAINING_CLASS_REGISTRY
from sae_lens.training.activation_scaler import ActivationScaler

from dictionaries.architectures.adapters import SaeDictionary, keep_matrices_in
from dictionaries.published import gemma_scope, sparsify
from dictionaries.published.plans import matches
from dictionaries.sites import Site
from dictionaries.splitting import encode, summed
from dictionaries.storage.folder import AFTER_TOKENS_MARK, TEXT_FILE, UNREADABLE, check_declared_size


@dataclass(frozen=True)
class LoadedSae:
    """An SAE whose decoder has been checked. Its matrices may have been rounded to half precision."""

    name: str
    sae: SAE
    original: Callable[[], SAE] | None = None  # reads it again in float32
    copy: Path | None = None  # where a converted copy of it would be kept, which is named after its download

    def in_float32(self) -> SAE:
        return self.sae if self.original is None or self.sae.W_dec.dtype == torch.float32 else self.original()


@contextmanager
def quietly() -> Iterator[None]:
    """sae_lens warns that an SAE's model must be loaded with options. `is_centred` applies them."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"\s*This SAE has non-empty")
        yield


def from_folder(folder: Path, patterns: str, dtype: torch.dtype) -> Iterator[LoadedSae]:
    """Every SAE in the folder or below it, or those whose subfolders match one of the shell patterns."""
    files = [file for name in _READERS for file in sorted(folder.rglob(name))]
    # Read as published SAEs, they would lose their labels and hide their focus.
    if ours := sorted(folder.rglob(TEXT_FILE)):
        raise ValueError(
            f"{folder} has dictionaries of qktrace's inside it: give their own folder, {ours[0].parent}"
        )
    if not files:
        raise FileNotFoundError(
            f"{folder} has no manifest.json, and no SAE of sae_lens's, sparsify's or Gemma Scope's, nor "
            "circuit-tracer's config.yaml: give a folder with those, or one that `qktrace train` wrote"
        )
    by_name = {file.parent.relative_to(folder).as_posix(): file for file in files}
    if not (names := [name for name in by_name if matches(name, patterns)]):
        raise ValueError(
            f"no SAE in {folder} has a name like {patterns}: they are like {next(iter(by_name))}"
        )
    for file in map(by_name.__getitem__, names if patterns else sparsify.by_default(str(folder), names)):
        original = partial(_read_file, file)
        check_decoder(sae := original(), str(file.parent))
        yield LoadedSae(str(file.parent), keep_matrices_in(sae, dtype), original)


def _read_file(file: Path) -> SAE:
    try:
        return _READERS[file.name](file)
    except UNREADABLE as error:
        raise ValueError(f"{file.parent} cannot be read ({error}): leave it out, or restore it") from error


def _read_sae_lens(folder: Path) -> SAE:
    check_declared_size(folder)
    with quietly():
        architecture = json.loads((folder / SAE_CFG_FILENAME).read_bytes()).get("architecture", "standard")
        if str(architecture).startswith(AFTER_TOKENS_MARK):
            raise ValueError(
                "it describes only what token features leave, so it needs its whole qktrace folder"
            )
        only_trains = architecture in SAE_TRAINING_CLASS_REGISTRY.keys() - SAE_CLASS_REGISTRY.keys()
        sae = (TrainingSAE if only_trains else SAE).load_from_disk(folder, dtype="float32")
    # A checkpoint keeps its normalisation beside its weights.
    if (path := folder / ACTIVATION_SCALER_CFG_FILENAME).is_file():
        scaler = ActivationScaler()
        scaler.load(path)
        if scaler.scaling_factor is not None:
            sae.fold_activation_norm_scaling_factor(scaler.scaling_factor)
        if (whitening := scaler.whitening) is not None:
            sae.fold_activation_whitening(whitening.mean, whitening.matrix, whitening.inverse_matrix)
    return for_inference(sae) if only_trains else sae


def from_objects(saes: Iterable[SAE], dtype: torch.dtype) -> Iterator[LoadedSae]:
    """Copies, so that the caller's objects are left as they are."""
    for i, sae in enumerate(saes):
        if not isinstance(sae, SAE):
            raise ValueError(
                f"a {type(sae).__name__} is not a sae_lens SAE: give SAEs, a folder or a release"
            )
        check_decoder(copy := for_inference(sae), f"SAE {i}")
        yield LoadedSae(f"SAE {i}", keep_matrices_in(copy, dtype), partial(for_inference, sae))


@torch.no_grad()
def for_inference(sae: SAE) -> SAE:
    """A copy on the CPU, in float32. An SAE in training is converted as sae_lens would save it."""
    state = {name: value.to("cpu", torch.float32, copy=True) for name, value in sae.state_dict().items()}
    config = sae.cfg.to_dict()
    if isinstance(sae, TrainingSAE):
        config = sae.cfg.get_inference_sae_cfg_dict()
        state = {name: value.to(sae.device) for name, value in state.items()}
        sae.process_state_dict_for_saving_inference(state)
    with quietly():
        copy = SAE.from_dict({**config, "device": "meta"})
    copy.load_state_dict({name: value.contiguous() for name, value in state.items()}, assign=True)
    return copy.to(device="cpu", dtype=torch.float32).requires_grad_(False)


@torch.no_grad()
def check_decoder(sae: SAE, name: str) -> None:
    """Features and a bias must add up to what the SAE itself decodes."""
    sae.requires_grad_(False).turn_off_forward_pass_hook_z_reshaping()
    refusal = f"{name} is a {sae.cfg.architecture()}, which does not rebuild its input by a linear decoder"
    if sae.cfg.metadata.hook_name_out and not isinstance(sae, Transcoder):
        raise ValueError(f"{refusal}: choose an SAE, or one of sae_lens's transcoders")
    if not all(weight.isfinite().all() for weight in sae.parameters()):
        raise ValueError(f"{name} has NaN or infinite weights: fetch it again")
    x = 1 + 3 * torch.randn(8, sae.cfg.d_in, generator=torch.Generator().manual_seed(0))
    try:
        anywhere = SaeDictionary(name, Site.residual(0).sublayer, "stream", "stream", sae, centred=False)
        ours = summed(encode(anywhere, x), 0, len(x)) + anywhere.bias(x)
        theirs = sae.decode(sae.encode(x))
    except (RuntimeError, ValueError, IndexError) as error:
        raise ValueError(f"{refusal}: choose another architecture") from error
    if not (ours - theirs).norm() <= 1e-3 * (theirs.norm() + x.norm()):
        raise ValueError(f"{refusal}: choose another architecture")


def warn_of_a_missing_scale(loaded: LoadedSae) -> None:
    if loaded.sae.cfg.normalize_activations in ("expected_average_only_in", "covariance_whitening"):
        warnings.warn(
            f"{loaded.name} was trained on scaled residuals, and comes without the scale. It is used as it "
            "is, as sae_lens would: check it with `qktrace evaluate`",
            stacklevel=2,
        )


_READERS: dict[str, Callable[[Path], SAE]] = {
    SAE_WEIGHTS_FILENAME: lambda file: _read_sae_lens(file.parent),
    sparsify.WEIGHTS: lambda file: sparsify.read_sparsify(file.parent),
    gemma_scope.FIRST: lambda file: gemma_scope.read_gemma_scope(file, file.as_posix()),
    gemma_scope.SECOND: lambda file: gemma_scope.read_gemma_scope(file, file.as_posix()),
}
