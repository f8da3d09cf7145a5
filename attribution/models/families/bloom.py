"""BLOOM: a LayerNorm on the embeddings, and no positions but ALiBi's bias on the scores."""

from dataclasses import replace
from typing import Any

import torch
from transformers.models.bloom.modeling_bloom import bloom_gelu_forward

from attribution.models.families.gpt_neox import fused_by_head
from attribution.models.families.reader import WeightReader
from attribution.models.sublayers.block import Block
from attribution.models.sublayers.mlp import Mlp
from attribution.models.transformer import Transformer


def adapt(model: Any, read: WeightReader) -> Transformer:
    """The model adds `slope * key`. That less `slope * query` gives the same attention, and stays small."""
    body = model.transformer
    final_norm = read.layer_norm(body.ln_f)
    two_tokens = torch.ones(1, 2, device=read.device)
    slopes = body.build_alibi_tensor(two_tokens, body.num_heads, final_norm.weight.dtype)[:, 0, 1]

    def block(module: Any) -> Block:
        heads, mlp = module.self_attention, module.mlp
        first, second = map(read.layer_norm, (module.input_layernorm, module.post_attention_layernorm))
        attention = fused_by_head(heads, read, first, heads.num_heads, heads.inv_norm_factor)
        up, down = map(read.linear, (mlp.dense_h_to_4h, mlp.dense_4h_to_h))
        return Block(replace(attention, slopes=slopes), Mlp(second, bloom_gelu_forward, (up,), down))

    embedding = replace(read.embedding(model), norm=read.layer_norm(body.word_embeddings_layernorm))
    return Transformer(embedding, None, read.blocks(body.h, block), final_norm, read.unembedding(model))
