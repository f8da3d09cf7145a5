"""A graph at a glance: where the effect on its outputs lies, and how much of that it has kept."""

from dataclasses import dataclass, field

import numpy as np

from graphs.analysis.influence import Scores, all_incoming, scores, share
from graphs.analysis.lists import NodeList
from graphs.schema.frames import ShownAsTables
from graphs.schema.kinds import EMBEDDINGS, ERRORS, NAMED, TOKEN_FEATURES, Kind
from graphs.schema.records import Node, Prediction
from graphs.schema.tables import GraphData, Provenance


@dataclass(frozen=True)
class LayerShare:
    """The effect of one layer's components, kept or not. All shares but two add up to 1."""

    layer: int
    effect: float  # the sum of their absolute effects
    # Learned ones; in layer 0, the embeddings; with no dictionaries, the heads and the MLP too.
    features: float
    error: float
    bias: float
    sink: float
    kept: float  # the share in the graph's nodes, whatever they are
    token_features: float = 0.0
    embeddings: float = 0.0  # their part of `features`


@dataclass(frozen=True)
class Dropped:
    """What pruning left out."""

    nodes: int
    effect: float  # their share of the absolute effect of all components
    weight: float  # the share of a kept target's absolute input, averaged by the size of its effect


def layer_shares(data: GraphData) -> list[LayerShare]:
    nodes = data.nodes
    sizes = data.effect_sizes.astype(float)
    rest = slice(data.n_outputs, None)
    totals = sizes.sum(1)
    kept = np.bincount(nodes.layer[rest], np.abs(nodes.effect[rest]), minlength=len(totals))
    measured = sizes[:, TOKEN_FEATURES].sum(1)
    named = sizes[:, [kind for kind in NAMED if kind not in TOKEN_FEATURES]].sum(1)
    unnamed = sizes[:, ERRORS].sum(1), sizes[:, Kind.BIAS], sizes[:, Kind.SINK]
    parts = (named, *unnamed, np.minimum(kept, totals), measured, sizes[:, EMBEDDINGS].sum(1))
    return [
        LayerShare(layer, float(total), *(float(part[layer] / total) for part in parts))
        for layer, total in enumerate(totals)
        if total > 0
    ]


def dropped(data: GraphData) -> Dropped:
    nodes = data.nodes
    layers = layer_shares(data)
    incoming = all_incoming(data.nodes, data.edges)
    sizes = np.abs(nodes.effect) * (incoming > 0)
    return Dropped(
        nodes=max(0, data.provenance.n_candidates - len(nodes)),
        effect=sum(row.effect * (1 - row.kept) for row in layers) / (sum(row.effect for row in layers) or 1),
        weight=float(sizes @ share(nodes.dropped_abs.sum(1), incoming) / (sizes.sum() or 1)),
    )


@dataclass(frozen=True)
class Info(ShownAsTables):
    token_ids: list[int]
    tokens: list[str]
    predictions: list[Prediction]
    targets: list[Prediction]
    against: Prediction | None
    outputs: list[Node]
    nodes: int
    edges: int
    term_matrices: int
    supernodes: int
    sweeps: int
    scores: Scores
    layers: list[LayerShare]
    dropped: Dropped
    provenance: Provenance
    twin_tokens: list[str] = field(default_factory=list)
    twin_predictions: list[Prediction] = field(default_factory=list)


def info(data: GraphData, nodes: NodeList) -> Info:
    return Info(
        token_ids=list(data.token_ids),
        tokens=list(data.tokens),
        predictions=data.listed(data.predictions),
        targets=data.listed(data.targets),
        against=next(iter(data.listed(data.against)), None),
        outputs=nodes.outputs(),
        nodes=len(data.nodes),
        edges=len(data.edges),
        term_matrices=len(data.matrices),
        supernodes=len(data.supernodes),
        sweeps=len(data.sweeps),
        scores=scores(data, nodes.influence),
        layers=layer_shares(data),
        dropped=dropped(data),
        provenance=data.provenance,
        twin_tokens=list(data.twin_tokens),
        twin_predictions=data.listed(data.twin_predictions),
    )
