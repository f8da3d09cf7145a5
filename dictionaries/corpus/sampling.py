"""Text that the model writes itself, with the residuals of the same pass."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from tqdm.auto import tqdm

from dictionaries.language_model import LanguageModel

_MOST_TOKENS = 10**10
FOCUS_TOKENS = 5  # in a context: one of a prompt's, and those sampled after it
FOCUS_PREFIX = 24  # the longest prefix before them, BOS included
MEAN_FOCUS_LENGTH = FOCUS_PREFIX // 2 + FOCUS_TOKENS  # the rows that a context takes on disk
_FOCUS_BATCH = 96  # a batch shares one prefix length, so small batches spread a token over positions
_BATCH_BYTES = 2**31
_READ_TOKENS = 2048


@dataclass(frozen=True)
class Batch:
    """Whole sequences, and their residuals after position 0."""

    sequences: Int[Tensor, "batch length"]  # on the CPU
    residuals: Float[Tensor, "batch length-1 layer d_model"]


def batch_size(model: LanguageModel, length: int) -> int:
    """As many sequences as keep their keys, values and residuals within a fixed budget."""
    on_gpu = model.device.type == "cuda"
    budget = torch.cuda.get_device_properties(model.device).total_memory // 8 if on_gpu else _BATCH_BYTES
    return max(1, min(256, budget // (3 * 4 * length * model.n_layers * model.d_model)))


def read_size(length: int) -> int:
    """Given text goes through in one piece, so a few sequences fill the matrix products."""
    return max(1, _READ_TOKENS // length)


def read(model: LanguageModel, sequences: Int[Tensor, "batch length"], bar: tqdm) -> Batch:
    residuals = model.reader(*sequences.shape)(sequences.to(model.device))[:, 1:]
    bar.update(sequences[:, 1:].numel())
    return Batch(sequences, residuals)


def sample(model: LanguageModel, n: int, length: int, generator: torch.Generator, bar: tqdm) -> Batch:
    """`n` sequences at temperature 1.

    Half of them open with a token drawn evenly from the vocabulary. Left to itself, a chat model
    opens almost every sequence with the same system prompt.
    """
    bos = torch.tensor([[model.bos]])
    opening = model.logits(model.reader(1, 1)(bos.to(model.device))[:, 0, -1])
    drawn = _draw(opening.repeat(n, 1), generator)
    even = torch.randint(model.n_tokens, drawn.shape, generator=generator)
    starts = torch.cat([bos.expand(n, 1), torch.where(torch.arange(n)[:, None] % 2 == 0, drawn, even)], dim=1)
    return _continue(model, starts, length - 2, generator, bar)


def sample_focus(
    model: LanguageModel,
    prompts: Sequence[Sequence[int]],
    tokens: Int[Tensor, "context"],
    openings: Int[Tensor, "sequence length"],
    generator: torch.Generator,
    bar: tqdm,
) -> list[Batch]:
    """For each of `tokens`, a context: the start of a corpus sequence, that token, and a few sampled ones.

    A context in which the model happens to write out a whole prompt is thrown away.
    """
    longest = min(FOCUS_PREFIX, openings.shape[1] - FOCUS_TOKENS)
    groups = tokens.split(min(_FOCUS_BATCH, batch_size(model, longest + FOCUS_TOKENS)))
    # Evenly spread lengths, so that a few batches do not all come out short, or all long.
    spread = (torch.arange(len(groups)) + torch.rand((), generator=generator)) / len(groups)
    batches = []
    for chosen, prefix in zip(groups, (2 + spread * (longest - 1)).long().tolist(), strict=True):
        prefixes = openings[torch.randint(len(openings), (len(chosen),), generator=generator), :prefix]
        starts = torch.cat([prefixes, chosen[:, None]], dim=1)
        batch = _continue(model, starts, FOCUS_TOKENS - 1, generator, bar)
        keep = ~_holds_a_prompt(batch.sequences, prompts)
        batches.append(Batch(batch.sequences[keep], batch.residuals[keep.to(model.device)]))
    return batches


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
    batch, start = starts.shape
    reader = model.reader(batch, start + n_new)
    residuals = torch.empty(batch, start + n_new, model.n_layers, model.d_model, device=model.device)
    pieces = [starts]
    for end in range(start, start + n_new + 1):
        latest = reader(pieces[-1].to(model.device))
        residuals[:, end - latest.shape[1] : end] = latest
        if end < start + n_new:
            pieces.append(_draw(model.logits(latest[:, -1, -1]), generator))
        bar.update(batch)
    return Batch(torch.cat(pieces, dim=1), residuals[:, 1:])


def _draw(logits: Float[Tensor, "batch vocabulary"], generator: torch.Generator) -> Int[Tensor, "batch 1"]:
    """By the inverse of the distribution function: one random number a row, not one for every token.

    It overwrites the logits, because finding the memory for a copy takes longer than the arithmetic.
    """
    cumulative = logits.sub_(logits.amax(-1, keepdim=True)).exp_().cumsum_(-1)
    uniform = torch.rand(len(logits), 1, generator=generator).to(cumulative) * cumulative[:, -1:]
    return torch.searchsorted(cumulative, uniform).clamp_(max=logits.shape[1] - 1).cpu()


def check_sampled(tokens: int) -> None:
    """A user's text ends by itself, so only sampling needs a limit."""
    if tokens > _MOST_TOKENS:
        raise ValueError(f"{tokens:,} tokens are too many to sample: ask for at most {_MOST_TOKENS:,}")


def seeded(seed: int, *purpose: str | int) -> torch.Generator:
    """Random numbers that depend on their purpose, not on what was drawn before or by which process."""
    digest = hashlib.sha256(repr((seed, *purpose)).encode()).digest()
    return torch.Generator().manual_seed(int.from_bytes(digest[:8], "little"))
