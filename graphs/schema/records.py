"""What a graph's queries return, one record a row."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from graphs.schema.kinds import ERRORS, TELLING, TOKEN_FEATURES
from graphs.schema.labels import says_something
from graphs.schema.names import unplaced

BY_TOKEN = ("token", "on", "after")  # the kinds whose label alone says which token they stand for


@dataclass(frozen=True)
class Prediction:
    token: str
    token_id: int
    probability: float


@dataclass(frozen=True)
class Component:
    """A row or a column of a term matrix, or an end of an edge."""

    name: str
    label: str
    activation: float  # of a feature or a neuron; for a head's write from one key, the attention; otherwise 1

    @property
    def kind(self) -> str:
        return unplaced(self.name).kind.word

    @property
    def is_feature_or_embedding(self) -> bool:
        """Whether `features_only` keeps it: all but a bias, an error, the sink, a rest and a skip term."""
        return unplaced(self.name).kind in TELLING

    @property
    def is_error(self) -> bool:
        """Whether it is what a dictionary misses, of the stream or of a sublayer."""
        return unplaced(self.name).kind in ERRORS

    @property
    def is_token_feature(self) -> bool:
        return unplaced(self.name).kind in TOKEN_FEATURES

    @property
    def is_labelled(self) -> bool:
        """Whether its label says what it stands for. That of a bias, an error or the sink does not."""
        return self.is_feature_or_embedding and says_something(self.label)

    @property
    def identity(self) -> str:
        """What matches it at another position. Only its label says which token some stand for."""
        name = self.name.partition("@")[0]
        return f"{name} {self.label}" if self.kind in BY_TOKEN else name


def feature_pairs(rows: Sequence[Component], columns: Sequence[Component]) -> NDArray[np.bool_]:
    """The cells of a matrix that have a feature or an embedding on both sides."""
    first, second = ([component.is_feature_or_embedding for component in side] for side in (rows, columns))
    return np.outer(first, second)


@dataclass(frozen=True)
class Node:
    """For a target, `incoming weights + dropped + constant = value`. Other nodes have zeros there."""

    name: str
    kind: str  # such as token, feature, error, head_key, neuron, mlp or logit
    layer: int
    position: int
    label: str
    activation: float  # of a feature or a neuron; for a head's write from one key, the attention; otherwise 1
    effect: float  # the target's gradient in the unmodified model, dotted with the component
    frozen_effect: float  # the same with attention patterns and norm denominators frozen
    influence: float
    value: float  # what the node's reading vector finds in the forward pass
    constant: float  # what the block's biases and its MLP's linearisation add to that
    dropped: float  # incoming weight from nodes that were not kept
    dropped_abs: float
    supernode: str | None  # the one that it belongs to
    twin_activation: float | None = None  # if the graph is against a twin


@dataclass(frozen=True)
class Edge:
    """`weight = residual + mlp + sum(heads.values())`."""

    source: str
    target: str
    weight: float
    residual: float
    mlp: float
    heads: dict[str, float]  # all that passes through each head, on through the MLP too
    heads_direct: dict[str, float]  # the QK paper's head loading: without the path through the MLP


@dataclass(frozen=True)
class QKEdge:
    """A query or a key edge: what one component adds to a head's score. It is no part of conservation."""

    source: str
    label: str
    target: str  # the head's write from that key, such as L9:h9k2@14
    side: str  # query or key
    head: str
    query: int
    key: int
    weight: float  # the component's marginal in the head's QK terms
    contrast: float  # the same less the strongest rival key's, which is what the softmax sees
    importance: float  # its signed share of that side's contrast, times the head's importance


@dataclass(frozen=True)
class NodePath:
    nodes: list[str]
    edges: list[Edge]
    strength: float  # the product of each edge's weight over its target's absolute input
    share: float  # of the absolute strength of all the graph's paths between the two ends


@dataclass(frozen=True)
class Supernode:
    name: str
    nodes: list[str]
    effect: float  # its nodes' summed effect; for features, in the layer where that is largest in size
    internal: float  # the summed weight of the edges among its nodes


@dataclass(frozen=True)
class HeadEffect:
    head: str
    query: int
    key: int
    attention: float
    effect: float  # attention times the target's gradient with respect to it
    roles: list[str]  # what it clearly does on repeated random tokens, if anything
    # Against a twin, `effect` is that of the change in what the head takes from the key.
    twin_attention: float | None = None
    by_attention: float | None = None  # the part of it that the change in attention gives


@dataclass(frozen=True)
class HeadLoading:
    """One head's loadings on all of a graph's edges from position `key` to position `query`."""

    head: str
    query: int
    key: int
    size: float  # the sum of their absolute values
    importance: float  # each as a share of its target's input, times the size of that target's effect
