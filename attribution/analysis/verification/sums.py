"""A graph's sums, against the residuals, attention and logits of transformers' own forward pass."""

from collections.abc import Iterator
from functools import cache
from itertools import chain

import numpy as np
from torch import Tensor

from attribution.analysis.verification.results import Check, check, relative
from attribution.engine.edges import Stream
from attribution.models.reference import Reference, reference_pass
from attribution.models.runner import block_pass
from attribution.tracing.assembly import connect, targets_in
from attribution.tracing.nodes import NodeIndex, components_in, to_numpy
from attribution.tracing.objectives import TracedTarget
from attribution.tracing.state import PromptState
from graphs import TermMatrix
from graphs.analysis.influence import all_incoming
from graphs.schema.kinds import TARGETS, Kind
from graphs.schema.names import Triple
from graphs.schema.softmax import softmax
from graphs.schema.tables import Edges, Floats, GraphData, Nodes

_POSITIONS = 32  # whose components are added up at a time
# Wide enough for another machine's float32 rounding, which Pythia's large scores amplify.
_SUM_LIMIT = 1e-3
_ATTENTION_LIMIT = 1e-2
_ROUNDING_SHARE = 0.01


def check_sums(state: PromptState, target: TracedTarget, data: GraphData) -> list[Check]:
    model = state.model
    n = len(state.token_ids)
    whole_patterns = 4 * model.n_heads * n * n + (model.n_layers + 1) * n * model.d_model
    state.budget.make_room(
        model.dtype.itemsize * whole_patterns, "transformers' own pass", "verify a shorter prompt"
    )
    matrices = data.prompt_matrices
    rows = list({(head.layer, head.number, query) for (head, query, _), _ in matrices})
    real = reference_pass(
        model, state.forward.tokens, state.forward.positions[data.provenance.position, None], rows
    )

    parts = np.column_stack([data.edges.residual, data.edges.mlp, data.edges.heads]).astype(float)
    term_errors = [(m.values.sum() - m.score) / max(np.abs(m.values).sum(), 1) for _, m in matrices]
    sums = {
        "components add up to the residual": np.concatenate(list(_component_errors(state, real))),
        "edges add up to their target": _conservation_errors(state, target, data, _stream_of(state, real)),
        "parts add up to their edge": relative(parts.sum(1) - data.edges.weight, np.abs(parts).sum(1)),
        "QK terms add up to the score": np.array(term_errors),
    }
    predictions = to_numpy(real.logits[0].softmax(-1))[data.predictions.token] - data.predictions.probability
    return [
        check("predictions", predictions, _ATTENTION_LIMIT),
        *(check(name, errors, _SUM_LIMIT) for name, errors in sums.items()),
        check(
            "QK terms give the attention",
            [_attention_error(*pair, real) for pair in matrices],
            _ATTENTION_LIMIT,
        ),
    ]


def _stream_of(state: PromptState, real: Reference) -> Stream:
    """transformers' residuals by depth. It shows none inside a block, so those are run from its x_l."""

    @cache
    def stream(depth: int) -> Tensor:
        x = real.stream[depth // 2]
        return x + block_pass(state.forward.transformer, depth // 2, x).attention.write if depth % 2 else x

    return stream


def _component_errors(state: PromptState, real: Reference) -> Iterator[Floats]:
    span = state.forward.span
    for positions in (span[start : start + _POSITIONS] for start in span[::_POSITIONS]):
        rows = slice(positions.start, positions.stop)
        for layer, x in enumerate(real.stream):
            centred = state.forward.centre(x[rows])
            missing = state.basis.stream(2 * layer, positions).total(positions.stop)[rows] - centred
            yield relative(to_numpy(missing.norm(dim=1)), to_numpy(centred.norm(dim=1)))


def _conservation_errors(state: PromptState, target: TracedTarget, data: GraphData, real: Stream) -> Floats:
    """Compares the file's edges and constants with what each target reads in the real residual."""
    nodes = data.nodes
    objective = target.objective
    totals = np.bincount(data.edges.target, data.edges.weight, len(nodes)) + nodes.dropped + nodes.constant
    sizes = all_incoming(nodes, data.edges) + np.abs(nodes.constant)
    if state.twin is not None:  # a node that hardly differs still has the rounding of its two values
        sizes += _ROUNDING_SHARE * sizes.mean()
    index = NodeIndex(nodes, state.model.device)
    groups = components_in(state.graph_basis, index.ids[data.n_outputs :], int(nodes.depth[0]))
    pieces = chain(
        state.graph_basis.output_edges(objective, target.reader),
        state.graph_basis.edges(targets_in(groups), target.reader),
    )
    errors = np.full(len(nodes), np.nan)  # a target that this pass does not have fails the check
    for piece in pieces:
        rows = index.rows(piece.targets)
        values = np.stack([to_numpy(piece.value_in(real)), to_numpy(piece.value())])
        errors[rows] = np.abs(totals[rows] - values).max(0)

    # The outputs are also checked as T with nothing frozen. A score's two sides each give T.
    outputs = slice(data.n_outputs)
    weight = to_numpy(objective.weight) / (2 if nodes.kind[0] == Kind.QUERY else 1)
    total = float(objective.total(real(objective.depth)))
    if state.twin is not None:
        total -= float(objective.total(state.twin.forward.stream(objective.depth)))
    is_target = np.isin(nodes.kind, TARGETS)
    is_target[outputs] = True
    return np.append(
        relative(weight @ totals[outputs] - total, weight @ sizes[outputs]),
        relative(errors, sizes)[is_target],
    )


def _attention_error(triple: Triple, matrix: TermMatrix, real: Reference) -> float:
    """The attention with the sum of the terms in place of the key's score, less the real one."""
    head, query, key = triple
    scores = matrix.softmax_row.copy()
    scores[key] = matrix.values.sum()
    return softmax(scores, matrix.soft_cap)[key] - float(real.attention[*head, query][key])


_LIMIT = 1e-2  # single numbers move with the attention, which another machine rounds otherwise


def check_recomputed(state: PromptState, target: TracedTarget, data: GraphData) -> list[Check]:
    device = state.model.device
    stored = NodeIndex(data.nodes, device)
    groups = components_in(state.graph_basis, stored.ids[data.n_outputs :], int(data.nodes.depth[0]))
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
