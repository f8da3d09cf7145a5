"""Running a stage of a task over its prompts: in batches, shared among processes, and resumable."""

import io
import time
import warnings
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import groupby, islice
from pathlib import Path

import numpy as np

from attribution.analysis.tasks.cases import Case
from attribution.analysis.tasks.sums import Sums
from dictionaries.distributed import World
from dictionaries.progress import progress
from graphs.io.atomic import write_atomically

Work = Callable[[Sequence[Case]], Sums]

_WORK_A_SAVE = 20  # so that saving takes at most a twentieth of the time
_MOST_FILES = 100  # of stopped runs for one path
_MOST_COUNTED = 50_000  # keys in a table whose name starts with `counts`


class Schedule:
    """All processes hold the same sums. The leader keeps them at `path`, for a run that is stopped.

    A stage goes through its prompts in a fixed order, so any number of processes can resume it.
    """

    def __init__(self, world: World, path: Path | None, request: str, batch_sizes: Mapping[int, int]) -> None:
        self._world = world
        self._request = request
        self._path: Path | None
        self._path, sums = self._resumed(path) if path and world.is_main else (None, Sums())
        self._batch_sizes = world.all_gather(batch_sizes)[0]  # by length
        self.sums: Sums = world.all_gather(sums)[0]
        self._next_save = 0.0

    def run(self, stage: str, cases: Sequence[Case], work: Work, title: str | None = None) -> None:
        """Adds `work`'s sums for all the cases that this stage has not yet done."""
        world = self._world
        done = int(self.sums["done"].get((stage,), 0))
        batches = self._batches(sorted(cases, key=lambda case: len(case.tokens))[done:])
        with progress(title or stage, len(cases) - done, shown=world.is_main, unit="prompts") as bar:
            while shared := list(islice(batches, world.size)):
                batch_sums = work(shared[world.rank]) if world.rank < len(shared) else Sums()
                for part in world.all_gather(batch_sums):
                    self.sums.merge(part)
                for name in [name for name in self.sums.tables if name.startswith("counts")]:
                    self.sums.trim(name, _MOST_COUNTED)
                self.sums.add("done", (stage,), n_done := sum(map(len, shared)))
                bar.update(n_done)
                if time.monotonic() >= self._next_save:
                    self._save()
        self._save()

    def finish(self) -> None:
        if self._path is not None:
            self._path.unlink(missing_ok=True)

    def _batches(self, cases: Sequence[Case]) -> Iterator[list[Case]]:
        """Prompts of one length need no padding."""
        for length, alike in groupby(cases, key=lambda case: len(case.tokens)):
            while batch := list(islice(alike, self._batch_sizes[length])):
                yield batch

    def _save(self) -> None:
        if self._path is None:
            return
        start = time.monotonic()
        image = io.BytesIO()
        np.savez(image, allow_pickle=False, request=np.array(self._request), **dict(self.sums.arrays()))
        write_atomically(self._path, image.getbuffer())
        self._next_save = start + _WORK_A_SAVE * (time.monotonic() - start)

    def _resumed(self, usual: Path) -> tuple[Path, Sums]:
        """This task's file and its sums so far. Another's file is left alone, so that it can resume too."""
        names = [usual, *(usual.with_suffix(f".{n}.progress") for n in range(2, _MOST_FILES))]
        for path in filter(Path.is_file, names):
            with (
                suppress(ValueError, LookupError, TypeError, EOFError, zipfile.BadZipFile),
                path.open("rb") as file,
                np.load(file, allow_pickle=False) as arrays,
            ):
                if arrays["request"] == self._request:
                    return path, Sums.of_arrays(arrays)
        if (free := next((path for path in names if not path.exists()), None)) is None:
            raise FileExistsError(f"{usual} and the files numbered like it are of other runs: delete some")
        if free != usual:
            warnings.warn(
                f"{usual} is of other prompts or settings, or is damaged. It is kept for that run to resume, "
                f"and this task starts anew in {free}",
                stacklevel=2,
            )
        return free, Sums()
