"""Killed runs, existing folders, rounds and several processes."""

import json

import pytest
import tiny
import torch
from patching import interrupt
from safetensors.torch import load_file

import attribution
from dictionaries import Dictionaries
from dictionaries.corpus.shards import Shards
from dictionaries.training import loop, results, token_features, trainer

# Three rounds of two shards or so, with focus contexts in each.
SETTINGS = {**tiny.TRAINING, "tokens": 6000, "focus": "a dog", "cache_gb": 0.0006, "device": tiny.DEVICE}


@pytest.mark.parametrize(
    ("options", "owner", "name", "call"),
    [
        ({}, Shards, "make", 2),
        ({}, trainer.DistributedTrainer, "step", 5),
        ({}, trainer.DistributedTrainer, "step", 50),
        ({"kind": "crosscoder"}, trainer.DistributedTrainer, "step", 17),
        ({"architecture": "batchtopk"}, trainer.DistributedTrainer, "step", 17),
        ({"kind": "transcoder"}, trainer.DistributedTrainer, "step", 50),
        ({"kind": "transcoder", "attention": "mtc", "focus": ()}, trainer.DistributedTrainer, "step", 5),
        ({}, results, "write_manifest", 1),
        ({"token_features": True}, token_features, "_subtract", 3),
        ({"token_features": True}, token_features, "train_classes", 1),
        ({"token_features": True, "kind": "crosscoder"}, trainer.DistributedTrainer, "step", 57),
        ({"token_features": True}, results, "write_manifest", 1),
    ],
)
@pytest.mark.sampled(2)
def test_an_interrupted_run_resumes_to_the_same_bits(gpt2, tmp_path, monkeypatch, options, owner, name, call):
    with monkeypatch.context() as patch:
        needed = interrupt(patch, owner, name, None)
        whole = attribution.train(gpt2.model, tmp_path / "whole", **SETTINGS | options)
    monkeypatch.setattr(loop, "CHECKPOINT_SECONDS", 0)
    calls = interrupt(monkeypatch, owner, name, call)
    with pytest.raises(KeyboardInterrupt):
        attribution.train(gpt2.model, tmp_path / "dicts", **SETTINGS | options)
    assert not (tmp_path / "dicts").exists()
    assert attribution.train(gpt2.model, tmp_path / "dicts", **SETTINGS | options) == whole
    assert len(calls) == len(needed) + 1  # nothing was done twice
    assert sorted(path.name for path in tmp_path.iterdir()) == ["dicts", "whole"]


def test_an_interrupted_adaptation_resumes_too(gpt2, tmp_path, monkeypatch):
    whole = attribution.adapt(gpt2.dictionaries, tmp_path / "whole", focus="a dog")
    interrupt(monkeypatch, trainer.DistributedTrainer, "step", 20)
    with pytest.raises(KeyboardInterrupt):
        attribution.adapt(gpt2.dictionaries, tmp_path / "dicts", focus="a dog")
    assert attribution.adapt(gpt2.dictionaries, tmp_path / "dicts", focus="a dog") == whole


@pytest.mark.parametrize("part", ["checkpoints", "residuals", "sequences"])
def test_a_damaged_workspace_says_how_to_start_again(gpt2, tmp_path, monkeypatch, part):
    interrupt(monkeypatch, trainer.DistributedTrainer, "step", 3)
    with pytest.raises(KeyboardInterrupt):
        attribution.train(gpt2.model, tmp_path / "dicts", **SETTINGS)
    for path in (tmp_path / "dicts.partial" / part).iterdir():
        path.write_bytes(path.read_bytes()[:50])
    with pytest.raises(ValueError, match=r"delete .*dicts.partial"):
        attribution.train(gpt2.model, tmp_path / "dicts", **SETTINGS)


def test_residuals_on_disk_stay_within_the_cache_however_long_the_corpus(gpt2, tmp_path, monkeypatch, cached):
    sizes, fit = [], loop.TrainingLoop.fit

    def measured(self, *arguments):
        shards = (tmp_path / "dicts.partial" / "residuals").iterdir()
        sizes.append(
            sum(x.nbytes for path in shards for name, x in load_file(path).items() if name[0] == "x")
        )
        fit(self, *arguments)

    monkeypatch.setattr(loop.TrainingLoop, "fit", measured)
    manifest = attribution.train(
        gpt2.model, tmp_path / "dicts", **{**SETTINGS, "tokens": 30_000, "focus": ()}
    )
    assert len(sizes) >= 10 and max(sizes) <= 600_000
    sequences = torch.cat([batch.sequences for batch, _ in cached])
    assert len(sequences.unique(dim=0)) * 15 == manifest.corpus.tokens == 30_000


@pytest.mark.parametrize("changed", ["model", "text"])
def test_a_run_does_not_resume_on_another_config_or_on_edited_text(tmp_path, monkeypatch, changed):
    model = tiny.model("gpt2")
    (text := tmp_path / "text.txt").write_text("".join(f"the cat saw {n} dogs\n" for n in range(2000)))
    settings = {**tiny.TRAINING, "text": text, "tokenizer": tiny.tokenizer()}
    interrupt(monkeypatch, Shards, "make", 1)
    with pytest.raises(KeyboardInterrupt):
        attribution.train(model, tmp_path / "dicts", **settings)
    if changed == "text":
        text.write_text(text.read_text().replace("cat", "dog"))
    else:
        model.transformer.h[0].attn.scaling *= 1.001
    with pytest.raises(FileExistsError, match=f"whose {changed} is"):
        attribution.train(model, tmp_path / "dicts", **settings)


def test_another_unfinished_run_is_kept_unless_overwritten(gpt2, tmp_path, monkeypatch):
    interrupt(monkeypatch, trainer.DistributedTrainer, "step", 3)
    with pytest.raises(KeyboardInterrupt):
        attribution.train(gpt2.model, tmp_path / "dicts", **SETTINGS)
    before = sorted(tmp_path.rglob("*.safetensors"))
    with pytest.raises(FileExistsError, match="unfinished run whose seed is 0, not 1"):
        attribution.train(gpt2.model, tmp_path / "dicts", **SETTINGS, seed=1)
    assert sorted(tmp_path.rglob("*.safetensors")) == before
    again = attribution.train(gpt2.model, tmp_path / "dicts", **SETTINGS, seed=1, overwrite=True)
    assert again == attribution.train(gpt2.model, tmp_path / "fresh", **SETTINGS, seed=1)


def test_two_runs_cannot_share_a_destination(gpt2, tmp_path, monkeypatch):
    def second(*arguments):
        attribution.train(gpt2.model, tmp_path / "dicts", **SETTINGS)

    monkeypatch.setattr(loop.TrainingLoop, "fit", second)
    with pytest.raises(FileExistsError, match="another run is training"):
        second()
    assert list(tmp_path.rglob("*.safetensors"))


@pytest.mark.parametrize("name", ["dicts", "dicts.partial"])
def test_a_folder_of_other_things_is_never_replaced(gpt2, tmp_path, name):
    (tmp_path / name).mkdir()
    (tmp_path / name / "notes.txt").write_text("mine")
    with pytest.raises(FileExistsError, match="choose another folder"):
        attribution.train(gpt2.model, tmp_path / "dicts", **SETTINGS, overwrite=True)
    assert [path.name for path in sorted(tmp_path.rglob("*"))] == [name, "notes.txt"]


def test_dictionaries_are_replaced_only_when_asked_and_only_at_the_end(gpt2, tmp_path, monkeypatch):
    first = attribution.train(gpt2.model, out := tmp_path / "dicts", **SETTINGS)
    with pytest.raises(FileExistsError, match="--overwrite"):
        attribution.train(gpt2.model, out, **SETTINGS, seed=1)
    interrupt(monkeypatch, results, "write_manifest", 1)
    with pytest.raises(KeyboardInterrupt):
        attribution.train(gpt2.model, out, **SETTINGS, seed=1, overwrite=True)
    assert Dictionaries.load(out).manifest == first
    second = attribution.train(gpt2.model, out, **SETTINGS, seed=1, overwrite=True)
    assert Dictionaries.load(out).manifest == second != first


# The command itself, but with a checkpoint at every step, and with rank 1 killed at the step in DIE_AT.
WORKER = """
import os, signal
from attribution.cli import main
from dictionaries.training import loop, trainer

loop.CHECKPOINT_SECONDS, step, steps = 0, trainer.DistributedTrainer.step, []

def counted(self, batch):
    steps.append(len(batch))
    if os.environ["RANK"] == "1" and len(steps) == int(os.environ["DIE_AT"]):
        os.kill(os.getpid(), signal.SIGKILL)
    return step(self, batch)

trainer.DistributedTrainer.step = counted
main(standalone_mode=False)
with open(f"steps_{os.environ['RANK']}", "w") as file:
    print(steps, file=file)
"""


@pytest.mark.parametrize(
    ("options", "part", "shares"),
    [
        ({}, "layer_1", {256}),
        ({"token_features": True}, "layer_1", {256}),
        ({"kind": "transcoder", "attention": "mtc", "focus": ()}, "attention_0", {256, 17 * 15}),
    ],
)
@pytest.mark.sampled(1)
def test_two_processes_survive_a_death_and_train_what_one_does(
    gpt2, tmp_path, monkeypatch, torchrun, options, part, shares
):
    settings = SETTINGS | options
    (tmp_path / "worker.py").write_text(WORKER)

    def train(die_at):
        monkeypatch.setenv("DIE_AT", str(die_at))
        flags = {f"--{name.replace('_', '-')}": value for name, value in settings.items() if value}
        given = [flag if value is True else f"{flag}={value}" for flag, value in flags.items()]
        return torchrun("train", gpt2.model, "--out=dicts", *given, script="worker.py")

    steps = interrupt(monkeypatch, trainer.DistributedTrainer, "step", None)
    alone = attribution.train(gpt2.model, tmp_path / "alone", **settings)
    killed = train(die_at=45)
    assert killed.returncode != 0 and not (tmp_path / "dicts").exists()
    resumed = train(die_at=0)
    assert resumed.returncode == 0, resumed.stderr
    assert "Resuming" in resumed.stderr and resumed.stdout.count("Saved in") == 1
    # The leader may have been stopped while it saved the last step that both took.
    n_steps = sum(own.sae.cfg.d_sae == tiny.WIDTH for own, _ in steps)  # not those that find classes
    first, second = (json.loads((tmp_path / f"steps_{rank}").read_text()) for rank in (0, 1))
    assert first == second and set(first) == shares and n_steps - len(first) in (43, 44)

    together = Dictionaries.load(tmp_path / "dicts").manifest
    assert together.corpus == alone.corpus
    weights = [load_file(tmp_path / run / part / "sae_weights.safetensors") for run in ("alone", "dicts")]
    torch.testing.assert_close(*weights, atol=2e-3, rtol=0)
    assert [q.variance_explained for q in together.quality] == pytest.approx(
        [q.variance_explained for q in alone.quality], abs=2e-3
    )
