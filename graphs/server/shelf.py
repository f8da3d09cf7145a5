"""The graph files that a server was given, by number. Every change to one is saved at once."""

import threading
from collections.abc import Callable, Sequence
from itertools import count
from pathlib import Path

from graphs.graph import Graph, load


class Shelf:
    def __init__(self, paths: Sequence[Path]) -> None:
        self.paths = list(paths)
        self._lock = threading.RLock()
        self._loaded: dict[int, tuple[tuple[int, int], Graph]] = {}
        for number in range(len(paths)):
            self.get(number)

    def get(self, number: int) -> Graph:
        """As the file is now: a command may have changed it."""
        with self._lock:
            if not 0 <= number < len(self.paths):
                raise ValueError(
                    f"there is no graph {number}: this server has graphs 0-{len(self.paths) - 1}"
                )
            if number not in self._loaded or self._loaded[number][0] != self._stamp(number):
                self._loaded[number] = self._stamp(number), load(self.paths[number])
            return self._loaded[number][1]

    def change(self, number: int, changed: Callable[[Graph], Graph]) -> Graph:
        with self._lock:
            (graph := changed(self.get(number))).save(self.paths[number])
            self._loaded[number] = self._stamp(number), graph
            return graph

    def add(self, graph: Graph) -> int:
        """It is saved beside the first, under a name that is not taken."""
        with self._lock:
            names = (self.paths[0].with_stem(f"{self.paths[0].stem}-{n}") for n in count(2))
            graph.save(path := next(name for name in names if not name.exists()))
            self.paths.append(path)
            return len(self.paths) - 1

    def _stamp(self, number: int) -> tuple[int, int]:
        path = self.paths[number]
        return (path.stat().st_ino, path.stat().st_mtime_ns) if path.exists() else (0, 0)
