"""Llama (SmolLM2): rotary, RMSNorm, grouped queries, a gated MLP."""

from typing import Any

from transformers.models.llama.modeling_llama import rotate_half

from attribution.models.layers import Attention, Block, Mlp, Transformer
from attribution.models.modules import linear, rms_norm, rotary, weights


def adapt(model: Any) -> Transformer:
    body = model.model
    return Transformer(
        token_embedding=weights(body.embed_tokens.weight),
        position_embedding=None,
        rotation=rotary(body.rotary_emb, rotate_half, model.device),
        blocks=tuple(_block(block, model.config.num_attention_heads) for block in body.layers),
        final_norm=rms_norm(body.norm),
        unembedding=linear(model.get_output_embeddings()),
    )


def _block(block: Any, n_heads: int) -> Block:
    heads, mlp = block.self_attn, block.mlp
    query, key, value, output = map(linear, (heads.q_proj, heads.k_proj, heads.v_proj, heads.o_proj))
    return Block(
        attention_norm=rms_norm(block.input_layernorm),
        attention=Attention(query, key, value, output, n_heads, heads.scaling),
        mlp_norm=rms_norm(block.post_attention_layernorm),
        mlp=Mlp((linear(mlp.gate_proj), linear(mlp.up_proj)), mlp.act_fn, linear(mlp.down_proj)),
        parallel=False,
    )
