"""GPT-NeoX (Pythia): partial rotary, LayerNorm, and usually attention and MLP side by side."""

from typing import Any

from torch import Tensor
from transformers.models.gpt_neox.modeling_gpt_neox import rotate_half

from attribution.models.layers import Attention, Block, Linear, Mlp
from attribution.models.modules import Reader
from attribution.models.transformer import Transformer


def adapt(model: Any, read: Reader) -> Transformer:
    body, n_heads = model.gpt_neox, model.config.num_attention_heads
    rotation = read.rotary(body.rotary_emb, rotate_half)

    def apart(projected: Tensor) -> list[Tensor]:
        """The fused projection runs head by head: query, key and value of head 0, then those of head 1."""
        return [part.flatten(-2) for part in projected.unflatten(-1, (n_heads, 3, -1)).unbind(-2)]

    def block(module: Any) -> Block:
        heads, mlp, fused = module.attention, module.mlp, read.linear(module.attention.query_key_value)
        query, key, value = map(Linear, apart(fused.weight), apart(fused.bias))
        output = read.linear(heads.dense)
        return Block(
            attention_norm=read.layer_norm(module.input_layernorm),
            attention=Attention(
                query, key, value, output, n_heads, heads.scaling, rotation, fused=lambda x: apart(fused(x))
            ),
            mlp_norm=read.layer_norm(module.post_attention_layernorm),
            mlp=Mlp((read.linear(mlp.dense_h_to_4h),), mlp.act, read.linear(mlp.dense_4h_to_h)),
            parallel=module.use_parallel_residual,
        )

    return Transformer(
        embedding=read.embedding(model),
        position_embedding=None,
        blocks=read.blocks(body.layers, block),
        final_norm=read.layer_norm(body.final_layer_norm),
        unembedding=read.unembedding(model),
    )
