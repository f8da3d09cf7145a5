"""A graph's data, column by column, as its file holds it. docs/file-formats.md describes each column."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from graphs.features import FeatureTable
from graphs.names import Kind, NodeName, Triple
from graphs.terms import TermMatrix

Ints = NDArray[np.integer]
Floats = NDArray[np.floating]

N_SOURCE_KINDS = int(Kind.LOGIT)  # every kind before it can be the source of an edge


@dataclass(frozen=True)
class Provenance:
    """What a graph was made from: enough to load it again, and what a reader has to be told."""

    qktrace_version: str
    model: str
    model_fingerprint: str
    n_layers: int
    n_heads: int
    dtype: str
    dictionaries: str  # the folder, or the release; empty for SAE objects
    dictionaries_kind: str  # sae or crosscoder
    dictionaries_fingerprint: str
    focus: list[str]  # the prompts that the dictionaries were focused on
    focused_share: float  # of this prompt's tokens, those that are in a focus prompt
    reading: str
    max_nodes: int | None
    n_candidates: int  # the nodes that the graph would have without a budget
    undecomposed: list[int]  # the layers with no dictionary, where the error is the whole residual
    variance_explained: list[float | None]  # on this prompt, for layers 1..L
    added_to_older: list[float]  # with a crosscoder, the share of blocks 1..L-1's output that is in no edge
    warnings: list[str]


@dataclass(frozen=True, eq=False)
class Tokens:
    """Next tokens, with their probabilities."""

    token: Ints
    probability: Floats


@dataclass(frozen=True, eq=False)
class Nodes:
    kind: Ints
    layer: Ints  # L + 1 for a logit
    position: Ints
    index: Ints  # a feature's number or a logit's token id; otherwise -1
    label: NDArray[np.str_]
    activation: Floats
    effect: Floats
    frozen_effect: Floats
    value: Floats  # what a target's reading finds in the forward pass
    constant: Floats  # the part of `value` that comes from no source
    dropped: Floats  # the signed incoming weight from sources that were not kept
    dropped_abs: Floats  # node x source kind: its absolute weight

    def __len__(self) -> int:
        return len(self.kind)

    def name(self, i: int | np.integer) -> NodeName:
        kind = Kind(self.kind[i])
        if kind == Kind.LOGIT:
            return NodeName(kind, index=int(self.index[i]))
        return NodeName(kind, int(self.layer[i]), int(self.position[i]), int(self.index[i]))


@dataclass(frozen=True, eq=False)
class Edges:
    """An edge goes through the block just below its target. An edge into a logit is all residual."""

    source: Ints  # rows of Nodes
    target: Ints
    weight: Floats
    residual: Floats
    mlp: Floats
    heads: Floats  # edge x head
    heads_direct: Floats  # edge x head

    def __len__(self) -> int:
        return len(self.source)


@dataclass(frozen=True, eq=False)
class HeadEffects:
    """(head, query, key) triples by size of effect, without the sink and self-attention."""

    layer: Ints
    head: Ints
    query: Ints
    key: Ints
    attention: Floats
    effect: Floats


@dataclass(frozen=True, eq=False)
class GraphData:
    provenance: Provenance
    token_ids: list[int]
    spellings: dict[int, bytes]  # of every token that the graph mentions
    predictions: Tokens
    targets: Tokens
    against: Tokens  # one row, or none where the mean logit is subtracted
    nodes: Nodes
    edges: Edges
    head_effects: HeadEffects
    matrices: dict[Triple, TermMatrix]
    features: FeatureTable  # those of the nodes and of the matrices
