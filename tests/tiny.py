"""Tiny random models. Their biases, uneven gains and sharp attention keep a wrong formula from passing."""

import os
from functools import partial

import numpy as np
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    Gemma2Config,
    Gemma3TextConfig,
    GPT2Config,
    GPTNeoXConfig,
    LlamaConfig,
    MistralConfig,
    Olmo2Config,
    Phi3Config,
    PreTrainedTokenizerFast,
    Qwen2Config,
    Qwen3Config,
)

from attribution import AttentionOnlyConfig
from dictionaries.sites import residual_sites

DEVICE = os.environ.get("QKTRACE_TEST_DEVICE", "cpu")  # which conftest.py sets from --device
PROMPT = "the cat saw a dog and the cat"
VOCABULARY = 300
N_LAYERS, N_HEADS, D_MODEL, CONTEXT = 3, 4, 32, 48
WIDTH, K = 64, 4
WRITE_NODES = 150
WINDOW = 6  # the prompt has 9 tokens
TRAINING = {"tokens": 1500, "width": WIDTH, "k": K, "context": 16, "precision": "float32"}
WITH_TOKEN_FEATURES = {**TRAINING, "k": K + 3, "token_features": True}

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
_WINDOWED = {**_LLAMA, "sliding_window": WINDOW}
_QWEN = {**_WINDOWED, "use_sliding_window": True}
_GEMMA = {
    **_WINDOWED,
    "head_dim": 12,
    "query_pre_attn_scalar": 5,
    "attn_logit_softcapping": 3.0,
    "pad_token_id": 0,
}
_ROPE = {"rope_theta": 100.0, "factor": 4.0}
GEMMA3 = {
    **_GEMMA,
    "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 30.0},
        "full_attention": {"rope_type": "linear", **_ROPE},
    },
}
_LLAMA3_ROPE = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 12}
CHAT_TEMPLATE = (
    "<s>{% for m in messages %}{% if m.role == 'tool' %}{{ raise_exception('no tools') }}{% endif %}"
    "[{{ m.role[0] }}]{{ m.content | trim }};{% endfor %}{% if add_generation_prompt %}[a]{% endif %}"
)
_GRANITE = {
    **_LLAMA,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.6,
    "attention_multiplier": 0.3,
    "logits_scaling": 2.0,
}
_EXPERTS = {"intermediate_size": 8, "num_local_experts": 5, "num_experts_per_tok": 2}
N_EXPERTS, EXPERT_WIDTH = 5, 8
_MORE = {
    "gemma": {**_LLAMA, "head_dim": 12, "pad_token_id": 0},
    "ministral": {**_WINDOWED, "head_dim": 8, "layer_types": GEMMA3["layer_types"]},
    "olmo3": {
        **_WINDOWED,
        "pad_token_id": 0,
        **{name: GEMMA3[name] for name in ("layer_types", "rope_parameters")},
    },
    "smollm3": {**_QWEN, "pad_token_id": 0, "no_rope_layer_interval": 2},
    "granite": {**_GRANITE, "attention_bias": True, "mlp_bias": True},
    "phi": _LLAMA,
    "gptj": {**_SHARED, "n_inner": 40, "rotary_dim": 4},
    "gpt_neo": {
        **_SHARED,
        "num_layers": N_LAYERS,
        "intermediate_size": 40,
        "window_size": WINDOW,
        "attention_types": [[["global", "local", "global"], 1]],
    },
    "opt": {**_SHARED, "ffn_dim": 40, "pad_token_id": None},
    "bloom": _SHARED,
    "granitemoe": _GRANITE | _EXPERTS,
    "mixtral": _WINDOWED | _EXPERTS,
    "qwen3_moe": {**_LLAMA, **_EXPERTS, "moe_intermediate_size": 8, "norm_topk_prob": True},
    "olmoe": {**_LLAMA, **_EXPERTS, "pad_token_id": 0},
    "gpt_oss": {
        **_WINDOWED,
        **_EXPERTS,
        "head_dim": 8,
        "swiglu_limit": 2.0,
        "rope_parameters": {"rope_type": "yarn", **_ROPE},
    },
}
OTHERS = list(_MORE)
MIXTURES = [family for family, options in _MORE.items() if "num_local_experts" in options]
# The oracles that reach inside a block know how these are laid out.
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
    "mistral": lambda: MistralConfig(
        **_WINDOWED, head_dim=10, rope_parameters={"rope_type": "llama3", **_ROPE, **_LLAMA3_ROPE}
    ),
    "qwen2": lambda: Qwen2Config(**_QWEN, max_window_layers=2),
    "qwen3": lambda: Qwen3Config(**_QWEN, max_window_layers=1, head_dim=12, attention_bias=True),
    "gemma2": lambda: Gemma2Config(**_GEMMA, final_logit_softcapping=4.0, attention_bias=True),
    "gemma3": lambda: Gemma3TextConfig(**GEMMA3),
    "olmo2": lambda: Olmo2Config(**_LLAMA, pad_token_id=0, attention_bias=True),
    "phi3": lambda: Phi3Config(
        **_WINDOWED,
        pad_token_id=0,
        original_max_position_embeddings=12,
        rope_parameters={
            "rope_type": "longrope",
            "rope_theta": 100.0,
            "partial_rotary_factor": 0.5,
            "short_factor": [1.0, 1.5],
            "long_factor": [2.0, 5.0],
        },
    ),
    "attention-only": lambda: AttentionOnlyConfig(**_SHARED, head_dim=8, rotary_dim=4),
}
EVERY = CONFIGS | {family: partial(AutoConfig.for_model, family, **own) for family, own in _MORE.items()}


def residual_reader(model, length):
    """Reads tokens piece by piece, and gives their x_1..x_L on the third axis."""
    sites = residual_sites(model.n_layers)
    reader = model.reader(length, sites)
    return lambda tokens: torch.stack(list(map(reader(tokens).get, sites)), dim=2)


def on_host(vectors):
    """A run's components are on the model's device, and the oracles' on the CPU."""
    return {name: vector.cpu() for name, vector in vectors.items()}


def tokenizer(adds_bos=True):
    """Byte-level, like GPT-2's. Each word of the prompt is one token. It adds BOS as Llama's does."""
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
    if adds_bos:
        inner.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    return PreTrainedTokenizerFast(
        tokenizer_object=inner, bos_token="<s>", eos_token="<s>", chat_template=CHAT_TEMPLATE
    )


def encode(text):
    """The text's own tokens, with no BOS."""
    return tokenizer(adds_bos=False).encode(text)


@torch.no_grad()
def model(family, seed=0):
    torch.manual_seed(seed)
    result = AutoModelForCausalLM.from_config(EVERY[family]()).eval()
    for name, parameter in result.named_parameters():
        if parameter.ndim > 1:
            parameter.normal_(std=0.25)
        elif name.endswith("bias"):
            parameter.normal_(std=0.3)
        else:
            parameter.uniform_(0.5, 1.5).sub_(int(family.startswith("gemma")))  # which stores its gain less 1
    return result


@torch.no_grad()
def lasting_model():
    """Its weights never change with a library's version, because numpy's legacy generator is frozen."""
    config = GPT2Config(
        vocab_size=VOCABULARY,
        n_positions=CONTEXT,
        n_embd=8,
        n_layer=2,
        n_head=2,
        bos_token_id=0,
        eos_token_id=0,
    )
    result, generator = AutoModelForCausalLM.from_config(config).eval(), np.random.RandomState(0)
    for _, parameter in sorted(result.named_parameters()):
        parameter.copy_(torch.from_numpy(generator.normal(0, 0.5, parameter.shape)))
    return result
