"""The attention-only family. To the engine each block has an MLP with no neurons."""

from functools import lru_cache
from typing import Any

import torch

from attribution.models.attention_only_model import AttentionOnlyModel
from attribution.models.layers import Attention, Block, Linear, Mlp
from attribution.models.modules import Reader
from attribution.models.transformer import BlockSizes, Transformer


def adapt(model: AttentionOnlyModel, read: Reader) -> Transformer:
    config = model.config
    on_cpu = lru_cache(1)(torch.inference_mode(False)(config.rotation))

    def block(module: Any) -> Block:
        heads, norm = module.attention, read.layer_norm(module.norm)
        query, key, value, output = map(read.linear, (heads.query, heads.key, heads.value, heads.output))
        attention = Attention(
            query,
            key,
            value,
            output,
            config.num_attention_heads,
            config.head_dim**-0.5,
            lambda n: on_cpu(n).to(read.device),
        )
        none = norm.weight.new_zeros(config.hidden_size, 0)
        mlp = Mlp((Linear(none, none[0]),), torch.relu, Linear(none.T, torch.zeros_like(norm.bias)))
        return Block(norm, attention, norm, mlp, parallel=True)

    return Transformer(
        embedding=read.embedding(model),
        position_embedding=None,
        blocks=read.blocks(
            list(model.blocks), block, BlockSizes(config.num_attention_heads, config.head_dim, 0, 0)
        ),
        final_norm=read.layer_norm(model.final_norm),
        unembedding=read.unembedding(model),
    )
