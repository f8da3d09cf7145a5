"""The model that is traced is the model that was given."""

import base64
import json
import shutil
from collections import defaultdict
from contextlib import ExitStack
from dataclasses import replace
from functools import partial, wraps

import patching
import pytest
import tiny
import torch
from click.testing import CliRunner
from comparing import assert_identical
from torch import nn
from transformers import AttentionInterface, AutoModelForCausalLM, GPT2Config
from transformers.convert_slow_tokenizer import bytes_to_unicode
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.models.llama import modeling_llama

import graphs
from attribution import Circuits, Features, Tracer, train
from attribution.cli import main
from attribution.cli.live import LiveEngine
from attribution.models.fingerprint import weight_hashes
from attribution.models.loading import load_model
from dictionaries.features.store import data_folder
from dictionaries.storage.manifest import same_weights
from graphs.graph import data_of

TOKENIZER = tiny.tokenizer()


def tracer_of(model, dictionaries=None, **options):
    return Tracer.load(dictionaries, model=model, tokenizer=TOKENIZER, **options)


@torch.no_grad()
def assert_is_of(graph, model):
    chances = model(torch.tensor([graph.token_ids])).logits[0, -1].softmax(-1)
    for prediction in graph.predictions:
        assert prediction.probability == pytest.approx(float(chances[prediction.token_id]), rel=1e-3)


def saved(model, folder):
    model.save_pretrained(folder)
    TOKENIZER.save_pretrained(folder)
    return folder


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """A model with rows that the first release's fingerprint passes over, its dictionaries, and an edit."""
    folder = tmp_path_factory.mktemp("wide")
    torch.manual_seed(0)
    config = GPT2Config(vocab_size=600, n_embd=16, n_layer=1, n_head=2, n_positions=32, bos_token_id=0)
    model = AutoModelForCausalLM.from_config(config).eval()
    train(saved(model, folder / "base"), folder / "dicts", **tiny.TRAINING)
    model.transformer.wte.weight.data[5] += torch.randn(16)
    saved(model, folder / "edited")
    assert len({load_model(folder / name).sampled_fingerprints for name in ("base", "edited")}) == 1
    return folder


@pytest.mark.parametrize("family", ["gpt2", "neox", "qwen3", "gemma3", "phi3", "attention-only"])
@pytest.mark.sampled(2)
def test_a_change_to_any_weight_is_refused_by_what_knew_the_model_and_honoured_by_a_new_load(family):
    model = tiny.model(family)
    tracer = tracer_of(model)
    graph = tracer.trace(tiny.PROMPT, max_nodes=15)
    generator = torch.Generator().manual_seed(0)
    for name, weight in model.named_parameters():
        row = int(torch.randint(len(weight), (), generator=generator))
        before = weight.data[row].clone()
        weight.data[row] = torch.nextafter(before, before + 1)
        with pytest.raises(ValueError, match=rf"changed since it was loaded \({name}"):
            tracer.run(tiny.PROMPT)
        with pytest.raises(ValueError, match="other weights"):
            Tracer.for_graph(graph, model=model, tokenizer=TOKENIZER)
        weight.data[row] = before
    assert tracer.verify(graph, ablations=0).passed
    model.get_input_embeddings().weight.data[graph.token_ids[-1]] *= -1
    assert_is_of(tracer_of(model).trace(tiny.PROMPT, max_nodes=15), model)


def test_every_row_of_every_weight_is_in_a_models_identity():
    model = tiny.lasting_model()
    tracer = tracer_of(model)
    loaded = load_model(model, tokenizer=TOKENIZER)
    original = loaded.weights
    for weight in model.parameters():
        for row in weight.data:
            row.neg_()
            assert not same_weights(weight_hashes(loaded.transformer).by_precision, original)
            with pytest.raises(ValueError, match="changed since it was loaded"):
                tracer.run([5])
            row.neg_()


@pytest.mark.parametrize("family", ["gpt2", "olmo2", "attention-only"])
@pytest.mark.parametrize("kind", ["forward_hook", "forward_pre_hook"])
def test_a_hook_that_changes_any_module_is_refused_before_loading_and_after(family, kind):
    """Its change is so small that no comparison of logits could find it."""
    model = tiny.model(family)
    tracer = tracer_of(model)
    called = []
    with ExitStack() as hooks:
        for name, module in model.named_modules():
            hooks.enter_context(module.register_forward_hook(lambda *_, name=name: called.append(name)))
        model(torch.arange(5)[None])
    for name in set(called):
        with getattr(model.get_submodule(name), f"register_{kind}")(lambda *given: torch.zeros(1)):
            with pytest.raises(ValueError, match=f"{name or 'the model'} has a hook"):
                tracer.trace(tiny.PROMPT)
            with pytest.raises(ValueError, match="has a hook"):
                tracer_of(model)
    assert_is_of(tracer.trace(tiny.PROMPT, max_nodes=15), model)


def steers_late(module, inputs, output):
    output[:, 1000:] += 1


def steers_through_data(module, inputs, output):
    output.data[0, 3, 0] += 1e-6


@pytest.mark.parametrize(
    "hook", [steers_late, steers_through_data, lambda *given: given[2].clone(), lambda *_: 1 / 0]
)
def test_a_hook_that_may_change_activations_is_refused(hook):
    model = tiny.model("gpt2")
    model.transformer.h[1].mlp.register_forward_hook(hook)
    with pytest.raises(ValueError, match=r"transformer.h.1.mlp has a hook that"):
        tracer_of(model)


RECORDED = {}


class Recorder:
    def __init__(self):
        self.seen = []
        self.total = torch.zeros(())

    def record(self, module, inputs, output):
        self.seen.append(output)
        self.total += output.detach().sum()
        return output


def test_hooks_that_only_record_are_allowed_and_their_records_stay_the_users():
    model = tiny.model("gpt2")
    recorder, inputs, by_name = Recorder(), [], defaultdict(list)
    block = model.transformer.h[1]
    block.mlp.register_forward_hook(recorder.record)
    block.mlp.register_forward_hook(lambda module, given, output: RECORDED.update(mlp=output))
    block.attn.register_forward_hook(
        partial(lambda store, _, given, out: store["attn"].append(out[0]), by_name)
    )
    block.register_forward_pre_hook(lambda module, given, named: inputs.append(given), with_kwargs=True)
    block.mlp.register_full_backward_hook(lambda *given: inputs.append(given))
    with torch.no_grad():
        model(torch.arange(5)[None])
    total = recorder.total.clone()
    tracer = tracer_of(model)
    graph = tracer.trace(tiny.PROMPT, max_nodes=15)
    assert tracer.verify(graph, ablations=0).passed
    assert (len(recorder.seen), len(inputs), len(by_name["attn"])) == (1, 1, 1)
    assert RECORDED["mlp"] is recorder.seen[0] and recorder.total == total
    assert_is_of(graph, model)


def test_the_trial_of_a_hook_leaves_what_it_refers_to_as_it_was(tmp_path):
    model = tiny.model("gpt2")
    model.acts, pair = [], ([], [])
    with (tmp_path / "log").open("w") as log:

        def once(module, given, output):
            output.retain_grad()
            model.acts.append(output)
            pair[0].append(output)
            log.write("called")
            handle.remove()

        handle = model.transformer.h[1].mlp.register_forward_hook(once)
        tracer_of(model)
        assert (model.acts, pair) == ([], ([], []))
        model(torch.arange(5)[None])
    assert len(model.acts) == len(pair[0]) == 1


class LowRank(nn.Module):
    """As peft wraps a layer: the base's weight is still there to be read."""

    def __init__(self, base):
        super().__init__()
        self.base_layer = base
        self.lora_A = nn.Linear(base.in_features, base.out_features)
        self.weight = base.weight
        self.bias = base.bias

    def forward(self, x):
        return self.base_layer(x) + 1e-4 * self.lora_A(x)


def own_attention(model):
    AttentionInterface.register("mine", lambda *given, **named: sdpa_attention_forward(*given, **named))
    model.config._attn_implementation = "mine"


CHANGES = {
    "merge any adapter": lambda m: setattr(a := m.model.layers[1].self_attn, "q_proj", LowRank(a.q_proj)),
    "Identity in place of": lambda m: setattr(m.model.layers[0], "mlp", nn.Identity()),
    "forward of its own": lambda m: setattr(m.model.layers[2].mlp, "forward", lambda x: x),
    "attention function 'mine'": own_attention,
    "is_causal": lambda m: setattr(m.model.layers[0].self_attn, "is_causal", False),
}


@pytest.mark.parametrize("message", CHANGES)
def test_a_replaced_part_is_refused_before_loading_and_after(message):
    model = tiny.model("llama")
    tracer = tracer_of(model)
    CHANGES[message](model)
    with pytest.raises(ValueError, match=message):
        tracer_of(model)
    with pytest.raises(ValueError, match=f"{message}|changed since"):
        tracer.trace(tiny.PROMPT)


@pytest.mark.parametrize(
    ("owner", "name"), [(modeling_llama, "apply_rotary_pos_emb"), (modeling_llama.LlamaMLP, "forward")]
)
def test_a_patch_of_transformers_is_refused_even_under_its_own_name(owner, name, monkeypatch):
    tracer = tracer_of(tiny.model("llama"))
    real = getattr(owner, name)
    monkeypatch.setattr(owner, name, torch.no_grad()(wraps(real)(lambda *given: real(*given))))
    with pytest.raises(ValueError, match=r"not transformers' own|forward of its own"):
        tracer.trace(tiny.PROMPT)


def test_every_way_in_notices_an_optimiser_step_and_a_changed_setting():
    model = tiny.model("gpt2")
    tracer = tracer_of(model)
    circuits = Circuits.load(model, tokenizer=TOKENIZER)
    graph = tracer.trace(tiny.PROMPT, max_nodes=15)
    run = tracer.run(graph)
    model.transformer.h[1].attn.scaling *= 2
    with pytest.raises(ValueError, match=r"h.1.attn.scaling"):
        tracer.trace(tiny.PROMPT)
    model.transformer.h[1].attn.scaling /= 2
    model(torch.tensor([graph.token_ids])).logits.square().sum().backward()
    torch.optim.Adam(model.parameters(), lr=1e-6, fused=True).step()
    for call in (
        lambda: tracer.trace(tiny.PROMPT),
        lambda: tracer.steer(graph, "1.1"),
        lambda: tracer.verify(graph),
        lambda: tracer.features.get("L1:n3"),
        lambda: run.qk("1.1", 4, 2),
        run.trace,
        circuits.heads,
    ):
        with pytest.raises(ValueError, match="changed since it was loaded"):
            call()


def test_ordinary_use_of_a_model_is_no_change_and_a_compiled_one_is_traced():
    model = tiny.model("phi3")
    tracer = tracer_of(model)
    graph = tracer.trace(tiny.PROMPT, max_nodes=15)
    model(torch.arange(30)[None], output_hidden_states=True)  # it leaves hooks, and the long rotation
    model.train().config.use_cache = False
    assert_identical(tracer.trace(tiny.PROMPT, max_nodes=15), graph)
    model.model.layers[0] = torch.compile(model.model.layers[0], backend="eager")
    model.forward = torch.compile(model.forward, backend="eager")
    compiled = tracer_of(torch.compile(model, backend="eager"))
    assert_identical(compiled.trace(tiny.PROMPT, max_nodes=15), graph)
    assert compiled.verify(graph, ablations=0).passed


def test_a_swapped_activation_and_a_dropped_block_are_honoured():
    model = tiny.model("gpt2")
    model.transformer.h[0].mlp.act = nn.ReLU()
    del model.transformer.h[2]
    assert_is_of(tracer_of(model).trace(tiny.PROMPT, max_nodes=15), model)


def test_a_cast_is_the_same_model_but_two_different_casts_are_not():
    def hashes(*dtypes):
        model = tiny.model("llama")
        for dtype in dtypes:
            model.to(dtype)
        return load_model(model, tokenizer=TOKENIZER).weights

    brain, half = torch.bfloat16, torch.float16
    for cast in ([torch.float64], [brain], [half], [brain, torch.float32]):
        assert same_weights(hashes(), hashes(*cast))
    assert same_weights(hashes(brain), hashes(brain, half))
    assert not same_weights(hashes(brain), hashes(half))


def test_a_fine_tuned_model_needs_an_explicit_choice_which_the_graph_records(wide, tmp_path):
    command = ["trace", "--token-ids", "7,5", "--dictionaries", wide / "dicts", "--model", wide / "edited"]
    command = [*map(str, command), "--out", str(tmp_path / "g.h5")]
    assert "--allow-other-weights" in CliRunner().invoke(main, command).output
    assert "has other weights" in CliRunner().invoke(main, [*command, "--allow-other-weights"]).output
    graph = graphs.load(tmp_path / "g.h5")
    assert graph.provenance.other_weights
    assert_is_of(graph, AutoModelForCausalLM.from_pretrained(wide / "edited"))
    assert Tracer.for_graph(graph).verify(graph, ablations=0).passed
    base = Tracer.load(wide / "dicts", allow_other_weights=True)
    assert not base.trace([7, 5]).provenance.other_weights
    with pytest.raises(ValueError, match="other weights"):
        base.steer(graph, "0.1")


def test_a_graph_of_another_model_is_never_reused(wide, tmp_path):
    Tracer.load(model=wide / "base").trace_prompts([[7, 5]], tmp_path)
    (result,) = Tracer.load(model=wide / "edited").trace_prompts([[7, 5]], tmp_path)
    assert result.status == "failed" and "--overwrite" in result.error


def test_a_graph_of_another_config_is_never_reused(tmp_path):
    model = tiny.model("gpt2")
    tracer_of(model).trace_prompts([tiny.PROMPT], tmp_path, max_nodes=15)
    model.transformer.h[0].attn.scaling *= 5
    (result,) = tracer_of(model).trace_prompts([tiny.PROMPT], tmp_path, max_nodes=15)
    assert result.status == "failed" and "another prompt, target, model" in result.error


def test_a_task_of_a_config_that_hardly_shows_is_run_again(tmp_path):
    model = tiny.model("gpt2")
    rows = patching.rows(4)
    first = tracer_of(model).task(rows, tmp_path / "task.h5", leading=0)
    assert tracer_of(model).task(rows, tmp_path / "task.h5", leading=0).request == first.request
    model.transformer.h[0].attn.scaling *= 1.001
    assert tracer_of(model).task(rows, tmp_path / "task.h5", leading=0).metric.prompt != first.metric.prompt


@pytest.mark.parametrize(
    ("family", "change", "named"),
    [
        ("gpt2", {"layer_norm_epsilon": 1.1e-5}, "norms"),
        ("gpt2", {"activation_function": "gelu"}, "activation functions"),
        ("gpt2", {"scale_attn_weights": False}, "attention scales"),
        ("neox", {"use_parallel_residual": False}, "layouts of blocks"),
        ("llama", {"rope_parameters": {"rope_type": "default", "rope_theta": 10001}}, "rotary embeddings"),
        ("mistral", {"sliding_window": 30}, "attention windows"),
        ("gemma2", {"final_logit_softcapping": 31.0}, "soft caps"),
        ("gptj", {"rotary_dim": 2}, "rotary_dim"),
        ("attention-only", {"rotary_base": 101.0}, "rotary_base"),
    ],
)
def test_a_saved_graph_is_not_run_again_with_a_config_that_hardly_shows(tmp_path, family, change, named):
    graph = Tracer.load(model=saved(tiny.model(family), tmp_path)).trace(tiny.PROMPT, target=5, max_nodes=5)
    edit_config(tmp_path, initializer_range=0.5, transformers_version="4.0.0")
    Tracer.for_graph(graph).run(graph)
    edit_config(tmp_path, **change)
    with pytest.raises(ValueError, match=f"other {named}"):
        Tracer.for_graph(graph)


def test_dictionaries_and_examples_go_by_the_config_too_and_labels_stay(wide, tmp_path):
    folder = shutil.copytree(wide / "base", tmp_path / "model")
    before = Tracer.load(model=folder)
    before.scan_features(tokens=600)
    before.features.set_labels({"L0:n3": "mine"})
    assert Tracer.load(model=folder, dtype="bfloat16").features.search()
    edit_config(folder, activation_function="relu")
    after = Tracer.load(model=folder)
    with pytest.raises(ValueError, match="find some first"):
        after.features.search()
    assert after.features.get("L0:n3").label == "mine"
    assert LiveEngine(before).folder != LiveEngine(after).folder
    with pytest.raises(ValueError, match="other activation functions"):
        Tracer.load(wide / "dicts", model=folder)
    assert (
        Tracer.load(wide / "dicts", model=folder, allow_other_weights=True)
        .trace([7])
        .provenance.other_weights
    )


def test_a_graph_with_no_hashes_of_settings_is_checked_by_its_predictions():
    model = tiny.model("gpt2")
    data = data_of(tracer_of(model).trace(tiny.PROMPT, target=5, max_nodes=5))
    older = graphs.Graph(replace(data, provenance=replace(data.provenance, model_settings={})))
    tracer_of(model).run(older)
    model.transformer.h[0].attn.scaling *= 5
    with pytest.raises(ValueError, match="now gives"):
        tracer_of(model).run(older)


def test_the_sampled_fingerprint_is_not_computed_for_todays_files(wide, monkeypatch):
    monkeypatch.setattr("attribution.models.model.sampled_fingerprints", None)
    for tracer in (Tracer.load(wide / "dicts"), Tracer.load(model=wide / "base")):
        assert tracer.verify(tracer.trace([7, 5]), ablations=0).passed


def test_neurons_examples_go_by_every_weight_and_earlier_labels_are_taken_over(wide):
    earlier = data_folder("neurons", load_model(wide / "base").sampled_fingerprints[0])
    earlier.mkdir(parents=True)
    (earlier / "labels.json").write_text(json.dumps({"L0:n3": "mine"}))
    base = Tracer.load(model=wide / "base")
    base.scan_features(tokens=600)
    assert base.features.get("L0:n3").label == "mine" and base.features.search()
    with pytest.raises(ValueError, match="find some first"):
        Tracer.load(model=wide / "edited").features.search()


def test_older_dictionaries_say_that_they_cannot_vouch_for_a_model_of_another_name(wide, tmp_path):
    folder = shutil.copytree(wide / "dicts", tmp_path / "dicts")
    manifest = json.loads((folder / "manifest.json").read_text())
    del manifest["model"]["weights"]
    manifest["model"]["fingerprint"], _ = load_model(wide / "base").sampled_fingerprints
    (folder / "manifest.json").write_text(json.dumps(manifest))
    with pytest.warns(UserWarning, match="only some weights"):
        graph = Tracer.load(folder, model=wide / "edited").trace([7, 5])
    assert "only some weights" in graph.provenance.warnings[0]


def test_dictionaries_that_are_replaced_while_open_are_refused_and_keep_the_users_files(gpt2, tmp_path):
    folder = shutil.copytree(gpt2.dictionaries, tmp_path / "dicts")
    tracer = Tracer.load(folder)
    features = Features.load(folder)
    gpt2.graph.annotate(notes={"": "mine"}).save(folder / "g.h5")
    train(gpt2.model, folder, seed=1, overwrite=True, **tiny.TRAINING)
    for call in (
        lambda: tracer.trace(tiny.PROMPT),
        tracer.evaluate,
        lambda: features.get("L1:f0"),
        lambda: features.set_labels({"L1:f0": "of the old ones"}),
    ):
        with pytest.raises(ValueError, match="replaced by other dictionaries"):
            call()
    assert Features.load(folder).labels() == {}
    assert graphs.load(folder / "g.h5").annotations.notes == {"": "mine"}


def test_a_folder_of_bin_weights_is_read(gpt2, tmp_path):
    folder = shutil.copytree(gpt2.model, tmp_path / "model")
    torch.save(AutoModelForCausalLM.from_pretrained(folder).state_dict(), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    assert load_model(folder).weights == load_model(gpt2.model).weights


def test_a_moved_a_quantised_and_an_adapters_folder_each_get_their_own_message(gpt2, tmp_path):
    with pytest.raises(FileNotFoundError, match=r"no model folder .*--model"):
        load_model(tmp_path / "gone")
    folder = shutil.copytree(gpt2.model, tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "bitsandbytes", "load_in_4bit": True}
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match="is quantised"):
        load_model(folder)
    (folder / "adapter_config.json").write_text("{}")
    with pytest.raises(ValueError, match="merge any adapter"):
        load_model(folder)


def test_a_tekken_tokenizer_spells_its_tokens(tmp_path):
    tiny.model("mistral").save_pretrained(tmp_path)
    spellings = [*(bytes([byte]) for byte in sorted(bytes_to_unicode())), b" c", b"at", b" cat"]
    vocabulary = [
        {"rank": rank, "token_bytes": base64.b64encode(spelling).decode(), "token_str": None}
        for rank, spelling in enumerate(spellings)
    ]
    special = [
        {"rank": i, "token_str": text, "is_control": True} for i, text in enumerate(["<unk>", "<s>", "</s>"])
    ]
    config = {
        "pattern": r" ?\p{L}+|.",
        "num_vocab_tokens": len(vocabulary),
        "default_vocab_size": len(vocabulary) + 3,
        "default_num_special_tokens": 3,
        "version": "v7",
    }
    document = {"config": config, "vocab": vocabulary, "special_tokens": special}
    (tmp_path / "tekken.json").write_text(json.dumps(document))
    assert Tracer.load(model=tmp_path, bos=True).trace("a cat", max_nodes=15).tokens[1:] == ["a", " cat"]
