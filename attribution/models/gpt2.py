"""GPT-2: learned positions, LayerNorm, sequential blocks."""

from typing import Any

from attribution.models.layers import Attention, Block, Linear, Mlp, Transformer, no_rotation
from attribution.models.modules import layer_norm, linear, weights


def adapt(model: Any) -> Transformer:
    body = model.transformer
    return Transformer(
        token_embedding=weights(body.wte.weight),
        position_embedding=weights(body.wpe.weight),
        rotation=no_rotation,
        blocks=tuple(_block(block) for block in body.h),
        final_norm=layer_norm(body.ln_f),
        unembedding=linear(model.get_output_embeddings()),
    )


def _conv1d(module: Any) -> Linear:
    """GPT-2's Conv1D is a linear map whose weight is already d_in x d_out."""
    return Linear(weights(module.weight), weights(module.bias))


def _block(block: Any) -> Block:
    attention, fused = block.attn, _conv1d(block.attn.c_attn)
    query, key, value = map(Linear, fused.weight.chunk(3, dim=1), fused.bias.chunk(3))
    return Block(
        attention_norm=layer_norm(block.ln_1),
        attention=Attention(
            query, key, value, _conv1d(attention.c_proj), attention.num_heads, attention.scaling
        ),
        mlp_norm=layer_norm(block.ln_2),
        mlp=Mlp((_conv1d(block.mlp.c_fc),), block.mlp.act, _conv1d(block.mlp.c_proj)),
        parallel=False,
    )
