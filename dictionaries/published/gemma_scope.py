"""Google's Gemma Scope, whose files say little: where an SAE reads, and its model, are in its path.

sae_lens's loader for Gemma Scope 2 is not used, because it asks the hub for each file's shapes at every load.
"""

import re
from pathlib import Path

import numpy as np
import torch
from sae_lens import SAE
from safetensors.torch import load_file
from torch import Tensor

FIRST = "params.npz"  # the weights of Gemma Scope, for Gemma 2
SECOND = "params.safetensors"  # those of Gemma Scope 2, for Gemma 3

_FIRST_REPOSITORY = re.compile(r"gemma-scope-(\d+b)-(pt|it)-(res|mlp|att|transcoders)")
_SECOND_REPOSITORY = re.compile(r"gemma-scope-2-(\d+[bm])-(pt|it)")
_SECOND_FOLDER = re.compile(r"(?:^|/)(res|mlp|att|transcoder)(?:id_post|_out|n_out|)(?:_all)?/layer_")
_WRITES = {
    "res": "hook_resid_post",
    "mlp": "hook_mlp_out",
    "att": "attn.hook_z",
    "transcoder": "hook_mlp_out",
}
_CONTEXT = 1024


def _kind(path: str) -> str | None:
    if match := _FIRST_REPOSITORY.search(path):
        return match[3].replace("transcoders", "transcoder")
    return match[1] if (match := _SECOND_FOLDER.search(path)) else None


def hook_in(path: str) -> str | None:
    """Where the SAE writes that has this path, which starts at its repository or above."""
    blocks = re.findall(r"(?:^|/)layer_(\d+)", path)
    if (kind := _kind(path)) is None:
        return None
    if "/embedding/" in path:
        return "hook_embed"
    return f"blocks.{blocks[-1]}.{_WRITES[kind]}" if blocks else None


def l0_in(path: str) -> float | None:
    return float(match[1]) if (match := re.search(r"average_l0_(\d+)", path)) else None


def _model_in(path: str) -> str | None:
    if match := _SECOND_REPOSITORY.search(path):
        return f"google/gemma-3-{match[1]}" + ("" if match.groups() == ("270m", "pt") else f"-{match[2]}")
    if match := _FIRST_REPOSITORY.search(path):
        return f"google/gemma-2-{match[1]}" + ("-it" if match[2] == "it" else "")
    return None


def read_gemma_scope(file: Path, path: str) -> SAE:
    """The JumpReLU SAE or transcoder in a file whose folder has that `path`."""
    if (hook := hook_in(path)) is None:
        raise ValueError(
            "its path does not say where it reads. Keep the names that it has on the hub, such as "
            "gemma-scope-2b-pt-res/layer_5/width_16k/average_l0_68 or resid_post/layer_5_width_16k_l0_big"
        )
    weights = _weights(file)
    d_in, d_sae = weights["W_enc"].shape
    metadata = {"model_name": _model_in(path), "hook_name": hook, "context_size": _CONTEXT, "l0": l0_in(path)}
    config = {"architecture": "jumprelu", "d_in": d_in, "d_sae": d_sae, "apply_b_dec_to_input": False}
    if _kind(path) == "transcoder":
        reads = "ln2.hook_normalized" if file.name == FIRST else "mlp.hook_in"
        metadata |= {"hook_name": hook.replace("hook_mlp_out", reads), "hook_name_out": hook}
        architecture = "jumprelu_skip_transcoder" if "W_skip" in weights else "jumprelu_transcoder"
        config |= {"architecture": architecture, "d_out": len(weights["b_dec"])}
    sae = SAE.from_dict({**config, "device": "meta", "metadata": metadata})
    sae.load_state_dict(weights, assign=True)
    return sae.to(device="cpu", dtype=torch.float32)


def _weights(file: Path) -> dict[str, Tensor]:
    """By sae_lens's names."""
    if file.name == FIRST:
        with np.load(file) as arrays:
            saved = {name: torch.from_numpy(array) for name, array in arrays.items()}
    else:
        saved = load_file(file)
    weights = {name.replace("w_", "W_"): tensor for name, tensor in saved.items()}
    if (skip := weights.pop("affine_skip_connection", None)) is not None:
        weights["W_skip"] = skip.T
    if weights["W_dec"].ndim != 2:
        raise ValueError("it is a cross-layer transcoder, which needs circuit-tracer's config.yaml beside it")
    return weights
