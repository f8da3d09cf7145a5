"""A loaded model: its layers, its vocabulary and its identity."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import dropwhile
from typing import Any

import torch
import xxhash
from jaxtyping import Float, Int
from torch import Tensor

from attribution.inputs import limits
from attribution.inputs.arguments import one_row
from attribution.models.fingerprint import WeightHashes, engine_settings, sampled_fingerprints, short_hash
from attribution.models.guard import Watch, settings_of
from attribution.models.head_roles import behaviour_scores, roles
from attribution.models.runner import KVCache, Prefix, run
from attribution.models.sites import OF_HEADS, Splice, module_of, read_sites, written
from attribution.models.sublayers.norm import NO_NORM
from attribution.models.training_precision import in_bfloat16
from attribution.models.transformer import Transformer
from attribution.models.vocabulary import Vocabulary
from dictionaries.language_model import BranchReader, SiteReader
from dictionaries.sites import Site
from dictionaries.storage.manifest import Precision
from dictionaries.storage.user_cache import cache_path, read_cached, write_cached
from graphs.schema.names import Extent

# Text, token ids, what a tokenizer returned, or a chat's messages, each with a role and a content.
Prompt = str | Iterable[int] | Tensor | Mapping[str, Any] | Iterable[Mapping[str, str]]

# Their tokenizers add nothing, but their published dictionaries and circuits start with the separator.
_WITH_SEPARATOR = ("gpt2", "gpt_neox")
_CHARACTERS_A_TOKEN = 16  # a text of more than this for each position is measured by its start


@dataclass(frozen=True)
class Model:
    """Also what `dictionaries` trains on: it satisfies that package's `LanguageModel`."""

    name: str  # a hub name or an absolute path; empty for an object that was never saved
    revision: str  # its branch, tag or commit on the hub; empty for main
    hash_weights: Callable[[], WeightHashes]  # it runs once, when a hash is first needed
    watch: Watch
    module: Any  # our own copy of the transformers model, which only checks run
    transformer: Transformer
    vocabulary: Vocabulary
    context: int  # the most positions that the model takes
    forces_bos: bool | None = None  # every prompt starts with BOS, or none does

    @property
    def weights(self) -> tuple[str, ...]:
        return self.hash_weights().by_precision

    @property
    def fingerprint(self) -> str:
        return self.hash_weights().fingerprint

    @cached_property
    def sampled_fingerprints(self) -> tuple[str, str]:
        return sampled_fingerprints(self.transformer)

    @cached_property
    def identity(self) -> str:
        parts = self.weights, self.weights_dtype, settings_of(self.module), self.vocabulary.identity
        return xxhash.xxh3_128_hexdigest(repr(parts).encode())

    @cached_property
    def settings(self) -> dict[str, str]:
        """What a saved file knows the config and the tokenizer by. `identity` may change with a library."""
        found = engine_settings(self.transformer, self.module.config.get_text_config())
        return found | {"tokens": short_hash(self.vocabulary.pieces)}

    @property
    def signature(self) -> str:
        return short_hash([self.fingerprint, self.settings])

    @property
    def n_layers(self) -> int:
        return len(self.transformer.blocks)

    @property
    def n_heads(self) -> int:
        return self.transformer.blocks.shape.n_heads

    @property
    def n_neurons(self) -> int:
        return self.transformer.blocks.shape.n_neurons

    @property
    def n_experts(self) -> int:
        return self.transformer.blocks.shape.n_experts

    @property
    def d_model(self) -> int:
        return self.transformer.embedding.table.shape[1]

    @property
    def scales_writes(self) -> bool:
        return bool(self.n_layers) and self.transformer.blocks[0].attention.output.gain != 1

    @property
    def has_post_norms(self) -> bool:
        return bool(self.n_layers) and self.transformer.blocks[0].mlp.post_norm is not NO_NORM

    @property
    def centred(self) -> bool:
        return self.transformer.final_norm.centres

    @property
    def learned_positions(self) -> bool:
        return self.transformer.position_embedding is not None

    @property
    def device(self) -> torch.device:
        return self.transformer.final_norm.weight.device

    @property
    def weights_dtype(self) -> str:
        return str(self.module.dtype).removeprefix("torch.")

    @property
    def dtype(self) -> torch.dtype:
        """What the engine works in, which is never half precision."""
        return self.transformer.final_norm.weight.dtype

    @property
    def bos(self) -> int:
        return self.vocabulary.bos

    @property
    def n_tokens(self) -> int:
        return self.vocabulary.n_spelled

    @cached_property
    def head_roles(self) -> dict[str, list[str]]:
        """They take a pass of 260 tokens, and so are kept on disk."""
        path = cache_path("head-roles", self.identity, "with logits")
        if (scores := read_cached(path)) is None:
            scores = behaviour_scores(self.transformer, self.vocabulary, self.context, seed=0)
            write_cached(path, scores)
        return roles(scores)

    def n_visible(self, layer: int) -> int:
        """The most positions that a query of that block can see, its own included."""
        return min(self.context, self.transformer.blocks.windows[layer] or self.context)

    def extent(self, token_ids: Sequence[int] = ()) -> Extent:
        """Of the model and a prompt. With no prompt it checks the names of heads."""
        blocks = self.transformer.blocks
        sizes = self.n_layers, self.n_heads, len(token_ids)
        first = self.transformer.sink.first_position(token_ids)
        return Extent(self.name, *sizes, blocks.windows, blocks.shape.parallel, self.vocabulary.single, first)

    def spaced(self, text: str) -> str | None:
        """A word with a space before it, if that is one token."""
        return f" {text}" if text[:1].isalnum() and len(self.encode(f" {text}")) == 1 else None

    def encode(self, text: str) -> list[int]:
        return self.vocabulary.encode(text)

    def spelling(self, token: int) -> bytes:
        return self.vocabulary.bytes_of(token)

    def in_precision(self, precision: Precision) -> "Model":
        return self if precision == "float32" else replace(self, transformer=in_bfloat16(self.transformer))

    def reader(self, length: int, sites: Iterable[Site]) -> SiteReader:
        return partial(read_sites, self.transformer, KVCache(length), list(sites))

    def width(self, site: Site) -> int:
        if site.place in OF_HEADS:
            return self.n_heads * self.transformer.blocks.shape.d_head
        return self.n_heads if site.place == "pattern" else self.d_model

    def written(self, site: Site, directions: Float[Tensor, "n width"]) -> Float[Tensor, "n d_model"]:
        if site.is_residual:
            return directions
        return written(
            module_of(self.transformer.blocks[site.block], site.sublayer.kind), site.place, directions
        )

    def run_with(
        self, site: Site, value: Float[Tensor, "batch n-1 width"], x: Float[Tensor, "batch n d_model"]
    ) -> Float[Tensor, "batch n d_model"]:
        return run(
            self.transformer, x, [Splice(self.transformer, site, value)], first_layer=site.block
        ).output

    def branching(self, contexts: Int[Tensor, "context length"], n: int) -> BranchReader:
        start = contexts.shape[1]
        shared = run(
            self.transformer, contexts[:, None], record=lambda _, done: done.attention.heads, length=start + n
        )
        prefix = Prefix(start, shared.records.__getitem__)
        return lambda tokens: torch.stack(
            run(self.transformer, tokens, record=lambda _, done: done.output.mean(0), prefix=prefix).records,
            dim=2,
        )

    def embeddings(self, tokens: Int[Tensor, "n"]) -> Float[Tensor, "n d_model"]:
        return self.transformer.embedding(tokens)

    def unembeddings(self, tokens: Int[Tensor, "n"]) -> Float[Tensor, "n d_model"]:
        unembedding = self.transformer.unembedding
        return self.transformer.final_norm.transposed(unembedding.rows(tokens) - unembedding.mean_row)

    def logits(self, last: Float[Tensor, "... d_model"]) -> Float[Tensor, "... vocabulary"]:
        return self.transformer.logits(last)

    def logits_among(
        self, last: Float[Tensor, "n d_model"], tokens: Int[Tensor, "token"]
    ) -> Float[Tensor, "n token"]:
        unembedding = self.transformer.unembedding
        return self.transformer.final_norm(last) @ unembedding.rows(tokens).T + unembedding.bias[tokens]

    def direct_logits(self, directions: Float[Tensor, "n d_model"]) -> Float[Tensor, "n vocabulary"]:
        return self.transformer.unembedding.linear(self.transformer.final_norm.linear(directions))

    def prompt_ids(self, prompt: Prompt) -> list[int]:
        """Token ids as they are given, a chat as its template writes it, and text as the tokenizer has it."""
        items = _items_of(prompt, self.vocabulary)
        bos = self.forces_bos
        if any(isinstance(item, Mapping) for item in items):
            items = self._encode_prompt(self.vocabulary.chat_text(items), adds_tokens=False)
        elif items and isinstance(items[0], str):
            if len(items) > 1:
                raise ValueError(
                    f"the prompt is a list of {len(items):,} texts: give one text, or token ids. For many "
                    "prompts, use trace_prompts"
                )
            items = self._encode_prompt(items[0], adds_tokens=bos is None)
            if bos is None and self.module.config.model_type in _WITH_SEPARATOR:
                bos = True

        ids = list(map(self.vocabulary.checked, items))
        if not (after_bos := list(dropwhile(self.bos.__eq__, ids))):
            raise ValueError("the prompt is empty: give at least one token besides BOS")
        if bos is not None:
            ids = [self.bos, *after_bos] if bos else after_bos
        if len(ids) > self.context:
            raise self._too_long(str(len(ids)))
        return ids

    @cached_property
    def text_starts_with_bos(self) -> bool:
        return self.prompt_ids("a")[0] == self.bos

    def _encode_prompt(self, text: str, adds_tokens: bool) -> list[int]:
        """Tokenising takes some 200 bytes a character, so a text that is far too long is refused early."""
        limits.check_prompt_length(len(text))
        start = text[: _CHARACTERS_A_TOKEN * self.context]
        if len(start) < len(text) and (n := len(self.encode(start))) > 2 * self.context:
            raise self._too_long(f"over {n}")
        return self.vocabulary.encode(text, adds_tokens)

    def _too_long(self, n_tokens: str) -> ValueError:
        return ValueError(
            f"the prompt has {n_tokens} tokens, and {self.name or 'the model'} takes "
            f"at most {self.context}: shorten it"
        )


def unpadded(token_ids: Sequence[int]) -> Prompt:
    """The ids as a prompt of which none is taken for padding."""
    return {"input_ids": token_ids, "attention_mask": [1] * len(token_ids)}


def _items_of(prompt: Prompt, vocabulary: Vocabulary) -> list[Any]:
    """A prompt's token ids without their padding, or its messages, or its text as a list of one."""
    if isinstance(prompt, bytes | bytearray):
        raise ValueError("the prompt is bytes, which would be read as token ids: decode it to text")
    if isinstance(prompt, set | frozenset) or not isinstance(prompt, Iterable):
        raise ValueError(f"the prompt is of type {type(prompt).__name__}: give text, token ids or messages")
    most = limits.PROMPT_CHARACTERS
    encoding = prompt if isinstance(prompt, Mapping) and "input_ids" in prompt else {"input_ids": prompt}
    items = one_row(encoding["input_ids"], "token ids", most)
    if encoding.get("attention_mask") is None:
        vocabulary.check_not_padded(items)
        return items
    mask = one_row(encoding["attention_mask"], "entries of the mask", most)
    kept = [position for position, is_read in enumerate(mask) if is_read]
    if len(mask) != len(items) or (kept and not all(mask[kept[0] : kept[-1]])):
        raise ValueError(
            "the attention_mask does not fit: give one entry for each id, with 0s only at the ends"
        )
    return [items[position] for position in kept]
