"""Activations on disk, in shards, so that one pass of the model feeds every dictionary and every epoch."""

import shutil
from collections.abc import Iterable, Iterator, Sequence
from enum import IntEnum
from pathlib import Path

import torch
from jaxtyping import Float, Int
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from dictionaries.corpus.sampling import FOCUS_TOKENS, Batch, Recorder
from dictionaries.sites import Site
from dictionaries.tokens.positions import TokenPositions
from graphs.io.atomic import replacing

# bfloat16 has float32's range, and its rounding is far below any dictionary's error.
STORED = torch.bfloat16
WHOLE_LAST = "whole_last"  # the column that keeps x_L, once token features are taken out of the others


class Role(IntEnum):
    CORPUS = 0
    FOCUS = 1  # a focus token, or one sampled after it
    PREFIX = 2  # corpus text again, before a focus token


def column_of(site: Site) -> str:
    """The name of its column in a shard."""
    return f"x_{site.block}" if site.is_residual else f"{site.sublayer.kind}_{site.block} {site.place}"


def token_bytes(recorder: Recorder) -> int:
    return recorder.token_size * STORED.itemsize


def check_space(folder: Path, recorder: Recorder, tokens: int, remedy: str, more: int = 0) -> None:
    """Refuse to start if the activations of `tokens`, and `more` bytes, would fill the disk."""
    needed, free = tokens * token_bytes(recorder) + more, shutil.disk_usage(folder).free
    if needed > free:
        raise ValueError(
            f"with the activations of {tokens:,} tokens on disk, this will need {needed / 1e9:,.1f} GB, "
            f"and {folder.parent} has {free / 1e9:,.1f} GB free: {remedy}"
        )


def write_shard(path: Path, batches: Iterable[Batch], focus: bool = False) -> None:
    """One row for each token after BOS, sequence by sequence."""
    parts = []
    for batch in batches:
        tokens = batch.sequences[:, 1:]
        role = torch.full_like(tokens, Role.PREFIX if focus else Role.CORPUS)
        role[:, -FOCUS_TOKENS:] = Role.FOCUS if focus else Role.CORPUS
        position = torch.arange(1, tokens.shape[1] + 1).expand_as(tokens)
        columns = {"token": tokens, "previous": batch.sequences[:, :-1], "position": position, "role": role}
        columns |= {column_of(site): x.to("cpu", STORED) for site, x in batch.activations.items()}
        parts.append({name: column.flatten(0, 1) for name, column in columns.items()})
    with replacing(path) as partial:
        save_file({name: torch.cat([part.pop(name) for part in parts]) for name in list(parts[0])}, partial)


class ActivationCache:
    """The rows of some shards, end to end. Only one shard is mapped into memory at a time."""

    def __init__(self, shards: Sequence[Path]) -> None:
        self._shards = shards
        self._starts = torch.tensor([0, *(len(read_column(shard, "role")) for shard in shards)]).cumsum(0)

    def __len__(self) -> int:
        return int(self._starts[-1])

    def column(self, name: str) -> Int[Tensor, "row"]:
        """`token`, `previous`, `position` or `role`."""
        return torch.cat([read_column(shard, name).clone() for shard in self._shards])

    def last(self, n_layers: int) -> Iterator[Float[Tensor, "row d_model"]]:
        """x_L as the model had it, shard by shard."""
        for shard in self._shards:
            yield read_column(
                shard, WHOLE_LAST if has_tokens_subtracted(shard) else column_of(Site.residual(n_layers))
            )

    def positions(self) -> TokenPositions:
        return TokenPositions(*map(self.column, ("token", "previous", "position")))

    def read(self, site: Site, rows: Int[Tensor, "n"]) -> Float[Tensor, "n *width"]:
        """In bfloat16, on the CPU."""
        home = torch.searchsorted(self._starts, rows, right=True) - 1
        found = None
        for shard in home.unique().tolist():
            here = (home == shard).nonzero()[:, 0]
            x = read_column(self._shards[shard], column_of(site))
            found = x.new_empty(len(rows), *x.shape[1:]) if found is None else found
            found[here] = x.index_select(0, rows[here] - self._starts[shard])
        assert found is not None
        return found


def has_tokens_subtracted(shard: Path) -> bool:
    """Whether token features have been taken out of its residuals."""
    with safe_open(shard, "pt") as file:
        return WHOLE_LAST in list(file.keys())


def read_column(shard: Path, name: str) -> Tensor:
    with safe_open(shard, "pt") as file:
        return file.get_tensor(name)
