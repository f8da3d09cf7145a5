"""LayerNorm with no learned positions: GPT-NeoX (Pythia), Phi, GPT-J and BLOOM.

The first three rotate a part of each head, and usually have attention and the MLP side by side.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from transformers.models.bloom.modeling_bloom import bloom_gelu_forward
from transformers.models.gpt_neox.modeling_gpt_neox import rotate_half

from attribution.models.families.reader import WeightReader
from attribution.models.sublayers.attention import Attention
from attribution.models.sublayers.block import Block
from attribution.models.sublayers.linear import Linear
from attribution.models.transformer import Transformer


def _fused_by_head(norm: Any, heads: Any, read: WeightReader, n_heads: int, scale: float) -> Attention:
    """Its one projection runs head by head: query, key and value of head 0, then those of head 1."""

    def apart(projected: Tensor) -> list[Tensor]:
        return [part.flatten(-2) for part in projected.unflatten(-1, (n_heads, 3, -1)).unbind(-2)]

    fused, output = map(read.linear, (heads.query_key_value, heads.dense))
    query, key, value = map(Linear, apart(fused.stored), apart(fused.bias))
    plain = Attention(read.layer_norm(norm), query, key, value, output, n_heads, scale)
    return replace(plain, fused=lambda x: apart(fused(x)))


def adapt(model: Any, read: WeightReader) -> Transformer:
    body = model.gpt_neox
    n_heads = model.config.num_attention_heads
    rotation = read.rotary(body.rotary_emb, rotate_half)

    def block(module: Any) -> Block:
        heads, mlp = module.attention, module.mlp
        attention = _fused_by_head(module.input_layernorm, heads, read, n_heads, heads.scaling)
        second = read.mlp(module.post_attention_layernorm, mlp.dense_h_to_4h, mlp.act, mlp.dense_4h_to_h)
        return Block(replace(attention, rotation=rotation), second, module.use_parallel_residual)

    return read.transformer(model, read.blocks(body.layers, block), read.layer_norm(body.final_layer_norm))


def adapt_phi(model: Any, read: WeightReader) -> Transformer:
    body = model.model
    rotation = read.rotary(body.rotary_emb, rotate_half)

    def block(module: Any) -> Block:
        norm, heads, mlp = module.input_layernorm, module.self_attn, module.mlp
        attention = replace(read.attention(norm, heads, heads.dense, heads.scaling), rotation=rotation)
        return Block(attention, read.mlp(norm, mlp.fc1, mlp.activation_fn, mlp.fc2), parallel=True)

    return read.transformer(model, read.blocks(body.layers, block), read.layer_norm(body.final_layernorm))


def adapt_gptj(model: Any, read: WeightReader) -> Transformer:
    body = model.transformer

    def angles(like: Tensor, positions: Tensor) -> list[Tensor]:
        """Every block holds the same table, of the sines and then the cosines."""
        table = body.h[0].attn.embed_positions.to(like)
        return [half.repeat_interleave(2, dim=-1) for half in reversed(table[positions].chunk(2, dim=-1))]

    def turn_neighbours(x: Tensor) -> Tensor:
        """It pairs each even coordinate with the next. Its own function takes only four axes."""
        return torch.stack([-x[..., 1::2], x[..., ::2]], dim=-1).flatten(-2)

    rotation = read.rotary(angles, turn_neighbours)

    def block(module: Any) -> Block:
        heads, mlp = module.attn, module.mlp
        attention = read.attention(module.ln_1, heads, heads.out_proj, 1 / heads.scale_attn)
        second = read.mlp(module.ln_1, mlp.fc_in, mlp.act, mlp.fc_out)
        return Block(replace(attention, rotation=rotation), second, parallel=True)

    return read.transformer(model, read.blocks(body.h, block), read.layer_norm(body.ln_f))


def adapt_bloom(model: Any, read: WeightReader) -> Transformer:
    """Its ALiBi adds `slope * key`. That less `slope * query` gives the same attention, and stays small."""
    body = model.transformer
    final_norm = read.layer_norm(body.ln_f)
    two_tokens = torch.ones(1, 2, device=read.device)
    slopes = body.build_alibi_tensor(two_tokens, body.num_heads, final_norm.weight.dtype)[:, 0, 1]

    def block(module: Any) -> Block:
        heads, up, down = module.self_attention, module.mlp.dense_h_to_4h, module.mlp.dense_4h_to_h
        plain = _fused_by_head(module.input_layernorm, heads, read, heads.num_heads, heads.inv_norm_factor)
        mlp = read.mlp(module.post_attention_layernorm, up, bloom_gelu_forward, down)
        return Block(replace(plain, slopes=slopes), mlp)

    found = read.transformer(model, read.blocks(body.h, block), final_norm)
    embedding = replace(found.embedding, norm=read.layer_norm(body.word_embeddings_layernorm))
    return replace(found, embedding=embedding)
