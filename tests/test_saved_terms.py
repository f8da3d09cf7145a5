"""Terms and tests that are added to a graph later fit those that it has, whoever saves them."""

from contextlib import suppress

import pytest
import tiny

import graphs
from attribution.cli.live import LiveEngine
from graphs.graph import data_of
from graphs.server.engine import Terms


@pytest.fixture(scope="module")
def graph(setups):
    """Its prompt is too long for every token to be a source of its own."""
    return setups("gpt2").writer.trace(list(range(30, 74)), target=5, max_nodes=30)


def with_terms(tracer, graph, head, query, key, basis):
    return LiveEngine(tracer).with_terms(graph, Terms(head=head, query=query, key=key, basis=basis))


def test_two_writers_leave_no_keys_whose_sources_are_split_differently(gpt2, graph, tmp_path):
    graph.save(path := tmp_path / "g.h5")
    for copy, key in zip([graphs.load(path), graphs.load(path)], (35, 20), strict=True):
        with_terms(gpt2.writer, copy, "2.1", 40, key, "writes,sources").save(path)
    saved, early = graphs.load(path), []
    for key in (35, 20):
        with suppress(graphs.NotStoredError):
            columns = saved.qk("2.1", 40, key, basis="writes,sources").keys
            early.append({c.node.index for c in columns if c.node.index <= 20})
    assert early and early[0] == early[-1]


def test_another_key_leaves_the_sources_that_a_tested_head_has(gpt2, graph):
    tested = gpt2.writer.with_why(graph, gpt2.writer.why(graph))
    held = data_of(tested).matrices_in("sources")
    look, key = next(
        (look, key)
        for look in tested.why.triples
        for key in range(1, look.query)
        if (*look[:2], key) not in held
    )
    more = with_terms(gpt2.writer, tested, str(look.head), look.query, key, "sources")
    after = data_of(more).matrices_in("sources")
    assert set(held[look].queries) <= set(after[look].queries) and len(after) == len(held) + 1


def test_a_copy_with_older_tests_does_not_replace_newer_ones(gpt2, tmp_path):
    tracer = gpt2.writer
    graph = tracer.trace(tiny.PROMPT, target=5, max_nodes=30)
    tracer.with_why(graph, tracer.why(graph, top=1)).save(path := tmp_path / "g.h5")
    stale = graphs.load(path)
    tracer.with_why(graphs.load(path), newer := tracer.why(graph, top=3)).save(path)
    stale.annotate(notes={"": "mine"}).save(path)
    assert (graphs.load(path).why, graphs.load(path).annotations.notes) == (newer, {"": "mine"})
