"""Each family against stock transformers, and models in half precision or spread over devices."""

import pytest
import tiny
import torch
from comparing import assert_same_graph
from oracle import stock_model
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM, Gemma3Config, SiglipVisionConfig

import attribution
from attribution import Tracer
from attribution.models.loading import load_model
from attribution.models.sublayers import patterns
from dictionaries import products

LONG = torch.randint(1, tiny.VOCABULARY, (40,), generator=torch.Generator().manual_seed(0)).tolist()


def test_a_prompt_of_many_windows_and_tiles_gets_the_stock_models_attention_and_logits(each, monkeypatch):
    monkeypatch.setattr(patterns, "TILE_QUERIES", 16)
    run = each.tracer.run(LONG)
    stock = stock_model(each.model, "eager")
    expected = stock(torch.tensor([run.token_ids]), output_attentions=True)
    for layer, pattern in enumerate(expected.attentions):
        for head, query in ((0, 15), (1, 16), (2, 21), (3, 40)):
            row = run.qk(f"{layer}.{head}", query, query).attention_row
            assert row == pytest.approx(pattern[0, head, query, : query + 1].tolist(), abs=1e-5)
    for position in (17, 40):
        top = expected.logits[0, position].softmax(-1).topk(10)
        predictions = run.trace(position=position, max_nodes=20).predictions
        assert [p.token_id for p in predictions] == top.indices.tolist()
        assert [p.probability for p in predictions] == pytest.approx(top.values.tolist(), rel=1e-4)


@pytest.mark.parametrize(
    ("family", "windowed"),
    [
        ("phi3", [0, 1, 2]),
        ("mistral", [0, 1, 2]),
        ("qwen2", [2]),
        ("qwen3", [1, 2]),
        ("gemma2", [0, 2]),
        ("gemma3", [0, 1]),
    ],
)
def test_a_key_outside_a_layers_window_has_no_score(setups, family, windowed):
    run = setups(family).tracer.run(tiny.PROMPT)
    for layer in range(tiny.N_LAYERS):
        if layer in windowed:
            with pytest.raises(ValueError, match=r"outside head .* window .* choose a key from 3 to 8"):
                run.qk(f"{layer}.1", 8, 2)
        assert (run.qk(f"{layer}.1", 8, 3).sink_gap is None) == (layer in windowed)


def test_only_the_soft_cap_that_the_model_applies_is_reported(setups):
    assert [setups(f).tracer.run(tiny.PROMPT).qk("1.1", 8, 4).soft_cap for f in ("gemma2", "gemma3")] == [
        3,
        None,
    ]


def test_gemma3_with_a_vision_tower_is_its_text_model():
    vision = SiglipVisionConfig(
        hidden_size=8,
        intermediate_size=8,
        num_hidden_layers=1,
        num_attention_heads=1,
        image_size=8,
        patch_size=4,
    )
    text = {**tiny.GEMMA3, "final_logit_softcapping": 0.1}  # which this class never applies
    config = Gemma3Config(text_config=text, vision_config=vision, mm_tokens_per_image=4)
    module = AutoModelForCausalLM.from_config(config).eval()
    module.model.language_model.load_state_dict(tiny.model("gemma3").model.state_dict())
    model, tokens = load_model(module, tokenizer=tiny.tokenizer()), torch.tensor([[0, *LONG]])
    ours = model.logits(tiny.residual_reader(model, 41)(tokens)[:, :, -1])
    torch.testing.assert_close(ours, module(tokens).logits, atol=1e-4, rtol=1e-4)
    assert module.config.text_config._attn_implementation == "sdpa"


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("family", ["gpt2", "neox", "gemma3"])
def test_half_precision_weights_are_traced_in_float32(setups, family, dtype, tmp_path):
    setup = setups(family)
    graph = Tracer.load(setup.dictionaries, dtype=dtype).trace(tiny.PROMPT, max_nodes=50)
    assert (graph.provenance.dtype, graph.provenance.weights_dtype) == ("float32", str(dtype)[6:])
    rounded = AutoModelForCausalLM.from_pretrained(setup.model, dtype=dtype)
    if family == "gemma3":
        rounded.model.embed_tokens.embed_scale = rounded.model.embed_tokens.embed_scale.to(dtype)
    expected = rounded.float()(torch.tensor([graph.token_ids])).logits[0, -1].softmax(-1).topk(10).values
    assert [p.probability for p in graph.predictions] == pytest.approx(expected.tolist(), rel=1e-4)
    assert max(check.worst for check in Tracer.for_graph(graph).verify(graph, ablations=0).sums) < 1e-5


def test_in_half_precision_no_matrix_is_upcast_whole_but_each_blocks_w_o_once(setups, monkeypatch):
    tracer = Tracer.load(setups("gemma2").dictionaries, dtype="bfloat16")
    monkeypatch.setattr(products, "_CPU_PIECE", 4 * 8 * tiny.D_MODEL)
    smallest = min(weight.numel() for weight in tracer._model.module.parameters() if weight.ndim == 2)
    cast = []

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if function is torch.ops.aten._to_copy.default and args[0].dtype == torch.bfloat16:
                cast.append(tuple(args[0].shape))
            return function(*args, **(kwargs or {}))

    tracer.trace(tiny.PROMPT)  # which scores the heads' roles
    with Watching():
        tracer.steer(tracer.trace(tiny.PROMPT), "L1:error@4", side="key", heads="1.1", controls=0)
    whole = {tuple(sorted(weight.shape)) for weight in tracer._model.module.parameters() if weight.ndim == 2}
    assert len(cast) > 20 * tiny.N_LAYERS and smallest > 8 * tiny.D_MODEL
    w_o = tuple(tracer._model.transformer.blocks[0].attention.w_o.flatten(0, 1).shape)
    assert [shape for shape in cast if tuple(sorted(shape)) in whole] == [w_o] * tiny.N_LAYERS


@pytest.mark.parametrize("on_disk", [["model.layers.1"], ["model.embed_tokens", "lm_head", "model.layers.0"]])
def test_a_model_that_accelerate_has_spread_gives_the_same_graph(setups, tmp_path, on_disk):
    setup = setups("qwen3")
    parts = [
        "model.embed_tokens",
        "model.norm",
        "model.rotary_emb",
        "lm_head",
        *(f"model.layers.{i}" for i in range(3)),
    ]
    places = {part: "disk" if part in on_disk else "cpu" for part in parts}
    model = AutoModelForCausalLM.from_pretrained(
        setup.model, dtype=torch.float64, device_map=places, offload_folder=tmp_path
    )
    before = [(p.device.type, p.dtype) for p in model.parameters()]
    assert ("meta", torch.float64) in before
    tracer = Tracer.load(setup.dictionaries, model=model)
    graph = tracer.trace(tiny.PROMPT, max_nodes=60)
    assert_same_graph(graph, setup.tracer.trace(tiny.PROMPT, max_nodes=60))
    assert tracer.verify(graph, ablations=5).passed
    assert [(p.device.type, p.dtype) for p in model.parameters()] == before


def test_dictionaries_trained_in_float16_with_a_device_map_serve_the_float32_model(setups, tmp_path):
    folder = setups("mistral").model
    manifest = attribution.train(
        folder, tmp_path / "dicts", dtype="float16", device_map="auto", **tiny.TRAINING
    )
    assert manifest.model.fingerprint != setups("mistral").graph.provenance.model_fingerprint
    assert Tracer.load(tmp_path / "dicts").trace(tiny.PROMPT).provenance.weights_dtype == "float32"
    with pytest.raises(ValueError, match="device map are given"):
        Tracer.load(tmp_path / "dicts", device="cpu", device_map="auto")


def test_a_chat_goes_through_the_template_with_one_bos_and_its_prefill_as_written(gpt2):
    def text(*turns):
        messages = [{"role": role, "content": content} for role, content in turns]
        return "".join(gpt2.tracer.trace(messages, max_nodes=20).tokens)

    assert text(("user", "the cat")) == "<s>[u]the cat;[a]"
    assert text(("system", "a"), ("user", "cat"), ("assistant", "the ")) == "<s>[s]a;[u]cat;[a]the "
    for turns, message in ([("assistant", "a")], "only the assistant"), ([("tool", "a")], "no tools"):
        with pytest.raises(ValueError, match=message):
            text(*turns)
    plain = tiny.tokenizer()
    plain.chat_template = None
    with pytest.raises(ValueError, match="no chat template"):
        Tracer.load(gpt2.dictionaries, tokenizer=plain).trace([{"role": "user", "content": "a"}])
