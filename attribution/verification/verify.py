"""A whole verification of one graph."""

from attribution.engine.activations import Activations
from attribution.engine.effects import find_effects
from attribution.engine.objective import make_objective
from attribution.engine.request import request_of
from attribution.verification.ablations import ablate_edges, ablate_nodes
from attribution.verification.recomputed import check_recomputed
from attribution.verification.results import Verification
from attribution.verification.sums import check_sums
from graphs.tables import GraphData


def verify(run: Activations, data: GraphData, ablations: int, seed: int) -> Verification:
    if ablations < 0 or not 0 <= seed < 2**63:
        raise ValueError(f"ablations is {ablations} and the seed {seed}: give whole numbers from 0 up")
    request = request_of(data)
    objective = make_objective(run, request)
    effects = find_effects(run, objective)
    sums = check_sums(run, objective, data, request.reading)
    sums += check_recomputed(run, objective, effects, data, request.reading)
    passed = all(check.passed for check in sums)
    if not ablations:
        return Verification(passed, sums, [], [], [])
    nodes, listed = ablate_nodes(run, objective, effects, data, ablations, seed)
    return Verification(passed, sums, nodes, ablate_edges(run, data, ablations, seed), listed)
