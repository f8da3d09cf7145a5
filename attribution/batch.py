"""Tracing a file of prompts into a folder, alone or shared among torchrun's processes."""

import sys
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch
from tqdm import tqdm

from attribution.prompt_files import Entry
from dictionaries.progress import progress
from dictionaries.team import joined
from graphs import Graph
from graphs.io.atomic import check_writable
from graphs.io.hdf5 import holds_something_else, read_provenance
from graphs.schema.tokens import printable

# Gives the request's hash, which needs no pass of the model, and the work that gives its graph.
Prepare = Callable[[Entry], tuple[str, Callable[[], Graph]]]


@dataclass(frozen=True)
class TracedPrompt:
    line: int
    path: Path
    status: Literal["traced", "reused", "failed"]  # reused: an earlier run had traced this very request
    error: str | None
    warnings: list[str]


def trace_entries(
    entries: Sequence[Entry], out: Path, prepare: Prepare, overwrite: bool, device: torch.device
) -> list[TracedPrompt]:
    """Every process returns all results. None leaves early, because torchrun would then stop the others."""
    with joined(device) as team:
        own, results = entries[team.rank :: team.size], []
        with progress("Tracing", len(own), unit="prompts") as bar:
            for entry in own:
                results.append(result := _trace(entry, out / f"{entry.name}.h5", prepare, overwrite))
                if result.error is not None:
                    tqdm.write(printable(f"line {entry.line}: {result.error}"), sys.stderr)
                bar.update()
        return sorted((result for part in team.gathered(results) for result in part), key=lambda r: r.line)


def _trace(entry: Entry, path: Path, prepare: Prepare, overwrite: bool) -> TracedPrompt:
    """A full disk is not the line's fault, and ends the run."""
    try:
        if entry.problem is not None:
            raise ValueError(entry.problem)
        check_writable(path)
        request, work = prepare(entry)
        if holds_something_else(path):
            raise ValueError(f"{path} is not a graph, and is left as it is: move it, or rename the prompt")
        if path.exists() and path.stat().st_size and not overwrite:
            if (made := read_provenance(path)).request == request:
                since = [f"since it was traced, it was {revision}" for revision in made.revisions]
                return TracedPrompt(entry.line, path, "reused", None, [*since, *made.warnings])
            raise ValueError(
                f"{path} is of another prompt, target or settings, and is left as it is: choose another "
                "folder, or replace it (--overwrite)"
            )
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)  # they go into the result
            graph = work()
    except (ValueError, IsADirectoryError, torch.OutOfMemoryError) as error:
        return TracedPrompt(entry.line, path, "failed", str(error), [])
    graph.save(path)
    return TracedPrompt(entry.line, path, "traced", None, graph.provenance.warnings)
