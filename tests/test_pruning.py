"""The node budget."""

import networkx
import numpy as np
import pytest
import tiny

from graphs.names import Extent, Kind, NodeName
from graphs.pruning import Candidates, choose_nodes


def chosen(candidates, budget, window=None):
    top, last = candidates.layer.max(), candidates.position.max()
    extent = Extent("", top, 1, last + 1, [window] * top)
    return choose_nodes(candidates, budget, extent, [NodeName(Kind.LOGIT, top + 1, last)])


def traced(setup, max_nodes):
    return setup.tracer.trace(
        tiny.PROMPT, target=[t.token_id for t in setup.graph.targets], max_nodes=max_nodes
    )


@pytest.mark.parametrize("max_nodes", [4, 5, 9, 30, 80])
def test_a_budgeted_graph_is_a_connected_part_of_the_full_one(each, max_nodes):
    graph, full = traced(each, max_nodes), each.graph
    kept = {node.name for node in graph.nodes()}
    assert len(kept) == max_nodes

    network = graph.to_networkx()
    logits = {f"logit:{t.token_id}" for t in graph.targets}
    assert logits.union(*(networkx.ancestors(network, logit) for logit in logits)) == kept

    among = {(e.source, e.target): e for e in full.edges() if {e.source, e.target} <= kept}
    assert {(e.source, e.target) for e in graph.edges()} == among.keys()
    for edge in graph.edges():
        same = among[edge.source, edge.target]
        assert (edge.weight, edge.residual, edge.mlp) == pytest.approx((same.weight, same.residual, same.mlp))
        assert edge.heads == pytest.approx(same.heads)

    for node in graph.nodes():
        lost = [e.weight for e in full.edges(target=node.name) if e.source not in kept]
        assert (node.dropped, node.dropped_abs) == pytest.approx((sum(lost), sum(map(abs, lost))))


def test_the_nodes_with_most_effect_are_kept(gpt2):
    strongest = [node.name for node in gpt2.graph.nodes() if node.kind != "logit"][:50]
    assert set(strongest) <= {node.name for node in traced(gpt2, 60).nodes()}


def test_a_strong_node_brings_its_way_up_with_it():
    candidates = Candidates(
        layer=np.array([0, 1, 1, 1, 2, 2]),
        position=np.array([3, 2, 3, 3, 3, 3]),
        effect=np.array([-9.0, 5.0, 4.0, 0.1, 0.3, 0.2]),
        is_target=np.array([False, True, False, True, True, True]),
        persists=np.zeros(6, dtype=bool),
    )
    # Node 1 comes too early to receive node 0's edge, and node 2 receives none.
    assert np.flatnonzero(chosen(candidates, 3)).tolist() == [0, 3, 4]
    assert np.flatnonzero(chosen(candidates, 2)).tolist() == [1, 4]


def test_a_persisting_feature_needs_no_chain_of_nodes_above_it():
    candidates = Candidates(
        layer=np.array([1, 1, 2, 3]),
        position=np.array([5, 2, 5, 5]),
        effect=np.array([9.0, 8.0, 0.1, 7.0]),
        is_target=np.ones(4, dtype=bool),
        persists=np.ones(4, dtype=bool),
    )
    # The logits read node 0 themselves. Node 1 is at another position, and needs a target.
    assert np.flatnonzero(chosen(candidates, 1)).tolist() == [0]
    assert np.flatnonzero(chosen(candidates, 2)).tolist() == [0, 3]
    candidates.effect[3] = 8.5
    assert np.flatnonzero(chosen(candidates, 3)).tolist() == [0, 1, 3]


def test_a_budget_with_no_room_is_refused(gpt2):
    with pytest.raises(ValueError, match=r"max_nodes is 3.*at least 4"):
        traced(gpt2, 3)
