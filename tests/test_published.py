"""SAEs that stock sae_lens wrote, with the metadata of published ones."""

import json
from collections import defaultdict

import pytest
import sae_lens
import tiny
import torch
from oracle import Oracle, StockSaes, position_of
from sae_lens import SAE
from sae_lens.loading import pretrained_sae_loaders
from sae_lens.saes.sae import SAEMetadata
from sae_lens.training.activation_scaler import ActivationScaler
from safetensors.torch import save_file

import graphs
from attribution import Features, Tracer
from dictionaries import Dictionaries

pytestmark = pytest.mark.filterwarnings("ignore:on this prompt", r"ignore:\s*This SAE has non-empty")

CENTRED = {"model_from_pretrained_kwargs": {"center_writing_weights": True}}
ARCHITECTURES = {
    "standard": {},
    "gated": {},
    "jumprelu": {"apply_b_dec_to_input": False},
    "topk": {"k": 3, "rescale_acts_by_decoder_norm": True},
    "topk layer_norm": {"k": 3, "normalize_activations": "layer_norm"},
    "standard constant_norm": {"normalize_activations": "constant_norm_rescale"},
    "abstopk": {"k": 3},
    "matching_pursuit": {"max_iterations": 3, "apply_b_dec_to_input": False},
}


def stock(model, hook, architecture="topk", seed=0, options=None, **metadata):
    metadata = SAEMetadata(model_name=model and str(model), hook_name=hook, **metadata).to_dict()
    config = {
        "architecture": architecture.split()[0],
        "d_in": tiny.D_MODEL,
        "d_sae": 12,
        "metadata": metadata,
    }
    sae = SAE.from_dict({**config, **ARCHITECTURES.get(architecture, {}), **(options or {})}).requires_grad_(
        False
    )
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in sae.named_parameters():
        parameter.normal_(std=0.2, generator=generator)
        if name == "threshold":
            parameter.abs_()
    return sae


def components(tracer, layers=range(tiny.N_LAYERS + 1)):
    run = tracer.run(tiny.PROMPT)
    return {layer: tiny.on_host(run.components(layer)) for layer in layers}


def oracle_for(setup, saes, centred):
    return Oracle(
        setup.model, StockSaes({i: sae.double() for i, sae in saes.items()}, centred), setup.graph.token_ids
    )


@pytest.mark.parametrize(("family", "centred"), [("gpt2", True), ("gpt2", False), ("llama", True)])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.sampled(12)
def test_any_linear_decoder_in_its_own_convention(setups, tmp_path, architecture, family, centred):
    """Layer 2 has no SAE. Llama has RMSNorm, which TransformerLens never centres."""
    setup, hooks = setups(family), {1: "blocks.1.hook_resid_pre", 3: "blocks.2.hook_resid_post"}
    saes = {
        i: stock(setup.model, hook, architecture, i, **(CENTRED if centred else {}))
        for i, hook in hooks.items()
    }
    for layer, sae in saes.items():
        sae.save_model(tmp_path / "any" / f"name {-layer}")
    tracer = Tracer.load(tmp_path, dtype="float64")
    oracle = oracle_for(setup, saes, centred and family == "gpt2")
    torch.testing.assert_close(components(tracer), oracle.by_layer)

    if architecture == "matching_pursuit":
        with pytest.raises(ValueError, match="no linear encoder"):
            tracer.trace(tiny.PROMPT, reading="encoder")
        return
    graph, totals = tracer.trace(tiny.PROMPT, max_nodes=None, reading="encoder"), defaultdict(float)
    for edge in graph.edges():
        totals[edge.target] += edge.weight
    features = [node for node in graph.nodes() if node.kind == "feature"]
    assert {node.layer for node in features} == {1, 3}
    for node in features:
        active = oracle.dictionaries.activations(node.layer, oracle.clean.stream[node.layer][node.position])
        expected = pytest.approx(float(active[int(node.name.split(":f")[1].split("@")[0])]))
        assert node.activation == expected and totals[node.name] + node.constant == expected


def test_one_sae_is_enough_for_its_layers_terms_and_steering(gpt2, tmp_path):
    sae = stock(gpt2.model, "blocks.0.hook_resid_post", "topk layer_norm")
    before = {name: weight.clone() for name, weight in sae.state_dict().items()}
    tracer = Tracer.load(sae, dtype="float64")
    tracer.trace(tiny.PROMPT).save(tmp_path / "g.h5")
    graph = graphs.load(tmp_path / "g.h5")
    assert graph.provenance.undecomposed == [2, 3]
    assert graph.provenance.variance_explained[1:] == [None, None]
    assert graph.node("L2:error@8").label == "the whole residual: no dictionary"
    for layer, kinds in ((1, {"feature", "error", "bias"}), (2, {"error", "bias"})):
        matrix = tracer.qk(graph, f"{layer}.1", 8, 3)
        assert {component.kind for component in matrix.keys} == kinds
        assert matrix.values.sum() == pytest.approx(float(gpt2.oracle.clean.scores[layer][1, 8, 3]))
    term = next(t for t in tracer.qk(graph, "1.1", 8, 3).terms(marginal="key") if t.key.kind == "feature")
    with pytest.raises(ValueError, match="SAE objects: pass them again"):
        Tracer.for_graph(graph)
    again = Tracer.for_graph(graph, dictionaries=[sae])
    for change in again.steer(graph, term.key.name, side="key", heads="1.1", scales=[0]).runs[0].attention:
        marginal = next(
            t.value
            for t in tracer.qk(graph, "1.1", change.query, 3).terms(marginal="key")
            if t.key == term.key
        )
        assert change.score_after - change.score_before == pytest.approx(-marginal)
    assert (
        len(set(again.steer(graph, "L2:error@3", side="key", heads="2.1", scales=[0]).runs[0].controls)) == 8
    )
    torch.testing.assert_close(sae.state_dict(), before, rtol=0, atol=0)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Stands in for Hugging Face under sae_lens's own loader, with the files that gpt2-small-res-jb has."""

    def download(repo_id, filename, **_):
        assert repo_id == "jbloom/GPT2-Small-SAEs-Reformatted"
        if filename.endswith("sparsity.safetensors"):
            raise pretrained_sae_loaders.EntryNotFoundError("none")
        folder = tmp_path / "hub" / (hook := filename.split("/")[0])
        sae = stock(None, hook, "standard", seed=int(hook.split(".")[1]))
        sae.save_model(folder)
        old_style = {
            "model_name": "gpt2-small",
            "hook_point": hook,
            "context_size": 128,
            "d_in": 32,
            "d_sae": 12,
        }
        (folder / "cfg.json").write_text(json.dumps(old_style))
        return str(tmp_path / "hub" / filename)

    monkeypatch.setattr(pretrained_sae_loaders, "hf_hub_download", download)


def test_a_release_by_name_is_centred_as_its_listing_says(gpt2, hub):
    whole = Dictionaries.load("gpt2-small-res-jb")
    assert (whole.model_name, whole.layers) == ("gpt2", list(range(1, 13)))
    name = "gpt2-small-res-jb:blocks.[01].*,blocks.2.hook_resid_pre"
    with pytest.warns(UserWarning, match="is for gpt2, and has no fingerprint"):
        tracer = Tracer.load(name, model=gpt2.model, dtype="float64")
        graph = tracer.trace(tiny.PROMPT)
        assert Tracer.for_graph(graph).dictionaries.source == name
    saes = {layer: stock(None, "", "standard", seed=layer) for layer in (1, 2)}
    torch.testing.assert_close(components(tracer), oracle_for(gpt2, saes, centred=True).by_layer)
    assert any("variance explained is far" in message for message in graph.provenance.warnings)
    with pytest.raises(ValueError, match=r"up to layer 12, and .* up to layer 3"):
        Tracer.load("gpt2-small-res-jb", model=gpt2.model)
    with pytest.raises(ValueError, match="has an id like layer_5"):
        Dictionaries.load("gpt2-small-res-jb:layer_5")
    with pytest.raises(FileNotFoundError, match="such as gpt2-small-res-jb"):
        Dictionaries.load("gpt2-small-res-bj")


def test_a_release_that_cannot_be_fetched_says_what_to_do(monkeypatch):
    def offline(*arguments, **options):
        raise OSError("no route")

    monkeypatch.setattr(pretrained_sae_loaders, "hf_hub_download", offline)
    with pytest.raises(ValueError, match=r"can reach jbloom/GPT2-Small-SAEs-Reformatted.*no route"):
        Dictionaries.load("gpt2-small-res-jb")


def write_sparsify(folder, sae, model, **config):
    folder.mkdir(parents=True)
    weights = {"encoder.weight": sae.W_enc.T.contiguous(), "encoder.bias": sae.b_enc}
    save_file({**weights, "W_dec": sae.W_dec, "b_dec": sae.b_dec}, folder / "sae.safetensors")
    (folder / "cfg.json").write_text(
        json.dumps({"d_in": 32, "num_latents": 12, "k": 3, "normalize_decoder": True, **config})
    )
    (folder.parent / "config.json").write_text(json.dumps({"model": str(model), "ctx_len": 2048}))


def test_sparsify_saes_read_a_blocks_raw_output_less_the_decoder_bias(gpt2, tmp_path):
    saes = {
        layer: stock(None, "", seed=layer, options={"rescale_acts_by_decoder_norm": False})
        for layer in (1, 3)
    }
    write_sparsify(tmp_path / "h.0", saes[1], gpt2.model)
    write_sparsify(tmp_path / "layers.2", saes[3], gpt2.model)
    found = components(Tracer.load(tmp_path, dtype="float64"))
    torch.testing.assert_close(found, oracle_for(gpt2, saes, centred=False).by_layer)


@pytest.mark.parametrize(
    ("name", "config", "message"),
    [
        ("layers.1.mlp.act", {}, "which qktrace cannot use"),
        ("layers.1", {"transcode": True}, "which qktrace cannot use"),
        ("layers.1", {"skip_connection": True}, "an SAE with skip_connection"),
    ],
)
def test_other_sparsify_coders_are_refused(gpt2, tmp_path, name, config, message):
    write_sparsify(tmp_path / name, stock(None, ""), gpt2.model, **config)
    with pytest.raises(ValueError, match=message):
        Dictionaries.load(tmp_path)


def test_a_checkpoints_scale_is_applied_and_a_missing_one_warned_of(gpt2, tmp_path):
    sae = stock(gpt2.model, "h.0", "jumprelu", options={"normalize_activations": "expected_average_only_in"})
    sae.save_model(tmp_path)
    with pytest.warns(UserWarning, match="comes without the scale"):
        Dictionaries.load(tmp_path)
    ActivationScaler(0.3).save(str(tmp_path / "activation_scaler.json"))
    x = gpt2.oracle.clean.stream[1][4].float()
    error = components(Tracer.load(tmp_path), [1])[1]["L1:error@4"]
    torch.testing.assert_close(error, gpt2.oracle.centre(x - sae(0.3 * x) / 0.3), atol=1e-4, rtol=1e-4)


def test_an_sae_in_training_is_used_as_sae_lens_would_save_it(gpt2, tmp_path):
    metadata = SAEMetadata(model_name=str(gpt2.model), hook_name="blocks.2.hook_resid_pre")
    sae = sae_lens.BatchTopKTrainingSAE(sae_lens.BatchTopKTrainingSAEConfig(32, 12, k=3, metadata=metadata))
    sae.topk_threshold += 0.01
    from_object = Tracer.load({"any": sae})
    sae.save_inference_model(tmp_path / "final")
    sae.save_model(tmp_path / "checkpoint")
    for source in (tmp_path / "final", tmp_path / "checkpoint", from_object.dictionaries):
        torch.testing.assert_close(components(from_object), components(Tracer.load(source)))


def test_one_layer_of_our_own_folder_keeps_its_centring_and_its_models_fingerprint(gpt2, setups):
    alone = Tracer.load(gpt2.dictionaries / "layer_2", dtype="float64")
    torch.testing.assert_close(components(alone, [2])[2], gpt2.oracle.by_layer[2])
    with pytest.raises(ValueError, match="use the same weights"):
        Tracer.load(gpt2.dictionaries / "layer_2", model=setups("llama").model)
    with pytest.raises(ValueError, match="give their own folder"):
        Tracer.load(gpt2.dictionaries.parent)
    assert Tracer.load(gpt2.tracer.dictionaries).dictionaries.manifest == gpt2.tracer.dictionaries.manifest


def test_published_saes_are_evaluated_scanned_and_labelled(gpt2, tmp_path):
    stock(gpt2.model, "blocks.1.hook_resid_pre", context_size=16).save_model(tmp_path)
    files, tracer = sorted(tmp_path.iterdir()), Tracer.load(tmp_path)
    found = tracer.evaluate(tokens=300)
    assert (found.text, found.tokens, [row.layer for row in found.layers]) == (
        "the model's own samples",
        300,
        [1],
    )
    node = next(
        n for n in tracer.trace(tiny.PROMPT).nodes() if n.kind == "feature" and position_of(n.name) == 8
    )
    assert node.label == "feature"
    with pytest.raises(ValueError, match="--scan"):
        tracer.features.get(node.name)
    tracer.scan_features(tokens=600)
    feature = Features.load(tmp_path).get(node.name)
    assert feature.examples and feature == Tracer.load(tmp_path).trace(tiny.PROMPT).feature(node.name)
    Features.load(tmp_path).set_labels({node.name: "mine"})
    assert tracer.trace(tiny.PROMPT).node(node.name).label == "mine"
    assert sorted(tmp_path.iterdir()) == files


@pytest.mark.parametrize(
    ("saes", "message"),
    [
        (lambda m: [stock(m, "blocks.1.mlp.hook_post")], "which qktrace cannot use"),
        (lambda m: [stock(m, "blocks.1.hook_resid_mid")], "which qktrace cannot use"),
        (lambda m: [stock(m, None)], "does not say where it reads"),
        (lambda m: [stock(m, "blocks.0.hook_resid_pre")], "no SAE past the embeddings"),
        (
            lambda m: [stock(m, "blocks.1.hook_resid_post"), stock(m, "blocks.2.hook_resid_pre")],
            "both for layer 2",
        ),
        (lambda m: [stock(m, "h.0"), stock("other", "h.1")], "two models"),
        (lambda m: [stock(None, "h.0")], "no model is named"),
        (lambda m: [stock(m, "h.0", options={"d_in": 8})], "SAEs of size 8"),
        (
            lambda m: [stock(m, "h.0", "transcoder", options={"d_out": 32, "apply_b_dec_to_input": False})],
            "which qktrace cannot use",
        ),
        (
            lambda m: [stock(m, "h.0", "temporal", options={"n_heads": 1, "bottleneck_factor": 2})],
            "linear decoder",
        ),
        (lambda m: [torch.nn.Linear(2, 2)], "a Linear is not a sae_lens SAE"),
    ],
)
def test_what_cannot_be_used_is_refused(gpt2, saes, message):
    with pytest.raises(ValueError, match=message):
        Tracer.load(saes(gpt2.model))
