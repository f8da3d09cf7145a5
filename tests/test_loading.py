"""What transformers and the hub are asked for: revisions, formats, architectures and template arguments."""

import json
import os
from pathlib import Path

import pytest
import tiny
import torch
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    modeling_utils,
)

import graphs
from attribution import Circuits, Tracer, adapt, train

NAME = "lab/tiny"
CHAT = [{"role": "user", "content": "the cat"}]


@pytest.fixture
def checkpoints(hub_cache):
    """Two revisions of one model on the hub."""
    models = {"main": tiny.model("neox"), "step1": tiny.model("neox", seed=1)}
    for revision, model in models.items():
        model.save_pretrained(hub_cache(NAME, revision))
        tiny.tokenizer().save_pretrained(hub_cache(NAME, revision))
    return models


def assert_predicts_as(graph, model):
    expected = model(torch.tensor([graph.token_ids])).logits[0, -1].softmax(-1).max().item()
    assert graph.predictions[0].probability == pytest.approx(expected, rel=1e-4)


def test_graphs_and_tasks_keep_their_revision_and_checkpoints_are_compared(checkpoints, qktrace):
    for revision, model in checkpoints.items():
        qktrace(
            f"trace '{tiny.PROMPT}' --model {NAME} --revision {revision} --max-nodes 30 --out {revision}.h5"
        )
        assert_predicts_as(graphs.load(f"{revision}.h5"), model)
    assert f"{NAME} at step1" in qktrace("info step1.h5")
    qktrace("verify step1.h5 --ablations 0")
    assert "at revision step1" in qktrace("verify step1.h5 --revision main", code=2)

    first, second = map(graphs.load, ("main.h5", "step1.h5"))
    found = Tracer.for_graph(first).compare(first, second, second_tracer=Tracer.for_graph(second))
    head = found.heads[0]
    layer, number = map(int, head.head.split("."))
    for model, attention in zip(checkpoints.values(), head.attention, strict=True):
        model.set_attn_implementation("eager")
        patterns = model(torch.tensor([first.token_ids]), output_attentions=True).attentions
        assert attention == pytest.approx(patterns[layer][0, number, head.query, head.key].item(), abs=1e-5)
    assert "Second  At step1" in qktrace("compare main.h5 step1.h5")

    Path("rows.csv").write_text("prompt,counterfactual,target\nthe cat saw a,the dog saw a, dog\n")
    qktrace(f"task rows.csv --model {NAME} --revision step1 --leading 0 --held-out 0 --out task.h5")
    qktrace("verify task.h5 --ablations 0")


@pytest.mark.filterwarnings("ignore:on this prompt")
def test_dictionaries_keep_their_revision(checkpoints, tmp_path):
    manifest = train(NAME, tmp_path / "dicts", revision="step1", layers=1, **tiny.TRAINING)
    assert manifest.model.revision == "step1"
    for source in (tmp_path / "dicts", tmp_path / "dicts" / "layer_1"):
        assert_predicts_as(Tracer.load(source).trace(tiny.PROMPT, max_nodes=20), checkpoints["step1"])
    assert adapt(tmp_path / "dicts", tmp_path / "more", focus="a cat", tokens=500).model == manifest.model
    with pytest.raises(ValueError, match=f"trained on {NAME} at step1, and {NAME} has other weights"):
        Tracer.load(tmp_path / "dicts", model=NAME)


def test_a_revision_that_is_not_there_is_refused(checkpoints, gpt2):
    with pytest.raises(ValueError, match=f"cannot load model {NAME} at step2"):
        Circuits.load(NAME, revision="step2")
    with pytest.raises(ValueError, match="not on the hub, and so has no revision 'step1'"):
        Tracer.load(model=gpt2.model, revision="step1")


def test_bin_weights_load_from_the_cache_and_the_hub_is_asked_for_no_conversion(hub_cache, monkeypatch):
    model, folder = tiny.model("neox"), hub_cache(NAME)
    for part in (model.config, tiny.tokenizer()):
        part.save_pretrained(folder)
    torch.save(model.state_dict(), folder / "pytorch_model.bin")
    monkeypatch.delenv("DISABLE_SAFETENSORS_CONVERSION", raising=False)
    monkeypatch.setattr(modeling_utils, "is_offline_mode", lambda: False)  # which alone would stop it
    monkeypatch.setattr(modeling_utils, "Thread", lambda **given: pytest.fail("a conversion was asked for"))
    assert_predicts_as(Tracer.load(model=NAME).trace(tiny.PROMPT, max_nodes=20), model)
    assert "DISABLE_SAFETENSORS_CONVERSION" not in os.environ


def test_a_classifier_is_refused_by_its_architecture(tmp_path):
    AutoModelForSequenceClassification.from_config(tiny.CONFIGS["gpt2"]()).save_pretrained(tmp_path)
    for source in (tmp_path, AutoModelForCausalLM.from_pretrained(tmp_path)):
        with pytest.raises(ValueError, match="saved as a GPT2ForSequenceClassification"):
            Tracer.load(model=source, tokenizer=tiny.tokenizer())


def test_a_mistral_with_layer_types_has_windows_in_those_layers_alone(tmp_path):
    model = tiny.model("mistral")
    model.config.layer_types = ["sliding_attention", "full_attention", "sliding_attention"]
    for part in (model, tiny.tokenizer()):
        part.save_pretrained(tmp_path)
    tracer = Tracer.load(model=tmp_path)
    graph = tracer.trace(2 * tiny.PROMPT, max_nodes=20)
    assert graph.provenance.windows == [tiny.WINDOW, None, tiny.WINDOW]
    assert_predicts_as(graph, AutoModelForCausalLM.from_pretrained(tmp_path))
    assert tracer.verify(graph, ablations=0).passed


def test_the_models_own_pass_is_given_no_tensor_that_a_device_map_would_move(gpt2):
    """accelerate sends each argument to the first device, and `logits_to_keep` indexes on the last."""
    tracer, given = Tracer.load(model=gpt2.model), {}
    tracer._model.module.register_forward_pre_hook(
        lambda _, args, named: given.update(named), with_kwargs=True
    )
    assert tracer.verify(tracer.trace(tiny.PROMPT, max_nodes=20), ablations=0).passed
    assert given and not any(map(torch.is_tensor, given.values()))


@pytest.fixture
def thinker(tmp_path):
    """A model whose template takes an argument, as Qwen3's does."""
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template += "{% if enable_thinking is false %} and{% endif %}"
    for part in (tiny.model("llama"), tokenizer):
        part.save_pretrained(tmp_path / "thinker")
    return tmp_path / "thinker"


def test_a_template_gets_its_arguments_wherever_there_is_a_chat(thinker, qktrace):
    kwargs = {"enable_thinking": False}
    template = AutoTokenizer.from_pretrained(thinker).apply_chat_template
    expected = template(CHAT, add_generation_prompt=True, **kwargs)["input_ids"]
    assert expected != template(CHAT, add_generation_prompt=True)["input_ids"]
    assert Tracer.load(model=thinker, chat_template_kwargs=kwargs).run(CHAT).token_ids == expected
    assert len(Circuits.load(thinker, chat_template_kwargs=kwargs).tokens(CHAT)) == len(expected)

    options = f"--model thinker --chat-template-kwargs '{json.dumps(kwargs)}'"
    Path("rows.csv").write_text("prompt,target\nthe cat, dog\nthe dog, cat\n")
    qktrace(f"trace 'the cat' {options} --max-nodes 20 --out chat.h5")
    assert graphs.load("chat.h5").token_ids == expected
    qktrace(f"task rows.csv {options} --leading 0 --held-out 0 --out task.h5")
    assert graphs.load("task.h5").token_ids[-4:] == expected[-4:]


@pytest.mark.parametrize(
    ("kwargs", "message"),
    [({"enable_thinkng": False}, "takes the argument 'enable_thinkng'"), ("no", "give them as")],
)
def test_an_argument_that_the_template_would_pass_over_is_refused(thinker, kwargs, message):
    with pytest.raises(ValueError, match=message):
        Tracer.load(model=thinker, chat_template_kwargs=kwargs)
