"""Edges, their parts and conservation, against the frozen Hugging Face block."""

from collections import defaultdict

import pytest
import tiny
import torch
from oracle import layer_of, position_of

BLOCKS = range(tiny.N_LAYERS)


def close(expected):
    return pytest.approx(expected, rel=1e-8, abs=1e-9)


def through(graph, layer):
    edges = [e for e in graph.edges() if e.target.startswith(f"L{layer + 1}:")]
    assert edges
    return edges


def weight(oracle, jacobian, source, target, reading=None):
    reading = oracle.components[target] if reading is None else reading
    vector = oracle.by_layer[layer_of(target) - 1][source]
    return float(reading @ jacobian[position_of(target), :, position_of(source)] @ vector)


def test_components_are_those_of_stock_sae_lens(each):
    run = each.tracer.run(tiny.PROMPT)
    found = {layer: tiny.on_host(run.components(layer)) for layer in range(tiny.N_LAYERS + 1)}
    torch.testing.assert_close(found, each.oracle.by_layer)


@pytest.mark.parametrize("layer", BLOCKS)
def test_every_edge_equals_autograd(each, layer):
    jacobian = each.oracle.jacobian(layer)
    dense = each.tracer.run(tiny.PROMPT).edges(layer)
    assert set(dense.sources) == each.oracle.by_layer[layer].keys()
    assert set(dense.targets) == {
        name
        for name in each.oracle.components
        if layer_of(name) == layer + 1 and ":bias" not in name and ":sink" not in name
    }
    expected = {(s, t): weight(each.oracle, jacobian, s, t) for s in dense.sources for t in dense.targets}
    assert dense.weights.flatten().tolist() == close(list(expected.values()))

    reaching = {len(each.graph.token_ids) - 1}
    for later in range(tiny.N_LAYERS - 1, layer, -1):
        reaching = set(each.oracle.clean.visible[later][list(reaching)].nonzero()[:, 1].tolist())
    reach_a_logit = {
        (s, t): value for (s, t), value in expected.items() if value and position_of(t) in reaching
    }
    assert {(e.source, e.target): e.weight for e in through(each.graph, layer)} == close(reach_a_logit)


@pytest.mark.parametrize("layer", BLOCKS)
def test_a_heads_part_is_what_goes_when_it_is_removed(each, layer):
    oracle, edges = each.oracle, through(each.graph, layer)
    for part, mlp in (("heads", "linear"), ("heads_direct", "removed")):
        whole = oracle.jacobian(layer, mlp=mlp)
        for head in range(tiny.N_HEADS):
            lost = whole - oracle.jacobian(layer, mlp=mlp, removed=[(layer, head)])
            expected = [weight(oracle, lost, e.source, e.target) for e in edges]
            assert [getattr(e, part)[f"{layer}.{head}"] for e in edges] == close(expected)
            assert max(map(abs, expected)) > 1e-3


@pytest.mark.parametrize("layer", BLOCKS)
def test_residual_and_mlp_parts_are_what_is_left_without_heads(each, layer):
    oracle, edges = each.oracle, through(each.graph, layer)
    removed = [(layer, head) for head in range(tiny.N_HEADS)]
    residual = oracle.jacobian(layer, mlp="removed", removed=removed)
    mlp = oracle.jacobian(layer, mlp="linear", removed=removed) - residual
    assert [e.residual for e in edges] == close([weight(oracle, residual, e.source, e.target) for e in edges])
    assert [e.mlp for e in edges] == close([weight(oracle, mlp, e.source, e.target) for e in edges])


def incoming(graph):
    totals = defaultdict(float)
    for edge in graph.edges():
        totals[edge.target] += edge.weight
    return totals


@pytest.mark.parametrize("max_nodes", [None, 40])
def test_conservation(each, max_nodes):
    graph, oracle = each.tracer.trace(tiny.PROMPT, max_nodes=max_nodes), each.oracle
    totals, zero = incoming(graph), torch.zeros_like(oracle.clean.stream[0])
    at_zero = [oracle.frozen(layer, zero, mlp="linear").stream[layer + 1] for layer in BLOCKS]
    targets = [node for node in graph.nodes() if node.layer and node.kind not in ("bias", "sink", "logit")]
    assert {node.kind for node in targets} >= {"feature", "error"}
    for node in targets:
        reading = oracle.components[node.name]
        value = float(reading @ oracle.clean.stream[node.layer][node.position])
        assert totals[node.name] + node.dropped + node.constant == close(value)
        assert node.value == close(value)
        assert node.constant == close(float(reading @ at_zero[node.layer - 1][node.position]))


def test_encoder_reading_adds_up_to_the_pre_activation(plain):
    graph, oracle = plain.tracer.trace(tiny.PROMPT, max_nodes=None, reading="encoder"), plain.oracle
    totals, jacobian = incoming(graph), oracle.jacobian(1)
    for node in (node for node in graph.nodes() if node.kind == "feature"):
        index = int(node.name.split(":f")[1].split("@")[0])
        activations = oracle.dictionaries.activations(
            node.layer, oracle.clean.stream[node.layer][node.position]
        )
        assert totals[node.name] + node.constant == close(float(activations[index]))
        if node.layer == 2:
            edge = graph.edges(target=node.name, top=1)[0]
            expected = weight(oracle, jacobian, edge.source, edge.target, oracle.encoder(node.name))
            assert edge.weight == close(expected)


@pytest.mark.parametrize("against", [None, 7])
def test_logit_edges_come_through_the_frozen_final_norm(each, against):
    graph, oracle = each.tracer.trace(tiny.PROMPT, target=5, against=against), each.oracle

    def target(seen):
        logits = seen.uncapped[-1]
        return float(logits[5] - (logits.mean() if against is None else logits[against]))

    edges, x = graph.edges(target="logit:5"), oracle.clean.stream[tiny.N_LAYERS]
    moved = [target(oracle.frozen(tiny.N_LAYERS, x + oracle.placed(e.source, tiny.N_LAYERS))) for e in edges]
    value, node = target(oracle.clean), graph.node("logit:5")
    assert [e.weight for e in edges] == close([after - value for after in moved])
    assert sum(e.weight for e in edges) + node.constant == close(value)
    assert node.value == close(value)


def test_paths_go_on_through_errors_but_not_through_bias_or_sink(plain):
    edges = plain.graph.edges()
    assert {plain.graph.node(e.target).kind for e in edges} == {"feature", "error", "logit"}
    learned = {"position"} if plain.family == "gpt2" else set()
    assert {plain.graph.node(e.source).kind for e in edges} == {
        "token",
        "feature",
        "error",
        "bias",
        "sink",
    } | learned
    hops = {plain.graph.node(e.target).layer - layer_of(e.source) for e in edges}
    assert hops == ({1, 2, 3} if plain.kind == "crosscoder" else {1})


def test_what_blocks_add_to_older_features_is_reported(crosscoder, gpt2):
    oracle, expected = crosscoder.oracle, []
    for layer in range(1, tiny.N_LAYERS):
        below, above = oracle.by_layer[layer], oracle.by_layer[layer + 1]
        older = sum(
            oracle.placed(name, layer + 1) - oracle.placed(name, layer) for name in below if ":f" in name
        )
        written = oracle.centre(oracle.clean.stream[layer + 1] - oracle.clean.stream[layer])[1:]
        written = written - (above[f"L{layer + 1}:bias@1"] - below[f"L{layer}:bias@1"])
        expected.append(float((older[1:] * written).sum() / written.square().sum()))
    assert crosscoder.graph.provenance.added_to_older == close(expected)
    assert gpt2.graph.provenance.added_to_older == []
