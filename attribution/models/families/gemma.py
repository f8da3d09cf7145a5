"""Gemma-2 and Gemma-3: Llama's block with post-norms, local and global layers, and scaled embeddings."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from transformers.models.gemma2.modeling_gemma2 import rotate_half

from attribution.models.families.llama import gated_mlp, grouped_attention
from attribution.models.families.reader import WeightReader
from attribution.models.sublayers.attention import Attention
from attribution.models.sublayers.block import Block
from attribution.models.sublayers.norm import Norm
from attribution.models.transformer import Transformer


def _norm(module: Any, read: WeightReader) -> Norm:
    return read.rms_norm(module, module.eps, offset=1.0)


def _adapt(
    model: Any,
    body: Any,
    read: WeightReader,
    heads: Callable[[Any, Norm], Attention],
    logit_cap: float | None,
) -> Transformer:
    def block(module: Any) -> Block:
        attention = replace(
            heads(module.self_attn, _norm(module.input_layernorm, read)),
            window=module.self_attn.sliding_window,
            post_norm=_norm(module.post_attention_layernorm, read),
        )
        mlp = gated_mlp(module.mlp, read, _norm(module.pre_feedforward_layernorm, read))
        return Block(attention, replace(mlp, post_norm=_norm(module.post_feedforward_layernorm, read)))

    tokens = body.embed_tokens
    return Transformer(
        # The model rounds the scale to the weights' precision.
        embedding=read.embedding(model, float(tokens.embed_scale.to(tokens.weight.dtype))),
        position_embedding=None,
        blocks=read.blocks(body.layers, block),
        final_norm=_norm(body.norm, read),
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
    rotations = {
        kind: read.rotary(partial(body.rotary_emb, layer_type=kind), rotate_half)
        for kind in body.config.layer_types
    }

    def attention(heads: Any, norm: Norm) -> Attention:
        plain = grouped_attention(heads, read, norm, rotations[heads.layer_type])
        return replace(plain, query_norm=_norm(heads.q_norm, read), key_norm=_norm(heads.k_norm, read))

    return _adapt(model, body, read, attention, body.config.final_logit_softcapping if text_only else None)
