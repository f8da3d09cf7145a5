"""Where the effect on a graph's outputs lies, and how much of it the graph has kept."""

from dataclasses import dataclass

import numpy as np

from graphs.analysis.influence import all_incoming, share
from graphs.schema.kinds import ERRORS, NAMED, TOKEN_FEATURES, Kind
from graphs.schema.tables import GraphData


@dataclass(frozen=True)
class LayerShare:
    """The effect of one layer's components, kept or not. All shares but `kept` add up to 1."""

    layer: int
    effect: float  # the sum of their absolute effects
    # Learned ones; in layer 0, the embeddings; with no dictionaries, the heads and the MLP too.
    features: float
    error: float
    bias: float
    sink: float
    kept: float  # the share in the graph's nodes
    token_features: float = 0.0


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
    parts = (named, *unnamed, np.minimum(kept, totals), measured)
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
