"""The directions that stand in for an edit's own in its controls, and the words that say what they are."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from attribution.engine.bases.basis import Basis
from attribution.engine.bases.tokens import DIRECTION_OF
from attribution.engine.bases.writes import WriteBasis
from attribution.engine.components import Components, named
from attribution.engine.forward import ForwardPass
from attribution.engine.sublayer_writes import written_decoder
from attribution.engine.writes import write_direction
from attribution.interventions.steering.plan import ComponentEdit, SteeringPlan
from attribution.models.model import Model
from attribution.tracing.request import dictionary_of
from dictionaries.attached import Attached
from dictionaries.tokens.fitting import POSITION
from graphs.schema.kinds import (
    DICTIONARY_PARTS,
    EMBEDDINGS,
    KINDS,
    OWN_TOKENS,
    SUBLAYER_FEATURES,
    TOKEN_DIRECTIONS,
    UNITS,
    WRITES,
    Kind,
)
from graphs.schema.names import NodeName
from graphs.schema.sweeps import ControlKind

Draw = tuple[ControlKind, int]  # one control, with its seed

Control = Callable[[int], Float[Tensor, "d_model"]]  # a direction in each layer, of any length

_POSITIONS_AT_A_TIME = 32
_ACTIVE_NEURONS = 64  # at a position
_OF_WRITES = {
    Kind.HEAD: "the writes of random heads of the same layer",
    Kind.HEAD_KEY: "the writes of random heads of the same layer",
    Kind.NEURON: "random neurons of the same MLP",
    Kind.EXPERT: "the writes of random experts of the same layer",
    Kind.MLP: "the MLP's own activations in shuffled order",
}


def control_kinds(dictionaries: Attached | None, plan: SteeringPlan) -> dict[ControlKind, str]:
    """The kinds of control that suit the plan, each with what it puts in the edits' place."""
    nodes = [edit.node for edit in plan.components]
    random = [f"{_random_name(dictionaries, node)}, at the same norm" for node in nodes]
    random += [
        "other heads of the same layer"
        if edit.side == "output"
        else "Gaussian directions in the same head, at the same norm"
        for edit in plan.whole_heads
    ]
    kinds: dict[ControlKind, str] = {"random": "; ".join(dict.fromkeys(random))}
    if any(node.whole.kind in (*TOKEN_DIRECTIONS, Kind.SAYS) for node in nodes):
        kinds["another token"] = "random tokens' directions, at the same norm"
    peers = [_peers_name(node) for node in nodes if node.kind not in (*EMBEDDINGS, Kind.PROJECTION)]
    if peers:
        kinds["active"] = f"{' and '.join(dict.fromkeys(peers))} at the same position and norm"
    return kinds


def _random_name(dictionaries: Attached | None, node: NodeName) -> str:
    if node.kind in EMBEDDINGS:
        return "random tokens' embeddings"
    if node.kind in WRITES:
        return _OF_WRITES[node.kind]
    has_dictionary = node.kind in DICTIONARY_PARTS or (
        dictionaries is not None and node.layer in dictionaries.layers
    )
    return "random features of the same dictionary" if has_dictionary else "Gaussian directions"


def _peers_name(node: NodeName) -> str:
    if node.kind == Kind.NEURON:
        return "other active neurons"
    return "other heads' and MLPs' writes" if node.kind in WRITES else "other active features"


class StandIns:
    """One edit's controls. Where a harder kind has nothing to draw from, it takes a random direction."""

    def __init__(
        self,
        basis: Basis,
        model: Model,
        dictionaries: Attached | None,
        edit: ComponentEdit,
        edited: Sequence[NodeName],
        draws: Sequence[tuple[ControlKind, torch.Generator]],
    ) -> None:
        self._basis = basis
        self._forward = basis.forward
        self._n_tokens = model.n_tokens
        self._dictionaries = dictionaries
        self._edit = edit
        self._edited = edited
        self._draws = draws
        self._controls = [
            (self._another_token(generator) if kind == "another token" else None) or self._random(generator)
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
            peers = self._peers(depth, here)
            peers = peers[peers.is_nonzero & ~_is_edited(peers, self._edited)]
            places, counts = peers.position.unique_consecutive(return_counts=True)
            for directions, generator in active:
                shares = torch.rand(len(places), generator=generator).to(counts.device)
                drawn = counts.cumsum(0) - counts + (shares * counts).long().minimum(counts - 1)
                directions[places - positions.start] = peers[drawn].vectors()
        return found

    def _random(self, generator: torch.Generator) -> Control:
        """Another direction of the component's own sort, or where there is none a Gaussian one."""
        forward = self._forward
        node = self._edit.node
        layers = {} if self._dictionaries is None else self._dictionaries.layers
        vector = None
        if node.kind in EMBEDDINGS:
            token = _draw_another(self._n_tokens, int(forward.tokens[node.position]), generator)
            vector = forward.transformer.embedding(token)
        elif node.kind in WRITES:
            vector = _another_write(forward, node, generator)
        elif (dictionary := dictionary_of(self._dictionaries, node)) is not None:
            feature = _draw_another(dictionary.width, node.index, generator)
            return partial(written_decoder, forward, dictionary, feature)
        elif (dictionary := layers.get(node.layer)) is not None:
            feature = _draw_another(dictionary.width, node.index, generator)
            return partial(dictionary.decoder, forward.tokens.new_tensor(feature))
        if vector is None:
            like = forward.residuals[0]
            vector = torch.randn(like.shape[1], generator=generator).to(like)
        return lambda layer: vector

    def _another_token(self, generator: torch.Generator) -> Control | None:
        """Another token's direction, if the component is a token's or a part of one."""
        forward = self._forward
        node = self._edit.node
        side = DIRECTION_OF.get(node.kind, POSITION)
        tokens = None if self._dictionaries is None else self._dictionaries.tokens
        if tokens is None or (side == POSITION and node.kind != Kind.SAYS):
            return None
        but = node.index
        if node.kind not in (*OWN_TOKENS, Kind.SAYS):
            but = int((forward.tokens, forward.previous_tokens)[side][node.position])
        other = forward.tokens.new_tensor([_draw_another(self._n_tokens, but, generator)])
        by_layer = (
            tokens.say_features.directions(other)[0]
            if node.kind == Kind.SAYS
            else tokens.directions(other)[0, side]
        )
        return lambda layer: by_layer[layer - 1]

    def _peers(self, depth: int, positions: Sequence[int]) -> Components:
        """The active components at these positions of the edited one's sort, which may include it."""
        node = self._edit.node
        if node.kind == Kind.NEURON:
            return _most_active_neurons(self._forward, node.layer, positions)
        stream = (self._writes if node.kind in WRITES else self._basis).stream(depth, positions)
        is_of_sublayers = self._dictionaries is not None and bool(self._dictionaries.sublayers)
        return stream[
            stream.is_among(SUBLAYER_FEATURES if is_of_sublayers and node.kind not in WRITES else UNITS)
        ]

    @cached_property
    def _writes(self) -> Basis:
        return WriteBasis(self._forward, self._basis.chunk_bytes)


def _draw_another(n: int, but: int, generator: torch.Generator) -> int:
    """A random number below `n` that is not `but`, if there is one."""
    return next((i for i in torch.randperm(n, generator=generator)[:2].tolist() if i != but), 0)


def _another_write(
    forward: ForwardPass, node: NodeName, generator: torch.Generator
) -> Float[Tensor, "d_model"] | None:
    """Another head's write, another expert's or neuron's, or a shuffled MLP's, if the model has any."""
    mlp = forward.block(node.layer).mlp
    rows = slice(node.position, node.position + 1)
    if node.kind == Kind.MLP:
        activations = mlp.activations(forward.block_pass(node.layer).mlp, rows)
        shuffled = activations[:, torch.randperm(mlp.n_neurons, generator=generator)]
        vectors = mlp.post_norm.linear(mlp.write_neurons(shuffled))
    else:
        counts = {Kind.NEURON: mlp.n_neurons, Kind.EXPERT: mlp.n_experts}
        kind = node.kind if node.kind in counts else Kind.HEAD
        if (n_peers := counts.get(kind, forward.transformer.blocks.shape.n_heads)) < 2:
            return None
        index = _draw_another(n_peers, node.index, generator)
        _, vectors = write_direction(forward, NodeName(kind, node.layer, index=index), rows)
    return vectors[0] if vectors.any() else None


def _most_active_neurons(forward: ForwardPass, layer: int, positions: Sequence[int]) -> Components:
    mlp = forward.block(layer).mlp
    at = forward.block_pass(layer).mlp
    rows = forward.positions[list(positions)]
    neurons = mlp.activations(at, rows).abs().topk(min(_ACTIVE_NEURONS, mlp.n_neurons)).indices
    names = named(Kind.NEURON, layer, rows[:, None], neurons)
    _, _, position, neuron, _ = names.T
    directions = mlp.neuron_directions(neuron, at.raw[position])
    return Components.of(2 * layer + 2, names, directions, mlp.activations(at, position, neuron))


def _is_edited(peers: Components, edited: Sequence[NodeName]) -> Bool[Tensor, "peer"]:
    """True for an edited component, for its parts, and for the head or the MLP that it is a part of."""
    found = torch.zeros_like(peers.position, dtype=torch.bool)
    for node in edited:
        parts = [kind for kind, traits in KINDS.items() if traits.whole == node.kind]
        same = (peers.kind == node.kind) & (peers.index == node.index)
        whole = (peers.kind == node.whole.kind) & (peers.index == node.whole.index)
        found |= (peers.layer == node.layer) & (same | whole | peers.is_among(parts))
    return found
