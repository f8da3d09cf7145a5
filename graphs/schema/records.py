"""What a graph's queries return, one record a row."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Prediction:
    token: str
    token_id: int
    probability: float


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
    kind: str  # the source's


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
