"""manifest.json: what a dictionary folder is for, how it was made and how good it is."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal, get_args

from pydantic import TypeAdapter, ValidationError

from dictionaries.sites import Site, Sublayer, SublayerKind

FORMAT = "qktrace-dictionaries"
# Version 2 added token features, 3 transcoders, and 4 layers with no dictionary. Each only added fields, so
# the defaults of the records below are all the migration that an older folder needs.
FORMAT_VERSION = 4
FILE_NAME = "manifest.json"
TOKENS_FILE = "tokens.safetensors"
TOKEN_DIRECTIONS = 3  # at a position: on, after and the position's own

ROUNDED = "~"  # starts the hash of weights that were rounded to its precision

DictionaryKind = Literal["sae", "crosscoder", "transcoder"]
AttentionKind = Literal["sae", "mtc", "heads"]  # what splits attention's output, beside transcoders
Precision = Literal["float32", "bfloat16"]
Architecture = Literal["sparse-topk", "topk", "batchtopk", "jumprelu"]


@dataclass(frozen=True)
class ModelRecord:
    name: str
    fingerprint: str
    n_layers: int
    d_model: int
    float16_fingerprint: str = ""  # that of the same weights after a cast to float16
    weights: tuple[str, ...] = ()  # hashes of every weight, which folders of the first release lack
    settings: dict[str, str] = field(default_factory=dict)  # of its config and tokenizer, if known
    revision: str = ""  # its branch, tag or commit on the hub, unless that is main


def at_revision(name: str, revision: str | None) -> str:
    """A model's name for a reader."""
    return f"{name} at {revision}" if revision else name


@dataclass(frozen=True)
class Convention:
    centred: bool  # the dictionaries take residuals less their mean over d_model
    scaling: Literal["none"]  # whitening is folded into the weights, so there is nothing more to apply


@dataclass(frozen=True)
class Corpus:
    source: Literal["sampled", "text"]
    files: tuple[str, ...]  # the names of the files, folders and data sets
    tokens: int  # trained on, without position 0 and focus tokens
    held_out_tokens: int
    focus: tuple[str, ...]  # prompts whose tokens were given extra contexts
    focus_tokens: int
    starts_with_bos: bool = True  # each sequence did, as the model's prompts of plain text do


@dataclass(frozen=True)
class Settings:
    architecture: Architecture
    width: int  # features born in a layer
    k: int  # of those, the number active at a position; on average for batchtopk and jumprelu
    context: int  # the length of a training sequence, position 0 included
    seed: int
    epochs: int
    batch: int  # tokens in a step
    learning_rate: float
    decay: float  # weight decay x learning rate x steps: how many times over the weights forget


@dataclass(frozen=True)
class LayerQuality:
    """Measured on held-out text, without position 0 or any that is as long as a sink."""

    layer: int  # or for a sublayer's dictionary, its block
    variance_explained: float  # about the mean
    l0: float  # active features a position, with older layers' and with each token direction counted once
    dead: float  # the share of the features born here that never fired on the held-out text
    variance: float  # the mean squared distance of a residual from the mean
    by_token_features: float = 0.0  # the part of `variance_explained` that token features give
    sublayer: SublayerKind | None = None  # whose output it is of, if that is not the residual stream

    @property
    def output(self) -> Site:
        """The site that it was measured at."""
        return (
            Site(Sublayer(self.layer, self.sublayer), "write") if self.sublayer else Site.residual(self.layer)
        )


@dataclass(frozen=True)
class Adaptation:
    """Features were added to other dictionaries, whose own features are unchanged."""

    fingerprint: str  # of those dictionaries
    width: int  # theirs: features from this number on are new
    focus: tuple[str, ...]
    tokens: int  # the focus tokens that were asked for
    seed: int


@dataclass(frozen=True)
class TokenSettings:
    """The dictionaries were trained on what token features leave."""

    classes: int
    classes_a_token: int


@dataclass(frozen=True)
class Manifest:
    kind: DictionaryKind
    fingerprint: str  # of the dictionaries' own weights
    model: ModelRecord
    convention: Convention
    corpus: Corpus
    settings: Settings
    quality: tuple[LayerQuality, ...]
    adaptations: tuple[Adaptation, ...] = ()  # oldest first
    token_features: TokenSettings | None = None
    precision: Precision = "float32"  # of the large matrix products in training, or in the last adaptation
    attention: AttentionKind | None = None  # of a folder of transcoders
    only_layers: tuple[int, ...] = ()  # those that have a dictionary, unless all do. Transcoders' are blocks

    @property
    def layers(self) -> Sequence[int]:
        """Those that have a dictionary, or for transcoders the blocks that have one."""
        return self.only_layers or every_layer(self.kind, self.model.n_layers)

    def quality_of(self, layer: int) -> LayerQuality | None:
        """There is none for a layer with neither a dictionary nor token features."""
        return next((row for row in self.quality if row.layer == layer), None)

    @property
    def sublayers(self) -> list[Sublayer]:
        """Those that have a dictionary."""
        return [Sublayer(row.layer, row.sublayer) for row in self.quality if row.sublayer]

    @property
    def outputs(self) -> list[Site]:
        """The sites that its dictionaries reconstruct."""
        return [row.output for row in self.quality if row.layer in self.layers]


def every_layer(kind: DictionaryKind, n_layers: int) -> range:
    """Those that can have a dictionary of that kind: blocks for transcoders, and otherwise `x_1..x_L`."""
    return range(n_layers) if kind == "transcoder" else range(1, n_layers + 1)


def same_weights(first: Sequence[str], second: Sequence[str]) -> bool:
    """Whether two models' hashes say that they are equal, or that one is the other cast to half precision."""
    return any(
        exact in theirs or ROUNDED + exact in theirs
        for ours, theirs in ((first, second), (second, first))
        for exact in ours
        if not exact.startswith(ROUNDED)
    )


def changed_setting(saved: Mapping[str, str], now: Mapping[str, str]) -> str | None:
    """The name of one in which two models differ, of those that the saved one's release knew."""
    return next((name for name, value in saved.items() if now.get(name) != value), None)


def write_manifest(manifest: Manifest, folder: Path) -> None:
    document = {"format": FORMAT, "format_version": FORMAT_VERSION, **asdict(manifest)}
    (folder / FILE_NAME).write_text(json.dumps(document, indent=2, allow_nan=False) + "\n", encoding="utf-8")


def read_manifest(folder: Path) -> Manifest:
    path = folder / FILE_NAME
    if not path.is_file():
        problem = f"has no {FILE_NAME}" if folder.exists() else "does not exist"
        raise FileNotFoundError(f"dictionary folder {folder} {problem}: give one that `qktrace train` wrote")
    try:
        document = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON ({error}): restore it, or train again") from None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise ValueError(f"{path} is not a qktrace manifest: give a folder that `qktrace train` wrote")
    if (version := document.get("format_version")) not in range(1, FORMAT_VERSION + 1):
        raise ValueError(
            f"{folder} has format version {version}, and this qktrace reads versions up to {FORMAT_VERSION}: "
            "upgrade qktrace"
        )
    if (kind := document.get("kind", "sae")) not in get_args(DictionaryKind):
        raise ValueError(f"{folder} holds dictionaries of kind {kind}, unknown to this qktrace: upgrade it")
    try:
        manifest = TypeAdapter(Manifest).validate_python(document)
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"]))
        raise ValueError(f"{path} is damaged ({where}: {first['msg']}): restore it, or train again") from None
    possible = every_layer(manifest.kind, manifest.model.n_layers)
    measured = possible if manifest.token_features else manifest.layers
    rows = list(dict.fromkeys(row.layer for row in manifest.quality))
    is_whole = len(rows) == len(measured) and rows == list(measured)  # a damaged range may be vast
    if not is_whole or not all(i in possible for i in manifest.only_layers):
        raise ValueError(f"{path} is damaged (quality is not one row a layer): restore it, or train again")
    _check_links(folder)
    return manifest


def check_not_replaced(folder: Path, fingerprint: str) -> None:
    """Refuses a folder that now holds other dictionaries than those that were loaded from it."""
    path = folder / FILE_NAME
    if path.is_file() and json.loads(path.read_bytes()).get("fingerprint") != fingerprint:
        raise ValueError(
            f"{folder} has been replaced by other dictionaries since it was loaded, so its labels and "
            "examples are of other features: load it again"
        )


def _check_links(folder: Path) -> None:
    home = folder.resolve()
    for path in folder.rglob("*"):
        if path.is_symlink() and not Path(os.path.realpath(path)).is_relative_to(home):
            raise ValueError(
                f"{path} links outside its folder: if you trust it, use a copy with no links (cp -rL)"
            )
