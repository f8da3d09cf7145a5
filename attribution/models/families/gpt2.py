"""GPT-2: learned positions, LayerNorm, sequential blocks."""

from typing import Any

from transformers.activations import GELUTanh, NewGELUActivation

from attribution.models.families.reader import WeightReader
from attribution.models.sublayers.attention import Attention
from attribution.models.sublayers.block import Block
from attribution.models.sublayers.linear import Linear
from attribution.models.sublayers.mlp import Mlp
from attribution.models.transformer import Transformer


def adapt(model: Any, read: WeightReader) -> Transformer:
    body = model.transformer

    def conv1d(module: Any) -> Linear:
        """GPT-2's Conv1D is a linear map whose weight is already d_in x d_out."""
        return Linear(read.matrix(module), read.weights(module, "bias"))

    def block(module: Any) -> Block:
        heads = module.attn
        fused = conv1d(heads.c_attn)
        query, key, value = fused.split([heads.embed_dim] * 3)
        attention = Attention(
            norm=read.layer_norm(module.ln_1),
            query=query,
            key=key,
            value=value,
            output=conv1d(heads.c_proj),
            n_heads=heads.num_heads,
            scale=heads.scaling,
            fused=lambda x: fused(x).chunk(3, dim=-1),
        )
        up = conv1d(module.mlp.c_fc)
        down = conv1d(module.mlp.c_proj)
        # The two are one function, which the first computes in one step and the second in eight.
        activation = GELUTanh() if isinstance(module.mlp.act, NewGELUActivation) else module.mlp.act
        return Block(attention, Mlp(read.layer_norm(module.ln_2), activation, (up,), down))

    return Transformer(
        embedding=read.embedding(model),
        position_embedding=read.weights(body.wpe),
        blocks=read.blocks(body.h, block),
        final_norm=read.layer_norm(body.ln_f),
        unembedding=read.unembedding(model),
    )
