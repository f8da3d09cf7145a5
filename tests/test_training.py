"""Training: the sparse step, the corpus, the focus, the quality table and the labels."""

import json
from collections import defaultdict
from types import SimpleNamespace

import pytest
import tiny
import torch
from sae_lens import SAE, TopKTrainingSAE, TopKTrainingSAEConfig
from sae_lens.saes.sae import TrainStepInput
from tqdm import tqdm
from transformers import AutoModelForCausalLM

import attribution
from attribution.models.loading import load_model
from dictionaries import Dictionaries, cache, fitting, sampling, top_tokens, training
from dictionaries.quality import unseen_positions
from dictionaries.sparse_topk import SparseTopKTrainingSAE

QUIET = tqdm(disable=True)


def train(setup, out, **settings):
    return attribution.train(setup.model, out, device="cpu", **{**tiny.TRAINING, **settings})


@pytest.fixture
def cached(monkeypatch):
    """Every batch that training puts in its cache."""
    batches, append = [], cache.ResidualCache.append
    monkeypatch.setattr(cache.ResidualCache, "append", lambda self, b: (batches.append(b), append(self, b)))
    return batches


def last_residuals(setup, sequences):
    """x_L by Hugging Face: its last hidden state comes after the final norm."""
    model = AutoModelForCausalLM.from_pretrained(setup.model).requires_grad_(False)
    model.transformer.ln_f = torch.nn.Identity()
    x = model.transformer(sequences).last_hidden_state
    return x - x.mean(-1, keepdim=True)


@pytest.mark.parametrize("n_dead", [0, 3, 20])
def test_the_sparse_step_has_stock_sae_lens_loss_and_gradients(n_dead):
    torch.manual_seed(0)
    config = TopKTrainingSAEConfig(d_in=12, d_sae=40, k=15, dtype="float64")
    stock, sparse = TopKTrainingSAE(config), SparseTopKTrainingSAE(config)
    for parameter in stock.parameters():
        parameter.data.normal_()
    sparse.load_state_dict(stock.state_dict())
    step = TrainStepInput(torch.randn(50, 12, dtype=torch.float64), {}, torch.randperm(40) < n_dead, 0, False)
    found = []
    for sae in (stock, sparse):
        output = sae.training_forward_pass(step)
        output.loss.backward()
        found.append((output.loss, output.feature_acts, {name: p.grad for name, p in sae.named_parameters()}))
    torch.testing.assert_close(found[1], found[0])


def test_the_saved_dictionary_reconstructs_as_the_one_in_training(gpt2, tmp_path, monkeypatch):
    """Whitening and decoder norms are folded into the weights only after the last step."""
    x = last_residuals(gpt2, torch.arange(16)[None])[0, 1:]
    during, finish_step = [], fitting._Trainer._update_pbar

    @torch.no_grad()
    def reconstruct(self, *arguments):
        last = list(self.trainers.values())[-1]
        during.append(last.activation_scaler.unscale(last.sae(last.activation_scaler.scale(x))))
        finish_step(self, *arguments)

    monkeypatch.setattr(fitting._Trainer, "_update_pbar", reconstruct)
    train(gpt2, tmp_path / "dicts")
    sae = SAE.load_from_disk(tmp_path / "dicts" / "layer_3")
    assert (sae.cfg.architecture(), sae.cfg.k, sae.cfg.d_sae) == ("topk", tiny.K, tiny.WIDTH)
    torch.testing.assert_close(sae(x), gpt2.oracle.centre(during[-1]), atol=1e-4, rtol=1e-5)
    assert not torch.allclose(during[0], during[-1], atol=1e-2)


def test_more_tokens_give_better_dictionaries(gpt2, tmp_path):
    short, long = (
        Dictionaries.load(gpt2.dictionaries).manifest,
        train(gpt2, tmp_path / "dicts", tokens=30_000),
    )
    for before, after in zip(short.quality, long.quality, strict=True):
        assert after.variance_explained > max(0.5, before.variance_explained + 0.05)


def test_the_seed_decides_the_result_and_the_global_generator_is_left_alone(gpt2, tmp_path):
    state = torch.get_rng_state()
    same, other = train(gpt2, tmp_path / "same"), train(gpt2, tmp_path / "other", seed=1)
    assert same == Dictionaries.load(gpt2.dictionaries).manifest
    assert other.fingerprint != same.fingerprint
    assert torch.equal(state, torch.get_rng_state())


def test_samples_follow_the_models_distribution_and_carry_their_residuals(gpt2):
    model = load_model(gpt2.model, device="cpu")
    batches = list(sampling.sample(model, 6000, 3, torch.Generator().manual_seed(0), QUIET))
    sequences = torch.cat([batch.sequences for batch in batches])
    residuals = torch.cat([batch.residuals for batch in batches])
    torch.testing.assert_close(
        residuals[:, :, -1], last_residuals(gpt2, sequences)[:, 1:], atol=1e-3, rtol=1e-4
    )
    logits = AutoModelForCausalLM.from_pretrained(gpt2.model)(sequences).logits[:, 1]
    counts = torch.bincount(sequences[:, 2], minlength=tiny.VOCABULARY)
    expected = logits.softmax(-1).sum(0)
    assert ((counts - expected).abs() < 5 * expected.sqrt() + 2).all()
    assert len(sequences[:, 1].unique()) > 250


def test_focus_adds_contexts_around_each_token_and_is_disclosed(gpt2, tmp_path, cached):
    manifest = train(gpt2, tmp_path / "dicts", focus=tiny.PROMPT)
    contexts = [batch for batch in cached if batch.residuals.shape[1] == 5]
    assert {int(token) for batch in contexts for token in batch.tokens[:, 0]} == set(gpt2.graph.token_ids[1:])
    assert manifest.corpus.focus_tokens == sum(batch.tokens.numel() for batch in contexts)
    assert json.loads((tmp_path / "dicts" / "manifest.json").read_text())["corpus"]["focus"] == [tiny.PROMPT]
    made = attribution.Tracer.load(tmp_path / "dicts").trace("the cat!?").provenance
    assert (made.focus, made.focused_share) == ([tiny.PROMPT], 0.5)


def test_focus_never_holds_the_prompt_even_where_it_arises_by_chance(gpt2):
    model, generator = load_model(gpt2.model, device="cpu"), torch.Generator().manual_seed(0)
    corpus = torch.tensor([[0, 7, 7, 7, 9, 9, 7, 7, 9, 9]])
    kept = [
        row
        for b in sampling.sample_focus(model, [[7, 9]], corpus, 600, generator, QUIET)
        for row in b.sequences
    ]
    assert 0 < len(kept) < 600
    assert not any([7, 9] in row.unfold(0, 2, 1).tolist() for row in kept)


def test_quality_is_about_the_mean_on_held_out_text_without_the_sink(gpt2, tmp_path, cached):
    letters = torch.randint(ord("A"), ord("Z"), (1649,), generator=torch.Generator().manual_seed(0))
    (tmp_path / "corpus.txt").write_text(text := "".join(map(chr, letters)) + "\n")
    manifest = train(gpt2, tmp_path / "dicts", text=tmp_path / "corpus.txt")
    sequences = torch.nn.functional.pad(torch.tensor(tiny.tokenizer()(text).input_ids).view(110, 15), (1, 0))
    assert torch.equal(torch.cat([batch.sequences for batch in cached]), sequences[:100])

    prefixes = {tuple(row[:n]) for row in sequences[:100].tolist() for n in range(1, 17)}
    new = torch.tensor(
        [[tuple(row[: n + 1]) not in prefixes for n in range(16)] for row in sequences[100:].tolist()]
    )
    x, sae = last_residuals(gpt2, sequences[100:])[new], SAE.load_from_disk(tmp_path / "dicts" / "layer_3")
    explained = 1 - (x - sae(x)).square().sum() / (x - x.mean(0)).square().sum()
    active, quality = sae.encode(x) > 0, manifest.quality[-1]
    assert (manifest.corpus.source, manifest.corpus.held_out_tokens) == ("text", len(x))
    assert quality.variance_explained == pytest.approx(explained.item(), abs=1e-4)
    assert (quality.l0, quality.dead) == pytest.approx(
        (int(active.sum()) / len(x), 1 - int(active.any(0).sum()) / tiny.WIDTH)
    )


def test_a_position_whose_prefix_was_trained_on_is_not_held_out():
    unseen = unseen_positions(torch.tensor([[0, 1, 2, 3], [0, 5, 2, 4]]), torch.tensor([[0, 1, 2, 4]]))
    assert unseen.tolist() == [[False, False, True], [True, True, True]]


def test_labels_are_the_tokens_with_most_activation(gpt2, tmp_path, cached, monkeypatch):
    monkeypatch.setattr(top_tokens, "_CHUNK", 7)  # so that a token's rows span chunks
    train(gpt2, tmp_path / "dicts")
    tokens = torch.cat([batch.tokens.flatten() for batch in cached]).tolist()
    x = torch.cat([batch.residuals[:, :, 1].flatten(0, 1) for batch in cached]).bfloat16().float()
    activations = SAE.load_from_disk(tmp_path / "dicts" / "layer_2").encode(x)
    tracer = attribution.Tracer.load(tmp_path / "dicts")
    node = next(n for n in tracer.trace(tiny.PROMPT).nodes() if (n.kind, n.layer) == ("feature", 2))
    for feature, column in enumerate(activations.T.tolist()):
        shares = defaultdict(float)
        for token, value in zip(tokens, column, strict=True):
            shares[token] += value / (sum(column) or 1) if value else 0
        expected = {token: shares[token] for token in sorted(shares, key=shares.get)[-5:] if shares[token]}
        assert dict(tracer.dictionaries.top_tokens(2, feature)) == pytest.approx(expected, rel=1e-3)
        if node.name.startswith(f"L2:f{feature}@"):
            assert f'" {max(expected.values()):.0%}' in node.label


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"k": 65}, "k is 65 and the width is 64"),
        ({"k": 0}, "k is 0"),
        ({"tokens": 10}, "at least 500"),
        ({"context": 49}, "choose 8 to 48"),
        ({"focus": ""}, "has no tokens"),
        ({"seed": -1}, "seed -1"),
    ],
)
def test_bad_settings(gpt2, tmp_path, settings, message):
    with pytest.raises(ValueError, match=message):
        train(gpt2, tmp_path / "dicts", **settings)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("text", "message"),
    [("", "at least 510 tokens"), ("A" * 300, "fills 20 sequences"), ("A" * 9000, "only repeats itself")],
    ids=["empty", "short", "repeated"],
)
def test_a_corpus_that_cannot_serve_is_refused(gpt2, tmp_path, text, message):
    (tmp_path / "corpus.txt").write_text(text)
    with pytest.raises(ValueError, match=message):
        train(gpt2, tmp_path / "dicts", text=[tmp_path / "corpus.txt"])


def test_a_corpus_shorter_than_asked_is_used_whole_and_says_so(gpt2, tmp_path):
    (tmp_path / "corpus.txt").write_text(" ".join(map(str, range(300))))
    with pytest.warns(UserWarning, match="short of 1,500"):
        manifest = train(gpt2, tmp_path / "dicts", text=tmp_path / "corpus.txt")
    assert (manifest.corpus.files, manifest.corpus.tokens) == (("corpus.txt",), 990)


def test_an_existing_folder_is_left_alone(gpt2, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(FileExistsError, match="already exists"):
        train(gpt2, tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


def test_an_interrupted_run_leaves_nothing(gpt2, tmp_path, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr(training, "write_manifest", interrupt)
    with pytest.raises(KeyboardInterrupt):
        train(gpt2, tmp_path / "dicts")
    assert not list(tmp_path.iterdir())


def test_a_disk_too_small_for_the_residuals_is_refused_first(gpt2, tmp_path, monkeypatch):
    monkeypatch.setattr(cache.shutil, "disk_usage", lambda folder: SimpleNamespace(free=10**9))
    with pytest.raises(ValueError, match=r"need 19.2 GB.*1.0 GB free"):
        train(gpt2, tmp_path / "dicts", tokens=10**8)
