"""Published dictionaries from any sources as one checked set, with the hash that names it."""

import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence

import torch

from dictionaries.architectures.adapters import SaeDictionary
from dictionaries.dictionary import Dictionary
from dictionaries.language_model import LanguageModel
from dictionaries.published import hooks
from dictionaries.published.circuit_tracer import MappedTranscoder
from dictionaries.published.loading import LoadedSae, warn_of_a_missing_scale
from dictionaries.sites import Site, Sublayer
from dictionaries.storage.manifest import ModelRecord
from dictionaries.storage.user_cache import cache_path, read_cached, write_cached

_CHOOSING = "choose among them as RELEASE:PATTERN or FOLDER:PATTERN"
_COMPUTES = (
    "architecture",
    "k",
    "apply_b_dec_to_input",
    "normalize_activations",
    "rescale_acts_by_decoder_norm",
)


def assemble(
    source: str, found: Iterable[LoadedSae | MappedTranscoder]
) -> tuple[list[Dictionary], str, ModelRecord]:
    """The dictionaries in the model's order, their fingerprint and their model.

    They must be all of the residual stream or all of sublayers, with at most one for each.
    """
    name = source or "the list"
    saes: dict[Dictionary, LoadedSae] = {}
    mapped = []
    for item in found:
        if isinstance(item, MappedTranscoder):
            mapped.append(item)
        else:
            warn_of_a_missing_scale(item)
            saes |= dict.fromkeys(hooks.dictionaries_in(item.sae.requires_grad_(False), item.name), item)
    dictionaries = _one_for_each(name, [*saes, *mapped])
    used = {dictionary: saes[dictionary] for dictionary in dictionaries if dictionary in saes}
    modules = [loaded.sae for loaded in used.values()]
    d_model = 0  # those of sublayers have sizes of their own, which `check_sizes` looks at
    n_layers = max(dictionary.reach.stop for dictionary in dictionaries)
    if dictionaries[0].output.is_residual:
        d_model, *others = sorted({sae.cfg.d_in for sae in modules})
        n_layers = dictionaries[-1].layer
        if others:
            raise ValueError(
                f"{name} has SAEs for two sizes of residual, {d_model} and {others[0]}: give those of one"
            )
    model = hooks.model_of(modules, [transcoder.model_name for transcoder in mapped], n_layers, d_model, name)
    return dictionaries, _fingerprint(dictionaries, used), model


def _one_for_each(source: str, given: Sequence[Dictionary]) -> list[Dictionary]:
    """In order. An SAE of the embeddings is passed over, because layer 0 needs none."""
    of_stream = [dictionary for dictionary in given if dictionary.output.is_residual]
    if 0 < len(of_stream) < len(given):
        raise ValueError(
            f"{of_stream[0].name} is of the residual stream, and others are of sublayers. A graph has one or "
            f"the other: {_CHOOSING}"
        )
    chosen: dict[Sublayer, Dictionary] = {}
    for dictionary in (dictionary for dictionary in given if dictionary.output != Site.residual(0)):
        if (first := chosen.setdefault(dictionary.sublayer, dictionary)) is not dictionary:
            raise ValueError(
                f"{first.name} and {dictionary.name} are both for {dictionary.output}: give one for each "
                f"({_CHOOSING})"
            )
    if not chosen:
        raise ValueError(
            f"{source} has no SAE past the embeddings, which need none: give one of a later layer"
        )
    return [chosen[sublayer] for sublayer in sorted(chosen)]


def check_sizes(dictionary: Dictionary, model: LanguageModel) -> None:
    """Refuses a dictionary of a sublayer that does not fit the model's."""
    name = dictionary.name
    if dictionary.sublayer.kind == "mlp" and not model.n_neurons:
        raise ValueError(f"{name} is for an MLP, and {model.name or 'the model'} has none: use another")
    if len(dictionary.reach) > 1 and dictionary.writes == "raw" and model.has_post_norms:
        raise ValueError(f"{name} predicts several MLPs before their post-norms: choose one of hook_mlp_out")
    if "raw" in (dictionary.reads, dictionary.writes) and model.scales_writes:
        raise ValueError(
            f"{name} is of a module's output, which {model.name or 'the model'} scales by its "
            "residual_multiplier: choose a dictionary of what is added to the stream"
        )
    if isinstance(dictionary, SaeDictionary):
        d_in, d_out = dictionary.sae.cfg.d_in, dictionary.sae.W_dec.shape[-1]
    else:
        assert isinstance(dictionary, MappedTranscoder)
        d_in = d_out = len(dictionary.b_dec)
    expected = model.width(dictionary.input), model.width(dictionary.output)
    if (d_in, d_out) != expected:
        raise ValueError(
            f"{name} takes {d_in} numbers and gives {d_out}, where {model.name or 'the model'} has "
            f"{expected[0]} and {expected[1]}: use the model that it is for"
        )


def _fingerprint(dictionaries: Sequence[Dictionary], saes: Mapping[Dictionary, LoadedSae]) -> str:
    """A hash of what they compute. Graphs store it, so what is hashed here must never change."""
    if dictionaries[0].output.is_residual:
        return _hash_saes({dictionary.layer: loaded for dictionary, loaded in saes.items()})
    digest = hashlib.sha256(repr([(*one.sublayer, one.reads, one.writes) for one in dictionaries]).encode())
    digest.update(_hash_saes({one.sublayer.depth: loaded for one, loaded in saes.items()}).encode())
    for dictionary in dictionaries:
        if isinstance(dictionary, MappedTranscoder):
            digest.update(dictionary.digest())
    return digest.hexdigest()[:32]


def _hash_saes(saes: Mapping[int, LoadedSae]) -> str:
    """A hash of what the SAEs compute in float32.

    That of a release's files is cached, because working it out reads all of them.
    """
    copies = {layer: loaded.copy for layer, loaded in saes.items()}
    path = cache_path("fingerprints", copies) if saes and all(copies.values()) else None
    if path is not None and (cached := read_cached(path)) is not None:
        return bytes(cached.tolist()).hex()
    digest = hashlib.sha256()
    for layer, loaded in saes.items():
        sae = loaded.in_float32()
        config = sae.cfg.to_dict()
        settings = [layer, hooks.is_centred(sae), *(config.get(key) or None for key in _COMPUTES)]
        digest.update(json.dumps(settings).encode())
        for _, weight in sorted(sae.state_dict().items()):
            digest.update(weight.contiguous().numpy().astype("<f4", copy=False).data)
    if path is not None:
        write_cached(path, torch.tensor(list(digest.digest()[:16]), dtype=torch.uint8))
    return digest.hexdigest()[:32]
