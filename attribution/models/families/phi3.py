"""Phi-3: Llama's block with fused projections, and perhaps a partial rotation and a sliding window."""

from typing import Any

from transformers.models.phi3.modeling_phi3 import rotate_half

from attribution.models.families.llama import rms_norm, with_blocks
from attribution.models.families.reader import WeightReader
from attribution.models.sublayers.attention import Attention
from attribution.models.sublayers.block import Block
from attribution.models.sublayers.mlp import Mlp
from attribution.models.transformer import Transformer


def adapt(model: Any, read: WeightReader) -> Transformer:
    config = model.config
    rotation = read.rotary(model.model.rotary_emb, rotate_half)

    def block(module: Any) -> Block:
        heads = module.self_attn
        fused = read.linear(heads.qkv_proj)
        counts = config.num_attention_heads, config.num_key_value_heads, config.num_key_value_heads
        widths = [count * heads.head_dim for count in counts]
        query, key, value = fused.split(widths)
        attention = Attention(
            norm=rms_norm(module.input_layernorm, read),
            query=query,
            key=key,
            value=value,
            output=read.linear(heads.o_proj),
            n_heads=config.num_attention_heads,
            scale=heads.scaling,
            rotation=rotation,
            fused=lambda x: fused(x).split(widths, dim=-1),
            window=config.sliding_window,
        )
        mlp = Mlp(
            norm=rms_norm(module.post_attention_layernorm, read),
            inputs=tuple(read.linear(module.mlp.gate_up_proj).split([config.intermediate_size] * 2)),
            activation=module.mlp.activation_fn,
            down=read.linear(module.mlp.down_proj),
        )
        return Block(attention, mlp)

    return with_blocks(model, read, block)
