"""The one way in which a graph's file changes: under a lock, from what it holds at that moment."""

import shutil
import warnings
from collections.abc import Callable
from dataclasses import replace
from itertools import count
from pathlib import Path

from graphs.analysis.entries import changed, entries_of, with_entries
from graphs.io import hdf5
from graphs.io.atomic import check_writable, locked
from graphs.schema.tables import GraphData, same_graph
from graphs.schema.work import TABLES, Seen


def read(path: Path) -> GraphData:
    return _seen_in(hdf5.read(path), path)


def update(path: Path, change: Callable[[GraphData], GraphData]) -> GraphData:
    """Applies `change` to what the file holds, and saves the result there."""
    check_writable(path)
    with locked(path):
        data = change(read(path))
        hdf5.write(data, path)
    return _seen_in(data, path)


def save(data: GraphData, path: Path, overwrite: bool = False) -> GraphData:
    """Saves a graph with the work that the file has and it lacks. Work that does not fit is set aside.

    Returns the graph as it was given, but that it now counts its changes from this save.
    """
    check_writable(path)
    with locked(path):
        result = data
        if hdf5.is_hdf5(path) and not overwrite:
            result, lost = _joined_with_file(data, path)
            if lost:
                _set_aside(path, lost)
        hdf5.write(result, path)
    return _seen_in(data, path)


def save_beside(data: GraphData, path: Path) -> Path:
    """Saves a graph beside `path`, under a numbered name that is not taken."""
    for number in count(2):
        with locked(name := path.with_stem(f"{path.stem}-{number}")):
            if not name.exists():
                hdf5.write(data, name)
                break
    return name


def _seen_in(data: GraphData, path: Path) -> GraphData:
    final = path.resolve()
    others = {file: seen for file, seen in data.files.items() if file != final}
    return replace(data, files={**others, final: _state(data)})


def _state(data: GraphData) -> Seen:
    return Seen(entries_of(data), list(data.sweeps), list(data.provenance.revisions))


def _joined_with_file(ours: GraphData, path: Path) -> tuple[GraphData, str]:
    """The graph to save, and in words what the file has that is not in it."""
    try:
        theirs = hdf5.read(path)
    except ValueError:
        return ours, "content that this qktrace cannot read"
    in_file = _state(theirs)
    if not same_graph(ours.provenance, theirs.provenance):
        has_work = in_file.sweeps or any(in_file.entries.values())
        return ours, "another graph, with annotations or sweeps" if has_work else ""

    seen = ours.files.get(path.resolve(), Seen())
    now = _state(ours)
    names = {table: {**seen.entries[table], **now.entries[table]} for table in TABLES}
    entries = changed(
        in_file.entries,
        changes={table: {name: now.entries[table].get(name) for name in names[table]} for table in TABLES},
        before={table: {name: [seen.entries[table].get(name)] for name in names[table]} for table in TABLES},
    )
    added = [sweep for sweep in ours.sweeps[len(seen.sweeps) :] if sweep not in theirs.sweeps]
    # A graph that has only gained work leaves the file's nodes. One that is saved unchanged means to restore.
    keeps_nodes = now.revisions == seen.revisions and now != seen
    result = with_entries(replace(theirs if keeps_nodes else ours, sweeps=theirs.sweeps + added), entries)

    if len(entries_of(result)["supernodes"]) < len(entries["supernodes"]):
        if not keeps_nodes:
            return result, "supernodes with nodes that the new graph lacks"
        return with_entries(replace(ours, sweeps=result.sweeps), entries), "another pruning of this graph"
    both_revised = seen.revisions is not None and seen.revisions not in (in_file.revisions, now.revisions)
    return (
        result,
        "another pruning or expansion" if both_revised and in_file.revisions != now.revisions else "",
    )


def _set_aside(path: Path, what: str) -> None:
    """It is a copy, so that `path` is never missing."""
    names = (path.with_stem(f"{path.stem}.kept-{number}") for number in count(1))
    kept = next(name for name in names if not name.exists())
    shutil.copy2(path, kept)
    warnings.warn(f"{path} had {what}, so it is kept as {kept}", stacklevel=4)
