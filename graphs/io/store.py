"""The one way in which a graph's file changes: under a lock, from what it holds at that moment."""

import shutil
import warnings
from collections.abc import Callable, Container
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

from graphs.io import hdf5
from graphs.io.atomic import check_writable, locked
from graphs.io.merge import edits_between, entries_of, merge, with_entries
from graphs.io.term_merge import with_terms_of, with_tests_of
from graphs.schema.annotations import Entries, Snapshot
from graphs.schema.lookup import Lookup
from graphs.schema.patching import latest
from graphs.schema.tables import GraphData, same_graph
from graphs.schema.tasks import TaskResult

_OF_EDGES = ("edge_ranking", "edge_faithfulness", "edge_areas")
_LOST_MEMBERS = "supernodes with nodes that the new graph lacks"


def check_destination(path: Path | None) -> None:
    """Refuses a path that a graph or a task must not be saved at. Call it before the work that fills it."""
    if path is not None:
        check_writable(path)
        if hdf5.holds_something_else(path):
            raise FileExistsError(f"{path} is not a graph, and is left as it is: choose another name")


def read(path: Path) -> GraphData:
    return _with_snapshot(hdf5.read(path), path)


def update(path: Path, change: Callable[[GraphData], GraphData]) -> GraphData:
    """Applies `change` to what the file holds, and saves the result there."""
    check_writable(path)
    with locked(path):
        old = read(path)
        data = change(old)
        if _lacks_members(data, entries_of(old)):
            _set_aside(path, _LOST_MEMBERS)
        hdf5.write(data, path)
    return _with_snapshot(data, path)


def save(data: GraphData, path: Path, overwrite: bool = False) -> GraphData:
    """Saves a graph with the work that the file has and it lacks. Work that does not fit is set aside.

    Returns the graph as it was given, but that it now counts its changes from this save.
    """
    check_writable(path)
    with locked(path):
        if not overwrite:
            check_destination(path)
        result = data
        if hdf5.is_hdf5(path) and not overwrite:
            result, lost = _merged_with_file(data, path)
            if lost:
                _set_aside(path, lost)
        hdf5.write(result, path)
    return _with_snapshot(data, path)


def save_beside(data: GraphData, path: Path, taken: Container[Path]) -> Path:
    """Saves a graph at `path`, or if that exists or is `taken`, beside it under a numbered name."""
    for number in count(1):
        with locked(name := path.with_stem(f"{path.stem}-{number}") if number > 1 else path):
            if not name.exists() and name not in taken:
                hdf5.write(data, name)
                break
    return name


def _with_snapshot(data: GraphData, path: Path) -> GraphData:
    final = path.resolve()
    others = {file: seen for file, seen in data.files.items() if file != final}
    return replace(data, files={**others, final: _snapshot(data)})


def _snapshot(data: GraphData) -> Snapshot:
    return Snapshot(entries_of(data), list(data.sweeps), list(data.provenance.revisions), data.why)


def _merged_with_file(ours: GraphData, path: Path) -> tuple[GraphData, str]:
    """The graph to save, and in words what the file has that is not in it."""
    try:
        theirs = hdf5.read(path)
    except ValueError:
        return ours, "content that this qktrace cannot read"
    in_file = _snapshot(theirs)
    has_work = bool(in_file.sweeps or in_file.entries)
    if theirs.task and ours.task and theirs.task.request != ours.task.request:
        return ours, "the results of a task with other prompts or settings"
    if not same_graph(ours, theirs):
        if theirs.task and not ours.task:
            return ours, "the results of a task"
        return ours, "another graph, with annotations or sweeps" if has_work else ""

    seen = ours.files.get(path.resolve(), Snapshot())
    now = _snapshot(ours)
    # A file with no work at all may have been made anew, so it is not taken to have removed ours.
    entries = merge(in_file.entries, edits_between(seen.entries if has_work else {}, now.entries))
    shared: dict[str, Any] = {
        "sweeps": theirs.sweeps + [sweep for sweep in ours.sweeps if sweep not in theirs.sweeps],
        "extensions": {**ours.extensions, **theirs.extensions},
        "task": _with_circuits(ours.task, theirs.task)
        if ours.task and theirs.task
        else ours.task or theirs.task,
        "patchings": latest([*theirs.patchings, *ours.patchings]),
    }
    older, newer = (ours, theirs) if ours.why in (None, seen.why) and theirs.why else (theirs, ours)
    # The file's nodes stay unless we have changed ours, or are saving the original of our own pruning.
    is_restoring = now == seen and in_file.revisions in seen.saved_since
    keeps_nodes = now.revisions == seen.revisions and not is_restoring
    seen.saved_since.append(now.revisions)
    for base in (theirs, ours) if keeps_nodes else (ours,):
        joined = replace(with_tests_of(with_terms_of(base, older), newer), **shared)
        result = with_entries(joined, entries)
        if not _lacks_members(result, entries):
            break
    if _lacks_members(result, in_file.entries):
        return result, _LOST_MEMBERS
    is_anothers = seen.revisions is not None and in_file.revisions not in (seen.revisions, *seen.saved_since)
    return result, "another pruning or expansion" if base is ours and is_anothers else ""


def _with_circuits(ours: TaskResult, theirs: TaskResult) -> TaskResult:
    """Two results of one task differ only in the circuits that were judged since, and in their edges."""
    ranked = ours if ours.edge_ranking else theirs
    edges: dict[str, Any] = {name: getattr(ranked, name) for name in _OF_EDGES}
    known = [set(circuit.members) for circuit in ours.circuits]
    others = [circuit for circuit in theirs.circuits if set(circuit.members) not in known]
    is_behind = others and len(theirs.circuits) == len(others) + len(known)
    return replace(theirs if is_behind else replace(ours, circuits=[*others, *ours.circuits]), **edges)


def _lacks_members(data: GraphData, entries: Entries) -> bool:
    members = {node for table, node in entries if table == "supernodes"}
    return not members <= Lookup(data).row_of.keys()


def _set_aside(path: Path, what: str) -> None:
    """It is a copy, so that `path` is never missing."""
    names = (path.with_stem(f"{path.stem}.kept-{number}") for number in count(1))
    kept = next(name for name in names if not name.exists())
    shutil.copy2(path, kept)
    warnings.warn(f"{path} had {what}, so it is kept as {kept}", stacklevel=4)
