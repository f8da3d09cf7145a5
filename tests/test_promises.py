"""The promise to files: those that any release saved open whole. tests/format_* is never written again."""

import json
from dataclasses import asdict
from pathlib import Path

import h5py
import pytest
import tiny
from comparing import assert_identical

import attribution
import graphs
from graphs.graph import data_of

SAVED = Path(__file__).with_name("format_1")


def test_with_dictionaries_a_trace_still_reads_by_the_decoder(gpt2):
    assert gpt2.tracer.trace(tiny.PROMPT, max_nodes=20).provenance.reading == "decoder"


def assert_within(saved, now):
    """A later release may add to a record, but not change what it had."""
    if isinstance(saved, dict):
        for name, value in saved.items():
            assert_within(value, now[name] if isinstance(now, dict) else getattr(now, name))
    elif isinstance(saved, list):
        for pair in zip(saved, now, strict=True):
            assert_within(*pair)
    else:
        assert now == (pytest.approx(saved, rel=1e-5, abs=1e-7) if isinstance(saved, float) else saved)


def test_a_graph_of_format_2_opens_whole_and_still_knows_its_model():
    graph = graphs.load(SAVED.with_name("format_2") / "graph.h5")
    now = {name: getattr(graph, name)(top=3) for name in ("nodes", "edges", "qk_edges")}
    now |= {"info": graph.info(), "sweeps": graph.sweeps}
    now["neuron"] = graph.feature(next(node.name for node in graph.nodes() if node.kind == "neuron"))
    assert_within(json.loads((SAVED.with_name("format_2") / "graph.json").read_text()), now)
    tracer = attribution.Tracer.for_graph(graph, model=tiny.lasting_model(), tokenizer=tiny.tokenizer())
    assert tracer.verify(graph, ablations=0).passed


def test_a_graph_of_format_3_and_its_dictionaries_of_format_2_open_whole_and_still_agree():
    saved = SAVED.with_name("format_3")
    graph = graphs.load(saved / "graph.h5")
    expected = json.loads((saved / "graph.json").read_text())
    now = {name: getattr(graph, name)(top=3) for name in ("nodes", "edges")}
    now |= {"info": graph.info(), "sweeps": graph.sweeps, "class": graph.feature(expected["class"]["name"])}
    assert_within(expected, now)
    tracer = attribution.Tracer.load(saved / "sae", model=tiny.lasting_model(), tokenizer=tiny.tokenizer())
    assert_within(expected["class"], tracer.features.get(expected["class"]["name"]))
    again = tracer.trace(graph.token_ids, target=5, max_nodes=None)
    assert {"on_token", "on_class", "says", "feature"} <= {node.kind for node in graph.nodes()}
    for node in graph.nodes():
        assert again.node(node.name).activation == pytest.approx(node.activation, rel=1e-3, abs=1e-4)
    assert tracer.verify(graph, ablations=0).passed


def test_a_task_of_format_4_and_its_graph_against_a_twin_open_whole():
    saved = SAVED.with_name("format_4")
    expected = json.loads((saved / "graph.json").read_text())
    task = graphs.load_task(saved / "task.h5")
    graph = task.example
    now = {name: getattr(graph, name)(top=3) for name in ("nodes", "edges", "heads")}
    now |= {"info": graph.info(), "terms": graph.qk(*graph.stored_qk()[0]).terms(3)}
    now |= {"sweeps": graph.sweeps, "task": data_of(graph).task}
    assert_within(expected, json.loads(json.dumps(now, default=asdict)))
    tracer = attribution.Tracer.for_graph(graph, model=tiny.lasting_model(), tokenizer=tiny.tokenizer())
    assert tracer.verify(graph, ablations=0).passed


def test_a_graph_of_format_5_and_its_transcoders_of_format_3_open_whole_and_still_agree():
    saved = SAVED.with_name("format_5")
    graph = graphs.load(saved / "graph.h5")
    expected = json.loads((saved / "graph.json").read_text())
    name = expected["feature"]["name"]
    now = {name: getattr(graph, name)(top=3) for name in ("nodes", "edges")}
    now |= {"info": graph.info(), "terms": graph.qk(*graph.stored_qk()[0]).terms(3)}
    now |= {"sweeps": graph.sweeps, "feature": graph.feature(name)}
    assert_within(expected, json.loads(json.dumps(now, default=asdict)))
    tracer = attribution.Tracer.load(saved / "mtc", model=tiny.lasting_model(), tokenizer=tiny.tokenizer())
    assert_within(expected["feature"], tracer.features.get(name))
    assert expected["feature"]["label"] == "a label" and expected["feature"]["heads"]
    again = tracer.trace(graph.token_ids, target=5, max_nodes=None)
    for node in graph.nodes():
        assert again.node(node.name).effect == pytest.approx(node.effect, rel=1e-3, abs=1e-4)
    assert tracer.verify(graph, ablations=0).passed


def test_a_graph_and_a_task_of_format_6_open_whole():
    saved = SAVED.with_name("format_6")
    graph, task = graphs.load(saved / "graph.h5"), graphs.load_task(saved / "task.h5")
    now = {name: getattr(graph, name)(top=3) for name in ("nodes", "edges")}
    now |= {"terms": graph.qk(*graph.stored_qk()[0]).terms(3), "sweeps": graph.sweeps}
    now |= {
        "writers": task.example.qk(*task.example.stored_qk()[0]).queries,
        "task": data_of(task.example).task,
    }
    assert_within(json.loads((saved / "graph.json").read_text()), json.loads(json.dumps(now, default=asdict)))
    tracer = attribution.Tracer.for_graph(
        task.example, model=tiny.lasting_model(), tokenizer=tiny.tokenizer()
    )
    assert tracer.verify(task.example, ablations=0).passed


def words_in(path):
    """The names and the labels that a file spells out, by table."""
    with h5py.File(path) as file:
        tables = ["nodes", *(f"{group}/components" for group in file if group.startswith("qk"))]
        found = {table: set(zip(file[table]["name"], file[table]["label"], strict=True)) for table in tables}
    return {table: words for table, words in found.items() if words}


@pytest.mark.parametrize(
    "path", sorted(SAVED.parent.glob("format_*/*.h5")), ids=lambda p: p.parent.name + p.stem
)
def test_every_fixture_is_the_same_after_it_is_saved_again_down_to_its_labels(path, tmp_path):
    old = graphs.load(path)
    old.save(tmp_path / "graph.h5")
    new = graphs.load(tmp_path / "graph.h5")
    assert_identical(new, old)
    assert data_of(new).task == data_of(old).task
    assert words_in(tmp_path / "graph.h5") == words_in(path)


def test_an_older_tasks_rows_know_what_they_stand_for():
    task = graphs.load_task(SAVED.with_name("format_4") / "task.h5")
    assert all(row.head == f"{row.layer}.{row.number}" for row in task.heads)
    assert task.nodes and all(node.name == f"{node.unit.node.unit}@{node.place}" for node in task.nodes)


def test_dictionaries_of_format_4_open_with_their_one_layer():
    folder = SAVED.with_name("format_5") / "one_layer"
    tracer = attribution.Tracer.load(folder, model=tiny.lasting_model(), tokenizer=tiny.tokenizer())
    (recorded,) = tracer.dictionaries.manifest.quality
    (measured,) = tracer.evaluate().layers
    assert json.loads((folder / "manifest.json").read_text())["format_version"] == 4
    assert (recorded.layer, measured.layer, tracer.dictionaries.layers) == (2, 2, [2])
    assert measured.variance_explained == pytest.approx(recorded.variance_explained, abs=1e-3)
    assert tracer.features.get("L2:f0").label == "a label"


def test_a_graph_of_format_1_opens_whole():
    graph = graphs.load(SAVED / "graph.h5")
    now = {name: getattr(graph, name)() for name in ("info", "supernodes", "explain")}
    now |= {name: getattr(graph, name)(top=3) for name in ("nodes", "edges", "heads")}
    now |= {
        "sweeps": graph.sweeps,
        "annotations": graph.annotations,
        "terms": graph.qk(*graph.stored_qk()[0]).terms(3),
    }
    now["feature"] = graph.feature(next(node.name for node in graph.nodes() if node.kind == "feature"))
    expected = json.loads((SAVED / "graph.json").read_text())
    del expected["explain"]["covered"]  # the first release left pruned attention out of that share
    assert_within(expected, now)


@pytest.mark.parametrize("kind", ["sae", "crosscoder"])
def test_dictionaries_of_format_1_open_whole_and_still_know_their_model(kind):
    tracer = attribution.Tracer.load(SAVED / kind, model=tiny.lasting_model(), tokenizer=tiny.tokenizer())
    recorded = [layer.variance_explained for layer in tracer.dictionaries.manifest.quality]
    assert [layer.variance_explained for layer in tracer.evaluate().layers] == pytest.approx(
        recorded, abs=1e-3
    )
    assert tracer.features.get("L1:f0").label == "a label" and tracer.features.search("")[0].examples
    if kind == "sae":
        assert tracer.verify(graphs.load(SAVED / "graph.h5"), ablations=0).passed


def test_a_graph_of_format_6_with_its_tests_opens_whole_and_still_agrees():
    folder = SAVED.with_name("format_6")
    graph = graphs.load(folder / "tested.h5")
    assert_within(json.loads((folder / "tested.json").read_text()), json.loads(json.dumps(asdict(graph.why))))
    first = graph.why.heads[0]
    tracer = attribution.Tracer.load(model=tiny.lasting_model(), tokenizer=tiny.tokenizer())
    look = first.head, first.query, first.key
    stored, computed = graph.qk(*look, basis="sources"), tracer.qk(graph, *look, basis="sources")
    assert stored.keys == computed.keys and stored.values == pytest.approx(computed.values, abs=1e-4)


def test_a_task_of_format_6_opens_with_its_maps_its_routers_terms_and_terms_in_two_bases():
    folder = SAVED.with_name("format_6")
    task = graphs.load_task(folder / "computed.h5")
    terms = task.example.qk("1.1", 4, 2, versus="rest", basis="writes,sources").terms(3)
    now = {"patchings": task.patchings, "routers": data_of(task.example).routers[:1], "terms": terms}
    assert_within(
        json.loads((folder / "computed.json").read_text()), json.loads(json.dumps(now, default=asdict))
    )


def test_a_task_of_format_6_with_its_rows_and_edges_opens_whole_and_runs_again():
    folder = SAVED.with_name("format_6")
    task = graphs.load_task(folder / "edges.h5")
    now = json.loads(json.dumps(asdict(data_of(task.example).task)))
    assert_within(json.loads((folder / "edges.json").read_text()), now)
    tracer = attribution.Tracer.load(model=tiny.lasting_model(), tokenizer=tiny.tokenizer())
    assert tracer.patch(task, "embeddings").share == pytest.approx(1, abs=1e-4)
