"""Other projects' transcoders and SAEs of sublayers, against each source's definition."""

import json
import shutil
from dataclasses import replace

import numpy as np
import published_sets as sets
import pytest
import tiny
import torch
import yaml
from huggingface_hub import DryRunFileInfo
from safetensors.torch import load_file
from transcoder_oracle import TranscoderOracle

from attribution import Features, Tracer
from attribution.models import loading
from dictionaries import Dictionaries
from dictionaries.published import circuit_tracer, directory, locating
from graphs.schema.names import NodeName

pytestmark = pytest.mark.filterwarnings("ignore:on this prompt")


def load(source, setup):
    return Tracer.load(source, model=setup.model, dtype="float64", device=tiny.DEVICE)


def assert_as_defined(tracer, setup, plains):
    run = tracer.run(tiny.PROMPT)
    oracle = TranscoderOracle(setup.model, run.token_ids, plains)
    found = tiny.on_host(run.components(tiny.N_LAYERS, neurons=False))
    expected = {name: oracle.vector(name, tiny.N_LAYERS) for name in oracle.transcoded}
    features = [name for name in found if NodeName.parse(name).kind.word.endswith("_feature")]
    assert len(features) > 20 and set(features) <= expected.keys()
    torch.testing.assert_close({name: found[name] for name in expected}, expected, rtol=1e-4, atol=1e-5)
    assert tracer.verify(run.trace(max_nodes=100), ablations=0).passed


@pytest.mark.parametrize(
    ("layout", "options"),
    [
        (
            "per-layer",
            {"reads": "mlp.hook_in", "writes": "mlp.hook_out", "activation": "relu", "skip": False},
        ),
        ("per-layer", {"reads": "mlp.hook_in", "writes": "mlp.hook_out"}),
        ("per-layer", {"activation": "topk"}),
        ("cross-layer", {"reads": "ln2.hook_normalized", "activation": "relu", "skip": False}),
        ("cross-layer", {"activation": "topk"}),
        ("gemma-scope", {"reads": "ln2.hook_normalized", "skip": False}),
        ("gemma-scope-2", {"reads": "mlp.hook_in"}),
        ("gemma-scope-2-cross-layer", {"reads": "mlp.hook_in"}),
    ],
)
def test_each_of_circuit_tracers_layouts_and_hooks(setups, tmp_path, layout, options):
    plains = sets.circuit_tracer(tmp_path, layout, **options)
    assert_as_defined(load(tmp_path, setups("gemma2")), setups("gemma2"), plains)


def test_a_modules_name_settles_where_an_sae_lens_transcoder_reads(gpt2, tmp_path):
    module = "model.layers.1.pre_feedforward_layernorm.output"
    plain = sets.of_sae_lens(tmp_path, 1, "hook_resid_mid", predicts="hook_mlp_out", hf_hook_name=module)
    plain.reads = "normed"
    assert_as_defined(load(tmp_path, gpt2), gpt2, [plain])


def test_an_sae_of_z_is_given_it_without_the_value_bias_if_transformer_lens_folded_that(gpt2, tmp_path):
    folding = {"fold_ln": True, "fold_value_biases": True, "center_writing_weights": True}
    plain = sets.of_sae_lens(tmp_path, 1, "attn.hook_z", model_from_pretrained_kwargs=folding)
    plain.reads = plain.writes = "unbiased z"
    assert_as_defined(load(tmp_path, gpt2), gpt2, [plain])


def test_an_older_sparsify_transcoder_is_known_by_its_run_and_reads_less_its_decoder_bias(gpt2, tmp_path):
    plain = sets.of_sparsify(tmp_path, 1, "mlp", transcode=True, skip=True)
    (tmp_path / "layers.1.mlp" / "cfg.json").write_text(json.dumps({"k": tiny.K, "skip_connection": True}))
    (tmp_path / "config.json").write_text(json.dumps({"transcode": True}))
    assert_as_defined(load(tmp_path, gpt2), gpt2, [replace(plain, pre=lambda x: plain.pre(x - plain.bias))])


def test_a_release_that_sums_a_cross_layer_transcoders_decoders_is_refused(gpt2):
    with pytest.raises(ValueError, match="give the cross-layer transcoder itself, mntss/clt"):
        load("mntss-gemma-2-2b-2.5m-clt-as-per-layer", gpt2)


def test_sets_are_joined_and_chosen_from_and_a_graph_finds_them_again(gpt2, tmp_path):
    plains = sets.circuit_tracer(tmp_path / "mlps", "per-layer")
    plains.append(sets.of_sparsify(tmp_path / "others", 1, "self_attn"))
    sets.of_sparsify(tmp_path / "others", 1, "mlp")
    with pytest.raises(ValueError, match="both for MLP 1"):
        Dictionaries.load(f"{tmp_path}/mlps+{tmp_path}/others")
    tracer = load(f"{tmp_path}/mlps+{tmp_path}/others:*attn", gpt2)
    assert_as_defined(tracer, gpt2, plains)
    graph = tracer.trace(tiny.PROMPT, max_nodes=50)
    assert Tracer.for_graph(graph).verify(graph, ablations=0).passed
    assert Dictionaries.load(tracer.dictionaries).fingerprint == graph.provenance.dictionaries_fingerprint


def listed(filename, will_download=False):
    """What the hub's dry run gives for a file of 2 GB."""
    return DryRunFileInfo("", 2 * 10**9, filename, "", not will_download, will_download)


def test_a_set_comes_from_the_hub_by_circuit_tracers_name_for_it(gpt2, tmp_path, monkeypatch):
    plains = sets.circuit_tracer(tmp_path / "files", "gemma-scope-2")
    config = yaml.safe_load((tmp_path / "files" / "config.yaml").read_text())
    config["transcoders"] = [f"hf://lab/weights/{name}?revision=v2" for name in config["transcoders"]]
    (tmp_path / "repository" / "small").mkdir(parents=True)
    (tmp_path / "repository" / "small" / "config.yaml").write_text(yaml.safe_dump(config))
    asked = []

    def snapshot(repository, revision, allow_patterns):
        asked.append((repository, revision, "small/config.yaml" in allow_patterns))
        return str(tmp_path / "repository")

    def one_file(repository, file, revision):
        asked.append((repository, revision, True))
        return tmp_path / "files" / file

    monkeypatch.setattr(locating, "snapshot_download", snapshot)
    monkeypatch.setattr(circuit_tracer, "hf_hub_download", one_file)
    monkeypatch.setattr(locating, "hf_hub_download", lambda _, file, **named: listed(file, "0" in file))
    (plan,) = Dictionaries.plan("lab/sets/small@v1")
    assert "About 2.0 GB is still to be fetched from lab/weights, and they take up to 6.0 GB." in str(plan)
    asked.clear()
    tracer = load("lab/sets/small@v1", gpt2)
    # The configs come first, and then the rest.
    assert asked == [*[("lab/sets", "v1", True)] * 2, *[("lab/weights", "v2", True)] * tiny.N_LAYERS]
    assert tracer.dictionaries.source == "lab/sets/small@v1"
    assert_as_defined(tracer, gpt2, plains)
    with pytest.raises(FileNotFoundError, match="the hub has no dictionaries under that name"):
        Dictionaries.load("lab/sets/large")


@pytest.fixture
def gemma_scope_set(hub_cache):
    """As `mntss/gemma-scope-transcoders` is: a config that lists `.npz` files of another repository."""
    home, repository = hub_cache("lab/set"), "google/gemma-scope-2b-pt-transcoders"
    sets.circuit_tracer(home, "gemma-scope", skip=False)
    files = [entry.file for entry in directory.entries("gemma-scope-2b-pt-transcoders")[: tiny.N_LAYERS]]
    files[2] = "layer_2/width_16k/average_l0_1000/params.npz"  # which Neuronpedia does not have
    for block, file in enumerate(files):
        (hub_cache(repository) / file).parent.mkdir(parents=True)
        (home / f"params_{block}.npz").rename(hub_cache(repository) / file)
    edited(transcoders=[f"hf://{repository}/{file}" for file in files])(home)
    return home


def test_a_set_has_neuronpedias_ids_however_it_is_named(gemma_scope_set, hub_cache):
    def ids(name):
        return [member.neuronpedia_id for member in Dictionaries.load(name)._members]

    for name in ("lab/set", "lab/set@main", gemma_scope_set):
        assert ids(name) == [*(f"gemma-2-2b/{block}-gemmascope-transcoder-16k" for block in (0, 1)), None]
    qwen = "mwhanna/qwen3-4b-transcoders"
    for revision in ("main", "older"):
        sets.circuit_tracer(hub_cache(qwen, revision), "per-layer")
    assert ids(qwen) == ids(f"{qwen}@main") == [f"qwen3-4b/{block}-transcoder-hp" for block in sets.BLOCKS]
    assert not any(ids(f"{qwen}@older"))


def test_npz_files_are_held_in_the_dtype_and_counted_as_memory(gemma_scope_set, gpt2, monkeypatch):
    monkeypatch.setattr(locating, "hf_hub_download", lambda _, file, **named: listed(file))
    monkeypatch.setattr(loading, "free_bytes", lambda device: 4 * 10**9)
    for name in ("lab/set", gemma_scope_set):
        with pytest.raises(ValueError, match=r"would need about 6.0 GB of memory.*use --dtype bfloat16"):
            Tracer.load(name, model=gpt2.model)
    tracer = Tracer.load("lab/set", model=gpt2.model, dtype="bfloat16")
    first = tracer.dictionaries._members[0]
    assert first.encoders.dtype == first.decoders.dtype == torch.bfloat16
    assert tracer.dictionaries.fingerprint == Dictionaries.load("lab/set").fingerprint
    graph = tracer.trace(tiny.PROMPT, max_nodes=50)
    assert graph.provenance.dictionaries_dtype == "bfloat16"
    assert Tracer.for_graph(graph).verify(graph, ablations=0).passed


def test_weights_beside_the_config_are_planned_too(hub_cache, monkeypatch):
    sets.circuit_tracer(home := hub_cache("lab/set"), "per-layer")
    files = [listed("layer_0.safetensors", True), listed("layer_1.safetensors")]
    monkeypatch.setattr(
        locating, "snapshot_download", lambda _, dry_run=False, **named: files if dry_run else home
    )
    (plan,) = Dictionaries.plan("lab/set")
    assert "About 2.0 GB is still to be fetched from lab/set, and they take up to 4.0 GB." in str(plan)


@pytest.mark.parametrize("activation", ["jump_relu", "topk"])
def test_an_encoder_is_gone_through_once_for_any_number_of_positions(tmp_path, monkeypatch, activation):
    plain = sets.circuit_tracer(tmp_path, "per-layer", activation=activation)[0]
    x, sizes = torch.randn(200, sets.D, dtype=torch.float64), []
    monkeypatch.setattr(circuit_tracer, "ENCODED_CELLS", 3 * len(x))
    monkeypatch.setattr(circuit_tracer, "times", lambda x, w: sizes.append(w.numel()) or x @ w.to(x))
    position, feature, found = Dictionaries.load(tmp_path)._members[0].firing(x)
    assert len(sizes) > 1 and sum(sizes) == sets.WIDTH * sets.D
    expected = plain.activation(plain.pre(x))
    assert torch.equal(torch.stack([position, feature], dim=1), expected.nonzero())
    torch.testing.assert_close(found, expected[position, feature])


def test_no_graph_is_reused_after_a_change_that_the_fingerprint_misses(gpt2, tmp_path, monkeypatch):
    monkeypatch.setattr(circuit_tracer, "_HASHED_ROWS", 2)
    sets.circuit_tracer(tmp_path, "per-layer")
    before = load(tmp_path, gpt2).trace("the cat", max_nodes=20).provenance
    decoders = load_file(tmp_path / "layer_1.safetensors")["W_dec"].index_fill(0, torch.tensor(1), 0)
    with_tensors(W_dec=decoders)(tmp_path)
    after = load(tmp_path, gpt2).trace("the cat", max_nodes=20).provenance
    assert before.dictionaries_fingerprint == after.dictionaries_fingerprint
    assert before.request != after.request


def test_a_large_set_is_never_copied_into_memory(gpt2, tmp_path):
    width = 2**18
    sets.circuit_tracer(tmp_path, "cross-layer", skip=False, activation="topk")
    for block in sets.BLOCKS:
        own = {f"W_enc_{block}": torch.randn(width, sets.D), f"b_enc_{block}": torch.zeros(width)}
        sets.save(own | {f"b_dec_{block}": torch.zeros(sets.D)}, tmp_path / f"W_enc_{block}.safetensors")
        decoders = torch.randn(width, tiny.N_LAYERS - block, sets.D)
        sets.save({f"W_dec_{block}": decoders}, tmp_path / f"W_dec_{block}.safetensors")
    with torch.profiler.profile(profile_memory=True) as profile:
        graph = load(tmp_path, gpt2).trace("the cat", max_nodes=50)
    assert any(node.kind == "mlp_feature" for node in graph.nodes())
    mapped = {path.stat().st_size for path in tmp_path.iterdir()}  # the profiler counts a mapping as memory
    largest = max({event.self_cpu_memory_usage for event in profile.events()} - mapped)
    assert 0 < largest < (tmp_path / "W_dec_2.safetensors").stat().st_size / 4


def copy_of_the_mlps(folder, setup, reads):
    """Transcoders that are nearly the model's own MLPs, as they read after the norm and its gain."""
    sets.circuit_tracer(folder, "per-layer", reads=reads, activation="relu", skip=False)
    weights = load_file(setup.model / "model.safetensors")
    names = {"W_enc": "c_fc.weight", "b_enc": "c_fc.bias", "W_dec": "c_proj.weight", "b_dec": "c_proj.bias"}
    for block in sets.BLOCKS:
        own = {ours: weights[f"transformer.h.{block}.mlp.{theirs}"] for ours, theirs in names.items()}
        sets.save(own | {"W_enc": own["W_enc"].T}, folder / f"layer_{block}.safetensors")


def test_a_wrong_input_hook_is_warned_of_with_the_one_that_fits(gpt2, tmp_path):
    copy_of_the_mlps(tmp_path / "right", gpt2, "mlp.hook_in")
    copy_of_the_mlps(tmp_path / "wrong", gpt2, "hook_resid_mid")
    tracer = load(tmp_path / "right", gpt2)
    made = tracer.trace(tiny.PROMPT, max_nodes=20).provenance
    assert not made.warnings and [(row.layer, row.reads) for row in made.sublayers] == [
        (i, "normed") for i in range(3)
    ]
    oracle = TranscoderOracle(gpt2.model, tracer.run(tiny.PROMPT).token_ids, [])
    places = oracle.places(1, "mlp", oracle.stream_into(1, "mlp"))
    mlp = oracle.blocks[1].mlp
    error = oracle.centre(places["write"] - mlp.c_proj(mlp.c_fc(places["normed"]).relu()))[1:]
    variance = oracle.centre(places["write"])[1:].var(0).sum()
    assert made.sublayers[1].variance_explained == pytest.approx(
        float(1 - error.square().sum(1).mean() / variance)
    )
    with pytest.warns(UserWarning, match="may mean nothing.*before the norm.*name mlp.hook_in"):
        load(tmp_path / "wrong", gpt2).trace(tiny.PROMPT, max_nodes=20)


def test_later_sinks_are_left_out_of_a_transcoders_figures(gpt2, tmp_path):
    model = tiny.model("gpt2")
    model.transformer.wpe.weight.data[1:4] *= 300
    for part in (model, tiny.tokenizer()):
        part.save_pretrained(tmp_path / "model")
    copy_of_the_mlps(tmp_path / "set", gpt2, "mlp.hook_in")
    with pytest.warns(UserWarning, match="as long as a sink's at position 1, 2, 3"):
        graph = Tracer.load(tmp_path / "set", model=tmp_path / "model", dtype="float64").trace(tiny.PROMPT)
    oracle = TranscoderOracle(tmp_path / "model", graph.token_ids, [])
    places, mlp = oracle.places(1, "mlp", oracle.stream_into(1, "mlp")), oracle.blocks[1].mlp
    active = mlp.c_fc(places["normed"][4:]).relu()
    error = oracle.centre(places["write"][4:] - mlp.c_proj(active)).square().sum(1).mean()
    found = graph.provenance.sublayers[1]
    assert found.l0 == pytest.approx(int(active.count_nonzero()) / len(active))
    assert found.variance_explained == pytest.approx(
        float(1 - error / oracle.centre(places["write"][4:]).var(0).sum())
    )


def test_in_a_layer_norm_model_hook_normalized_is_tried_after_the_gain_too(gpt2, tmp_path):
    copy_of_the_mlps(tmp_path, gpt2, "ln2.hook_normalized")
    with pytest.warns(UserWarning, match="of the variance: they read.*name mlp.hook_in"):
        load(tmp_path, gpt2).trace(tiny.PROMPT, max_nodes=20)


def test_published_sets_are_evaluated_scanned_and_labelled(gpt2, tmp_path):
    copy_of_the_mlps(tmp_path / "set", gpt2, "mlp.hook_in")
    tracer = load(tmp_path / "set", gpt2)
    evaluation = tracer.evaluate(tokens=600, loss_tokens=200)
    assert [(row.layer, row.sublayer) for row in evaluation.layers] == [(i, "mlp") for i in range(3)]
    assert all(row.variance_explained > 0.95 and row.loss_recovered > 0.7 for row in evaluation.layers)
    with pytest.raises(ValueError, match="come without examples"):
        tracer.features.get("L1:t5")
    tracer.scan_features(tokens=600)
    (tmp_path / "labels.csv").write_text("layer,feature,label\n1,5,a label\n")
    Features.load(tmp_path / "set").import_labels(tmp_path / "labels.csv")
    found = tracer.features.get("L1:t5")
    assert found.label == "a label" and found.examples and found.promotes
    with pytest.raises(ValueError, match="write one like L5:t732"):
        tracer.features.get("L1:f5")


def edited(**changes):
    def edit(folder):
        config = yaml.safe_load((folder / "config.yaml").read_text()) | changes
        (folder / "config.yaml").write_text(
            yaml.safe_dump({k: v for k, v in config.items() if v is not None})
        )

    return edit


def with_tensors(**changes):
    def edit(folder):
        path = folder / "layer_1.safetensors"
        sets.save({name: tensor.clone() for name, tensor in load_file(path).items()} | changes, path)

    return edit


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (edited(feature_input_hook=None), "feature_input_hook: Field required"),
        (edited(feature_input_hook="hook_resid_pre"), "from hook_resid_pre to hook_mlp_out"),
        (edited(activation="topk"), "add k"),
        (edited(activation=None, k=4), "has a k and no activation"),
        (edited(activation="groupmax"), "has the activation groupmax"),
        (edited(model_kind="cross_layer_transcoder"), "has no W_enc_0.safetensors"),
        (edited(transcoders=[]), "lists no transcoders"),
        (lambda folder: (folder / "config.yaml").write_text("a: ["), "not valid YAML"),
        (lambda folder: (folder / "layer_1.safetensors").unlink(), "has no layer_1.safetensors"),
        (
            lambda folder: (folder / "layer_1.safetensors").write_bytes(b"cut"),
            "cannot be read as a transcoder",
        ),
        (
            lambda folder: shutil.copy(folder / "layer_1.safetensors", folder / "layer_3.safetensors"),
            "4 blocks or",
        ),
        (with_tensors(W_enc=torch.zeros(sets.D, sets.WIDTH)), "its encoder has the shape.*its transpose"),
        (with_tensors(b_enc=torch.full([sets.WIDTH], np.nan)), "NaN or infinite"),
        (lambda folder: sets.of_sae_lens(folder, 1, "attn.hook_z", hook_head_index=2), "one head alone"),
    ],
)
def test_a_set_that_cannot_be_used_is_refused(gpt2, tmp_path, damage, message):
    sets.circuit_tracer(tmp_path, "per-layer")
    damage(tmp_path)
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        load(tmp_path, gpt2)


def test_dictionaries_of_sublayers_do_not_mix_with_those_of_the_stream(gpt2, tmp_path):
    sets.circuit_tracer(tmp_path, "per-layer")
    with pytest.raises(ValueError, match="A graph has one or the other"):
        Dictionaries.load(f"{tmp_path}+{gpt2.dictionaries / 'layer_1'}")
    with pytest.raises(ValueError, match="token features describe the residual stream"):
        Tracer.load(tmp_path, model=gpt2.model, token_features=True)
