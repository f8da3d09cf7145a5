"""Text that was not trained on."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from dictionaries.corpus.sampling import read_size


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
