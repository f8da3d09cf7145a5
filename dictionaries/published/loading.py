"""Published SAEs from a sae_lens release, a folder or objects, each checked and given its layer."""

import hashlib
import json
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from fnmatch import fnmatchcase
from pathlib import Path

import torch
from sae_lens import SAE, TrainingSAE, Transcoder
from sae_lens.constants import ACTIVATION_SCALER_CFG_FILENAME, SAE_CFG_FILENAME, SAE_WEIGHTS_FILENAME
from sae_lens.loading.pretrained_saes_directory import get_pretrained_saes_directory
from sae_lens.registry import SAE_CLASS_REGISTRY, SAE_TRAINING_CLASS_REGISTRY
from sae_lens.training.activation_scaler import ActivationScaler

from dictionaries.coders import summed
from dictionaries.decomposition import encode
from dictionaries.folder import REST_MARK, TEXT_FILE, UNREADABLE, check_declared_size
from dictionaries.published import sparsify
from dictionaries.published.sites import input_of, is_centred, layer_of
from dictionaries.sae_layers import SaeLayer

Named = tuple[str, SAE]

_COMPUTES = (
    "architecture",
    "k",
    "apply_b_dec_to_input",
    "normalize_activations",
    "rescale_acts_by_decoder_norm",
)


@contextmanager
def _quietly() -> Iterator[None]:
    """sae_lens warns that an SAE's model must be loaded with options. `is_centred` applies them."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"\s*This SAE has non-empty")
        yield


def is_release(name: str) -> bool:
    return name.partition(":")[0] in get_pretrained_saes_directory()


def similar_releases(name: str) -> list[str]:
    return get_close_matches(name.partition(":")[0], get_pretrained_saes_directory(), cutoff=0.75)


def _matches(name: str, patterns: str) -> bool:
    return any(fnmatchcase(name, pattern or "*") for pattern in patterns.split(","))


def from_release(name: str) -> Iterator[Named]:
    """`RELEASE`, or `RELEASE:PATTERN,...` for those of its SAEs whose ids match a shell pattern."""
    release, _, patterns = name.partition(":")
    listed = get_pretrained_saes_directory()[release]
    if listed.conversion_func == "mntss_clt_layer_transcoder":
        raise ValueError(
            f"{release} sums each cross-layer feature's decoders, and so predicts no one MLP: give the "
            f"cross-layer transcoder itself, {listed.repo_id}"
        )
    ids = [i for i in listed.saes_map if _matches(i, patterns)]
    if not ids:
        raise ValueError(
            f"no SAE of {release} has an id like {patterns}: its ids are like {next(iter(listed.saes_map))}"
        )
    for sae_id in ids:
        try:
            with _quietly():
                sae = SAE.from_pretrained(release, sae_id)
        except Exception as error:  # each release has a loader of its own, and the hub has its errors
            raise ValueError(
                f"cannot load {sae_id} of {release}: check that this machine can reach {listed.repo_id} on "
                f"Hugging Face, or give a folder with the SAEs. The reason: {' '.join(str(error).split())}"
            ) from error
        sae.cfg.metadata.l0 = sae.cfg.metadata.l0 or listed.expected_l0[sae_id] or None
        yield f"{release}:{sae_id}", sae


def from_folder(folder: Path, patterns: str) -> Iterator[Named]:
    """Every SAE in the folder or below it, or those whose subfolders match one of the shell patterns."""
    files = [file for name in (SAE_WEIGHTS_FILENAME, sparsify.WEIGHTS) for file in sorted(folder.rglob(name))]
    # Read as published SAEs, they would lose their labels and hide their focus.
    if ours := sorted(folder.rglob(TEXT_FILE)):
        raise ValueError(
            f"{folder} has dictionaries of qktrace's inside it: give their own folder, {ours[0].parent}"
        )
    if not files:
        raise FileNotFoundError(
            f"{folder} has no manifest.json, and no SAE that sae_lens or sparsify saved, nor "
            "circuit-tracer's config.yaml: give a folder with those, or one that `qktrace train` wrote"
        )
    names = {file: file.parent.relative_to(folder).as_posix() for file in files}
    chosen = [file for file in files if _matches(names[file], patterns)]
    if not chosen:
        raise ValueError(f"no SAE in {folder} has a name like {patterns}: they are like {names[files[0]]}")
    for file in chosen:
        try:
            read = sparsify.read_sparsify if file.name == sparsify.WEIGHTS else _read_sae_lens
            yield str(file.parent), read(file.parent)
        except UNREADABLE as error:
            raise ValueError(
                f"{file.parent} cannot be read ({error}): leave it out, or restore it"
            ) from error


def _read_sae_lens(folder: Path) -> SAE:
    check_declared_size(folder)
    with _quietly():
        architecture = json.loads((folder / SAE_CFG_FILENAME).read_bytes()).get("architecture", "standard")
        if str(architecture).startswith(REST_MARK):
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


def from_objects(saes: Iterable[SAE]) -> Iterator[Named]:
    """Copies, so that the caller's objects are left as they are."""
    for i, sae in enumerate(saes):
        if not isinstance(sae, SAE):
            raise ValueError(
                f"a {type(sae).__name__} is not a sae_lens SAE: give SAEs, a folder or a release"
            )
        yield f"SAE {i}", for_inference(sae)


@torch.no_grad()
def for_inference(sae: SAE) -> SAE:
    """A copy on the CPU, in float32. An SAE in training is converted as sae_lens would save it."""
    state = {name: value.to("cpu", torch.float32, copy=True) for name, value in sae.state_dict().items()}
    config = sae.cfg.to_dict()
    if isinstance(sae, TrainingSAE):
        config = sae.cfg.get_inference_sae_cfg_dict()
        state = {name: value.to(sae.device) for name, value in state.items()}
        sae.process_state_dict_for_saving_inference(state)
    with _quietly():
        copy = SAE.from_dict({**config, "device": "meta"})
    copy.load_state_dict({name: value.contiguous() for name, value in state.items()}, assign=True)
    return copy.to(device="cpu", dtype=torch.float32).requires_grad_(False)


def by_layer(found: Iterable[Named], source: str) -> dict[int, SAE]:
    """An SAE of the embeddings is passed over: layer 0 needs none."""
    placed: dict[int, Named] = {}
    for name, sae in found:
        layer = layer_of(sae.cfg.metadata.hook_name, name)
        if layer in placed:
            raise ValueError(
                f"{placed[layer][0]} and {name} are both for layer {layer}: give one SAE a layer "
                "(choose among them as RELEASE:PATTERN or FOLDER:PATTERN)"
            )
        if layer > 0:
            check_decoder(sae, f"layer {layer}", name)
            placed[layer] = name, sae
    if not placed:
        raise ValueError(
            f"{source} has no SAE past the embeddings, which need none: give one of a later layer"
        )
    return {layer: placed[layer][1] for layer in sorted(placed)}


def is_of_a_sublayer(sae: SAE) -> bool:
    return isinstance(sae, Transcoder) or input_of(sae) is not None


@torch.no_grad()
def check_decoder(sae: SAE, where: str, name: str) -> None:
    """Features and a bias must add up to what the SAE itself decodes."""
    refusal = f"{name} is a {sae.cfg.architecture()}, which does not rebuild its input by a linear decoder"
    if sae.cfg.metadata.hook_name_out and not isinstance(sae, Transcoder):
        raise ValueError(f"{refusal}: choose an SAE, or one of sae_lens's transcoders")
    if not all(weight.isfinite().all() for weight in sae.parameters()):
        raise ValueError(f"{name} has NaN or infinite weights: fetch it again")
    x = 1 + 3 * torch.randn(8, sae.cfg.d_in, generator=torch.Generator().manual_seed(0))
    try:
        layer = SaeLayer(0, sae, False)
        ours = summed(encode(layer, x), 0, len(x)) + layer.bias(x)
        theirs = sae.decode(sae.encode(x))
    except (RuntimeError, ValueError, IndexError) as error:
        raise ValueError(f"{refusal}: choose another architecture") from error
    if not (ours - theirs).norm() <= 1e-3 * (theirs.norm() + x.norm()):
        raise ValueError(f"{refusal}: choose another architecture")
    if sae.cfg.normalize_activations in ("expected_average_only_in", "covariance_whitening"):
        warnings.warn(
            f"{name} was trained on scaled residuals, and comes without the scale. It is used as it is, as "
            f"sae_lens would: check {where} with `qktrace evaluate`",
            stacklevel=2,
        )


def fingerprint(saes: dict[int, SAE]) -> str:
    """A hash of what the SAEs compute. Graphs store it, so what is hashed here must never change."""
    digest = hashlib.sha256()
    for layer, sae in saes.items():
        config = sae.cfg.to_dict()
        digest.update(
            json.dumps([layer, is_centred(sae), *(config.get(key) or None for key in _COMPUTES)]).encode()
        )
        for _, weight in sorted(sae.state_dict().items()):
            digest.update(weight.contiguous().numpy().astype("<f4", copy=False).data)
    return digest.hexdigest()[:32]
