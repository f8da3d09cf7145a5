"""OPT and GPT-Neo: GPT-2's block with separate projections."""

from typing import Any

from attribution.models.families.reader import WeightReader
from attribution.models.sublayers.attention import Attention
from attribution.models.sublayers.block import Block
from attribution.models.sublayers.mlp import Mlp
from attribution.models.sublayers.norm import Norm
from attribution.models.transformer import Transformer


def _attention(heads: Any, read: WeightReader, norm: Norm, scale: float, window: int | None) -> Attention:
    query, key, value, output = map(read.linear, (heads.q_proj, heads.k_proj, heads.v_proj, heads.out_proj))
    return Attention(norm, query, key, value, output, heads.num_heads, scale, window=window)


def adapt_opt(model: Any, read: WeightReader) -> Transformer:
    body = model.model.decoder

    def block(module: Any) -> Block:
        heads = module.self_attn
        first, second = map(read.layer_norm, (module.self_attn_layer_norm, module.final_layer_norm))
        mlp = Mlp(second, module.activation_fn, (read.linear(module.fc1),), read.linear(module.fc2))
        return Block(_attention(heads, read, first, heads.scaling, None), mlp)

    return Transformer(
        embedding=read.embedding(model),
        position_embedding=read.weights(body.embed_positions)[body.embed_positions.offset :],
        blocks=read.blocks(body.layers, block),
        final_norm=read.layer_norm(body.final_layer_norm),
        unembedding=read.unembedding(model),
    )


def adapt_gpt_neo(model: Any, read: WeightReader) -> Transformer:
    """It does not scale its scores."""
    body = model.transformer

    def block(module: Any) -> Block:
        window = model.config.window_size if module.attn.attention_type == "local" else None
        first, second = map(read.layer_norm, (module.ln_1, module.ln_2))
        mlp = Mlp(second, module.mlp.act, (read.linear(module.mlp.c_fc),), read.linear(module.mlp.c_proj))
        return Block(_attention(module.attn.attention, read, first, 1.0, window), mlp)

    return Transformer(
        embedding=read.embedding(model),
        position_embedding=read.weights(body.wpe),
        blocks=read.blocks(body.h, block),
        final_norm=read.layer_norm(body.ln_f),
        unembedding=read.unembedding(model),
    )
