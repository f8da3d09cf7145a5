"""Loading models: families, devices, the user's own objects, tokens."""

import copy

import pytest
import tiny
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM, FalconConfig, PreTrainedTokenizerFast

from attribution import Tracer, train
from attribution.models.devices import choose_device
from attribution.models.loading import load_model
from attribution.models.vocabulary import Vocabulary


def test_reading_piece_by_piece_gives_the_models_residuals(each):
    model, oracle = load_model(each.model, dtype="float64", device=tiny.DEVICE), each.oracle
    reader = tiny.residual_reader(model, oracle.ids.shape[1])
    found = torch.cat([reader(piece) for piece in oracle.ids.split([3, 1, 1, 4], dim=1)], dim=1)[0]
    expected = torch.stack([oracle.clean.stream[i + 1] for i in range(tiny.N_LAYERS)], dim=1)
    torch.testing.assert_close(found.cpu(), expected)


def test_another_family_is_refused_by_name_before_its_weights_are_read(tmp_path):
    config = FalconConfig(hidden_size=8, num_hidden_layers=1, num_attention_heads=2, vocab_size=9)
    config.save_pretrained(tmp_path)
    for source in (tmp_path, AutoModelForCausalLM.from_config(config)):
        with pytest.raises(ValueError, match=r"of the falcon family.*gpt2, gpt_neox, .*llama"):
            load_model(source)


def test_a_folder_without_a_model_is_refused(tmp_path):
    with pytest.raises(ValueError, match="cannot load model"):
        load_model(tmp_path)


def test_a_model_that_the_adapter_does_not_describe_is_refused():
    model = tiny.model("llama")
    model.config.num_hidden_layers = 2  # the model then stops a block early
    with pytest.raises(ValueError, match="does not compute what the llama adapter describes"):
        load_model(model, tokenizer=tiny.tokenizer())


def test_nan_weights_are_refused():
    model = tiny.model("gpt2")
    model.transformer.h[0].mlp.c_fc.weight.data[0, 0] = torch.nan
    with pytest.raises(ValueError, match="NaN"):
        load_model(model, tokenizer=tiny.tokenizer())


def test_the_users_model_is_left_as_found(each):
    model = AutoModelForCausalLM.from_pretrained(each.model).train()
    model.get_input_embeddings().eval()

    def state():
        modules = [(m.training, len(m._forward_hooks), len(m._forward_pre_hooks)) for m in model.modules()]
        config = model.config.to_dict(), model.config._attn_implementation
        return modules, [(p.requires_grad, p.grad) for p in model.parameters()], config

    before, weights = state(), copy.deepcopy(model.state_dict())
    tracer = Tracer.load(each.dictionaries, model=model)
    graph = tracer.trace(tiny.PROMPT)
    tracer.steer(graph, "L1:error@3", side="key", heads="1.1")
    with pytest.raises(ValueError, match="not one"):
        tracer.trace(tiny.PROMPT, target=["two words", " cat"])

    tracer.verify(graph, ablations=0)  # it needs hooks, no dropout and another attention kernel
    assert state() == before
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
    assert graph.predictions[0].probability == pytest.approx(each.graph.predictions[0].probability, rel=1e-3)


@pytest.mark.parametrize("kind", ["sae", "crosscoder"])
def test_no_sparse_tensor_is_made_which_mps_would_refuse(setups, kind, tmp_path):
    layouts, model = set(), setups("gpt2", kind).model

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            layouts.update([result.layout] if isinstance(result, torch.Tensor) else [])
            return result

    with Watching():
        train(model, tmp_path / "dicts", kind=kind, **tiny.TRAINING)
        tracer = Tracer.load(tmp_path / "dicts")
        tracer.steer(tracer.trace(tiny.PROMPT), "auto", side="key")
    assert layouts == {torch.strided}


def test_a_bfloat16_object_is_traced_in_float32_and_left_as_it_is(gpt2):
    model = AutoModelForCausalLM.from_pretrained(gpt2.model, dtype=torch.bfloat16)
    graph = Tracer.load(gpt2.dictionaries, model=model).trace(tiny.PROMPT)
    assert (graph.provenance.dtype, model.dtype) == ("float32", torch.bfloat16)
    expected = model.float()(torch.tensor([graph.token_ids])).logits[0, -1].softmax(-1).max().item()
    assert graph.predictions[0].probability == pytest.approx(expected, rel=1e-4)


def test_tracing_works_under_inference_mode(gpt2):
    with torch.inference_mode():
        tracer = Tracer.load(gpt2.dictionaries, dtype="float64")
        graph, edges = tracer.trace(tiny.PROMPT), tracer.run(tiny.PROMPT).edges(1)
    assert torch.equal(edges.weights, gpt2.tracer.run(tiny.PROMPT).edges(1).weights)
    assert graph.heads(5) == gpt2.tracer.trace(tiny.PROMPT).heads(5)


def test_scores_far_below_any_finite_mask_never_reach_the_future():
    model = tiny.model("neox")
    bias = model.gpt_neox.layers[0].attention.query_key_value.bias.data.view(tiny.N_HEADS, 3, -1)
    bias[:, 0, -1], bias[:, 1, -1] = 1e3, -1e3  # an unrotated coordinate: every score is about -3e5
    loaded = load_model(model.double(), tokenizer=tiny.tokenizer())
    short, long = (tiny.residual_reader(loaded, n)(torch.arange(n)[None]) for n in (3, 9))
    torch.testing.assert_close(short, long[:, :3])


@pytest.mark.parametrize(("cuda", "mps", "expected"), [(1, 1, "cuda"), (0, 1, "mps"), (0, 0, "cpu")])
def test_the_device_is_chosen_in_order(monkeypatch, cuda, mps, expected):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: cuda)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: mps)
    assert choose_device(None) == torch.device(expected)


def test_a_device_is_kept_as_given(monkeypatch):
    monkeypatch.setattr(torch, "zeros", lambda n, device: torch.ones(n))
    assert choose_device("cuda:1") == torch.device("cuda", 1)


@pytest.mark.parametrize("device", ["gpu", "cuda:99", "meta"])
def test_a_device_that_is_not_there_is_refused(device):
    with pytest.raises(ValueError, match=f"device '{device}' cannot be used"):
        choose_device(device)


def test_a_prompt_gets_exactly_one_bos(gpt2):
    ids = gpt2.graph.token_ids
    assert ids.count(0) == 1 and ids[0] == 0
    for prompt in ("<s>" + tiny.PROMPT, "<s><s>" + tiny.PROMPT, ids, ids[1:], torch.tensor(ids)):
        assert gpt2.tracer.run(prompt).token_ids == ids


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ("", "empty"),
        ("<s>", "empty"),
        ([5, 300], "ids 0-299"),
        ([5] * 48, "49 tokens.*at most 48"),
        ("\udc80", "UTF-8"),
    ],
)
def test_bad_prompts(gpt2, prompt, message):
    with pytest.raises(ValueError, match=message):
        gpt2.tracer.trace(prompt)


def test_a_prompt_of_one_token(each):
    graph = each.tracer.trace("the")
    assert (graph.tokens, graph.heads(), graph.stored_qk()) == (["<s>", "the"], [], [])
    assert graph.edges(source="L0:token@1")


def test_a_target_is_one_token_or_is_refused_with_its_pieces(gpt2):
    assert [t.token for t in gpt2.tracer.trace(tiny.PROMPT, target=" cat").targets] == [" cat"]
    with pytest.raises(ValueError, match=r'"zebra" is \d tokens \("z'):
        gpt2.tracer.trace(tiny.PROMPT, target=["zebra", " cat"])
    with pytest.raises(ValueError, match=r'"dog" is \d tokens \("d.*" dog" is one token'):
        gpt2.circuits.bigrams("dog")  # with no prompt, nothing says that a space is missing
    with pytest.raises(ValueError, match="choose different tokens"):
        gpt2.tracer.trace(tiny.PROMPT, target=" cat", against=" cat")


def test_default_targets_cover_most_of_the_probability(gpt2):
    graph = gpt2.tracer.trace(tiny.PROMPT)
    assert graph.targets == graph.predictions[: len(graph.targets)]
    covered = sum(t.probability for t in graph.targets)
    assert covered - graph.targets[-1].probability < 0.95
    assert covered >= 0.95 or len(graph.targets) == 10


def test_sentencepiece_tokens_keep_their_spaces_and_bytes():
    pieces = ["<s>", "\u2581cat", "cat", "\u2581", "<0xC3>", "<0xA9>"]
    inner = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], 0, byte_fallback=True))
    inner.pre_tokenizer, inner.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=inner, bos_token="<s>")
    tokenizer.add_tokens(["\u2581" * 4, "<end\u2581of\u2581turn>"])
    vocabulary = Vocabulary(tokenizer, tiny.CONFIGS["llama"]())
    assert [vocabulary.bytes_of(t) for t in vocabulary.encode("cat\xe9")] == [b" cat", b"\xc3", b"\xa9"]
    assert vocabulary.single(" cat") == 1
    assert [vocabulary.text_of(6), vocabulary.text_of(7)] == ["    ", "<end\u2581of\u2581turn>"]
    assert vocabulary.single("    ") == 6
    assert vocabulary.bytes_of(299) == b"<unused 299>"
