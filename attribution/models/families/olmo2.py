"""OLMo-2: a norm after each sublayer and none before, and QK-norms that span all heads together."""

from dataclasses import replace
from typing import Any

from transformers.models.olmo2.modeling_olmo2 import rotate_half

from attribution.models.families.llama import gated_mlp, grouped_attention, rms_norm, with_blocks
from attribution.models.families.reader import WeightReader
from attribution.models.sublayers.attention import Attention
from attribution.models.sublayers.block import Block
from attribution.models.sublayers.norm import NO_NORM, Norm
from attribution.models.transformer import Transformer


def _across_heads(norm: Norm, attention: Attention) -> Norm:
    """Reshapes a whole projection's norm to head x d_head. A group's copies leave the mean square alone."""
    return replace(norm, weight=attention.split(norm.weight), bias=attention.split(norm.bias))


def adapt(model: Any, read: WeightReader) -> Transformer:
    rotation = read.rotary(model.model.rotary_emb, rotate_half)

    def block(module: Any) -> Block:
        plain = grouped_attention(module.self_attn, read, NO_NORM, rotation)
        attention = replace(
            plain,
            query_norm=_across_heads(rms_norm(module.self_attn.q_norm, read), plain),
            key_norm=_across_heads(rms_norm(module.self_attn.k_norm, read), plain),
            post_norm=rms_norm(module.post_attention_layernorm, read),
        )
        mlp = gated_mlp(module.mlp, read, NO_NORM)
        return Block(attention, replace(mlp, post_norm=rms_norm(module.post_feedforward_layernorm, read)))

    return with_blocks(model, read, block)
