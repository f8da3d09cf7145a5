"""What a plan adds, worked out on a clean pass so that errors stay as they are; and what its controls add."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import normalize

from attribution.analysis.steering.edits import Span
from attribution.analysis.steering.plan import ComponentEdit, SteeringPlan
from attribution.engine.forward import ForwardPass
from attribution.tracing.state import PromptState
from graphs.schema.kinds import TOKEN_DIRECTIONS, Kind
from graphs.schema.sweeps import ControlKind, Side

# Where a change is made: in one input of some heads, in x_l, in what attention writes, or in heads' outputs.
Site = Side | Literal["write", "output"]
Draw = tuple[ControlKind, int]  # one control, with its seed


@dataclass(frozen=True)
class Change:
    """One edit in one layer, at scale 0. Variant 0 is the edit itself, and the others are its controls."""

    site: Site
    rows: slice  # among the positions that are run
    heads: Float[Tensor, "variant head"]  # 1 for a head that gets it; for outputs, what is added to the gain
    vectors: Float[Tensor, "variant row d_model"]  # empty for outputs


def rows_of(span: Span, positions: range) -> slice:
    """Where the span's positions stand among these."""
    inside = span.among(positions)
    return slice(inside.start - positions.start, max(inside.start, inside.stop) - positions.start)


def changes_by_layer(
    state: PromptState, plan: SteeringPlan, clean: ForwardPass, positions: range, draws: Sequence[Draw]
) -> dict[int, list[Change]]:
    """The changes at `positions`, which are the last of the clean pass's. Each draw gives one control."""
    model = state.model
    found = defaultdict(list)
    generators = [torch.Generator().manual_seed(seed) for _, seed in draws]
    for edit in plan.components:
        basis = state.basis_of(edit.node)
        controls = [
            (basis.token_control(edit.node, generator) if kind == "another token" else None)
            or basis.control(edit.node, model.n_tokens, generator)
            for (kind, _), generator in zip(draws, generators, strict=True)
        ]
        rows = rows_of(edit.span, positions)
        site: Site = "write" if edit.side == "residual" and edit.node.depth % 2 else edit.side
        for layer in edit.layers if rows.stop > rows.start else ():
            activation, directions = basis.on(clean).direction(
                edit.node, layer, rows_of(edit.span, clean.span)
            )
            change = amount(edit, activation)[:, None]
            vectors = change * directions
            sizes = change.sign() * vectors.norm(dim=1, keepdim=True)
            others = (sizes * normalize(clean.centre(control(layer)), dim=0) for control in controls)
            heads = vectors.new_zeros(1 + len(draws), model.n_heads)
            heads[:, [head.number for head in edit.heads if head.layer == layer]] = 1
            found[layer].append(Change(site, rows, heads, torch.stack([vectors, *others])))
    orders = [
        [torch.randperm(model.n_heads, generator=generator).tolist() for _ in range(model.n_layers)]
        for generator in generators
        if plan.outputs
    ]
    for output in plan.outputs:
        layer, number = output.head
        edited = _scaled_heads(plan, layer)
        stand_ins = (
            [head for head in order[layer] if head not in edited][edited.index(number)] for order in orders
        )
        gains = clean.residuals[0].new_zeros(1 + len(draws), model.n_heads)
        gains[range(len(gains)), [number, *stand_ins]] = output.value - 1
        found[layer].append(
            Change("output", rows_of(output.span, positions), gains, gains.new_empty(0, 0, 0))
        )
    return found


def control_kinds(plan: SteeringPlan) -> list[ControlKind]:
    """A token's direction, or a part of it, is also set against other tokens' directions."""
    of_tokens = any(edit.node.whole.kind in (*TOKEN_DIRECTIONS, Kind.SAYS) for edit in plan.components)
    return ["random", "another token"] if of_tokens else ["random"]


def amount(edit: ComponentEdit, activation: Float[Tensor, "row"]) -> Float[Tensor, "row"]:
    """The new activation less the old."""
    if edit.mode == "add":
        return torch.full_like(activation, edit.value)
    return edit.value - activation if edit.mode == "set" else (edit.value - 1) * activation


def _scaled_heads(plan: SteeringPlan, layer: int) -> list[int]:
    return sorted({edit.head.number for edit in plan.outputs if edit.head.layer == layer})


def crowded_layers(state: PromptState, plan: SteeringPlan) -> list[int]:
    """The layers in which a control cannot scale as many other heads as the plan does."""
    return [i for i in range(state.model.n_layers) if 2 * len(_scaled_heads(plan, i)) > state.model.n_heads]
