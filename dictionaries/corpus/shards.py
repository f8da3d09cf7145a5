"""A run's corpus, as shards that any process can make in any order, and that outlive a killed run."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, pairwise
from pathlib import Path

import numpy as np
import torch
from jaxtyping import Bool, Int
from safetensors.torch import load_file, save_file
from torch import Tensor
from tqdm.auto import tqdm

from dictionaries.corpus import sampling
from dictionaries.corpus.activations import write_shard
from dictionaries.corpus.sampling import read_size, seeded
from dictionaries.corpus.sources import Sources
from dictionaries.distributed import World
from dictionaries.language_model import LanguageModel
from dictionaries.progress import progress
from graphs.io.atomic import replacing

MIN_TOKENS = 500
_FOCUS_SHARD = 768  # contexts


def split_evenly(whole: range, most: int) -> list[range]:
    n = -(-len(whole) // most)
    return [whole[a:b] for a, b in pairwise(len(whole) * i // max(n, 1) for i in range(n + 1))]


def n_sequences(tokens: float, length: int) -> int:
    return max(1, round(tokens / (length - 1)))


def check_enough(sources: Sources, found: int, needed: int, length: int) -> None:
    if found < needed:
        raise ValueError(
            f"{', '.join(sources.names)}: the text fills {found} sequences of {length - 1} tokens, and at "
            f"least {needed * (length - 1)} tokens are needed: give more text, or none, and the model's own "
            "is used"
        )


def focus_tokens(model: LanguageModel, prompts: Sequence[str]) -> list[list[int]]:
    encoded = [[token for token in model.encode(prompt) if token != model.bos] for prompt in prompts]
    for prompt, tokens in zip(prompts, encoded, strict=True):
        if not tokens:
            raise ValueError(
                f"the focus prompt {prompt!r} has no tokens: give the one that you mean to trace"
            )
    return encoded


@dataclass(frozen=True)
class Shards:
    """In `folder`: the tokenised text if there is any, each shard's sequences, and its activations."""

    recorder: sampling.Recorder
    folder: Path
    seed: int

    @property
    def length(self) -> int:
        return self.recorder.length

    @property
    def has_text(self) -> bool:
        """Whether the corpus is the user's text. Otherwise the model samples it."""
        return self._text.exists()

    def store_text(self, sources: Sources, wanted: int, spare: int = 0) -> int:
        """Tokenise at most `wanted` sequences, and say how many there are. `spare` are not for training."""
        found = 0
        with replacing(self._text) as partial, partial.open("wb") as file:
            with progress("Tokenising", wanted * (self.length - 1)) as bar:
                for sequence in islice(sources.sequences(self.recorder.model, self.length), wanted):
                    file.write(np.array(sequence, dtype="<i4").tobytes())
                    found += 1
                    bar.update(self.length - 1)
            check_enough(sources, found, n_sequences(MIN_TOKENS, self.length) + spare, self.length)
        return found

    def text(self, span: range) -> Int[Tensor, "sequence length"]:
        flat = np.fromfile(self._text, "<i4", len(span) * self.length, offset=4 * span.start * self.length)
        return torch.from_numpy(flat).long().view(len(span), self.length)

    def batches(self, span: range, bar: tqdm) -> Iterator[sampling.Batch]:
        """Those sequences of the corpus, read from the text or sampled."""
        if self.has_text:
            for part in self.text(span).split(sampling.read_size(self.length)):
                yield sampling.read(self.recorder, part)
                bar.update(part[:, 1:].numel())
        else:
            generator = seeded(self.seed, "corpus", span.start)
            yield sampling.sample(self.recorder, len(span), generator, bar)

    def path(self, span: range, focus: bool = False) -> Path:
        return self.folder / "residuals" / f"{'focus' if focus else 'corpus'}_{span.start}.safetensors"

    def sequences(self, span: range) -> Int[Tensor, "sequence length"]:
        """Of a shard that has been made. They stay when its activations are deleted."""
        return self.text(span) if self.has_text else load_file(self._sampled(span))["sequences"].long()

    def make(self, span: range, bar: tqdm) -> None:
        def kept() -> Iterator[sampling.Batch]:
            for batch in self.batches(span, bar):
                if not self.has_text:
                    with replacing(self._sampled(span)) as partial:
                        save_file({"sequences": batch.sequences.int()}, partial)
                yield batch

        write_shard(self.path(span), kept())

    def _make_focus(self, span: range, prompts: Sequence[Sequence[int]], openings: Tensor, bar: tqdm) -> None:
        """Those contexts of the run. The prompts' distinct tokens take turns."""
        distinct = torch.tensor(sorted({token for prompt in prompts for token in prompt}))
        tokens = distinct[torch.tensor(span) % len(distinct)]
        generator = seeded(self.seed, "focus", span.start)
        batches = sampling.sample_focus(self.recorder, prompts, tokens, openings, generator, bar)
        write_shard(self.path(span, focus=True), batches, focus=True)

    def fill(
        self,
        spans: Sequence[range],
        world: World,
        title: str = "",
        contexts: range = range(0),
        prompts: Sequence[Sequence[int]] = (),
        openings: Callable[[], Int[Tensor, "sequence length"]] | None = None,
    ) -> list[Path]:
        """The shards of these sequences and focus contexts. The processes share out those not on disk yet."""
        corpus = {span: self.path(span) for span in spans}
        focus = {span: self.path(span, focus=True) for span in focus_shards(contexts)}
        mine, my_focus = (
            [span for span in list(paths)[world.rank :: world.size] if not paths[span].exists()]
            for paths in (corpus, focus)
        )
        total = sum(map(len, mine)) * (self.length - 1) + sum(map(len, my_focus)) * sampling.FOCUS_TOKENS
        with progress(("Reading" if self.has_text else "Sampling") + title, total, world.is_main) as bar:
            for span in mine:
                self.make(span, bar)
            world.barrier()  # the openings may be from any process's shards
            for span in my_focus:
                assert openings is not None
                self._make_focus(span, prompts, openings(), bar)
        world.barrier()
        return [*corpus.values(), *focus.values()]

    @property
    def _text(self) -> Path:
        return self.folder / "text.bin"

    def _sampled(self, span: range) -> Path:
        return self.folder / "sequences" / f"{span.start}.safetensors"


def count_contexts(prompts: Sequence[Sequence[int]], each: int, most: int) -> int:
    """`each` focus contexts for every distinct token of the prompts, but at most `most`."""
    distinct = len({token for prompt in prompts for token in prompt})
    if distinct > most:
        warnings.warn(
            f"the focus prompts have {distinct} distinct tokens but only {most} contexts, so some get none: "
            "ask for more tokens",
            stacklevel=2,
        )
    return min(each * distinct, most)


def focus_shards(contexts: range) -> list[range]:
    return split_evenly(contexts, _FOCUS_SHARD)


@dataclass(frozen=True)
class HeldOut:
    sequences: Int[Tensor, "sequence length"]
    unseen: Bool[Tensor, "sequence length-1"]  # the positions after BOS that count

    def first(self, n_tokens: int) -> "HeldOut":
        n = max(1, round(n_tokens / self.unseen.shape[1]))
        return HeldOut(self.sequences[:n], self.unseen[:n])

    def pieces(self) -> Iterator[tuple[Int[Tensor, "batch length"], Bool[Tensor, "batch length-1"]]]:
        size = read_size(self.sequences.shape[1])
        return zip(self.sequences.split(size), self.unseen.split(size), strict=True)


def hold_out(
    sequences: Int[Tensor, "sequence length"], trained: Iterable[Int[Tensor, "trained length"]]
) -> HeldOut:
    """A position whose whole prefix opens a training sequence has a residual that was trained on."""
    shared = torch.ones(len(sequences), dtype=torch.long)
    for shard in trained:
        for i, sequence in enumerate(sequences):
            if len(alike := shard[shard[:, 1] == sequence[1]]):
                shared[i] = max(shared[i], (alike == sequence).cumprod(1).sum(1).max())
    unseen = torch.arange(1, sequences.shape[1]) >= shared[:, None]
    if unseen.sum() < 2:
        raise ValueError("the text only repeats itself, so none of it can be held out: give more varied text")
    return HeldOut(sequences, unseen)
