"""Arguments as users hold them, those that would be misread, and those past a limit."""

from itertools import count

import numpy as np
import pandas
import pytest
import tiny
import torch
from click.testing import CliRunner
from comparing import assert_identical
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

import graphs
from attribution import Edit, Tracer
from attribution.cli import main
from attribution.cli.live import LiveEngine
from attribution.inputs import limits
from attribution.models.vocabulary import Vocabulary
from graphs.server.app import Tracing


def test_a_prompt_may_be_held_in_any_of_the_usual_ways(gpt2):
    ids = gpt2.graph.token_ids
    tokenised = [tiny.tokenizer()(tiny.PROMPT, return_tensors=kind) for kind in ("pt", "np", None)]
    for prompt in (torch.tensor([ids]), np.array([ids]), [ids], iter(ids), [tiny.PROMPT], *tokenised):
        assert gpt2.tracer.run(prompt).token_ids == ids


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_mask_drops_the_padding(gpt2, side):
    tokenizer = tiny.tokenizer()
    tokenizer.pad_token = "<s>"
    padded = tokenizer(
        tiny.PROMPT, padding="max_length", max_length=12, padding_side=side, return_tensors="pt"
    )
    assert gpt2.tracer.run(padded).token_ids == gpt2.tracer.run(tokenizer(tiny.PROMPT)).token_ids


def test_a_text_may_end_with_the_token_that_pads(gpt2, tmp_path):
    assert gpt2.tracer.trace("the cat<s>", max_nodes=20).token_ids[-1] == 0
    (result,) = gpt2.tracer.trace_prompts(["the cat<s>"], tmp_path, max_nodes=20)
    assert graphs.load(result.path).token_ids[-1] == 0


def test_tensors_numpy_values_and_generators_give_the_graph_of_plain_ones(gpt2, tmp_path):
    expected = gpt2.tracer.trace(tiny.PROMPT, target=5, against=6, position=3, max_nodes=20)
    for hold in (torch.tensor, np.int64, lambda n: torch.tensor([n]), lambda n: np.array([[n]])):
        graph = gpt2.tracer.trace(
            tiny.PROMPT, target=hold(5), against=hold(6), position=hold(3), max_nodes=hold(20)
        )
        graph.save(tmp_path / "g.h5", overwrite=True)
        assert_identical(graphs.load(tmp_path / "g.h5"), expected)
    assert_identical(
        gpt2.tracer.trace(tiny.PROMPT, target=iter([5]), against=6, position=3.0, max_nodes=20), expected
    )
    results = gpt2.tracer.trace_prompts(
        ["a dog", torch.tensor([7, 8])], tmp_path, target=iter([5, 6]), max_nodes=20
    )
    assert [len(graphs.load(result.path).targets) for result in results] == [2, 2]


def test_a_series_by_token_gives_weights(gpt2):
    graph = gpt2.tracer.trace(tiny.PROMPT, target=pandas.Series({" cat": 1, " dog": 2}), max_nodes=20)
    assert ([target.token for target in graph.targets], graph.provenance.target_weights) == (
        [" cat", " dog"],
        [1, 2],
    )


def test_a_sweep_of_tensors_can_be_saved(gpt2, tmp_path):
    expected = gpt2.tracer.steer(gpt2.graph, Edit("1.1", value=0.5), scales=[0, 1], controls=2)
    edits = iter([Edit("1.1", value=torch.tensor(0.5))])
    sweep = gpt2.tracer.steer(
        gpt2.graph, edits, scales=torch.arange(2), controls=np.int64(2), seed=np.int8(0)
    )
    gpt2.graph.with_sweep(sweep).save(tmp_path / "g.h5")
    assert graphs.load(tmp_path / "g.h5").sweeps == [expected]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"prompt": b"the cat"}, "decode it"),
        ({"prompt": torch.ones(2, 3, dtype=torch.long)}, "a batch of 2"),
        ({"prompt": ["the cat", "a dog"]}, "trace_prompts"),
        ({"prompt": {5, 6}}, "of type set"),
        ({"prompt": None}, "of type NoneType"),
        ({"prompt": torch.tensor([True, False])}, "not a token id"),
        ({"prompt": [5, 6, 0]}, "end with 0 .*padding: drop it"),
        ({"prompt": {"input_ids": [0, 0, 5, 6]}}, "start with 0 .*padding: drop it"),
        ({"counterfactual": [5, 6, 0]}, "padding"),
        ({"prompt": {"input_ids": [5, 6, 7], "attention_mask": [1, 0, 1]}}, "0s only at the ends"),
        ({"prompt": {"input_ids": [5, 6, 7], "attention_mask": [1, 1]}}, "one entry for each id"),
        ({"target": b" cat"}, "decode them"),
        ({"target": True}, "not a token id"),
        ({"target": torch.rand(tiny.D_MODEL)}, "not a token id"),
        ({"target": {5: float("nan")}}, "finite number"),
        ({"target": {5: 0}}, "are zero"),
        ({"target": {5: 1, "logit:5": 2}}, "one token"),
        ({"position": 1.5}, "whole number"),
        ({"position": True}, "whole number"),
        ({"target": count()}, "more than 100,000 targets"),
        ({"prompt": "a " * limits.PROMPT_CHARACTERS}, "1,000,000 characters"),
        ({"prompt": "a " * 100_000}, r"over \d\d\d tokens"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_would_be_misread_is_refused(gpt2, arguments, message):
    with pytest.raises(ValueError, match=message):
        gpt2.tracer.trace(**{"prompt": tiny.PROMPT, **arguments})


def test_a_prompt_in_place_of_a_graph_gets_a_message(gpt2):
    tracer = gpt2.tracer
    for call in (lambda g: tracer.steer(g, "1.1"), tracer.verify, Tracer.for_graph, gpt2.graph.compare):
        with pytest.raises(ValueError, match="is not a graph"):
            call("the cat")


def test_a_tokens_text_means_that_token_in_sentencepiece():
    pieces = ["<s>", "<0x61>", "\u2581cat", "cat", "\u2581", "\u2581dog", "a", "\u2581a"]
    inner = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], 0, byte_fallback=True))
    inner.pre_tokenizer = pre_tokenizers.Metaspace()
    inner.decoder = decoders.Metaspace()
    vocabulary = Vocabulary(
        PreTrainedTokenizerFast(tokenizer_object=inner, bos_token="<s>"), tiny.CONFIGS["llama"]()
    )
    assert [vocabulary.single(text) for text in (" cat", "cat", " ", "a", " a")] == [2, 3, 4, 6, 7]
    with pytest.raises(ValueError, match='no token has the text "dog", which is read as " dog"'):
        vocabulary.single("dog")


@pytest.mark.parametrize("basis", ["tracer", "writer"])
def test_weighted_targets_explain_their_weighted_sum(gpt2, basis, tmp_path):
    tracer = getattr(gpt2, basis)
    weights = {5: 2.0, 6: -0.5, 7: -1.5}
    tracer.trace(tiny.PROMPT, target=weights, max_nodes=60).save(tmp_path / "g.h5")
    graph = graphs.load(tmp_path / "g.h5")
    model = AutoModelForCausalLM.from_pretrained(gpt2.model, dtype=torch.float64)
    embeddings = model.get_input_embeddings()(torch.tensor([graph.token_ids]))
    logits = model(inputs_embeds=embeddings).logits[0, -1]
    total = sum(weight * logits[token] for token, weight in weights.items())
    effects = (torch.autograd.grad(total, embeddings)[0] * embeddings).sum(-1)[0]
    tokens = [node for node in graph.nodes() if node.kind == "token"]
    assert tokens and [node.effect for node in tokens] == pytest.approx(
        [effects[n.position].item() for n in tokens]
    )
    assert sum(node.effect for node in graph.outputs) == pytest.approx(total.item())
    assert min(node.influence for node in graph.nodes()) >= 0 and tracer.verify(graph, ablations=3).passed
    assert tracer.steer(graph, "1.1", scales=[1]).runs[0].value == pytest.approx(total.item())
    assert "+2 x logit:5" in CliRunner().invoke(main, ["info", str(tmp_path / "g.h5")]).output


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scales": count()}, "10,000 scales"),
        ({"controls": 10**8}, "1,000 controls"),
        ({"scales": range(1000), "controls": 1000}, "200,000 steered runs"),
        ({"scales": "1,0"}, "finite numbers"),
    ],
)
def test_a_sweep_past_a_limit_is_refused(gpt2, options, message):
    with pytest.raises(ValueError, match=message):
        gpt2.tracer.steer(gpt2.graph, "1.1", **options)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("steer none.h5 --node 1.1 --scale=1:0:100000000000", "10,000 numbers"),
        ("steer none.h5 --node 1.1 --controls 100000000", "1,000 controls"),
        ("trace --model ./none --prompt-file long.txt --out g.h5", "more than 5 MB"),
    ],
)
def test_a_command_checks_its_limits_before_it_loads_anything(command, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "long.txt").write_text("a " * 4_000_000)
    result = CliRunner().invoke(main, command.split())
    assert result.exit_code == 2 and message in result.output


def test_many_scales_are_run_within_the_budget_and_give_the_same_runs(gpt2):
    sizes = []

    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            sizes.extend([result.untyped_storage().nbytes()] if isinstance(result, torch.Tensor) else [])
            return result

    scales = np.linspace(1, -2, 600)
    tracer = Tracer.load(gpt2.dictionaries, dtype="float64", memory_gb=0.004)
    with Sizes():
        runs = tracer.steer(gpt2.graph, "1.1", scales=scales, controls=1).runs
    assert max(sizes) < len(scales) * tiny.VOCABULARY * 8
    expected = gpt2.tracer.steer(gpt2.graph, "1.1", scales=scales, controls=1).runs
    for run, other in zip(runs, expected, strict=True):
        assert [run.probability, run.control, *(change.after for change in run.attention)] == pytest.approx(
            [other.probability, other.control, *(change.after for change in other.attention)]
        )
    with pytest.raises(ValueError, match="fewer scales or controls"):
        tracer.steer(gpt2.graph, "1.1", scales=scales, controls=100)


def test_running_out_of_memory_is_a_message(gpt2, tmp_path, monkeypatch):
    def full(*given, **named):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")

    monkeypatch.setattr(Tracer, "trace", full)
    result = CliRunner().invoke(
        main, ["trace", "a", "--model", str(gpt2.model), "--out", str(tmp_path / "g.h5")]
    )
    assert result.exit_code == 2 and "--dtype bfloat16" in result.output


def test_running_out_of_memory_has_a_remedy_in_python_and_on_the_page(gpt2, monkeypatch):
    def full(*given, **named):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")

    monkeypatch.setattr("attribution.tracing.memory.plan", full)
    with pytest.raises(torch.OutOfMemoryError) as caught:
        gpt2.tracer.trace("a")
    assert ["--dtype bfloat16" in note for note in caught.value.__notes__] == [True]
    with pytest.raises(ValueError, match="Try a shorter prompt"):
        LiveEngine(gpt2.tracer).trace(Tracing(prompt="a"), print)
