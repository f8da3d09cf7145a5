"""Llama (SmolLM2), and the families that differ from it only in attention: Mistral, Qwen2 and Qwen3.

All have rotary positions, RMSNorm, grouped queries and a gated MLP.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from transformers.models.llama.modeling_llama import rotate_half

from attribution.models.layers import Attention, Block, Mlp, Norm, Rotation
from attribution.models.modules import Reader
from attribution.models.transformer import Transformer


def grouped_attention(heads: Any, read: Reader, rotation: Callable[[int], Rotation]) -> Attention:
    query, key, value, output = map(read.linear, (heads.q_proj, heads.k_proj, heads.v_proj, heads.o_proj))
    return Attention(query, key, value, output, heads.config.num_attention_heads, heads.scaling, rotation)


def gated_mlp(mlp: Any, read: Reader) -> Mlp:
    return Mlp((read.linear(mlp.gate_proj), read.linear(mlp.up_proj)), mlp.act_fn, read.linear(mlp.down_proj))


def _norm(module: Any, read: Reader) -> Norm:
    return read.rms_norm(module, module.variance_epsilon)


def adapt(
    model: Any, read: Reader, extras: Callable[[Any], dict[str, Any]] = lambda heads: {}
) -> Transformer:
    """`extras` gives the fields of `Attention` in which a family's attention module differs from Llama's."""
    body = model.model
    rotation = read.rotary(body.rotary_emb, rotate_half)

    def block(module: Any) -> Block:
        heads = module.self_attn
        return Block(
            attention_norm=_norm(module.input_layernorm, read),
            attention=replace(grouped_attention(heads, read, rotation), **extras(heads)),
            mlp_norm=_norm(module.post_attention_layernorm, read),
            mlp=gated_mlp(module.mlp, read),
        )

    return Transformer(
        embedding=read.embedding(model),
        position_embedding=None,
        blocks=read.blocks(body.layers, block),
        final_norm=_norm(body.norm, read),
        unembedding=read.unembedding(model),
    )


def adapt_mistral(model: Any, read: Reader) -> Transformer:
    return adapt(model, read, lambda heads: {"window": model.config.sliding_window})


def adapt_qwen2(model: Any, read: Reader) -> Transformer:
    return adapt(model, read, lambda heads: {"window": heads.sliding_window})


def adapt_qwen3(model: Any, read: Reader) -> Transformer:
    def extras(heads: Any) -> dict[str, Any]:
        norms = {"query_norm": _norm(heads.q_norm, read), "key_norm": _norm(heads.k_norm, read)}
        return {"window": heads.sliding_window, **norms}

    return adapt(model, read, extras)
