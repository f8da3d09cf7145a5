"""Running the model over text, or letting it write its own, while its activations are recorded."""

import hashlib
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from tqdm.auto import tqdm

from dictionaries.language_model import LanguageModel
from dictionaries.sites import Site

_MOST_TOKENS = 10**10
FOCUS_TOKENS = 5  # in a context: one of a prompt's, and those sampled after it
FOCUS_PREFIX = 24  # the longest prefix before them, BOS included
MEAN_FOCUS_LENGTH = FOCUS_PREFIX // 2 + FOCUS_TOKENS  # the rows that a context takes on disk
_FOCUS_BATCH = 96  # a batch shares one prefix length, so small batches spread a token over positions
_BATCH_BYTES = 2**31
_READ_TOKENS = 2048


@dataclass(frozen=True)
class Batch:
    """Whole sequences, and their activations after position 0."""

    sequences: Int[Tensor, "batch length"]  # on the CPU
    activations: dict[Site, Float[Tensor, "batch length-1 *width"]]


class Recorder:
    """A model, and the sites that are recorded on sequences of at most `length` tokens.

    `x_L` is always among them, because sampling and the labels' tests need the model's predictions.
    """

    def __init__(self, model: LanguageModel, sites: Iterable[Site], length: int) -> None:
        self.model = model
        self.last = Site.residual(model.n_layers)
        self.sites = list(dict.fromkeys([*sites, self.last]))
        self.length = length

    def n_vectors(self, sites: Iterable[Site]) -> int:
        """How many vectors of size d_model hold what a token has at these sites."""
        widths = (self.model.width(site) * (self.length if site.place == "pattern" else 1) for site in sites)
        return sum(math.ceil(width / self.model.d_model) for width in widths)

    @property
    def token_size(self) -> int:
        """The numbers that are recorded for a token."""
        return self.n_vectors(self.sites) * self.model.d_model

    def batch_size(self, length: int) -> int:
        """As many sequences as keep their keys, values and activations within a fixed budget."""
        device = self.model.device
        on_gpu = device.type == "cuda"
        budget = torch.cuda.get_device_properties(device).total_memory // 8 if on_gpu else _BATCH_BYTES
        size = max(self.token_size, self.model.n_layers * self.model.d_model)
        return max(1, min(256, budget // (3 * 4 * length * size)))


def read_size(length: int) -> int:
    """Given text goes through in one piece, so a few sequences fill the matrix products."""
    return max(1, _READ_TOKENS // length)


def read(recorder: Recorder, sequences: Int[Tensor, "batch length"]) -> Batch:
    model = recorder.model
    values = model.reader(sequences.shape[1], recorder.sites)(sequences.to(model.device))
    return Batch(sequences, {site: value[:, 1:] for site, value in values.items()})


def sample(recorder: Recorder, n: int, generator: torch.Generator, bar: tqdm) -> Batch:
    """`n` sequences at temperature 1.

    Half of them open with a token drawn evenly from the vocabulary. Left to itself, a chat model
    opens almost every sequence with the same system prompt.
    """
    model = recorder.model
    bos = torch.tensor([[model.bos]])
    opening = model.logits(model.reader(1, [recorder.last])(bos.to(model.device))[recorder.last][:, 0])
    drawn = _draw(opening.repeat(n, 1), generator)
    even = torch.randint(model.n_tokens, drawn.shape, generator=generator)
    starts = torch.cat([bos.expand(n, 1), torch.where(torch.arange(n)[:, None] % 2 == 0, drawn, even)], dim=1)
    starts = starts if model.text_starts_with_bos else starts[:, 1:]
    return _continue(recorder, starts, recorder.length - starts.shape[1], generator, bar)


def sample_focus(
    recorder: Recorder,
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
    groups = tokens.split(min(_FOCUS_BATCH, recorder.batch_size(longest + FOCUS_TOKENS)))
    # Evenly spread lengths, so that a few batches do not all come out short, or all long.
    spread = (torch.arange(len(groups)) + torch.rand((), generator=generator)) / len(groups)
    batches = []
    for chosen, prefix in zip(groups, (2 + spread * (longest - 1)).long().tolist(), strict=True):
        prefixes = openings[torch.randint(len(openings), (len(chosen),), generator=generator), :prefix]
        starts = torch.cat([prefixes, chosen[:, None]], dim=1)
        batch = _continue(recorder, starts, FOCUS_TOKENS - 1, generator, bar)
        keep = ~_holds_a_prompt(batch.sequences, prompts)
        activations = {site: x[keep.to(x.device)] for site, x in batch.activations.items()}
        batches.append(Batch(batch.sequences[keep], activations))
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
    recorder: Recorder,
    starts: Int[Tensor, "batch start"],
    n_new: int,
    generator: torch.Generator,
    bar: tqdm,
) -> Batch:
    model = recorder.model
    batch, start = starts.shape
    length = start + n_new
    reader = model.reader(length, recorder.sites)
    recorded = {}
    for site in recorder.sites:
        keys = [length] if site.place == "pattern" else []
        recorded[site] = torch.zeros(batch, length, model.width(site), *keys, device=model.device)
    pieces = [starts]
    for end in range(start, length + 1):
        latest = reader(pieces[-1].to(model.device))
        for site, value in latest.items():  # a pattern has only the keys so far
            recorded[site][:, end - value.shape[1] : end, ..., : value.shape[-1]] = value
        if end < length:
            pieces.append(_draw(model.logits(latest[recorder.last][:, -1]), generator))
        bar.update(batch)
    return Batch(torch.cat(pieces, dim=1), {site: value[:, 1:] for site, value in recorded.items()})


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
