"""Graphs with no dictionaries, against the Hugging Face model: components, edges, effects and QK terms."""

import random
from collections import defaultdict

import pytest
import tiny
import torch
from write_oracle import parsed

LAST = 8


def close(expected):
    return pytest.approx(expected, rel=1e-7, abs=1e-8)


def gradients(setup, names, frozen=False):
    """`dT/dx` where each of these is born, for the target of the setup's graph of writes."""
    oracle = setup.write_oracle
    x = oracle.clean.stream[0].clone().requires_grad_()
    seen = oracle.frozen(0, x) if frozen else oracle.run({0: lambda _: x})
    logits = seen.uncapped[-1]
    target = logits[setup.write_graph.targets[0].token_id] - logits.mean()
    found = torch.autograd.grad(target, [oracle.born_in(name, seen) for name in names])
    return {name: g.view(x.shape)[parsed(name)[3]] for name, g in zip(names, found, strict=True)}


def names_of(graph):
    return [node.name for node in graph.nodes() if node.kind != "logit"]


def depth(name):
    layer, kind, _, _ = parsed(name)
    return 0 if kind in ("token", "position") else 2 * layer + 1 + (not kind.startswith("h"))


def test_components_are_the_models_writes_and_add_up_to_the_residual(family):
    oracle = family.write_oracle
    run = family.writer.run(tiny.PROMPT)
    for layer in range(tiny.N_LAYERS + 1):
        found = tiny.on_host(run.components(layer))
        total = torch.zeros_like(oracle.clean.stream[0])
        for name, vector in found.items():
            total[parsed(name)[3]] += vector
        torch.testing.assert_close(total, oracle.centre(oracle.clean.stream[layer]))
    written = [name for name in found if parsed(name)[1] not in ("bias", "sink")]
    assert {"hk", "token"} <= {parsed(name)[1] for name in written} <= {"hk", "n", "token", "position"}
    for name in random.Random(0).sample(written, 150):
        torch.testing.assert_close(found[name], oracle.write(name))


def test_the_bias_does_not_depend_on_the_prompt(gpt2):
    first, second = (gpt2.writer.run(prompt).components(3) for prompt in (tiny.PROMPT, "a dog saw"))
    torch.testing.assert_close(first["L3:bias@7"], second["L3:bias@2"])
    assert first["L3:bias@7"].norm() > 0.1


@pytest.mark.parametrize("field", ["effect", "frozen_effect"])
def test_effect_is_the_gradient_dotted_with_the_write(family, field):
    graph = family.write_graph
    names = names_of(graph)
    found = gradients(family, names, frozen=field == "frozen_effect")
    expected = [float(found[name] @ family.write_oracle.write(name, opened=names)) for name in names]
    assert [getattr(graph.node(name), field) for name in names] == close(expected)


@pytest.mark.parametrize("reading", ["effect", "decoder"])
def test_edges_equal_autograd(family, reading):
    oracle = family.write_oracle
    target_id = family.write_graph.targets[0].token_id
    graph = family.writer.trace(tiny.PROMPT, target=target_id, max_nodes=tiny.WRITE_NODES, reading=reading)
    names = names_of(graph)
    vectors = {name: oracle.write(name, opened=names) for name in names}
    readings = gradients(family, names) if reading == "effect" else vectors
    by_kind = defaultdict(list)
    for name in filter(depth, names):
        by_kind[parsed(name)[:2]].append(name)
    for target in (name for group in by_kind.values() for name in group[:2]):
        x = oracle.input_of(target).clone().requires_grad_()
        value = readings[target] @ oracle.write(target, x, names)
        (gradient,) = torch.autograd.grad(value, x)
        reads = depth(target) - 1 - (oracle.parallel and depth(target) % 2 == 0)
        weights = {s: float(gradient[parsed(s)[3]] @ vectors[s]) for s in names if depth(s) <= reads}
        edges = graph.edges(target=target)
        assert {e.source: e.weight for e in edges} == close({s: w for s, w in weights.items() if w})
        assert graph.node(target).value == close(float(value.detach()))
        layer, kind, numbers, _ = parsed(target)
        carried = [e.heads[f"{layer}.{numbers[0]}"] if kind == "hk" else e.mlp for e in edges]
        assert carried == close([e.weight for e in edges])


def test_every_nodes_inputs_add_up_to_its_value(family):
    graph = family.write_graph
    assert graph.scores.error == 0 and not {"error", "bias"} & {node.kind for node in graph.nodes()}
    for node in (node for node in graph.nodes() if node.kind not in ("token", "position")):
        kept = sum(edge.weight for edge in graph.edges(target=node.name))
        assert kept + node.dropped + node.constant == close(node.value)
    assert family.writer.verify(graph, ablations=3).passed


def test_an_unpruned_graph_drops_nothing(family):
    graph = family.writer.trace("the cat saw", max_nodes=None)
    assert max(node.dropped_abs for node in graph.nodes()) < 1e-9
    assert not {"mlp", "mlp_rest"} & {node.kind for node in graph.nodes()}


@pytest.mark.parametrize("neurons", [0, 4])
def test_terms_add_up_to_the_models_scores(family, neurons):
    clean = family.write_oracle.clean
    run = family.writer.run(tiny.PROMPT)
    for layer in range(tiny.N_LAYERS):
        for head, key in enumerate(clean.visible[layer][LAST].nonzero()[[0, 1, 3, -1], 0].tolist()):
            matrix = run.qk(f"{layer}.{head}", LAST, key, neurons=neurons)
            assert matrix.values.sum() == pytest.approx(float(clean.scores[layer][head, LAST, key]), abs=1e-5)
            assert sum(c.kind == "head" for c in matrix.queries) == layer * tiny.N_HEADS


@pytest.mark.parametrize("side", ["query", "key"])
def test_a_writers_marginal_is_what_the_score_loses_without_it(family, side):
    oracle = family.write_oracle
    matrix = family.writer.qk(family.write_graph, "2.1", LAST, 5)
    position = LAST if side == "query" else 5
    marginals = {getattr(term, side).name: term.value for term in matrix.terms(marginal=side)}
    for name in (f"L0:h2@{position}", f"L1:h3@{position}", f"L1:mlp@{position}", f"L0:token@{position}"):
        change = torch.zeros_like(oracle.clean.stream[0])
        change[position] = oracle.write(name)
        without = oracle.run({2: lambda x, change=change: x - change}, norms_of=oracle.clean)
        lost = float((oracle.clean.scores[2] - without.scores[2])[1, LAST, 5])
        assert marginals.get(name, 0.0) == pytest.approx(lost, abs=1e-5)

    node = f"L1:h3@{position}"
    (run,) = family.writer.steer(family.write_graph, node, side=side, heads="2.1", scales=[-2]).runs
    for change in run.attention:
        terms = family.writer.qk(family.write_graph, "2.1", change.query, change.key).terms(marginal=side)
        marginal = next(term.value for term in terms if getattr(term, side).name == node)
        assert change.score_after - change.score_before == pytest.approx(-3 * marginal)
    assert run.attention


@pytest.mark.parametrize("node", ["L0:h1@4", "L1:h2k3@7", "L1:mlp@8", "L0:n5@6"])
def test_steering_the_residual_equals_a_hook_on_the_model(family, node):
    if family.family == "attention-only" and not parsed(node)[1].startswith("h"):
        with pytest.raises(ValueError, match=r"MLP|neuron"):
            family.writer.steer(family.write_graph, node, side="residual", scales=[-2])
        return
    oracle = family.write_oracle
    layer, _, _, position = parsed(node)
    change = torch.zeros_like(oracle.clean.stream[0])
    change[position] = -3 * oracle.write(node)
    if node.startswith(f"L{layer}:h"):  # a head writes before its block's MLP reads
        seen = oracle.run(written={layer: change})
    else:
        seen = oracle.run({layer + 1: change.add})
    (run,) = family.writer.steer(family.write_graph, node, side="residual", scales=[-2]).runs
    expected = seen.logits.softmax(-1).topk(5)
    assert [p.probability for p in run.top] == pytest.approx(expected.values.tolist(), rel=1e-5)
    assert run.control != pytest.approx(run.probability, rel=1e-6)
