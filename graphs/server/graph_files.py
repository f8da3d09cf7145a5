"""The graph files that a server was given, by number. Every change to one is saved at once."""

import re
import threading
from collections.abc import Callable, Sequence
from pathlib import Path

from platformdirs import user_data_path

from graphs.graph import Graph, change_file, data_of, load
from graphs.io.hdf5 import is_hdf5, read_question
from graphs.io.store import save_beside
from graphs.schema.tables import GraphData, Provenance, identity
from graphs.schema.tokens import as_typed, quote, texts_in_context
from graphs.wording.numbers import some

_NAMING_WORDS = 6
_NAME_CHARACTERS = 48


Change = Callable[[Graph], Graph]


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
        # By number and identity: the results that could not be saved yet, and the graph that has them all.
        self._unsaved: dict[tuple[int, str], tuple[list[Change], Graph]] = {}
        for number in range(len(paths)):
            self.get(number)

    def get(self, number: int, named: str | None = None) -> Graph:
        """As the file is now, since a command may have changed it, with any results that wait to be saved."""
        with self._lock:
            if not 0 <= number < len(self.paths):
                raise ValueError(
                    f"there is no graph {number}: this server has graphs 0-{len(self.paths) - 1}"
                )
            if number in self._loaded and not self.paths[number].exists():
                raise FileNotFoundError(
                    f"the file {self.paths[number].name} has been moved or deleted: put it back to go on"
                )
            if number not in self._loaded or self._loaded[number][0] != self._stamp(number):
                self._loaded[number] = self._stamp(number), load(self.paths[number])
            return self._with_unsaved(number, self._loaded[number][1], named)

    def question(self, number: int) -> str:
        """What tells the graph from others in a menu. An unreadable file says so once it is opened."""
        try:
            return _in_words(*read_question(self.paths[number]))
        except (OSError, ValueError):
            return ""

    def change(self, number: int, named: str | None, changed: Change) -> Graph:
        """It also saves the graph's results that could not be saved before."""
        with self._lock:
            named = identity(self.get(number, named).provenance)
            graph = change_file(
                self.paths[number], lambda own: changed(self._with_unsaved(number, own, named))
            )
            self._unsaved.pop((number, named), None)
            return graph

    def keep(self, number: int, graph: Graph, result: Change) -> str:
        """Saves a result that took work, or else holds it until it can. It returns what stands in the way."""
        with self._lock:
            named = identity(graph.provenance)
            earlier, graph = self._unsaved.get((number, named), ([], graph))
            self._unsaved[number, named] = [*earlier, result], result(graph)
            return self._try_saving(number, named)

    def retry(self, number: int, named: str | None) -> int:
        """Tries again to save the results that wait, and returns how many still do."""
        with self._lock:
            named = identity(self.get(number, named).provenance)
            if (number, named) in self._unsaved and self._try_saving(number, named):
                return len(self._unsaved[number, named][0])
            return 0

    def close(self) -> list[str]:
        """Saves a graph whose file will still not take its results in the data folder, and says where."""
        messages = []
        with self._lock:
            for (number, named), (_, graph) in list(self._unsaved.items()):
                if problem := self._try_saving(number, named):
                    elsewhere = user_data_path("qktrace") / "unsaved" / self.paths[number].name
                    kept = save_beside(data_of(graph), elsewhere, ())
                    messages.append(f"what was computed is kept in {kept}, because {problem}")
        return messages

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

    def _try_saving(self, number: int, named: str) -> str:
        try:
            self.change(number, named, lambda graph: graph)
        except (OSError, ValueError) as error:
            return str(error)
        return ""

    def _with_unsaved(self, number: int, graph: Graph, named: str | None) -> Graph:
        if named not in (None, identity(graph.provenance)):
            raise ReplacedError(
                f"{self.paths[number].name} now holds another graph than this page shows: reload the page"
            )
        waiting, _ = self._unsaved.get((number, identity(graph.provenance)), ([], graph))
        for result in waiting:
            graph = result(graph)
        return graph

    def _stamp(self, number: int) -> tuple[int, ...]:
        if not self.paths[number].exists():
            return ()
        found = self.paths[number].stat()
        return found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns


def _in_words(provenance: Provenance, spelled: dict[str, list[bytes]]) -> str:
    prompt, twin, targets, against = (
        texts_in_context(spelled[name]) for name in ("prompt", "twin", "targets", "against")
    )
    changed = [new for old, new in zip(prompt, twin, strict=False) if old != new]
    lists = {"for": targets, "against": against, "twin": changed}
    parts = [f"{title} {some(list(map(quote, tokens)), 2)}" for title, tokens in lists.items() if tokens]
    metric = [provenance.metric.description[:_NAME_CHARACTERS]] if provenance.metric else []
    end = "".join(as_typed(spelled["prompt"][provenance.first_position : provenance.position + 1]))
    return ", ".join([quote(end[-_NAME_CHARACTERS // 2 :]), *metric, *parts])


def _last_words(data: GraphData) -> str:
    """Of the prompt, as a file's name."""
    text = "".join(
        as_typed([data.spellings[token] for token in data.token_ids[data.extent.first_position :]])
    )
    return "-".join(re.findall(r"[^\W_]+", text.lower())[-_NAMING_WORDS:])[-_NAME_CHARACTERS:] or "prompt"
