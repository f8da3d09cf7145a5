"""Adapting dictionaries to a prompt."""

import pytest
import tiny
import torch

import attribution
from attribution import Features, Tracer
from dictionaries import Dictionaries
from dictionaries.training import trainer


def squared_errors(folder):
    run = Tracer.load(folder).run(tiny.PROMPT)
    parts = (run.components(layer).items() for layer in range(1, tiny.N_LAYERS + 1))
    return [sum(float(v.square().sum()) for name, v in layer if "error" in name) for layer in parts]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*.*")}


@pytest.mark.parametrize(
    "options", [{}, {"kind": "crosscoder"}, {"architecture": "batchtopk"}, {"architecture": "jumprelu"}]
)
@pytest.mark.sampled(1)
def test_new_features_lower_the_prompts_error_and_old_ones_stay_as_they_were(gpt2, tmp_path, options):
    old, new = tmp_path / "old", tmp_path / "new"
    digits = torch.randint(10, (17_000,), generator=torch.Generator().manual_seed(0))
    (tmp_path / "digits.txt").write_text("".join(map(str, digits.tolist())))  # none of the prompt's tokens
    settings = {**tiny.TRAINING, "tokens": 15_000, "text": tmp_path / "digits.txt"}
    before = attribution.train(gpt2.model, old, **settings, **options)
    Features.load(old).set_labels({"L2:f5": "mine"})
    files = contents(old)
    # A random model is slow to fit, and its gain varies with rounding as it does with the seed.
    after = attribution.adapt(old, new, focus=tiny.PROMPT, tokens=30_000, precision="float32")
    assert contents(old) == files
    # Past its first layer, a random model's residual hardly depends on the token.
    errors = squared_errors(new), squared_errors(old)
    assert errors[0][0] < 0.98 * errors[1][0] and sum(errors[0]) < sum(errors[1])
    for was, now in zip(before.quality, after.quality, strict=True):
        assert now.variance_explained > was.variance_explained - 0.01

    assert (after.corpus.focus, after.adaptations[0].fingerprint) == ((tiny.PROMPT,), before.fingerprint)
    assert after.settings.width > after.adaptations[0].width == tiny.WIDTH
    kept, x = torch.arange(tiny.WIDTH), torch.zeros(tiny.WIDTH, tiny.D_MODEL)
    for was, now in zip(*(Dictionaries.load(path)._members for path in (old, new)), strict=True):
        assert torch.equal(was.decoder(kept, was.reach[-1]), now.decoder(kept, was.reach[-1]))
        torch.testing.assert_close(was.encoder(kept, x), now.encoder(kept, x))
    features = Features.load(new)
    assert features.get("L2:f5") == Features.load(old).get("L2:f5")
    added = [features.get(f"L1:f{i}") for i in range(tiny.WIDTH, after.settings.width)]
    assert {on.token for feature in added for on in feature.fires_on} >= {" cat", " dog"}


def test_the_new_features_are_trained_beside_old_ones_that_do_not_move(gpt2, tmp_path, monkeypatch):
    """The old weights are copied back at the end, which would hide it if they had."""
    moved, step = [], trainer.DistributedTrainer.step

    def watched(self, batch):
        before = [self.sae.W_dec.detach().clone(), self.sae.W_enc.detach().T.clone()]
        output = step(self, batch)
        moved.extend(
            (was != now).any(1) for was, now in zip(before, [self.sae.W_dec, self.sae.W_enc.T], strict=True)
        )
        return output

    monkeypatch.setattr(trainer.DistributedTrainer, "step", watched)
    attribution.adapt(gpt2.dictionaries, tmp_path / "new", focus=tiny.PROMPT)
    assert not torch.stack(moved)[:, : tiny.WIDTH].any() and torch.stack(moved)[:, tiny.WIDTH :].any()


def test_adapting_twice_discloses_both_prompts(gpt2, tmp_path):
    attribution.adapt(gpt2.dictionaries, tmp_path / "once", focus="a dog", tokens=500)
    twice = attribution.adapt(tmp_path / "once", tmp_path / "twice", focus="the cat", tokens=500)
    assert [step.focus for step in twice.adaptations] == [("a dog",), ("the cat",)]
    assert Tracer.load(tmp_path / "twice").trace("the").provenance.focus == ["a dog", "the cat"]


def test_what_cannot_be_adapted(gpt2, setups, tmp_path):
    with pytest.raises(ValueError, match="nothing to adapt to"):
        attribution.adapt(gpt2.dictionaries, tmp_path / "new", focus=[])
    with pytest.raises(ValueError, match="never changed"):
        attribution.adapt(gpt2.dictionaries, gpt2.dictionaries, focus="a", overwrite=True)
    with pytest.raises(ValueError, match="use the same weights"):
        attribution.adapt(gpt2.dictionaries, tmp_path / "new", focus="a", model=setups("llama").model)
    assert not list(tmp_path.iterdir())
