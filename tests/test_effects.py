"""Effects against autograd through the Hugging Face model, and influence against its definition."""

import numpy as np
import pytest
import tiny
import torch


def weighted_target(graph, logits):
    weights = torch.tensor([t.probability for t in graph.targets], dtype=torch.float64)
    return weights @ (logits[[t.token_id for t in graph.targets]] - logits.mean())


@pytest.mark.parametrize("field", ["effect", "frozen_effect"])
def test_effect_is_the_gradient_dotted_with_the_component(each, field):
    oracle, x = each.oracle, each.oracle.clean.stream[0].clone().requires_grad_()
    seen = oracle.run({0: lambda _: x}) if field == "effect" else oracle.frozen(0, x)
    gradients = torch.autograd.grad(
        weighted_target(each.graph, seen.uncapped[-1]), list(seen.stream.values())
    )
    nodes = [node for node in each.graph.nodes() if node.kind != "logit"]
    expected = [float(gradients[n.layer][n.position] @ oracle.components[n.name]) for n in nodes]
    assert [getattr(node, field) for node in nodes] == pytest.approx(expected, abs=1e-9)


def test_a_single_targets_effects_are_in_its_own_units(gpt2):
    target = gpt2.graph.targets[0]
    graph = gpt2.tracer.trace(tiny.PROMPT, target=target.token_id)
    edges = graph.edges(target=f"logit:{target.token_id}")
    assert [graph.node(e.source).frozen_effect for e in edges] == pytest.approx([e.weight for e in edges])


def test_head_effects_are_attention_times_its_gradient(each):
    x = each.oracle.clean.stream[0].clone().requires_grad_()
    seen = each.oracle.run({0: lambda _: x})
    gradients = torch.autograd.grad(
        weighted_target(each.graph, seen.uncapped[-1]), list(seen.patterns.values())
    )
    cells = {
        (f"{layer}.{head}", query, key): (layer, (head, query, key))
        for layer in range(tiny.N_LAYERS)
        for head in range(tiny.N_HEADS)
        for query in range(len(x))
        for key in range(1, query)
        if seen.patterns[layer][head, query, key] * gradients[layer][head, query, key]
    }
    found = each.graph.heads()
    assert sorted((h.head, h.query, h.key) for h in found) == sorted(cells)
    for row in found:
        layer, cell = cells[row.head, row.query, row.key]
        attention = seen.patterns[layer][cell].item()
        assert (row.attention, row.effect) == pytest.approx(
            (attention, attention * gradients[layer][cell].item())
        )
    sizes = [abs(row.effect) for row in found]
    assert sizes == sorted(sizes, reverse=True)


def test_predictions_are_the_models(each):
    top = each.oracle.clean.logits.softmax(-1).topk(10)
    assert [p.token_id for p in each.graph.predictions] == top.indices.tolist()
    assert [p.probability for p in each.graph.predictions] == pytest.approx(top.values.tolist())


@pytest.mark.parametrize("max_nodes", [None, 45])
def test_influence_and_scores_follow_their_definitions(gpt2, max_nodes):
    """With a dense matrix over the unpruned graph, in which a pruned node absorbs as an error does."""
    full = gpt2.graph
    graph = gpt2.tracer.trace(tiny.PROMPT, target=[t.token_id for t in full.targets], max_nodes=max_nodes)
    names = [node.name for node in full.nodes()]
    kinds, row = np.array([node.kind for node in full.nodes()]), {name: i for i, name in enumerate(names)}
    kept = np.isin(names, [node.name for node in graph.nodes()])
    sizes = np.zeros((len(names), len(names)))
    for edge in full.edges():
        sizes[row[edge.target], row[edge.source]] = abs(edge.weight)
    passes = kept & np.isin(kinds, ["feature", "logit"])
    sizes[~passes] = 0
    normalised = sizes * ~np.isin(kinds, ["bias", "sink"])
    normalised[passes] /= normalised[passes].sum(1, keepdims=True)
    w = np.zeros(len(names))
    w[[row[f"logit:{t.token_id}"] for t in full.targets]] = [t.probability for t in full.targets]
    influence = w @ np.linalg.inv(np.eye(len(names)) - normalised)

    nodes, scores = graph.nodes(), graph.scores
    assert [n.influence for n in nodes] == pytest.approx([influence[row[n.name]] for n in nodes], abs=1e-12)
    embeddings, errors = kept & np.isin(kinds, ["token", "position"]), kept & (kinds == "error")
    expected = [influence[part].sum() / w.sum() for part in (embeddings, errors, ~kept)]
    assert [scores.replacement, scores.error, scores.pruned] == pytest.approx(expected)
    assert (scores.pruned > 0) == (max_nodes is not None)

    def weighted(matrix, sources):
        return np.average(
            matrix[passes][:, sources].sum(1) / matrix[passes].sum(1), weights=influence[passes]
        )

    assert scores.completeness == pytest.approx(weighted(normalised, kept & ~errors))
    assert scores.bias == pytest.approx(weighted(sizes, kinds == "bias"))
    assert scores.sink == pytest.approx(weighted(sizes, kinds == "sink"))
