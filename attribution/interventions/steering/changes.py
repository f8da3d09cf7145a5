"""What a plan adds, worked out on a clean pass so that errors stay as they are; and what its controls add."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import normalize

from attribution.engine.bases.basis import Basis
from attribution.interventions.steering.controls import Draw, StandIns
from attribution.interventions.steering.edits import Span
from attribution.interventions.steering.plan import ComponentEdit, HeadEdit, SteeringPlan
from attribution.models.model import Model
from dictionaries.attached import Attached
from graphs.schema.sweeps import Side

# Where a change is made: in one input of some heads, in x_l, in what attention writes, or in heads' outputs.
Site = Side | Literal["write", "output"]


@dataclass(frozen=True)
class Change:
    """One edit in one layer, at scale 0. Variant 0 is the edit itself, and the others are its controls."""

    site: Site
    rows: slice  # among the positions that are run
    heads: Float[Tensor, "variant head"]  # 1 for a head that gets it; for outputs, what is added to the gain
    vectors: Float[Tensor, "variant row d_model"]  # empty for outputs
    goal: Float[Tensor, "row d_head"] | None = None  # what a head's input is set to. `vectors` are as wide


def rows_of(span: Span, positions: range) -> slice:
    """Where the span's positions stand among these."""
    inside = span.among(positions)
    return slice(inside.start - positions.start, max(inside.start, inside.stop) - positions.start)


def changes_by_layer(
    basis: Basis,
    model: Model,
    dictionaries: Attached | None,
    plan: SteeringPlan,
    positions: range,
    draws: Sequence[Draw],
) -> dict[int, list[Change]]:
    """The changes at `positions`, which are the last of the clean pass's. Each draw gives one control."""
    clean = basis.forward
    nodes = [edit.node for edit in plan.components]
    found = defaultdict(list)
    generators = [torch.Generator().manual_seed(seed) for _, seed in draws]
    drawing = [(kind, generator) for (kind, _), generator in zip(draws, generators, strict=True)]
    for edit in plan.components:
        stand_ins = StandIns(basis, model, dictionaries, edit, nodes, drawing)
        rows = rows_of(edit.span, positions)
        site: Site = "write" if edit.side == "residual" and edit.node.depth % 2 else edit.side
        directions: list[Tensor] = []
        so_far: Tensor | float = 0.0  # a residual edit stays in the stream, so later layers add the rest
        for layer in edit.layers if rows.stop > rows.start else ():
            activation, sign, vectors = added(basis, plan.twin, edit, layer)
            sizes = (sign * vectors.norm(dim=1))[:, None]
            # An active peer comes with its own sign, and must shrink or grow as the edited component does.
            growths = sizes.where(activation[:, None] >= 0, -sizes)
            if edit.side != "residual" or not directions:
                directions = stand_ins.directions(layer, edit.span.among(positions))
            others = (
                (growths if kind == "active" else sizes) * normalize(clean.centre(direction), dim=1)
                for (kind, _), direction in zip(draws, directions, strict=True)
            )
            heads = vectors.new_zeros(1 + len(draws), model.n_heads)
            heads[:, [head.number for head in edit.heads if head.layer == layer]] = 1
            every = torch.stack([vectors, *others])
            found[layer].append(Change(site, rows, heads, every - so_far))
            so_far = every if edit.side == "residual" else so_far
    orders = [
        [torch.randperm(model.n_heads, generator=generator).tolist() for _ in range(model.n_layers)]
        for generator in generators
        if plan.whole_heads
    ]
    for whole in plan.whole_heads:
        layer, number = whole.head
        rows = rows_of(whole.span, positions)
        if whole.side != "output":
            found[layer].append(_to_twins_input(basis, plan, whole, positions, generators))
            continue
        edited = _scaled_heads(plan, layer)
        other_heads = (
            [head for head in order[layer] if head not in edited][edited.index(number)] for order in orders
        )
        gains = clean.residuals[0].new_zeros(1 + len(draws), model.n_heads)
        gains[range(len(gains)), [number, *other_heads]] = whole.value - 1
        found[layer].append(Change("output", rows, gains, gains.new_empty(0, 0, 0)))
    return found


def added(
    basis: Basis, twin: Basis | None, edit: ComponentEdit, layer: int
) -> tuple[Float[Tensor, "row"], Float[Tensor, "row"], Float[Tensor, "row d_model"]]:
    """At the edit's positions: the clean activation, the sign of its change, and what is added."""
    clean = basis.forward
    activation, directions = _component(basis, edit, layer, rows_of(edit.span, clean.span))
    if edit.mode != "twin":
        change = _amount(edit, activation)
        return activation, change.sign(), change[:, None] * directions
    assert twin is not None
    inside = edit.span.among(clean.span)
    there, of_twin = _component(twin, edit, layer, slice(inside.start, inside.stop))
    vectors = there[:, None] * of_twin - activation[:, None] * directions
    return activation, torch.where(there > activation, 1, -1), vectors


def _component(basis: Basis, edit: ComponentEdit, layer: int, rows: slice) -> tuple[Tensor, Tensor]:
    """As `Basis.direction`. The activation of a direction is the coordinate, and of a subspace the length."""
    if edit.units is None:
        return basis.direction(edit.node, layer, rows)
    sizes = basis.forward.residuals[edit.node.layer][rows] @ edit.units.T
    if len(edit.units) == 1:
        return sizes[:, 0], edit.units.expand(len(sizes), -1)
    return sizes.norm(dim=1), normalize(sizes, dim=1) @ edit.units


def _amount(edit: ComponentEdit, activation: Float[Tensor, "row"]) -> Float[Tensor, "row"]:
    """The new activation less the old."""
    if edit.mode == "add":
        return torch.full_like(activation, edit.value)
    return edit.value - activation if edit.mode == "set" else (edit.value - 1) * activation


def _to_twins_input(
    basis: Basis,
    plan: SteeringPlan,
    edit: HeadEdit,
    positions: range,
    generators: Sequence[torch.Generator],
) -> Change:
    assert plan.twin is not None
    layer, number = edit.head
    inside = list(edit.span.among(positions))
    clean, goal = (
        getattr(side.forward.block_pass(layer).attention.heads, edit.side)[number, inside]
        for side in (basis, plan.twin)
    )
    sizes = (goal - clean).norm(dim=1, keepdim=True)
    drawn = (torch.randn(clean.shape[1], generator=generator).to(clean) for generator in generators)
    heads = clean.new_zeros(1 + len(generators), basis.forward.transformer.blocks.shape.n_heads)
    heads[:, number] = 1
    vectors = torch.stack([goal - clean, *(sizes * normalize(direction, dim=0) for direction in drawn)])
    return Change(edit.side, rows_of(edit.span, positions), heads, vectors, goal)


def _scaled_heads(plan: SteeringPlan, layer: int) -> list[int]:
    scaled = (edit.head for edit in plan.whole_heads if edit.side == "output")
    return sorted({head.number for head in scaled if head.layer == layer})


def crowded_layers(model: Model, plan: SteeringPlan) -> list[int]:
    """The layers in which a control cannot scale as many other heads as the plan does."""
    return [i for i in range(model.n_layers) if 2 * len(_scaled_heads(plan, i)) > model.n_heads]
