"""Targets that are one number made from many logits, against the real model and autograd."""

import pytest
import tiny
import torch
from oracle import stock_model

import graphs

LIKELY, UNLIKELY = [5, 6, 7], [8, 9]


def real(setup, token_ids, metric):
    """The metric, and its gradient by the embeddings dotted with each token's."""
    model = stock_model(setup.model, "eager")
    embeddings = model.get_input_embeddings()(torch.tensor([token_ids])).requires_grad_()
    value = metric(model(inputs_embeds=embeddings).logits[0, -1])
    (gradient,) = torch.autograd.grad(value, embeddings)
    return float(value.detach()), (gradient * embeddings.detach())[0].sum(-1).tolist()


def entropy(logits):
    return -(logits.softmax(0) * logits.log_softmax(0)).sum()


CASES = {
    "probability": (
        {"target": LIKELY, "against": UNLIKELY, "metric": "probability"},
        lambda logits: logits.softmax(0)[LIKELY].sum() - logits.softmax(0)[UNLIKELY].sum(),
    ),
    "log-probability": (
        {"target": LIKELY, "metric": "log-probability"},
        lambda logits: logits.log_softmax(0)[LIKELY].mean(),
    ),
    "weights": (
        {"target": {5: 2.0, 9: -0.5}, "metric": "log-probability"},
        lambda logits: 2 * logits.log_softmax(0)[5] - 0.5 * logits.log_softmax(0)[9],
    ),
    "function": ({"target": entropy}, entropy),
}


@pytest.mark.parametrize("family", ["gpt2", "gemma2"])  # which caps its logits
@pytest.mark.parametrize("case", CASES)
def test_a_metric_has_the_models_value_and_gradient(setups, family, case):
    setup = setups(family)
    asked, metric = CASES[case]
    graph = setup.writer.trace(tiny.PROMPT, max_nodes=None if case == "function" else 300, **asked)
    value, effects = real(setup, graph.token_ids, metric)
    (output,) = graph.outputs
    assert (output.name, output.value) == ("metric:3@8", pytest.approx(value, abs=1e-6))
    tokens = [node for node in graph.nodes() if node.kind == "token"]
    assert [node.effect for node in tokens] == pytest.approx([effects[n.position] for n in tokens], abs=1e-5)
    assert tokens and setup.writer.verify(graph, ablations=0).passed


def test_a_set_against_a_set_is_a_difference_of_mean_logits(gpt2):
    graph = gpt2.tracer.trace(tiny.PROMPT, target=LIKELY, against=UNLIKELY, max_nodes=40)
    value, _ = real(gpt2, graph.token_ids, lambda logits: logits[LIKELY].mean() - logits[UNLIKELY].mean())
    assert graph.outputs[0].value == pytest.approx(value)
    assert graph.outputs[0].label.startswith("the mean logit of")


def test_a_saved_metric_is_steered_and_expanded_as_it_was_traced(gpt2, tmp_path):
    asked, _ = CASES["probability"]
    gpt2.tracer.trace(tiny.PROMPT, max_nodes=40, **asked).save(tmp_path / "g.h5")
    graph = graphs.load(tmp_path / "g.h5")
    sweep = gpt2.tracer.steer(graph, "1.1", scales=[1, 0])
    assert sweep.traced == graph.outputs[0].label
    assert sweep.runs[0].value == pytest.approx(graph.outputs[0].value) != sweep.runs[1].value
    assert gpt2.tracer.verify(gpt2.tracer.expand(graph, "metric:3@8"), ablations=0).passed


def test_a_function_is_given_again_to_a_graph_from_a_file(gpt2, tmp_path):
    tracer = gpt2.tracer
    tracer.trace(tiny.PROMPT, target=entropy, max_nodes=40).save(tmp_path / "g.h5")
    graph = graphs.load(tmp_path / "g.h5")
    with pytest.raises(ValueError, match=r"function entropy .* with_function|Tracer\.with_function"):
        tracer.verify(graph)
    with pytest.warns(UserWarning, match="reports the next token"):
        assert not tracer.steer(graph, "1.1", scales=[0]).traced
    assert tracer.qk(graph, "1.1", 8, 2).terms(1)[0].effect is None
    with pytest.raises(ValueError, match="not traced with this function"):
        tracer.with_function(graph, lambda logits: logits[5])
    assert tracer.verify(tracer.with_function(graph, entropy), ablations=0).passed


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ({"metric": "probability"}, "needs the tokens"),
        ({"target": 5, "metric": "loss"}, "choose one of logit, log-probability, probability"),
        ({"target": 5, "metric": entropy}, "give a function as the target"),
        ({"target": LIKELY, "against": [7, 8]}, "both a target and"),
        ({"target": {5: 1}, "against": UNLIKELY}, "negative weights"),
        ({"target": entropy, "against": 5}, "whole metric"),
        ({"target": lambda logits: logits[:2]}, "one differentiable number"),
        ({"target": lambda logits: logits[5].item()}, "one differentiable number"),
        ({"target": "L1:error@3", "metric": "logit"}, "metric is of tokens"),
    ],
)
def test_a_metric_that_makes_no_sense_is_refused(gpt2, asked, message):
    with pytest.raises(ValueError, match=message):
        gpt2.tracer.trace(tiny.PROMPT, **asked)
