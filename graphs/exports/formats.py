"""Each format is a function from a graph to its files' contents, and a row here."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from graphs.exports.graphml import graphml, mean_graphml
from graphs.exports.mib import mib
from graphs.exports.neuronpedia import neuronpedia
from graphs.exports.spreadsheets import TASK_TABLES, edges_csv, terms_csv
from graphs.io.atomic import check_replaceable, check_writable, write_output
from graphs.io.hdf5 import is_hdf5
from graphs.schema.tables import GraphData
from graphs.schema.tasks import TaskResult
from graphs.viewer.page import page

# By format: its suffix, and for each file what is added to the name, and its content.
FORMATS: dict[str, tuple[str, dict[str, Callable[[GraphData], str]]]] = {
    "html": (".html", {"": page}),
    "neuronpedia": (".json", {"": neuronpedia}),
    "mib": (".json", {"": mib}),
    "graphml": (".graphml", {"": graphml}),
    "csv": (".csv", {"": edges_csv, "-terms": terms_csv}),
}
# Those that differ for a task's file.
_OF_TASKS: dict[str, dict[str, Callable[[TaskResult], str]]] = {
    "graphml": {"": mean_graphml},
    "csv": TASK_TABLES,
}


def export(data: GraphData, path: Path, format: str | None, overwrite: bool, **ids: str | None) -> list[Path]:
    """`ids` are those on Neuronpedia."""
    format = format or next(
        (name for name, known in FORMATS.items() if known[0] == path.suffix.lower()), None
    )
    if format not in FORMATS:
        what = f"{format!r} is not a format" if format else f"the name {path.name} does not tell the format"
        raise ValueError(f"{what}: choose one of {', '.join(FORMATS)}")
    check_writable(path)
    contents = {added: partial(content, data) for added, content in FORMATS[format][1].items()}
    if format == "neuronpedia":
        contents = {"": partial(neuronpedia, data, **ids)}
    elif any(ids.values()):
        raise ValueError(f"a model id and a source set are for Neuronpedia: leave them out for {format}")
    if data.task is not None and format in _OF_TASKS:
        contents = {added: partial(content, data.task) for added, content in _OF_TASKS[format].items()}
    files = {path.with_stem(path.stem + added): content for added, content in contents.items()}
    for file in files:
        if is_hdf5(file):
            raise FileExistsError(f"{file} is a graph's own file, and is left as it is: choose another name")
        if overwrite:
            check_writable(file)
        else:
            check_replaceable(file, "replace it (--overwrite)")
    for file, text in [(file, content()) for file, content in files.items()]:
        write_output(file, text.encode())
    return list(files)
