"""The directions that stand in for an edit's own in its controls, and the words that say what they are."""

from collections.abc import Sequence

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from attribution.engine.bases.basis import Control
from attribution.engine.components import Components
from attribution.interventions.steering.plan import ComponentEdit, SteeringPlan
from attribution.tracing.state import PromptState
from graphs.schema.kinds import EMBEDDINGS, KINDS, TOKEN_DIRECTIONS, Kind
from graphs.schema.names import NodeName
from graphs.schema.sweeps import ControlKind

Draw = tuple[ControlKind, int]  # one control, with its seed

_POSITIONS_AT_A_TIME = 32


def control_kinds(state: PromptState, plan: SteeringPlan) -> dict[ControlKind, str]:
    """The kinds of control that suit the plan, each with what it puts in the edits' place."""
    nodes = [edit.node for edit in plan.components]
    random = [f"{state.basis_of(node).control_name(node)}, at the same norm" for node in nodes]
    random += [
        "other heads of the same layer"
        if edit.side == "output"
        else "Gaussian directions in the same head, at the same norm"
        for edit in plan.whole_heads
    ]
    kinds: dict[ControlKind, str] = {"random": "; ".join(dict.fromkeys(random))}
    if any(node.whole.kind in (*TOKEN_DIRECTIONS, Kind.SAYS) for node in nodes):
        kinds["another token"] = "random tokens' directions, at the same norm"
    peers = [state.basis_of(node).peers_name(node) for node in nodes if node.kind not in EMBEDDINGS]
    if peers:
        kinds["active"] = f"{' and '.join(dict.fromkeys(peers))} at the same position and norm"
    return kinds


class StandIns:
    """One edit's controls. Where a harder kind has nothing to draw from, it takes a random direction."""

    def __init__(
        self,
        state: PromptState,
        plan: SteeringPlan,
        edit: ComponentEdit,
        draws: Sequence[tuple[ControlKind, torch.Generator]],
    ) -> None:
        self._basis = state.basis_of(edit.node)
        self._edit = edit
        self._edited = [other.node for other in plan.components]
        self._draws = draws
        self._controls: list[Control] = [
            (self._basis.token_control(edit.node, generator) if kind == "another token" else None)
            or self._basis.control(edit.node, state.model.n_tokens, generator)
            for kind, generator in draws
        ]

    def directions(self, layer: int, positions: range) -> list[Float[Tensor, "position d_model"]]:
        """For each control, a direction of any length at each of these positions."""
        found = [control(layer).repeat(len(positions), 1) for control in self._controls]
        active = [
            (directions, generator)
            for directions, (kind, generator) in zip(found, self._draws, strict=True)
            if kind == "active"
        ]
        node = self._edit.node
        depth = node.depth if self._edit.side == "residual" else 2 * layer
        for start in range(0, len(positions) if active else 0, _POSITIONS_AT_A_TIME):
            here = positions[start : start + _POSITIONS_AT_A_TIME]
            peers = self._basis.peers(node, depth, here)
            peers = peers[peers.is_nonzero & ~_is_edited(peers, self._edited)]
            places, counts = peers.position.unique_consecutive(return_counts=True)
            for directions, generator in active:
                shares = torch.rand(len(places), generator=generator).to(counts.device)
                drawn = counts.cumsum(0) - counts + (shares * counts).long().minimum(counts - 1)
                directions[places - positions.start] = peers[drawn].vectors()
        return found


def _is_edited(peers: Components, edited: Sequence[NodeName]) -> Bool[Tensor, "peer"]:
    """True for an edited component, for its parts, and for the head or the MLP that it is a part of."""
    found = torch.zeros_like(peers.position, dtype=torch.bool)
    for node in edited:
        parts = [kind for kind, traits in KINDS.items() if traits.whole == node.kind]
        same = (peers.kind == node.kind) & (peers.index == node.index)
        whole = (peers.kind == node.whole.kind) & (peers.index == node.whole.index)
        found |= (peers.layer == node.layer) & (same | whole | peers.is_among(parts))
    return found
