"""Llama's layout: rotary positions, RMSNorm, grouped queries, and a gated MLP or a mixture of experts.

Its relatives each add a few modules or options, which are read wherever a model has them.
"""

from collections.abc import Callable
from dataclasses import fields, replace
from functools import cache
from itertools import cycle
from typing import Any

from torch import Tensor
from transformers import PreTrainedConfig
from transformers.models.llama.modeling_llama import rotate_half

from attribution.models.families.experts import read_experts
from attribution.models.families.reader import WeightReader
from attribution.models.sublayers.attention import Attention
from attribution.models.sublayers.block import Block
from attribution.models.sublayers.feedforward import Feedforward
from attribution.models.sublayers.mlp import Mlp
from attribution.models.sublayers.norm import NO_NORM, Norm
from attribution.models.sublayers.rotation import Rotation, no_rotation
from attribution.models.transformer import Transformer

_SLIDING = "sliding_attention"


def adapt(model: Any, read: WeightReader) -> Transformer:
    body = getattr(model.model, "language_model", model.model)  # Gemma-3's may stand beside a vision tower
    config = body.config
    # By its place, as the model's masks go. A block's own record is stale once a user has dropped another.
    kinds = dict(zip(body.layers, cycle(_option(config, "layer_types") or [_SLIDING])))

    @cache
    def rotation(*kind: str) -> Callable[[int], Rotation]:
        def angles(like: Tensor, positions: Tensor) -> list[Tensor]:
            copies = 2 if config.model_type == "gpt_oss" else 1  # which gives each pair its angle once
            return [table.repeat(1, 1, copies) for table in body.rotary_emb(like, positions, *kind)]

        return read.rotary(angles, rotate_half)

    def block(module: Any) -> Block:
        heads, kind = module.self_attn, kinds[module]
        # Gemma-3 and OLMo-3 rotate their local and their global layers differently, and SmolLM3 skips some.
        turns = rotation(kind) if kind in config.rope_parameters else rotation()
        before_heads, after_heads, before_mlp, after_mlp = _norms(module, read)
        gain = getattr(module, "residual_multiplier", 1.0)  # Granite's
        attention = Attention(
            before_heads,
            **_projections(heads, read),
            **_qk_norms(heads, read),
            output=read.linear(heads.o_proj).scaled(gain),
            n_heads=config.num_attention_heads,
            scale=heads.scaling,
            rotation=turns if getattr(heads, "use_rope", True) else no_rotation,
            post_norm=after_heads,
            window=_option(config, "sliding_window") if kind == _SLIDING else None,
            # Gemma-3 stores a cap too, and never applies it.
            soft_cap=heads.attn_logit_softcapping if config.model_type == "gemma2" else None,
            sink_logits=read.weights(heads, "sinks") if hasattr(heads, "sinks") else None,
        )
        return Block(attention, replace(_feedforward(module, read, before_mlp, gain), post_norm=after_mlp))

    scale = getattr(body, "embedding_multiplier", 1.0)
    if hasattr(tokens := body.embed_tokens, "embed_scale"):  # which Gemma rounds to the weights' precision
        scale = float(tokens.embed_scale.to(tokens.weight.dtype))
    final_norm = read.rms_norm(body.norm)
    final_norm = replace(final_norm, weight=final_norm.weight / _option(config, "logits_scaling", 1.0))
    cap = _option(model.config, "final_logit_softcapping")  # with a vision tower, the text's is not applied
    return read.transformer(model, read.blocks(body.layers, block), final_norm, scale=scale, soft_cap=cap)


def _option(config: PreTrainedConfig, name: str, default: Any = None) -> Any:
    """A config.json may have keys of other families, which the model passes over."""
    return getattr(config, name) if name in (option.name for option in fields(config)) else default


def _norms(block: Any, read: WeightReader) -> list[Norm]:
    """Those before and after attention, and before and after the MLP. OLMo has none before either."""
    names = ["input", None, "post_attention", None]
    if hasattr(block, "post_feedforward_layernorm"):
        names = ["input", "post_attention", "pre_feedforward", "post_feedforward"]
    modules = (name and getattr(block, f"{name}_layernorm", None) for name in names)
    return [NO_NORM if module is None else read.rms_norm(module) for module in modules]


def _projections(heads: Any, read: WeightReader) -> dict[str, Any]:
    if not hasattr(heads, "qkv_proj"):
        query, key, value = map(read.linear, (heads.q_proj, heads.k_proj, heads.v_proj))
        return {"query": query, "key": key, "value": value}
    fused = read.linear(heads.qkv_proj)  # Phi-3's
    shared = heads.num_key_value_heads * heads.head_dim
    widths = [fused.d_out - 2 * shared, shared, shared]
    query, key, value = fused.split(widths)
    return {"query": query, "key": key, "value": value, "fused": lambda x: fused(x).split(widths, dim=-1)}


def _qk_norms(heads: Any, read: WeightReader) -> dict[str, Any]:
    """OLMo's span all heads, and become head x d_head. A group's copies leave the mean square alone."""
    if not hasattr(heads, "q_norm"):
        return {}
    norms = {"query_norm": read.rms_norm(heads.q_norm), "key_norm": read.rms_norm(heads.k_norm)}
    if len(norms["query_norm"].weight) > heads.head_dim:
        for side, norm in norms.items():
            weight = norm.weight.view(-1, heads.head_dim)
            weight = weight.repeat_interleave(heads.config.num_attention_heads // len(weight), dim=0)
            norms[side] = replace(norm, weight=weight, bias=weight.new_zeros(weight.shape))
    return norms


def _feedforward(block: Any, read: WeightReader, norm: Norm, gain: float) -> Feedforward:
    mlp = block.mlp if hasattr(block, "mlp") else block.block_sparse_moe
    if hasattr(mlp, "experts"):
        return replace(read_experts(mlp, read, norm), gain=gain)
    down = read.linear(mlp.down_proj).scaled(gain)
    if hasattr(mlp, "gate_up_proj"):  # Phi-3's
        return Mlp(norm, mlp.activation_fn, tuple(read.linear(mlp.gate_up_proj).split([down.d_in] * 2)), down)
    return Mlp(norm, mlp.act_fn, (read.linear(mlp.gate_proj), read.linear(mlp.up_proj)), down)
