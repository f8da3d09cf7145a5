"""Steering against the same edits made by hooks on the Hugging Face model."""

import statistics

import pytest
import tiny
import torch
from oracle import layer_of

from attribution.steering import sweep
from attribution.steering.edits import control_vectors, find_edit

SIDES = ["query", "key", "value", "residual"]


def edited(oracle, changes, side, heads, freeze_others=False):
    """`changes[layer]` is added to x_layer, or to what `heads` read of it on one side."""
    options = {"frozen_patterns": lambda layer, head: freeze_others and (layer, head) not in heads}
    if side == "residual":
        return oracle.run({layer: change.add for layer, change in changes.items()}, **options)
    swaps = {}
    for layer, change in sorted(changes.items()):
        before = oracle.run(heads=swaps, **options)
        moved = oracle.run({layer: change.add}, heads=swaps, norms_of=before, **options).heads[layer][side]
        chosen = torch.tensor([(layer, head) in heads for head in range(tiny.N_HEADS)])[:, None, None]
        swaps[layer] = lambda inputs, new=moved, chosen=chosen: {
            **inputs,
            side: new.where(chosen, inputs[side]),
        }
    return oracle.run(heads=swaps, **options)


@pytest.mark.parametrize("side", SIDES)
def test_scale_one_is_the_unmodified_model(each, side):
    (run,) = each.tracer.steer(each.graph, each.feature(1, 4), side=side, heads="1.0,1.3", scales=[1]).runs
    top = each.oracle.clean.logits.softmax(-1).topk(5)
    assert [p.token_id for p in run.top] == top.indices.tolist()
    assert [p.probability for p in run.top] == pytest.approx(top.values.tolist(), rel=1e-10)
    assert [run.probability, run.control] == pytest.approx([top.values[0].item()] * 2, rel=1e-10)
    assert [change.after for change in run.attention] == pytest.approx([c.before for c in run.attention])


@pytest.mark.parametrize("side", ["query", "key"])
def test_an_edit_moves_the_score_by_the_predicted_marginal(each, side):
    node = each.feature(1, 4)
    result = each.tracer.steer(each.graph, node, side=side, heads=["1.1", "1.2"], scales=[0, -2, 3.5])
    for run in result.runs:
        assert {change.head for change in run.attention} == {"1.1", "1.2"}
        for change in run.attention:
            assert getattr(change, side) == 4
            marginals = each.tracer.qk(each.graph, change.head, change.query, change.key).terms(marginal=side)
            marginal = next(term.value for term in marginals if getattr(term, side).name == node)
            assert abs(marginal) > 1e-4
            assert change.score_after - change.score_before == pytest.approx((run.scale - 1) * marginal)


@pytest.mark.parametrize("freeze_others", [False, True])
@pytest.mark.parametrize("side", SIDES)
def test_edits_in_two_layers_equal_hooks_on_the_model(each, side, freeze_others):
    """With grouped queries heads 2 and 3 share a key and a value, and head 3 must be left alone."""
    oracle, position = each.oracle, 8 if side == "query" else 5
    nodes = [each.feature(1, 3), each.feature(1, position), each.feature(2, position)]
    heads = [(1, 0), (1, 2), (2, 2)]

    def edited_in(layer):
        """A crosscoder's feature is edited once in the stream, but in every layer's heads."""
        if side == "residual":
            return [node for node in nodes if layer_of(node) == layer]
        return [node for node in nodes if node in oracle.by_layer[layer]]

    names = [f"{layer}.{head}" for layer, head in heads]
    result = each.tracer.steer(
        each.graph, nodes, side=side, heads=names, scales=[-2, 0.5], freeze_others=freeze_others
    )
    for run in result.runs:
        changes = {
            layer: (run.scale - 1) * sum(oracle.placed(node, layer) for node in edited_in(layer))
            for layer in (1, 2)
        }
        seen = edited(oracle, changes, side, heads, freeze_others)
        assert run.probability == pytest.approx(
            seen.logits.softmax(-1)[result.target.token_id].item(), rel=1e-9
        )
        assert run.probability != pytest.approx(result.target.probability, rel=1e-6)
        for change in run.attention:
            layer, head = heads[names.index(change.head)]
            expected = [
                p.patterns[layer][head, change.query, change.key].item() for p in (oracle.clean, seen)
            ]
            assert [change.before, change.after] == pytest.approx(expected)


def test_a_crosscoders_feature_is_steered_in_later_heads_by_their_layers_decoder(crosscoder):
    node, graph, tracer = crosscoder.feature(1, 4), crosscoder.graph, crosscoder.tracer
    for change in tracer.steer(graph, node, side="key", heads="2.1", scales=[-2]).runs[0].attention:
        marginals = tracer.qk(graph, "2.1", change.query, 4).terms(marginal="key")
        marginal = next(term.value for term in marginals if term.key.name == node)
        assert change.score_after - change.score_before == pytest.approx(-3 * marginal)
        assert abs(marginal) > 1e-4
    with pytest.raises(ValueError, match="heads of layer 2 and later"):
        tracer.steer(graph, crosscoder.feature(2, 4), side="key", heads="1.1")


@pytest.mark.parametrize("node", ["L0:token@3", "L2:error@5", "L3:error@-1"])
def test_errors_and_embeddings_can_be_steered(gpt2, node):
    result = gpt2.tracer.steer(gpt2.graph, node, side="residual", scales=[0])
    name = result.nodes[0].name
    seen = edited(gpt2.oracle, {layer_of(name): -gpt2.oracle.placed(name)}, "residual", [])
    assert result.runs[0].probability == pytest.approx(seen.logits.softmax(-1)[result.target.token_id].item())


def test_the_control_is_other_dictionary_directions_of_the_same_norm(gpt2):
    node, oracle = gpt2.feature(1, 4), gpt2.oracle
    result = gpt2.tracer.steer(gpt2.graph, node, side="key", heads="1.1", scales=[0, -2])
    clean = gpt2.tracer._pass(gpt2.graph.token_ids)
    expected = []
    for seed in range(8):
        (vector,) = control_vectors(clean, [find_edit(clean, node)], seed)
        assert float(vector.norm()) == pytest.approx(float(oracle.components[node].norm()))
        cosines = torch.cosine_similarity(oracle.dictionaries.saes[1].W_dec, vector)
        assert float(cosines.max()) == pytest.approx(1)
        assert f"L1:f{cosines.argmax()}@4" != node
        change = torch.zeros_like(oracle.clean.stream[1]).index_copy(0, torch.tensor([4]), -3 * vector[None])
        expected.append(
            edited(oracle, {1: change}, "key", [(1, 1)]).logits.softmax(-1)[result.target.token_id].item()
        )
    assert result.runs[1].controls == pytest.approx(expected)
    assert result.runs[1].control == pytest.approx(statistics.median(expected))
    assert len(set(expected)) > 5


def test_a_sweep_in_small_batches_gives_the_same(gpt2, monkeypatch):
    def numbers():
        runs = gpt2.tracer.steer(gpt2.graph, gpt2.feature(1, 4), side="key", heads="1.1").runs
        return [
            x for run in runs for x in (run.probability, *run.controls, *(c.after for c in run.attention))
        ]

    whole = numbers()
    monkeypatch.setattr(sweep, "batch_size", lambda run: 1)
    assert numbers() == pytest.approx(whole)


@pytest.mark.parametrize("side", ["query", "key"])
def test_auto_takes_the_heads_that_carry_the_positions_edges(gpt2, side):
    importance = {}
    for row in gpt2.graph.loadings():
        if row.head.startswith("1.") and getattr(row, side) == 4:
            importance[row.head] = importance.get(row.head, 0) + row.importance
    heads = gpt2.tracer.steer(gpt2.graph, gpt2.feature(1, 4), side=side).heads
    assert heads == sorted(h for h, value in importance.items() if value >= max(importance.values()) / 5)


def test_scaling_an_inactive_feature_says_where_it_is_active(gpt2):
    names = set(gpt2.oracle.components)
    feature = next(
        n.split("@")[0] for n in sorted(names) if n.startswith("L1:f") and n.split("@")[0] + "@1" not in names
    )
    places = ", ".join(str(p) for p in range(9) if f"{feature}@{p}" in names)
    with pytest.raises(
        ValueError, match=f"not active, so scaling it would do nothing: it is active at {places}$"
    ):
        gpt2.tracer.steer(gpt2.graph, f"{feature}@1", side="key", heads="1.1")


@pytest.mark.parametrize(("node", "side"), [("L3:error@4", "residual"), ("L2:error@4", "query")])
def test_an_edit_with_no_path_to_the_prediction_warns(gpt2, node, side):
    with pytest.warns(UserWarning, match="cannot change the prediction"):
        result = gpt2.tracer.steer(gpt2.graph, node, side=side, heads="2.1", scales=[-5])
    assert result.runs[0].probability == pytest.approx(result.target.probability)


def test_a_head_with_no_node_in_its_layer_is_only_watched(gpt2):
    with pytest.warns(UserWarning, match="0.1, 2.1: watched, not edited"):
        result = gpt2.tracer.steer(
            gpt2.graph, gpt2.feature(1, 4), side="key", heads="0.1,1.1,2.1", scales=[-3]
        )
    moved = {change.head for change in result.runs[0].attention if abs(change.after - change.before) > 1e-9}
    assert moved == {"1.1", "2.1"}


@pytest.mark.parametrize(
    ("node", "options", "message"),
    [
        ("L1:bias@4", {}, "cannot be steered"),
        ("L1:f64@4", {}, "features 0-63"),
        ("L1:token@4", {}, "layer 1 has no token"),
        ("L4:f1@4", {}, "residual layers 0-3"),
        ("f1@4", {}, "not a node name"),
        ("L3:error@4", {}, "no head reads it"),
        ("L2:error@4", {}, "heads of layer 2, and none of them was chosen"),
        ("L1:error@8", {"heads": "auto"}, "no heads can be chosen"),
        ("L1:error@4", {"scales": [float("nan")]}, "finite"),
        ("L1:error@4", {"scales": [1e308]}, "overflows"),
        ("L1:error@4", {"side": "keys"}, "choose one of query, key"),
        ([], {}, "no node to steer"),
    ],
)
def test_bad_edits(gpt2, node, options, message):
    with pytest.raises(ValueError, match=message):
        gpt2.tracer.steer(gpt2.graph, node, **{"side": "key", "heads": "1.1", **options})
