"""Neuronpedia both ways, against a stand-in for its route and the rules that its page draws by."""

import gzip
import json
import math
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import tiny
from test_published import stock

import graphs
from attribution import Features, Tracer, fetch_labels
from graphs.graph import data_of

pytestmark = pytest.mark.filterwarnings("ignore:on this prompt")


def published(model, folder, hook="hook_resid_post", scan="gemma-2-2b", blocks=(0, 1, 2), named=True):
    for block in blocks:
        ids = {"neuronpedia_id": f"{scan}/{block}-gemmascope-res-16k"} if named else {}
        stock(model, f"blocks.{block}.{hook}", seed=block, **ids).save_model(folder / str(block))
    return folder


def batch(path, *rows):
    """As Neuronpedia publishes its explanations. A row is a source, a number and a description."""
    records = (
        {"id": "x", "modelId": "gemma-2-2b", "layer": source, "index": str(index), "description": text}
        for source, index, text in rows
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(gzip.compress("".join(json.dumps(record) + "\n" for record in records).encode()))
    return path


ROWS = (
    ("0-gemmascope-res-16k", 7, "titles"),
    ("0-gemmascope-res-16k", 7, "honorifics"),
    ("1-gemmascope-res-16k", 3, "years"),
)


def test_published_labels_go_to_the_layer_after_their_block(gpt2, tmp_path):
    features = Features.load(published(gpt2.model, tmp_path / "saes"))
    batch(tmp_path / "v1" / "explanations" / "batch-0.jsonl.gz", *ROWS)
    batch(tmp_path / "v1" / "explanations" / "batch-1.jsonl.gz", ("0-gemmascope-res-65k", 7, "wider"))
    (tmp_path / "v1" / "activations").mkdir()
    (tmp_path / "v1" / "activations" / "batch-0.jsonl").write_text('{"tokens": ["a"]}')
    with pytest.warns(UserWarning, match="1 labels of sources such as gemma-2-2b/0-gemmascope-res-65k"):
        assert features.import_labels(tmp_path / "v1") == 2
    assert features.labels() == {"L1:f7": "titles; honorifics", "L2:f3": "years"}
    assert [found.name for found in features.search("year")] == ["L2:f3"]
    assert {found.name for found in features.search()} == {"L1:f7", "L2:f3"}
    assert features.get("L2:f3").label == "years"

    features.set_labels({"L1:f7": "mine", "L2:f3": ""})
    with pytest.warns(UserWarning, match="such as L1:f7, keep the label that they had"):
        assert features.import_labels(tmp_path / "v1" / "explanations" / "batch-0.jsonl.gz") == 1
    assert features.labels() == {"L1:f7": "mine", "L2:f3": "years"}


def test_saes_without_ids_are_placed_by_the_directory_with_a_warning(gpt2, tmp_path):
    features = Features.load(published(gpt2.model, tmp_path / "saes", named=False))
    with pytest.warns(UserWarning, match="0-gemmascope-res-16k as L1:f"):
        features.import_labels(batch(tmp_path / "b.jsonl.gz", *ROWS))
    assert set(features.labels()) == {"L1:f7", "L2:f3"}
    with pytest.raises(ValueError, match="could both be meant for layer 1"):
        features.import_labels(batch(tmp_path / "b.jsonl.gz", *ROWS, ("0-gemmascope-res-65k", 1, "wider")))


def test_labels_of_other_dictionaries_are_refused(gpt2, tmp_path):
    file = batch(tmp_path / "b.jsonl.gz", *ROWS)
    features = Features.load(published(gpt2.model, tmp_path / "saes", scan="gemma-2-9b"))
    with pytest.raises(ValueError, match=r"only 3 labels of .* \(gemma-2-9b/0-gemmascope-res-16k is\)"):
        features.import_labels(file)
    for model in ("google/gemma-2-9b", "google/gemma-2-2b"):  # the second's are 12 wide, and not 16k
        with pytest.raises(ValueError, match="not among these dictionaries"):
            Features.load(published(model, tmp_path / model, named=False)).import_labels(file)
    with pytest.raises(ValueError, match="trained by qktrace"):
        Features.load(gpt2.dictionaries).import_labels(file)
    assert not features.labels()


class Routes(BaseHTTPRequestHandler):
    """`POST /api/features`. It knows the even features, and answers in another order than it was asked."""

    def do_POST(self):
        asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.asked += asked
        answer = [
            {
                **one,
                "index": str(one["index"]),
                "explanations": [
                    {"description": "an older one", "typeName": "oai_token-act-pair"},
                    {
                        "description": f" {one['layer'][0]} and\n{one['index']}",
                        "typeName": "np_max-act-logits",
                    },
                ],
            }
            for one in reversed(asked)
            if one["index"] % 2 == 0
        ]
        self.send_response(self.server.status if self.path == "/api/features" else 404)
        self.end_headers()
        self.wfile.write(self.server.body or json.dumps(answer).encode())

    def log_message(self, *given):
        pass


@pytest.fixture
def site():
    with HTTPServer(("127.0.0.1", 0), Routes) as server:
        vars(server).update(asked=[], status=200, body=b"", url=f"http://127.0.0.1:{server.server_port}")
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def test_fetched_labels_reach_nodes_terms_and_later_graphs(gpt2, qktrace, tmp_path, site):
    tracer = Tracer.load(published(gpt2.model, tmp_path / "saes"))
    mine = next(node.name for node in tracer.trace(tiny.PROMPT).nodes() if node.kind == "feature")
    tracer.features.set_labels({mine: "mine"})
    tracer.trace(tiny.PROMPT).annotate(notes={"": "kept"}).save("p.h5")
    assert "nodes have new labels" in qktrace(f"features p.h5 --fetch --neuronpedia {site.url}")

    for graph in (graphs.load("p.h5"), tracer.trace(tiny.PROMPT)):
        sides = (side for triple in graph.stored_qk() for side in graph.qk(*triple).keys)
        features = [part for part in (*graph.nodes(), *sides) if part.kind == "feature"]
        for part in features:
            layer, index = map(int, part.name[1:].partition("@")[0].split(":f"))
            expected = "feature" if index % 2 else f"{layer - 1} and {index}"
            assert part.label == ("mine" if mine.startswith(f"L{layer}:f{index}@") else expected)
        assert len({part.label for part in features}) > 5
    assert graphs.load("p.h5").annotations.notes == {"": "kept"}
    assert {one["modelId"] for one in site.asked} == {"gemma-2-2b"}

    site.asked.clear()
    with pytest.warns(UserWarning, match="has no label for"):
        fetch_labels(graphs.load("p.h5"), site.url)
    assert site.asked and all(one["index"] % 2 for one in site.asked)


def test_a_fetch_that_fails_says_why(gpt2, tmp_path, site):
    graph = Tracer.load(published(gpt2.model, tmp_path / "saes")).trace(tiny.PROMPT)
    site.body = b"<html>"
    with pytest.raises(ValueError, match="does not answer as Neuronpedia does"):
        fetch_labels(graph, site.url)
    site.status = 429
    with pytest.raises(OSError, match="wait a while"):
        fetch_labels(graph, site.url)
    with pytest.raises(ValueError, match="is no address"):
        fetch_labels(graph, "neuronpedia")
    with pytest.raises(ValueError, match="not known to be on Neuronpedia"):
        fetch_labels(gpt2.graph, site.url)


def exported(graph, tmp_path, **ids):
    return json.loads(graph.export(tmp_path / "g.json", **ids)[0].read_text())


def rows_on_the_page(document):
    """The row that the page draws each node in. It has rows 0 to `n_layers + 1`."""
    nodes = document["nodes"]
    layers = {n["node_id"]: 0 if n["layer"] == "E" else int(n["layer"]) for n in nodes}
    top = max(layers[n["node_id"]] for n in nodes if n["feature_type"] != "logit")
    layers |= {n["node_id"]: top + 1 for n in nodes if n["feature_type"] == "logit"}
    is_lifted = document["metadata"]["scan"] != "gpt2-small"
    return {
        n["node_id"]: layers[n["node_id"]] + (is_lifted and n["feature_type"] != "embedding") for n in nodes
    }


def unpaired(number):
    diagonal = (math.isqrt(8 * number + 1) - 1) // 2
    index = number - diagonal * (diagonal + 1) // 2
    return diagonal - index, index


@pytest.mark.parametrize("model_id", ["gpt2-small", "gemma-2-2b"])
@pytest.mark.parametrize("basis", ["graph", "write_graph"])
def test_every_node_has_a_row_and_an_identity_on_the_page(gpt2, tmp_path, model_id, basis):
    document = exported(getattr(gpt2, basis).prune(80), tmp_path, model_id=model_id)
    rows = rows_on_the_page(document)
    assert {rows[n["node_id"]] for n in document["nodes"] if n["feature_type"] == "logit"} == {
        tiny.N_LAYERS + 1
    }
    assert all(rows[link["source"]] <= rows[link["target"]] for link in document["links"])
    assert len({(n["layer"], n["feature"], n["ctx_idx"]) for n in document["nodes"]}) == len(rows)
    assert all(n["node_id"].split("_")[1].isdecimal() for n in document["nodes"] if n["layer"] == "E")
    if model_id == "gemma-2-2b":  # where the page would show its default transcoders' dashboards
        units = (n for n in document["nodes"] if n["feature_type"] in ("cross layer transcoder", "lorsa"))
        assert min(unpaired(n["feature"])[1] for n in units) > 2**20


@pytest.mark.parametrize(
    ("scan", "hook", "offset"),
    [
        ("gemma-2-2b", "hook_resid_post", 1),
        ("gpt2-small", "hook_resid_post", 1),
        ("gpt2-small", "hook_resid_pre", 0),
    ],
)
def test_a_published_feature_gets_its_own_dashboard(gpt2, tmp_path, scan, hook, offset):
    graph = Tracer.load(published(gpt2.model, tmp_path / "saes", hook, scan)).trace(tiny.PROMPT)
    document = exported(graph, tmp_path)
    assert document["metadata"]["scan"] == scan
    assert document["metadata"]["feature_details"] == {"neuronpedia_source_set": "gemmascope-res-16k"}
    nodes = {node["node_id"]: node for node in document["nodes"]}
    for node in (node for node in graph.nodes() if node.kind == "feature"):
        index = int(node.name.partition(":f")[2].partition("@")[0])
        found = nodes[f"{node.layer}_{index}_{node.position}"]
        assert unpaired(found["feature"]) == (int(found["layer"]), index) == (node.layer - offset, index)
    assert max(rows_on_the_page(document).values()) <= tiny.N_LAYERS + 1


def test_a_layer_that_is_not_on_neuronpedia_gets_no_other_saes_dashboards(gpt2, tmp_path):
    published(gpt2.model, tmp_path / "saes", blocks=[0])
    graph = Tracer.load(published(gpt2.model, tmp_path / "saes", blocks=[1], named=False)).trace(tiny.PROMPT)
    features = (node for node in exported(graph, tmp_path)["nodes"] if node["clerp"] == "feature")
    assert {(node["layer"], unpaired(node["feature"])[1] < 12) for node in features} == {
        ("0", True),
        ("1", False),
    }


def test_sources_that_would_push_the_logits_off_the_page_are_not_named(gpt2, tmp_path):
    graph = Tracer.load(published(gpt2.model, tmp_path / "saes", "hook_resid_pre")).trace(tiny.PROMPT)
    with pytest.warns(UserWarning, match="cannot show these dictionaries' dashboards"):
        assert "feature_details" not in exported(graph, tmp_path)["metadata"]


@pytest.mark.parametrize(
    ("model", "model_id"),
    [
        ("openai-community/gpt2", "gpt2-small"),
        ("google/gemma-3-1b-pt", "gemma-3-1b"),
        ("google/gemma-3-4b-it", "gemma-3-4b-it"),
        ("meta-llama/Llama-3.1-8B", "llama3.1-8b"),
        ("meta-llama/Meta-Llama-3-8B-Instruct", "llama3-8b-it"),
        ("Qwen/Qwen2.5-7B-Instruct", "qwen2.5-7b-it"),
        ("models/my model", "my-model"),
    ],
)
def test_the_model_id_is_neuronpedias(gpt2, tmp_path, model, model_id):
    data = data_of(gpt2.graph.prune(30))
    graph = graphs.Graph(replace(data, provenance=replace(data.provenance, model=model)))
    assert exported(graph, tmp_path)["metadata"]["scan"] == model_id


def test_the_ids_can_be_given_and_text_stays_text(gpt2, qktrace, tmp_path):
    qktrace("export g.h5 --out n.json --model-id mine-1b --source-set res-mine")
    about = json.loads((tmp_path / "n.json").read_text())["metadata"]
    assert (about["scan"], about["feature_details"]) == ("mine-1b", {"neuronpedia_source_set": "res-mine"})
    assert "is no model id" in qktrace("export g.h5 --out n.json --model-id a/b", 2)
    assert "are for Neuronpedia" in qktrace("export g.h5 --out n.html --model-id a", 2)

    name = gpt2.feature(2, 8)
    document = exported(gpt2.graph.annotate(labels={name: "<b>x"}).group({"<i>": [name]}), tmp_path)
    assert "<" not in json.dumps([document["nodes"], document["qParams"]])
    assert document["qParams"]["supernodes"][0][1:] == document["qParams"]["pinnedIds"]
