"""A graph at a glance."""

from dataclasses import dataclass

from graphs.coverage import Dropped, LayerShare
from graphs.influence import Scores
from graphs.records import Node, Prediction
from graphs.tables import Provenance


@dataclass(frozen=True)
class Info:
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
