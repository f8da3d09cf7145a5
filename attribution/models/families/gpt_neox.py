"""GPT-NeoX (Pythia): partial rotary, LayerNorm, and usually attention and MLP side by side."""

from dataclasses import replace
from typing import Any

from torch import Tensor
from transformers.models.gpt_neox.modeling_gpt_neox import rotate_half

from attribution.models.families.reader import WeightReader
from attribution.models.sublayers.attention import Attention
from attribution.models.sublayers.block import Block
from attribution.models.sublayers.linear import Linear
from attribution.models.sublayers.mlp import Mlp
from attribution.models.sublayers.norm import Norm
from attribution.models.transformer import Transformer


def fused_by_head(heads: Any, read: WeightReader, norm: Norm, n_heads: int, scale: float) -> Attention:
    """Its one projection runs head by head: query, key and value of head 0, then those of head 1."""

    def apart(projected: Tensor) -> list[Tensor]:
        return [part.flatten(-2) for part in projected.unflatten(-1, (n_heads, 3, -1)).unbind(-2)]

    fused = read.linear(heads.query_key_value)
    query, key, value = map(Linear, apart(fused.stored), apart(fused.bias))
    output = read.linear(heads.dense)
    return Attention(norm, query, key, value, output, n_heads, scale, fused=lambda x: apart(fused(x)))


def adapt(model: Any, read: WeightReader) -> Transformer:
    body = model.gpt_neox
    n_heads = model.config.num_attention_heads
    rotation = read.rotary(body.rotary_emb, rotate_half)

    def block(module: Any) -> Block:
        heads = module.attention
        plain = fused_by_head(heads, read, read.layer_norm(module.input_layernorm), n_heads, heads.scaling)
        attention = replace(plain, rotation=rotation)
        mlp = Mlp(
            norm=read.layer_norm(module.post_attention_layernorm),
            inputs=(read.linear(module.mlp.dense_h_to_4h),),
            activation=module.mlp.act,
            down=read.linear(module.mlp.dense_4h_to_h),
        )
        return Block(attention, mlp, parallel=module.use_parallel_residual)

    return Transformer(
        embedding=read.embedding(model),
        position_embedding=None,
        blocks=read.blocks(body.layers, block),
        final_norm=read.layer_norm(body.final_layer_norm),
        unembedding=read.unembedding(model),
    )
