"""Opening a dictionary folder, and refusing the wrong one."""

import json
import shutil

import pytest
import tiny
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from attribution import Features, Tracer
from dictionaries import Dictionaries


@pytest.fixture
def folder(gpt2, tmp_path):
    return shutil.copytree(gpt2.dictionaries, tmp_path / "dicts")


def use(folder):
    tracer = Tracer.load(folder)
    return tracer.trace(tiny.PROMPT), tracer.evaluate()


def rewrite(folder, change):
    manifest = json.loads((folder / "manifest.json").read_text())
    change(manifest)
    (folder / "manifest.json").write_text(json.dumps(manifest))


def test_another_model_is_refused_by_fingerprint(gpt2):
    with pytest.raises(ValueError, match=r"was trained on .*, and this model has other weights"):
        Tracer.load(gpt2.dictionaries, model=tiny.model("gpt2", seed=1), tokenizer=tiny.tokenizer())


def test_the_same_weights_under_another_config_do_not_pass_for_a_graphs_model(gpt2):
    model = AutoModelForCausalLM.from_pretrained(gpt2.model, scale_attn_weights=False)
    with pytest.raises(ValueError, match="other attention scales"):
        Tracer.for_graph(gpt2.graph, model=model).steer(gpt2.graph, "L1:error@3", side="residual")


def test_an_sae_for_another_layer_is_refused(folder):
    shutil.copytree(folder / "layer_1", folder / "layer_2", dirs_exist_ok=True)
    with pytest.raises(ValueError, match=r"blocks.1.hook_resid_pre, and layer 2 is blocks.2.hook_resid_pre"):
        Dictionaries.load(folder)


def test_changed_weights_are_refused(folder):
    path = folder / "layer_2" / "sae_weights.safetensors"
    path.write_bytes(path.read_bytes()[:-4] + bytes(4))
    with pytest.raises(ValueError, match="not the ones that its manifest describes"):
        Dictionaries.load(folder)


@pytest.mark.parametrize(
    "name",
    [
        "manifest.json",
        "layer_1/cfg.json",
        "layer_2/sae_weights.safetensors",
        "features/layer_3.safetensors",
        "features/vocabulary.safetensors",
        "text.safetensors",
    ],
)
def test_a_truncated_or_missing_file_is_named(folder, name):
    (folder / name).write_bytes((folder / name).read_bytes()[:100])
    with pytest.raises(ValueError, match=name.split("/")[0]):
        use(folder)
    (folder / name).unlink()
    with pytest.raises((ValueError, FileNotFoundError), match=name.split("/")[0]):
        use(folder)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 5}, "format version 5.*upgrade"),
        ({"kind": "lorsa"}, "kind lorsa.*upgrade"),
        ({"format": "other"}, "not a qktrace manifest"),
        ({"settings": {}}, "damaged .settings.architecture"),
        ({"quality": []}, "one row a layer"),
    ],
)
def test_a_bad_manifest(folder, change, message):
    rewrite(folder, lambda manifest: manifest.update(change))
    with pytest.raises(ValueError, match=message):
        Dictionaries.load(folder)


@pytest.mark.parametrize("where", ["manifest", "config"])
def test_absurd_sizes_are_refused_before_anything_is_allocated(folder, where):
    if where == "manifest":
        rewrite(folder, lambda manifest: manifest["settings"].update(width=10**12))
        with pytest.raises(ValueError, match="for other dictionaries"):
            Features.load(folder).search()
    else:
        path = folder / "layer_1" / "cfg.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | {"d_sae": 10**12}))
    with pytest.raises(ValueError, match="declares"):
        Dictionaries.load(folder)


@pytest.mark.parametrize("name", ["layer_2", "features/layer_1.safetensors", "labels.json"])
def test_a_link_out_of_the_folder_is_refused(folder, tmp_path, name):
    (folder / "labels.json").write_text("{}")
    (folder / name).symlink_to((folder / name).rename(tmp_path / "elsewhere"))
    for opened in (Dictionaries, Features):
        with pytest.raises(ValueError, match="links outside its folder"):
            opened.load(folder)


def test_nan_weights_are_named(folder):
    weights = load_file(path := folder / "layer_2" / "sae_weights.safetensors")
    save_file(weights | {"b_dec": weights["b_dec"] * float("nan")}, path)
    with pytest.raises(ValueError, match="layer_2 has NaN"):
        Dictionaries.load(folder)


def test_a_prompt_longer_than_the_training_context_warns_with_both_lengths(gpt2):
    with pytest.warns(UserWarning, match="has 21 tokens.*contexts of 16") as caught:
        graph = gpt2.tracer.trace([5, 6] * 10)
    assert graph.provenance.warnings == [str(warning.message) for warning in caught]
    assert gpt2.graph.provenance.warnings == []


@pytest.mark.parametrize(
    ("quality", "message"),
    [({"variance_explained": 0.99}, "variance explained"), ({"l0": 20}, "active features")],
)
def test_a_prompt_unlike_the_held_out_text_warns(folder, quality, message):
    rewrite(folder, lambda manifest: manifest["quality"][1].update(quality))
    with pytest.warns(UserWarning, match=f"{message} is far from .* in layer 2"):
        Tracer.load(folder).trace(tiny.PROMPT)


def test_a_graph_finds_its_dictionaries_and_refuses_others(gpt2, setups, folder):
    graph = Tracer.load(folder).trace(tiny.PROMPT)
    assert Tracer.for_graph(graph).dictionaries.source == str(folder)
    moved = folder.rename(folder.with_name("moved"))
    with pytest.raises(FileNotFoundError, match="no longer at"):
        Tracer.for_graph(graph)
    assert Tracer.for_graph(graph, dictionaries=moved).dictionaries.source == str(moved)
    with pytest.raises(ValueError, match="so the components are others"):
        setups("llama").tracer.qk(graph, "1.1", 3, 2)
