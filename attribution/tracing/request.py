"""What a user asks a trace for, checked against the model before anything is run."""

import hashlib
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, cast, get_args

import numpy as np
import torch

from attribution import limits
from attribution.arguments import as_dict, one_row, scalar
from attribution.models.model import Model
from attribution.targets import AttentionScore, Direction, Reading, Target, Token
from dictionaries.attached import Attached
from graphs.analysis.pruning import node_budget
from graphs.schema.kinds import (
    CLASSES,
    FEATURES,
    KINDS,
    OWN_TOKENS,
    TOKEN_DIRECTIONS,
    TOKEN_FEATURES,
    WRITES,
    Kind,
)
from graphs.schema.names import Extent, NodeName, is_node_name, whole_number
from graphs.schema.tables import Floats, GraphData
from graphs.schema.tokens import quote

_LIKELIEST = -1  # in place of a token id, until the model has run


@dataclass(frozen=True, eq=False)
class TraceRequest:
    token_ids: list[int]
    outputs: tuple[NodeName, ...]  # logits too have their layer and position here
    against: int | None
    direction: Floats
    position: int  # of the predictions
    reading: Reading
    max_nodes: int | None
    weights: tuple[float, ...] = ()  # of the logits, if the user gave any

    @property
    def wants_likeliest(self) -> bool:
        return self.outputs[0].kind == Kind.LOGIT and self.outputs[0].index == _LIKELIEST

    def digest(self, model: Model, dictionaries: Attached | None) -> str:
        """A hash that is equal for two requests that give the same graph."""
        outputs = [
            (int(node.kind), node.layer, node.position, node.index, *[node.key] * (node.key >= 0))
            for node in self.outputs
        ]
        asked = self.token_ids, outputs, self.against, self.direction.tolist(), self.reading, self.max_nodes
        tools = model.fingerprint, str(model.module.dtype), fingerprint_of(dictionaries)
        fitted = ["fitted"] if dictionaries is not None and dictionaries.token_features == "fitted" else []
        return hashlib.sha256(repr((asked, tools, *fitted, *self.weights)).encode()).hexdigest()[:32]


def fingerprint_of(dictionaries: Attached | None) -> str:
    return "" if dictionaries is None else dictionaries.fingerprint


def chosen_reading(reading: Reading | None, dictionaries: Attached | None) -> Reading:
    """Checks a reading. By default features read by their decoder, and heads and neurons by the effect."""
    if reading is None:
        return "effect" if dictionaries is None else "decoder"
    if reading not in get_args(Reading):
        raise ValueError(f"reading is {reading!r}: choose decoder or encoder, or effect")
    if reading == "encoder" and dictionaries is None:
        raise ValueError("heads and neurons have no encoder to read by: choose the reading effect or decoder")
    return reading


def make_request(
    model: Model,
    dictionaries: Attached | None,
    token_ids: list[int],
    target: Target,
    against: Token | None,
    position: int | None,
    max_nodes: int | None,
    reading: Reading | None,
) -> TraceRequest:
    reading = chosen_reading(reading, dictionaries)
    extent = model.extent(len(token_ids))
    direction: Floats = np.empty(0)
    at = extent.position(-1 if position is None else position)
    target = as_dict(target)
    given = one_row(list(target) if isinstance(target, Mapping) else target, "targets", limits.TARGETS)
    rival = None if against is None else _token(model, against)
    weights: tuple[float, ...] = ()
    if not (others := [one for one in given if has_own_position(one) or isinstance(one, Direction)]):
        outputs = tuple(NodeName(Kind.LOGIT, model.n_layers + 1, at, t) for t in _tokens(model, given, rival))
        weights = _weights(target, len(outputs)) if isinstance(target, Mapping) else ()
    elif isinstance(target, Mapping):
        raise ValueError("only tokens can have weights: give a node, a direction or a score alone")
    elif len(given) > 1:
        raise ValueError("only tokens can be traced together: give a node, a direction or a score alone")
    elif rival is not None:
        raise ValueError("against subtracts one logit from another, and the target is no logit: leave it out")
    elif isinstance(only := others[0], Direction):
        direction = _vector(model, only)
        outputs = (NodeName(Kind.DIRECTION, int(only.layer) + 1, at),)
    elif position is not None:
        raise ValueError("a node or a score has its own position: leave out position")
    elif isinstance(only, AttentionScore):
        outputs = _sides(extent, only)
    else:
        outputs = (_component(model, dictionaries, extent.node(str(only))),)
    max_nodes = None if max_nodes is None else whole_number(max_nodes, "max_nodes")
    node_budget(max_nodes, len(outputs))
    return TraceRequest(token_ids, outputs, rival, direction, at, reading, max_nodes, weights)


def request_of(data: GraphData) -> TraceRequest:
    """The request that gives a graph's outputs again."""
    made = data.provenance
    outputs = tuple(map(data.nodes.placed, range(data.n_outputs)))
    against = next(iter(data.against.token.tolist()), None)
    reading = cast(Reading, made.reading if made.reading in get_args(Reading) else "decoder")
    weights = tuple(made.target_weights)
    return TraceRequest(
        data.token_ids, outputs, against, data.direction, made.position, reading, made.max_nodes, weights
    )


def has_own_position(target: object) -> bool:
    """Whether a target says where it is read, as a score and a component do."""
    is_component = isinstance(target, str) and is_node_name(target) and "@" in target
    return is_component or isinstance(target, AttentionScore)


def _token(model: Model, token: Token) -> int:
    node = NodeName.match(token) if isinstance(token, str) else None
    return model.vocabulary.single(node.index if node is not None and node.kind == Kind.LOGIT else token)


def _tokens(model: Model, given: list, rival: int | None) -> list[int]:
    tokens = [_LIKELIEST] if given == [None] else list(dict.fromkeys(_token(model, token) for token in given))
    if not tokens:
        raise ValueError("the list of targets is empty: give a token, or None for the likeliest")
    if rival is not None and rival in tokens:
        raise ValueError(
            f"{quote(model.vocabulary.text_of(rival))} is both a target and what it is measured against, "
            "so their difference is zero: choose two different tokens"
        )
    return tokens


def _weights(target: Mapping[Any, Any], n_tokens: int) -> tuple[float, ...]:
    if n_tokens < len(target):
        raise ValueError("two of the weighted targets are one token: give each token one weight")
    weights = list(map(scalar, target.values()))
    for token, weight in zip(target, weights, strict=True):
        if not isinstance(weight, int | float) or not math.isfinite(weight):
            raise ValueError(f"the weight of the target {token!r} is {weight!r}: give a finite number")
    if not any(weights):
        raise ValueError("all weights of the targets are zero, so there is nothing to explain: give others")
    return tuple(map(float, weights))


def _vector(model: Model, direction: Direction) -> Floats:
    if not 0 <= whole_number(direction.layer, "a layer") <= model.n_layers:
        raise ValueError(
            f"layer {direction.layer} does not exist: {model.name or 'the model'} has residual layers "
            f"0-{model.n_layers}"
        )
    given = direction.vector
    vector = np.asarray(given.detach().cpu().double() if isinstance(given, torch.Tensor) else given).squeeze()
    if vector.dtype.kind not in "fiu" or vector.shape != (model.d_model,):
        raise ValueError(
            f"the direction is {vector.dtype} of shape {vector.shape}: give {model.d_model} numbers, one "
            "for each dimension of the residual"
        )
    if not np.isfinite(vector).all():
        raise ValueError("the direction has NaN or infinite entries: give finite numbers")
    if not (np.ptp(vector) if model.centred else vector.any()):
        what = "the same in every dimension, which the model cannot see" if vector.any() else "zero"
        raise ValueError(f"the direction is {what}: give another")
    return vector.astype(np.float64)


def _sides(extent: Extent, score: AttentionScore) -> tuple[NodeName, ...]:
    head, query, key = extent.triple(score.head, score.query, score.key)
    if isinstance(score.versus, str):
        raise ValueError(f"a score cannot be traced against {score.versus!r}: give one rival key's position")
    rivals = [] if score.versus is None else [extent.triple(score.head, query, score.versus).key]
    if key in rivals:
        raise ValueError(f"key {key} cannot be its own rival: choose another position")
    places = [(Kind.QUERY, query), *((Kind.KEY, position) for position in (key, *rivals))]
    return tuple(NodeName(kind, head.layer + 1, position, head.number) for kind, position in places)


def _component(model: Model, dictionaries: Attached | None, node: NodeName) -> NodeName:
    if dictionaries is None and node.kind not in (Kind.HEAD_KEY, Kind.NEURON, Kind.MLP):
        raise ValueError(
            f"{node} cannot be a target with no dictionaries: choose a head's write from one key such as "
            "L4:h11k5@6, a neuron such as L2:n1331@6, or an MLP such as L2:mlp@6"
        )
    if dictionaries is not None and (
        node.kind not in (*FEATURES, Kind.ERROR) or 0 in (node.layer, node.position)
    ):
        instead = "trace it with no dictionaries, or " if node.kind in WRITES else ""
        raise ValueError(
            f"{node} cannot be a target by name: {instead}choose a feature or an error, after layer 0 and "
            "position 0"
        )
    check_exists(model, dictionaries, node)
    if node.kind in TOKEN_DIRECTIONS:
        raise ValueError(f"{node} is a sum, and cannot be a target: choose its token's own part or a class")
    return node


def check_exists(model: Model, dictionaries: Attached | None, node: NodeName) -> None:
    """Refuses a feature that the dictionaries do not have, and a neuron that the model does not."""
    if node.kind in (Kind.FEATURE, Kind.ERROR) and dictionaries is None:
        raise ValueError(
            f"{node} does not exist: with no dictionaries there are no features and no errors. Choose a head "
            "such as L4:h11@6, a neuron such as L2:n1331@6, or an MLP such as L2:mlp@6"
        )
    if node.kind in TOKEN_FEATURES:
        _check_token_feature(model, dictionaries, node)
    if node.kind == Kind.FEATURE and dictionaries is not None:
        if node.layer not in dictionaries.layers:
            raise ValueError(f"{node} does not exist: layer {node.layer} has no feature components")
        if node.index >= (width := dictionaries.layers[node.layer].width):
            raise ValueError(f"{node} does not exist: its layer has features 0-{width - 1}")
    if KINDS[node.kind].sublayer == "mlp" and max(node.index, 0) >= model.n_neurons:
        has = f"neurons 0-{model.n_neurons - 1} in each MLP" if model.n_neurons else "no MLPs"
        raise ValueError(f"{node} does not exist: {model.name or 'the model'} has {has}")


def _check_token_feature(model: Model, dictionaries: Attached | None, node: NodeName) -> None:
    if dictionaries is None or (tokens := dictionaries.tokens) is None:
        raise ValueError(f"{node} is a token feature, and there are none here: trace with --token-features")
    if not node.layer:
        raise ValueError(f"{node} does not exist: token features start in layer 1, after L0:token")
    if node.kind in (*OWN_TOKENS, Kind.SAYS):
        model.vocabulary.checked(node.index)
    if node.kind in CLASSES and node.index >= tokens.n_classes:
        has = f"are classes 0-{tokens.n_classes - 1}" if tokens.n_classes else "are none without training"
        raise ValueError(f"{node} does not exist: it names a class of tokens, and there {has}")
