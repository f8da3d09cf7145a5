"""Gemma: Llama with scaled embeddings. Gemma-2 and Gemma-3 add post-norms, and local and global layers."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from transformers.models.gemma2.modeling_gemma2 import rotate_half

from attribution.models.families.llama import adapt, gated_mlp, grouped_attention, rms_norm, rotations_by_kind
from attribution.models.families.reader import WeightReader
from attribution.models.sublayers.attention import Attention
from attribution.models.sublayers.block import Block
from attribution.models.sublayers.norm import Norm
from attribution.models.transformer import Embedding, Transformer


def _embedding(model: Any, read: WeightReader) -> Embedding:
    """The model rounds the scale to the weights' precision."""
    tokens = model.get_input_embeddings()
    return read.embedding(model, float(tokens.embed_scale.to(tokens.weight.dtype)))


def adapt_gemma(model: Any, read: WeightReader) -> Transformer:
    return replace(adapt(model, read), embedding=_embedding(model, read))


def _adapt(
    model: Any,
    body: Any,
    read: WeightReader,
    heads: Callable[[Any, Norm], Attention],
    logit_cap: float | None,
) -> Transformer:
    def block(module: Any) -> Block:
        attention = replace(
            heads(module.self_attn, rms_norm(module.input_layernorm, read)),
            window=module.self_attn.sliding_window,
            post_norm=rms_norm(module.post_attention_layernorm, read),
        )
        mlp = gated_mlp(module, read, rms_norm(module.pre_feedforward_layernorm, read))
        return Block(attention, replace(mlp, post_norm=rms_norm(module.post_feedforward_layernorm, read)))

    return Transformer(
        embedding=_embedding(model, read),
        position_embedding=None,
        blocks=read.blocks(body.layers, block),
        final_norm=rms_norm(body.norm, read),
        unembedding=read.unembedding(model, logit_cap),
    )


def adapt_gemma2(model: Any, read: WeightReader) -> Transformer:
    rotation = read.rotary(model.model.rotary_emb, rotate_half)

    def attention(heads: Any, norm: Norm) -> Attention:
        return replace(grouped_attention(heads, read, norm, rotation), soft_cap=heads.attn_logit_softcapping)

    return _adapt(model, model.model, read, attention, model.config.final_logit_softcapping)


def adapt_gemma3(model: Any, read: WeightReader) -> Transformer:
    """Its attention stores a soft cap and never applies it. With a vision tower, nor do its logits."""
    text_only = model.config.model_type == "gemma3_text"
    body = model.model if text_only else model.model.language_model
    rotations = rotations_by_kind(body, read)

    def attention(heads: Any, norm: Norm) -> Attention:
        plain = grouped_attention(heads, read, norm, rotations[heads.layer_type])
        return replace(plain, query_norm=rms_norm(heads.q_norm, read), key_norm=rms_norm(heads.k_norm, read))

    return _adapt(model, body, read, attention, body.config.final_logit_softcapping if text_only else None)
