"""Tracing a file of prompts into a folder, alone or shared among torchrun's processes."""

import re
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import torch
from tqdm import tqdm

from attribution.inputs.prompt_files import Entry
from attribution.models.model import Model
from dictionaries.distributed import World, join_world
from dictionaries.progress import progress
from graphs import Graph
from graphs.io.atomic import check_writable, locked
from graphs.io.hdf5 import holds_something_else, read_provenance
from graphs.schema.tokens import printable

# Gives the computation's key, which needs no pass of the model, and the work that gives its graph.
Prepare = Callable[[Entry], tuple[str, Callable[[], Graph]]]


@dataclass(frozen=True)
class TracedPrompt:
    line: int
    path: Path
    status: Literal["traced", "reused", "failed"]  # reused: an earlier run had traced this very request
    error: str | None
    warnings: list[str]


def _with_file_names(entries: Sequence[Entry]) -> list[Entry]:
    """Without a name of its own, a graph is numbered by its prompt. Blank lines do not count."""
    named = []
    first_with: dict[str, Entry] = {}
    for count, entry in enumerate(entries, 1):
        name = f"{count:05}" if entry.name is None else entry.name.removesuffix(".h5")
        problem = entry.problem
        if not re.fullmatch(r"\w[\w .,+=@-]{0,99}", name):
            problem = f"{name!r} cannot name a file: use up to 100 letters, digits, spaces and .,+=@-_"
            name = f"{count:05}"
        elif (first := first_with.setdefault(name.casefold(), entry)) is not entry:  # some disks ignore case
            problem = f"{first.unit} {first.line} has the name {name} too: give each prompt its own"
        named.append(replace(entry, name=name, problem=problem))
    return named


@dataclass
class Batch:
    """One run over a folder."""

    out: Path
    prepare: Prepare
    model: Model
    overwrite: bool

    def trace(self, entries: Sequence[Entry]) -> list[TracedPrompt]:
        """Traces this process's share, and returns all results. torchrun stops all if one leaves early."""
        taken = f"another run is tracing into {self.out}: wait for it, or choose another folder"
        with exclusive_world(self.model.device, self.out / "prompts", taken) as world:
            share = _with_file_names(entries)[world.rank :: world.size]
            results = []
            with progress("Tracing", len(share), unit="prompts") as bar:
                for entry in share:
                    results.append(result := self._trace(entry, self.out / f"{entry.name}.h5"))
                    if result.error is not None:
                        tqdm.write(printable(f"line {entry.line}: {result.error}"), sys.stderr)
                    bar.update()
            return sorted(
                (result for part in world.all_gather(results) for result in part), key=lambda r: r.line
            )

    def _trace(self, entry: Entry, path: Path) -> TracedPrompt:
        """Traces one line, or reports why not. A full disk is not the line's fault, and ends the run."""
        try:
            if entry.problem is not None:
                raise ValueError(entry.problem)
            request, work = self.prepare(entry)
            if holds_something_else(path):
                raise ValueError(
                    f"{path} is not a graph, and is left as it is: move it, or rename the prompt"
                )
            if path.is_file() and path.stat().st_size and not self.overwrite:
                return TracedPrompt(entry.line, path, "reused", None, self._reuse(path, request))
            check_writable(path)
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", UserWarning)  # they go into the result
                graph = work()
        except (ValueError, IsADirectoryError, PermissionError, torch.OutOfMemoryError) as error:
            return TracedPrompt(entry.line, path, "failed", str(error), [])
        graph.save(path)
        return TracedPrompt(entry.line, path, "traced", None, graph.provenance.warnings)

    def _reuse(self, path: Path, request: str) -> list[str]:
        """Refuses a graph that is not the one asked for, or else returns its warnings."""
        provenance = read_provenance(path)
        remedy = "choose another folder, or replace it (--overwrite)"
        if provenance.request != request:
            raise ValueError(
                f"{path} is of another prompt, target, model or settings, and is left as it is: {remedy}"
            )
        return [
            *(f"since it was traced, it was {revision}" for revision in provenance.revisions),
            *provenance.warnings,
        ]


@contextmanager
def exclusive_world(device: torch.device, path: Path | None, refusal: str) -> Iterator[World]:
    """This run's processes, whose leader holds the lock on any `path`. A second run gets the `refusal`."""
    with join_world(device) as world, ExitStack() as lock:

        def is_taken() -> bool:
            try:
                if path is not None:
                    lock.enter_context(locked(path, wait=False))
            except TimeoutError:
                return True
            return False

        if world.broadcast(is_taken):
            raise FileExistsError(refusal)
        yield world
