"""The graph file: HDF5, one compressed dataset a column.

docs/reference/file-formats.md is its specification.
"""

import io
import json
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, fields
from itertools import pairwise
from pathlib import Path
from typing import Any, TypeVar

import h5py
import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from graphs.io.atomic import write_atomically
from graphs.io.migrations import absent_from, migrated
from graphs.io.soundness import checked, plain_dataset
from graphs.schema.annotations import Annotations
from graphs.schema.features import FeatureTable
from graphs.schema.lookup import Lookup
from graphs.schema.names import Head, Triple
from graphs.schema.records import Component
from graphs.schema.sweeps import Sweep
from graphs.schema.tables import Cosines, Edges, GraphData, HeadEffects, Nodes, Provenance, Tokens
from graphs.schema.tasks import TaskResult
from graphs.schema.terms import TermMatrix

FORMAT = "qktrace-graph"
FORMAT_VERSION = 5

Read = TypeVar("Read")

_TABLES = {
    "predictions": Tokens,
    "twin_predictions": Tokens,
    "targets": Tokens,
    "against": Tokens,
    "nodes": Nodes,
    "edges": Edges,
    "likenesses": Cosines,
    "term_likenesses": Cosines,
    "head_effects": HeadEffects,
    "features": FeatureTable,
}
_ARRAYS = ("direction", "output_weights", "effect_sizes", "searched", "opened")
_MATRICES = {  # each field's group
    "matrices": "qk",
    "writer_matrices": "qk_writes",
    "twin_matrices": "qk_twin",
    "twin_writer_matrices": "qk_twin_writes",
}
_TRIPLE = ("layer", "head", "query", "key")
_MATRIX_ROWS = ("score_row", "attention_row", "value_norms", "gradient_row")
_QUERY_COLUMNS = ("query_effects", "query_attention")
_MATRIX_ARRAYS = ("values", *_MATRIX_ROWS, *_QUERY_COLUMNS)
_CHUNK_BYTES = 2**20  # columns are read whole, and h5py's own small chunks compress less well


def write(data: GraphData, path: Path) -> None:
    # Built in memory, so that a full disk is an ordinary error and not one inside the HDF5 library.
    image = io.BytesIO()
    with h5py.File(image, "w", libver=("v110", "v110")) as file:
        file.attrs["format"] = np.bytes_(FORMAT)
        file.attrs["format_version"] = FORMAT_VERSION
        _put(file, "", {"provenance": [json.dumps(asdict(data.provenance))], "token_ids": data.token_ids})
        _put(file, "", {"annotations": [json.dumps(asdict(data.annotations))]})
        _put(file, "spellings", {"token": list(data.spellings)})
        spellings = [np.frombuffer(spelling, np.uint8) for spelling in data.spellings.values()]
        _put_ragged(file, "spellings/bytes", spellings, np.uint8)
        for name in _TABLES:
            _put(file, name, vars(getattr(data, name)))
        _put(file, "", {name: getattr(data, name) for name in _ARRAYS})
        _put(file, "supernodes", {"name": np.array(list(data.supernodes), dtype=np.str_)})
        _put_ragged(file, "supernodes/nodes", list(data.supernodes.values()), np.int32)
        _put(file, "nodes", {"name": Lookup(data).names})
        for name, group in _MATRICES.items():
            _put_matrices(file, group, getattr(data, name))
        _put_records(file, "sweeps", data.sweeps)
        _put_records(file, "task", [data.task] if data.task else [])
    write_atomically(path, image.getbuffer())


def read(path: Path) -> GraphData:
    return _read(path, lambda file: checked(_get_graph(file)))


def read_provenance(path: Path) -> Provenance:
    return _read(path, _get_provenance)


@contextmanager
def _opened(path: Path) -> Iterator[h5py.File]:
    """By name, HDF5 would refuse a file that the user has open with other flags."""
    with path.open("rb") as raw, h5py.File(raw, "r") as file:
        yield file


def _read(path: Path, get: Callable[[h5py.File], Read]) -> Read:
    if not path.is_file():
        problem = "is not a file" if path.exists() else "does not exist"
        raise FileNotFoundError(f"{path} {problem}: give a graph that `qktrace trace` wrote")
    foreign = f"{path} is not a qktrace graph: give a file that `qktrace trace` wrote"
    if not h5py.is_hdf5(path):
        raise ValueError(foreign)
    try:
        with _opened(path) as file:
            version = int(file.attrs["format_version"]) if _is_ours(file) else None
            if version in range(1, FORMAT_VERSION + 1):
                return get(file)
    except (OSError, LookupError, ValueError, TypeError, AttributeError, RuntimeError, MemoryError) as error:
        raise ValueError(f"{path} is damaged ({error}): restore it, or trace the prompt again") from error
    if version is None:
        raise ValueError(foreign)
    raise ValueError(
        f"{path} has format version {version}, and this qktrace reads versions up to {FORMAT_VERSION}: "
        "upgrade qktrace"
    )


def is_hdf5(path: Path) -> bool:
    return path.is_file() and h5py.is_hdf5(path)


def holds_something_else(path: Path) -> bool:
    """Whether `path` is a file with content, and not a graph of any version."""
    if not path.is_file() or path.stat().st_size == 0:
        return False
    try:
        with _opened(path) as file:
            return not _is_ours(file)
    except OSError:
        return not h5py.is_hdf5(path)  # a graph that was cut short may be replaced


def _is_ours(file: h5py.File) -> bool:
    return np.array_equal(file.attrs.get("format"), np.bytes_(FORMAT))


def _put(file: h5py.File, group: str, columns: Mapping[str, ArrayLike]) -> None:
    for name, column in columns.items():
        array = np.asarray(column)
        if array.dtype.kind == "U":
            array = np.strings.encode(array, "utf-8")
        if group == "edges" and name == "heads_direct" and np.array_equal(array, columns["heads"]):
            file[f"{group}/{name}"] = file[f"{group}/heads"]  # one dataset under two names
            continue
        file.create_dataset(f"{group}/{name}", data=array, **(_storage(array) if array.size else {}))


def _storage(array: NDArray[Any]) -> dict[str, Any]:
    """How h5py is to compress and checksum a column, in chunks of whole rows."""
    n_rows = min(len(array), max(1, _CHUNK_BYTES // array[:1].nbytes))
    is_dense = 4 * np.count_nonzero(array) > array.size  # shuffling would scatter a few numbers' bytes
    return {
        "chunks": (n_rows, *array.shape[1:]),
        "compression": "gzip",
        "shuffle": bool(is_dense),
        "fletcher32": True,
    }


def _get(file: h5py.File, name: str) -> NDArray[Any]:
    array = plain_dataset(file, name)[()]
    return np.strings.decode(array, "utf-8") if array.dtype.kind == "S" else array


def _put_ragged(file: h5py.File, group: str, rows: Sequence[ArrayLike], dtype: DTypeLike) -> None:
    data = np.concatenate([np.empty(0, dtype), *(np.asarray(row, dtype).ravel() for row in rows)])
    _put(file, group, {"data": data, "offsets": np.cumsum([0, *map(np.size, rows)])})


def _get_ragged(file: h5py.File, group: str) -> list[NDArray[Any]]:
    data = _get(file, f"{group}/data")
    return [data[start:end] for start, end in pairwise(_get(file, f"{group}/offsets"))]


def _put_records(file: h5py.File, group: str, records: Sequence[Any]) -> None:
    documents = (json.dumps(asdict(record)).encode() for record in records)
    _put_ragged(file, group, [np.frombuffer(document, np.uint8) for document in documents], np.uint8)


def _get_records(file: h5py.File, group: str, record: type[Read]) -> list[Read]:
    return [_parsed(record, document.tobytes()) for document in _get_ragged(file, group)]


def _put_matrices(file: h5py.File, group: str, matrices: Mapping[Triple, TermMatrix]) -> None:
    triples = np.array([(*head, query, key) for head, query, key in matrices], dtype=np.int32).reshape(-1, 4)
    _put(file, group, dict(zip(_TRIPLE, triples.T, strict=True)))
    _put(file, group, {"soft_cap": np.array([m.soft_cap or 0 for m in matrices.values()], dtype=np.float64)})
    for field in _MATRIX_ARRAYS:
        arrays = (getattr(matrix, field) for matrix in matrices.values())
        _put_ragged(
            file, f"{group}/{field}", [() if array is None else array for array in arrays], np.float64
        )
    rows: dict[Component, int] = {}
    for side in ("queries", "keys"):
        indices = [[rows.setdefault(c, len(rows)) for c in getattr(m, side)] for m in matrices.values()]
        _put_ragged(file, f"{group}/{side}", indices, np.int32)
    columns = {f.name: np.array([getattr(c, f.name) for c in rows], dtype=f.type) for f in fields(Component)}
    _put(file, f"{group}/components", columns)


def _get_matrices(file: h5py.File, group: str) -> dict[Triple, TermMatrix]:
    columns = (_get(file, f"{group}/components/{field.name}").tolist() for field in fields(Component))
    components = [Component(*row) for row in zip(*columns, strict=True)]
    triples = (_get(file, f"{group}/{name}").tolist() for name in (*_TRIPLE, "soft_cap"))
    ragged = (_get_ragged(file, f"{group}/{name}") for name in ("queries", "keys", *_MATRIX_ARRAYS))
    matrices = {}
    for layer, number, query, key, cap, rows, keys, *rest in zip(*triples, *ragged, strict=True):
        arrays: dict[str, Any] = dict(zip(_MATRIX_ARRAYS, rest, strict=True))
        if not (
            len(arrays["gradient_row"]) or len(arrays["query_effects"])
        ):  # a twin's terms have no effects
            arrays |= {"gradient_row": None, "query_effects": None}
        sizes = dict.fromkeys(_MATRIX_ROWS, query + 1) | dict.fromkeys(_QUERY_COLUMNS, len(rows))
        if not 0 <= key <= query or any(arrays[n] is not None and len(arrays[n]) != sizes[n] for n in sizes):
            raise ValueError("a term matrix does not fit its attention row or its query components")
        arrays["values"] = arrays["values"].reshape(len(rows), len(keys))
        head = Head(layer, number)
        sides = tuple(components[i] for i in rows), tuple(components[i] for i in keys)
        matrices[Triple(head, query, key)] = TermMatrix(
            str(head), query, key, *sides, soft_cap=cap or None, **arrays
        )
    return matrices


def _get_columns(file: h5py.File, group: str, table: Any, absent: Container[str]) -> dict[str, NDArray[Any]]:
    names = (field.name for field in fields(table) if f"{group}/{field.name}" not in absent)
    columns = {name: _get(file, f"{group}/{name}") for name in names}
    if len({len(column) for column in columns.values()}) > 1:
        raise ValueError(f"the columns of {group} differ in length")
    return columns


def _parsed(record: type[Read], document: str | bytes) -> Read:
    from pydantic import TypeAdapter, ValidationError  # slow to import, and --help never needs it

    try:
        return TypeAdapter(record).validate_json(document)
    except ValidationError as error:
        first = error.errors()[0]
        raise ValueError(f"{' '.join([record.__name__, *map(str, first['loc'])])}: {first['msg']}") from None


def _get_provenance(file: h5py.File) -> Provenance:
    return _parsed(Provenance, str(_get(file, "provenance")[0]))


def _get_graph(file: h5py.File) -> GraphData:
    spellings = (spelling.tobytes() for spelling in _get_ragged(file, "spellings/bytes"))
    members = (rows.tolist() for rows in _get_ragged(file, "supernodes/nodes"))
    version = int(file.attrs["format_version"])
    absent = absent_from(version)
    found: dict[str, Any] = {name: _get_columns(file, name, table, absent) for name, table in _TABLES.items()}
    found |= {name: _get(file, name) for name in _ARRAYS if name not in absent}
    found |= {name: _get_matrices(file, group) for name, group in _MATRICES.items() if group not in absent}
    found = migrated(found, version)
    found |= {name: table(**found[name]) for name, table in _TABLES.items()}
    return GraphData(
        provenance=_get_provenance(file),
        token_ids=_get(file, "token_ids").tolist(),
        spellings=dict(zip(_get(file, "spellings/token").tolist(), spellings, strict=True)),
        supernodes=dict(zip(_get(file, "supernodes/name").tolist(), members, strict=True)),
        annotations=_parsed(Annotations, str(_get(file, "annotations")[0])),
        sweeps=_get_records(file, "sweeps", Sweep),
        task=None if "task" in absent else next(iter(_get_records(file, "task", TaskResult)), None),
        **found,
    )
