"""From names to the components of one prompt, and from a request to the number that it explains."""

from dataclasses import dataclass, replace

import torch

from attribution.engine.bases.basis import Basis, Reader
from attribution.engine.bases.differences import GraphBasis
from attribution.engine.components import Components, names_of
from attribution.engine.forward import ForwardPass
from attribution.engine.gradients import Gradients, backward
from attribution.engine.integrated_gradients import twin_gradients
from attribution.engine.objective import (
    Objective,
    linear_objective,
    logit_objective,
    metric_objective,
    score_objective,
)
from attribution.models.sublayers.experts import routing_of
from attribution.tracing.metrics import runnable
from attribution.tracing.request import LIKELIEST, TraceRequest
from graphs.schema.kinds import FEATURES, TOKEN_DIRECTIONS, Kind
from graphs.schema.names import NodeName

_SHOWN_PLACES = 10
_MOST_LOGITS = 10
_COVERED_PROBABILITY = 0.95


def at_every_position(basis: GraphBasis, node: NodeName) -> Components:
    """The components with the node's name but for its position, where they are born."""
    born = basis.components(node.depth)
    return born[
        (born.kind == node.kind)
        & (born.index == node.index)
        & (born.key == node.key)
        & (born.layer == node.layer)
    ]


def find_component(basis: GraphBasis, node: NodeName, so: str) -> Components:
    """The component of that name. `so` tells the user what follows from a feature not being active."""
    if node.kind in TOKEN_DIRECTIONS:
        raise ValueError(f"{node} is a sum, and has no inputs: choose its token's own part or a class")
    alike = at_every_position(basis, node)
    if len(found := alike.at(node.position)):
        return found
    raise inactive(alike, node, str(node), so, "choose a feature from the graph or from a term matrix")


def inactive(alike: Components, node: NodeName, name: str, so: str, remedy: str) -> ValueError:
    """The error for a component that is not there. `alike` are those at its other positions."""
    if node.kind not in FEATURES:
        return ValueError(
            f"{name} does not exist: layer {node.layer} has no {node.kind.word} components there"
        )
    if not len(alike):
        return ValueError(f"{name} is not active anywhere in this prompt, so {so}: {remedy}")
    places = ", ".join(map(str, alike.position[:_SHOWN_PLACES].tolist()))
    return ValueError(f"{name} is not active, so {so}: {remedy}; it is active at {places}")


def _check_chosen(forward: ForwardPass, node: NodeName) -> None:
    shape = forward.transformer.blocks.shape
    if shape.n_experts and node.kind in (Kind.EXPERT, Kind.NEURON):
        expert = node.index if node.kind == Kind.EXPERT else node.index // shape.expert_width
        chosen = routing_of(forward.block_pass(node.layer).mlp).chosen[node.position].tolist()
        if expert not in chosen:
            raise ValueError(
                f"{node} writes nothing, since the router chose experts {', '.join(map(str, chosen))} there: "
                f"choose one of those, or ask why with qk --expert L{node.layer}:e{expert}@{node.position}"
            )


def make_objective(basis: Basis, request: TraceRequest) -> Objective:
    forward = basis.forward
    first = request.outputs[0]
    if first.kind == Kind.LOGIT:
        outputs = _likeliest(forward, request) if request.wants_likeliest else request.outputs
        return logit_objective(forward, outputs, request.against, request.weights)
    if request.metric is not None:
        return metric_objective(forward, request.outputs, runnable(request.metric))
    if first.kind == Kind.QUERY:
        return score_objective(forward, request.outputs)
    if first.kind == Kind.DIRECTION:
        vector = torch.from_numpy(request.direction).to(forward.residuals[0].dtype).to(forward.tokens.device)
        return linear_objective(forward, first, first.depth - 2, forward.centre(vector), vector.new_zeros(1))
    _check_chosen(forward, first)
    names = names_of([first], forward.tokens.device)
    basis = basis.opening(names)
    if request.reading == "encoder" and first.kind == Kind.FEATURE:  # by which an inactive one reads too
        activation, decoder = basis.direction(first, first.layer, slice(first.position, first.position + 1))
        component = Components.of(first.depth, names, decoder, activation)
    else:
        so = "only the encoder reading can trace it" if first.kind == Kind.FEATURE else "it has no inputs"
        component = find_component(basis, first, so)
    return basis.objective(component, Reader(request.reading, {}))


def _likeliest(forward: ForwardPass, request: TraceRequest) -> tuple[NodeName, ...]:
    """The likeliest tokens until they cover most of the probability, or against a rival the first alone."""
    probabilities = forward.probabilities(request.position)
    top = probabilities.topk(min(_MOST_LOGITS, len(probabilities)))
    tokens = top.indices[top.values.cumsum(0) - top.values < _COVERED_PROBABILITY].tolist()
    if request.against is not None:
        tokens = [token for token in top.indices.tolist() if token != request.against][:1]
    return tuple(replace(request.outputs[0], index=token) for token in tokens)


def as_asked(forward: ForwardPass, request: TraceRequest) -> TraceRequest:
    """A graph's request, with its targets left open again if they are those that a trace takes by default."""
    first = request.outputs[0]
    if first.kind != Kind.LOGIT or request.weights or request.outputs != _likeliest(forward, request):
        return request
    return replace(request, outputs=(replace(first, index=LIKELIEST),))


def odds_tokens(forward: ForwardPass, request: TraceRequest) -> list[int]:
    """The tokens whose log-odds a request asks about, if it is of plain tokens: its own, or the likeliest.

    A logit less the vocabulary's mean would reward the heads that raise every likely token.
    """
    if request.outputs[0].kind != Kind.LOGIT or request.against is not None or request.weights:
        return []
    outputs = _likeliest(forward, request)[:1] if request.wants_likeliest else request.outputs
    has_others = len(outputs) < len(forward.probabilities(request.position))
    return [node.index for node in outputs] if has_others else []


@dataclass(frozen=True)
class TracedTarget:
    objective: Objective
    gradients: Gradients
    reader: Reader


def traced_target(
    basis: Basis, twin: Basis | None, request: TraceRequest, objective: Objective | None = None
) -> TracedTarget:
    """Runs the backward pass. `objective` is the request's, if the caller has already made it.

    `twin` is that of the request's counterfactual, if it has one.
    """
    objective = objective or make_objective(basis, request)
    if twin is None:
        gradients = backward(basis.forward, objective, basis.depths)
    else:
        same = replace(request, outputs=objective.outputs, weights=tuple(objective.weight.tolist()))
        objective = replace(objective, twin=make_objective(twin, same))
        gradients = twin_gradients(basis.forward, twin.forward, objective, basis.depths, request.steps)
    return TracedTarget(objective, gradients, Reader(request.reading, gradients.real, gradients.neurons))
