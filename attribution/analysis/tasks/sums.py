"""Sums over prompts, which are all that a task keeps of them. Those of batches and of processes add up."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

Key = tuple[Any, ...]  # of numbers and texts
Table = dict[Key, NDArray[np.float64]]  # its arrays all have one shape


class Sums:
    def __init__(self) -> None:
        self.tables: defaultdict[str, Table] = defaultdict(dict)
        self._open: defaultdict[int, Sums] = defaultdict(Sums)  # by prompt

    def __getitem__(self, name: str) -> Table:
        return self.tables[name]

    def add(self, name: str, key: Key, values: ArrayLike | Tensor) -> None:
        table = self.tables[name]
        table[key] = table.get(key, 0.0) + _on_host(values)

    def add_each(self, name: str, keys: Iterable[Key], rows: ArrayLike | Tensor) -> None:
        for key, row in zip(keys, _on_host(rows), strict=True):
            self.add(name, key, row)

    def of(self, prompt: int) -> "Sums":
        """One prompt's own sums. `close` adds them to these, and their squares too."""
        return self._open[prompt]

    def close(self) -> "Sums":
        for own in self._open.values():
            self.merge(own)
            for name, table in own.tables.items():
                for key, values in table.items():
                    self.add(f"{name}, squared", key, values * values)
        self._open.clear()
        return self

    def merge(self, other: "Sums") -> None:
        for name, table in other.tables.items():
            for key, values in table.items():
                self.add(name, key, values)

    def trim(self, name: str, most: int) -> None:
        """Bounds a table by forgetting its rarest keys. A key's count is the first of its values."""
        if len(table := self.tables[name]) > 2 * most:
            self.tables[name] = dict(sorted(table.items(), key=lambda item: -item[1].flat[0])[:most])

    def arrays(self) -> Iterator[tuple[str, NDArray[Any]]]:
        """Each table as two named arrays: its keys in JSON, and its values."""
        for name, table in self.tables.items():
            yield f"{name}/keys", np.frombuffer(json.dumps(list(table)).encode(), np.uint8)
            yield f"{name}/values", np.array(list(table.values()))

    @classmethod
    def of_arrays(cls, arrays: Mapping[str, NDArray[Any]]) -> "Sums":
        sums = cls()
        for name in (name.removesuffix("/keys") for name in arrays if name.endswith("/keys")):
            sums.add_each(
                name, map(tuple, json.loads(arrays[f"{name}/keys"].tobytes())), arrays[f"{name}/values"]
            )
        return sums


def _on_host(values: ArrayLike | Tensor) -> NDArray[np.float64]:
    return np.asarray(values.cpu() if isinstance(values, Tensor) else values, dtype=np.float64)
