"""From scores to patterns: terms' effects, attention without them, rivals, factors and comparisons."""

import numpy as np
import pytest
import tiny
import torch

import graphs
from attribution import AttentionScore


def attention_with(oracle, layer, head, query, changes):
    """Hugging Face's scores plus `changes` by key, through its soft cap and softmax."""
    scores = oracle.clean.scores[layer][head, query].clone()
    for key, change in changes.items():
        scores[key] += change
    cap = (
        getattr(oracle.model.config, "attn_logit_softcapping", None)
        if "gemma2" in str(type(oracle.model))
        else None
    )
    scores = cap * (scores / cap).tanh() if cap else scores
    return scores.where(oracle.clean.visible[layer][query], -torch.inf).softmax(0)


def test_a_terms_effect_is_its_value_times_the_targets_derivative_by_the_score(each):
    graph, oracle = each.tracer.trace(tiny.PROMPT, target=5, max_nodes=20), each.oracle
    seen = oracle.run({1: lambda x: x.clone().requires_grad_()})
    (gradient,) = torch.autograd.grad(seen.uncapped[-1, 5] - seen.uncapped[-1].mean(), seen.scores[1])
    matrix = each.tracer.qk(graph, "1.2", 8, 5)
    assert matrix.gradient_row == pytest.approx(gradient[2, 8].numpy(), abs=1e-9)
    for term in matrix.terms(5):
        assert term.effect == pytest.approx(term.value * float(gradient[2, 8, 5]))
        assert term.attention_without == pytest.approx(
            float(attention_with(oracle, 1, 2, 8, {5: -term.value})[5])
        )
    assert each.tracer.run(tiny.PROMPT).qk("1.2", 8, 5).terms(1)[0].effect is None


@pytest.mark.parametrize("versus", [None, "rest"])
@pytest.mark.parametrize("side", ["query", "key"])
def test_attention_and_effect_without_a_feature_are_the_steered_models(each, side, versus):
    graph = each.tracer.trace(tiny.PROMPT, target=5, max_nodes=20)
    run = each.tracer.run(graph)
    key = run.rivals("2.1", 8).key
    key = key if key != 8 else run.rivals("2.1", 8).rivals[0].key
    matrix = run.qk("2.1", 8, key, versus=versus)
    assert matrix.values.sum() == pytest.approx(matrix.gap or matrix.score)
    for term in [t for t in matrix.terms(marginal=side, features_only=True) if t.held_by != "rivals"][:2]:
        node = getattr(term, side).name
        node = node.partition("@")[0] + "@:" if versus and side == "key" else node
        steered = each.tracer.steer(
            graph, node, side=side, heads="2.1", scales=[0, 1 - 1e-5, 1 + 1e-5], controls=0
        )
        # In the last block only query 8 reaches the target, so the term's effect is the whole derivative.
        assert term.effect == pytest.approx((steered.runs[2].logit - steered.runs[1].logit) / 2e-5, abs=1e-6)
        if not (versus and side == "key"):  # there the key is one of several edited positions
            (change,) = (own for own in steered.runs[0].attention if (own.query, own.key) == (8, key))
            assert term.attention_without == pytest.approx(change.after)
        inputs = each.oracle.run(
            {
                2: (
                    -sum(
                        each.oracle.placed(f"{node.partition('@')[0]}@{p}", 2)
                        for p in steered.edits[0].positions
                    )
                ).add
            },
            norms_of=each.oracle.clean,
        ).heads[2]
        seen = each.oracle.run(heads={2: lambda clean, new=inputs[side]: {**clean, side: new}})
        assert term.attention_without == pytest.approx(float(seen.patterns[2][1, 8, key]))


def test_a_traced_scores_own_terms_are_their_effects(gpt2):
    graph = gpt2.tracer.trace(tiny.PROMPT, target=AttentionScore("1.1", 8, 3, versus=5), max_nodes=30)
    assert all(term.effect == pytest.approx(term.value) for term in graph.qk("1.1", 8, 3, versus=5).terms(5))
    assert (graph.explain().heads[0].head, graph.explain().heads[0].key) == ("1.1", 3)
    for node in ("L1:error@3", gpt2.feature(1, 3)):
        steered = gpt2.tracer.steer(graph, node, side="key", scales=[0])
        assert steered.heads == ["1.1"] and (8, 3) in [(c.query, c.key) for c in steered.runs[0].attention]


@pytest.mark.parametrize("layer", [0, 2])
def test_inhibitors_are_the_best_of_a_search_through_every_term(each, layer):
    run, head = each.tracer.run(each.graph), f"{layer}.1"
    found, clean, expected = run.rivals(head, 8, top=4), attention_with(each.oracle, layer, 1, 8, {}), []
    assert found.key == 1 + int(clean[1:].argmax())
    own = {(term.query, term.key.identity): term.value for term in run.qk(head, 8, found.key).terms()}
    for key in (key for key in range(1, 9) if key != found.key and clean[key]):
        for term in run.qk(head, 8, key).terms():
            if term.value < min(0, 2 * own.get((term.query, term.key.identity), 0)):
                after = attention_with(each.oracle, layer, 1, 8, {key: -term.value})
                expected.append((float(after[key] - clean[key]), term.key.name, float(after[found.key])))
    expected = sorted(expected, reverse=True)[:4]
    assert [own.key.name for own in found.inhibitors] == [row[1] for row in expected]
    assert [own.attention_without - own.attention for own in found.inhibitors] == pytest.approx(
        [r[0] for r in expected]
    )
    assert [own.left_for_key for own in found.inhibitors] == pytest.approx([row[2] for row in expected])


def test_factors_add_up_to_the_matrix(gpt2):
    matrix = gpt2.tracer.qk(gpt2.graph, "1.1", 8, 3, versus="rest")
    whole, short = matrix.factors(1), matrix.factors(0.8, features_only=True)
    assert sum(f.share for f in whole.factors) == pytest.approx(1) and whole.remainder == pytest.approx(
        0, abs=1e-9
    )
    assert sum(f.strength**2 for f in whole.factors) == pytest.approx(np.square(matrix.values).sum())
    assert sum(f.value for f in short.factors) + short.remainder == pytest.approx(matrix.gap)
    assert sum(f.share for f in short.factors[:-1]) < 0.8 <= sum(f.share for f in short.factors)
    assert {m.component.kind for f in short.factors for m in (*f.queries, *f.keys)} == {"feature"}


def test_a_term_by_distance_is_the_term_of_a_prompt_at_that_distance(each):
    run, (word, other, filler) = each.tracer.run(tiny.PROMPT), each.graph.token_ids[1:4]
    if each.family == "gpt2":
        with pytest.raises(ValueError, match="no rotary embeddings"):
            run.qk_by_distance("0.1", 2, 1)
        return
    scores = each.tracer.run([word, other]).qk_by_distance("0.1", 2, 1).scores
    for distance in (1, 2, 5):  # in layer 0, a query and a key depend on their tokens alone
        moved = each.tracer.run([word, *[filler] * (distance - 1), other])
        assert scores[distance] == pytest.approx(moved.qk("0.1", -1, 1).score, abs=1e-5)
    assert all(t.values[3] == pytest.approx(t.value, abs=1e-5) for t in run.qk_by_distance("1.1", 8, 5).terms)
    contrast = each.tracer.run([word, filler, other]).qk_by_distance("0.1", 3, 1, versus=3, top=100)
    moved = each.tracer.run([word, *[filler] * 4, other]).qk("0.1", 6, 1, versus=6)
    assert contrast.scores[5] == pytest.approx(moved.gap, abs=1e-5)
    assert all(t.values[2] == pytest.approx(t.value, abs=1e-5) for t in contrast.terms)


@pytest.mark.parametrize("side", ["query", "key"])
def test_partners_are_a_prompts_terms_up_to_activations_and_one_factor(each, side):
    matrix, ratios = each.tracer.qk(each.graph, "2.1", 8, 5), []
    listed = ("feature", "on_class", "after_class")  # a token's own are partners of that token's alone
    terms = [t for t in matrix.terms(features_only=True) if t.query.kind in listed and t.key.kind in listed]
    fixed = getattr(terms[0], side)
    found = each.tracer.partners("2.1", fixed.name, side=side, distance=3, top=1000)
    values = {own.feature: own.value for own in found.sought + found.avoided}
    for term in (term for term in terms if getattr(term, side) == fixed):
        other = term.key if side == "query" else term.query
        ratios.append(term.value / other.activation / values[other.identity])
    assert len(ratios) > 1 and ratios == pytest.approx([abs(ratios[0])] * len(ratios), rel=1e-4)


def test_heads_of_different_layers_are_compared_as_forms_on_the_residual(each):
    found, forms = each.tracer.together(each.graph, query=8, key=5, top=12), []
    for own in found.heads:
        matrix, vectors = each.tracer.qk(each.graph, own.head, 8, 5), each.oracle.by_layer[int(own.head[0])]
        queries, keys = (
            torch.nn.functional.normalize(torch.stack([vectors[c.name] for c in side]), dim=1)
            for side in (matrix.queries, matrix.keys)
        )
        keys[[c.kind == "bias" for c in matrix.keys]] = 0
        forms.append((queries.T @ torch.from_numpy(matrix.values) @ keys).flatten())
    unit = torch.nn.functional.normalize(torch.stack(forms), dim=1)
    expected = unit @ unit.T
    unsplit = [own.head[0] == "0" and each.family != "gpt2" for own in found.heads]  # the key is its token
    expected[unsplit], expected[:, unsplit] = torch.nan, torch.nan
    np.testing.assert_allclose(np.array(found.similarity, float), expected.fill_diagonal_(1), atol=1e-7)
    rows = [row for row in each.graph.loadings() if (row.query, row.key) == (8, 5)]
    assert [(own.head, own.importance) for own in found.heads] == [
        (r.head, pytest.approx(r.importance)) for r in rows
    ]


def test_the_heads_of_a_supernodes_edge_have_its_summed_loadings(gpt2):
    graph = gpt2.graph.group({"a": ["L1:error@3", "L0:token@4"], "b": ["L2:error@8", "L1:error@8"]})
    (edge,) = graph.edges(source="a", target="b", grouped=True)
    found = gpt2.tracer.together(graph, source="a", target="b")
    assert [own.head for own in found.heads] == sorted(edge.heads, key=lambda head: -abs(edge.heads[head]))
    assert {own.head: own.loading for own in found.heads} == pytest.approx(edge.heads)
    assert {(own.head[0], own.key) for own in found.heads} == {("0", 4), ("1", 3)}
    with pytest.raises(ValueError, match="a source and a target, or a query and a key"):
        graph.together(source="a", key=3)


def test_an_explanation_from_the_file_is_what_the_model_gives(each, tmp_path):
    each.graph.save(tmp_path / "g.h5")
    graph, run = graphs.load(tmp_path / "g.h5"), each.tracer.run(each.graph)
    found = graph.explain()
    assert found == each.graph.explain()
    assert len(found.heads) == 5
    for story in found.heads:
        best = run.rivals(story.head, story.query, story.key, top=1).inhibitors
        assert story.reasons.inhibitor is None or story.reasons.inhibitor.key == best[0].key
        for move in story.moves:
            assert (
                graph.edges(source=move.source.name, target=move.target.name)[0].heads[story.head]
                == move.loading
            )


def test_a_comparison_lists_the_edges_that_differ_and_none_of_a_graph_with_itself(gpt2, setups):
    graph, other = gpt2.graph, gpt2.tracer.trace("the cat saw a cat and the cat", max_nodes=None)
    found = graph.compare(other)
    for edge in found.edges:
        for own, weight in zip((graph, other), edge.weight, strict=True):
            weights = {(e.source, e.target): e.weight for e in own.edges()}
            assert weights.get((edge.source.name, edge.target.name)) == weight
    assert len(found.edges) == len(found.heads) == 10
    assert (graph.compare(graph).heads, graph.compare(graph).edges) == ([], [])
    with pytest.raises(ValueError, match="different dictionaries"):
        graph.compare(setups("llama").graph)


def test_a_comparison_matches_fragments_of_characters_by_their_ids(qktrace):
    """The two characters differ in their last byte alone, though each fragment prints as its character."""
    for name, text in (("first", "\u4f60"), ("second", "\u4f61")):
        qktrace(f"trace 'the {text} cat' --model model --max-nodes 20 --out {name}.h5")
    (line,) = (line for line in qktrace("compare first.h5 second.h5").splitlines() if "Tokens " in line)
    assert line.count("->") == 1 and "3/3" in line


def test_a_profile_counts_the_models_own_looks(each):
    pattern = each.oracle.clean.patterns[1][2, 1:, 1:]
    found = each.tracer.profile("1.2", [tiny.PROMPT], min_attention=0.4)
    assert (found.queries, found.looks) == (8, int((pattern.amax(1) >= 0.4).sum()))
    for look in (look for own in found.behaviours for look in own.examples):
        assert look.attention == pytest.approx(float(pattern[look.query - 1].max()))
