"""QK terms by source token, against Hugging Face's own modules."""

import numpy as np
import pytest
import tiny
import torch
from oracle import stock_model

from attribution import Tracer
from attribution.run import state_of

LONG = [0, *torch.randint(1, tiny.VOCABULARY, (44,), generator=torch.Generator().manual_seed(0)).tolist()]


def by_source(matrix, side):
    components = matrix.queries if side == "query" else matrix.keys
    return {
        c.node.index: v for c, v in zip(components, matrix.marginal(side), strict=True) if c.kind == "source"
    }


@torch.no_grad()
def test_each_source_is_its_embedding_carried_through_the_frozen_model(family):
    sources = state_of(family.writer.run(tiny.PROMPT)).splittings["sources"]
    expected = family.write_oracle.sources()
    for layer in (2, 0, 1):
        found = sources.stream(2 * layer, range(1, 9))
        rows = zip(found.names.tolist(), found.vectors().cpu(), strict=True)
        ours = {(index, position): vector for (_, _, position, index, _), vector in rows if index >= 0}
        assert ours.keys() == {(s, p) for p in range(1, 9) for s in range(1, p + 1)}
        for (source, position), vector in ours.items():
            torch.testing.assert_close(vector, expected[layer][source - 1, position], atol=1e-4, rtol=1e-4)


def test_terms_by_source_give_the_models_attention(family):
    run = family.writer.run(tiny.PROMPT)
    real = stock_model(family.model, "eager")(
        torch.tensor([run.token_ids]), output_attentions=True
    ).attentions
    for basis in ("sources", "sources,writes"):
        matrices = [run.qk("2.1", 8, key, basis=basis) for key in (5, 7)]
        scores = np.array([matrix.values.sum() for matrix in matrices])
        if cap := matrices[0].soft_cap:
            scores = cap * np.tanh(scores / cap)
        attention = real[2][0, 1, 8].detach()
        assert scores[0] - scores[1] == pytest.approx(float((attention[5] / attention[7]).log()), abs=1e-4)


@pytest.mark.parametrize("first", [0, 10])
def test_a_model_with_no_biases_leaves_nothing_over_with_bos_or_without(setups, first):
    run = Tracer.load(model=setups("llama").model, dtype="float64").run([first, 20, 30, 40])
    matrix = run.qk("2.0", 3, 2, basis="sources")
    assert matrix.shares()["bias"] < 1e-6 and (0 in by_source(matrix, "key")) == bool(first)


def test_a_long_prompt_lists_the_sources_of_largest_marginal_and_sums_the_others(gpt2, monkeypatch):
    few = gpt2.writer.run(LONG).qk("2.3", -1, 30, versus=12, basis="sources")
    monkeypatch.setattr("attribution.engine.bases.sources.ALL_LISTED", 100)
    every = gpt2.writer.run(LONG).qk("2.3", -1, 30, versus=12, basis="sources")
    assert few.values.sum() == pytest.approx(every.gap) and "source_rest" in {c.kind for c in few.queries}
    for side in ("query", "key"):
        listed, whole = by_source(few, side), by_source(every, side)
        assert len(listed) <= 16 < len(whole)
        assert set(sorted(whole, key=lambda source: -abs(whole[source]))[:8]) <= listed.keys()
        assert listed == pytest.approx({source: whole[source] for source in listed})


def test_the_commands_take_sources_with_and_without_a_twin(qktrace, gpt2):
    found = qktrace("qk g.h5 --head 2.1 --query -1 --key 2 --versus rest --basis sources --top 200 --json")
    assert sum(term["value"] for term in found["terms"]) == pytest.approx(found["gap"])
    assert ("L2:from8@8", 'from 8 " cat"') in {
        (term["query"], term["query_label"]) for term in found["terms"]
    }
    inhibitors = qktrace("rivals g.h5 --head 2.1 --query -1 --basis sources --json")["inhibitors"]
    assert any(":from" in inhibitor["key"]["name"] for inhibitor in inhibitors)
    graph = gpt2.writer.trace(tiny.PROMPT, counterfactual="the dog saw a dog and the cat", max_nodes=30)
    change = gpt2.writer.qk(graph, "2.1", 8, 5, basis="sources")
    assert change.values.sum() == pytest.approx(change.change) and abs(change.change) > 1e-3
    assert 'from 2 " cat" in place of " dog"' in {c.label for c in change.keys}
