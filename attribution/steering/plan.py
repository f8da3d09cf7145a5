"""Edits that have been checked against a prompt, each with the heads that it is made in."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from typing import get_args

from attribution.engine.activations import Activations
from attribution.engine.finding import at_every_position, inactive
from attribution.engine.request import check_feature
from attribution.steering.edits import Edit, Span, parse_span
from graphs.names import Head, Kind, NodeName
from graphs.sweeps import Mode, Side


@dataclass(frozen=True)
class ComponentEdit:
    node: NodeName  # at the span's first position
    span: Span
    mode: Mode
    value: float
    side: Side
    heads: tuple[Head, ...] = ()  # those whose input it changes; none on the residual side
    counterpart_of: str | None = None
    cosine: float | None = None

    def __str__(self) -> str:
        return f"{str(self.node).partition('@')[0]}@{self.span}"

    @property
    def layers(self) -> list[int]:
        """A residual edit is made once, at birth. A side edit is made in each layer of its heads."""
        return [self.node.layer] if self.side == "residual" else sorted({head.layer for head in self.heads})

    @property
    def has_counterparts(self) -> bool:
        return self.side != "residual" and self.node.kind == Kind.FEATURE

    def clashes(self, other: "ComponentEdit") -> bool:
        """Both would take away the same activation."""
        same = replace(self.node, position=0) == replace(other.node, position=0) and self.side == other.side
        meet = self.side == "residual" or not set(self.heads).isdisjoint(other.heads)
        return same and meet and self.span.overlaps(other.span) and "add" not in (self.mode, other.mode)


@dataclass(frozen=True)
class OutputEdit:
    head: Head
    span: Span
    value: float

    def __str__(self) -> str:
        return str(self.head) if self.span == Span(1, None) else f"{self.head}@{self.span}"


@dataclass(frozen=True)
class Plan:
    components: Sequence[ComponentEdit]
    outputs: Sequence[OutputEdit]
    heads: Sequence[Head]  # edited or watched, and never frozen
    freeze_others: bool
    pair: tuple[int, int] | None  # the query and the key that the sweep is about, if that is known

    @property
    def first_layer(self) -> int:
        return min(
            [*(edit.layers[0] for edit in self.components), *(edit.head.layer for edit in self.outputs)]
        )

    @property
    def first_position(self) -> int:
        return min(
            [*(edit.span.start for edit in self.components), *(edit.span.start for edit in self.outputs)]
        )


def reach(run: Activations, node: NodeName) -> range:
    """The layers whose residual it is a component of."""
    is_feature = node.kind == Kind.FEATURE
    return run.dictionaries.layers[node.layer].reach if is_feature else range(node.layer, node.layer + 1)


def checked(run: Activations, edit: Edit, side: Side | None, generating: bool) -> ComponentEdit | OutputEdit:
    what, at, where = edit.node.partition("@")
    if what[:1].isdigit():
        head = run.extent.head(what)
        if edit.mode != "scale":
            raise ValueError(f"the output of head {head} has no activation to {edit.mode}: scale it")
        return OutputEdit(head, parse_span(where if at else ":", run.extent, edit.node), edit.value)
    if (node := NodeName.match(f"{what}@0")) is None or not at:
        node = NodeName.parse(edit.node)
    if node.kind not in (Kind.FEATURE, Kind.ERROR, Kind.TOKEN, Kind.POSITION):
        raise ValueError(f"{edit.node} cannot be steered: choose a feature, an error, an embedding or a head")
    if (span := parse_span(where, run.extent, edit.node)).start == 0:
        raise ValueError(f"position 0 is the sink, and has no components to steer: start {edit.node} at 1")
    check_feature(run.dictionaries, node := run.extent.node(f"{what}@{span.start}"))
    if (side := edit.side or side) is None or side not in get_args(Side):
        raise ValueError(f"the side for {edit.node} is {side!r}: choose one of {', '.join(get_args(Side))}")
    if side != "residual" and node.layer == run.model.n_layers:
        raise ValueError(f"{edit.node} comes after the last block, so no head reads it: use side residual")

    result, found = (
        ComponentEdit(node, span, edit.mode, edit.value, side),
        at_every_position(run, node, node.layer),
    )
    may_fire_later = generating and span.stop is None
    needs_to_be_there = node.kind != Kind.FEATURE or (edit.mode == "scale" and not may_fire_later)
    if needs_to_be_there and set(found.position.tolist()).isdisjoint(span.among(range(len(run.token_ids)))):
        raise inactive(found, node, str(result), "scaling it would do nothing", "set a value (--set)")
    return result


def in_heads(run: Activations, edit: ComponentEdit, heads: Sequence[Head]) -> ComponentEdit:
    """With those of the heads that read it."""
    if edit.side == "residual":
        return edit
    return replace(edit, heads=tuple(head for head in heads if head.layer in reach(run, edit.node)))


def check_plan(run: Activations, plan: Plan, position: int) -> None:
    for first, second in combinations(plan.components, 2):
        if first.clashes(second):
            raise ValueError(f"{first} and {second} would change one activation twice: keep one of them")
    for one, other in combinations(plan.outputs, 2):
        if one.head == other.head and one.span.overlaps(other.span):
            raise ValueError(f"{one} and {other} would scale one output twice: keep one of them")
    edited = {head for edit in plan.components for head in edit.heads} | {edit.head for edit in plan.outputs}
    idle = [str(head) for head in plan.heads if head not in edited]
    if idle and any(edit.side != "residual" for edit in plan.components):
        warnings.warn(f"no node is in the layer of {', '.join(idle)}: watched, not edited", stacklevel=2)

    # A flat sweep would read as a finding, where the edit simply has no path to the prediction.
    movers = [(str(e), e.span, e.layers[0] + (e.side == "query")) for e in plan.components]
    for name, span, first_mover in [*movers, *((str(e), e.span, e.head.layer + 1) for e in plan.outputs)]:
        ends_before = span.stop is not None and span.stop <= position
        if span.start > position or (ends_before and first_mover == run.model.n_layers):
            warnings.warn(
                f"{name} cannot change the prediction: no later head can carry it to position {position}",
                stacklevel=2,
            )
