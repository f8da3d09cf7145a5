"""A graph in other tools' formats, read back by those formats' own rules."""

import csv
import json
import re

import networkx
import numpy as np
import pytest
import tiny
from neuronpedia_format import NeuronpediaGraph
from test_neuronpedia import unpaired

import graphs
from attribution import AttentionScore
from graphs.viewer.page_data import five_digits
from graphs.wording.numbers import signed

TYPES = {"cross layer transcoder", "mlp reconstruction error", "embedding", "logit"}


@pytest.fixture(params=["logits", "score", "crosscoder"])
def graph(request, gpt2, crosscoder):
    if request.param == "score":
        return gpt2.tracer.trace(tiny.PROMPT, target=AttentionScore("2.1", 8, 4), max_nodes=60)
    return (gpt2 if request.param == "logits" else crosscoder).graph.prune(80)


def neuronpedia(graph, tmp_path):
    return json.loads(graph.export(tmp_path / "g.json")[0].read_text())


def test_the_export_has_the_fields_and_the_types_that_neuronpedia_takes(graph, tmp_path):
    NeuronpediaGraph.model_validate_json(json.dumps(neuronpedia(graph.auto_group(), tmp_path)), strict=True)


def test_neuronpedias_own_rules_hold(graph, tmp_path):
    document = neuronpedia(graph, tmp_path)
    nodes = {node["node_id"]: node for node in document["nodes"]}
    assert (
        len(nodes) == len(document["nodes"]) == sum(own.kind not in ("bias", "sink") for own in graph.nodes())
    )
    assert (
        document["metadata"]["schema_version"] == 1
        and {own["feature_type"] for own in nodes.values()} == TYPES
    )
    for output in (node for node in nodes.values() if node["feature_type"] == "logit"):
        assert f"(p={output['token_prob']:.3f})" in output["clerp"] and output["node_id"].startswith("4_")
    assert all(
        f"E_{graph.token_ids[n.position]}_{n.position}" in nodes for n in graph.nodes() if n.kind == "token"
    )

    names = {
        re.sub(r"L(\d+):f(\d+)@", r"\1_\2_", own.name): own for own in graph.nodes() if own.kind == "feature"
    }
    for name, own in names.items():
        block, index = unpaired(nodes[name]["feature"])
        assert f"L{block + 1}:f{index}@{nodes[name]['ctx_idx']}" == own.name
    shares = [
        nodes[name]["influence"]
        for name in sorted(names, key=lambda name: -names[name].influence)
        if names[name].influence
    ]
    assert shares == sorted(shares) and 0 < shares[0] < shares[-1] <= 1
    for link in (link for link in document["links"] if {link["source"], link["target"]} <= names.keys()):
        assert (
            graph.edges(source=names[link["source"]].name, target=names[link["target"]].name)[0].weight
            == link["weight"]
        )
    assert all({link["source"], link["target"]} <= nodes.keys() for link in document["links"])

    explained = [node for node in nodes.values() if "qk_tracing_results" in node]
    assert explained and not nodes.keys() & document["qk_only_nodes"].keys()
    for node in explained:
        results = node["qk_tracing_results"]
        matrix = graph.qk(results["head"], node["ctx_idx"], results["key_ctx_idx"])
        assert [row[2] for row in results["pair_wise_contributors"]] == [
            term.value for term in matrix.terms(10)
        ]
        rows = (row for name, own in results.items() if name.endswith("contributors") for row in own)
        assert {name for row in rows for name in row[:-1]} <= nodes.keys() | document["qk_only_nodes"].keys()


def test_graphml_reads_back_with_its_loadings(graph, tmp_path):
    label = {graph.outputs[0].name: "<&\0>"}
    network = networkx.read_graphml(graph.annotate(labels=label).export(tmp_path / "g.graphml")[0])
    assert network.nodes[graph.outputs[0].name]["label"] == r"<&\x00>"
    for edge in graph.edges():
        found = network.edges[edge.source, edge.target]
        assert found["weight"] == edge.weight
        assert {head: found.get(f"heads {head}", 0) for head in edge.heads} == edge.heads


def test_csv_has_every_edge_and_term_and_no_formula(graph, tmp_path):
    first = graph.edges(top=1, cross_position=True)[0]
    paths = graph.annotate(labels={first.source: "=1+1"}).export(tmp_path / "g.csv")
    edges, terms = (list(csv.DictReader(path.read_text().splitlines())) for path in paths)
    (row,) = (row for row in edges if (row["source"], row["target"]) == (first.source, first.target))
    assert (len(edges), row["source_label"]) == (graph.info().edges, "'=1+1")
    assert {f"{row['block']}.{head}": float(row[f"head_{head}"]) for head in range(4)} == first.heads
    for place in graph.stored_qk():
        own = (
            r
            for r in terms
            if (f"{r['layer']}.{r['head']}", int(r["query_position"]), int(r["key_position"])) == place
        )
        assert sum(float(row["value"]) for row in own) == pytest.approx(graph.qk(*place).score)


def test_what_cannot_be_exported_is_refused(gpt2, tmp_path, monkeypatch):
    gpt2.graph.save(tmp_path / "g.h5")
    with pytest.raises(FileExistsError, match="a graph's own file"):
        gpt2.graph.export(tmp_path / "g.h5", "html")
    with pytest.raises(ValueError, match="does not tell the format"):
        gpt2.graph.export(tmp_path / "g.txt")
    monkeypatch.setattr("graphs.viewer.page_data._MOST_EDGES", 10)
    with pytest.raises(ValueError, match=r"would take about .* prune"):
        gpt2.graph.export(tmp_path / "g.html")
    monkeypatch.setattr("graphs.exports.neuronpedia._MOST_BYTES", 1000)
    with pytest.raises(ValueError, match=r"Neuronpedia's limit .* prune"):
        gpt2.graph.export(tmp_path / "g.json")
    assert [path.name for path in tmp_path.iterdir()] == ["g.h5"]


def test_a_pages_size_follows_the_node_budget_and_not_the_prompt(gpt2, tmp_path):
    """Five times the tokens have about 25 times the edges."""
    ids = gpt2.graph.token_ids[1:]
    traces = (gpt2.tracer.trace(prompt, max_nodes=60) for prompt in (ids, 5 * ids))
    short, long = (graph.export(tmp_path / "g.html")[0].stat().st_size for graph in traces)
    assert long < 2 * short


def test_the_numbers_that_a_page_rounds_print_as_they_did():
    chance = np.random.default_rng(0)
    values = (chance.normal(size=50_000) * 10.0 ** chance.integers(-6, 7, 50_000)).astype(np.float32)
    rounded = five_digits(values)
    assert np.mean(rounded.view(np.uint32) & 0xFF == 0) > 0.8
    for printed in (signed, "{:.2g}".format):
        assert list(map(printed, rounded.tolist())) == list(map(printed, values.tolist()))


def test_figures_show_the_records_numbers(gpt2):
    edge, matrix = gpt2.graph.edges(top=1, cross_position=True)[0], gpt2.graph.qk(*gpt2.graph.stored_qk()[0])
    assert sum(bar.get_width() for bar in graphs.plot_loadings(edge, top=2).patches) == pytest.approx(
        edge.weight
    )
    assert graphs.plot_terms(matrix, top=2).images[0].get_array().sum() == pytest.approx(matrix.score)
