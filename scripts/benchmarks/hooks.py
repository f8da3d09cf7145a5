"""Patching and attention by plain hooks on a Hugging Face model. It shares no code with qktrace."""

import random
from collections.abc import Container, Sequence
from functools import cached_property
from typing import Any

import torch
from platformdirs import user_cache_path
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer
from xxhash import xxh3_64_hexdigest

_OUTPUTS = ("attn.c_proj", "attention.dense", "self_attn.o_proj")  # `W_O`, in GPT-2, GPT-NeoX and Llama
_COMMON = 500


def _shape(text: str) -> tuple[bool, ...]:
    first = text.strip()[:1]
    return text.startswith(" "), first.isupper(), first.islower(), first.isdigit(), not first, text.isascii()


def _stem(text: str) -> str:
    return text.strip().lower()[:4] or text


class Hooked:
    def __init__(self, name: str) -> None:
        self.model = AutoModelForCausalLM.from_pretrained(
            name, dtype=torch.float32, attn_implementation="eager"
        )
        self.outputs = [module for path, module in self.model.named_modules() if path.endswith(_OUTPUTS)]
        self.n_heads = self.model.config.num_attention_heads

    @torch.no_grad()
    def logits(self, token_ids: Sequence[int]) -> Tensor:
        return self.model(torch.tensor([token_ids]), use_cache=False, logits_to_keep=1).logits[:, -1]

    def log_odds(self, token_ids: Sequence[int], token: int) -> Tensor:
        logits = self.logits(token_ids)
        return logits[:, token] - logits.index_fill(1, torch.tensor(token), -torch.inf).logsumexp(1)

    @torch.no_grad()
    def attention(self, prompts: Sequence[Sequence[int]]) -> Tensor:
        """Prompt x layer x head x query x key."""
        output = self.model.base_model(torch.tensor(prompts), use_cache=False, output_attentions=True)
        return torch.stack(output.attentions, dim=1)

    @cached_property
    def texts(self) -> list[str]:
        tokenizer = AutoTokenizer.from_pretrained(self.model.name_or_path)
        return [tokenizer.decode([token]) for token in range(len(tokenizer))]

    @cached_property
    def _directions(self) -> Tensor:
        rows = self.model.get_output_embeddings().weight.detach()[: len(self.texts)]
        return torch.nn.functional.normalize(rows - rows.mean(0), dim=1)

    def substitutes(self, token: int, used: Container[int], draw: random.Random) -> tuple[int, int]:
        """The nearest unused token of its shape with another stem, and a common word that is far from it."""
        text = self.texts[token]
        by_nearness = (self._directions @ self._directions[token]).argsort(descending=True).tolist()
        others = [t for t in by_nearness if t not in used and _stem(self.texts[t]) != _stem(text)]
        like = next((t for t in others if _shape(self.texts[t]) == _shape(text)), others[0])
        wanted = _shape(text if text.strip().isalpha() else " " * text.startswith(" ") + "a")
        far = sorted(t for t in others[len(others) // 10 :] if _shape(self.texts[t]) == wanted)
        return like, draw.choice(far[:_COMMON])

    def head_effects(self, prompt: Sequence[int], twin: Sequence[int], token: int) -> Tensor:
        """Layer x head: how far the token's log-odds fall when that head has its output on the twin."""
        donors: list[Tensor] = []
        hooks = [
            m.register_forward_pre_hook(lambda _, inputs: donors.append(inputs[0])) for m in self.outputs
        ]
        self.logits(twin)
        for hook in hooks:
            hook.remove()
        own = torch.eye(self.n_heads, dtype=torch.bool).repeat_interleave(
            donors[0].shape[-1] // self.n_heads, 1
        )
        patched = []
        for module, donor in zip(self.outputs, donors, strict=True):
            # From this layer on, the one prompt is a batch with a row for each head.
            def patch(_: Any, inputs: tuple[Tensor], donor: Tensor = donor) -> Tensor:
                return donor.where(own[:, None], inputs[0])

            with module.register_forward_pre_hook(patch):
                patched.append(self.log_odds(prompt, token))
        return self.log_odds(prompt, token) - torch.stack(patched)

    def kept_head_effects(self, prompt: Sequence[int], twin: Sequence[int], token: int) -> Tensor:
        """The same, kept in the user's cache folder, since it takes a run for every head."""
        key = xxh3_64_hexdigest(repr((self.model.name_or_path, prompt, twin, token)).encode())
        path = user_cache_path("qktrace") / "benchmark" / "patched-heads" / f"{key}.pt"
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            torch.save(self.head_effects(prompt, twin, token), path)
        return torch.load(path)
