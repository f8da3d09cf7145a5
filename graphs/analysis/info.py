"""A graph at a glance."""

from dataclasses import dataclass, field

from graphs.analysis.coverage import Dropped, LayerShare, dropped, layer_shares
from graphs.analysis.influence import Scores, scores
from graphs.analysis.node_lists import NodeList
from graphs.schema.frames import ShownAsTables
from graphs.schema.records import Node, Prediction
from graphs.schema.tables import GraphData, Provenance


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
