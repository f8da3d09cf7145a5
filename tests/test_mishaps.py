"""Killed processes, a full disk, Ctrl-C, no network and a gated model: a clear message, and nothing lost."""

import os
import resource
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import tiny
from click.testing import CliRunner
from comparing import assert_identical

import attribution
import graphs
from attribution.cli import main
from dictionaries import Dictionaries
from dictionaries.training import loop, run


def python(*arguments, **environment):
    environment = {**os.environ, "OMP_NUM_THREADS": "1", **environment}
    return subprocess.run(
        [sys.executable, *arguments], env=environment, capture_output=True, text=True, timeout=600
    )


@pytest.mark.parametrize("what", ["saves", "training"])
def test_kills_at_random_moments_lose_nothing_that_was_complete(gpt2, tmp_path, what, is_thorough):
    n_kills = "50" if is_thorough else "6"
    result = python(Path(__file__).with_name("killing.py"), what, n_kills, gpt2.dictionaries, tmp_path)
    assert result.returncode == 0, result.stderr[-3000:]
    assert result.stdout.strip() == f"{n_kills} kills"


@pytest.mark.parametrize(
    ("owner", "stage"), [(run, "_fill"), (loop.TrainingLoop, "fit"), (run, "write_folder")]
)
def test_a_full_disk_keeps_the_old_dictionaries_and_the_run_resumes(
    gpt2, tmp_path, monkeypatch, owner, stage
):
    def train(**options):
        return attribution.train(gpt2.model, tmp_path / "dicts", **tiny.TRAINING, **options)

    work = getattr(owner, stage)

    def without_room(*arguments):
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (9000, limits[1]))
        try:
            return work(*arguments)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    old = train(seed=1)
    with monkeypatch.context() as patch, pytest.raises(OSError, match="free some space"):
        patch.setattr(owner, stage, without_room)
        train(overwrite=True)
    assert Dictionaries.load(tmp_path / "dicts").manifest == old
    assert train(overwrite=True) == gpt2.tracer.dictionaries.manifest


def test_ctrl_c_says_how_to_go_on_without_a_traceback(gpt2, tmp_path, monkeypatch):
    def interrupted(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr(loop.TrainingLoop, "fit", interrupted)
    result = CliRunner().invoke(
        main, ["train", str(gpt2.model), "--out", str(tmp_path / "dicts"), "--tokens", "600"]
    )
    assert isinstance(result.exception, SystemExit) and result.exit_code == 1
    assert "the same command resumes it" in result.stderr and result.stderr.endswith("Aborted!\n")


class GatedHub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(403)
        self.send_header("X-Error-Code", "GatedRepo")
        self.send_header("Content-Length", "0")
        self.end_headers()

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


@pytest.mark.parametrize(
    ("offline", "message"), [("1", "that this machine can reach"), ("0", "is gated: accept its terms")]
)
def test_a_model_that_cannot_be_fetched_says_why(tmp_path, offline, message):
    with ThreadingHTTPServer(("127.0.0.1", 0), GatedHub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        result = python(
            *("-m", "attribution.cli", "train", "some/model", "--out", tmp_path / "dicts"),
            HF_ENDPOINT=f"http://127.0.0.1:{hub.server_port}",
            HF_HUB_OFFLINE=offline,
            HF_HOME=str(tmp_path / "home"),
            NO_PROXY="127.0.0.1",
        )
        hub.shutdown()
    assert (result.returncode, "Traceback" in result.stderr) == (2, False) and message in result.stderr
    assert not list(tmp_path.glob("dicts*"))


def test_the_same_seed_gives_the_same_result_and_the_same_file(gpt2, tmp_path):
    def results(seed):
        tracer = attribution.Tracer.load(gpt2.dictionaries)
        graph = tracer.trace(tiny.PROMPT, max_nodes=40)
        sweep = tracer.steer(graph, "auto", side="key", generate=4, temperature=1, seed=seed)
        graph.with_sweep(sweep).save(tmp_path / "g.h5", overwrite=True)
        assert_identical(graphs.load(tmp_path / "g.h5"), graph.with_sweep(sweep))
        return (tmp_path / "g.h5").read_bytes(), tracer.verify(graph, ablations=5, seed=seed)

    first, again, other = map(results, (0, 0, 1))
    assert first == again and first[0] != other[0] and first[1] != other[1]
