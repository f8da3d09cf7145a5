"""An SAE or a transcoder that EleutherAI's sparsify saved, as a sae_lens one.

sae_lens has a loader for these, which is not used. It rounds them to bfloat16, takes an MLP's SAE for one
of the residual stream, does not know GPT-2's module names, and leaves the decoder bias in the input when
`normalize_decoder` is set, where sparsify always takes it out.
"""

import json
import re
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from sae_lens import SAE, TopKSAE, TopKSAEConfig
from sae_lens.saes.sae import SAEMetadata
from safetensors.torch import load_file

from dictionaries.architectures.transcoder import TopKTranscoder, TopKTranscoderConfig
from dictionaries.published.hooks import output_of

WEIGHTS = "sae.safetensors"
RUN = "config.json"
_SEED = re.compile(r"/seed(\d+)$")
_NAMES = {"encoder.bias": "b_enc", "W_dec": "W_dec", "b_dec": "b_dec"}


def module_and_run(folder: Path) -> tuple[str, dict[str, Any]]:
    """The folder is named after a module, such as `layers.5.mlp`, or is one seed's folder inside that."""
    module = folder.parent if folder.name.startswith("seed") else folder
    run = module.parent / RUN
    return module.name, json.loads(run.read_bytes()) if run.is_file() else {}


def read_sparsify(folder: Path) -> SAE:
    """An SAE rebuilds its module's output. A transcoder predicts that from the module's input."""
    config = json.loads((folder / "cfg.json").read_bytes())
    module, run = module_and_run(folder)
    transcodes = bool(config.get("transcode", run.get("transcode")))
    if config.get("signed") or (config.get("skip_connection") and not transcodes):
        option = "signed" if config.get("signed") else "skip_connection"
        raise ValueError(f"it is an SAE with {option}, and qktrace takes plain TopK SAEs from sparsify")
    if (activation := config.get("activation", "topk")) != "topk":
        raise ValueError(f"it was trained with {activation}, and qktrace takes only TopK from sparsify")
    saved = load_file(folder / WEIGHTS)
    weights = {"W_enc": saved["encoder.weight"].T, **{ours: saved[name] for name, ours in _NAMES.items()}}
    d_in, d_sae = weights["W_enc"].shape
    metadata = SAEMetadata(model_name=run.get("model"), hook_name=module, context_size=run.get("ctx_len"))
    shared = {"d_in": d_in, "d_sae": d_sae, "device": "meta", "k": config["k"], "metadata": metadata}
    if transcodes:
        metadata.hook_name = f"{module}.input"
        metadata.hook_name_out = module
        weights |= {"W_skip": saved["W_skip"]} if config.get("skip_connection") else {}
        if "transcode" not in config:  # an older sparsify's, which took the decoder bias from the input
            weights["b_enc"] = weights["b_enc"] - weights["b_dec"] @ weights["W_enc"]
        sae = TopKTranscoder(
            TopKTranscoderConfig(**shared, d_out=len(saved["b_dec"]), has_skip="W_skip" in weights)
        )
    else:
        sae = TopKSAE(TopKSAEConfig(**shared))
    sae.load_state_dict(weights, assign=True)
    return sae.to(device="cpu", dtype=torch.float32)


def by_default(source: str, names: Sequence[str]) -> list[str]:
    """Of the subfolders of one run: its lowest seed, and the blocks' outputs if it has sublayers' as well."""
    seeds = sorted({int(match[1]) for name in names if (match := _SEED.search(name))})
    if seeds[1:]:
        names = [name for name in names if not _SEED.search(name) or name.endswith(f"/seed{seeds[0]}")]
        warnings.warn(
            f"{source} has {len(seeds)} seeds, and seed{seeds[0]} is used: choose another as "
            f"'{source}:*/seed{seeds[1]}'",
            stacklevel=2,
        )
    outputs = {name: site for name in names if (site := output_of(_SEED.sub("", name)))}
    others = [name for name, site in outputs.items() if not site.is_residual]
    if not (others and any(site.is_residual and site.block for site in outputs.values())):
        return list(names)
    pattern = re.sub(r"\d+", "*", others[0], count=1)
    warnings.warn(
        f"{source} has dictionaries of the residual stream, which are used, and of sublayers: choose those "
        f"as '{source}:{pattern}'",
        stacklevel=2,
    )
    return [name for name in names if name not in others]
