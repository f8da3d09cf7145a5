"""Tracing a file of prompts into a folder, alone or shared among torchrun's processes."""

import sys
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
from tqdm import tqdm

from attribution.prompt_files import Entry
from attribution.targets import Target, Token
from attribution.tracing.request import has_own_position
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


def target_of(entry: Entry, target: Target, against: Token | None, position: int | None) -> dict[str, Any]:
    """The arguments of one line's trace. Its own target takes the place of the shared one."""
    shared = {
        "target": target,
        "against": None if "target" in entry.target else against,
        "position": None if has_own_position(entry.target.get("target")) else position,
    }
    return {**shared, **entry.target}


def trace_entries(
    entries: Sequence[Entry], out: Path, prepare: Prepare, overwrite: bool, device: torch.device
) -> list[TracedPrompt]:
    """Traces this process's share, and returns all results. torchrun stops all if one leaves early."""
    with joined(device) as team:
        share = entries[team.rank :: team.size]
        results = []
        with progress("Tracing", len(share), unit="prompts") as bar:
            for entry in share:
                results.append(result := _trace(entry, out / f"{entry.name}.h5", prepare, overwrite))
                if result.error is not None:
                    tqdm.write(printable(f"line {entry.line}: {result.error}"), sys.stderr)
                bar.update()
        return sorted((result for part in team.gathered(results) for result in part), key=lambda r: r.line)


def _trace(entry: Entry, path: Path, prepare: Prepare, overwrite: bool) -> TracedPrompt:
    """Traces one line, or reports why not. A full disk is not the line's fault, and ends the run."""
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
