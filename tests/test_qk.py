"""QK terms against the Hugging Face model's scores."""

from functools import cache

import numpy as np
import pytest
import tiny
import torch
from oracle import stock_model

import graphs

HEADS = [(layer, head) for layer in range(tiny.N_LAYERS) for head in range(tiny.N_HEADS)]


def test_terms_add_up_to_the_models_own_scores(each):
    run, clean = each.tracer.run(tiny.PROMPT), each.oracle.clean
    stock = stock_model(each.model, "eager")
    patterns = stock(each.oracle.ids, output_attentions=True).attentions
    for layer, head in HEADS:
        for query in range(len(run.token_ids)):
            keys = clean.visible[layer][query].nonzero()[:, 0].tolist()
            row = [run.qk(f"{layer}.{head}", query, key) for key in keys]
            sums, expected = (
                [m.values.sum() for m in row],
                clean.scores[layer][head, query, keys].tolist(),
            )
            assert sums == pytest.approx(expected, abs=1e-9)
            assert [m.score for m in row] == pytest.approx(expected, abs=1e-9)
            # Stock NeoX and Llama take their softmax in float32.
            attention = pytest.approx(patterns[layer][0, head, query, keys].tolist(), abs=1e-5)
            cap = row[0].soft_cap
            capped = cap * np.tanh(np.array(sums) / cap) if cap else sums
            assert torch.tensor(capped).softmax(0).tolist() == attention
            assert [m.capped_score for m in row] == pytest.approx(capped)
            assert [m.attention for m in row] == attention


@pytest.mark.parametrize(("layer", "head", "query", "key"), [(0, 1, 5, 2), (1, 3, 8, 3), (2, 2, 5, 0)])
def test_each_term_matches_finite_differences(each, layer, head, query, key):
    """With denominators frozen the score is bilinear, so differences of any step are exact."""
    oracle, matrix = each.oracle, each.tracer.qk(each.graph, f"{layer}.{head}", query, key)
    zero = torch.zeros_like(oracle.clean.stream[0])

    @cache
    def score(*names):
        x = sum((oracle.placed(name, layer) for name in names if name), zero)
        return float(oracle.frozen(layer, x).scores[layer][head, query, key])

    def steps(component):
        """A bias term is the bias in the stream plus all that is there without it: nothing comes off."""
        return [(1, component.name)] + ([] if component.kind == "bias" else [(-1, None)])

    expected = [
        [sum(a * b * score(x, y) for a, x in steps(row) for b, y in steps(column)) for column in matrix.keys]
        for row in matrix.queries
    ]
    np.testing.assert_allclose(matrix.values, expected, atol=1e-9)
    np.testing.assert_allclose(matrix.marginal("query"), np.sum(expected, axis=1), atol=1e-9)
    np.testing.assert_allclose(matrix.marginal("key"), np.sum(expected, axis=0), atol=1e-9)


def test_terms_are_listed_by_size_under_their_own_names(gpt2):
    matrix = gpt2.tracer.qk(gpt2.graph, "1.2", -1, 3)
    terms = matrix.terms()
    assert [abs(t.value) for t in terms] == sorted(np.abs(matrix.values).ravel(), reverse=True)
    assert all(
        t.value == matrix.values[matrix.queries.index(t.query), matrix.keys.index(t.key)] for t in terms
    )
    for term in matrix.terms(3, marginal="key"):
        assert term.query is None
        assert term.value == pytest.approx(sum(t.value for t in terms if t.key == term.key))
    with_error = sum(abs(t.value) for t in terms if "error" in (t.query.kind, t.key.kind))
    both_features = sum(abs(t.value) for t in terms if t.query.kind == t.key.kind == "feature")
    shares, total = matrix.shares(), np.abs(matrix.values).sum()
    assert (shares["error"], shares["features"]) == pytest.approx((with_error / total, both_features / total))
    assert sum(shares.values()) == pytest.approx(1)


@pytest.mark.parametrize("versus", [5, 0, "rest"])
def test_a_contrast_adds_up_to_the_score_gap(each, versus):
    clean, query = each.oracle.clean, 7 if versus else 5
    contrast, scores = each.tracer.qk(each.graph, "1.2", query, 2, versus=versus), clean.scores[1][2, query]
    rivals = [1, 3, 4, 5, 6, 7] if versus == "rest" else [versus]
    attention = clean.patterns[1][2, query, rivals]
    gap = float(scores[2] - attention @ scores[rivals] / attention.sum())
    assert (contrast.values.sum(), contrast.gap) == pytest.approx((gap, gap))
    sink_gap = pytest.approx(float(scores[2] - scores[0])) if clean.visible[1][query, 0] else None
    assert contrast.sink_gap == sink_gap


def test_a_contrast_matches_terms_by_feature(gpt2):
    run = gpt2.tracer.run(tiny.PROMPT)

    def columns(matrix):
        return {c.name.split("@")[0]: v for c, v in zip(matrix.keys, matrix.marginal("key"), strict=True)}

    key, rival = columns(run.qk("1.0", 8, 2)), columns(run.qk("1.0", 8, 7))
    assert key.keys() != rival.keys()
    expected = {name: key.get(name, 0) - rival.get(name, 0) for name in key | rival}
    assert columns(run.qk("1.0", 8, 2, versus=7)) == pytest.approx(expected)


def test_a_contrast_keeps_different_tokens_apart(gpt2):
    run = gpt2.tracer.run(tiny.PROMPT)

    def marginals(key, versus=None):
        terms = run.qk("0.1", 8, key, versus=versus).terms(marginal="key")
        return {t.key.name: (pytest.approx(t.value), t.held_by) for t in terms}

    contrast, cat, dog = marginals(2, versus=5), marginals(2)["L0:token@2"], marginals(5)["L0:token@5"]
    assert contrast["L0:token@2"] == (cat[0].expected, "key")
    assert contrast["L0:token@5"] == (-dog[0].expected, "rivals")
    assert marginals(2, versus=8)["L0:token@2"][1] == contrast["L0:position@2"][1] == "both"


def test_importance_weighs_each_loading_by_its_targets_effect(gpt2):
    graph, expected = gpt2.tracer.trace(tiny.PROMPT, max_nodes=80), {}
    for node in graph.nodes():
        edges = graph.edges(target=node.name)
        whole = sum(abs(edge.weight) for edge in edges) + node.dropped_abs
        for edge in edges:
            if 0 < (key := graph.node(edge.source).position) < node.position:
                for head, loading in edge.heads.items():
                    triple = head, node.position, key
                    expected[triple] = expected.get(triple, 0) + abs(node.effect * loading) / whole
    found = {(row.head, row.query, row.key): row.importance for row in graph.loadings()}
    assert found == pytest.approx(expected)
    assert list(found.values()) == sorted(found.values(), reverse=True)


@pytest.mark.sampled(5)
def test_the_graph_stores_the_heads_that_carry_its_edges_and_their_rivals(each):
    graph = each.graph
    carried = {}
    for edge in graph.edges(cross_position=True):
        query, key = graph.node(edge.target).position, graph.node(edge.source).position
        for head, loading in edge.heads.items() if key else ():
            carried[head, query, key] = carried.get((head, query, key), 0) + abs(loading)
    assert {(row.head, row.query, row.key): row.size for row in graph.loadings()} == pytest.approx(carried)

    ranked = [*graph.heads(20), *graph.loadings(20)]
    for head, query, key in sorted(carried, key=carried.get)[-20:] + [
        (r.head, r.query, r.key) for r in ranked
    ]:
        stored, computed = graph.qk(head, query, key), each.tracer.qk(graph, head, query, key)
        np.testing.assert_allclose(stored.values, computed.values, atol=1e-12)
        assert (stored.queries, stored.keys) == (computed.queries, computed.keys)
        rival = max(set(range(1, query + 1)) - {key}, key=stored.attention_row.__getitem__)
        assert graph.qk(head, query, key, versus=rival).gap == stored.score - stored.score_row[rival]


def test_terms_that_are_not_stored_say_how_to_get_them(gpt2):
    with pytest.raises(graphs.NotStoredError, match=r"Tracer\.for_graph"):
        gpt2.graph.qk("1.1", 3, 0)


@pytest.mark.parametrize(
    ("head", "query", "key", "versus", "message"),
    [
        ("3.0", 4, 2, None, "head 3.0 does not exist: .* layers 0-2 and heads 0-3"),
        ("1.4", 4, 2, None, "head 1.4 does not exist"),
        (1.10, 4, 2, None, "as text"),
        ("1.1", 2, 4, None, "key 4 comes after query 2"),
        ("1.1", 9, 2, None, "position 9 does not exist"),
        ("1.1", 4, -10, None, "position -10 does not exist"),
        ("1.1", 4, 2, 2, "its own rival"),
        ("1.1", 4, 2, 5, "key 5 comes after query 4"),
        ("1.1", 1, 1, "rest", "no other key"),
    ],
)
def test_bad_heads_and_positions(gpt2, head, query, key, versus, message):
    with pytest.raises(ValueError, match=message):
        gpt2.graph.qk(head, query, key, versus=versus)
