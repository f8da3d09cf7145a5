"""GPT-2: learned positions, LayerNorm, sequential blocks."""

from typing import Any

from attribution.models.layers import Attention, Block, Linear, Mlp
from attribution.models.modules import Reader
from attribution.models.transformer import Transformer


def adapt(model: Any, read: Reader) -> Transformer:
    body = model.transformer

    def conv1d(module: Any) -> Linear:
        """GPT-2's Conv1D is a linear map whose weight is already d_in x d_out."""
        return Linear(read.weights(module), read.weights(module, "bias"))

    def block(module: Any) -> Block:
        heads, fused = module.attn, conv1d(module.attn.c_attn)
        query, key, value = map(Linear, fused.weight.chunk(3, dim=1), fused.bias.chunk(3))
        return Block(
            attention_norm=read.layer_norm(module.ln_1),
            attention=Attention(
                query,
                key,
                value,
                conv1d(heads.c_proj),
                heads.num_heads,
                heads.scaling,
                fused=lambda x: fused(x).chunk(3, dim=-1),
            ),
            mlp_norm=read.layer_norm(module.ln_2),
            mlp=Mlp((conv1d(module.mlp.c_fc),), module.mlp.act, conv1d(module.mlp.c_proj)),
        )

    return Transformer(
        embedding=read.embedding(model),
        position_embedding=read.weights(body.wpe),
        blocks=read.blocks(body.h, block),
        final_norm=read.layer_norm(body.ln_f),
        unembedding=read.unembedding(model),
    )
