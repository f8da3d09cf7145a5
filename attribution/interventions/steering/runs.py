"""Every run of a sweep, in batches, from the first edited layer and position."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor

from attribution.engine.forward import ForwardPass
from attribution.engine.objective import Objective, value_on
from attribution.interventions.steering.activation_edit import SteeringEdit
from attribution.interventions.steering.attention import queries_and_keys
from attribution.interventions.steering.changes import changes_by_layer
from attribution.interventions.steering.controls import Draw
from attribution.interventions.steering.plan import SteeringPlan
from attribution.models.runner import run
from attribution.models.sublayers.block import BlockPass
from attribution.models.sublayers.experts import routing_of
from attribution.tracing.memory import Budget
from attribution.tracing.state import PromptState
from graphs.schema.kinds import Kind
from graphs.schema.names import Head

_RECORD_BYTES = 200  # that a run takes in the result


@dataclass(frozen=True)
class Runs:
    """The edit's runs stand first, one for each scale, and then each control's."""

    final: Float[Tensor, "run d_model"]  # x_L at the prediction
    values: Float[Tensor, "run"]  # of the objective, or zeros if there is none
    watched: dict[Head, Float[Tensor, "scale 2 position d_head"]]  # the heads' queries and keys
    router_logits: Float[Tensor, "run expert"]  # if the objective is an expert, where that is. Or else none


def check_room(forward: ForwardPass, budget: Budget, plan: SteeringPlan, n_scales: int, n_draws: int) -> None:
    """Refuses a sweep whose results and controls cannot be held. The runs themselves are batched."""
    x = forward.residuals[0]
    n_runs = n_scales * (1 + n_draws)
    edited_rows = sum(len(edit.layers) * len(edit.span.among(forward.span)) for edit in plan.components)
    vectors = (n_runs + (1 + n_draws) * edited_rows) * x.shape[1]
    watched = (len(plan.heads) + 1) * n_scales * 2 * len(x) * forward.transformer.blocks.shape.d_head
    n_bytes = x.itemsize * (vectors + watched) + _RECORD_BYTES * n_runs
    budget.make_room(n_bytes, f"a sweep of {n_runs:,} runs", "use fewer scales or controls")


def run_all(
    state: PromptState,
    plan: SteeringPlan,
    position: int,
    scales: Sequence[float],
    draws: Sequence[Draw],
    objective: Objective | None,
) -> Runs:
    model = state.model
    clean = state.forward
    first = plan.first_layer
    start = min(
        plan.first_position, position, position if objective is None else objective.outputs[0].position
    )
    changes = changes_by_layer(state.basis, model, state.dictionaries, plan, clean.span[start:], draws)
    variants = torch.arange(1 + len(draws), device=model.device).repeat_interleave(len(scales))
    strengths = (1 - clean.residuals[0].new_tensor(scales)).repeat(1 + len(draws))
    node = None if objective is None else objective.outputs[0]
    expert = node if node is not None and node.kind == Kind.EXPERT else None
    logits = strengths[:0]
    if expert is not None:
        logits = routing_of(clean.block_pass(expert.layer).mlp).logits[expert.position]
    runs = Runs(
        router_logits=logits.repeat(len(strengths), 1),
        final=strengths.new_empty(len(strengths), model.d_model),
        values=torch.zeros_like(strengths),
        watched={head: queries_and_keys(clean, head).repeat(len(scales), 1, 1, 1) for head in plan.heads},
    )
    if objective is not None:  # which stays so if every edit comes after it
        runs.values[:] = objective.total(clean.stream(objective.depth))
    step = state.budget.batch_size

    def record(batch: slice, edit: SteeringEdit, layer: int, done: BlockPass) -> None:
        for head in (head for head in plan.heads if head.layer == layer and batch.start < len(scales)):
            watched = queries_and_keys(clean, head, done.attention.heads)
            runs.watched[head][batch] = watched[: len(scales) - batch.start]
        if objective is not None and objective.depth // 2 == layer:
            runs.values[batch] = _value_in_block(objective, edit, done)
        if expert is not None and expert.layer == layer:
            runs.router_logits[batch] = routing_of(done.mlp).logits[:, expert.position - clean.span.stop]

    is_last_read = objective is not None or any(head.layer == model.n_layers - 1 for head in plan.heads)
    for batch in (slice(i, i + step) for i in range(0, len(variants), step)):
        edit = SteeringEdit(
            clean, plan.free_heads, changes, clean.positions[start:], variants[batch], strengths[batch]
        )
        x, _ = run(
            model.transformer,
            clean.residuals[first][start:].expand(len(edit.variant), -1, -1),
            [edit],
            record=partial(record, batch, edit),
            prefix=clean.prefix(start),
            first_layer=first,
            only_last=position == clean.span[-1] and not is_last_read,
        )
        runs.final[batch] = x[:, position - clean.span.stop]
        if objective is not None and objective.depth == 2 * model.n_layers:
            runs.values[batch] = value_on(clean, objective, x)
    return runs


def _value_in_block(objective: Objective, edited: SteeringEdit, done: BlockPass) -> Tensor:
    """A score or a head's write is read from the head's own inputs, which may be edited apart."""
    if objective.of_attention is not None:
        return objective.of_attention.value(done.attention)
    if objective.of_heads is None:
        return value_on(
            edited.clean, objective, done.mlp.input if objective.depth % 2 else done.attention.input
        )
    value = objective.of_heads(done.attention.heads)
    node = objective.outputs[0]
    if node.kind == Kind.HEAD_KEY:
        return value * edited.gains(node.layer)[:, node.position - edited.clean.span.stop, node.index]
    return value
