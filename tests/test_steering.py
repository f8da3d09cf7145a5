"""Steering against the same edits made by hooks on the Hugging Face model."""

import statistics

import pytest
import tiny
import torch
from oracle import Oracle, layer_of

import graphs
from attribution import Edit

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
    assert run.control_logit == pytest.approx(run.logit)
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
    name = result.edits[0].node
    seen = edited(gpt2.oracle, {layer_of(name): -gpt2.oracle.placed(name)}, "residual", [])
    assert result.runs[0].probability == pytest.approx(seen.logits.softmax(-1)[result.target.token_id].item())


def test_the_control_is_other_dictionary_directions_of_the_same_norm(gpt2):
    node, oracle = gpt2.feature(1, 4), gpt2.oracle
    result = gpt2.tracer.steer(gpt2.graph, node, side="key", heads="1.1", scales=[0, -2])
    expected = []
    for index in set(range(tiny.WIDTH)) - {int(node[4:-2])}:
        change = placed_decoder(gpt2, 1, index, [4])
        change *= -3 * oracle.components[node].norm() / change.norm()
        expected.append(
            float(edited(oracle, {1: change}, "key", [(1, 1)]).logits.softmax(-1)[result.target.token_id])
        )
    controls = result.runs[1].controls
    assert all(min(abs(control - own) for own in expected) < 1e-9 for control in controls)
    assert result.runs[1].control == pytest.approx(statistics.median(controls))
    assert len(controls) == 8 and len(set(controls)) > 5


def inactive_feature(setup, layer, positions):
    names = setup.oracle.components
    return next(i for i in range(tiny.WIDTH) if all(f"L{layer}:f{i}@{p}" not in names for p in positions))


def placed_decoder(setup, layer, index, positions):
    change = torch.zeros_like(setup.oracle.clean.stream[0])
    change[positions] = setup.oracle.centre(setup.oracle.dictionaries.saes[layer].W_dec[index])
    return change


@pytest.mark.parametrize("side", SIDES)
@pytest.mark.parametrize("family", ["gpt2", "gemma3"])
def test_removing_one_feature_while_setting_and_adding_others_over_spans(setups, family, side):
    setup = setups(family)
    oracle, removed, raised = setup.oracle, setup.feature(1, 8), setup.feature(1, 5)
    unplaced, absent = removed.partition("@")[0], inactive_feature(setup, 1, [6, 7, 8])
    edits = [f"{unplaced}@2:", Edit(f"L1:f{absent}@-3:9", "set", 2.0), Edit(raised, "add", 1.5)]
    full = (
        2.0 * placed_decoder(setup, 1, absent, [6, 7, 8])
        + 1.5 * oracle.placed(raised) / setup.graph.node(raised).activation
        - sum(oracle.placed(name) for p in range(2, 9) if (name := f"{unplaced}@{p}") in oracle.components)
    )
    result = setup.tracer.steer(setup.graph, edits, side=side, heads="1.0,1.2", scales=[0, -1.5], controls=0)
    assert result.edits[1].positions == [6, 7, 8] and result.runs[0].control is None
    for run in result.runs:
        expected = edited(oracle, {1: (1 - run.scale) * full}, side, [(1, 0), (1, 2)]).logits.softmax(-1)
        assert run.probability == pytest.approx(float(expected[result.target.token_id]), rel=1e-8)


def test_setting_an_active_feature_to_its_double_is_scaling_it(each):
    node = each.graph.node(each.feature(1, 5))
    set_, scaled = (
        each.tracer.steer(each.graph, edit, side="key", heads="1.1", scales=[scale]).runs[0]
        for edit, scale in ((Edit(node.name, "set", 2 * node.activation), 0), (node.name, 2))
    )
    assert set_.probability == pytest.approx(scaled.probability, rel=1e-9)


def test_edits_may_have_their_own_sides_and_heads(gpt2):
    query, key = gpt2.feature(1, 8), gpt2.feature(1, 4)
    edits = [Edit(query, side="query", heads="1.1"), Edit(key, side="key", heads=["1.1", "1.2"])]
    result = gpt2.tracer.steer(gpt2.graph, edits, scales=[0])
    clean = gpt2.oracle.clean
    moved = {
        side: gpt2.oracle.run({1: (-gpt2.oracle.placed(node)).add}, norms_of=clean).heads[1][side]
        for side, node in (("query", query), ("key", key))
    }
    inputs = {side: own.clone() for side, own in clean.heads[1].items()}
    inputs["query"][1], inputs["key"][1:3] = moved["query"][1], moved["key"][1:3]
    expected = gpt2.oracle.run(heads={1: lambda _: inputs}).logits.softmax(-1)[result.target.token_id]
    assert result.runs[0].probability == pytest.approx(float(expected), rel=1e-9)


def test_scaling_a_heads_output_beside_other_heads_of_its_layer(each):
    def expected(head, scale):
        gains = torch.ones(tiny.N_HEADS, 1, 1, dtype=torch.float64).index_fill(0, torch.tensor(head), scale)
        seen = each.oracle.run(heads={1: lambda inputs: {**inputs, "value": gains * inputs["value"]}})
        return float(seen.logits.softmax(-1)[result.target.token_id])

    result = each.tracer.steer(each.graph, "1.2@0:", scales=[0, 3])
    for run in result.runs:
        assert run.probability == pytest.approx(expected(2, run.scale), rel=1e-9)
        others = [expected(head, run.scale) for head in (0, 1, 3)]
        assert all(min(abs(control - other) for other in others) < 1e-10 for control in run.controls)


@pytest.mark.parametrize(
    ("edits", "scale", "message"),
    [
        (["1.0", "1.1", "1.2"], 0, "too few other heads"),
        (Edit("L1:error@4", "set", 1), 0, "changes no activation"),
        (Edit("L1:f3@4", "add", 5), 1, "scale 0 sets or adds"),
    ],
)
def test_a_sweep_or_a_control_that_would_show_nothing_warns(gpt2, edits, scale, message):
    with pytest.warns(UserWarning, match=message):
        result = gpt2.tracer.steer(gpt2.graph, edits, side="residual", scales=[scale])
    assert (result.runs[0].control is None) == isinstance(edits, list)


def test_following_a_feature_edits_its_nearest_active_counterparts(gpt2):
    vectors = gpt2.oracle.components

    def nearest(name):
        others = (n for n in vectors if n.startswith("L2:f") and n.endswith(name[-2:]))
        return max((float(torch.cosine_similarity(vectors[name], vectors[n], dim=0)), n) for n in others)

    ranked = sorted((n for n in vectors if n.startswith("L1:f") and not n.endswith("@8")), key=nearest)
    node, (cosine, counterpart) = ranked[-1], nearest(ranked[-1])
    options = {"side": "key", "heads": "1.1,2.0", "scales": [-2]}
    followed = gpt2.tracer.steer(gpt2.graph, node, follow=True, **options)
    assert [(e.node, e.heads, e.counterpart_of, e.cosine) for e in followed.edits] == [
        (node, ["1.1"], None, None),
        (counterpart, ["2.0"], node, pytest.approx(cosine)),
    ]
    assert followed.runs == gpt2.tracer.steer(gpt2.graph, [node, counterpart], **options).runs
    with pytest.warns(UserWarning) as caught:
        assert len(gpt2.tracer.steer(gpt2.graph, ranked[0], follow=True, **options).edits) == 1
    assert "no counterpart in layers 2" in str(caught[0].message)


def test_auto_takes_the_heads_that_load_on_a_named_edge(gpt2):
    edge = gpt2.graph.edges(source=gpt2.feature(1, 4), cross_position=True, top=1)[0]
    heads = gpt2.tracer.steer(
        gpt2.graph, edge.source, side="value", source=edge.source, target=edge.target
    ).heads
    assert heads == [h for h, x in edge.heads.items() if abs(x) >= max(map(abs, edge.heads.values())) / 10]


def test_auto_picks_features_at_a_named_pair_of_positions(gpt2):
    edits = gpt2.tracer.steer(gpt2.graph, "auto", side="key", query=-2, key=3, scales=[0]).edits
    assert {position for edit in edits for position in edit.positions} == {3}


def test_a_named_pair_of_positions_is_watched(gpt2):
    (run,) = gpt2.tracer.steer(gpt2.graph, "1.1@3", heads="2.0", query=-2, key=3, scales=[0]).runs
    (change,) = (own for own in run.attention if (own.head, own.query, own.key) == ("2.0", 7, 3))
    assert change.before == pytest.approx(gpt2.tracer.qk(gpt2.graph, "2.0", 7, 3).attention) != change.after


def test_sweeps_are_saved_with_their_graph_and_drawn(gpt2, tmp_path):
    result = gpt2.tracer.steer(gpt2.graph, "auto", side="key", scales=[1, -2, 0], generate=2)
    gpt2.graph.with_sweep(result).prune(30).save(tmp_path / "g.h5")
    assert graphs.load(tmp_path / "g.h5").sweeps == [result]
    with pytest.raises(ValueError, match="another graph"):
        gpt2.tracer.trace("the cat").with_sweep(result)
    target, *_, control, harder = graphs.plot_sweep(result).lines
    runs = sorted(result.runs, key=lambda run: run.scale)
    assert target.get_xydata().tolist() == [[run.scale, run.probability] for run in runs]
    assert control.get_ydata().tolist() == pytest.approx([run.control for run in runs])
    assert harder.get_ydata().tolist() == [run.other_controls[0].probability for run in runs]


@pytest.mark.parametrize("freeze_others", [False, True])
@pytest.mark.parametrize("side", SIDES)
def test_generation_is_the_same_with_and_without_the_cache(each, side, freeze_others):
    edits = [each.feature(1, 8), "L1:error@3:", Edit("L2:f3@5:", "add", 4.0), "1.3"]
    options = {"side": side, "heads": "1.0,1.2,2.2", "freeze_others": freeze_others, "controls": 0}
    cached, plain = (
        each.tracer.steer(
            each.graph, edits, scales=[1, -6], generate=6, temperature=1.0, use_cache=cache, **options
        )
        for cache in (True, False)
    )
    assert cached.runs == plain.runs
    assert len(cached.runs[1].continuation.token_ids) > 1


@pytest.mark.parametrize("span", ["4", "4:"])
def test_each_generated_token_is_the_hooked_models_likeliest(gpt2, span):
    """An edit stays at its position, and one with no end takes in each new token."""
    options = {"side": "key", "heads": "1.0,1.2", "scales": [-8], "freeze_others": True}
    new = (
        gpt2.tracer.steer(gpt2.graph, f"L1:error@{span}", generate=4, **options)
        .runs[0]
        .continuation.token_ids
    )
    assert len(new) == 4
    for i, token in enumerate(new):
        oracle = Oracle(gpt2.model, gpt2.dictionaries, gpt2.graph.token_ids + new[:i])
        change = -9 * sum(oracle.placed(f"L1:error@{p}") for p in range(4, 9 + i if ":" in span else 5))
        assert token == int(edited(oracle, {1: change}, "key", [(1, 0), (1, 2)], True).logits.argmax())


def test_a_sweep_in_small_batches_gives_the_same(gpt2, monkeypatch):
    def numbers():
        runs = gpt2.tracer.steer(gpt2.graph, gpt2.feature(1, 4), side="key", heads="1.1").runs
        return [
            x for run in runs for x in (run.probability, *run.controls, *(c.after for c in run.attention))
        ]

    whole = numbers()
    monkeypatch.setattr("attribution.tracing.memory.Budget.batch_size", 1)
    assert numbers() == pytest.approx(whole)


@pytest.mark.parametrize("side", ["query", "key"])
def test_auto_takes_the_heads_that_carry_the_positions_edges(gpt2, side):
    importance = {}
    for row in gpt2.graph.loadings():
        if row.head.startswith("1.") and getattr(row, side) == 4:
            importance[row.head] = importance.get(row.head, 0) + row.importance
    heads = gpt2.tracer.steer(gpt2.graph, gpt2.feature(1, 4), side=side).heads
    assert heads == sorted(h for h, value in importance.items() if value >= max(importance.values()) / 10)


def test_scaling_an_inactive_feature_says_where_it_is_active(gpt2):
    names = set(gpt2.oracle.components)
    feature = next(
        n.split("@")[0] for n in sorted(names) if n.startswith("L1:f") and n.split("@")[0] + "@1" not in names
    )
    places = ", ".join(str(p) for p in range(9) if f"{feature}@{p}" in names)
    with pytest.raises(
        ValueError, match=f"scaling it would do nothing: set a value .*it is active at {places}$"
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
        ("L1:error", {}, "not a node name"),
        ("L1:error@4:4", {}, "span of .* is empty"),
        ("L1:error@2..4", {}, "no position or span"),
        ("L1:error@2:10", {}, "positions 0-8"),
        ("L1:error@0:4", {}, "the sink"),
        ("L1:error@4", {"side": None}, "choose one of query, key"),
        (["L1:error@4", "L1:error@2:6"], {}, "one activation twice"),
        (["1.1", "1.1@4"], {}, "one output twice"),
        (Edit("1.1", "set", 2), {}, "no activation to set"),
        ("1.4", {}, "heads 0-3"),
        ("L1:error@4", {"follow": True}, "cannot be followed"),
        ("auto", {"side": "value"}, "choose query or key"),
        ("L1:error@4", {"generate": 40}, "room for 39 more"),
        ("L1:error@4", {"source": "L3:error@8", "target": "L1:error@4"}, "goes through a head"),
        ("L1:error@4", {"key": 4}, "or a query and a key"),
    ],
)
def test_bad_edits(gpt2, node, options, message):
    with pytest.raises(ValueError, match=message):
        gpt2.tracer.steer(gpt2.graph, node, **{"side": "key", "heads": "1.1", **options})


def test_the_harder_control_of_a_negative_neuron_takes_its_peers_away_too(setups):
    setup = setups("llama")
    run = setup.writer.run(tiny.PROMPT)
    vectors = {
        name: vector
        for name, vector in tiny.on_host(run.components(1)).items()
        if ":n" in name and "@8" in name
    }
    graph = setup.writer.trace(tiny.PROMPT, target=5, max_nodes=None)
    name = min(vectors, key=lambda name: graph.node(name).activation)
    assert graph.node(name).activation < 0

    def without(other):
        edit = Edit(
            other, "add", -graph.node(other).activation * float(vectors[name].norm() / vectors[other].norm())
        )
        return setup.writer.steer(graph, edit, side="residual", scales=[0], controls=0).runs[0].probability

    (active,) = (
        setup.writer.steer(graph, name, side="residual", scales=[0], controls=4).runs[0].other_controls
    )
    assert {round(p, 10) for p in active.probabilities} <= {round(without(other), 10) for other in vectors}


def test_the_harder_control_takes_away_another_active_feature_at_the_same_norm(gpt2):
    name = gpt2.feature(1, 6)
    sweep = gpt2.tracer.steer(gpt2.graph, name, side="residual", scales=[0], controls=12)
    vectors = gpt2.oracle.components
    others = [
        other for other in vectors if other.startswith("L1:f") and other.endswith("@6") and other != name
    ]
    expected = []
    for other in others:
        amount = -gpt2.graph.node(other).activation * float(vectors[name].norm() / vectors[other].norm())
        edit = Edit(other, "add", amount)
        expected.append(
            gpt2.tracer.steer(gpt2.graph, edit, side="residual", scales=[0], controls=0).runs[0].probability
        )
    (active,) = sweep.runs[0].other_controls
    assert {round(p, 10) for p in active.probabilities} == {round(p, 10) for p in expected}
    assert sweep.control_kinds == {
        "random": "random features of the same dictionary, at the same norm",
        "active": "other active features at the same position and norm",
    }


@pytest.mark.parametrize(
    ("edit", "random", "active"),
    [
        ("L0:h1@6", "the writes of random heads", "other heads' and MLPs' writes"),
        ("L0:n3@2:7", "random neurons", "other active neurons"),
        ("L0:mlp@6", "shuffled order", "other heads' and MLPs' writes"),
        ("L0:token@6", "tokens' embeddings", None),
        ("1.1", "other heads of the same layer", None),
    ],
)
def test_every_control_of_a_write_says_which_kind_it_is(gpt2, edit, random, active):
    sweep = gpt2.writer.steer(gpt2.write_graph, edit, side="residual", scales=[0], controls=3)
    (run,) = sweep.runs
    assert random in sweep.control_kinds["random"]
    assert [control.kind for control in run.other_controls] == ["active"] * bool(active)
    for control in run.other_controls:
        assert sweep.control_kinds["active"].startswith(active)
        assert not {run.probability, sweep.target.probability} & set(control.probabilities)
