"""Models with a real one's shape and random weights, for the benchmarks' `--shape`. Nothing is downloaded."""

import json
from pydoc_data.topics import topics
from typing import Any

import torch
from platformdirs import user_cache_path
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoModelForCausalLM, GPT2Config, LlamaConfig, PreTrainedTokenizerFast

from scripts.prompts import SALLY, indirect_object

SHAPES = {
    "gpt2-small": GPT2Config(dtype="float32", bos_token_id=0, eos_token_id=0),
    "llama-8b": LlamaConfig(
        dtype="bfloat16",
        vocab_size=128_256,
        hidden_size=4096,
        intermediate_size=14_336,
        num_hidden_layers=32,
        num_attention_heads=32,
        num_key_value_heads=8,
        bos_token_id=0,
        eos_token_id=0,
    ),
}
FOLDER = user_cache_path("qktrace") / "benchmark"


def prose() -> str:
    """Text that every machine has: the language reference that comes with Python."""
    return " ".join(" ".join(topics.values()).split())


def tokenizer_of(size: int) -> Any:
    """Each word of the benchmarks' prompts is one token, and numbered words make up the size."""
    inner = Tokenizer(models.BPE())
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=size, special_tokens=["<s>"], initial_alphabet=alphabet, show_progress=False
    )
    inner.train_from_iterator([prose(), SALLY, *(str(row["prompt"]) for row in indirect_object())], trainer)
    state = json.loads(inner.to_str())
    state["model"]["vocab"] |= {f"Ġw{i}": i for i in range(inner.get_vocab_size(), size)}
    filled = Tokenizer.from_str(json.dumps(state))
    return PreTrainedTokenizerFast(tokenizer_object=filled, bos_token="<s>", eos_token="<s>")


def saved(shape: str, device: str) -> str:
    """The model's folder, which is written once."""
    folder = FOLDER / f"random-{shape}"
    if not folder.exists():
        unfinished = folder.with_suffix(".partial")
        torch.manual_seed(0)
        with torch.device(device):
            AutoModelForCausalLM.from_config(SHAPES[shape]).save_pretrained(unfinished)
        tokenizer_of(SHAPES[shape].vocab_size).save_pretrained(unfinished)
        unfinished.rename(folder)
    return str(folder)
