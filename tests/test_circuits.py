"""Circuits from weights, against what the Hugging Face model computes."""

from itertools import product

import pytest
import tiny
import torch
from oracle import Oracle, stock_model
from transformers import AutoModelForCausalLM

import attribution
from attribution import AttentionOnlyConfig, Circuits
from attribution.models.transformer import Transformer

HEADS = range(tiny.N_HEADS)


def dense(matrix):
    return (matrix.left @ matrix.right).cpu()


def assert_proportional(ours, theirs):
    """By a positive factor: the norms' denominators."""
    assert float(torch.cosine_similarity(ours.flatten(), theirs.flatten(), dim=0)) == pytest.approx(1)


def test_the_qk_circuit_is_the_scores_second_derivative_with_norms_frozen(family):
    oracle = family.oracle

    def score(query, key):
        x = oracle.clean.stream[1].index_copy(0, torch.tensor([8, 5]), torch.stack([query, key]))
        return oracle.frozen(1, x).scores[1][2, 8, 5]

    expected = torch.autograd.functional.hessian(
        score, tuple(oracle.clean.stream[1][[8, 5]]), vectorize=True
    )[0][1]
    assert_proportional(dense(family.circuits.qk("1.2", distance=3)), expected)


def test_the_ov_circuit_is_what_one_frozen_head_moves(family):
    others = [(1, head) for head in HEADS if head != 2]
    expected = family.oracle.jacobian(1, removed=others, mlp="removed")[8, :, 5].T
    assert_proportional(dense(family.circuits.ov("1.2")), family.oracle.centre(expected))
    virtual = dense(family.circuits.ov("0.1")) @ dense(family.circuits.ov("1.2"))
    torch.testing.assert_close(dense(family.circuits.ov("0.1,1.2")), virtual)


@pytest.mark.parametrize("kind", ["q", "k", "v"])
def test_composition_is_the_dense_ratio_of_norms_less_that_of_random_heads(family, kind):
    circuits, generator = family.circuits, torch.Generator().manual_seed(0)

    def ratio(first, second):
        return (first @ second).norm() / first.norm() / second.norm()

    def random():
        left, right = (family.oracle.centre(own) for own in torch.randn(2, 8, 32, generator=generator))
        return left.T @ right

    baseline = float(torch.stack([ratio(random(), random()) for _ in range(500)]).mean())
    found = circuits.composition(kind, distance=2)
    assert len(found) == 3 * tiny.N_HEADS**2
    offsets = []
    for own in found[::5]:
        qk = dense(circuits.qk(own.target, distance=2))
        reader = {"q": qk, "k": qk.T, "v": dense(circuits.ov(own.target))}[kind]
        offsets.append(float(ratio(dense(circuits.ov(own.source)), reader)) - own.score)
    assert offsets == pytest.approx([offsets[0]] * len(offsets)) and offsets[0] == pytest.approx(
        baseline, rel=0.03
    )


def test_a_heads_scores_are_its_dense_circuits_eigenvalues(family):
    def positivity(matrix):
        values = torch.linalg.eigvals(dense(matrix))
        return pytest.approx(float(values.real.sum() / values.abs().sum()))

    circuits, heads = family.circuits, family.circuits.heads()
    own = heads[-2]
    assert own.composed_with == max(heads[:8], key=lambda head: head.previous_token).head
    assert own.copying == positivity(circuits.ov("2.2", full=True))
    assert own.matching == positivity(circuits.qk("2.2", full=True))
    assert own.composed_matching == positivity(circuits.qk("2.2", full=True, keys_from=own.composed_with))


def test_virtual_weights_are_the_derivative_from_neurons_to_a_later_input(family):
    if family.family == "attention-only":
        weights = family.circuits.virtual_weights("attention:0", "unembedding")
        assert weights.shape == (32, len(tiny.tokenizer()))
        return
    oracle = family.oracle
    down = [module for module in oracle.blocks[0].mlp.modules() if hasattr(module, "weight")][-1]
    n_neurons = family.circuits.virtual_weights("mlp:0", "value:1.2").shape[0]

    def value(neurons):
        with down.register_forward_pre_hook(lambda _, x: x[0] + neurons):
            return oracle.run(norms_of=oracle.clean).heads[1]["value"][2, 4]

    expected = torch.autograd.functional.jacobian(value, torch.zeros(n_neurons, dtype=torch.float64)).T
    assert_proportional(dense(family.circuits.virtual_weights("mlp:0", "value:1.2")), expected)


@pytest.mark.parametrize("name", ["llama-biased", "qwen3", "attention-only"])
def test_a_first_layer_skip_trigram_has_the_models_own_score(setups, name):
    setup, n_tokens = setups(name), len(tiny.tokenizer())
    (found,) = setup.circuits.skip_trigrams("0.2", " cat", distance=2, each=1)
    destination, model = found.destinations[0], Oracle(setup.model, setup.dictionaries, [0, 1, 1, 1])
    scores = []
    for source in range(n_tokens):
        model.ids = torch.tensor([[0, source, 1, destination.token_id]])
        scores.append(float(model.run().scores[0][2, 3, 1]))
    assert destination.value == pytest.approx(scores[found.source_id] - sum(scores) / n_tokens, rel=1e-4)
    every = [setup.circuits.skip_trigrams("0.2", token, distance=2)[0] for token in range(n_tokens)]
    best = sorted(every, key=lambda own: -own.destinations[0].value * own.outs[0].value)[:3]
    assert setup.circuits.skip_trigrams("0.2", distance=2, top=3) == best


def test_patterns_plain_value_weighted_and_virtual(family):
    clean, pattern = family.oracle.clean, family.circuits.pattern
    lengths = clean.heads[0]["value"][1].norm(dim=1)
    torch.testing.assert_close(
        pattern(tiny.PROMPT, "0.1", value_weighted=True).cpu(),
        clean.patterns[0][1] * lengths,
        atol=1e-5,
        rtol=0,
    )
    torch.testing.assert_close(
        pattern(tiny.PROMPT, "0.1,2.3").cpu(), clean.patterns[2][3] @ clean.patterns[0][1], atol=1e-5, rtol=0
    )


def test_paths_add_up_to_the_logit_and_each_is_what_its_heads_alone_carry(family):
    oracle, found = family.oracle, family.circuits.logit_paths(tiny.PROMPT, 5, against=7, position=7)
    listed = {tuple(path.heads): path.value for path in found.heads + found.virtual_heads}
    total = found.direct + sum(listed.values()) + found.longer + found.mlps + found.biases
    assert [total, found.logit] == pytest.approx(
        [float(oracle.clean.uncapped[7, 5] - oracle.clean.uncapped[7, 7])] * 2, abs=1e-5
    )

    def carried(*kept):
        removed = [head for head in product(range(3), HEADS) if head not in kept]
        logits = [
            oracle.frozen(0, scale * oracle.clean.stream[0], removed=removed, mlp="removed").uncapped[7]
            for scale in (1, 0)
        ]
        return float((logits[0] - logits[1])[5] - (logits[0] - logits[1])[7])

    direct, first, second = carried(), carried((0, 1)), carried((2, 3))
    expected = [direct, first - direct, carried((0, 1), (2, 3)) - first - second + direct]
    assert [found.direct, listed["0.1",], listed["0.1", "2.3"]] == pytest.approx(expected, abs=1e-5)


def test_a_scores_composition_terms_add_up_and_a_heads_are_what_removing_it_takes(family):
    oracle, found = family.oracle, family.circuits.score_paths(tiny.PROMPT, "2.1", 8, 5)
    score = float(oracle.clean.scores[2][1, 8, 5])
    assert [found.score, sum(t.value for t in found.terms), sum(found.composition.values())] == pytest.approx(
        [score] * 3, abs=1e-4
    )
    if family.family == "attention-only":  # where a head has no bias of its own, and no MLP reads it
        found = family.circuits.score_paths(tiny.PROMPT, "1.1", 8, 5)
        x = [
            oracle.frozen(0, scale * oracle.clean.stream[0], removed=removed).stream[1]
            for scale, removed in ((1, ()), (1, [(0, 2)]), (0, ()), (0, [(0, 2)]))
        ]
        without = oracle.frozen(1, x[1] + x[2] - x[3]).scores[1][1, 8, 5]
        lost = sum(term.value for term in found.terms if "0.2" in (term.query, term.key))
        assert lost == pytest.approx(found.score - float(without), abs=1e-4)


def test_the_loss_by_order_is_that_of_the_papers_algorithm(family):
    """Each run adds the heads' outputs of the run before, and records new ones from its own stream."""
    oracle, found = family.oracle, family.circuits.order_losses([tiny.PROMPT])
    logits = stock_model(family.model, "eager")(oracle.ids).logits[0]
    loss = float(torch.nn.functional.cross_entropy(logits[:-1], oracle.ids[0, 1:]))
    assert [found.by_order[-1], found.loss] == pytest.approx([loss, loss], abs=1e-5)
    if family.family == "attention-only":
        streams, held = [], {"frozen_patterns": lambda layer, head: True}
        for expected in found.by_order:
            outputs = [
                oracle.run({i: lambda _, x=x: x}, **held).stream[i + 1] - x for i, x in enumerate(streams)
            ]
            *streams, final = (oracle.clean.stream[0] + sum(outputs[:layer]) for layer in range(4))
            logits = oracle.run({3: lambda _, x=final: x}).uncapped
            loss = float(torch.nn.functional.cross_entropy(logits[:-1], oracle.ids[0, 1:]))
            assert expected == pytest.approx(loss, abs=1e-5)


def test_the_loss_by_order_is_of_a_text_that_ends_with_the_token_that_also_pads(gpt2):
    ids = torch.tensor([tiny.tokenizer().encode("the cat<s>")])
    loss = torch.nn.functional.cross_entropy(stock_model(gpt2.model, "eager")(ids).logits[0, :-1], ids[0, 1:])
    assert gpt2.circuits.order_losses(["the cat<s>"]).loss == pytest.approx(float(loss), abs=1e-5)


@pytest.mark.parametrize("name", ["llama", "mistral"])
def test_token_circuits_are_the_first_layers_own_scores_and_logits(setups, name):
    """With no bias and no position embedding, nothing of the first layer is left out."""
    setup, n = setups(name), len(tiny.tokenizer())
    oracle, ids, circuits = setup.oracle, setup.graph.token_ids, setup.circuits
    assert float(circuits.qk("0.2", distance=3, full=True).row(ids[8])[ids[5]]) == pytest.approx(
        float(oracle.clean.scores[0][2, 8, 5]), rel=1e-4
    )
    x, write = oracle.clean.stream[0][5], oracle.attentions[0].o_proj.weight.unflatten(1, (tiny.N_HEADS, -1))
    for matrix, written in (
        (circuits.direct_path(), x / x.square().mean().sqrt()),
        (circuits.ov("0.2", full=True), write[:, 2] @ oracle.clean.heads[0]["value"][2, 5]),
    ):
        logits = oracle.model.lm_head(oracle.norms[-1].weight * written)[:n]
        torch.testing.assert_close(matrix.row(ids[5]).cpu(), logits - logits.mean(), rtol=1e-4, atol=1e-4)


def test_behavioural_scores_are_the_stock_models_attention_on_the_same_tokens(gpt2, monkeypatch):
    seen, embed = [], Transformer.embed
    circuits = gpt2.circuits
    monkeypatch.setattr(
        Transformer, "embed", lambda own, tokens, at: seen.append(tokens.cpu()) or embed(own, tokens, at)
    )
    found, (tokens,) = circuits.heads()[6], seen
    pattern = stock_model(gpt2.model, "eager")(tokens, output_attentions=True).attentions[1][:, 2]
    same = (tokens[:, :, None] == tokens[:, None]).tril(-1)
    repeats = same.any(2)
    previous = torch.ones_like(same).tril(-1).triu(-1) & repeats[:, :, None]
    expected = [float(pattern[mask].mean()) for mask in (same.roll(1, 2), previous, same)]
    assert [found.induction, found.previous_token, found.duplicate_token] == pytest.approx(expected, rel=1e-5)


@torch.no_grad()
def test_a_planted_previous_token_head_gets_its_role_in_every_report(tmp_path):
    model = AutoModelForCausalLM.from_config(AttentionOnlyConfig(tiny.VOCABULARY, 32, 1, 2, 8, 8, 30.0, 48))
    block = model.blocks[0]
    block.norm.weight[0], block.norm.bias[0] = 0, 1  # a coordinate that is always 1
    angles = 30.0 ** -(torch.arange(4) / 4)
    block.attention.query.weight[:8, 0] = 80 * torch.cat([angles.cos(), -angles.sin()])
    block.attention.key.weight[:8] = 0
    block.attention.key.weight[:4, 0] = 1
    model.save_pretrained(tmp_path / "model")
    tiny.tokenizer().save_pretrained(tmp_path / "model")
    assert [own.roles for own in Circuits.load(tmp_path / "model").heads()] == [["previous token"], []]
    attribution.train(tmp_path / "model", tmp_path / "dicts", **tiny.TRAINING)
    graph = attribution.Tracer.load(tmp_path / "dicts").trace(tiny.PROMPT)
    for rows in (graph.heads(), graph.explain().heads):
        assert {tuple(own.roles) for own in rows if own.head == "0.0"} == {("previous token",)}


def test_a_model_with_no_layers_is_its_bigram_table_and_can_be_traced(tmp_path):
    model = AutoModelForCausalLM.from_config(
        AttentionOnlyConfig(len(tiny.tokenizer()), num_hidden_layers=0, initializer_range=0.5)
    )
    model.save_pretrained(tmp_path / "model")
    tiny.tokenizer().save_pretrained(tmp_path / "model")
    circuits = Circuits.load(tmp_path / "model")
    expected = model(torch.tensor([[0, 5]])).logits[0, -1].softmax(0).topk(3)
    assert [(own.second_id, own.probability) for own in circuits.bigrams(5, top=3)] == [
        (token, pytest.approx(p, rel=1e-4))
        for token, p in zip(expected.indices.tolist(), expected.values.tolist(), strict=True)
    ]
    assert circuits.bigrams(top=1)[0].logit == pytest.approx(float(dense(circuits.direct_path()).max()))
    assert circuits.heads() == circuits.composition("k") == circuits.logit_paths("the cat").heads == []

    attribution.train(tmp_path / "model", tmp_path / "dicts")
    tracer = attribution.Tracer.load(tmp_path / "dicts")
    graph = tracer.trace([0, 5], target=int(expected.indices[0]))
    assert [edge.source for edge in graph.edges()] == ["L0:token@1"] and graph.explain().heads == []
    assert tracer.verify(graph).passed and graph.export(tmp_path / "g.html")[0].stat().st_size
    assert (
        tracer.steer(graph, "L0:token@1", side="residual").runs[1].probability < graph.targets[0].probability
    )
