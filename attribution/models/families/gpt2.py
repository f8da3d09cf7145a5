"""GPT-2 and its relatives OPT and GPT-Neo: learned positions, LayerNorm, sequential blocks."""

from dataclasses import replace
from typing import Any

from transformers.activations import GELUTanh, NewGELUActivation

from attribution.models.families.reader import WeightReader
from attribution.models.sublayers.attention import Attention
from attribution.models.sublayers.block import Block
from attribution.models.transformer import Transformer


def adapt(model: Any, read: WeightReader) -> Transformer:
    body = model.transformer

    def block(module: Any) -> Block:
        heads, mlp = module.attn, module.mlp
        fused = read.linear(heads.c_attn)
        query, key, value = fused.split([heads.embed_dim] * 3)
        attention = Attention(
            norm=read.layer_norm(module.ln_1),
            query=query,
            key=key,
            value=value,
            output=read.linear(heads.c_proj),
            n_heads=heads.num_heads,
            scale=heads.scaling,
            fused=lambda x: fused(x).chunk(3, dim=-1),
        )
        # The two are one function, which the first computes in one step and the second in eight.
        activation = GELUTanh() if isinstance(mlp.act, NewGELUActivation) else mlp.act
        return Block(attention, read.mlp(module.ln_2, mlp.c_fc, activation, mlp.c_proj))

    blocks = read.blocks(body.h, block)
    return read.transformer(model, blocks, read.layer_norm(body.ln_f), read.weights(body.wpe))


def adapt_opt(model: Any, read: WeightReader) -> Transformer:
    body = model.model.decoder

    def block(module: Any) -> Block:
        heads = module.self_attn
        return Block(
            read.attention(module.self_attn_layer_norm, heads, heads.out_proj, heads.scaling),
            read.mlp(module.final_layer_norm, module.fc1, module.activation_fn, module.fc2),
        )

    blocks = read.blocks(body.layers, block)
    positions = read.weights(body.embed_positions)[body.embed_positions.offset :]
    return read.transformer(model, blocks, read.layer_norm(body.final_layer_norm), positions)


def adapt_neo(model: Any, read: WeightReader) -> Transformer:
    body = model.transformer

    def block(module: Any) -> Block:
        heads, mlp = module.attn.attention, module.mlp
        window = model.config.window_size if module.attn.attention_type == "local" else None
        attention = replace(read.attention(module.ln_1, heads, heads.out_proj, scale=1.0), window=window)
        return Block(attention, read.mlp(module.ln_2, mlp.c_fc, mlp.act, mlp.c_proj))

    blocks = read.blocks(body.h, block)
    return read.transformer(model, blocks, read.layer_norm(body.ln_f), read.weights(body.wpe))
