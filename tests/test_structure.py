"""Paths and supernodes, against plain enumeration."""

import math
from collections import Counter, defaultdict
from itertools import combinations, pairwise

import networkx
import pytest
import tiny
import torch

import graphs


@pytest.fixture(params=["sae", "crosscoder"])
def setup(request, setups):
    return setups("gpt2", request.param)


def test_paths_are_the_strongest_of_all_paths(setup):
    graph = setup.tracer.trace(tiny.PROMPT, target=5, max_nodes=70)
    network = graph.to_networkx()
    inputs = {
        name: sum(abs(w) for *_, w in network.in_edges(name, "weight")) + node["dropped_abs"]
        for name, node in network.nodes.items()
    }

    def strengths(sources):
        paths = (path for source in sources for path in networkx.all_simple_paths(network, source, "logit:5"))
        return {
            tuple(p): math.prod(network.edges[s, t]["weight"] / inputs[t] for s, t in pairwise(p))
            for p in paths
        }

    tokens = [node.name for node in graph.nodes() if node.kind == "token"]
    for found, expected in (
        (graph.paths(tokens[0], "logit:5", top=25), strengths(tokens[:1])),
        (graph.paths(top=25), strengths(tokens)),
    ):
        assert [tuple(path.nodes) for path in found] == sorted(expected, key=lambda p: -abs(expected[p]))[:25]
        for path in found:
            assert path.strength == pytest.approx(expected[tuple(path.nodes)])
            assert path.share == pytest.approx(abs(path.strength) / sum(map(abs, expected.values())))
            assert [(e.source, e.target) for e in path.edges] == list(pairwise(path.nodes))
    assert graph.paths("logit:5", tokens[0]) == []
    with pytest.raises(ValueError, match="two different ends"):
        graph.paths(tokens[0], tokens[0])


def test_a_supernodes_edges_and_head_loadings_add_up(setup, tmp_path):
    groups = {
        "early": ["L0:token@2", "L1:error@2", setup.feature(1, 3)],
        "l\xe4te": ["L1:error@8", "L2:error@8", setup.feature(2, 8), "L3:error@8"],
    }
    setup.graph.group(groups).save(tmp_path / "g.h5")
    graph, owner = (
        graphs.load(tmp_path / "g.h5"),
        {node: name for name, own in groups.items() for node in own},
    )
    expected = defaultdict(Counter)
    for edge in graph.edges():
        ends = owner.get(edge.source, edge.source), owner.get(edge.target, edge.target)
        expected[ends].update({"weight": edge.weight, "mlp": edge.mlp, **edge.heads})
    found = graph.edges(grouped=True)
    assert {(e.source, e.target) for e in found} == {ends for ends in expected if ends[0] != ends[1]}
    assert [abs(e.weight) for e in found] == sorted((abs(e.weight) for e in found), reverse=True)
    for edge in found:
        assert {"weight": edge.weight, "mlp": edge.mlp, **edge.heads} == pytest.approx(
            expected[edge.source, edge.target]
        )
        assert edge.residual + edge.mlp + sum(edge.heads.values()) == pytest.approx(edge.weight)
    assert graph.edges(source="L0:token@2", grouped=True) == graph.edges(source="early", grouped=True)
    (between,) = graph.edges(source="early", target="l\xe4te", head="1.2", grouped=True)
    assert between in found and {"0.0", "1.3"} <= between.heads.keys()

    for supernode in graph.supernodes():
        assert supernode.nodes == groups[supernode.name]
        assert supernode.internal == pytest.approx(expected[supernode.name, supernode.name]["weight"])
        members = [graph.node(name) for name in supernode.nodes]
        by_layer = [sum(node.effect for node in members if node.layer == layer) for layer in range(4)]
        assert supernode.effect == pytest.approx(max(by_layer, key=abs))
    path = graph.paths("early", "l\xe4te", top=1)[0]
    assert [graph.node(name).supernode for name in (path.nodes[0], path.nodes[-1])] == list(groups)


def test_regrouping_moves_merges_and_removes(gpt2):
    def groups(graph):
        return {supernode.name: set(supernode.nodes) for supernode in graph.supernodes()}

    a, b, c = (f"L1:error@{p}" for p in (1, 2, 3))
    graph = gpt2.graph.group({"x": [a, b], "y": [c]})
    assert groups(graph.group({"y": [b, c]})) == {"x": {a}, "y": {b, c}}
    assert groups(graph.group({"z": ["x", "y"]})) == {"z": {a, b, c}}
    assert groups(graph.group({"x": []})) == {"y": {c}}
    assert groups(graph) == {"x": {a, b}, "y": {c}} and not gpt2.graph.supernodes()
    for bad, message in (
        ({"p": [a], "q": [a]}, "in both"),
        ({a: [b]}, "cannot name"),
        ({"p": ["z"]}, "nor one of"),
    ):
        with pytest.raises(ValueError, match=message):
            graph.group(bad)


def test_automatic_supernodes_follow_one_direction_through_the_layers(gpt2):
    graph, vectors = gpt2.graph.group({"mine": ["L1:error@4"]}).auto_group(0.5), gpt2.oracle.components

    def alike(a, b):
        same = (a.kind, a.position) == (b.kind, b.position) and a.layer != b.layer
        return same and torch.cosine_similarity(vectors[a.name], vectors[b.name], dim=0) >= 0.5

    automatic = [s for s in graph.supernodes() if s.name != "mine"]
    assert len(automatic) > 5 and graph.node("L1:error@4").supernode == "mine"
    for supernode in automatic:
        members = [graph.node(name) for name in supernode.nodes]
        assert supernode.name.startswith("auto: ")
        assert len({node.layer for node in members}) == len(members) > 1
        assert all(any(alike(node, other) for other in members) for node in members)
    alone = [node for node in graph.nodes() if node.supernode is None and node.kind != "logit"]
    assert not any(alike(a, b) for a, b in combinations(alone, 2))
