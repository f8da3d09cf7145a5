"""Whether a graph's file is safe to read, and whether what was read from it fits together."""

from collections.abc import Iterator

import h5py
import numpy as np

from graphs.names import Kind
from graphs.tables import N_SOURCE_KINDS, GraphData

_MOST_COMPRESSION = 1100  # deflate reaches 1,032
_FILTERS = {h5py.h5z.FILTER_DEFLATE, h5py.h5z.FILTER_SHUFFLE, h5py.h5z.FILTER_FLETCHER32}


def plain_dataset(file: h5py.File, name: str) -> h5py.Dataset:
    """HDF5 can name other files, call plug-ins, and declare any size without storing a byte."""
    found = file
    for part in name.split("/"):
        if not isinstance(link := found.get(part, getlink=True), h5py.HardLink):
            raise ValueError(f"{name} is {'missing' if link is None else 'a link to somewhere else'}")
        found = found[part]
    if not isinstance(found, h5py.Dataset) or found.dtype.kind not in "fiubS":
        raise ValueError(f"{name} is no column of numbers or text")
    settings = found.id.get_create_plist()
    if (
        found.external
        or found.is_virtual
        or {settings.get_filter(i)[0] for i in range(settings.get_nfilters())} - _FILTERS
    ):
        raise ValueError(f"{name} is stored outside the file, or needs a plug-in")
    if found.nbytes > _MOST_COMPRESSION * min(found.id.get_storage_size(), file.id.get_filesize()):
        raise ValueError(f"{name} declares {found.nbytes:,} bytes, far more than it holds")
    return found


def _indices(data: GraphData) -> Iterator[tuple[str, np.ndarray, int]]:
    """Each with the number that it must stay below."""
    nodes, edges, made, heads, n = (
        data.nodes,
        data.edges,
        data.provenance,
        data.head_effects,
        len(data.token_ids),
    )
    members = np.array([row for rows in data.supernodes.values() for row in rows], dtype=int)
    alike, triples = (
        data.term_likenesses,
        np.array([(*t.head, t.query) for t in data.matrices], int).reshape(-1, 3),
    )
    yield "an edge's end", np.append(edges.source, edges.target), len(nodes)
    yield "a supernode's node", members, len(nodes)
    yield "a likeness's node", np.append(data.likenesses.first, data.likenesses.second), len(nodes)
    yield "a matrix's row", np.concatenate([alike.first, alike.second, data.searched]), len(data.matrices)
    yield "the last output", np.array([data.n_outputs - 1]), len(nodes)
    yield "a node's kind", nodes.kind, len(Kind)
    yield "a node's layer", nodes.layer, made.n_layers + 2
    yield "a head's layer", np.append(heads.layer, triples[:, 0]), made.n_layers
    yield "a head's number", np.append(heads.head, triples[:, 1]), made.n_heads
    yield (
        "a position",
        np.concatenate([nodes.position, heads.query, heads.key, triples[:, 2], [made.position]]),
        n,
    )


def checked(data: GraphData) -> GraphData:
    """Checksums find damaged bytes. This finds tables that do not fit one another."""
    nodes, edges, made = data.nodes, data.edges, data.provenance
    for what, values, end in _indices(data):
        if values.dtype.kind not in "iu" or ((values < 0) | (values >= end)).any():
            raise ValueError(f"{what} is out of range")
    shapes = edges.heads.shape[1:], edges.heads_direct.shape[1:], nodes.dropped_abs.shape[1:]
    if shapes != ((made.n_heads,), (made.n_heads,), (N_SOURCE_KINDS,)):
        raise ValueError("a table has the wrong number of columns")
    if data.effect_sizes.shape != (made.n_layers + 1, N_SOURCE_KINDS) or len(made.windows) != made.n_layers:
        raise ValueError("a table has the wrong number of layers")
    if (nodes.layer[edges.source] >= nodes.layer[edges.target]).any():
        raise ValueError("an edge does not lead upwards")
    tables = nodes, edges, data.head_effects, data.predictions, data.targets, data.against
    numbers = [own for table in tables for own in vars(table).values() if own.dtype.kind == "f"]
    if not all(
        np.isfinite(own).all() for own in (*numbers, *(matrix.values for matrix in data.matrices.values()))
    ):
        raise ValueError("it has NaN or infinite numbers")
    if not np.array_equal(nodes.index[nodes.kind == Kind.LOGIT], data.targets.token):
        raise ValueError("the logit nodes are not the targets")
    mentioned = {*data.token_ids, *data.predictions.token, *data.targets.token, *data.against.token}
    if not mentioned.union(data.features.tokens()) <= data.spellings.keys():
        raise ValueError("a token has no spelling")
    return data
