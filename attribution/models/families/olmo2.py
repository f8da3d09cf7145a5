"""OLMo-2 and OLMo-3: a norm after each sublayer and none before, and QK-norms that span all heads."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from transformers.models.olmo2.modeling_olmo2 import rotate_half

from attribution.models.families.llama import (
    gated_mlp,
    grouped_attention,
    rms_norm,
    rotations_by_kind,
    with_blocks,
)
from attribution.models.families.reader import WeightReader
from attribution.models.sublayers.attention import Attention
from attribution.models.sublayers.block import Block
from attribution.models.sublayers.norm import NO_NORM, Norm
from attribution.models.transformer import Transformer


def norms_across_heads(read: WeightReader, heads: Any) -> dict[str, Any]:
    """Reshapes each projection's norm to head x d_head. A group's copies leave the mean square alone."""

    def by_head(norm: Norm) -> Norm:
        weight = norm.weight.view(-1, heads.head_dim)
        weight = weight.repeat_interleave(heads.config.num_attention_heads // len(weight), dim=0)
        return replace(norm, weight=weight, bias=weight.new_zeros(weight.shape))

    query_norm, key_norm = (by_head(rms_norm(module, read)) for module in (heads.q_norm, heads.k_norm))
    return {"query_norm": query_norm, "key_norm": key_norm}


def _adapt(model: Any, read: WeightReader, plain: Callable[[Any], Attention]) -> Transformer:
    def block(module: Any) -> Block:
        attention = replace(
            plain(module.self_attn),
            post_norm=rms_norm(module.post_attention_layernorm, read),
            **norms_across_heads(read, module.self_attn),
        )
        mlp = gated_mlp(module, read, NO_NORM)
        return Block(attention, replace(mlp, post_norm=rms_norm(module.post_feedforward_layernorm, read)))

    return with_blocks(model, read, block)


def adapt(model: Any, read: WeightReader) -> Transformer:
    rotation = read.rotary(model.model.rotary_emb, rotate_half)
    return _adapt(model, read, lambda heads: grouped_attention(heads, read, NO_NORM, rotation))


def adapt_olmo3(model: Any, read: WeightReader) -> Transformer:
    rotations = rotations_by_kind(model.model, read)

    def attention(heads: Any) -> Attention:
        plain = grouped_attention(heads, read, NO_NORM, rotations[heads.attention_type])
        return replace(plain, window=heads.sliding_window)

    return _adapt(model, read, attention)
