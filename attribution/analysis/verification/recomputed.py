"""A graph's numbers, one by one, against those that tracing its nodes again gives.

Sums cannot show that an edge has the wrong source, or a loading the wrong head.
"""

import numpy as np

from attribution.analysis.verification.checks import check, relative
from attribution.analysis.verification.results import Check
from attribution.tracing.assembly import connect
from attribution.tracing.nodes import NodeIndex, components_in
from attribution.tracing.state import PromptState
from attribution.tracing.target import TracedTarget
from graphs.analysis.influence import all_incoming
from graphs.schema.tables import Edges, Floats, GraphData, Nodes

_LIMIT = 1e-2  # single numbers move with the attention, which another machine rounds otherwise


def check_recomputed(state: PromptState, target: TracedTarget, data: GraphData) -> list[Check]:
    device = state.model.device
    stored = NodeIndex(data.nodes, device)
    groups = components_in(state, stored.ids[data.n_outputs :], int(data.nodes.depth[0]))
    nodes, edges = connect(state, target, groups)
    rows = stored.rows(NodeIndex(nodes, device).ids)
    incoming = all_incoming(nodes, edges)

    # Every stored edge between those nodes. One that tracing does not give has to be zero.
    new_row = np.full(len(data.nodes), -1, dtype=np.int64)
    new_row[rows] = np.arange(len(nodes))
    source = new_row[data.edges.source]
    into = new_row[data.edges.target]
    among = (source >= 0) & (into >= 0)
    cells = np.append(edges.source.astype(np.int64) * len(nodes) + edges.target, len(nodes) ** 2)
    wanted = (source * len(nodes) + into)[among]
    order = cells.argsort()
    found = order[np.searchsorted(cells, wanted, sorter=order)]
    numbers = np.pad(_edge_numbers(edges), [(0, 1), (0, 0)])
    edge_errors = _edge_numbers(data.edges)[among] - numbers[found] * (cells[found] == wanted)[:, None]

    fresh = _node_numbers(nodes)
    sizes = np.abs(fresh)
    sizes[:, :2] = sizes[:, :2].max(0)
    sizes[:, 2] += incoming
    node_errors = relative(_node_numbers(data.nodes)[rows] - fresh, sizes)
    return [
        check("nodes are as traced again", np.abs(node_errors).max(1), _LIMIT),
        check(
            "edges are as traced again", relative(np.abs(edge_errors).max(1), incoming[into[among]]), _LIMIT
        ),
    ]


def _edge_numbers(edges: Edges) -> Floats:
    return np.column_stack([edges.weight, edges.residual, edges.mlp, edges.heads, edges.heads_direct])


def _node_numbers(nodes: Nodes) -> Floats:
    return np.column_stack([nodes.effect, nodes.frozen_effect, nodes.value, nodes.activation])
