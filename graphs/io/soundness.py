"""Whether the tables that were read from a graph's file fit together."""

from collections.abc import Iterator

import numpy as np

from graphs.schema.kinds import LASTING, OF_ONE_TOKEN, OF_SUBLAYERS, Kind
from graphs.schema.tables import GraphData


def _indices(data: GraphData) -> Iterator[tuple[str, np.ndarray, int]]:
    """Every column of indices, with what it is and the number that it must stay below."""
    nodes = data.nodes
    provenance = data.provenance
    heads = data.head_effects
    members = np.array([row for rows in data.supernodes.values() for row in rows], dtype=int)
    compared = np.append(data.term_cosines.first, data.term_cosines.second)
    looks = [*(triple for triple, _ in data.prompt_matrices), *data.ranking.triples]
    looks += [] if data.why is None else data.why.triples
    triples = np.array([(*head, query, key) for head, query, key in looks], int).reshape(-1, 4)
    yield "an edge's end", np.append(data.edges.source, data.edges.target), len(nodes)
    yield "a supernode's node", members, len(nodes)
    yield "a cosine's node", np.append(data.node_cosines.first, data.node_cosines.second), len(nodes)
    yield "a matrix's row", np.append(compared, data.searched), len(data.matrices)
    yield "the last output", np.array([data.n_outputs - 1]), len(nodes)
    yield "a node's kind", np.append(nodes.kind, data.features.kind), len(Kind)
    yield "a node's layer", nodes.layer, provenance.n_layers + 2

    kind, layer, position, index, key = data.opened.T
    is_write = np.isin(nodes.kind, OF_SUBLAYERS)
    is_head = nodes.kind == Kind.HEAD_KEY
    layers = [heads.layer, triples[:, 0], nodes.layer[is_write], layer]
    numbers = [heads.head, triples[:, 1], nodes.index[is_head], index[kind == Kind.HEAD_KEY]]
    positions = [
        nodes.position,
        heads.query,
        heads.key,
        triples[:, 2:].ravel(),
        [provenance.position],
        position,
    ]
    keys = [nodes.key[is_head], key[kind == Kind.HEAD_KEY]]
    yield "a head's layer", np.concatenate(layers), provenance.n_layers
    yield "a head's number", np.concatenate(numbers), provenance.n_heads
    yield "a position", np.concatenate([*positions, *keys]), len(data.token_ids)


def checked(data: GraphData) -> GraphData:
    """Refuses tables that do not fit one another. Damaged bytes are found by the checksums."""
    nodes = data.nodes
    edges = data.edges
    provenance = data.provenance
    for what, values, end in _indices(data):
        if values.dtype.kind not in "iu" or ((values < 0) | (values >= end)).any():
            raise ValueError(f"{what} is out of range")
    if provenance.dictionaries_kind not in LASTING:
        raise ValueError(f"its dictionaries are of the unknown kind {provenance.dictionaries_kind!r}")
    shapes = edges.heads.shape[1:], edges.heads_direct.shape[1:], nodes.dropped_abs.shape[1:]
    if shapes != ((provenance.n_heads,), (provenance.n_heads,), (len(Kind),)):
        raise ValueError("a table has the wrong number of columns")
    if (
        data.effect_sizes.shape != (provenance.n_layers + 1, len(Kind))
        or len(provenance.windows) != provenance.n_layers
    ):
        raise ValueError("a table has the wrong number of layers")
    if (nodes.depth[edges.source] >= nodes.depth[edges.target]).any():
        raise ValueError("an edge does not lead upwards")
    _check_twin(data)
    if data.why is not None and data.why.token_ids != data.token_ids:
        raise ValueError("its tests are of another prompt")
    predicted = data.predictions, data.twin_predictions, data.targets, data.against
    tables = nodes, edges, data.head_effects, data.ranking, *predicted
    numbers = [column for table in tables for column in vars(table).values() if column.dtype.kind == "f"]
    numbers += [matrix.values for matrix in data.described_matrices]
    if not all(np.isfinite(column).all() for column in numbers):
        raise ValueError("it has NaN or infinite numbers")
    if not np.array_equal(nodes.index[nodes.kind == Kind.LOGIT], data.targets.token):
        raise ValueError("the logit nodes are not the targets")
    mentioned = {
        *data.token_ids,
        *provenance.counterfactual,
        *(t for table in predicted for t in table.token),
    }
    mentioned |= set(nodes.index[np.isin(nodes.kind, OF_ONE_TOKEN)].tolist())
    if not mentioned.union(data.features.tokens()) <= data.spellings.keys():
        raise ValueError("a token has no spelling")
    return data


def _check_twin(data: GraphData) -> None:
    provenance = data.provenance
    if not provenance.counterfactual:
        return
    is_paired = all(
        data.matrices_in(basis).keys() == data.matrices_in(basis, "twin").keys()
        for basis, _ in data.stored_matrices
    )
    is_whole = len(provenance.explained) == 2 and is_paired
    if not is_whole or len(provenance.counterfactual) != len(data.token_ids):
        raise ValueError("the twin does not fit the prompt")
