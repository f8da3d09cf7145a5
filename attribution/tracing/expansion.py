"""Adding nodes to a graph. Its own edges stay as they are, and only those of the new nodes are computed."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import chain

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor

from attribution.engine.bases.openings import strongest_inputs, strongest_parts
from attribution.engine.components import names_of, node_ids
from attribution.engine.edges import Incoming, link
from attribution.tracing.assembly import connect, connect_piece, edge_table, targets_in
from attribution.tracing.memory import edge_bytes
from attribution.tracing.nodes import NodeIndex, component_nodes, components_in, node_cosines, to_numpy
from attribution.tracing.objectives import TracedTarget, find_component
from attribution.tracing.request import check_exists, check_is_node
from attribution.tracing.selection import find_candidates
from attribution.tracing.state import PromptState
from graphs.analysis.influence import kept_incoming
from graphs.analysis.pruning import subgraph
from graphs.schema.annotations import renamed
from graphs.schema.kinds import READOUTS, RESTS, TARGETS, Kind
from graphs.schema.lookup import Lookup
from graphs.schema.names import NodeName
from graphs.schema.tables import Edges, GraphData, shown_units, stacked, taken


def expand(
    state: PromptState, target: TracedTarget, data: GraphData, names: Sequence[str], top: int
) -> GraphData:
    """Adds the named nodes, and the `top` strongest inputs of each that it has no edge from.

    A head, an MLP or an expert is first opened into its `top` parts of most effect.
    """
    if top < 1 or not names:
        raise ValueError("there is nothing to expand: give a node, and ask for one or more of its inputs")
    state = state.as_in(data)
    n_before = len(data.nodes)
    outputs = {str(node): node for node in target.objective.outputs}
    asked = [_parse(state, data, outputs, name) for name in names]
    parts = [
        part
        for node in asked
        for part in strongest_parts(state.basis, node, target.gradients.real, top, state.twin_forward)
    ]
    opened = state.opening([*asked, *parts])
    named = list(dict.fromkeys(_as_component(opened, target, node, parts) for node in asked))
    alone = replace(opened, twin=None)
    inputs = (
        strongest_inputs(opened.basis, *_incoming(alone, target, node), top + _n_inputs(data, node))
        for node in (named if opened.basis.summed else ())
    )
    opened = opened.opening(list(chain(*inputs)))
    if opened.basis is not state.basis:
        data = _after_opening(opened, target, data)

    found = [_missing_inputs(opened, target, data, node, top) for node in named]
    wanted = torch.cat([_ids(opened, [*named, *parts]), *(ids for ids, _ in found)])
    data = _with_nodes(opened, target, data, wanted, [edges for _, edges in found])
    revision = f"expanded {', '.join(names)} by {len(data.nodes) - n_before:,} nodes"
    return replace(
        data, provenance=replace(data.provenance, revisions=[*data.provenance.revisions, revision])
    )


def _ids(state: PromptState, nodes: Sequence[NodeName]) -> Int[Tensor, "n"]:
    return node_ids(names_of(nodes, state.model.device))


def _parse(state: PromptState, data: GraphData, outputs: dict[str, NodeName], name: str) -> NodeName:
    node = state.extent.node(name)
    if node.kind in READOUTS:
        Lookup(data).row(name)  # which refuses one that the graph does not explain
    if str(node) in outputs:
        return outputs[str(node)]
    check_exists(state.model, state.dictionaries, node)
    if node.kind not in TARGETS:
        choices = "a head, a neuron, an MLP" if state.dictionaries is None else "a feature, an error"
        raise ValueError(f"{name} has no inputs: choose {choices} or one of the outputs")
    check_is_node(state.dictionaries, node)
    return node


def _as_rest(node: NodeName) -> NodeName:
    return replace(node, kind=RESTS.get(node.kind, node.kind))


def _as_component(
    state: PromptState, target: TracedTarget, node: NodeName, parts: Sequence[NodeName]
) -> NodeName:
    """The node whose inputs are wanted. For a sum that is its strongest key, or the rest of its neurons."""
    if node in target.objective.outputs:
        return node
    if node.whole in (part.whole for part in parts) and node.kind not in (Kind.HEAD_KEY, Kind.NEURON):
        rest = _as_rest(node)
        has_rest = node.kind != Kind.HEAD and _ids(state, [rest]) in state.basis.components(node.depth).ids
        node = rest if has_rest else next(part for part in parts if part.whole == node.whole)
    if node.kind != Kind.HEAD:
        find_component(state.graph_basis, node, "it has no inputs")
    candidates = find_candidates(state.graph_basis, state.extent, target)
    groups = candidates.groups(
        (candidates.footprints.born == node.depth) & (candidates.footprints.position == node.position)
    )
    if not any(_ids(state, [node]) in group.ids for group in groups):
        raise ValueError(
            f"{node} has no path to what this graph explains: trace the prompt with it as the target"
        )
    return node


def _n_inputs(data: GraphData, node: NodeName) -> int:
    row = Lookup(data).row_of.get(str(node))
    return 0 if row is None else int((data.edges.target == row).sum())


def _incoming(state: PromptState, target: TracedTarget, node: NodeName) -> tuple[Incoming, int]:
    """The edges into one node from all that it reads, and its column among their targets."""
    if node in target.objective.outputs:
        pieces = state.graph_basis.output_edges(target.objective, target.reader)
    else:
        pieces = state.graph_basis.edges(
            [find_component(state.graph_basis, node, "it has no inputs")], target.reader
        )
    wanted = _ids(state, [node])
    return next(
        (piece, int((piece.targets == wanted).nonzero())) for piece in pieces if wanted in piece.targets
    )


def _after_opening(state: PromptState, target: TracedTarget, data: GraphData) -> GraphData:
    """The same graph in a basis that has more parts opened, where sums are smaller and so edges differ.

    An MLP that has lost neurons stands as their rest, or as nothing if it has none left.
    """
    old = [data.nodes.placed(row) for row in range(len(data.nodes))]
    rests = list(map(_as_rest, old))
    kept = slice(data.n_outputs, None)
    groups = components_in(
        state.graph_basis, _ids(state, [*old[kept], *rests[kept]]), int(data.nodes.depth[0])
    )
    nodes, edges = connect(state, target, groups)
    index = NodeIndex(nodes, state.model.device)
    ids = _ids(state, old)
    ids = ids.where(index.has(ids), _ids(state, rests))
    row = np.where(to_numpy(index.has(ids)), index.rows(ids), -1).astype(np.int64)

    ends = row[data.edges.source], row[data.edges.target]
    had = (ends[0] * len(nodes) + ends[1])[(ends[0] >= 0) & (ends[1] >= 0)]
    supernodes = {name: [int(row[i]) for i in rows if row[i] >= 0] for name, rows in data.supernodes.items()}
    data = replace(
        data,
        nodes=nodes,
        edges=edges,
        supernodes=supernodes,
        annotations=renamed(
            data.annotations,
            {str(node): str(nodes.name(i)) for node, i in zip(old, row, strict=True) if i >= 0},
        ),
        node_cosines=node_cosines(nodes, groups),
        opened=to_numpy(state.basis.opened),
    )
    return subgraph(
        data,
        np.ones(len(nodes), dtype=bool),
        np.isin(edges.source.astype(np.int64) * len(nodes) + edges.target, had),
    )


def _missing_inputs(
    state: PromptState, target: TracedTarget, data: GraphData, node: NodeName, top: int
) -> tuple[Int[Tensor, "n"], Edges]:
    """The ids of the strongest sources that an old node has no edge from, or that a new one brings.

    It also returns those of their edges that join old nodes, which pruning had taken.
    """
    piece, column = _incoming(state, target, node)
    index, sources = NodeIndex(data.nodes, state.model.device), piece.sources
    row = Lookup(data).row_of.get(str(node))
    present = index.ids if row is None else index.ids[data.edges.source[data.edges.target == row]]
    is_missing = ~torch.isin(sources.ids, present) & (sources.kind != Kind.HEAD)
    sizes = piece.weights()[:, column].abs() * is_missing
    wanted = sources.ids[sizes.topk(min(top, int(sizes.count_nonzero()))).indices]
    if row is None:
        return wanted, taken(data.edges, np.arange(0))
    found = edge_table(piece, link(piece, torch.isin(sources.ids, wanted[index.has(wanted)])), index)
    return wanted, taken(found, found.target == row)


def _with_nodes(
    state: PromptState, target: TracedTarget, data: GraphData, wanted: Int[Tensor, "n"], restored: list[Edges]
) -> GraphData:
    """Adds the edges from the new nodes into the old ones, and from all nodes into the new ones."""
    basis, reader = state.graph_basis, target.reader
    groups_of = partial(components_in, basis, depth=basis.depths[-1])
    old = NodeIndex(data.nodes, state.model.device).ids
    new = wanted[~torch.isin(wanted, old)].unique()
    nodes = stacked([data.nodes, component_nodes(state, target.gradients, groups_of(new))])
    most = len(data.edges) + 2 * len(new) * len(nodes)
    what = f"a graph of up to {most:,} edges"
    state.budget.make_room_on_host(edge_bytes(state.model, most), what, "lower top (--top)")

    index = NodeIndex(nodes, state.model.device)
    found = list(restored)
    into_old = basis.edges(targets_in(groups_of(old[data.n_outputs :])), reader, new)
    for piece in chain(basis.output_edges(target.objective, reader, new), into_old):
        found.append(edge_table(piece, link(piece, index.has(piece.sources.ids)), index))
    for piece in basis.edges(targets_in(groups_of(new)), reader):
        found.append(connect_piece(piece, index.has(piece.sources.ids), nodes, index))
    added = stacked(found)
    undropped = taken(added, added.target < len(data.nodes))
    nodes.dropped[:] -= np.bincount(undropped.target, undropped.weight, minlength=len(nodes))
    nodes.dropped_abs[:] = (nodes.dropped_abs - kept_incoming(nodes, undropped)).clip(0)
    features, spellings = state.labels.extract(shown_units(nodes, data.described_matrices))
    return replace(
        data,
        nodes=nodes,
        edges=stacked([data.edges, added]),
        node_cosines=node_cosines(nodes, groups_of(index.ids)),
        features=features,
        spellings=spellings | data.spellings,
    )
