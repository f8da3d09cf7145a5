"""A graph's numbers, one by one, against those that tracing its nodes again gives.

Sums cannot show that an edge has the wrong source, or a loading the wrong head.
"""

import numpy as np
import torch

from attribution.engine.activations import Activations
from attribution.engine.assembly import connect, eligible
from attribution.engine.effects import Effects
from attribution.engine.nodes import keys_of, rows_of
from attribution.engine.objective import Objective
from attribution.targets import Reading
from attribution.verification.checks import check, relative
from attribution.verification.results import Check
from graphs.influence import all_incoming
from graphs.tables import Edges, Floats, GraphData, Nodes

_LIMIT = 1e-2  # single numbers move with the attention, which another machine rounds otherwise


def check_recomputed(
    run: Activations, objective: Objective, effects: Effects, data: GraphData, reading: Reading
) -> list[Check]:
    keys = keys_of(run, data.nodes)
    candidates = eligible(run, objective.outputs)
    masks = [mask & torch.isin(run.components(layer).keys, keys) for layer, mask in enumerate(candidates)]
    nodes, edges = connect(run, objective, effects, masks, reading)
    rows = rows_of(keys, keys_of(run, nodes))
    incoming = all_incoming(nodes, edges)

    # Every stored edge between those nodes. One that tracing does not give has to be zero.
    own = np.full(len(data.nodes), -1, dtype=np.int64)
    own[rows] = np.arange(len(nodes))
    source, target = own[data.edges.source], own[data.edges.target]
    among, cells = (source >= 0) & (target >= 0), edges.source.astype(np.int64) * len(nodes) + edges.target
    wanted = (source * len(nodes) + target)[among]
    found = rows_of(torch.from_numpy(cells), torch.from_numpy(wanted))
    edge_errors = (
        _edge_numbers(data.edges)[among] - _edge_numbers(edges)[found] * (cells[found] == wanted)[:, None]
    )

    fresh = _node_numbers(nodes)
    sizes = np.abs(fresh)
    sizes[:, :2] = sizes[:, :2].max(0)
    sizes[:, 2] += incoming
    node_errors = relative(_node_numbers(data.nodes)[rows] - fresh, sizes)
    return [
        check("nodes are as traced again", np.abs(node_errors).max(1), _LIMIT),
        check(
            "edges are as traced again", relative(np.abs(edge_errors).max(1), incoming[target[among]]), _LIMIT
        ),
    ]


def _edge_numbers(edges: Edges) -> Floats:
    return np.column_stack([edges.weight, edges.residual, edges.mlp, edges.heads, edges.heads_direct])


def _node_numbers(nodes: Nodes) -> Floats:
    return np.column_stack([nodes.effect, nodes.frozen_effect, nodes.value, nodes.activation])
