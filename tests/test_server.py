"""What the viewer's server answers, refuses and saves."""

import json
import signal
import subprocess
import sys
from urllib.parse import parse_qs, urlsplit

import httpx
import pytest
import tiny
from browsing import bundle_of
from serving import serving

import graphs
from graphs.schema.tables import identity
from graphs.server.app import Server
from graphs.server.graph_files import GraphFiles
from graphs.server.refusals import MOST_BYTES


@pytest.fixture(scope="module")
def traced_file(setups, tmp_path_factory):
    """A smaller one than the pages have, for `path` to copy."""
    setups("gpt2").graph.prune(60).save(file := tmp_path_factory.mktemp("pruned") / "g.h5")
    return file


def client_of(url):
    parts = urlsplit(url)
    headers = {"X-Qktrace-Token": parse_qs(parts.query)["token"][0]}
    return httpx.Client(base_url=f"http://{parts.netloc}", headers=headers, trust_env=False, timeout=60)


@pytest.fixture
def client(path, gpt2):
    with serving(path, gpt2.tracer) as url, client_of(url) as own:
        yield own


@pytest.mark.parametrize(
    ("headers", "message"),
    [
        ({"Host": "qktrace.example"}, "Host is not this machine"),
        ({"Host": "localhost.example:80"}, "Host is not this machine"),
        ({"Origin": "http://qktrace.example"}, "another site"),
        ({"Origin": "null"}, "another site"),
        ({"X-Qktrace-Token": ""}, "token is missing"),
        ({"X-Qktrace-Token": "guess"}, "token is missing"),
    ],
)
def test_a_request_that_is_not_the_pages_is_refused(client, path, headers, message):
    before, body = path.read_bytes(), {"pinned": {"L1:error@3": True}}
    assert client.get("/").status_code == 200
    for response in (
        client.get("/", headers=headers),
        client.patch("/api/graphs/0/annotations", json=body, headers=headers),
    ):
        assert response.status_code == 403 and message in response.json()["error"]
    assert path.read_bytes() == before


@pytest.mark.parametrize(
    ("route", "body", "status", "message"),
    [
        ("/?graph=1", None, 400, "no graph 1"),
        ("/?graph=-1", None, 400, "no graph -1"),
        ("/?graph=g.h5", None, 400, "valid integer"),
        ("/g.h5", None, 404, "Not Found"),
        ("/docs", None, 404, "Not Found"),
        ("/api/graphs", b"{", 400, "json decode error"),
        ("/api/graphs", b'{"prompt": ""}', 400, "the prompt is empty"),
        ("/api/graphs", b'{"prompt": "\\ud800"}', 400, "nicode"),
        ("/api/graphs/0/terms", b'{"head": "9.9", "query": 8, "key": 1}', 400, "head 9.9 does not exist"),
        ("/api/graphs/0/terms", b'{"head": "1.1"}', 400, "query: field required"),
        ("/api/graphs/0/sweeps", b'{"edits": ["x"], "side": "key", "scales": [0]}', 400, "not a node name"),
        ("/api/graphs/0/expansions", b'{"node": "L0:token@1"}', 400, "has no inputs"),
        pytest.param("/api/graphs", b" " * (MOST_BYTES + 1), 413, "send less", id="large"),
        ("/api/graphs", [b"{}"], 411, "Content-Length"),
    ],
)
def test_a_bad_request_gets_a_message(client, route, body, status, message):
    content = iter(body) if isinstance(body, list) else body
    response = client.request(
        "POST" if body else "GET", route, content=content, headers={"Content-Type": "application/json"}
    )
    assert response.status_code == status and message in response.json()["error"]


def test_a_save_keeps_what_a_command_and_another_page_have_added(client, path, gpt2):
    sweep = gpt2.tracer.steer(graphs.load(path), "auto", side="key")
    graphs.load(path).with_sweep(sweep).annotate(labels={"L1:error@1": "old"}).save(path)
    for changes in ({"notes": {"": "one"}}, {"pinned": {"L1:error@2": True}, "labels": {"L1:error@1": None}}):
        assert client.patch("/api/graphs/0/annotations", json=changes).json()["notes"] == {"": "one"}
    saved = graphs.load(path)
    assert (saved.sweeps, saved.annotations) == ([sweep], graphs.Annotations(["L1:error@2"], {}, {"": "one"}))


def test_an_entry_that_does_not_fit_is_named_and_holds_up_no_other(client, path):
    response = client.patch(
        "/api/graphs/0/annotations", json={"pinned": {"gone": True}, "notes": {"": "kept"}}
    )
    assert response.status_code == 422 and "gone" in response.json()["error"]
    assert graphs.load(path).annotations == graphs.Annotations([], {}, {"": "kept"})


def test_a_new_prompt_is_saved_beside_the_first_under_a_free_name(client, path):
    path.with_name("g-2.h5").write_text("mine")
    assert client.post("/api/graphs", json={"prompt": "a dog"}).json() == {"graph": 1}
    assert "".join(graphs.load(path.with_name("g-3.h5")).tokens[1:]) == "a dog"
    assert path.with_name("g-2.h5").read_text() == "mine"
    path.with_name("g-3.h5").rename(path.with_name("moved.h5"))
    client.post("/api/graphs", json={"prompt": "a cat"})
    assert path.with_name("g-4.h5").exists() and not path.with_name("g-3.h5").exists()


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_the_command_serves_on_loopback_until_it_is_interrupted(path, stop):
    command = [sys.executable, "-m", "attribution.cli", "view", path, "--no-browser"]
    command = ["env", "--default-signal=HUP", *command]  # the tests themselves may run under nohup
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = process.stdout.readline().split()[1]
            with client_of(url) as own:
                assert own.base_url.host == "127.0.0.1" and "importmap" in own.get("/").text
                assert "--live" in own.post("/api/graphs", json={"prompt": "a"}).json()["error"]
                with pytest.raises(OSError, match="cannot be used"):
                    Server(GraphFiles([path]), None, own.base_url.port)
        finally:
            process.send_signal(stop)
        assert "Traceback" not in process.communicate()[1]
    assert process.returncode == 0


def test_a_request_about_a_graph_that_the_file_no_longer_holds_is_refused(client, path, gpt2):
    headers = {"X-Qktrace-Graph": identity(graphs.load(path).provenance)}
    assert client.get("/api/graphs/0", headers=headers).json()["sweeps"] == 0
    gpt2.tracer.trace(f"{tiny.PROMPT} saw", max_nodes=20).save(path)
    before = path.read_bytes()
    for method, route, body in [
        ("PATCH", "annotations", {"notes": {"": "lost"}}),
        ("POST", "terms", {"head": "1.1", "query": 3, "key": 2}),
        ("POST", "expansions", {"node": "L2:error@8"}),
        ("POST", "sweeps", {"edits": ["1.1"], "side": "key", "scales": [0]}),
    ]:
        response = client.request(method, f"/api/graphs/0/{route}", json=body, headers=headers)
        assert response.status_code == 409 and "reload the page" in response.json()["error"]
    assert path.read_bytes() == before


def test_a_sweep_that_could_not_be_saved_is_saved_once_it_can_be(client, path):
    path.chmod(0o400)
    answer = client.post("/api/graphs/0/sweeps", json={"edits": ["1.1"], "side": "key", "scales": [0]}).json()
    assert "read-only" in answer["warnings"][-1]
    assert client.get("/api/graphs/0").json()["unsaved_sweeps"] == 1
    path.chmod(0o600)
    assert [client.get("/api/graphs/0").json()["unsaved_sweeps"] for _ in range(2)] == [0, 0]
    assert len(graphs.load(path).sweeps) == 1


def test_graphs_that_were_traced_are_listed_again_after_a_restart(client, path, gpt2):
    path.with_name("g-2.h5").write_text("mine")
    client.post(
        "/api/graphs",
        json={"prompt": "a dog", "counterfactual": "a cat", "target": " cat", "against": " saw"},
    )
    with serving(path, gpt2.tracer) as url, client_of(url) as later:
        menu = json.loads(bundle_of(later.get("/").text))["source"]["server"]
    assert menu["files"] == ["g.h5", "g-3.h5"]
    assert menu["questions"][1] == '"a dog", for " cat", against " saw", twin " cat"'


def test_view_needs_a_graph_or_a_model(qktrace):
    assert "give a GRAPH to look at, or a --model" in qktrace("view", 2)
    assert "has its own settings" in qktrace("view g.h5 --token-features", 2)
