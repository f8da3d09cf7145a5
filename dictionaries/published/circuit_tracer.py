"""Transcoders as circuit-tracer keeps them: a `config.yaml`, and files for each layer.

The files are mapped into memory and never copied, so a decoder row is read only when its feature is active.
Gemma Scope's `.npz` files cannot be mapped, and are held whole.
"""

import hashlib
import re
from dataclasses import dataclass, replace
from itertools import count, takewhile
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self
from urllib.parse import parse_qs, urlparse

import numpy as np
import torch
import yaml
from huggingface_hub import hf_hub_download
from jaxtyping import Float, Int
from pydantic import BaseModel, PositiveInt, ValidationError
from safetensors.torch import load_file
from torch import Tensor

from dictionaries.dictionary import ENCODED_CELLS, Dictionary, Firing
from dictionaries.products import times
from dictionaries.published import directory
from dictionaries.published.hooks import fit_together, site_of
from dictionaries.sites import Site
from dictionaries.storage.folder import UNREADABLE

CONFIG = "config.yaml"
FILES = (CONFIG, "layer_*.safetensors", "W_enc_*.safetensors", "W_dec_*.safetensors")

_HASHED_ROWS = 64


class _Config(BaseModel):
    model_name: str = ""
    model_kind: Literal["transcoder_set", "cross_layer_transcoder"]
    feature_input_hook: str
    feature_output_hook: str
    transcoders: list[str] | None = None
    activation: str | None = None
    k: PositiveInt | None = None


class OnHub(NamedTuple):
    """A file or a folder of a repository."""

    repository: str
    path: str
    revision: str | None

    @classmethod
    def parse(cls, name: str) -> "OnHub | None":
        """`hf://owner/repository/file?revision=...`, as a config lists it."""
        address = urlparse(name)
        repository, _, path = address.path.lstrip("/").partition("/")
        revision = parse_qs(address.query).get("revision", [None])[0]
        return cls(f"{address.netloc}/{repository}", path, revision) if address.scheme == "hf" else None


@dataclass(frozen=True, eq=False)
class MappedTranscoder(Dictionary):
    """The features that are born in one block."""

    model_name: str
    encoders: Float[Tensor, "width d_model"]
    b_enc: Float[Tensor, "width"]
    decoders: Float[Tensor, "width block d_model"]
    b_dec: Float[Tensor, "d_model"]
    threshold: Tensor | None
    k: int | None
    skip: Float[Tensor, "d_in d_out"] | None
    dtype: torch.dtype = torch.float32  # of the rows that it hands out
    unrounded_digest: bytes = b""  # if its matrices have been rounded to half precision

    @property
    def width(self) -> int:
        return len(self.b_enc)

    @property
    def reach(self) -> range:
        return range(self.layer, self.layer + self.decoders.shape[1])

    @property
    def has_encoder(self) -> bool:
        return True

    def encode(self, x: Float[Tensor, "n d_model"]) -> Float[Tensor, "n width"]:
        """circuit-tracer's TopK has no ReLU, so a feature among the top k may be negative."""
        position, feature, activation = self.firing(x)
        return x.new_zeros(len(x), self.width).index_put((position, feature), activation)

    def firing(self, x: Float[Tensor, "n d_model"]) -> Firing:
        """It goes by pieces of the encoder, so that each is cast and copied to the device only once."""
        step, pieces = max(1, ENCODED_CELLS // max(len(x), 1)), []
        top, leaders = x.new_zeros(len(x), 0), x.new_zeros(len(x), 0, dtype=torch.long)
        thresholds = torch.zeros(1) if self.threshold is None else self.threshold.flatten()
        for first in range(0, self.width, step):
            part = slice(first, first + step)
            pre = times(x, self.encoders[part].T) + self.b_enc[part].to(x)
            if self.k is None:
                position, feature = (pre > thresholds.expand(self.width)[part].to(x)).nonzero(as_tuple=True)
                pieces.append((position, feature + first, pre[position, feature]))
            else:
                features = torch.arange(first, first + pre.shape[1], device=x.device).expand_as(pre)
                pre = torch.cat([top, pre], dim=1)
                top, places = pre.topk(min(self.k, pre.shape[1]), sorted=False)
                leaders = torch.cat([leaders, features], dim=1).gather(1, places)
        position, place = top.nonzero(as_tuple=True)
        pieces.append((position, leaders[position, place], top[position, place]))
        position, feature, activation = map(torch.cat, zip(*pieces, strict=True))
        order = (position * self.width + feature).argsort()
        return position[order], feature[order], activation[order]

    def encoder(self, features: Int[Tensor, "n"], x: Tensor) -> tuple[Float[Tensor, "n d_model"], Tensor]:
        return self.encoders[features.cpu()].to(x), self.b_enc[features.cpu()].to(x)

    def decoder(self, features: Int[Tensor, "..."], layer: int) -> Float[Tensor, "... d_model"]:
        return self.decoders[:, layer - self.layer][features.cpu()].to(features.device, self.dtype)

    def bias(self, x: Tensor) -> Float[Tensor, "1 d_model"]:
        return self.b_dec[None].to(x)

    def skip_matrix(self, x: Tensor) -> Float[Tensor, "d_in d_out"] | None:
        return None if self.skip is None else self.skip.to(x)

    def placed(self, device: torch.device, dtype: torch.dtype, centres: bool) -> Self:
        return replace(self, dtype=dtype)

    def rounded(self, dtype: torch.dtype) -> Self:
        """With its encoder and its decoder in that half precision."""
        encoders, decoders = self.encoders.to(dtype), self.decoders.to(dtype)
        return replace(self, encoders=encoders, decoders=decoders, unrounded_digest=self.digest())

    def digest(self) -> bytes:
        """Of its biases and thresholds, and of some rows of each matrix. All of them would take minutes."""
        if self.unrounded_digest:
            return self.unrounded_digest
        matrices = (matrix for matrix in (self.encoders, self.decoders, self.skip) if matrix is not None)
        vectors = [vector for vector in (self.b_enc, self.b_dec, self.threshold) if vector is not None]
        digest = hashlib.sha256(repr((tuple(self.decoders.shape), self.k)).encode())
        for part in [*vectors, *(matrix[:: max(1, len(matrix) // _HASHED_ROWS)] for matrix in matrices)]:
            if not part.isfinite().all():
                raise ValueError(
                    f"the transcoder of MLP {self.layer} has NaN or infinite weights: fetch it again"
                )
            digest.update(part.float().contiguous().numpy().astype("<f4", copy=False).tobytes())
        return digest.digest()


def read_set(folder: Path, dtype: torch.dtype, origin: OnHub | None = None) -> list[MappedTranscoder]:
    """`origin` is where the folder is from. A half-precision `dtype` is for what cannot be mapped."""
    config = read_config(folder / CONFIG)
    is_cross_layer = config.model_kind == "cross_layer_transcoder"
    if config.transcoders is None:
        stem = "W_enc" if is_cross_layer else "layer"
        files = list(takewhile(Path.is_file, (folder / f"{stem}_{i}.safetensors" for i in count())))
        if not files or len(files) < len(list(folder.glob(f"{stem}_[0-9]*.safetensors"))):
            raise FileNotFoundError(
                f"{folder} has no {stem}_{len(files)}.safetensors: give each block a file, numbered from 0"
            )
    elif not (files := [_fetched(folder, name) for name in config.transcoders]):
        raise ValueError(f"{folder / CONFIG} lists no transcoders: list a file for each layer")
    found = []
    for block, file in enumerate(files):
        hooks = config.feature_input_hook, config.feature_output_hook
        reads, writes = (site_of(f"blocks.{block}.{hook}") for hook in hooks)
        if reads is None or writes is None or reads.sublayer.kind != "mlp" or not fit_together(reads, writes):
            raise ValueError(
                f"{folder / CONFIG} has transcoders from {hooks[0]} to {hooks[1]}, which qktrace cannot use: "
                "they must read hook_resid_mid, ln2.hook_normalized or mlp.hook_in, and predict hook_mlp_out "
                "or mlp.hook_out"
            )
        try:
            layer = _read_transcoder(file, reads, writes, config)
            _check_shapes(layer, len(files) - block if is_cross_layer else 1)
        except UNREADABLE as error:
            reason = f"it has no tensor {error}" if isinstance(error, KeyError) else error
            raise ValueError(
                f"{file} cannot be read as a transcoder ({reason}): mend it, or fetch it again"
            ) from error
        listed = OnHub.parse(config.transcoders[block]) if config.transcoders else None
        layer = replace(layer, neuronpedia_id=_neuronpedia_id(listed or origin, writes), stamp=_stamp(file))
        found.append(layer.rounded(dtype) if file.suffix == ".npz" and dtype.itemsize == 2 else layer)
    return found


def _neuronpedia_id(origin: OnHub | None, output: Site) -> str | None:
    """A set names none, but sae_lens's directory may list its file, or its whole repository, as on main."""
    if origin is None or origin.revision not in (None, "main"):
        return None
    releases = (name for name, found in directory.releases().items() if found.repo_id == origin.repository)
    entries = (entry for name in releases for entry in directory.entries(name))
    there = (entry for entry in entries if entry.output and entry.output.sublayer == output.sublayer)
    return next((e.neuronpedia for e in there if e.neuronpedia and origin.path in ("", e.file)), None)


def _stamp(file: Path) -> str:
    """The hub's cache links to a file that is named by its hash. Any other goes by its last change."""
    files = dict.fromkeys([file, file.with_name(file.name.replace("W_enc_", "W_dec_"))])
    real = (one.resolve() for one in files)
    return " ".join(one.name if one.parent.name == "blobs" else str(one.stat().st_mtime_ns) for one in real)


def read_config(path: Path) -> _Config:
    """Its `k` is left only if the activation is TopK."""
    try:
        config = _Config.model_validate(yaml.safe_load(path.read_bytes()))
    except yaml.YAMLError as error:
        raise ValueError(f"{path} is not valid YAML ({' '.join(str(error).split())}): mend it") from None
    except ValidationError as error:
        first = error.errors()[0]
        field = ".".join(map(str, first["loc"])) or "the whole"
        remedy = "choose transcoder_set or cross_layer_transcoder" if field == "model_kind" else "mend it"
        raise ValueError(
            f"{path} is no config of circuit-tracer's ({field}: {first['msg']}): {remedy}"
        ) from None
    activation = re.sub(r"[_-]", "", config.activation or "relu").lower()
    if activation not in ("relu", "jumprelu", "topk"):
        raise ValueError(f"{path} has the activation {config.activation}: choose relu, jump_relu or topk")
    if activation == "topk" and config.k is None:
        raise ValueError(f"{path} has the activation topk, and does not say how many are active: add k")
    if config.k is not None and config.activation is None:
        raise ValueError(f"{path} has a k and no activation: add `activation: topk`, or leave k out")
    return config.model_copy(update={"k": config.k if activation == "topk" else None})


def _fetched(folder: Path, name: str) -> Path:
    """A file that the config lists, by its path or on the hub."""
    if (file := OnHub.parse(name)) is None:
        return folder / name
    try:
        return Path(hf_hub_download(file.repository, file.path, revision=file.revision))
    except Exception as error:  # the hub's errors have no one base
        raise ValueError(
            f"cannot fetch {name}, which {folder / CONFIG} lists: check that this machine can reach it on "
            f"Hugging Face. The reason: {' '.join(str(error).split())}"
        ) from error


def _read_transcoder(file: Path, reads: Site, writes: Site, config: _Config) -> MappedTranscoder:
    """The names in a file say whose layout it has. Each is brought to `MappedTranscoder`'s."""
    block = reads.block
    saved: dict[str, Any]
    if file.suffix == ".npz":  # Gemma Scope's
        saved = {name: torch.from_numpy(array) for name, array in np.load(file).items()}
        saved["W_enc"] = saved["W_enc"].T
    else:
        saved = load_file(file)
    if "w_enc" in saved:  # Gemma Scope 2's, whose cross-layer decoders include the earlier blocks
        decoders = saved["w_dec"] if saved["w_dec"].ndim == 2 else saved["w_dec"][:, block:]
        saved |= {"W_enc": saved["w_enc"].T, "W_dec": decoders, "skip": saved.get("affine_skip_connection")}
    elif f"W_enc_{block}" in saved:  # a cross-layer transcoder's, whose skip matrix is not transposed
        saved |= load_file(file.with_name(f"W_dec_{block}.safetensors"))
        saved = {name.removesuffix(f"_{block}"): tensor for name, tensor in saved.items()}
        saved["skip"] = saved.get("W_skip")
    elif "W_skip" in saved:
        saved["skip"] = saved["W_skip"].T
    decoders = saved["W_dec"] if saved["W_dec"].ndim == 3 else saved["W_dec"][:, None]
    threshold = saved.get("activation_function.threshold", saved.get("threshold"))
    return MappedTranscoder(
        str(file),
        reads.sublayer,
        reads.place,
        writes.place,
        config.model_name,
        encoders=saved["W_enc"],
        b_enc=saved["b_enc"],
        decoders=decoders,
        b_dec=saved["b_dec"],
        threshold=threshold,
        k=config.k,
        skip=saved.get("skip"),
    )


def _check_shapes(layer: MappedTranscoder, n_blocks: int) -> None:
    d_model = len(layer.b_dec)
    shapes = {
        "encoder": (layer.encoders, (layer.width, d_model)),
        "decoder": (layer.decoders, (layer.width, n_blocks, d_model)),
        "skip matrix": (layer.skip, (d_model, d_model)),
    }
    for name, (tensor, shape) in shapes.items():
        if tensor is not None and tensor.shape != shape:
            hint = ", which is its transpose" if tensor.shape[::-1] == shape else ""
            raise ValueError(f"its {name} has the shape {tuple(tensor.shape)}, and should have {shape}{hint}")
    if layer.threshold is not None and layer.threshold.numel() not in (1, layer.width):
        raise ValueError(f"it has {layer.threshold.numel()} thresholds for {layer.width} features")
    if (layer.k or 0) > layer.width:
        raise ValueError(f"k is {layer.k}, and it has {layer.width} features")
