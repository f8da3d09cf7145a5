"""What one graph explains, with the backward pass that everything about it starts from."""

from dataclasses import dataclass, replace

from attribution.engine.bases.basis import Reader
from attribution.engine.gradients import Gradients, backward
from attribution.engine.objective import Objective
from attribution.engine.twin_gradients import twin_gradients
from attribution.tracing.finding import make_objective
from attribution.tracing.request import TraceRequest
from attribution.tracing.state import PromptState


@dataclass(frozen=True)
class TracedTarget:
    objective: Objective
    gradients: Gradients
    reader: Reader


def traced_target(
    state: PromptState, request: TraceRequest, objective: Objective | None = None
) -> TracedTarget:
    """Runs the backward pass. `objective` is the request's, if the caller has already made it.

    The state has the request's twin, if there is one.
    """
    objective = objective or make_objective(state, request)
    if state.twin is None:
        gradients = backward(state.forward, objective, state.basis.depths)
    else:
        same = replace(request, outputs=objective.outputs, weights=tuple(objective.weight.tolist()))
        objective = replace(objective, twin=make_objective(state.twin, same))
        gradients = twin_gradients(
            state.forward, state.twin.forward, objective, state.basis.depths, request.steps
        )
    return TracedTarget(objective, gradients, Reader(request.reading, gradients.real, gradients.neurons))
