"""Llama (SmolLM2), and the families that differ from it only in attention: Mistral, Qwen2 and Qwen3.

All have rotary positions, RMSNorm, grouped queries and a gated MLP.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from transformers.models.llama.modeling_llama import rotate_half

from attribution.models.families.reader import WeightReader
from attribution.models.sublayers.attention import Attention
from attribution.models.sublayers.block import Block
from attribution.models.sublayers.mlp import Mlp
from attribution.models.sublayers.norm import Norm
from attribution.models.sublayers.rotation import Rotation
from attribution.models.transformer import Transformer


def grouped_attention(
    heads: Any, read: WeightReader, norm: Norm, rotation: Callable[[int], Rotation]
) -> Attention:
    query, key, value, output = map(read.linear, (heads.q_proj, heads.k_proj, heads.v_proj, heads.o_proj))
    n_heads = heads.config.num_attention_heads
    return Attention(norm, query, key, value, output, n_heads, heads.scaling, rotation)


def gated_mlp(mlp: Any, read: WeightReader, norm: Norm) -> Mlp:
    inputs = read.linear(mlp.gate_proj), read.linear(mlp.up_proj)
    return Mlp(norm, inputs, mlp.act_fn, read.linear(mlp.down_proj))


def rms_norm(module: Any, read: WeightReader) -> Norm:
    return read.rms_norm(module, module.variance_epsilon)


def with_blocks(model: Any, read: WeightReader, block: Callable[[Any], Block]) -> Transformer:
    """A model that is laid out as Llama is, with each of its layers read by `block`."""
    return Transformer(
        embedding=read.embedding(model),
        position_embedding=None,
        blocks=read.blocks(model.model.layers, block),
        final_norm=rms_norm(model.model.norm, read),
        unembedding=read.unembedding(model),
    )


def adapt(
    model: Any, read: WeightReader, extras: Callable[[Any], dict[str, Any]] = lambda heads: {}
) -> Transformer:
    """`extras` gives the fields of `Attention` in which a family's attention module differs from Llama's."""
    rotation = read.rotary(model.model.rotary_emb, rotate_half)

    def block(module: Any) -> Block:
        attention = grouped_attention(
            module.self_attn, read, rms_norm(module.input_layernorm, read), rotation
        )
        mlp = gated_mlp(module.mlp, read, rms_norm(module.post_attention_layernorm, read))
        return Block(replace(attention, **extras(module.self_attn)), mlp)

    return with_blocks(model, read, block)


def adapt_mistral(model: Any, read: WeightReader) -> Transformer:
    return adapt(model, read, lambda heads: {"window": model.config.sliding_window})


def adapt_qwen2(model: Any, read: WeightReader) -> Transformer:
    return adapt(model, read, lambda heads: {"window": heads.sliding_window})


def adapt_qwen3(model: Any, read: WeightReader) -> Transformer:
    def extras(heads: Any) -> dict[str, Any]:
        norms = {"query_norm": rms_norm(heads.q_norm, read), "key_norm": rms_norm(heads.k_norm, read)}
        return {"window": heads.sliding_window, **norms}

    return adapt(model, read, extras)
