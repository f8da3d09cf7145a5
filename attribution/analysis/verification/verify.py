"""A whole verification of one graph."""

from attribution.analysis.verification.ablations import ablate_edges, ablate_nodes
from attribution.analysis.verification.results import Verification
from attribution.analysis.verification.sums import check_recomputed, check_sums
from attribution.tracing.objectives import traced_target
from attribution.tracing.request import request_of
from attribution.tracing.state import PromptState
from graphs.schema.tables import GraphData


def verify(state: PromptState, data: GraphData, ablations: int, seed: int) -> Verification:
    if ablations < 0 or not 0 <= seed < 2**63:
        raise ValueError(f"ablations is {ablations} and the seed {seed}: give whole numbers from 0 up")
    request = request_of(data)
    state = state.with_twin(request.counterfactual)
    target = traced_target(state.basis, state.twin_basis, request)
    state = state.as_in(data)
    sums = [*check_sums(state, target, data), *check_recomputed(state, target, data)]
    passed = all(check.passed for check in sums)
    if not ablations:
        return Verification(passed, sums, [], [], [])
    nodes, listed = ablate_nodes(state, target, data, ablations, seed)
    # Against a twin an edge is the difference of two passes' edges, which no one ablation measures.
    edges = [] if state.twin else ablate_edges(state, target, data, ablations, seed)
    return Verification(passed, sums, nodes, edges, listed)
