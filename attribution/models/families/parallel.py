"""Phi and GPT-J: attention and the MLP side by side behind one LayerNorm, with partial rotary."""

from typing import Any

import torch
from torch import Tensor
from transformers.models.phi.modeling_phi import rotate_half

from attribution.models.families.reader import WeightReader
from attribution.models.sublayers.attention import Attention
from attribution.models.sublayers.block import Block
from attribution.models.sublayers.mlp import Mlp
from attribution.models.transformer import Transformer


def adapt_phi(model: Any, read: WeightReader) -> Transformer:
    body = model.model
    rotation = read.rotary(body.rotary_emb, rotate_half)

    def block(module: Any) -> Block:
        heads, mlp = module.self_attn, module.mlp
        norm = read.layer_norm(module.input_layernorm)
        query, key, value, output = map(read.linear, (heads.q_proj, heads.k_proj, heads.v_proj, heads.dense))
        n_heads = model.config.num_attention_heads
        return Block(
            Attention(norm, query, key, value, output, n_heads, heads.scaling, rotation),
            Mlp(norm, mlp.activation_fn, (read.linear(mlp.fc1),), read.linear(mlp.fc2)),
            parallel=True,
        )

    blocks = read.blocks(body.layers, block)
    final_norm = read.layer_norm(body.final_layernorm)
    return Transformer(read.embedding(model), None, blocks, final_norm, read.unembedding(model))


def _turn_neighbours(x: Tensor) -> Tensor:
    """GPT-J pairs each even coordinate with the next. Its own function takes only four axes."""
    return torch.stack([-x[..., 1::2], x[..., ::2]], dim=-1).flatten(-2)


def adapt_gptj(model: Any, read: WeightReader) -> Transformer:
    body = model.transformer

    def angles(like: Tensor, positions: Tensor) -> list[Tensor]:
        """Every block holds the same table, of the sines and then the cosines."""
        table = body.h[0].attn.embed_positions.to(like)
        return [half.repeat_interleave(2, dim=-1) for half in reversed(table[positions].chunk(2, dim=-1))]

    rotation = read.rotary(angles, _turn_neighbours)

    def block(module: Any) -> Block:
        heads, mlp = module.attn, module.mlp
        norm = read.layer_norm(module.ln_1)
        query, key, value, output = map(
            read.linear, (heads.q_proj, heads.k_proj, heads.v_proj, heads.out_proj)
        )
        n_heads = heads.num_attention_heads
        return Block(
            Attention(norm, query, key, value, output, n_heads, 1 / heads.scale_attn, rotation),
            Mlp(norm, mlp.act, (read.linear(mlp.fc_in),), read.linear(mlp.fc_out)),
            parallel=True,
        )

    blocks = read.blocks(body.h, block)
    return Transformer(
        read.embedding(model), None, blocks, read.layer_norm(body.ln_f), read.unembedding(model)
    )
