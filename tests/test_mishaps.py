"""Killed processes, a full disk, Ctrl-C, no network and a gated model: a clear message, and nothing lost."""

import resource

import httpx2
import pytest
import tiny
from click.testing import CliRunner
from comparing import assert_identical
from forking import forked
from huggingface_hub import constants, set_client_factory
from huggingface_hub.utils._http import hf_request_event_hook
from killing import kill_often

import attribution
import graphs
from attribution.cli import main
from dictionaries import Dictionaries
from dictionaries.corpus.shards import Shards
from dictionaries.training import loop, run


@pytest.mark.parametrize("what", ["saves", "training"])
def test_kills_at_random_moments_lose_nothing_that_was_complete(gpt2, tmp_path, what, is_thorough):
    n_kills = 50 if is_thorough else 4
    result = forked(lambda: kill_often(what, n_kills, gpt2.dictionaries, tmp_path))
    assert result.returncode == 0, result.stderr[-3000:]
    assert result.stdout.strip() == f"{n_kills} kills"


@pytest.mark.parametrize(
    ("owner", "stage"), [(Shards, "fill"), (loop.TrainingLoop, "fit"), (run, "write_folder")]
)
@pytest.mark.sampled(1)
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


def client_of_a_gated_hub():
    """It opens no connection. The hook is the library's own, which refuses a request when offline."""
    refusal = httpx2.MockTransport(
        lambda request: httpx2.Response(403, headers={"X-Error-Code": "GatedRepo"})
    )
    return httpx2.Client(transport=refusal, event_hooks={"request": [hf_request_event_hook]})


@pytest.mark.parametrize(
    ("is_offline", "message"), [(True, "that this machine can reach"), (False, "is gated: accept its terms")]
)
def test_a_model_that_cannot_be_fetched_says_why(tmp_path, hub_cache, is_offline, message):
    def train():
        constants.HF_HUB_OFFLINE = is_offline
        set_client_factory(client_of_a_gated_hub)
        main(["train", "some/model", "--out", str(tmp_path / "dicts")])

    result = forked(train)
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
