"""Targets other than the next token, against autograd through the Hugging Face model."""

import numpy as np
import pytest
import tiny
import torch
from comparing import assert_edges_are_of
from oracle import layer_of, position_of

import graphs
from attribution import AttentionScore, Direction

VECTOR = torch.randn(tiny.D_MODEL, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


def case(setup, name):
    """The arguments of a trace, and its T from a pass of the oracle."""
    oracle, feature = setup.oracle, setup.feature(2, 6)
    row = oracle.encoder(feature)
    return {
        "position": (
            {"target": 5, "against": "logit:7", "position": -3},
            lambda p: p.uncapped[6, 5] - p.uncapped[6, 7],
        ),
        "feature": ({"target": feature}, lambda p: p.stream[2][6] @ oracle.components[feature]),
        "encoder": ({"target": feature, "reading": "encoder"}, lambda p: p.stream[2][6] @ row),
        "error": ({"target": "L3:error@7"}, lambda p: p.stream[3][7] @ oracle.components["L3:error@7"]),
        "direction": (
            {"target": Direction(VECTOR, 2), "position": 7},
            lambda p: p.stream[2][7] @ oracle.centre(VECTOR),
        ),
        "score": ({"target": AttentionScore("2.3", -1, 4)}, lambda p: p.scores[2][3, 8, 4]),
        "own key": ({"target": AttentionScore("1.0", 5, 5)}, lambda p: p.scores[1][0, 5, 5]),
        "gap": (
            {"target": AttentionScore("2.1", 7, 3, 6)},
            lambda p: p.scores[2][1, 7, 3] - p.scores[2][1, 7, 6],
        ),
    }[name]


@pytest.mark.parametrize(
    "name", ["position", "feature", "encoder", "error", "direction", "score", "own key", "gap"]
)
def test_effects_are_the_targets_gradient_and_its_edges_add_up(each, name):
    (arguments, total), oracle = case(each, name), each.oracle
    graph = each.tracer.trace(tiny.PROMPT, max_nodes=None, **arguments)
    outputs = graph.outputs
    nodes, top = [node for node in graph.nodes() if node not in outputs], outputs[0].layer - 1
    x = oracle.clean.stream[0].clone().requires_grad_()
    for field, seen in (("effect", oracle.run({0: lambda _: x})), ("frozen_effect", oracle.frozen(0, x))):
        gradients = torch.autograd.grad(total(seen), [seen.stream[layer] for layer in range(top + 1)])
        expected = {
            name: float(gradients[layer_of(name)][position_of(name)] @ vector)
            for name, vector in oracle.components.items()
            if layer_of(name) <= top
        }
        assert [getattr(n, field) for n in nodes] == pytest.approx(
            [expected[n.name] for n in nodes], abs=1e-8
        )
        assert {name for name, effect in expected.items() if effect} <= {node.name for node in nodes}

    if name != "encoder":
        assert outputs[0].value == pytest.approx(float(total(oracle.clean)))
    for node in outputs:
        assert sum(e.weight for e in graph.edges(target=node.name)) + node.constant == pytest.approx(
            node.value
        )
    assert graph.scores.replacement + graph.scores.error == pytest.approx(1)
    assert_edges_are_of(each.tracer.trace(tiny.PROMPT, max_nodes=25, **arguments), graph)


def test_a_scores_edges_are_its_marginals_and_lead_back_to_the_embeddings(each, tmp_path):
    each.tracer.trace(tiny.PROMPT, target=AttentionScore("2.3", 8, 4), max_nodes=None).save(tmp_path / "g.h5")
    graph = graphs.load(tmp_path / "g.h5")
    matrix = graph.qk("2.3", 8, 4)
    assert [(node.name, node.value) for node in graph.outputs] == [
        ("query:2.3@8", pytest.approx(matrix.score)),
        ("key:2.3@4", pytest.approx(matrix.score)),
    ]
    for node in graph.outputs:
        marginals = {getattr(t, node.kind).name: t.value for t in matrix.terms(marginal=node.kind)}
        marginals[f"L2:bias@{node.position}"] -= node.constant
        assert {e.source: e.weight for e in graph.edges(target=node.name)} == pytest.approx(marginals)
        assert not graph.edges(target=node.name)[0].heads
    (path,) = graph.paths("L0:token@3", "key:2.3@4", top=1)
    assert any(edge.heads and edge.residual == 0 for edge in path.edges)
    assert graph.paths("L0:token@5", "key:2.3@4") == []


def test_a_feature_that_did_not_fire_is_traced_by_its_encoder(gpt2):
    sae, x = gpt2.oracle.dictionaries.saes[2], gpt2.oracle.centre(gpt2.oracle.clean.stream[2][6])
    index = int((gpt2.oracle.dictionaries.activations(2, x) == 0).nonzero()[0])
    with pytest.raises(ValueError, match=r"not active.* only the encoder reading"):
        gpt2.tracer.trace(tiny.PROMPT, target=f"L2:f{index}@6")
    graph = gpt2.tracer.trace(tiny.PROMPT, target=f"L2:f{index}@6", reading="encoder", max_nodes=None)
    (node,), pre = graph.outputs, float(sae.process_sae_in(x) @ sae.W_enc[:, index] + sae.b_enc[index])
    assert (node.activation, node.value) == pytest.approx((0, pre))
    assert sum(e.weight for e in graph.edges(target=node.name)) + node.constant == pytest.approx(pre)
    assert gpt2.tracer.verify(graph, ablations=10).passed


@pytest.mark.parametrize(
    "arguments",
    [
        {"position": 0},
        {"target": AttentionScore("0.1", 4, 0)},
        {"target": Direction(VECTOR, 0)},
        {"target": "L1:error@1"},
    ],
)
def test_targets_at_the_edges_of_the_model(gpt2, arguments):
    graph = gpt2.tracer.trace(tiny.PROMPT, **arguments)
    assert graph.edges(target=graph.outputs[0].name)
    assert gpt2.tracer.verify(graph, ablations=5).passed


def test_steering_reads_the_prediction_at_the_graphs_position(gpt2):
    graph, oracle = gpt2.tracer.trace(tiny.PROMPT, position=5), gpt2.oracle
    result = gpt2.tracer.steer(graph, "L1:error@3", side="residual", scales=[0])
    logits = oracle.run({1: (-oracle.placed("L1:error@3")).add}).uncapped[5]
    assert result.runs[0].probability == pytest.approx(float(logits.softmax(-1)[graph.targets[0].token_id]))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"position": 9}, "position 9 does not exist"),
        ({"target": "L1:f64@3"}, "features 0-63"),
        ({"target": "L1:bias@3"}, "choose a feature or an error"),
        ({"target": "L1:error@0"}, "after layer 0 and position 0"),
        ({"target": ["L1:error@3", " cat"]}, "only tokens can be traced together"),
        ({"target": "L1:error@3", "against": " cat"}, "no logit"),
        ({"target": "L1:error@3", "position": 3}, "its own position"),
        ({"target": "logit:300"}, "ids 0-299"),
        ({"target": [1.5]}, "not a token id"),
        ({"target": Direction(VECTOR, 4)}, "residual layers 0-3"),
        ({"target": Direction(VECTOR[:5], 1)}, "give 32 numbers"),
        ({"target": Direction(VECTOR * np.nan, 1)}, "NaN"),
        ({"target": Direction([2.0] * 32, 1)}, "cannot see"),
        ({"target": AttentionScore("1.1", 3, 5)}, "comes after"),
        ({"target": AttentionScore("1.1", 5, 3, 3)}, "its own rival"),
        ({"target": AttentionScore("1.1", 5, 3, "rest")}, "one rival key"),
    ],
)
def test_a_bad_target_is_refused_before_the_model_runs(gpt2, monkeypatch, arguments, message):
    monkeypatch.setattr(gpt2.tracer, "_pass", None)
    with pytest.raises(ValueError, match=message):
        gpt2.tracer.trace(tiny.PROMPT, **arguments)
