"""What a user asks a trace for, checked against the model before anything is run."""

import hashlib
import operator
from dataclasses import dataclass, replace
from typing import get_args

import numpy as np
import torch

from attribution.models.model import Model
from attribution.targets import AttentionScore, Direction, Reading, Target, Token
from dictionaries.collection import Attached
from graphs.names import Extent, Kind, NodeName
from graphs.pruning import node_budget
from graphs.tables import Floats, GraphData
from graphs.tokens import quote

_LIKELIEST = -1  # in place of a token id, until the model has run


@dataclass(frozen=True, eq=False)
class Request:
    token_ids: list[int]
    outputs: tuple[NodeName, ...]  # logits too have their layer and position here
    against: int | None
    direction: Floats
    position: int  # of the predictions
    reading: Reading
    max_nodes: int | None

    @property
    def wants_likeliest(self) -> bool:
        return self.outputs[0].kind == Kind.LOGIT and self.outputs[0].index == _LIKELIEST

    def digest(self, model: Model, dictionaries: Attached) -> str:
        """Equal for two requests that give the same graph."""
        outputs = [(int(node.kind), node.layer, node.position, node.index) for node in self.outputs]
        asked = self.token_ids, outputs, self.against, self.direction.tolist(), self.reading, self.max_nodes
        tools = model.fingerprint, str(model.module.dtype), dictionaries.fingerprint
        return hashlib.sha256(repr((asked, tools)).encode()).hexdigest()[:32]


def check_reading(reading: Reading) -> None:
    if reading not in get_args(Reading):
        raise ValueError(f"reading is {reading!r}: choose decoder or encoder")


def make_request(
    model: Model,
    dictionaries: Attached,
    token_ids: list[int],
    target: Target,
    against: Token | None,
    position: int | None,
    max_nodes: int | None,
    reading: Reading,
) -> Request:
    check_reading(reading)
    extent = model.extent(len(token_ids))
    direction: Floats = np.empty(0)
    at = extent.position(-1 if position is None else position)
    given = (
        [target]
        if isinstance(target, Token | AttentionScore | Direction | np.integer | None)
        else list(target)
    )
    rival = None if against is None else _token(model, against)
    if not (others := [own for own in given if has_own_position(own) or isinstance(own, Direction)]):
        outputs = tuple(NodeName(Kind.LOGIT, model.n_layers + 1, at, t) for t in _tokens(model, given, rival))
    elif len(given) > 1:
        raise ValueError("only tokens can be traced together: give a node, a direction or a score alone")
    elif rival is not None:
        raise ValueError("against subtracts one logit from another, and the target is no logit: leave it out")
    elif isinstance(only := others[0], Direction):
        direction, outputs = _vector(model, only), (NodeName(Kind.DIRECTION, int(only.layer) + 1, at),)
    elif position is not None:
        raise ValueError("a node or a score has its own position: leave out position")
    elif isinstance(only, AttentionScore):
        outputs = _sides(extent, only)
    else:
        outputs = (_component(extent, dictionaries, str(only)),)
    node_budget(max_nodes, len(outputs))
    return Request(token_ids, outputs, rival, direction, at, reading, max_nodes)


def request_of(data: GraphData) -> Request:
    """The request that gives a graph's outputs again."""
    nodes, made = data.nodes, data.provenance
    outputs = tuple(
        replace(nodes.name(i), layer=int(nodes.layer[i]), position=int(nodes.position[i]))
        for i in range(data.n_outputs)
    )
    against = next(iter(data.against.token.tolist()), None)
    reading: Reading = "encoder" if made.reading == "encoder" else "decoder"
    return Request(data.token_ids, outputs, against, data.direction, made.position, reading, made.max_nodes)


def has_own_position(target: object) -> bool:
    """A score or a component has."""
    node = NodeName.match(target) if isinstance(target, str) else None
    return isinstance(target, AttentionScore) or (node is not None and node.kind != Kind.LOGIT)


def _token(model: Model, token: Token) -> int:
    node = NodeName.match(token) if isinstance(token, str) else None
    return model.vocabulary.single(node.index if node is not None and node.kind == Kind.LOGIT else token)


def _tokens(model: Model, given: list, rival: int | None) -> list[int]:
    tokens = [_LIKELIEST] if given == [None] else list(dict.fromkeys(_token(model, own) for own in given))
    if not tokens:
        raise ValueError("the list of targets is empty: give a token, or None for the likeliest")
    if rival is not None and rival in tokens:
        raise ValueError(
            f"{quote(model.vocabulary.text_of(rival))} is both a target and what it is measured against, "
            "so their difference is zero: choose two different tokens"
        )
    return tokens


def _vector(model: Model, direction: Direction) -> Floats:
    if not 0 <= operator.index(direction.layer) <= model.n_layers:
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


def _component(extent: Extent, dictionaries: Attached, name: str) -> NodeName:
    node = extent.node(name)
    if node.kind not in (Kind.FEATURE, Kind.ERROR) or node.layer == 0 or node.position == 0:
        raise ValueError(
            f"{name} cannot be a target by name: choose a feature or an error, after layer 0 and position 0"
        )
    check_feature(dictionaries, node)
    return node


def check_feature(dictionaries: Attached, node: NodeName) -> None:
    """Refuse a feature that the dictionaries do not have."""
    if node.kind == Kind.FEATURE and node.layer not in dictionaries.layers:
        raise ValueError(f"{node} does not exist: layer {node.layer} has no feature components")
    if node.kind == Kind.FEATURE and node.index >= (width := dictionaries.layers[node.layer].width):
        raise ValueError(f"{node} does not exist: its layer has features 0-{width - 1}")
