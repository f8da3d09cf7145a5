"""An SAE that EleutherAI's sparsify saved, as a sae_lens one.

sae_lens has a loader for these, which is not used. It rounds them to bfloat16, takes an MLP's SAE for one
of the residual stream, does not know GPT-2's module names, and leaves the decoder bias in the input when
`normalize_decoder` is set, where sparsify always takes it out.
"""

import json
from pathlib import Path

from sae_lens import SAE, TopKSAE, TopKSAEConfig
from sae_lens.saes.sae import SAEMetadata
from safetensors.torch import load_file

WEIGHTS = "sae.safetensors"
_NAMES = {"encoder.bias": "b_enc", "W_dec": "W_dec", "b_dec": "b_dec"}


def read_sparsify(folder: Path) -> SAE:
    """The folder is named after the module whose output the SAE reads, such as `layers.5`."""
    config, run_file = json.loads((folder / "cfg.json").read_bytes()), folder.parent / "config.json"
    run = json.loads(run_file.read_bytes()) if run_file.is_file() else {}
    for option in ("transcode", "skip_connection", "signed"):
        if config.get(option):
            raise ValueError(f"it was trained with {option}, and qktrace takes plain TopK SAEs from sparsify")
    if (activation := config.get("activation", "topk")) != "topk":
        raise ValueError(f"it was trained with {activation}, and qktrace takes plain TopK SAEs from sparsify")
    saved = load_file(folder / WEIGHTS)
    weights = {"W_enc": saved["encoder.weight"].T, **{ours: saved[name] for name, ours in _NAMES.items()}}
    d_in, d_sae = weights["W_enc"].shape
    metadata = SAEMetadata(
        model_name=run.get("model"), hook_name=folder.name, context_size=run.get("ctx_len")
    )
    sae = TopKSAE(TopKSAEConfig(d_in, d_sae, device="meta", k=config["k"], metadata=metadata))
    sae.load_state_dict(weights, assign=True)
    return sae.float()
