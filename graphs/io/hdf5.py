"""The graph file: HDF5, one compressed dataset a column.

docs/reference/file-formats.md is its specification.
"""

import io
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, fields, replace
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any, TypeVar, cast

import h5py
import numpy as np
from numpy.typing import NDArray

from graphs.io.atomic import write_atomically
from graphs.io.datasets import Columns
from graphs.io.migrations import migrate
from graphs.io.soundness import checked
from graphs.qk.sources import BASES, basis_name
from graphs.schema.annotations import Annotations
from graphs.schema.components import Component, Context
from graphs.schema.features import FeatureTable
from graphs.schema.kinds import Kind
from graphs.schema.names import Head, NodeName, Triple
from graphs.schema.patching import Patching
from graphs.schema.routers import RouterChoice
from graphs.schema.sweeps import Sweep
from graphs.schema.tables import (
    Cosines,
    Edges,
    GraphData,
    HeadEffects,
    Nodes,
    Provenance,
    Ranking,
    Tokens,
    contexts,
)
from graphs.schema.tasks import TaskResult
from graphs.schema.terms import TermMatrix
from graphs.schema.why import Findings

FORMAT = "qktrace-graph"
FORMAT_VERSION = 6

Read = TypeVar("Read")

_EXTENSIONS = "extensions"  # the group for all that is added to a version of the format
_TABLES = {  # each field's group and type
    "predictions": ("predictions", Tokens),
    "twin_predictions": ("twin_predictions", Tokens),
    "targets": ("targets", Tokens),
    "against": ("against", Tokens),
    "nodes": ("nodes", Nodes),
    "edges": ("edges", Edges),
    "node_cosines": ("likenesses", Cosines),
    "term_cosines": ("term_likenesses", Cosines),
    "head_effects": ("head_effects", HeadEffects),
    "features": ("features", FeatureTable),
    "ranking": ("extensions/ranking", Ranking),
}
_ARRAYS = ("direction", "output_weights", "effect_sizes", "searched", "opened")
_WHY = "extensions/findings"
_LISTS = {  # of JSON documents: each field's group and type
    "sweeps": ("sweeps", Sweep),
    "patchings": ("extensions/patchings", Patching),
    "routers": ("extensions/routers", RouterChoice),
}
_TRIPLE = ("layer", "head", "query", "key")
_NAME = ("kind", "layer", "position", "index", "key")
_MATRIX_ROWS = ("score_row", "attention_row", "value_norms", "gradient_row")
_QUERY_COLUMNS = ("query_effects", "query_attention")
_MATRIX_ARRAYS = ("values", *_MATRIX_ROWS, *_QUERY_COLUMNS)


class _TooNew(Exception):
    """It says what the file has that this release does not know."""


def write(data: GraphData, path: Path) -> None:
    # Built in memory, so that a full disk is an ordinary error and not one inside the HDF5 library.
    image = io.BytesIO()
    with h5py.File(image, "w", libver=("v110", "v110")) as file:
        file.attrs["format"] = np.bytes_(FORMAT)
        file.attrs["format_version"] = FORMAT_VERSION
        _put_graph(columns := Columns(file), data)
        if is_direct := np.array_equal(data.edges.heads, data.edges.heads_direct):
            del columns["edges/heads_direct"]
        columns.write()
        if is_direct:
            file["edges/heads_direct"] = file["edges/heads"]  # one dataset under two names
    write_atomically(path, image.getbuffer())


def read(path: Path) -> GraphData:
    return _read(path, lambda columns, version: checked(_get_graph(columns, version)))


def read_provenance(path: Path) -> Provenance:
    return _read(path, lambda columns, _: _get_provenance(columns))


def read_question(path: Path) -> tuple[Provenance, dict[str, list[bytes]]]:
    """What tells a graph from others, without its bulk: its prompt, twin, targets and against, as tokens."""

    def get(columns: Columns, _: int) -> tuple[Provenance, dict[str, list[bytes]]]:
        provenance = _get_provenance(columns)
        ids = {name: columns[f"{name}/token"].tolist() for name in ("targets", "against")}
        ids |= {"prompt": columns["token_ids"].tolist(), "twin": provenance.counterfactual}
        spellings = columns.spellings()
        return provenance, {name: [spellings[token] for token in tokens] for name, tokens in ids.items()}

    return _read(path, get)


@contextmanager
def _opened(path: Path) -> Iterator[h5py.File]:
    """By name, HDF5 would refuse a file that the user has open with other flags."""
    with path.open("rb") as raw, h5py.File(raw, "r") as file:
        yield file


def _read(path: Path, get: Callable[[Columns, int], Read]) -> Read:
    if not path.is_file():
        problem = "is not a file" if path.exists() else "does not exist"
        raise FileNotFoundError(f"{path} {problem}: give a graph that `qktrace trace` wrote")
    foreign = f"{path} is not a qktrace graph: give a file that `qktrace trace` wrote"
    if not h5py.is_hdf5(path):
        raise ValueError(foreign)
    try:
        with _opened(path) as file:
            if _is_ours(file):
                if (version := int(file.attrs["format_version"])) not in range(1, FORMAT_VERSION + 1):
                    known = f"this qktrace reads versions up to {FORMAT_VERSION}"
                    raise _TooNew(f"format version {version}, and {known}")
                return get(Columns(file), version)
    except _TooNew as error:
        raise ValueError(f"{path} has {error}: upgrade qktrace") from None
    except (OSError, LookupError, ValueError, TypeError, AttributeError, RuntimeError, MemoryError) as error:
        raise ValueError(f"{path} is damaged ({error}): restore it, or trace the prompt again") from error
    raise ValueError(foreign)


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


def _put_graph(columns: Columns, data: GraphData) -> None:
    def document(group: str, record: Any) -> dict[str, Any]:
        return data.extensions.get(group, {}) | asdict(record)

    columns.put(_EXTENSIONS, data.extensions.get(_EXTENSIONS, {}))
    columns["provenance"] = np.array([json.dumps(document("provenance", data.provenance))])
    columns["annotations"] = np.array([json.dumps(asdict(data.annotations))])
    columns["kinds"] = np.array([kind.word for kind in Kind])
    columns["token_ids"] = np.array(data.token_ids)
    columns["spellings/token"] = np.array(list(data.spellings))
    columns.put_byte_strings("spellings/bytes", list(data.spellings.values()))
    for name, (group, _) in _TABLES.items():
        columns.put(group, vars(getattr(data, name)))
    columns.update({name: getattr(data, name) for name in _ARRAYS})
    columns["supernodes/name"] = np.array(list(data.supernodes), dtype=np.str_)
    columns.put_ragged("supernodes/nodes", list(data.supernodes.values()), np.int32)
    _put_words(columns, "nodes", list(map(data.component, range(len(data.nodes)))))
    for group, table in _matrix_groups(data.provenance).items():
        if (matrices := data.matrices_in(*table) if table else {}) or not group.startswith(_EXTENSIONS):
            _put_matrices(columns, group, matrices)
    for name, (group, _) in _LISTS.items():
        columns.put_documents(group, list(map(asdict, getattr(data, name))))
    columns.put_documents(_WHY, [asdict(data.why)] if data.why else [])
    columns.put_documents("task", [document("task", data.task)] if data.task else [])


def _matrix_groups(provenance: Provenance) -> dict[str, tuple[str, str] | None]:
    """Each group of term matrices, with its basis and whose they are. One with `None` stays empty."""
    own = provenance.basis
    bases = [basis_name(",".join(sides), "features") for sides in product(BASES, repeat=2)]
    groups: dict[str, tuple[str, str] | None] = {}
    for whose, start in (("prompt", "qk"), ("twin", "qk_twin")):
        groups[start] = own, whose
        groups[f"{start}_writes"] = None if own == "writes" else ("writes", whose)
        for basis in (basis for basis in bases if basis not in ("features", "writes")):
            groups[f"{_EXTENSIONS}/{start}_{basis.replace(',', '_')}"] = basis, whose
    return groups


def _put_words(columns: Columns, group: str, components: Sequence[Component]) -> None:
    """For those who read the file without qktrace, which never reads these back."""
    for name in ("name", "label"):
        columns[f"{group}/{name}"] = np.array([getattr(c, name) for c in components], dtype=np.str_)


def _put_matrices(columns: Columns, group: str, matrices: Mapping[Triple, TermMatrix]) -> None:
    triples = np.array([(*head, query, key) for head, query, key in matrices], dtype=np.int32).reshape(-1, 4)
    columns.put(group, dict(zip(_TRIPLE, triples.T, strict=True)))
    columns[f"{group}/soft_cap"] = np.array([m.soft_cap or 0 for m in matrices.values()], dtype=np.float64)
    if sinks := [m.sink_logit for m in matrices.values() if m.sink_logit is not None]:
        columns[f"{group}/sink_logit"] = np.array(sinks, dtype=np.float64)
    for field in _MATRIX_ARRAYS:
        arrays = (getattr(matrix, field) for matrix in matrices.values())
        columns.put_ragged(f"{group}/{field}", [() if a is None else a for a in arrays], np.float64)
    rows: dict[Component, int] = {}
    for side in ("queries", "keys"):
        indices = [[rows.setdefault(c, len(rows)) for c in getattr(m, side)] for m in matrices.values()]
        columns.put_ragged(f"{group}/{side}", indices, np.int32)
    table = {name: np.array([getattr(c.node, name) for c in rows], np.int32) for name in _NAME}
    table["read"] = np.array([component.facts.read for component in rows], np.int32)
    table["reads_others"] = np.array([component.facts.reads_others for component in rows], bool)
    table["activation"] = np.array([component.activation for component in rows], float)
    columns.put(f"{group}/components", table)
    _put_words(columns, f"{group}/components", list(rows))


def _get_provenance(columns: Columns) -> Provenance:
    return _parsed(Provenance, str(columns["provenance"][0]))


def _get_graph(columns: Columns, version: int) -> GraphData:
    migrate(columns, version)
    documents = {
        "provenance": str(columns["provenance"][0]),
        "task": b"".join(columns.byte_strings("task")).decode(),
    }
    provenance = _get_provenance(columns)
    groups = {
        group: table
        for group, table in _matrix_groups(provenance).items()
        if table and (not group.startswith(_EXTENSIONS) or columns.has(f"{group}/layer"))
    }
    _fit_kinds(columns, groups)
    found: dict[str, Any] = {name: _get_table(columns, *table) for name, table in _TABLES.items()}
    found |= {name: columns[name] for name in _ARRAYS}
    token_ids = columns["token_ids"].tolist()
    spellings = columns.spellings()
    prompts = contexts(provenance, token_ids, spellings, found["features"])
    found["stored_matrices"] = {
        (basis, whose): _get_matrices(columns, group, prompts[-1 if whose == "twin" else 0])
        for group, (basis, whose) in groups.items()
    }
    for name, (group, record) in _LISTS.items():
        found[name] = [_parsed(record, document) for document in columns.byte_strings(group)]
    members = (rows.tolist() for rows in columns.ragged("supernodes/nodes"))
    return GraphData(
        provenance=provenance,
        token_ids=token_ids,
        spellings=spellings,
        supernodes=dict(zip(columns["supernodes/name"].tolist(), members, strict=True)),
        annotations=_parsed(Annotations, str(columns["annotations"][0])),
        why=next((_parsed(Findings, document) for document in columns.byte_strings(_WHY)), None),
        task=_parsed(TaskResult, documents["task"]) if documents["task"] else None,
        extensions=_get_extensions(columns, documents, groups),
        **found,
    )


def _fit_kinds(columns: Columns, matrix_groups: Iterable[str]) -> None:
    """Gives the tables by kind a column for each of ours. A later release's kind is refused if it is used."""
    by_kind = "nodes/dropped_abs", "effect_sizes"
    used = [np.flatnonzero(columns[path].any(0)) for path in by_kind]
    used += [columns["nodes/kind"], *(columns[f"{group}/components/kind"] for group in matrix_groups)]
    if len(Kind) <= (last := np.concatenate(used).max()) < len(columns["kinds"]):
        raise _TooNew(
            f"components of the kind {str(columns['kinds'][last])!r}, which this qktrace does not know"
        )
    for path in by_kind:
        known = columns[path][:, : len(Kind)]
        columns[path] = np.pad(known, [(0, 0), (0, len(Kind) - known.shape[1])])


def _get_extensions(
    columns: Columns, documents: Mapping[str, str], matrix_groups: Iterable[str]
) -> dict[str, dict[str, Any]]:
    ours = {_WHY, *matrix_groups, *(group for group, _ in (*_TABLES.values(), *_LISTS.values()))}
    added = columns.under(_EXTENSIONS).items()
    found = {_EXTENSIONS: {n: c for n, c in added if f"{_EXTENSIONS}/{n.partition('/')[0]}" not in ours}}
    for group, record in (("provenance", Provenance), ("task", TaskResult)):
        known = {field.name for field in fields(record)}
        found[group] = {
            key: value for key, value in json.loads(documents[group] or "{}").items() if key not in known
        }
    return {group: entries for group, entries in found.items() if entries}


def _get_columns(columns: Columns, group: str, names: Sequence[str]) -> list[NDArray[Any]]:
    found = [columns[f"{group}/{name}"] for name in names]
    if len(set(map(len, found))) > 1:
        raise ValueError(f"the columns of {group} differ in length")
    return found


def _get_table(columns: Columns, group: str, table: Any) -> Any:
    return table(*_get_columns(columns, group, [field.name for field in fields(table)]))


def _get_matrices(columns: Columns, group: str, context: Context) -> dict[Triple, TermMatrix]:
    table = _get_columns(columns, f"{group}/components", [*_NAME, "activation", "read", "reads_others"])
    components = [
        context.component(NodeName(Kind(kind), *numbers), activation, read, reads_others)
        for kind, *numbers, activation, read, reads_others in zip(*(c.tolist() for c in table), strict=True)
    ]
    triples = (column.tolist() for column in _get_columns(columns, group, [*_TRIPLE, "soft_cap"]))
    ragged = (columns.ragged(f"{group}/{name}") for name in ("queries", "keys", *_MATRIX_ARRAYS))
    matrices = {}
    for layer, number, query, key, cap, rows, keys, *rest in zip(*triples, *ragged, strict=True):
        arrays: dict[str, Any] = dict(zip(_MATRIX_ARRAYS, rest, strict=True))
        if not len(arrays["gradient_row"]):  # a twin's terms have no effects
            arrays |= {"gradient_row": None, "query_effects": None}
        sizes = dict.fromkeys(_MATRIX_ROWS, query + 1) | dict.fromkeys(_QUERY_COLUMNS, len(rows))
        if not 0 <= key <= query or any(arrays[n] is not None and len(arrays[n]) != sizes[n] for n in sizes):
            raise ValueError("a term matrix does not fit its attention row or its query components")
        arrays["values"] = arrays["values"].reshape(len(rows), len(keys))
        head = Head(layer, number)
        sides = tuple(components[i] for i in rows), tuple(components[i] for i in keys)
        matrices[Triple(head, query, key)] = TermMatrix(
            str(head), query, key, *sides, soft_cap=cap or None, layer=layer, **arrays
        )
    if columns.has(f"{group}/sink_logit"):
        sinks = zip(matrices.items(), _get_columns(columns, group, ["sink_logit"])[0].tolist(), strict=True)
        matrices = {triple: replace(matrix, sink_logit=sink) for (triple, matrix), sink in sinks}
    return matrices


@cache
def _parser(record: type) -> Callable[[str | bytes], Any]:
    from pydantic import TypeAdapter  # slow to import, and --help never needs it

    return TypeAdapter(record).validate_json


def _parsed(record: type[Read], document: str | bytes) -> Read:
    from pydantic import ValidationError

    try:
        return _parser(cast(type, record))(document)
    except ValidationError as error:
        first = error.errors()[0]
        raise ValueError(f"{' '.join([record.__name__, *map(str, first['loc'])])}: {first['msg']}") from None
