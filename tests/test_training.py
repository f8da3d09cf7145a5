"""Training: the sparse step, the corpus, the focus and the quality table."""

import json
from types import SimpleNamespace

import pytest
import tiny
import torch
from sae_lens import SAE, SAETrainer, TopKTrainingSAE, TopKTrainingSAEConfig
from sae_lens.config import SAETrainerConfig
from sae_lens.saes.sae import TrainStepInput
from safetensors.torch import load_file
from tqdm import tqdm
from transformers import AutoModelForCausalLM

import attribution
from attribution.models.loading import load_model
from dictionaries import Dictionaries, FusedSAETrainer, SparseTopKTrainingSAE
from dictionaries.architectures.crosscoder import CrosscoderTrainingConfig, TrainingCrosscoder
from dictionaries.corpus import activations, sampling
from dictionaries.corpus.shards import hold_out
from dictionaries.dictionary import centre
from dictionaries.sites import Site
from dictionaries.training import loop, trainer

QUIET = tqdm(disable=True)


def train(setup, out, **settings):
    return attribution.train(setup.model, out, device=tiny.DEVICE, **{**tiny.TRAINING, **settings})


def last_residuals(setup, sequences):
    """x_L by Hugging Face: its last hidden state comes after the final norm."""
    model = AutoModelForCausalLM.from_pretrained(setup.model).requires_grad_(False)
    model.transformer.ln_f = torch.nn.Identity()
    x = model.transformer(sequences).last_hidden_state
    return x - x.mean(-1, keepdim=True)


@pytest.mark.parametrize(
    "options", [{}, {"rescale_acts_by_decoder_norm": False, "apply_b_dec_to_input": False}]
)
@pytest.mark.parametrize("n_dead", [0, 3, 20, 70])
def test_the_sparse_step_has_stock_sae_lens_loss_and_gradients(n_dead, options):
    torch.manual_seed(0)
    config = TopKTrainingSAEConfig(d_in=12, d_sae=80, k=15, dtype="float64", **options)
    stock, sparse = TopKTrainingSAE(config), SparseTopKTrainingSAE(config)
    for parameter in stock.parameters():
        parameter.data.normal_()
    sparse.load_state_dict(stock.state_dict())
    step = TrainStepInput(torch.randn(50, 12, dtype=torch.float64), {}, torch.randperm(80) < n_dead, 0, False)
    found = []
    for sae in (stock, sparse):
        output = sae.training_forward_pass(step)
        output.loss.backward()
        found.append((output.loss, output.feature_acts, {name: p.grad for name, p in sae.named_parameters()}))
    torch.testing.assert_close(found[1], found[0])


def test_the_exported_classes_take_the_place_of_stock_ones(tmp_path):
    x = torch.randn(30, 64, 12, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    saved = []
    for kind, trainer_kind in ((TopKTrainingSAE, SAETrainer), (SparseTopKTrainingSAE, FusedSAETrainer)):
        torch.manual_seed(0)
        options = {"dtype": "float64", "normalize_activations": "expected_average_only_in"}
        schedule = SAETrainerConfig(
            25 * 64, 64, lr=0.01, lr_end=0.0, dead_feature_window=1, n_batches_for_norm_estimate=5
        )
        sae = trainer_kind(schedule, kind(TopKTrainingSAEConfig(12, 200, k=2, **options)), iter(3 * x)).fit()
        sae.save_inference_model(tmp_path / kind.__name__)
        saved.append(SAE.load_from_disk(tmp_path / kind.__name__).state_dict())
    torch.testing.assert_close(*saved, atol=1e-6, rtol=1e-6)


def test_the_crosscoders_step_has_the_loss_and_gradients_of_its_dense_definition():
    torch.manual_seed(0)
    module = TrainingCrosscoder(CrosscoderTrainingConfig(d_in=18, d_sae=30, n_layers=3, k=4, dtype="float64"))
    for parameter in module.parameters():
        parameter.data.normal_()
    x = torch.randn(40, 18, dtype=torch.float64)
    output = module.training_forward_pass(TrainStepInput(x, {}, None, 0, False))
    active = module.encode(x)
    torch.testing.assert_close((output.feature_acts, output.sae_out), (active, module.decode(active)))
    dense = (x - module.decode(active)).square().sum(1).mean()
    torch.testing.assert_close(output.loss, dense)
    torch.testing.assert_close(
        *(torch.autograd.grad(loss, module.parameters()) for loss in (output.loss, dense))
    )


def test_a_crosscoders_features_read_one_layer_and_never_write_below_it(crosscoder):
    module = SAE.load_from_disk(crosscoder.dictionaries / "crosscoder")
    x = torch.randn(3 * tiny.D_MODEL, generator=torch.Generator().manual_seed(0))
    reads = torch.autograd.functional.jacobian(module.encode, x).view(3, tiny.WIDTH, 3, -1).abs().sum((1, 3))
    writes = torch.autograd.functional.jacobian(module.decode, module.encode(x)).view(3, -1, 3, tiny.WIDTH)
    assert torch.equal(reads > 0, torch.eye(3) > 0)
    assert torch.equal(writes.abs().sum((1, 3)) > 0, torch.ones(3, 3).tril() > 0)


@pytest.mark.parametrize("is_marked_dead", [True, False])
@pytest.mark.parametrize("kind", ["sae", "crosscoder"])
@pytest.mark.sampled(2)
def test_dead_features_are_revived(kind, is_marked_dead):
    """They start out unable to win, so only the auxiliary loss can move them."""
    torch.manual_seed(0)
    shared = {"d_in": 16, "d_sae": 32, "k": 2}
    sae = SparseTopKTrainingSAE(TopKTrainingSAEConfig(**shared))
    if kind == "crosscoder":
        sae = TrainingCrosscoder(CrosscoderTrainingConfig(**shared, n_layers=2))
    sae.W_enc.data.normal_(std=0.3), sae.W_dec.data.normal_(std=0.3)
    dead = torch.arange(32) % 2 == 0
    sae.b_enc.data.view(-1)[dead] = -6
    x, optimiser = torch.randn(200, 16), torch.optim.Adam(sae.parameters(), lr=0.03)
    assert not sae.encode(x)[:, dead].any()
    for _ in range(300):
        optimiser.zero_grad()
        silent = ~sae.encode(x).bool().any(0) if is_marked_dead else None
        sae.training_forward_pass(TrainStepInput(x, {}, silent, 0, False)).loss.backward()
        optimiser.step()
    revived = int(sae.encode(x)[:, dead].any(0).sum())
    assert revived >= 6 if is_marked_dead else revived == 0


@pytest.mark.parametrize(
    ("kind", "architecture", "saved_as"),
    [
        ("sae", "sparse-topk", "topk"),
        ("sae", "topk", "topk"),
        ("sae", "jumprelu", "jumprelu"),
        ("sae", "batchtopk", "jumprelu"),
        ("crosscoder", "sparse-topk", "weakly_causal_crosscoder"),
    ],
)
@pytest.mark.sampled(2)
def test_the_saved_dictionary_reconstructs_as_the_one_in_training(
    gpt2, tmp_path, monkeypatch, kind, architecture, saved_as
):
    """Whitening, decoder norms and thresholds are folded into the weights only after the last step."""
    seen, whiten, step = {}, loop.Whitening.__call__, trainer.DistributedTrainer.step

    def whitened(self, x):
        seen.update(x=x.transpose(0, 1).flatten(1), whitening=self)
        return whiten(self, x)

    def stepped(self, batch):
        output = step(self, batch)
        if architecture == "batchtopk":
            pre = self.sae.encode_with_hidden_pre(batch)[1]
            seen["rebuilt"] = self.sae.decode(pre * (pre > self.sae.topk_threshold))
        else:
            seen["rebuilt"] = self.sae(batch)
        return output

    monkeypatch.setattr(loop.Whitening, "__call__", whitened)
    monkeypatch.setattr(trainer.DistributedTrainer, "step", stepped)
    manifest = train(gpt2, tmp_path / "dicts", kind=kind, architecture=architecture, tokens=6000)
    sae = SAE.load_from_disk(tmp_path / "dicts" / ("layer_3" if kind == "sae" else "crosscoder"))
    assert (sae.cfg.architecture(), manifest.settings.architecture) == (saved_as, architecture)
    by_layer = seen["rebuilt"].unflatten(1, (-1, tiny.D_MODEL)).transpose(0, 1)
    expected = centre(whiten(seen["whitening"].reversed(), by_layer)).transpose(0, 1).flatten(1)
    torch.testing.assert_close(sae(seen["x"]), expected, atol=1e-3, rtol=1e-4)
    assert manifest.quality[0].l0 == pytest.approx(tiny.K, rel=0.4)


def test_the_sparse_and_the_stock_step_train_to_the_same_quality(gpt2, tmp_path):
    stock, sparse = (
        train(gpt2, tmp_path / "dicts", architecture="topk"),
        Dictionaries.load(gpt2.dictionaries).manifest,
    )
    assert [q.variance_explained for q in sparse.quality] == pytest.approx(
        [q.variance_explained for q in stock.quality], abs=1e-3
    )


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
    model = load_model(gpt2.model, device=tiny.DEVICE)
    batch = sampling.sample(sampling.Recorder(model, [], 3), 6000, torch.Generator().manual_seed(0), QUIET)
    sequences, residuals = batch.sequences, centre(batch.activations[Site.residual(tiny.N_LAYERS)])
    torch.testing.assert_close(residuals.cpu(), last_residuals(gpt2, sequences)[:, 1:], atol=1e-3, rtol=1e-4)
    logits = AutoModelForCausalLM.from_pretrained(gpt2.model)(sequences).logits[:, 1]
    counts = torch.bincount(sequences[:, 2], minlength=tiny.VOCABULARY)
    expected = logits.softmax(-1).sum(0)
    assert ((counts - expected).abs() < 5 * expected.sqrt() + 2).all()
    assert len(sequences[:, 1].unique()) > 250


def test_focus_adds_contexts_around_each_token_and_is_disclosed(gpt2, tmp_path, cached):
    manifest = train(gpt2, tmp_path / "dicts", focus=tiny.PROMPT)
    contexts = [row for batch, focus in cached if focus for row in batch.sequences]
    assert {int(row[-5]) for row in contexts} == set(gpt2.graph.token_ids[1:])
    assert manifest.corpus.focus_tokens == 5 * len(contexts)
    assert json.loads((tmp_path / "dicts" / "manifest.json").read_text())["corpus"]["focus"] == [tiny.PROMPT]
    made = attribution.Tracer.load(tmp_path / "dicts").trace("the cat!?").provenance
    assert (made.focus, made.focused_share) == ([tiny.PROMPT], 0.5)


def test_focus_never_holds_the_prompt_even_where_it_arises_by_chance(gpt2):
    recorder = sampling.Recorder(load_model(gpt2.model, device=tiny.DEVICE), [], 10)
    generator = torch.Generator().manual_seed(0)
    corpus = torch.tensor([[0, 7, 7, 7, 9, 9, 7, 7, 9, 9]])
    kept = [
        row
        for b in sampling.sample_focus(
            recorder, [[7, 9]], torch.tensor([7, 9] * 300), corpus, generator, QUIET
        )
        for row in b.sequences
    ]
    assert 0 < len(kept) < 600
    assert not any([7, 9] in row.unfold(0, 2, 1).tolist() for row in kept)


def test_quality_is_about_the_mean_on_held_out_text_without_the_sink(gpt2, tmp_path, cached):
    letters = torch.randint(ord("A"), ord("Z"), (1649,), generator=torch.Generator().manual_seed(0))
    (tmp_path / "corpus.txt").write_text(text := "".join(map(chr, letters)) + "\n")
    manifest = train(gpt2, tmp_path / "dicts", text=tmp_path / "corpus.txt")
    sequences = torch.nn.functional.pad(torch.tensor(tiny.encode(text)).view(110, 15), (1, 0))
    assert torch.equal(torch.cat([batch.sequences for batch, _ in cached]), sequences[:100])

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
    unseen = hold_out(torch.tensor([[0, 1, 2, 3], [0, 5, 2, 4]]), [torch.tensor([[0, 1, 2, 4]])]).unseen
    assert unseen.tolist() == [[False, False, True], [True, True, True]]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"k": 65}, "k is 65 and the width is 64"),
        ({"k": 0}, "k is 0"),
        ({"tokens": 10}, "at least 500"),
        ({"context": 49}, "choose 8 to 48"),
        ({"focus": ""}, "has no tokens"),
        ({"seed": -1}, "seed -1"),
        ({"preset": "slow"}, "choose one of quick, standard, full"),
        ({"kind": "crosscoder", "architecture": "jumprelu"}, "a crosscoder cannot be jumprelu"),
        ({"cache_gb": 0}, "above 0"),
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
    assert [path.name for path in tmp_path.iterdir()] == ["corpus.txt"]


def test_a_corpus_shorter_than_asked_is_used_whole_and_says_so(gpt2, tmp_path):
    (tmp_path / "corpus.txt").write_text(" ".join(map(str, range(300))))
    with pytest.warns(UserWarning, match="short of 1,500"):
        manifest = train(gpt2, tmp_path / "dicts", text=tmp_path / "corpus.txt")
    assert (manifest.corpus.files, manifest.corpus.tokens) == (("corpus.txt",), 990)


def test_a_disk_too_small_for_the_residuals_is_refused_first(gpt2, tmp_path, monkeypatch):
    monkeypatch.setattr(activations.shutil, "disk_usage", lambda folder: SimpleNamespace(free=10**9))
    with pytest.raises(ValueError, match=r"need 16.0 GB.*1.0 GB free"):
        train(gpt2, tmp_path / "dicts", tokens=10**8)


@pytest.mark.parametrize("family", tiny.CONFIGS)
@torch.no_grad()
def test_the_faster_products_give_the_models_own_residuals_and_predictions(family):
    model = load_model(tiny.model(family), tokenizer=tiny.tokenizer())
    tokens = torch.randint(tiny.VOCABULARY, (3, 12), generator=torch.Generator().manual_seed(0))
    exact = tiny.residual_reader(model, 12)(tokens)
    expected = centre(model.logits(exact[:, :, -1]))
    for precision, tolerance in (("float32", 1e-4), ("bfloat16", 0.1)):
        fast = model.in_precision(precision)
        residuals = tiny.residual_reader(fast, 12)(tokens)
        assert (residuals - exact).norm() < tolerance * exact.norm()
        assert (centre(fast.logits(exact[:, :, -1])) - expected).norm() < tolerance * expected.norm()
    assert (residuals - exact).norm() > 1e-4 * exact.norm()


@pytest.mark.parametrize("options", [{}, {"kind": "crosscoder"}, tiny.WITH_TOKEN_FEATURES])
def test_training_in_bfloat16_keeps_float32_weights_and_the_quality(gpt2, tmp_path, options):
    (text := tmp_path / "text.txt").write_text(" ".join(str(i * i) for i in range(2000)))
    explained = []
    for precision in ("float32", "bfloat16"):
        made = train(gpt2, tmp_path / precision, **options | {"text": text, "precision": precision})
        assert made.precision == precision
        explained.append([layer.variance_explained for layer in made.quality])
    assert explained[1] == pytest.approx(explained[0], abs=0.03) and explained[1] != explained[0]
    for path in (tmp_path / "bfloat16").glob("*/sae_weights.safetensors"):
        assert {weight.dtype for weight in load_file(path).values()} == {torch.float32}
    with pytest.raises(ValueError, match="precision is 'half'"):
        train(gpt2, tmp_path / "other", precision="half")
