"""Adding a node's inputs to a graph."""

import pytest
import tiny
from comparing import assert_edges_are_of

import graphs
from attribution import AttentionScore
from attribution.engine.block_edges import BlockEdges


def names(graph):
    return {node.name for node in graph.nodes()}


@pytest.mark.parametrize("reading", ["decoder", "encoder"])
@pytest.mark.parametrize("target", [5, AttentionScore("2.1", 8, 4), "L3:error@8"])
@pytest.mark.sampled(10)
def test_an_expanded_graph_is_the_part_of_the_full_one_with_its_nodes(each, target, reading):
    run = each.tracer.run(tiny.PROMPT)
    full, graph = (run.trace(target=target, max_nodes=n, reading=reading) for n in (None, 12))
    for node in (full.outputs[-1].name, "L2:error@8", each.feature(2, 4), "L1:error@3"):
        before = names(graph) | {node}
        missing = [e.source for e in full.edges(target=node) if e.source not in before]
        graph = run.expand(graph, node, top=3)
        assert names(graph) == before | set(missing[:3])
    assert_edges_are_of(graph, full)
    assert len(graph.provenance.revisions) == 4


def test_expanding_brings_back_the_strongest_edges_that_were_pruned(gpt2):
    run = gpt2.tracer.run(tiny.PROMPT)
    full, graph = run.trace(max_nodes=None), run.trace(max_nodes=80).prune(max_edges=90)
    for node in (n.name for n in graph.nodes(25) if n.kind in ("feature", "error", "logit")):
        expanded = run.expand(graph, node, top=4)
        assert [e.source for e in expanded.edges(target=node, top=4)] == [
            e.source for e in full.edges(target=node, top=4)
        ]
    assert gpt2.tracer.verify(expanded, ablations=0).passed


def test_expanding_repeats_neither_pass_nor_any_old_edge(gpt2, monkeypatch):
    run, computed = gpt2.tracer.run(tiny.PROMPT), []
    graph = run.trace(max_nodes=40)
    parts = BlockEdges.parts

    def counting(self, source, target):
        computed.append(len(source))
        return parts(self, source, target)

    monkeypatch.setattr(BlockEdges, "parts", counting)
    monkeypatch.setattr("attribution.tracing.objectives.backward", None)
    monkeypatch.setattr("attribution.engine.forward.run", None)
    expanded = run.expand(graph, "L2:error@5")
    assert sum(computed) == expanded.info().edges - graph.info().edges > 0


def test_a_saved_graph_expands_and_keeps_its_supernodes_and_descriptions(gpt2, tmp_path):
    graph = gpt2.tracer.trace(tiny.PROMPT, max_nodes=20)
    graph.group({"top": [node.name for node in graph.nodes(3)]}).save(tmp_path / "g.h5")
    gpt2.tracer.expand(graphs.load(tmp_path / "g.h5"), ["L2:error@2", "L2:error@-1"]).save(tmp_path / "g.h5")
    expanded = graphs.load(tmp_path / "g.h5")
    assert expanded.supernodes()[0].nodes == [node.name for node in graph.nodes(3)]
    assert all(expanded.feature(n.name).label == n.label for n in expanded.nodes() if n.kind == "feature")
    assert gpt2.tracer.verify(expanded, ablations=0).passed


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ("L0:token@3", "has no inputs"),
        ("L3:error@2", "no path to what this graph explains"),
        ("L1:f99@3", "features 0-63"),
        ("logit:299", "which explains"),
        ([], "nothing"),
    ],
)
def test_what_cannot_be_expanded(gpt2, node, message):
    with pytest.raises(ValueError, match=message):
        gpt2.tracer.expand(gpt2.graph, node)


def test_a_run_refuses_another_prompts_graph(gpt2):
    with pytest.raises(ValueError, match="another prompt"):
        gpt2.tracer.run("the cat").expand(gpt2.graph, "L1:error@1")
