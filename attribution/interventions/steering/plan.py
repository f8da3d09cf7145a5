"""Edits that have been checked against a prompt, each with the heads that it is made in."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations
from typing import Literal, get_args

from jaxtyping import Float
from torch import Tensor

from attribution.engine.bases.basis import Basis
from attribution.engine.bases.subspaces import orthonormal
from attribution.inputs.targets import Direction
from attribution.interventions.steering.edits import Edit, Span, parse_span
from attribution.tracing.objectives import at_every_position, inactive
from attribution.tracing.request import check_exists, last_write
from attribution.tracing.state import PromptState
from graphs.schema.kinds import (
    DICTIONARY_PARTS,
    EMBEDDINGS,
    FEATURES,
    RESTS,
    TARGETS,
    TOKEN_DIRECTIONS,
    WRITES,
    Kind,
)
from graphs.schema.names import Extent, Head, NodeName, with_token_id
from graphs.schema.sweeps import Mode, Side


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
    last_write: int = 0  # the depth of that, for a component that writes again after its birth
    units: Float[Tensor, "rank d_model"] | None = field(default=None, compare=False)  # of a projection

    def __str__(self) -> str:
        return f"{self.node.unit}@{self.span}"

    @property
    def layers(self) -> list[int]:
        """The layers where it is made: a residual edit where it is written, and a side edit in its heads'."""
        if self.side == "residual":
            return list(range(self.node.depth // 2, max(self.node.depth, self.last_write) // 2 + 1))
        return sorted({head.layer for head in self.heads})

    @property
    def first_carrier(self) -> int:
        """The first layer whose heads can carry its change to another position."""
        if self.side == "residual":
            return (self.node.depth + 1) // 2
        return self.layers[0] + (self.side == "query")

    @property
    def has_counterparts(self) -> bool:
        return (
            self.side != "residual" and self.node.kind in FEATURES and self.node.kind not in DICTIONARY_PARTS
        )

    def clashes(self, other: "ComponentEdit") -> bool:
        """Whether both would take away the same activation, as a sum and one of its parts do."""
        first = replace(self.node, position=0)
        second = replace(other.node, position=0)
        same = (first in (second, second.whole) or first.whole == second) and self.side == other.side
        meet = self.side == "residual" or not set(self.heads).isdisjoint(other.heads)
        return same and meet and self.span.overlaps(other.span) and "add" not in (self.mode, other.mode)


@dataclass(frozen=True)
class HeadEdit:
    """It scales a head's output, or sets one of its inputs to the twin's."""

    head: Head
    span: Span
    value: float
    side: Literal["output", "query", "key", "value"] = "output"
    is_everywhere: bool = False  # its span is the default one

    @property
    def first_carrier(self) -> int:
        return self.head.layer + (self.side in ("output", "query"))

    def __str__(self) -> str:
        return str(self.head) if self.is_everywhere else f"{self.head}@{self.span}"


@dataclass(frozen=True)
class SteeringPlan:
    components: Sequence[ComponentEdit]
    whole_heads: Sequence[HeadEdit]
    heads: Sequence[Head]  # edited or watched, and never frozen
    freeze_others: bool
    pair: tuple[int, int] | None  # the query and the key that the sweep is about, if that is known
    twin: Basis | None = None  # if an edit takes its value from there

    @property
    def free_heads(self) -> Sequence[Head] | None:
        return self.heads if self.freeze_others else None

    @property
    def first_layer(self) -> int:
        return self.first_depth // 2

    @property
    def first_depth(self) -> int:
        """That of the first stream that an edit changes, or that an edited head reads."""
        depths = [
            edit.node.depth if edit.side == "residual" else 2 * edit.layers[0] for edit in self.components
        ]
        return min([*depths, *(2 * edit.head.layer for edit in self.whole_heads)])

    @property
    def first_position(self) -> int:
        return min(
            [*(edit.span.start for edit in self.components), *(edit.span.start for edit in self.whole_heads)]
        )


def reach(basis: Basis, node: NodeName) -> range:
    """The layers `l` whose `x_l` has this component."""
    first = (node.depth + 1) // 2
    lasts = node.kind in (*WRITES, *basis.lasting, Kind.PROJECTION)
    return range(first, (basis.forward.n_layers if lasts else first) + 1)


def checked(
    state: PromptState, edit: Edit, side: Side | None, generating: bool, directions: Sequence[Direction]
) -> ComponentEdit | HeadEdit:
    """Turns what a user wrote into an edit of this prompt, or says why it is none.

    `directions` are all that the sweep edits, and give each its number.
    """
    if isinstance(edit.node, Direction):
        units = orthonormal(state.model, edit.node)
        if len(units) > 1 and edit.mode in ("set", "add"):
            raise ValueError(
                f"a subspace has no one activation to {edit.mode}: scale it, or give one direction"
            )
        projection = NodeName(Kind.PROJECTION, int(edit.node.layer), index=directions.index(edit.node))
        where = ":" if edit.at is None else str(edit.at)
        edit = replace(edit, node=f"{projection.unit}@{where}", at=None)
        span = _span(state.extent, edit, where, state.extent.first_position)
        found = checked_component(
            state, replace(projection, position=span.start), span, edit, side, generating
        )
        return replace(found, units=units)
    what, at, where = with_token_id(edit.node, state.extent.token_id).partition("@")
    is_write = at and what.startswith("L") and ":" in what  # as in L5:h5@14, which is a component
    if what[:1].isdigit() or (Head.match(what) and not is_write):
        head = state.extent.head(what)
        span = _span(state.extent, edit, where if at else ":", state.extent.first_position)
        if edit.mode == "scale":
            return HeadEdit(
                head, span, edit.value, is_everywhere=span == Span(state.extent.first_position, None)
            )
        if edit.mode != "twin":
            raise ValueError(f"the output of head {head} has no activation to {edit.mode}: scale it")
        if (side := edit.side or side or "residual") in ("query", "key", "value"):
            return HeadEdit(head, span, 0.0, side)
        write = NodeName(Kind.HEAD, head.layer, span.start, head.number)
        return checked_component(state, write, span, replace(edit, side=side), side, generating)
    if (node := NodeName.match(f"{what}@0")) is None or not at:
        node = NodeName.parse(edit.node)
    if node.kind in RESTS.values():
        whole = what.removesuffix("_rest")
        raise ValueError(
            f"{edit.node} cannot be steered, because it depends on the neurons listed beside it: choose the "
            f"whole, {whole}@{where}, or some neurons"
        )
    if node.kind not in (*EMBEDDINGS, *TARGETS):
        raise ValueError(
            f"{edit.node} cannot be steered: choose an embedding, a head, a neuron, an expert or an MLP, or "
            "with dictionaries a feature or an error. For a direction, give its vector (--direction)"
        )
    span = _span(state.extent, edit, where, _first_position(state.extent, node))
    return checked_component(state, replace(node, position=span.start), span, edit, side, generating)


def checked_component(
    state: PromptState, node: NodeName, span: Span, edit: Edit, side: Side | None, generating: bool
) -> ComponentEdit:
    """The edit of a node, which is at the span's first position."""
    if span.start < _first_position(state.extent, node):
        steerable = "nothing there" if state.extent.first_position else "only embeddings, heads and MLPs"
        raise ValueError(f"position 0 is the sink, and {steerable} can be steered: start {edit.node} at 1")
    state.extent.check_node(node)
    check_exists(state.model, state.dictionaries, node)
    if (side := edit.side or side) is None or side not in get_args(Side):
        given = "not given" if side is None else repr(side)
        raise ValueError(
            f"the side for {edit.node} is {given}: choose one of {', '.join(get_args(Side))} (--side)"
        )
    if side != "residual" and reach(state.basis, node).start == state.model.n_layers:
        raise ValueError(
            f"{edit.node} comes after the last block's heads, so no head reads it: use side residual"
        )

    result = ComponentEdit(
        node, span, edit.mode, edit.value, side, last_write=last_write(state.dictionaries, node)
    )
    may_fire_later = generating and span.stop is None
    if (
        edit.mode != "twin"
        and node.kind not in (*WRITES, *TOKEN_DIRECTIONS, Kind.PROJECTION)
        and (node.kind not in FEATURES or (edit.mode == "scale" and not may_fire_later))
    ):
        found = at_every_position(state.graph_basis, node)
        if set(found.position.tolist()).isdisjoint(span.among(state.forward.span)):
            raise inactive(found, node, str(result), "scaling it would do nothing", "set a value (--set)")
    return result


def _first_position(extent: Extent, node: NodeName) -> int:
    """No dictionary describes position 0."""
    return extent.first_position if node.kind in (*EMBEDDINGS, *WRITES, Kind.PROJECTION) else 1


def _span(extent: Extent, edit: Edit, where: str, first: int) -> Span:
    """The twin ends with the prompt, so its values do not go on through generated tokens."""
    span = parse_span(where, extent, str(edit.node), first)
    return replace(span, stop=span.stop or extent.n_positions) if edit.mode == "twin" else span


def in_heads(basis: Basis, edit: ComponentEdit, heads: Sequence[Head]) -> ComponentEdit:
    """The edit, in those of the heads that read its component."""
    if edit.side == "residual":
        return edit
    return replace(edit, heads=tuple(head for head in heads if head.layer in reach(basis, edit.node)))


def _sets_what_is_absent(basis: Basis, *pair: ComponentEdit) -> bool:
    """Whether one is a token's direction, and the other a part of another token's. That is a swap."""
    parts = [edit for edit in pair if edit.node.kind not in TOKEN_DIRECTIONS]
    if len(parts) != 1 or parts[0].span.stop is None:
        return False
    node = parts[0].node
    activation, _ = basis.direction(node, node.layer, slice(parts[0].span.start, parts[0].span.stop))
    return not activation.any()


def check_plan(basis: Basis, plan: SteeringPlan, position: int) -> None:
    for first, second in combinations(plan.components, 2):
        if first.clashes(second) and not _sets_what_is_absent(basis, first, second):
            raise ValueError(f"{first} and {second} would change one activation twice: keep one of them")
    for one, other in combinations(plan.whole_heads, 2):
        if (one.head, one.side) == (other.head, other.side) and one.span.overlaps(other.span):
            verb = "scale" if one.side == "output" else "set"
            raise ValueError(f"{one} and {other} would {verb} one {one.side} twice: keep one of them")
    edited = {head for edit in plan.components for head in edit.heads} | {
        edit.head for edit in plan.whole_heads
    }
    idle = [str(head) for head in plan.heads if head not in edited]
    if idle and any(edit.side != "residual" for edit in plan.components):
        warnings.warn(f"no node is in the layer of {', '.join(idle)}: watched, not edited", stacklevel=2)

    # A flat sweep would read as a finding, where the edit simply has no path to the prediction.
    edits: list[ComponentEdit | HeadEdit] = [*plan.components, *plan.whole_heads]
    for edit in edits:
        span = edit.span
        ends_before = span.stop is not None and span.stop <= position
        if span.start > position or (ends_before and edit.first_carrier == basis.forward.n_layers):
            warnings.warn(
                f"{edit} cannot change the prediction: no later head can carry it to position {position}",
                stacklevel=2,
            )
