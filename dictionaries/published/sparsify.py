"""An SAE or a transcoder that EleutherAI's sparsify saved, as a sae_lens one.

sae_lens has a loader for these, which is not used. It rounds them to bfloat16, takes an MLP's SAE for one
of the residual stream, does not know GPT-2's module names, and leaves the decoder bias in the input when
`normalize_decoder` is set, where sparsify always takes it out.
"""

import json
from pathlib import Path

from sae_lens import SAE, TopKSAE, TopKSAEConfig
from sae_lens.saes.sae import SAEMetadata
from safetensors.torch import load_file

from dictionaries.architectures.transcoder import TopKTranscoder, TopKTranscoderConfig

WEIGHTS = "sae.safetensors"
RUN = "config.json"
_NAMES = {"encoder.bias": "b_enc", "W_dec": "W_dec", "b_dec": "b_dec"}


def read_sparsify(folder: Path) -> SAE:
    """The folder is named after a module, such as `layers.5.mlp`, or is one seed's folder inside that.

    An SAE rebuilds the module's output. A transcoder predicts that from the module's input.
    """
    config = json.loads((folder / "cfg.json").read_bytes())
    module = folder.parent if folder.name.startswith("seed") else folder
    run = json.loads((module.parent / RUN).read_bytes()) if (module.parent / RUN).is_file() else {}
    transcodes = bool(config.get("transcode", run.get("transcode")))
    if config.get("signed") or (config.get("skip_connection") and not transcodes):
        option = "signed" if config.get("signed") else "skip_connection"
        raise ValueError(f"it is an SAE with {option}, and qktrace takes plain TopK SAEs from sparsify")
    if (activation := config.get("activation", "topk")) != "topk":
        raise ValueError(f"it was trained with {activation}, and qktrace takes only TopK from sparsify")
    saved = load_file(folder / WEIGHTS)
    weights = {"W_enc": saved["encoder.weight"].T, **{ours: saved[name] for name, ours in _NAMES.items()}}
    d_in, d_sae = weights["W_enc"].shape
    metadata = SAEMetadata(
        model_name=run.get("model"), hook_name=module.name, context_size=run.get("ctx_len")
    )
    shared = {"d_in": d_in, "d_sae": d_sae, "device": "meta", "k": config["k"], "metadata": metadata}
    if transcodes:
        metadata.hook_name = f"{module.name}.input"
        metadata.hook_name_out = module.name
        weights |= {"W_skip": saved["W_skip"]} if config.get("skip_connection") else {}
        if "transcode" not in config:  # an older sparsify's, which took the decoder bias from the input
            weights["b_enc"] = weights["b_enc"] - weights["b_dec"] @ weights["W_enc"]
        sae = TopKTranscoder(
            TopKTranscoderConfig(**shared, d_out=len(saved["b_dec"]), has_skip="W_skip" in weights)
        )
    else:
        sae = TopKSAE(TopKSAEConfig(**shared))
    sae.load_state_dict(weights, assign=True)
    return sae.float()
