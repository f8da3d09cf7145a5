"""The attention-only family. To the engine each block has an MLP with no neurons."""

from functools import lru_cache
from typing import Any

import torch

from attribution.models.families.attention_only_model import AttentionOnlyModel
from attribution.models.families.reader import WeightReader
from attribution.models.sublayers.attention import Attention
from attribution.models.sublayers.block import Block
from attribution.models.sublayers.linear import Linear
from attribution.models.sublayers.mlp import Mlp
from attribution.models.transformer import BlockShape, Transformer


def adapt(model: AttentionOnlyModel, read: WeightReader) -> Transformer:
    config = model.config
    on_cpu = lru_cache(1)(torch.inference_mode(False)(config.rotation))

    def block(module: Any) -> Block:
        heads = module.attention
        norm = read.layer_norm(module.norm)
        query, key, value, output = map(read.linear, (heads.query, heads.key, heads.value, heads.output))
        attention = Attention(
            norm,
            query,
            key,
            value,
            output,
            n_heads=config.num_attention_heads,
            scale=config.head_dim**-0.5,
            rotation=lambda n: on_cpu(n).to(read.device),
        )
        empty = norm.weight.new_zeros(config.hidden_size, 0)
        mlp = Mlp(norm, torch.relu, (Linear(empty, empty[0]),), Linear(empty.T, torch.zeros_like(norm.bias)))
        return Block(attention, mlp, parallel=True)

    if_none = BlockShape(config.num_attention_heads, config.head_dim, n_neurons=0, parallel=True)
    return Transformer(
        embedding=read.embedding(model),
        position_embedding=None,
        blocks=read.blocks(list(model.blocks), block, if_none),
        final_norm=read.layer_norm(model.final_norm),
        unembedding=read.unembedding(model),
    )
