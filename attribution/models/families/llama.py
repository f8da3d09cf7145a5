"""Llama (SmolLM2), and the families that differ from it only in attention: Mistral, Qwen and SmolLM3.

All have rotary positions, RMSNorm, grouped queries and a gated MLP.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from transformers.models.llama.modeling_llama import rotate_half

from attribution.models.families.reader import WeightReader
from attribution.models.sublayers.attention import Attention
from attribution.models.sublayers.block import Block
from attribution.models.sublayers.feedforward import Feedforward
from attribution.models.sublayers.mlp import Mlp
from attribution.models.sublayers.norm import Norm
from attribution.models.sublayers.rotation import Rotation, no_rotation
from attribution.models.transformer import Transformer

ReadMlp = Callable[[Any, WeightReader, Norm], Feedforward]  # from a block's module


def grouped_attention(
    heads: Any, read: WeightReader, norm: Norm, rotation: Callable[[int], Rotation]
) -> Attention:
    query, key, value, output = map(read.linear, (heads.q_proj, heads.k_proj, heads.v_proj, heads.o_proj))
    n_heads = heads.config.num_attention_heads
    return Attention(norm, query, key, value, output, n_heads, heads.scaling, rotation)


def gated_mlp(block: Any, read: WeightReader, norm: Norm) -> Mlp:
    mlp = block.mlp
    return Mlp(
        norm, mlp.act_fn, (read.linear(mlp.gate_proj), read.linear(mlp.up_proj)), read.linear(mlp.down_proj)
    )


def rms_norm(module: Any, read: WeightReader) -> Norm:
    """Gemma's has another name for its epsilon, and stores its gain less 1."""
    if type(module).__name__.startswith("Gemma"):
        return read.rms_norm(module, module.eps, offset=1.0)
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
    model: Any,
    read: WeightReader,
    extras: Callable[[Any], dict[str, Any]] = lambda heads: {},
    mlp: ReadMlp = gated_mlp,
) -> Transformer:
    """`extras` gives the fields of `Attention` in which a family's attention module differs from Llama's."""
    rotation = read.rotary(model.model.rotary_emb, rotate_half)

    def block(module: Any) -> Block:
        attention = grouped_attention(
            module.self_attn, read, rms_norm(module.input_layernorm, read), rotation
        )
        second = mlp(module, read, rms_norm(module.post_attention_layernorm, read))
        return Block(replace(attention, **extras(module.self_attn)), second)

    return with_blocks(model, read, block)


def adapt_mistral(model: Any, read: WeightReader) -> Transformer:
    return adapt(model, read, lambda heads: {"window": model.config.sliding_window})


def adapt_qwen2(model: Any, read: WeightReader) -> Transformer:
    return adapt(model, read, lambda heads: {"window": heads.sliding_window})


def qwen3_extras(read: WeightReader, heads: Any) -> dict[str, Any]:
    norms = {"query_norm": rms_norm(heads.q_norm, read), "key_norm": rms_norm(heads.k_norm, read)}
    return {"window": heads.sliding_window, **norms}


def adapt_qwen3(model: Any, read: WeightReader) -> Transformer:
    return adapt(model, read, partial(qwen3_extras, read))


def adapt_smollm3(model: Any, read: WeightReader) -> Transformer:
    """Some layers do not rotate. A mask goes by `layer_types`, whatever `use_sliding_window` is."""

    def extras(heads: Any) -> dict[str, Any]:
        slides = model.config.layer_types[heads.layer_idx] == "sliding_attention"
        window = {"window": model.config.sliding_window if slides else None}
        return window if heads.use_rope else window | {"rotation": no_rotation}

    return adapt(model, read, extras)


def rotations_by_kind(body: Any, read: WeightReader) -> dict[str, Callable[[int], Rotation]]:
    """For a model that rotates its local and its global layers differently."""
    kinds = body.config.layer_types
    return {kind: read.rotary(partial(body.rotary_emb, layer_type=kind), rotate_half) for kind in kinds}
