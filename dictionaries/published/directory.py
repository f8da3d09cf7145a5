"""What sae_lens's directory says of each release and each of its SAEs. Nothing here uses the network.

The directory does not list where an SAE reads. Each loader works that out from names, and so does this.
"""

import math
import re
from dataclasses import dataclass
from functools import cache

from sae_lens.loading.pretrained_saes_directory import PretrainedSAELookup, get_pretrained_saes_directory

from dictionaries.published import gemma_scope
from dictionaries.published.hooks import hub_name, output_of
from dictionaries.sites import Site

# By loader: what follows an SAE's path in the name of its weights' file. For the others the path is the file.
_WEIGHTS = {
    None: "/sae_weights.safetensors",
    "dictionary_learning_1": "/ae.pt",
    "gemma_2": f"/{gemma_scope.FIRST}",
    "gemma_2_transcoder": f"/{gemma_scope.FIRST}",
    "gemma_3": f"/{gemma_scope.SECOND}",
    "llama_scope": "/checkpoints/final.safetensors",
    "llama_scope_r1_distill": "/sae_weights.safetensors",
}
_LLAMA_SCOPE_HOOKS = {"r": "hook_resid_post", "a": "hook_attn_out", "m": "hook_mlp_out"}
_OF_MLPS = ("mwhanna_transcoder", "mntss_clt_layer_transcoder")
_OF_OUTPUTS = ("dictionary_learning_1", "goodfire", "qwen_scope")
_HOOK_IN_ID = re.compile(r"blocks\.\d+\.hook_[a-z]+(?:_[a-z]+)?")

# Releases whose sources disagree, each with the model that it is for and why.
_DISPUTED = {
    "llama_scope_r1_distill": (
        "deepseek-ai/DeepSeek-R1-Distill-Llama-8B",
        "sae_lens's loader names meta-llama/Llama-3.1-8B, against its directory and the repository's name",
    ),
    "gemma-scope-9b-it-res": (
        "google/gemma-2-9b-it",
        "sae_lens's directory names gemma-2-9b, against its loader and the repository's name",
    ),
}


@dataclass(frozen=True)
class Entry:
    """One SAE or transcoder of a release."""

    id: str
    file: str  # of its weights, in the repository
    hook: str | None  # where it writes, if its names tell
    width: int | None
    l0: float | None
    neuronpedia: str | None  # such as gemma-2-2b/5-gemmascope-res-16k

    @property
    def output(self) -> Site | None:
        """What it reconstructs. It is None if that is unknown or unusable."""
        return None if self.hook is None else output_of(self.hook)


def releases() -> dict[str, PretrainedSAELookup]:
    return get_pretrained_saes_directory()


def model_of(release: str) -> tuple[str, str]:
    """The model that a release is for, and any doubt about that."""
    if release not in _DISPUTED:
        return hub_name(releases()[release].model), ""
    model, reason = _DISPUTED[release]
    return model, f"{release} is taken to be for {model}, though {reason}: give --model to use another"


@cache
def entries(release: str) -> list[Entry]:
    listed = releases()[release]
    return [
        Entry(
            sae_id,
            path + _WEIGHTS.get(listed.conversion_func, ""),
            _hook(listed, sae_id, path),
            _width(f"{sae_id} {path} {release} {listed.neuronpedia_id[sae_id]}"),
            listed.expected_l0[sae_id] or gemma_scope.l0_in(path),
            listed.neuronpedia_id[sae_id],
        )
        for sae_id, path in listed.saes_map.items()
    ]


@cache
def by_neuronpedia_id() -> dict[str, tuple[str, Entry]]:
    """Each with its release."""
    listed = ((name, entry) for name in releases() for entry in entries(name))
    return {entry.neuronpedia: (name, entry) for name, entry in listed if entry.neuronpedia}


def _hook(listed: PretrainedSAELookup, sae_id: str, path: str) -> str | None:
    loader = listed.conversion_func or ""
    if loader.startswith("gemma"):
        return gemma_scope.hook_in(f"{listed.repo_id}/{path}")
    if match := _HOOK_IN_ID.match(sae_id):
        return match[0]
    if loader.startswith("llama_scope") and (match := re.match(r"l(\d+)([ram])_", sae_id)):
        return f"blocks.{match[1]}.{_LLAMA_SCOPE_HOOKS[match[2]]}"
    if loader in (*_OF_MLPS, *_OF_OUTPUTS) and (match := re.search(r"layer_?(\d+)", sae_id)):
        return f"blocks.{match[1]}.{'hook_mlp_out' if loader in _OF_MLPS else 'hook_resid_post'}"
    return None


def _width(names: str) -> int | None:
    """Names round it: `65k` is 65,536, and `width_1m` is 2**20. Other millions count tokens or weights."""
    if match := re.search(r"width-2pow(\d+)", names):
        return 2 ** int(match[1])
    if (match := re.search(r"width_(\d+)m|(?:-w|[-_])(\d+)k(?![a-z])", names)) is None:
        return None
    about = int(match[1]) * 2**20 if match[1] else int(match[2]) * 2**10
    power = 2 ** round(math.log2(about))
    return power if abs(about - power) < 0.05 * power else about
