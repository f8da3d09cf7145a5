"""Tiny random models. Their biases, uneven gains and sharp attention keep a wrong formula from passing."""

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoModelForCausalLM, GPT2Config, GPTNeoXConfig, LlamaConfig, PreTrainedTokenizerFast

PROMPT = "the cat saw a dog and the cat"
VOCABULARY = 300
N_LAYERS, N_HEADS, D_MODEL, CONTEXT = 3, 4, 32, 48
WIDTH, K = 64, 4
TRAINING = {"tokens": 1500, "width": WIDTH, "k": K, "context": 16}

_SHARED = {
    "vocab_size": VOCABULARY,
    "hidden_size": D_MODEL,
    "num_hidden_layers": N_LAYERS,
    "num_attention_heads": N_HEADS,
    "max_position_embeddings": CONTEXT,
    "bos_token_id": 0,
    "eos_token_id": 0,
}
_NEOX = {**_SHARED, "intermediate_size": 40, "rotary_pct": 0.5}
_LLAMA = {**_SHARED, "intermediate_size": 40, "num_key_value_heads": 2}
CONFIGS = {
    "gpt2": lambda: GPT2Config(**_SHARED, n_inner=40, scale_attn_by_inverse_layer_idx=True),
    "neox": lambda: GPTNeoXConfig(**_NEOX),
    "neox-sequential": lambda: GPTNeoXConfig(**_NEOX, use_parallel_residual=False, attention_bias=False),
    "llama": lambda: LlamaConfig(**_LLAMA),
    "llama-biased": lambda: LlamaConfig(
        **_LLAMA,
        head_dim=6,
        attention_bias=True,
        mlp_bias=True,
        rope_parameters={"rope_type": "yarn", "factor": 2.0, "rope_theta": 100.0},
    ),
}


def tokenizer():
    """Byte-level, like GPT-2's. Each word of the prompt is one token."""
    inner = Tokenizer(models.BPE())
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=["<s>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    inner.train_from_iterator([PROMPT], trainer)
    return PreTrainedTokenizerFast(tokenizer_object=inner, bos_token="<s>", eos_token="<s>")


@torch.no_grad()
def model(family, seed=0):
    torch.manual_seed(seed)
    result = AutoModelForCausalLM.from_config(CONFIGS[family]()).eval()
    for name, parameter in result.named_parameters():
        if parameter.ndim == 2:
            parameter.normal_(std=0.25)
        elif name.endswith("bias"):
            parameter.normal_(std=0.3)
        else:
            parameter.uniform_(0.5, 1.5)
    return result
