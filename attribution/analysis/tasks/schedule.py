"""Running a stage of a task over its prompts: in batches, shared among processes, and resumable."""

import io
import math
import sys
import time
import warnings
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import groupby, islice
from pathlib import Path

import numpy as np
from tqdm import tqdm

from attribution.analysis.tasks.cases import Case
from attribution.analysis.tasks.sums import Sums
from dictionaries.distributed import World
from dictionaries.progress import progress
from graphs.io.atomic import write_atomically
from graphs.schema.tokens import printable

Work = Callable[[Sequence[Case]], Sums]

BatchSizes = Mapping[tuple[int, ...], int]  # by the shape of a case
_WORK_A_SAVE = 20  # so that saving takes at most a twentieth of the time
_MOST_FILES = 100  # of stopped runs for one path
_MOST_COUNTED = 50_000  # keys in a table whose name starts with `counts`


class Schedule:
    """All processes hold the same sums. The leader keeps them at `path`, for a run that is stopped.

    A stage goes through its prompts in a fixed order, so any number of processes can resume it.
    """

    def __init__(self, world: World, path: Path | None = None, request: str = "") -> None:
        self._world = world
        self._request = request
        self._path: Path | None
        self._path, sums = self._resumed(path) if path and world.is_main else (None, Sums())
        self.sums: Sums = world.all_gather(sums)[0]
        self._next_save = 0.0

    def run(
        self, stage: str, cases: Sequence[Case], work: Work, sizes: BatchSizes, title: str | None = None
    ) -> None:
        """Adds `work`'s sums for all the cases that this stage has not yet done."""
        done = int(self.sums["done"].get((stage,), 0))
        left = sorted(cases, key=lambda case: case.shape)[done:]
        with progress(title or stage, len(left), shown=self._world.is_main, unit="prompts") as bar:
            for n_done, parts in self._rounds(left, work, sizes):
                for part in parts:
                    self.sums.merge(part)
                for name in [name for name in self.sums.tables if name.startswith("counts")]:
                    self.sums.trim(name, _MOST_COUNTED)
                self._count(stage, n_done)
                bar.update(n_done)
        self._save()

    def total(self, cases: Sequence[Case], work: Work, sizes: BatchSizes) -> Sums:
        """`work`'s sums for a few cases of one shape, which are not added to the task's."""
        found = Sums()
        for _, parts in self._rounds(cases, work, sizes):
            for part in parts:
                found.merge(part)
        return found

    def repeat(self, stage: str, n: int, step: Callable[[int], None]) -> None:
        """Takes those of `n` steps that are still to do. Each keeps all its state in the sums."""
        done = int(self.sums["done"].get((stage,), 0))
        with progress(stage, n - done, shown=self._world.is_main, unit="steps") as bar:
            for number in range(done, n):
                step(number)
                self._count(stage, 1)
                bar.update()
        self._save()

    def agreed(self, sizes: BatchSizes) -> BatchSizes:
        """The leader's, since each process has found its own from the memory that it saw free."""
        return self._world.all_gather(sizes)[0]

    def tell(self, line: str) -> None:
        """Shows the user a line while the work goes on."""
        if self._world.is_main:
            tqdm.write(printable(line), sys.stderr)

    def finish(self) -> None:
        if self._path is not None:
            self._path.unlink(missing_ok=True)

    def _rounds(
        self, cases: Sequence[Case], work: Work, sizes: BatchSizes
    ) -> Iterator[tuple[int, list[Sums]]]:
        """Each process takes a batch. A round gives how many cases it had, and each process's sums."""
        world = self._world
        batches = self._batches(cases, sizes)
        while shared := list(islice(batches, world.size)):
            own = work(shared[world.rank]).close() if world.rank < len(shared) else Sums()
            yield sum(map(len, shared)), world.all_gather(own)

    def _batches(self, cases: Sequence[Case], sizes: BatchSizes) -> Iterator[tuple[Case, ...]]:
        """Prompts of one shape need no padding. A few are still shared among the processes."""
        share = math.ceil(len(cases) / self._world.size)
        for shape, alike in groupby(cases, key=lambda case: case.shape):
            while batch := tuple(islice(alike, min(share, sizes[shape]))):
                yield batch

    def _count(self, stage: str, n_done: int) -> None:
        self.sums.add("done", (stage,), n_done)
        if time.monotonic() >= self._next_save:
            self._save()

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
