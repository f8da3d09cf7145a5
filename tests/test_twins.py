"""A prompt against its counterfactual twin: effects, edges, QK differences and steering."""

import numpy as np
import pytest
import tiny
import torch
from comparing import assert_identical, edge_numbers
from oracle import Oracle, StockSaes
from patching import Patcher, logit_difference

import graphs
from attribution import AttentionScore, Edit

TWIN = "the dog saw a cat and the cat"
ASKED = {"target": 5, "against": 9}
METRIC = logit_difference(ASKED)


def twinned(tracer, **options):
    return tracer.trace(tiny.PROMPT, counterfactual=TWIN, **{"max_nodes": 120, **ASKED, **options})


def ids_of(graph):
    return graph.token_ids[1:], graph.provenance.counterfactual[1:]


@pytest.mark.parametrize("steps", [0, 3])
def test_head_effects_are_the_gradient_times_the_change_in_the_heads_output(family, steps):
    options = {"steps": steps} if steps else {"estimate": "gradient"}
    graph = twinned(family.writer, max_nodes=None if family.family == "attention-only" else 120, **options)
    patcher = Patcher(family.model)
    expected = patcher.head_effects(*ids_of(graph), METRIC, steps)
    values = [float(METRIC(patcher.of(ids)[0])) for ids in ids_of(graph)]
    assert graph.provenance.explained == pytest.approx(values, abs=1e-5)
    assert graph.outputs[0].value == pytest.approx(values[0] - values[1], abs=1e-5)

    # The triples leave out self-attention, so it is added from the two prompts' own attention and values.
    own, twin = (Oracle(family.model, family.dictionaries, [0, *ids]).clean for ids in ids_of(graph))
    gradient = patcher.gradients(*ids_of(graph), METRIC, steps)[0]
    found = torch.zeros_like(expected)
    for layer in range(tiny.N_LAYERS):
        for sign, seen in ((1, own), (-1, twin)):
            value = seen.heads[layer]["value"]
            taken = seen.patterns[layer].diagonal(dim1=1, dim2=2)[..., None] * (value - value[:, :1])
            found[layer] += sign * (gradient[layer] * taken.transpose(0, 1)).sum(-1)
    for row in graph.heads():
        layer, head = map(int, row.head.split("."))
        found[layer, row.query, head] += row.effect
        assert row.twin_attention == pytest.approx(
            float(twin.patterns[layer][head, row.query, row.key]), abs=1e-6
        )
    np.testing.assert_allclose(found, expected, atol=2e-5)
    assert family.writer.verify(graph, ablations=0).passed


@pytest.mark.parametrize("kind", ["sae", "crosscoder"])
def test_a_features_effect_counts_an_absent_one_as_zero(setups, kind):
    setup = setups("gpt2", kind)
    graph = twinned(setup.tracer, max_nodes=None, steps=2)
    own, twin = (Oracle(setup.model, setup.dictionaries, [0, *ids]).components for ids in ids_of(graph))
    gradient = Patcher(setup.model).gradients(*ids_of(graph), METRIC, 2)[1]
    nodes = [node for node in graph.nodes() if node.kind in ("feature", "error")]
    for node in nodes:
        change = own.get(node.name, 0) - twin.get(node.name, 0)
        assert node.effect == pytest.approx(float(gradient[node.layer - 1, node.position] @ change), abs=1e-8)
        assert node.value == pytest.approx(node.effect, abs=1e-8)
        assert (node.activation != 0, node.twin_activation != 0) == (node.name in own, node.name in twin)
    assert any(node.activation == 0 for node in nodes) and any(node.twin_activation == 0 for node in nodes)


def test_integrated_effects_converge_to_the_real_change(gpt2):
    def miss(steps):
        graph = twinned(gpt2.writer, steps=steps, max_nodes=None)
        of_tokens = sum(node.effect for node in graph.nodes() if node.kind == "token")
        assert of_tokens == pytest.approx(graph.provenance.embedding_effect)
        own, twin = (float(METRIC(Patcher(gpt2.model).of(ids)[0])) for ids in ids_of(graph))
        return abs(of_tokens / (own - twin) - 1)

    coarse, fine = miss(4), miss(100)
    assert fine < 1e-3 < coarse


def test_steps_are_added_until_a_sharp_metrics_sum_closes(gpt2):
    own, twin = twinned(gpt2.writer, max_nodes=10, estimate="gradient").provenance.explained

    def sharp(logits):
        return torch.sigmoid(60 * ((logits[5] - logits[9] - twin) / (own - twin) - 0.4))

    def miss(made):
        return abs(made.embedding_effect - (made.explained[0] - made.explained[1]))

    coarse, graph = (
        twinned(gpt2.writer, target=sharp, against=None, max_nodes=20, steps=n) for n in (5, None)
    )
    assert miss(graph.provenance) < 0.05 < 0.3 < miss(coarse.provenance)
    assert coarse.provenance.steps == 5 < graph.provenance.steps < 30
    assert gpt2.writer.verify(graph, ablations=0).passed

    def jump(logits):
        return sharp(logits).round() + 1e-3 * logits[5]

    with pytest.warns(UserWarning, match="do not add up"):
        assert twinned(gpt2.writer, target=jump, against=None, max_nodes=10).provenance.steps == 65


def test_each_edge_is_the_prompts_less_the_twins(gpt2):
    options = {**ASKED, "max_nodes": None, "reading": "decoder"}
    own, twin = (edge_numbers(gpt2.tracer.trace(text, **options)) for text in (tiny.PROMPT, TWIN))
    found = edge_numbers(twinned(gpt2.tracer, **options))
    for ends, numbers in found.items():
        absent = np.zeros(len(numbers))
        np.testing.assert_allclose(
            numbers, own.get(ends, absent) - np.array(twin.get(ends, absent)), atol=1e-9
        )
    assert found.keys() - own.keys() and found.keys() - twin.keys()


@pytest.mark.parametrize("basis", ["features", "writes", "writes,features"])
def test_qk_differences_add_up_to_the_change_in_the_score(each, basis):
    graph = twinned(each.tracer, max_nodes=30, estimate="gradient")
    own, twin = (Oracle(each.model, StockSaes({}, False), [0, *ids]).clean for ids in ids_of(graph))
    change = own.scores[2][1, 8] - twin.scores[2][1, 8]
    run = each.tracer.run(graph)
    matrix = run.qk("2.1", 8, 5, basis=basis)
    assert [matrix.values.sum(), matrix.change] == pytest.approx([float(change[5])] * 2, abs=1e-5)
    assert matrix.twin_attention == pytest.approx(float(twin.patterns[2][1, 8, 5]), abs=1e-6)
    contrast = run.qk("2.1", 8, 5, versus=4, basis=basis, neurons=2 * ("writes" in basis))
    assert [contrast.values.sum(), contrast.change] == pytest.approx(
        [float(change[5] - change[4])] * 2, abs=1e-5
    )
    assert run.qk("2.1", 8, 5, basis=basis, of="twin").score == pytest.approx(
        float(twin.scores[2][1, 8, 5]), abs=1e-5
    )


def test_twins_add_up_in_every_basis_and_when_expanded(with_tokens):
    tracer = with_tokens.tracer
    graph = twinned(tracer, steps=2)
    assert tracer.verify(graph, ablations=0).passed
    assert tracer.verify(tracer.expand(graph, ["logit:5", "L2:error@8"], top=5), ablations=0).passed


def test_a_sum_is_opened_by_its_parts_effects_against_the_twin(gpt2):
    graph = twinned(gpt2.writer, max_nodes=20, steps=2)
    whole = twinned(gpt2.writer, max_nodes=None, steps=2)
    expanded = gpt2.writer.expand(graph, "L1:mlp@8", top=3)
    largest = [node.name for node in whole.nodes() if node.name.startswith("L1:n") and node.position == 8][:3]
    assert [expanded.node(name).effect for name in largest] == pytest.approx(
        [whole.node(n).effect for n in largest]
    )
    assert gpt2.writer.verify(expanded, ablations=5).passed


def test_a_score_is_traced_against_a_twin(gpt2):
    graph = gpt2.tracer.trace(
        tiny.PROMPT, counterfactual=TWIN, target=AttentionScore("2.1", 8, 5), max_nodes=60
    )
    assert graph.outputs[0].value == pytest.approx(graph.qk("2.1", 8, 5).change)
    assert gpt2.tracer.verify(graph, ablations=0).passed and graph.explain().heads


@pytest.mark.parametrize("tracer", ["tracer", "writer"])
def test_a_file_keeps_the_twin_and_its_differences(gpt2, tmp_path, tracer):
    tracer = getattr(gpt2, tracer)
    graph = twinned(tracer)
    graph.save(tmp_path / "g.h5")
    loaded = graphs.load(tmp_path / "g.h5")
    assert_identical(loaded, graph)
    story = loaded.explain().heads[0]
    where = story.head, story.query, story.key
    np.testing.assert_allclose(loaded.qk(*where).values, tracer.qk(loaded, *where).values, atol=1e-9)
    assert story.change.effect == loaded.heads(1)[0].effect and "against the twin" in story.what_differs
    assert loaded.qk(*where, of="prompt").change is None


def test_giving_a_query_component_its_twins_terms_moves_the_attention_by_them(gpt2):
    matrix = gpt2.writer.qk(twinned(gpt2.writer), "2.1", 8, 5)
    term = matrix.terms(1, marginal="query")[0]
    scores = matrix.score_row.copy()
    scores[5] -= term.value
    assert term.attention_without == pytest.approx(np.exp(scores[5]) / np.exp(scores).sum())


def test_twins_of_unequal_length_show_both_tokenisations(gpt2):
    with pytest.raises(
        ValueError, match=r'3 tokens.* has 2.*\[1:"the" 2:" cat" 3:" saw"\].*\[1:"the" 2:" dog"\]'
    ):
        gpt2.tracer.trace("the cat saw", counterfactual="the dog")


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ({"counterfactual": tiny.PROMPT}, "same tokens"),
        ({"counterfactual": ""}, "counterfactual cannot be used"),
        ({"counterfactual": TWIN, "position": 1}, "differs only after"),
        ({"counterfactual": TWIN, "target": "L1:error@3"}, "cannot be traced against"),
        ({"counterfactual": TWIN, "estimate": "exact"}, "integrated or gradient"),
        ({"counterfactual": TWIN, "steps": 10**6}, "from 1 to 1,000"),
        ({"counterfactual": TWIN, "estimate": "gradient", "steps": 3}, "for the integrated"),
        ({"steps": 3}, "against a counterfactual"),
    ],
)
def test_a_twin_that_makes_no_sense_is_refused(gpt2, asked, message):
    with pytest.raises(ValueError, match=message):
        gpt2.tracer.trace(tiny.PROMPT, **asked)


def test_setting_all_of_a_heads_inputs_to_the_twins_is_patching_it(family):
    graph = twinned(family.writer, max_nodes=20, estimate="gradient")
    patcher = Patcher(family.model)
    ids, twin = ids_of(graph)
    expected = float(METRIC(patcher.patched(ids, ["0.2", "1.1"], patcher.of(twin)[1])))
    edits = [Edit(head, "twin", side=side) for head in ("0.2", "1.1") for side in ("query", "key", "value")]
    clean, steered = family.writer.steer(graph, edits, scales=[1, 0], controls=2).runs
    assert [clean.logit, steered.logit] == pytest.approx([graph.provenance.explained[0], expected], abs=1e-5)
    assert steered.control_logit not in (pytest.approx(steered.logit), pytest.approx(clean.logit))


def test_a_heads_query_alone_is_set_to_the_twins(gpt2):
    graph = twinned(gpt2.writer, max_nodes=20)
    own, twin = (Oracle(gpt2.model, gpt2.dictionaries, [0, *ids]).clean.heads[2] for ids in ids_of(graph))
    (run,) = gpt2.writer.steer(graph, [Edit("2.1@8", "twin")], side="query", scales=[0], generate=2).runs
    for change in run.attention:
        mixed, clean = (side["query"][1, 8] @ own["key"][1, change.key] for side in (twin, own))
        assert change.score_after / change.score_before == pytest.approx(float(mixed / clean))
    assert run.attention and len(run.continuation.token_ids) == 2


def test_a_heads_output_is_set_to_the_twins(gpt2):
    graph = twinned(gpt2.tracer, max_nodes=20)
    patcher = Patcher(gpt2.model)
    ids, twin = ids_of(graph)
    (run,) = gpt2.tracer.steer(graph, Edit("1.1", "twin"), scales=[0]).runs
    assert run.logit == pytest.approx(float(METRIC(patcher.patched(ids, ["1.1"], patcher.of(twin)[1]))))


def test_a_feature_that_only_the_twin_has_is_set_to_its_value_there(gpt2):
    graph = twinned(gpt2.tracer, max_nodes=None)
    node = next(node for node in graph.nodes() if node.kind == "feature" and node.activation == 0)
    edits = Edit(node.name, "twin"), Edit(node.name, "set", node.twin_activation)
    to_twin, by_value = (
        gpt2.tracer.steer(graph, edit, side="residual", scales=[0]).runs[0] for edit in edits
    )
    assert to_twin.logit == pytest.approx(by_value.logit) != graph.provenance.explained[0]
    with pytest.raises(ValueError, match="no twin"):
        gpt2.tracer.steer(gpt2.graph, edits[0], side="residual")
