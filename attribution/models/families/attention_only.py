"""A small attention-only transformer, as a transformers model and its adapter. Importing this registers it.

Positions are rotary, and so are not in the residual: a head cannot do induction by arithmetic on them.
"""

from functools import lru_cache
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutput
from transformers.models.llama.modeling_llama import rotate_half

from attribution.models.families.reader import WeightReader
from attribution.models.sublayers.attention import Attention
from attribution.models.sublayers.block import Block
from attribution.models.sublayers.linear import Linear
from attribution.models.sublayers.mlp import Mlp
from attribution.models.sublayers.rotation import Rotation
from attribution.models.transformer import BlockShape, Transformer


class AttentionOnlyConfig(PreTrainedConfig):
    """Give it to `AutoModelForCausalLM.from_config`. Its sizes are `vocab_size`, `hidden_size`,
    `num_hidden_layers`, `num_attention_heads`, `head_dim`, `rotary_dim` and `max_position_embeddings`.
    """

    model_type = "qktrace_attention_only"

    def __init__(
        self,
        vocab_size: int = 256,
        hidden_size: int = 64,
        num_hidden_layers: int = 2,
        num_attention_heads: int = 4,
        head_dim: int = 16,
        rotary_dim: int = 8,  # the coordinates of a head that turn
        rotary_base: float = 100.0,
        max_position_embeddings: int = 128,
        bos_token_id: int = 0,
        **others: Any,
    ) -> None:
        if num_hidden_layers < 0 or rotary_dim % 2 or not 0 <= rotary_dim <= head_dim:
            raise ValueError("give zero or more layers, and an even rotary_dim from 0 to head_dim")
        super().__init__(**others)
        self.vocab_size = vocab_size
        self.hidden_size = hidden_size
        self.num_hidden_layers = num_hidden_layers
        self.num_attention_heads = num_attention_heads
        self.head_dim = head_dim
        self.rotary_dim = rotary_dim
        self.rotary_base = rotary_base
        self.max_position_embeddings = max_position_embeddings
        self.bos_token_id = bos_token_id

    def rotation(self, length: int) -> Rotation:
        exponents = torch.arange(0, self.rotary_dim, 2, device="cpu") / self.rotary_dim
        angles = torch.arange(length, device="cpu")[:, None] * (self.rotary_base**-exponents).repeat(2)
        return Rotation(angles.cos(), angles.sin(), rotate_half)


class PlainAttention(nn.Module):
    def __init__(self, config: AttentionOnlyConfig) -> None:
        super().__init__()
        self.config = config
        d_heads = config.num_attention_heads * config.head_dim
        self.query, self.key, self.value = (
            nn.Linear(config.hidden_size, d_heads, bias=False) for _ in range(3)
        )
        self.output = nn.Linear(d_heads, config.hidden_size, bias=False)

    def forward(self, x: Float[Tensor, "batch n d_model"]) -> tuple[Tensor, Float[Tensor, "batch head n n"]]:
        n = x.shape[1]
        d_head = self.config.head_dim
        query, key, value = (
            projection(x).unflatten(-1, (-1, d_head)) for projection in (self.query, self.key, self.value)
        )
        query, key = (self.config.rotation(n)(side, torch.arange(n)).transpose(1, 2) for side in (query, key))
        future = torch.ones(n, n, dtype=torch.bool, device=x.device).triu(1)
        pattern = (query @ key.mT * d_head**-0.5).masked_fill(future, -torch.inf).softmax(-1)
        return self.output((pattern @ value.transpose(1, 2)).transpose(1, 2).flatten(-2)), pattern


class AttentionBlock(nn.Module):
    def __init__(self, config: AttentionOnlyConfig) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(config.hidden_size)
        self.attention = PlainAttention(config)

    def forward(self, x: Float[Tensor, "batch n d_model"]) -> Float[Tensor, "batch n d_model"]:
        return x + self.attention(self.norm(x))[0]


class AttentionOnlyModel(PreTrainedModel):
    config_class = AttentionOnlyConfig
    _no_split_modules = ("AttentionBlock",)

    def __init__(self, config: AttentionOnlyConfig) -> None:
        super().__init__(config)
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.blocks = nn.ModuleList(AttentionBlock(config) for _ in range(config.num_hidden_layers))
        self.final_norm = nn.LayerNorm(config.hidden_size)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()

    def forward(
        self,
        input_ids: Int[Tensor, "batch n"],
        attention_mask: Int[Tensor, "batch n"] | None = None,
        logits_to_keep: Tensor | list[int] | None = None,
        use_cache: bool = False,
    ) -> CausalLMOutput:
        """It keeps no cache."""
        if attention_mask is not None and (attention_mask.diff() > 0).any():
            raise ValueError("the model cannot skip padding before a token: pad on the right")
        x = self.embed_tokens(input_ids)
        for block in self.blocks:
            x = block(x)
        return CausalLMOutput(
            logits=self.lm_head(self.final_norm(x if logits_to_keep is None else x[:, logits_to_keep]))
        )


def adapt(model: AttentionOnlyModel, read: WeightReader) -> Transformer:
    """To the engine each block has an MLP with no neurons."""
    n_heads, d_head = model.config.num_attention_heads, model.config.head_dim
    on_cpu = lru_cache(1)(torch.inference_mode(False)(model.config.rotation))

    def rotation(length: int) -> Rotation:
        return on_cpu(length).to(read.device)

    def block(module: Any) -> Block:
        heads = module.attention
        norm = read.layer_norm(module.norm)
        query, key, value, output = map(read.linear, (heads.query, heads.key, heads.value, heads.output))
        attention = Attention(norm, query, key, value, output, n_heads, d_head**-0.5, rotation)
        empty = norm.weight.new_zeros(output.d_out, 0)
        mlp = Mlp(norm, torch.relu, (Linear(empty, empty[0]),), Linear(empty.T, torch.zeros_like(norm.bias)))
        return Block(attention, mlp, parallel=True)

    blocks = read.blocks(list(model.blocks), block, BlockShape(n_heads, d_head, n_neurons=0, parallel=True))
    return read.transformer(model, blocks, read.layer_norm(model.final_norm))


AutoConfig.register(AttentionOnlyConfig.model_type, AttentionOnlyConfig, exist_ok=True)
AutoModelForCausalLM.register(AttentionOnlyConfig, AttentionOnlyModel, exist_ok=True)
