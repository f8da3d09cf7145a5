"""What an SAE's metadata says: the sites that its hooks name, its model and its centring."""

import re
from collections.abc import Sequence
from pathlib import PurePath

from sae_lens import SAE, Transcoder
from sae_lens.saes.sae import SAEMetadata
from transformer_lens.supported_models import get_official_model_name

from dictionaries.architectures.adapters import CrosscoderDictionary, SaeDictionary
from dictionaries.architectures.crosscoder import Crosscoder
from dictionaries.sites import INPUTS, Place, Site, Sublayer, SublayerKind, residual_sites
from dictionaries.storage.manifest import ModelRecord

CHOICES = (
    "choose SAEs of hook_resid_pre or hook_resid_post; or transcoders of MLPs, and SAEs of hook_z, "
    "hook_attn_out or hook_mlp_out"
)
_LENS = re.compile(r"blocks\.(\d+)\.hook_(resid_pre|in|resid_post|out)")
# A transformers block by its module's name. What is recorded there is the block's output.
_MODULE = re.compile(r"(?:\w+\.)*(?:h|layers)[._](\d+)(?:\.output)?")
_EMBEDDING = re.compile(r"hook_embed|(?:\w+\.)*(?:embed_tokens|embed_in|wte)")
# By the end of a hook's name: TransformerLens's, and then those of transformers' modules.
_PLACES: dict[str, tuple[SublayerKind, Place]] = {
    r"hook_resid_mid|hook_mlp_in": ("mlp", "stream"),
    r"ln2\.hook_normalized": ("mlp", "normalised"),
    r"mlp\.hook_in|pre_feedforward_layernorm(\.output)?|mlp\.input": ("mlp", "normed"),
    r"mlp\.hook_out|mlp(\.output)?": ("mlp", "raw"),
    r"hook_mlp_out|post_feedforward_layernorm(\.output)?": ("mlp", "write"),
    r"ln1\.hook_normalized": ("attention", "normalised"),
    r"(attn\.)?hook_z|self_attn\.o_proj\.input": ("attention", "z"),
    r"attn\.hook_out|(attn|self_attn|attention)(\.output)?": ("attention", "raw"),
    r"hook_attn_out": ("attention", "write"),
}
_IN_BLOCK = re.compile(r"(?:\w+\.)*?(?:blocks|h|layers)[._](\d+)\.(.+)")


def site_of(hook: str | None) -> Site | None:
    """The place inside a block that a hook is at, if it is at one that qktrace knows."""
    if (match := _IN_BLOCK.fullmatch(hook or "")) is None:
        return None
    found = (place for end, place in _PLACES.items() if re.fullmatch(end, match[2]))
    return next((Site(Sublayer(int(match[1]), kind), place) for kind, place in found), None)


def _sublayer_input(sae: SAE) -> Site | None:
    """Where it reads, unless that is the stream between blocks.

    A module's name settles it if there is one. sae_lens gives Gemma Scope 2's transcoders a hook before the
    norm, while their own config names the norm's output.
    """
    metadata = sae.cfg.metadata
    if (site := site_of(metadata.hf_hook_name) or site_of(metadata.hook_name)) is None:
        return None
    processing = metadata.model_from_pretrained_kwargs or {}
    if site.place == "z" and processing.get("fold_value_biases"):
        return site._replace(place="unbiased z")
    return site._replace(place="normalised") if site.place == "normed" and processing.get("fold_ln") else site


def dictionaries_in(sae: SAE, name: str) -> list[SaeDictionary]:
    """The one dictionary that it is, or for a crosscoder one for each layer."""
    metadata = sae.cfg.metadata
    if isinstance(sae, Crosscoder):
        return [
            CrosscoderDictionary(name, site.sublayer, site.place, site.place, sae, is_centred(sae))
            for site in residual_sites(sae.cfg.n_layers)
        ]
    if isinstance(sae, Transcoder) or _sublayer_input(sae) is not None:
        reads, writes = _sublayer_sites(sae, name)
    else:
        reads = writes = Site.residual(_layer_of(metadata.hook_name, name))
    sae.turn_off_forward_pass_hook_z_reshaping()
    centred = is_centred(sae) and reads.place in ("stream", "raw", "write")
    stated = {"l0": metadata.l0 or None, "neuronpedia_id": metadata.neuronpedia_id}
    return [SaeDictionary(name, reads.sublayer, reads.place, writes.place, sae, centred, **stated)]


def _sublayer_sites(sae: SAE, name: str) -> tuple[Site, Site]:
    """Where a dictionary of a sublayer reads, and what it reconstructs."""
    metadata = sae.cfg.metadata
    reads = _sublayer_input(sae)
    writes = reads
    if isinstance(sae, Transcoder):
        writes = site_of(metadata.hf_hook_name_out) or site_of(metadata.hook_name_out)
    shown = metadata.hook_name + (
        f" and predicts {metadata.hook_name_out}" if isinstance(sae, Transcoder) else ""
    )
    if reads is None or writes is None or not fit_together(reads, writes, hasattr(sae, "head_mix")):
        raise ValueError(f"{name} reads {shown}, which qktrace cannot use: {CHOICES}")
    if metadata.hook_head_index is not None:
        raise ValueError(f"{name} is of one head alone: choose an SAE of all of a block's heads")
    return reads, writes


def fit_together(reads: Site, writes: Site, is_multi_token: bool = False) -> bool:
    """Whether they are an output that is rebuilt, or a sublayer's input and its output."""
    if reads.sublayer != writes.sublayer or writes.place in INPUTS:
        return False
    return reads == writes or (
        reads.place in INPUTS and is_multi_token == (reads.sublayer.kind == "attention")
    )


def output_of(hook: str) -> Site | None:
    """What an SAE of this hook reconstructs, or None if qktrace cannot use it.

    The output of block `l - 1` is the input of block `l`.
    """
    if match := _LENS.fullmatch(hook):
        return Site.residual(int(match[1]) + (match[2] in ("resid_post", "out")))
    if match := _MODULE.fullmatch(hook):
        return Site.residual(int(match[1]) + 1)
    if _EMBEDDING.fullmatch(hook):
        return Site.residual(0)
    site = site_of(hook)
    return site if site is not None and fit_together(site, site) else None


def _layer_of(hook: str | None, name: str) -> int:
    """The layer of an SAE of the residual stream. Any other is refused."""
    if hook is None:
        raise ValueError(f"{name} does not say where it reads: set its cfg.metadata.hook_name")
    if (site := output_of(hook)) is None or not site.is_residual:
        raise ValueError(f"{name} reads {hook}, which qktrace cannot use: {CHOICES}")
    return site.block


def is_centred(sae: SAE) -> bool:
    """TransformerLens's `center_writing_weights` takes the mean over d_model out of the stream."""
    metadata = sae.cfg.metadata
    return bool(
        metadata.centred or (metadata.model_from_pretrained_kwargs or {}).get("center_writing_weights")
    )


def hub_name(name: str) -> str:
    """sae_lens names a model as TransformerLens does: `gpt2-small` is `gpt2`."""
    try:
        return get_official_model_name(name)
    except ValueError:  # it is no short name
        return name


def is_same_model(first: str, second: str) -> bool:
    """Whether two names are of one model. Some loaders drop the organisation."""
    return PurePath(hub_name(first)).name.lower() == PurePath(hub_name(second)).name.lower()


def model_of(
    saes: Sequence[SAE], more: Sequence[str], n_layers: int, d_model: int, source: str
) -> ModelRecord:
    """`more` are other names for the model. It has no hashes unless qktrace trained the SAEs."""
    given = filter(None, [*(sae.cfg.metadata.model_name for sae in saes), *more])
    if len(names := sorted(set(map(hub_name, given)))) > 1:
        raise ValueError(f"{source} has SAEs for two models, {names[0]} and {names[1]}: give those of one")
    metadata = saes[0].cfg.metadata if saes else SAEMetadata()
    fingerprint = metadata.model_fingerprint or ""  # which is all that the first release's SAEs have
    weights = tuple(metadata.model_weights or ())
    revision = metadata.model_revision or (metadata.model_from_pretrained_kwargs or {}).get("revision") or ""
    name = names[0] if names else ""
    return ModelRecord(name, fingerprint, n_layers, d_model, weights=weights, revision=revision)
