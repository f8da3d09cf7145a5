"""Training residuals on disk, so that one pass of the model feeds every layer and every epoch."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import torch
from jaxtyping import Float, Int
from torch import Tensor

from dictionaries.sampling import Batch

# bfloat16 has float32's range, and its rounding is far below any dictionary's error.
_STORED = torch.bfloat16


class ResidualCache:
    """One row for each token: its residuals in all layers."""

    def __init__(self, file: IO[bytes], n_layers: int, d_model: int) -> None:
        self._file = file
        self._shape = (n_layers, d_model)
        self._row_bytes = n_layers * d_model * _STORED.itemsize
        self.tokens: Int[Tensor, "row"] = torch.empty(0, dtype=torch.long)

    def __len__(self) -> int:
        return len(self.tokens)

    def append(self, batch: Batch) -> None:
        self._file.seek(len(self) * self._row_bytes)
        self._file.write(batch.residuals.to("cpu", _STORED).contiguous().view(torch.int16).numpy().data)
        self.tokens = torch.cat([self.tokens, batch.tokens.flatten()])

    def read(self, rows: Int[Tensor, "n"], device: torch.device) -> Float[Tensor, "layer n d_model"]:
        data = bytearray()
        for row in rows.tolist():
            self._file.seek(row * self._row_bytes)
            data += self._file.read(self._row_bytes)
        stored = torch.frombuffer(data, dtype=_STORED).view(len(rows), *self._shape).transpose(0, 1)
        return stored.to(device, torch.float32, memory_format=torch.contiguous_format)


@contextmanager
def residual_cache(folder: Path, n_tokens: int, n_layers: int, d_model: int) -> Iterator[ResidualCache]:
    """A cache in a nameless file in `folder`: it is gone when the process is, however that ends."""
    needed, free = n_tokens * n_layers * d_model * _STORED.itemsize, shutil.disk_usage(folder).free
    if needed > free:
        raise ValueError(
            f"the residuals of {n_tokens:,} tokens need {needed / 1e9:,.1f} GB while training runs, and "
            f"{folder} has {free / 1e9:,.1f} GB free: train on fewer tokens, or into a folder on another disk"
        )
    with tempfile.TemporaryFile(dir=folder) as file:
        yield ResidualCache(file, n_layers, d_model)
