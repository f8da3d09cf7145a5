"""Columns in an HDF5 file: one compressed and checksummed dataset for each."""

import json
import math
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import h5py
import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

_CHUNK_BYTES = 2**20  # columns are read whole, and h5py's own small chunks compress less well
_LONG = 10_000  # rows
_MOST_COMPRESSION = 1100  # deflate reaches 1,032
_FILTERS = {h5py.h5z.FILTER_DEFLATE, h5py.h5z.FILTER_SHUFFLE, h5py.h5z.FILTER_FLETCHER32}


class Columns(dict[str, NDArray[Any]]):
    """Columns by their paths. One that has not been set is read from `file`."""

    def __init__(self, file: h5py.File) -> None:
        self._file = file

    def __missing__(self, path: str) -> NDArray[Any]:
        array = _plain_dataset(self._file, path)[()]
        self[path] = np.strings.decode(array, "utf-8") if array.dtype.kind == "S" else array
        return self[path]

    def has(self, path: str) -> bool:
        return path in self or path in self._file

    def put(self, group: str, columns: Mapping[str, ArrayLike]) -> None:
        self.update({f"{group}/{name}": np.asarray(column) for name, column in columns.items()})

    def ragged(self, group: str) -> list[NDArray[Any]]:
        data = self[f"{group}/data"]
        return [data[start:end] for start, end in pairwise(self[f"{group}/offsets"])]

    def put_ragged(self, group: str, rows: Sequence[ArrayLike], dtype: DTypeLike) -> None:
        data = np.concatenate([np.empty(0, dtype), *(np.asarray(row, dtype).ravel() for row in rows)])
        self.put(group, {"data": data, "offsets": np.cumsum([0, *map(np.size, rows)])})

    def byte_strings(self, group: str) -> list[bytes]:
        return [row.tobytes() for row in self.ragged(group)]

    def spellings(self) -> dict[int, bytes]:
        return dict(zip(self["spellings/token"].tolist(), self.byte_strings("spellings/bytes"), strict=True))

    def put_byte_strings(self, group: str, strings: Sequence[bytes]) -> None:
        self.put_ragged(group, [np.frombuffer(string, np.uint8) for string in strings], np.uint8)

    def put_documents(self, group: str, documents: Sequence[Any]) -> None:
        self.put_byte_strings(group, [json.dumps(document).encode() for document in documents])

    def under(self, group: str) -> dict[str, NDArray[Any]]:
        """All columns of a group that the file need not have, by their paths in it."""
        names: list[str] = []
        if isinstance(self._file.get(group, getlink=True), h5py.HardLink):
            self._file[group].visit(names.append)
        paths = {name: f"{group}/{name}" for name in names}
        return {
            name: self[path] for name, path in paths.items() if isinstance(self._file[path], h5py.Dataset)
        }

    def write(self) -> None:
        """Writes those that have been set."""
        for path, column in self.items():
            array = np.strings.encode(column, "utf-8") if column.dtype.kind == "U" else column
            self._file.create_dataset(path, data=array, **_storage(array))


def _storage(array: NDArray[Any]) -> dict[str, Any]:
    """How h5py is to compress and checksum a column."""
    if not (array.size and array.ndim):
        return {}
    # A long table is stored a column at a time, because one head's loadings are of like size.
    row = (1,) if array.ndim == 2 and len(array) > _LONG else array.shape[1:]
    n_rows = min(len(array), max(1, _CHUNK_BYTES // (array.itemsize * math.prod(row))))
    # Shuffling would scatter the bytes of a text, or of a few numbers among zeros.
    is_dense = array.dtype.kind != "S" and 4 * np.count_nonzero(array) > array.size
    return {"chunks": (n_rows, *row), "compression": "gzip", "shuffle": bool(is_dense), "fletcher32": True}


def _plain_dataset(file: h5py.File, name: str) -> h5py.Dataset:
    """Opens a dataset, unless it names another file, calls a plug-in or declares more than it stores."""
    found = file
    for part in name.split("/"):
        if not isinstance(link := found.get(part, getlink=True), h5py.HardLink):
            raise ValueError(f"{name} is {'missing' if link is None else 'a link to somewhere else'}")
        found = found[part]
    if not isinstance(found, h5py.Dataset) or found.dtype.kind not in "fiubS":
        raise ValueError(f"{name} is no column of numbers or text")
    settings = found.id.get_create_plist()
    if (
        found.external
        or found.is_virtual
        or {settings.get_filter(i)[0] for i in range(settings.get_nfilters())} - _FILTERS
    ):
        raise ValueError(f"{name} is stored outside the file, or needs a plug-in")
    if found.nbytes > _MOST_COMPRESSION * min(found.id.get_storage_size(), file.id.get_filesize()):
        raise ValueError(f"{name} declares {found.nbytes:,} bytes, far more than it holds")
    return found
