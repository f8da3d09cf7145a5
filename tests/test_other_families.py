"""The families whose blocks the other oracles cannot reach into, against transformers' own forward pass."""

from dataclasses import field, make_dataclass

import numpy as np
import published_sets
import pytest
import tiny
import torch
from patching import HEADS, Patcher, logit_difference, rows
from transformers import AutoConfig, AutoModelForCausalLM, LlamaConfig

import attribution
import graphs
from attribution.models.families.registry import FAMILIES, check_family

pytestmark = pytest.mark.filterwarnings("ignore::graphs.schema.tasks.TaskWarning")

TWIN = "the dog saw a dog and the cat"


@pytest.fixture(params=tiny.OTHERS)
def other_family(request, setups):
    return setups(request.param)


def close(expected):
    """Transformers rounds some steps to float32."""
    return pytest.approx(expected, abs=5e-5)


def test_logits_patterns_and_terms_are_the_models(other_family):
    run = other_family.writer.run(tiny.PROMPT)
    real = Patcher(other_family.model).model(torch.tensor([run.token_ids]), output_attentions=True)
    assert run.tensor("logits").cpu().numpy() == close(real.logits[0].numpy())
    assert run.tensor("pattern").cpu().numpy() == close(torch.cat(real.attentions).numpy())
    for basis, tracer in (
        ("writes", other_family.writer),
        ("sources", other_family.writer),
        ("features", other_family.tracer),
    ):
        for layer in (1, 2):
            contrast = tracer.run(tiny.PROMPT).qk(f"{layer}.1", 8, 4, versus=6, basis=basis)
            row = real.attentions[layer][0, 1, 8]
            assert contrast.values.sum() == close(float((row[4] / row[6]).log()))


def test_effects_are_the_real_gradients(other_family):
    stock = Patcher(other_family.model)
    graph = other_family.writer.trace(tiny.PROMPT, target=5, against=19, max_nodes=tiny.WRITE_NODES)
    tokens = stock.model.get_input_embeddings()(torch.tensor([graph.token_ids])).requires_grad_()
    logits, _, streams = stock.run(tokens)
    gradients = torch.autograd.grad(logits[5] - logits[19], streams)
    vectors = other_family.writer.run(graph).components(tiny.N_LAYERS, neurons=True)
    neurons = [node for node in graph.nodes() if node.kind == "neuron"]
    assert min(node.layer for node in neurons) < tiny.N_LAYERS - 1
    for node in neurons:
        assert node.effect == close(float(gradients[node.layer][0, node.position] @ vectors[node.name].cpu()))


@pytest.mark.parametrize(
    "asked", [{}, {"counterfactual": TWIN}, {"target": attribution.AttentionScore("2.1", 8, 4, 6)}]
)
def test_sums_hold_in_a_saved_graph_with_saes_and_without(other_family, asked, tmp_path):
    for tracer in (other_family.writer, other_family.tracer):
        tracer.trace(tiny.PROMPT, max_nodes=60, **asked).save(tmp_path / f"{id(tracer)}.h5")
        assert tracer.verify(graphs.load(tmp_path / f"{id(tracer)}.h5"), ablations=0).passed


def test_half_precision_weights_are_traced_in_float32(other_family):
    tracer = attribution.Tracer.load(model=other_family.model, dtype="bfloat16", device=tiny.DEVICE)
    assert tracer.verify(tracer.trace(tiny.PROMPT, max_nodes=30), ablations=0).passed


def test_heads_are_patched_as_by_hooks_and_a_tasks_routes_add_up(other_family):
    stock = Patcher(other_family.model)
    row = rows(1)[0]
    metric = logit_difference(row)
    clean, twin = stock.of(row["token_ids"])[0], stock.of(row["counterfactual"])[1]
    expected = [float(metric(clean) - metric(stock.patched(row["token_ids"], [h], twin))) for h in HEADS]
    assert [patch.effect for patch in other_family.writer.patch([row], each="heads").sweep] == close(expected)
    task = other_family.writer.task(rows(4), leading=2, sizes=[2], estimate="gradient")
    assert [account.unrouted for account in task.accounts] == close([0, 0])


def test_why_and_steering_run_the_real_model(other_family):
    stock = Patcher(other_family.model)
    graph = other_family.writer.trace(tiny.PROMPT, target=5, against=19, max_nodes=30)
    clean, steered = other_family.writer.steer(graph, "1.2@1:", scales=[1, 0], controls=1).runs

    def without(layer, z):
        kept = torch.ones(z.shape[1:3])
        kept[1:, 2] = float(layer != 1)
        return z * kept[..., None]

    tokens = stock.embeddings(graph.token_ids[1:])
    before, after = (stock.run(tokens, edit)[0] for edit in (None, without))
    assert clean.logit - steered.logit == close(
        float((before - after) @ torch.eye(len(after)).double()[5] - (before - after)[19])
    )
    first = other_family.writer.why(tiny.PROMPT, target=5, against=19, counterfactual=TWIN).heads[0]
    layer, head = map(int, first.head.split("."))
    patterns = stock.model(torch.tensor([graph.token_ids]), output_attentions=True).attentions
    assert first.attention == close(float(patterns[layer][0, head, first.query, first.key]))


def test_alibi_is_one_term_of_a_score(setups):
    matrix = setups("bloom").writer.run(tiny.PROMPT).qk("1.1", 8, 3)
    (row,), (column,) = (
        [i for i, c in enumerate(s) if c.kind == "distance"] for s in (matrix.queries, matrix.keys)
    )
    assert matrix.values[row, column] == close(-5 / 16)  # the second of four heads has the slope 2 ** -4
    assert matrix.marginal("query")[row] == close(-5 / 16) and matrix.marginal("key")[column] == close(
        -5 / 16
    )
    assert matrix.values.sum() == close(matrix.score)


def test_alibi_is_not_steered_and_is_in_no_subspace():
    model = tiny.model("bloom")
    tracer = attribution.Tracer.load(model=model, tokenizer=tiny.tokenizer(), bos=True)
    graph = tracer.trace(tiny.PROMPT, target=5, against=19, max_nodes=60)
    assert "distance" not in {edit.kind for edit in tracer.steer(graph, "auto", side="query").edits}
    with torch.no_grad():
        for weights in model.transformer.h[2].self_attention.query_key_value.parameters():
            weights *= 1e-2
    tracer = attribution.Tracer.load(model=model, tokenizer=tiny.tokenizer(), bos=True)
    assert abs(tracer.subspace(rows(8), "2.0", key=7, rank=1).ranks[0].share.value) < 0.01


def test_a_learned_sink_takes_its_share_when_a_term_is_removed(setups, tmp_path):
    setup = setups("gpt_oss")
    setup.write_graph.save(tmp_path / "g.h5")
    graph = graphs.load(tmp_path / "g.h5")
    matrix = graph.qk(*graph.stored_qk()[0])
    layer, head = map(int, matrix.head.split("."))
    sink = float(Patcher(setup.model).blocks[layer].self_attn.sinks[head])
    (term,) = matrix.terms(1)
    scores = np.append(matrix.score_row, sink)
    scores[matrix.key] -= term.value
    assert term.attention_without == close(np.exp(scores[matrix.key]) / np.exp(scores).sum())
    assert matrix.sink_gap == close(matrix.score - sink)
    found = setup.writer.run(tiny.PROMPT).rivals("1.1", 3, 2)
    assert sorted(rival.key for rival in found.rivals) == [0, 1, 3]
    assert found.attention + found.sink_attention + sum(r.attention for r in found.rivals) == close(1)


def test_a_published_dictionary_of_an_output_before_granites_factor_is_refused(setups, tmp_path):
    published_sets.of_sparsify(tmp_path / "layers.1.mlp", 1, "mlp")
    with pytest.raises(ValueError, match="residual_multiplier"):
        attribution.Tracer.load(tmp_path, model=setups("granite").model)


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("qwen3_5", {}, "layers of the kind linear_attention"),
        ("qwen3_next", {}, "only softmax attention"),
        ("falcon", {}, "falcon family"),
        ("olmoe", {"clip_qkv": 8.0}, "clip_qkv=8.0"),
        ("phi", {"qk_layernorm": True}, "qk_layernorm=True"),
        ("opt", {"do_layer_norm_before": False}, "do_layer_norm_before=False"),
        ("opt", {"word_embed_proj_dim": 16}, "word_embed_proj_dim=16"),
        ("bloom", {"slow_but_exact": True, "pretraining_tp": 2}, "slow_but_exact"),
        ("bloom", {"apply_residual_connection_post_layernorm": True}, "apply_residual"),
        ("qwen3_moe", {"mlp_only_layers": [0]}, "mlp_only_layers"),
        ("gemma", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("llama", {"is_causal": False}, "is_causal=False"),
    ],
)
def test_what_no_adapter_computes_is_refused_from_the_config_alone(tmp_path, family, options, message):
    AutoConfig.for_model(family, **options).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=message):
        attribution.Tracer.load(model=tmp_path)


def test_a_model_with_learned_sinks_is_said_to_lack_bos_only_when_it_does(setups):
    setup = setups("gpt_oss")
    for bos in (True, False):
        tracer = attribution.Tracer.load(setup.dictionaries, bos=bos)
        said = tracer.trace(tiny.PROMPT, max_nodes=20).provenance.warnings
        assert any("this prompt has none" in warning for warning in said) != bos


@pytest.mark.parametrize("family", ["qwen3", "gemma2", "gemma3", "llama"])
def test_windows_go_by_the_places_of_the_blocks_that_are_left(family):
    """The window is longer than the probe that checks an adapter. Llama passes over such an option."""
    config = tiny.EVERY[family]()
    config.sliding_window = 16
    config.layer_types = ["full_attention", "sliding_attention", "full_attention"]
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    del model.model.layers[0]
    ids = list(range(30))
    real = model(torch.tensor([ids]), output_attentions=True, use_cache=False)
    run = attribution.Tracer.load(model=model, tokenizer=tiny.tokenizer()).run(ids)
    assert run.tensor("pattern").numpy() == close(torch.cat(real.attentions).detach().numpy())


@pytest.mark.parametrize("family", FAMILIES)
def test_each_adapter_knows_every_option_of_the_installed_transformers(family):
    assert FAMILIES[family].unknown(AutoConfig.for_model(family).get_text_config()) == []


def test_an_option_that_a_later_transformers_adds_is_refused_once_it_is_set():
    later = make_dataclass(
        "Later", [("gate_heads", bool, field(default=False))], bases=(LlamaConfig,), kw_only=True
    )
    check_family("it", "llama", later())
    with pytest.raises(ValueError, match="it sets gate_heads=True, which the llama adapter does not compute"):
        check_family("it", "llama", later(gate_heads=True))
