"""GPT-NeoX (Pythia): partial rotary, LayerNorm, and usually attention and MLP side by side."""

from typing import Any

from torch import Tensor
from transformers.models.gpt_neox.modeling_gpt_neox import rotate_half

from attribution.models.layers import Attention, Block, Linear, Mlp, Transformer
from attribution.models.modules import layer_norm, linear, rotary, weights


def adapt(model: Any) -> Transformer:
    body = model.gpt_neox
    return Transformer(
        token_embedding=weights(body.embed_in.weight),
        position_embedding=None,
        rotation=rotary(body.rotary_emb, rotate_half, model.device),
        blocks=tuple(_block(block, model.config.num_attention_heads) for block in body.layers),
        final_norm=layer_norm(body.final_layer_norm),
        unembedding=linear(model.get_output_embeddings()),
    )


def _block(block: Any, n_heads: int) -> Block:
    attention, fused = block.attention, linear(block.attention.query_key_value)

    def apart(projected: Tensor) -> list[Tensor]:
        """The fused projection runs head by head: query, key and value of head 0, then those of head 1."""
        return [part.flatten(-2) for part in projected.unflatten(-1, (n_heads, 3, -1)).unbind(-2)]

    query, key, value = map(Linear, apart(fused.weight), apart(fused.bias))
    return Block(
        attention_norm=layer_norm(block.input_layernorm),
        attention=Attention(
            query, key, value, linear(attention.dense), n_heads, attention.scaling, lambda x: apart(fused(x))
        ),
        mlp_norm=layer_norm(block.post_attention_layernorm),
        mlp=Mlp((linear(block.mlp.dense_h_to_4h),), block.mlp.act, linear(block.mlp.dense_4h_to_h)),
        parallel=block.use_parallel_residual,
    )
