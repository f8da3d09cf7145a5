"""Figures that could mislead: what a sweep reports, the shares after pruning, and circuit-tracer's scores."""

import numpy as np
import pytest
import tiny
import torch
from click.testing import CliRunner
from transformers import AutoModelForCausalLM, Gemma3Config

import graphs
from attribution import AttentionScore, Direction, Tracer
from attribution.cli import main
from attribution.models.vocabulary import Vocabulary


@torch.no_grad()
def hooked(setup, ids, head_gain):
    """GPT-2's stream, and block 2's queries, keys and values, with the output of head 0.1 scaled."""
    model = AutoModelForCausalLM.from_pretrained(setup.model, dtype=torch.float64)
    blocks = model.transformer.h
    gains = torch.ones(len(ids), tiny.N_HEADS, tiny.D_MODEL // tiny.N_HEADS, dtype=torch.float64)
    gains[1:, 1] = head_gain
    blocks[0].attn.c_proj.register_forward_pre_hook(lambda module, given: given[0] * gains.flatten(1))
    stream = model(torch.tensor([ids]), output_hidden_states=True).hidden_states
    fused = blocks[2].attn.c_attn(blocks[2].ln_1(stream[2][0]))
    return stream, fused.view(len(ids), 3, tiny.N_HEADS, -1), blocks[2].attn.scaling


def test_a_sweep_reports_the_direction_or_the_score_that_was_traced(gpt2, tmp_path):
    vector = torch.randn(tiny.D_MODEL, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    vector -= vector.mean()
    of_direction = gpt2.tracer.trace(tiny.PROMPT, target=Direction(vector, 2), position=5, max_nodes=20)
    of_score = gpt2.tracer.trace(tiny.PROMPT, target=AttentionScore("2.3", 6, 2, versus=4), max_nodes=20)
    sweeps = [gpt2.tracer.steer(graph, "0.1", scales=[1, 0, -2]) for graph in (of_direction, of_score)]
    for direction, score in zip(*(sweep.runs for sweep in sweeps), strict=True):
        stream, heads, scale = hooked(gpt2, of_score.token_ids, direction.scale)
        assert direction.value == pytest.approx(float(stream[2][0, 5] @ vector))
        assert score.value == pytest.approx(scale * float(heads[6, 0, 3] @ (heads[2, 1, 3] - heads[4, 1, 3])))
    assert graphs.plot_sweep(sweeps[1]).lines[0].get_ydata().tolist() == [
        run.value for run in sweeps[1].runs[::-1]
    ]
    of_score.save(tmp_path / "g.h5")
    printed = CliRunner().invoke(main, ["steer", str(tmp_path / "g.h5"), "--node", "0.1"]).output
    assert "the score of query:2.3@6 for key:2.3@2 less key:2.3@4" in printed


def test_freezing_the_other_heads_leaves_a_traced_score_free(gpt2):
    graph = gpt2.tracer.trace(tiny.PROMPT, target=AttentionScore("2.3", 6, 2), max_nodes=20)
    frozen, free = (
        gpt2.tracer.steer(graph, "1.1", scales=[0], freeze_others=own).runs[0] for own in (True, False)
    )
    assert frozen.value == pytest.approx(free.value) != graph.outputs[0].value


def test_an_edit_inside_a_traced_head_moves_its_score_by_that_components_terms(each):
    graph = each.tracer.trace(tiny.PROMPT, target=AttentionScore("2.3", 6, 2), max_nodes=20)
    terms = each.tracer.qk(graph, "2.3", 6, 2)
    column = [component.name for component in terms.keys].index("L2:error@2")
    clean, removed = each.tracer.steer(graph, "L2:error@2", side="key", heads="2.3", scales=[1, 0]).runs
    assert [clean.value, removed.value] == pytest.approx(
        [terms.score, terms.score - terms.values[:, column].sum()]
    )


@pytest.mark.parametrize("name", ["L1:h2k3@5", "L1:n7@5", "L2:mlp@4"])
def test_a_sweep_reports_the_node_that_was_traced(family, name):
    if family.family == "attention-only" and "h2" not in name:
        name = "L2:h0k5@5"
    graph = family.writer.trace(tiny.PROMPT, target=name, max_nodes=20)
    clean, steered = family.writer.steer(graph, "0.1", scales=[1, -1]).runs
    assert clean.value == pytest.approx(graph.outputs[0].value) != steered.value
    if name == "L1:h2k3@5":
        assert family.writer.steer(graph, "1.2", scales=[0.5]).runs[0].value == pytest.approx(clean.value / 2)


def test_an_edit_that_comes_after_the_traced_node_says_so(gpt2):
    graph = gpt2.writer.trace(tiny.PROMPT, target="L1:h2k3@8", max_nodes=20)
    with pytest.warns(UserWarning, match="that value cannot change"):
        gpt2.writer.steer(graph, "L1:h2k3@8", side="residual")


@pytest.mark.parametrize("basis", ["tracer", "writer"])
def test_the_share_of_the_listed_heads_counts_what_was_pruned(gpt2, basis):
    tracer = getattr(gpt2, basis)
    whole = tracer.trace(tiny.PROMPT, target=5, max_nodes=400)
    sizes = {(row.head, row.query, row.key): abs(row.effect) for row in whole.heads()}
    for graph in (whole, whole.prune(20), tracer.trace(tiny.PROMPT, target=5, max_nodes=20)):
        found = graph.explain()
        listed = sum(sizes[story.head, story.query, story.key] for story in found.heads)
        assert found.heads and found.covered == pytest.approx(listed / sum(sizes.values()))


def test_circuit_tracers_scores_are_those_of_its_definition(gpt2):
    graph = gpt2.graph.prune(150)
    nodes = [node for node in graph.nodes() if node.kind not in ("bias", "sink")]
    row = {node.name: i for i, node in enumerate(nodes)}
    kinds = np.array([node.kind for node in nodes])
    sizes = np.zeros((len(nodes), len(nodes)))
    for edge in graph.edges():
        if edge.source in row and edge.target in row and kinds[row[edge.target]] != "error":
            sizes[row[edge.target], row[edge.source]] = abs(edge.weight)
    shares = sizes / sizes.sum(1, keepdims=True).clip(1e-10)
    start = np.zeros(len(nodes))
    start[[row[f"logit:{target.token_id}"] for target in graph.targets]] = [
        t.probability for t in graph.targets
    ]
    influence = start @ np.linalg.inv(np.eye(len(nodes)) - shares)
    embedded = influence[np.isin(kinds, ["token", "position"])].sum()
    complete = 1 - shares[:, kinds == "error"].sum(1)
    scores = graph.scores
    assert scores.circuit_tracer_replacement == pytest.approx(
        embedded / (embedded + influence[kinds == "error"].sum())
    )
    assert scores.circuit_tracer_completeness == pytest.approx(influence @ complete / influence.sum())
    assert scores.circuit_tracer_completeness > scores.completeness


@pytest.mark.parametrize("n_tokens", [2, 30])
def test_generation_across_a_change_of_rotation_is_as_transformers_generates(n_tokens):
    model = tiny.model("phi3").double()
    tracer = Tracer.load(model=model, tokenizer=tiny.tokenizer())
    graph = tracer.trace(tiny.PROMPT, max_nodes=15)
    (run,) = tracer.steer(graph, "1.1", scales=[1], generate=n_tokens).runs
    expected = model.generate(torch.tensor([graph.token_ids]), max_new_tokens=n_tokens, do_sample=False)
    assert run.continuation.token_ids == expected[0, len(graph.token_ids) :].tolist()


def test_generation_ends_at_the_end_tokens_of_a_wrapper_and_of_the_generation_config():
    config = Gemma3Config(text_config=tiny.GEMMA3, eos_token_id=[1, 106])
    assert {0, 1, 106, 7} <= Vocabulary(tiny.tokenizer(), config, 7).ends
