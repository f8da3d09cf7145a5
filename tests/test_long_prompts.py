"""Tiles, chunks and the memory budget change what a trace takes, and never what it finds."""

import re
import sys
from dataclasses import astuple, replace

import numpy as np
import pytest
import tiny
import torch
from comparing import assert_same_graph

import attribution
from attribution import Tracer
from attribution.engine import block_edges, gradients
from attribution.models import loading
from attribution.models.sublayers import patterns
from attribution.tracing import memory

PROMPT = " ".join([tiny.PROMPT] * 3)


@pytest.mark.sampled(8)
def test_the_tightest_budget_gives_the_same_graph(each, monkeypatch):
    leading = each.tracer.trace(PROMPT, max_nodes=150).heads(30)
    monkeypatch.setattr(gradients, "MOST_HEAD_EFFECTS", 30)
    expected = each.tracer.trace(PROMPT, max_nodes=150)
    roomy = each.tracer._budget(expected.token_ids)
    monkeypatch.setattr(patterns, "TILE_QUERIES", 4)
    monkeypatch.setattr(block_edges, "_KEYS_AT_A_TIME", 2)
    monkeypatch.setattr("dictionaries.dictionary.ENCODED_CELLS", 5 * tiny.WIDTH)
    monkeypatch.setattr(memory, "_MOST_CHUNK_BYTES", 1)
    monkeypatch.setattr(each.tracer, "_budget", lambda ids: replace(roomy, passes=roomy.total))
    run = each.tracer.run(PROMPT)
    graph = run.trace(max_nodes=150)
    assert len(run._state.forward._passes) == 1
    assert_same_graph(graph, expected)
    assert [astuple(row)[:5] for row in graph.heads()] == [pytest.approx(astuple(row)[:5]) for row in leading]
    assert graph.stored_qk() == expected.stored_qk()
    for triple in graph.stored_qk():
        np.testing.assert_allclose(graph.qk(*triple).score_row, expected.qk(*triple).score_row, atol=1e-9)
    assert each.tracer.verify(graph, ablations=5).passed


def limited(setup, memory_gb):
    fitted = setup.token_features == "fitted"
    return Tracer.load(setup.dictionaries, dtype="float64", memory_gb=memory_gb, token_features=fitted)


@pytest.mark.sampled(4)
def test_a_request_that_cannot_fit_is_refused_before_the_model_runs_with_an_estimate_that_does(
    each, monkeypatch
):
    gb = 0.003 if each.token_features else 0.001
    tracer, full = limited(each, gb), each.tracer.trace(PROMPT, max_nodes=None)
    assert tracer.trace(PROMPT, max_nodes=30).info().nodes == 30
    monkeypatch.setattr(tracer, "_pass", None)
    with pytest.raises(ValueError, match=rf"budget is {gb} GB: lower max_nodes .*--memory-gb") as error:
        tracer.trace(PROMPT, max_nodes=None)
    n_edges, needed = re.search(
        r"about ([\d,]+) edges would need about ([\d.]+) GB", str(error.value)
    ).groups()
    most = 2.0 if each.token_features else 1.2  # the estimate counts every token feature as active
    assert 0.8 < int(n_edges.replace(",", "")) / full.info().edges < most
    assert limited(each, 1.2 * float(needed)).trace(PROMPT, max_nodes=None).info().edges == full.info().edges


def test_edges_are_counted_exactly_before_any_is_computed(setups):
    setup = setups("gemma2")
    n_edges = sum(
        not e.target.startswith("logit") for e in setup.tracer.trace(PROMPT, max_nodes=None).edges()
    )
    with pytest.raises(ValueError, match=f"a graph of {n_edges:,} edges would need"):
        limited(setup, 0.002).run(PROMPT).trace(max_nodes=None)


def test_a_prompt_or_a_matrix_that_cannot_fit_is_refused(gpt2, monkeypatch):
    with pytest.raises(ValueError, match=r"a prompt of 2\d tokens would need about .* shorten it"):
        limited(gpt2, 1e-5).run(PROMPT)
    base = gpt2.tracer._budget(gpt2.tracer.run(PROMPT).token_ids).base
    monkeypatch.setattr(memory, "free_bytes", lambda device: base + 1000)
    with pytest.raises(ValueError, match=r"a matrix of .* of memory is free"):
        gpt2.tracer.run(PROMPT).edges(1)
    with pytest.raises(ValueError, match="positive number"):
        limited(gpt2, 0)


@pytest.mark.skipif(sys.platform != "linux", reason="cgroups are Linux's")
def test_free_memory_is_within_a_containers_limit_and_shared_among_ranks(gpt2, tmp_path, monkeypatch):
    (tmp_path / "memory.max").write_text("9000000\n")
    (tmp_path / "memory.stat").write_text("anon 1000000\nfile 7000000\n")
    monkeypatch.setattr("dictionaries.memory._CGROUPS", tmp_path)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    assert memory.free_bytes(torch.device("cpu")) == 4_000_000
    with pytest.raises(ValueError, match="choose a smaller width"):
        attribution.train(gpt2.model, tmp_path / "dicts", **tiny.TRAINING | {"width": 4096})


def test_on_a_device_of_its_own_the_edges_are_set_against_the_hosts_memory(gpt2, monkeypatch):
    """The device has little more than the prompt takes, which would not hold the edges too."""
    budget = gpt2.tracer._budget(gpt2.tracer.run(PROMPT).token_ids)
    whole = gpt2.tracer.trace(PROMPT, max_nodes=None).info().edges

    def traced(host):
        small = replace(budget, total=budget.base + 500_000, host=host)
        monkeypatch.setattr(memory, "plan", lambda *given: small)
        return gpt2.tracer.trace(PROMPT, max_nodes=None)

    assert traced(host=10**10).info().edges == whole
    with pytest.raises(ValueError, match=r"edges would need about .* of memory is free"):
        traced(host=None)
    with pytest.raises(ValueError, match=r"edges would need about .* of the host's memory, .*max_nodes"):
        traced(host=500_000)


def test_under_torchrun_each_process_loads_onto_its_own_gpu(gpt2, monkeypatch):
    asked = []
    monkeypatch.setenv("LOCAL_RANK", "3")
    monkeypatch.setenv("WORLD_SIZE", "4")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(loading, "choose_device", lambda device: asked.append(device) or torch.device("cpu"))
    Tracer.load(model=gpt2.model)
    Tracer.load(model=gpt2.model, device="cuda")
    Tracer.load(model=gpt2.model, device="cpu")
    assert list(map(str, asked)) == ["cuda:3", "cuda:3", "cpu"]
