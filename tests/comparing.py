"""Comparisons of two graphs."""

from dataclasses import astuple, replace

import numpy as np
import pytest


def edge_numbers(graph):
    return {
        (e.source, e.target): [e.weight, e.residual, e.mlp, *e.heads.values(), *e.heads_direct.values()]
        for e in graph.edges()
    }


def assert_edges_are_of(graph, full):
    """It has exactly the full graph's edges among its nodes, and has dropped the others into them."""
    kept, ours, all_ = {node.name for node in graph.nodes()}, edge_numbers(graph), edge_numbers(full)
    assert ours.keys() == {ends for ends in all_ if set(ends) <= kept}
    np.testing.assert_allclose(
        np.concatenate(list(ours.values())), np.concatenate([all_[ends] for ends in ours]), atol=1e-9
    )
    lost = {name: [] for name in kept}
    for (source, target), numbers in all_.items():
        if target in kept and source not in kept:
            lost[target].append(numbers[0])
    for node in graph.nodes():
        dropped = {"dropped": sum(lost[node.name]), "dropped_abs": sum(map(abs, lost[node.name]))}
        expected = replace(
            full.node(node.name), influence=node.influence, supernode=node.supernode, **dropped
        )
        assert astuple(node) == pytest.approx(astuple(expected), abs=1e-8)


def assert_same_graph(graph, other):
    assert {node.name for node in graph.nodes()} == {node.name for node in other.nodes()}
    assert astuple(graph.scores) == pytest.approx(astuple(other.scores))
    for node in graph.nodes():
        assert astuple(node) == pytest.approx(astuple(other.node(node.name)), abs=1e-8)
    ours, theirs = edge_numbers(graph), edge_numbers(other)
    assert ours.keys() == theirs.keys()
    np.testing.assert_allclose(
        np.concatenate(list(ours.values())), np.concatenate([theirs[ends] for ends in ours]), atol=1e-9
    )


def assert_identical(graph, other):
    for question in ("info", "nodes", "edges", "heads", "loadings", "supernodes", "stored_qk", "explain"):
        assert getattr(graph, question)() == getattr(other, question)()
    assert (graph.sweeps, graph.annotations, graph.why) == (other.sweeps, other.annotations, other.why)
    for triple in other.stored_qk():
        np.testing.assert_equal(vars(graph.qk(*triple)), vars(other.qk(*triple)))
