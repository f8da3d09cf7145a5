"""The graph files that a server was given, by number. Every change to one is saved at once."""

import re
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from graphs.graph import Graph, change_file, data_of, load
from graphs.io.hdf5 import is_hdf5
from graphs.io.store import save_beside
from graphs.schema.sweeps import Sweep
from graphs.schema.tables import GraphData, identity
from graphs.schema.tokens import as_typed

_NAMING_WORDS = 6
_NAME_CHARACTERS = 48


class ReplacedError(ValueError):
    """The file now holds another graph than the one that a page shows."""


class GraphFiles:
    """`named` is the identity of the graph that a request is about, if it says."""

    def __init__(self, paths: Sequence[Path], folder: Path | None = None) -> None:
        """New graphs go in `folder`, or with none, beside the first of `paths`."""
        self.paths = list(paths)
        self.folder = folder
        self._lock = threading.RLock()
        self._loaded: dict[int, tuple[tuple[int, ...], Graph]] = {}
        self._unsaved: dict[tuple[int, str], list[Sweep]] = defaultdict(list)
        for number in range(len(paths)):
            self.get(number)

    def get(self, number: int, named: str | None = None) -> Graph:
        """As the file is now: a command may have changed it."""
        with self._lock:
            if not 0 <= number < len(self.paths):
                raise ValueError(
                    f"there is no graph {number}: this server has graphs 0-{len(self.paths) - 1}"
                )
            if number not in self._loaded or self._loaded[number][0] != self._stamp(number):
                self._loaded[number] = self._stamp(number), load(self.paths[number])
            return self._checked(number, self._loaded[number][1], named)

    def change(self, number: int, named: str | None, changed: Callable[[Graph], Graph]) -> Graph:
        """It also saves the graph's sweeps that could not be saved before."""
        with self._lock:
            named = identity(self.get(number, named).provenance)

            def with_unsaved(graph: Graph) -> Graph:
                graph = self._checked(number, graph, named)
                for sweep in self._unsaved[number, named]:
                    graph = graph.with_sweep(sweep)
                return changed(graph)

            graph = change_file(self.paths[number], with_unsaved)
            del self._unsaved[number, named]
            return graph

    def add_sweep(self, number: int, named: str, sweep: Sweep) -> None:
        with self._lock:
            self._unsaved[number, named].append(sweep)
            self.change(number, named, lambda graph: graph)

    def retry(self, number: int, named: str | None) -> int:
        """Tries again to save the sweeps that could not be saved, and returns how many still wait."""
        with self._lock:
            named = identity(self.get(number, named).provenance)
            if self._unsaved[number, named]:
                with suppress(OSError):
                    self.change(number, named, lambda graph: graph)
            return len(self._unsaved[number, named])

    def add(self, graph: Graph) -> int:
        """It is saved under a new name. That of a listed file which has moved is not used again."""
        with self._lock:
            data = data_of(graph)
            first = self.paths[0] if self.folder is None else self.folder / f"{_last_words(data)}.h5"
            first.parent.mkdir(parents=True, exist_ok=True)
            self.paths.append(save_beside(data, first, self.paths))
            return len(self.paths) - 1

    def list_earlier(self) -> None:
        """Lists the graphs that an earlier server traced. Each is read when it is opened."""
        if self.folder is not None:
            found = sorted(self.folder.glob("*.h5"), key=lambda path: path.stat().st_mtime_ns)
        else:
            first = self.paths[0]
            numbered = re.compile(rf"{re.escape(first.stem)}-(\d+){re.escape(first.suffix)}")
            beside = (path for path in first.parent.iterdir() if numbered.fullmatch(path.name))
            found = sorted(beside, key=lambda path: (len(path.name), path.name))
        given = {path.resolve() for path in self.paths}
        self.paths += [path for path in found if path.resolve() not in given and is_hdf5(path)]

    def _checked(self, number: int, graph: Graph, named: str | None) -> Graph:
        if named not in (None, identity(graph.provenance)):
            raise ReplacedError(
                f"{self.paths[number].name} now holds another graph than this page shows: reload the page"
            )
        return graph

    def _stamp(self, number: int) -> tuple[int, ...]:
        if not self.paths[number].exists():
            return ()
        found = self.paths[number].stat()
        return found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns


def _last_words(data: GraphData) -> str:
    """Of the prompt, as a file's name."""
    text = "".join(
        as_typed([data.spellings[token] for token in data.token_ids[data.extent.first_position :]])
    )
    return "-".join(re.findall(r"[^\W_]+", text.lower())[-_NAMING_WORDS:])[-_NAME_CHARACTERS:] or "prompt"
