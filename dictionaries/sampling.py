"""Text that the model writes itself, with the residuals of the same pass."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from tqdm.auto import tqdm

from dictionaries.language_model import LanguageModel

FOCUS_CONTINUATION = 4  # sampled tokens after each focus token
_FOCUS_PREFIX = 24  # the longest prefix before one, BOS included
_FOCUS_BATCH = 64  # a batch shares one prefix length, so small batches spread a token over positions
_BATCH_BYTES = 2**30


@dataclass(frozen=True)
class Batch:
    """Whole sequences, and the residuals of their last `n` positions."""

    sequences: Int[Tensor, "batch length"]  # on the CPU
    residuals: Float[Tensor, "batch n layer d_model"]

    @property
    def tokens(self) -> Int[Tensor, "batch n"]:
        return self.sequences[:, -self.residuals.shape[1] :]


def batch_size(model: LanguageModel, length: int) -> int:
    """As many sequences as keep their keys, values and residuals within a fixed budget."""
    return max(1, min(256, _BATCH_BYTES // (3 * 4 * length * model.n_layers * model.d_model)))


def read(model: LanguageModel, sequences: Int[Tensor, "sequence length"], bar: tqdm) -> Iterator[Batch]:
    """Given sequences with their residuals, position 0 left out."""
    length = sequences.shape[1]
    for batch in sequences.split(max(1, batch_size(model, length) // 8)):
        residuals = model.reader(len(batch), length)(batch.to(model.device))[:, 1:]
        bar.update(len(batch) * (length - 1))
        yield Batch(batch, residuals)


def sample(
    model: LanguageModel, n_sequences: int, length: int, generator: torch.Generator, bar: tqdm
) -> Iterator[Batch]:
    """Sequences at temperature 1, position 0 left out of the residuals.

    Half of them open with a token drawn evenly from the vocabulary. Left to itself, a chat model
    opens almost every sequence with the same system prompt.
    """
    bos = torch.tensor([[model.bos]])
    opening = model.logits(model.reader(1, 1)(bos.to(model.device))[:, 0, -1])
    n_batches = -(-n_sequences // batch_size(model, length))
    for rows in torch.arange(n_sequences).tensor_split(n_batches):
        own = _draw(opening.expand(len(rows), -1), generator)
        even = torch.randint(model.n_tokens, own.shape, generator=generator)
        starts = torch.cat([bos.expand(len(rows), 1), torch.where(rows[:, None] % 2 == 0, own, even)], dim=1)
        yield _continue(model, starts, length - 2, generator, bar)


def sample_focus(
    model: LanguageModel,
    prompts: Sequence[Sequence[int]],
    corpus: Int[Tensor, "sequence length"],
    n_contexts: int,
    generator: torch.Generator,
    bar: tqdm,
) -> Iterator[Batch]:
    """Contexts of: the start of a corpus sequence, one token of a prompt, and a few sampled tokens.

    The residuals are those of the prompt's token and what follows it. A context in which the model
    happens to write out a whole prompt is thrown away.
    """
    tokens = torch.tensor(sorted({token for prompt in prompts for token in prompt}))
    if len(tokens) > n_contexts:
        warnings.warn(
            f"the focus prompts have {len(tokens)} distinct tokens but only {n_contexts} contexts, "
            "so some get none: train on more tokens",
            stacklevel=2,
        )
    longest = min(_FOCUS_PREFIX, corpus.shape[1] - FOCUS_CONTINUATION - 1)
    turns = torch.randperm(n_contexts, generator=generator) % len(tokens)
    for chosen in tokens[turns].split(min(_FOCUS_BATCH, batch_size(model, corpus.shape[1]))):
        prefix = int(torch.randint(2, longest + 1, (), generator=generator))
        prefixes = corpus[torch.randint(len(corpus), (len(chosen),), generator=generator), :prefix]
        starts = torch.cat([prefixes, chosen[:, None]], dim=1)
        batch = _continue(model, starts, FOCUS_CONTINUATION, generator, bar)
        keep = ~_holds_a_prompt(batch.sequences, prompts)
        yield Batch(batch.sequences[keep], batch.residuals[keep.to(model.device)])


def _holds_a_prompt(
    sequences: Int[Tensor, "batch length"], prompts: Sequence[Sequence[int]]
) -> Bool[Tensor, "batch"]:
    found = torch.zeros(len(sequences), dtype=torch.bool)
    # A prompt of one token is in each of its contexts, but there it always follows other text.
    for prompt in (prompt for prompt in prompts if 1 < len(prompt) <= sequences.shape[1]):
        found |= (sequences.unfold(1, len(prompt), 1) == torch.tensor(prompt)).all(-1).any(-1)
    return found


def _continue(
    model: LanguageModel,
    starts: Int[Tensor, "batch start"],
    n_new: int,
    generator: torch.Generator,
    bar: tqdm,
) -> Batch:
    reader = model.reader(len(starts), starts.shape[1] + n_new)
    residuals = torch.empty(len(starts), n_new + 1, model.n_layers, model.d_model, device=model.device)
    pieces = [starts]
    for step in range(n_new + 1):
        latest = reader(pieces[-1].to(model.device))[:, -1]
        residuals[:, step] = latest
        if step < n_new:
            pieces.append(_draw(model.logits(latest[:, -1]), generator))
        bar.update(len(starts))
    return Batch(torch.cat(pieces, dim=1), residuals)


def _draw(logits: Float[Tensor, "batch vocabulary"], generator: torch.Generator) -> Int[Tensor, "batch 1"]:
    """By the inverse of the distribution function: one random number a row, not one for every token."""
    cumulative = logits.softmax(-1).cumsum_(-1)
    uniform = torch.rand(len(logits), 1, generator=generator).to(cumulative) * cumulative[:, -1:]
    return torch.searchsorted(cumulative, uniform).clamp_(max=logits.shape[1] - 1).cpu()
