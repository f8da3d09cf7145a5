"""Random dictionaries of sublayers in other projects' layouts, each with its source's definition."""

import json

import numpy as np
import sae_lens
import tiny
import torch
import yaml
from sae_lens.saes.sae import SAEMetadata
from safetensors.torch import load_file, save_file
from transcoder_oracle import Plain

BLOCKS = range(tiny.N_LAYERS)
WIDTH = 24
D = tiny.D_MODEL
PLACES = {
    "hook_resid_mid": "stream",
    "ln2.hook_normalized": "normalised",
    "mlp.hook_in": "normed",
    "mlp.hook_out": "raw",
    "hook_mlp_out": "write",
    "hook_attn_out": "write",
    "attn.hook_z": "z",
}


def drawer(seed):
    """Its numbers are exact in bfloat16, so that a file may hold them in any precision."""
    generator = torch.Generator().manual_seed(seed)
    return lambda *shape, size=0.2: (size * torch.randn(shape, generator=generator)).bfloat16().double()


def top_k(pre, k=tiny.K):
    return pre * (pre >= pre.topk(k).values[..., -1:])


def save(tensors, path, dtype=torch.float32):
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file({name: tensor.to(dtype).contiguous() for name, tensor in tensors.items()}, path)


def circuit_tracer(
    folder, layout, reads="hook_resid_mid", writes="hook_mlp_out", activation="jump_relu", skip=True
):
    """`layout` is per-layer, cross-layer, gemma-scope, gemma-scope-2 or gemma-scope-2-cross-layer."""
    folder.mkdir(parents=True, exist_ok=True)
    crosses = layout.endswith("cross-layer")
    config = {
        "model_kind": "cross_layer_transcoder" if crosses else "transcoder_set",
        "feature_input_hook": reads,
        "feature_output_hook": writes,
    }
    config |= {"activation": "topk", "k": tiny.K} if activation == "topk" else {}
    plains = []
    for block in BLOCKS:
        plain, files = _circuit_tracer_layer(layout, block, activation, skip, PLACES[reads], PLACES[writes])
        plains.append(plain)
        for name, tensors in files.items():
            if name.endswith(".npz"):
                np.savez(folder / name, **{key: tensor.float().numpy() for key, tensor in tensors.items()})
            else:
                save(tensors, folder / name, torch.bfloat16)
            if layout.startswith("gemma"):
                config.setdefault("transcoders", []).append(name)
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    return plains


def _circuit_tracer_layer(layout, i, activation, skip, reads, writes):
    draw = drawer(i)
    w_enc = draw(WIDTH, D, size=0.1 if reads == "stream" else 0.2)
    b_enc = draw(WIDTH).add(-0.5).bfloat16().double()
    b_dec = draw(D)
    w_dec = draw(WIDTH, tiny.N_LAYERS, D)
    w_skip = draw(D, D, size=0.05)
    threshold = draw(WIDTH).abs()
    activations = {"relu": torch.relu, "jump_relu": lambda pre: pre * (pre > threshold), "topk": top_k}
    jumps = activation == "jump_relu"
    crosses = layout.endswith("cross-layer")
    if layout == "per-layer":
        tensors = {"W_enc": w_enc, "W_dec": w_dec[:, i], "b_enc": b_enc, "b_dec": b_dec}
        tensors |= ({"activation_function.threshold": threshold} if jumps else {}) | (
            {"W_skip": w_skip} if skip else {}
        )
        files = {f"layer_{i}.safetensors": tensors}
    elif layout == "cross-layer":
        tensors = {f"W_enc_{i}": w_enc, f"b_enc_{i}": b_enc, f"b_dec_{i}": b_dec}
        tensors |= ({f"threshold_{i}": threshold} if jumps else {}) | (
            {f"W_skip_{i}": w_skip} if skip else {}
        )
        files = {f"W_enc_{i}.safetensors": tensors, f"W_dec_{i}.safetensors": {f"W_dec_{i}": w_dec[:, i:]}}
    elif layout == "gemma-scope":
        tensors = {
            "W_enc": w_enc.T,
            "W_dec": w_dec[:, i],
            "b_enc": b_enc,
            "b_dec": b_dec,
            "threshold": threshold,
        }
        files = {f"params_{i}.npz": tensors}
    else:
        tensors = {
            "w_enc": w_enc.T,
            "w_dec": w_dec if crosses else w_dec[:, i],
            "b_enc": b_enc,
            "b_dec": b_dec,
        }
        tensors |= {"threshold": threshold} | ({"affine_skip_connection": w_skip} if skip else {})
        files = {f"params_layer_{i}.safetensors": tensors}
    # Only circuit-tracer's own per-layer files keep the skip matrix with its output first.
    matrix = w_skip.T if layout == "per-layer" else w_skip
    plain = Plain(
        i,
        "mlp",
        reads,
        writes,
        pre=lambda x: x @ w_enc.T + b_enc,
        activation=activations[activation],
        decoders={later: w_dec[:, later] for later in (BLOCKS[i:] if crosses else [i])},
        bias=b_dec,
        skip=(lambda x: x @ matrix) if skip else None,
    )
    return plain, files


def of_sae_lens(folder, block, hook, predicts=None, d_in=D, **metadata):
    """A ReLU SAE of a hook, or a JumpReLU transcoder with a skip term from it."""
    draw = drawer(100 + block)
    names = {
        "hook_name": f"blocks.{block}.{hook}",
        "hook_name_out": predicts and f"blocks.{block}.{predicts}",
    }
    shared = {"d_in": d_in, "d_sae": WIDTH, "metadata": SAEMetadata(**names, **metadata)}
    if predicts:
        config = sae_lens.JumpReLUSkipTranscoderConfig(**shared, d_out=D, apply_b_dec_to_input=False)
        sae = sae_lens.JumpReLUSkipTranscoder(config)
    else:
        shape = "hook_z" if hook.endswith("z") else "none"
        sae = sae_lens.StandardSAE(sae_lens.StandardSAEConfig(**shared, reshape_activations=shape))
    w = {name: draw(*weight.shape, size=0.1) for name, weight in sae.state_dict().items()}
    w |= {"b_enc": w["b_enc"].add(-0.3).bfloat16().double()} | (
        {"threshold": w["threshold"].abs()} if predicts else {}
    )
    sae.load_state_dict(w)
    sae.save_model(folder / f"{block}.{hook}")
    return Plain(
        block,
        "attention" if "attn" in hook else "mlp",
        PLACES[hook],
        PLACES[predicts or hook],
        pre=lambda x: (x if predicts else x - w["b_dec"]) @ w["W_enc"] + w["b_enc"],
        activation=(lambda pre: pre * (pre > w["threshold"])) if predicts else torch.relu,
        decoders={block: w["W_dec"]},
        bias=w["b_dec"],
        skip=(lambda x: x @ w["W_skip"].T) if predicts else None,
    )


def of_sparsify(folder, block, module, transcode=False, skip=False):
    draw = drawer(200 + block)
    w = {
        "encoder.weight": draw(WIDTH, D),
        "encoder.bias": draw(WIDTH),
        "W_dec": draw(WIDTH, D),
        "b_dec": draw(D),
    }
    w |= {"W_skip": draw(D, D, size=0.05)} if skip else {}
    home = folder / f"layers.{block}.{module}"
    save(w, home / "sae.safetensors")
    config = {"activation": "topk", "k": tiny.K, "d_in": D, "transcode": transcode, "skip_connection": skip}
    (home / "cfg.json").write_text(json.dumps(config))
    return Plain(
        block,
        "mlp" if module == "mlp" else "attention",
        "normed" if transcode else "raw",
        "raw",
        pre=lambda x: (x if transcode else x - w["b_dec"]) @ w["encoder.weight"].T + w["encoder.bias"],
        activation=lambda pre: top_k(pre.relu()),
        decoders={block: w["W_dec"]},
        bias=w["b_dec"],
        skip=(lambda x: x @ w["W_skip"].T) if skip else None,
    )


def of_qktrace(folder):
    """Those of a folder that `train` wrote, as docs/file-formats.md defines them."""
    return [_trained(path) for kind in ("attention", "mlp") for path in sorted(folder.glob(f"{kind}_*"))]


def _trained(path):
    w = {name: weight.double() for name, weight in load_file(path / "sae_weights.safetensors").items()}
    kind, block = path.name.split("_")
    is_sae = kind == "attention" and "head_mix" not in w
    centred = is_sae and json.loads((path / "cfg.json").read_text())["metadata"]["centred"]

    def pre(x):
        x = x - x.mean(-1, keepdim=True) if centred else x
        return (x - w["b_dec"] if is_sae else x) @ w["W_enc"] + w["b_enc"]

    return Plain(
        int(block),
        kind,
        "write" if is_sae else "normalised",
        "write",
        pre,
        lambda pre: top_k(pre).relu(),
        {int(block): w["W_dec"]},
        w["b_dec"],
        mix=w.get("head_mix"),
    )
