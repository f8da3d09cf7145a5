"""The node budget."""

from dataclasses import astuple

import networkx
import numpy as np
import pytest
import tiny
from comparing import assert_edges_are_of, assert_same_graph

from graphs.analysis.pruning import choose_nodes, footprints, footprints_of
from graphs.schema.kinds import Kind
from graphs.schema.names import Extent, NodeName


def chosen(candidates, budget, window=None, lasting=()):
    layer, position, effect, is_target = candidates.values()
    extent = Extent("", layer.max(), 1, position.max() + 1, [window] * layer.max(), False, int)
    kind = np.where(is_target, Kind.FEATURE, Kind.BIAS)
    nodes = footprints(extent, lasting, kind, layer, position, np.full_like(kind, -1))
    outputs = footprints_of(extent, [NodeName(Kind.LOGIT, layer.max() + 1, position.max())])
    return choose_nodes(extent, nodes, effect, outputs, budget)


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

    assert_edges_are_of(graph, full)


@pytest.mark.parametrize("max_nodes", [5, 30, 80])
def test_pruning_a_saved_graph_gives_what_tracing_would(each, max_nodes):
    pruned, expected = each.graph.prune(max_nodes), traced(each, max_nodes)
    assert_same_graph(pruned, expected)
    assert astuple(pruned.info().dropped) == pytest.approx(astuple(expected.info().dropped))
    groups = (
        {frozenset(s.nodes) for s in graph.auto_group(0.4).supernodes()} for graph in (pruned, expected)
    )
    assert next(groups) == next(groups)
    assert pruned.provenance.revisions == [f"pruned to {max_nodes} nodes"]


def test_pruning_edges_keeps_the_graph_connected_and_its_sums_whole(gpt2):
    whole = traced(gpt2, 60)
    graph = whole.prune(max_edges=100)
    network = graph.to_networkx()
    assert (len(network), len(network.edges)) == (60, 100)
    assert all(network.out_degree(node.name) for node in graph.nodes() if node.kind != "logit")
    for node in graph.nodes():
        weights, before = [e.weight for e in graph.edges(target=node.name)], whole.edges(target=node.name)
        assert sum(weights) + node.dropped + node.constant == pytest.approx(node.value)
        assert sum(map(abs, weights)) + node.dropped_abs == pytest.approx(
            sum(abs(e.weight) for e in before) + whole.node(node.name).dropped_abs
        )
    assert graph.scores.pruned > whole.scores.pruned
    with pytest.raises(ValueError, match="need 57 to stay connected"):
        whole.prune(max_edges=10)


def test_info_says_where_the_effect_lies_and_what_was_dropped(gpt2):
    graph = traced(gpt2, 40)
    found, kept = graph.info(), {node.name for node in graph.nodes()}
    components = [node for node in gpt2.graph.nodes() if node.kind != "logit"]

    def size(nodes):
        return sum(abs(node.effect) for node in nodes)

    assert [row.layer for row in found.layers] == [0, 1, 2, 3]
    for row in found.layers:
        own = [node for node in components if node.layer == row.layer]
        assert row.effect == pytest.approx(size(own))
        assert row.error == pytest.approx(size(n for n in own if n.kind == "error") / size(own))
        assert row.kept == pytest.approx(size(n for n in own if n.name in kept) / size(own))
        assert row.features + row.error + row.bias + row.sink == pytest.approx(1)
    lost = [node for node in components if node.name not in kept]
    assert (found.dropped.nodes, found.dropped.effect) == pytest.approx(
        (len(lost), size(lost) / size(components))
    )
    assert 0 < found.dropped.weight < 1
    assert astuple(gpt2.graph.info().dropped) == pytest.approx((0, 0, 0), abs=1e-12)


def test_the_nodes_with_most_effect_are_kept(gpt2):
    strongest = [node.name for node in gpt2.graph.nodes() if node.kind != "logit"][:50]
    assert set(strongest) <= {node.name for node in traced(gpt2, 60).nodes()}


def test_a_strong_node_brings_its_way_up_with_it():
    candidates = {
        "layer": np.array([0, 1, 1, 1, 2, 2]),
        "position": np.array([3, 2, 3, 3, 3, 3]),
        "effect": np.array([-9.0, 5.0, 4.0, 0.1, 0.3, 0.2]),
        "is_target": np.array([False, True, False, True, True, True]),
    }
    # Node 1 comes too early to receive node 0's edge, and node 2 receives none.
    assert np.flatnonzero(chosen(candidates, 3)).tolist() == [0, 3, 4]
    assert np.flatnonzero(chosen(candidates, 2)).tolist() == [1, 4]


def test_a_persisting_feature_needs_no_chain_of_nodes_above_it():
    candidates = {
        "layer": np.array([1, 1, 2, 3]),
        "position": np.array([5, 2, 5, 5]),
        "effect": np.array([9.0, 8.0, 0.1, 7.0]),
        "is_target": np.ones(4, dtype=bool),
    }
    # The logits read node 0 themselves. Node 1 is at another position, and needs a target.
    assert np.flatnonzero(chosen(candidates, 1, lasting=[Kind.FEATURE])).tolist() == [0]
    assert np.flatnonzero(chosen(candidates, 2, lasting=[Kind.FEATURE])).tolist() == [0, 3]
    candidates["effect"][3] = 8.5
    assert np.flatnonzero(chosen(candidates, 3, lasting=[Kind.FEATURE])).tolist() == [0, 1, 3]


def test_a_way_up_stays_inside_the_window():
    candidates = {
        "layer": np.array([0, 1, 1, 2]),
        "position": np.array([1, 5, 3, 5]),
        "effect": np.array([9.0, 5.0, 0.1, 4.0]),
        "is_target": np.array([False, True, True, True]),
    }
    assert np.flatnonzero(chosen(candidates, 3)).tolist() == [0, 1, 3]
    assert np.flatnonzero(chosen(candidates, 3, window=3)).tolist() == [0, 2, 3]
    assert np.flatnonzero(chosen(candidates, 3, window=2)).tolist() == [1, 3]


def test_a_budget_with_no_room_is_refused(gpt2):
    with pytest.raises(ValueError, match=r"max_nodes is 3.*at least 4"):
        traced(gpt2, 3)
