"""A two-block Llama whose QK circuits are set by hand, with SAEs that read its features exactly.

Block 0 does nothing. In block 1, heads 0 and 1 are built alike, of two independent pairs. Head 2 uses another
pair. Head 3 seeks options and is held off the wrong one, and has one pair that depends on distance.
"""

import math

import pytest
import tiny
import torch
from sae_lens import SAE
from sae_lens.saes.sae import SAEMetadata
from transformers import AutoModelForCausalLM, LlamaConfig

from attribution import Edit, Tracer

Q1, Q2, Q3, K1, K2, K3, OPTION, WRONG, JUNK, CARGO, OUT, Q_NEAR, K_NEAR, NOISE = range(14)
CONSTANT, D_HEAD = 31, 16  # a large coordinate that all tokens have keeps the norm's denominator steady
DENOMINATOR = 30 / math.sqrt(32)
TOKENS = {
    "ask": [Q1, Q2, Q3, Q_NEAR],
    "right": [K1, K2, K3, OPTION, CARGO, K_NEAR],
    "wrong": [OPTION, WRONG],
    "junk": [JUNK],
    "q1": [Q1],
    "k1": [K1, CARGO],
    "q2": [Q2],
    "k2": [K2, CARGO],
    "filler": [NOISE],
}
ID = {name: i for i, name in enumerate(TOKENS, 1)}
ANSWER = 100
# Head, the coordinate of the head that carries it, query feature, key feature, term. Only coordinate 0 turns.
PAIRS = [
    (0, 7, Q1, K1, 5.0),
    (0, 6, Q2, K2, 4.0),
    (1, 5, Q1, K1, 3.5),
    (1, 7, Q2, K2, 3.0),
    (2, 7, Q3, K3, 6.0),
    (3, 7, Q1, OPTION, 9.0),
    (3, 6, Q1, WRONG, -5.0),
    (3, 5, Q2, JUNK, -7.0),  # larger, but on a key that would get little even without it
    (3, 4, CONSTANT, CONSTANT, -8 / 30**2),  # larger too, but on every key
    (3, 0, Q_NEAR, K_NEAR, 0.5),
]
PROMPT = [ID[name] for name in ("filler", "right", "wrong", "junk", "ask")]


@torch.no_grad()
def planted_model():
    sizes = {"hidden_size": 32, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 4}
    rotary = {"rope_type": "default", "rope_theta": 1e16}
    config = LlamaConfig(**sizes, vocab_size=tiny.VOCABULARY, head_dim=D_HEAD, rope_parameters=rotary)
    model = AutoModelForCausalLM.from_config(config).eval()
    for parameter in model.parameters():
        parameter.fill_(parameter.ndim == 1)
    embedding, attention = model.model.embed_tokens.weight, model.model.layers[1].self_attn
    embedding[:, CONSTANT] = 30
    for name, features in TOKENS.items():
        embedding[ID[name], features] = 1
    for head, coordinate, query, key, term in PAIRS:
        attention.q_proj.weight[head * D_HEAD + coordinate, query] = term * DENOMINATOR * math.sqrt(D_HEAD)
        attention.k_proj.weight[head * D_HEAD + coordinate, key] = DENOMINATOR
    for head, gain in enumerate([4, 3, 2, 1]):
        attention.v_proj.weight[head * D_HEAD, CARGO] = 1
        attention.o_proj.weight[OUT, head * D_HEAD] = gain
    model.lm_head.weight[ANSWER, OUT] = 30
    return model


def exact_sae(hook):
    config = {
        "architecture": "standard",
        "d_in": 32,
        "d_sae": 14,
        "metadata": SAEMetadata(hook_name=hook).to_dict(),
    }
    sae = SAE.from_dict(config).requires_grad_(False)
    sae.W_enc.copy_(torch.eye(32, 14))
    sae.W_dec.copy_(torch.eye(14, 32))
    sae.b_dec[CONSTANT] = 30
    return sae


@pytest.fixture
def tracer():
    saes = [exact_sae(f"blocks.1.hook_resid_{site}") for site in ("pre", "post")]
    return Tracer.load(saes, model=planted_model(), tokenizer=tiny.tokenizer(), device="cpu", bos=True)


@pytest.fixture
def graph(tracer):
    return tracer.trace(PROMPT, target=ANSWER)


def name(feature, position=None):
    return f"L1:f{feature}" + (f"@{position}" if position else "")


def test_the_planted_inhibitory_term_is_found_first(tracer, graph):
    found = tracer.run(graph).rivals("1.3", -1)
    first = found.inhibitors[0]
    assert (found.key, first.rival, first.query.name, first.key.name) == (2, 3, name(Q1, 5), name(WRONG, 3))
    assert first.value == pytest.approx(-5, rel=0.01)
    assert first.attention < 0.02 and first.attention_without > 0.5
    assert [own.key.name for own in found.inhibitors[1:]] == [name(JUNK, 4)]
    (story,) = (story for story in graph.explain().heads if story.head == "1.3")
    assert story.reasons.inhibitor == first

    steered = tracer.steer(graph, first.key.name, side="key", heads="1.3", scales=[0]).runs[0]
    assert steered.attention[-1].after == pytest.approx(first.attention_without, abs=1e-5)


def test_a_rank_two_interaction_gives_two_factors(graph):
    found = graph.qk("1.0", 5, 2).factors(0.999)
    groups = [[[m.component.name for m in side] for side in (f.queries, f.keys)] for f in found.factors]
    assert groups == [[[name(Q1, 5)], [name(K1, 2)]], [[name(Q2, 5)], [name(K2, 2)]]]
    assert [factor.share for factor in found.factors] == pytest.approx([25 / 41, 16 / 41])
    assert found.effective_rank == pytest.approx(2, abs=0.06)
    assert graph.qk("1.2", 5, 2).factors().effective_rank == pytest.approx(1)


@pytest.mark.parametrize(
    "ends", [{"query": 5, "key": 2}, {"source": name(CARGO, 2), "target": f"L2:f{OUT}@5"}]
)
def test_two_heads_built_alike_cluster_and_the_others_do_not(tracer, graph, ends):
    for found in (graph.together(**ends), tracer.together(graph, **ends)):
        assert [(own.head, own.cluster) for own in found.heads] == [
            ("1.0", 0),
            ("1.1", 0),
            ("1.2", 1),
            ("1.3", 2),
        ]
        assert found.similarity[0][1:3] == pytest.approx([29.5 / math.sqrt(41 * 21.25), 0], abs=1e-4)
    assert [story.alike for story in graph.explain().heads[:3]] == [["1.1"], ["1.0"], []]


def test_content_is_told_from_position(tracer, graph):
    content, position = tracer.run(graph).qk_by_distance("1.3", 5, 2, top=2, features_only=True).terms
    assert (content.key, content.content) == (name(OPTION, 2), pytest.approx(1))
    assert position.key == name(K_NEAR, 2) and position.content < 0.01
    assert position.values == pytest.approx([0.5 * math.cos(d) for d in range(33)], abs=0.005)


def test_partners_are_read_off_the_weights(tracer):
    found = tracer.partners("1.3", name(Q1))
    assert [[own.feature for own in side] for side in (found.sought, found.avoided)] == [
        [name(OPTION)],
        [name(WRONG)],
    ]
    assert tracer.partners("1.0", name(K2), side="key").sought[0].feature == name(Q2)


def test_a_profile_finds_two_behaviours_where_there_are_two(tracer):
    prompts = [[ID[f"k{n}"], *[ID["filler"]] * gap, ID[f"q{n}"]] for n in (1, 2) for gap in range(1, 7 - n)]
    found = tracer.profile("1.0", [*prompts, []], min_attention=0.6)
    assert (found.prompts, list(found.skipped), found.looks) == (9, [10], 9)
    assert [(p.first, p.second, p.prompts) for p in found.pairs] == [
        (name(Q1), name(K1), 5),
        (name(Q2), name(K2), 4),
    ]
    assert [(p.first, p.second, p.prompts) for p in found.moves] == [(name(CARGO), f"L2:f{OUT}", 9)]
    assert [(own.looks, own.pairs[0].first) for own in found.behaviours] == [(5, name(Q1)), (4, name(Q2))]
    assert len(tracer.profile("1.0", prompts[:5] * 2, min_attention=0.6).behaviours) == 1


def test_a_comparison_names_the_head_and_the_term_that_differ(tracer, graph):
    other = tracer.trace([ID["filler"], *PROMPT[:-1], ID["q1"]], target=ANSWER)
    found = tracer.compare(graph, other)
    assert found.positions == [(0, 0), *((p, p + 1) for p in range(1, 6))]
    first = found.heads[0]
    assert (first.head, first.query, first.key) == ("1.2", 5, 2)
    assert first.attention == pytest.approx((1, 1 / 7), abs=0.02)
    assert (first.terms[0].query.name, first.terms[0].key.name) == (name(Q3, 5), name(K3, 2))
    assert (first.terms[0].first, first.terms[0].second) == pytest.approx((6, 0), rel=0.01)


def test_moving_the_inhibitory_feature_moves_the_attention(tracer, graph):
    edits = [name(WRONG, 3), Edit(name(WRONG, 2), "set", 1.0)]
    (run,) = tracer.steer(graph, edits, side="key", heads="1.3", scales=[0]).runs
    after = {change.key: change.after for change in run.attention if change.query == 5}
    assert after[3] > 0.6 and after[2] < 0.01


def test_auto_picks_the_planted_features_and_heads(tracer, graph):
    result = tracer.steer(graph, "auto", side="key", heads="1.0,1.1")
    assert [edit.node for edit in result.edits] == [name(K1, 2), name(K2, 2)]
    assert tracer.steer(graph, "auto", side="query").heads == ["1.0", "1.1", "1.2", "1.3"]
