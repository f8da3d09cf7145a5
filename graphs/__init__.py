"""Attribution graphs and QK terms as data. Nothing here imports torch."""

from graphs.coverage import Dropped, LayerShare
from graphs.features import Example, Feature, TokenValue
from graphs.graph import Graph, NotStoredError, load
from graphs.influence import Scores
from graphs.records import Edge, HeadEffect, HeadLoading, Info, Node, NodePath, Prediction, Supernode
from graphs.tables import Provenance
from graphs.terms import Component, Term, TermMatrix

__all__ = [
    "Component",
    "Dropped",
    "Edge",
    "Example",
    "Feature",
    "Graph",
    "HeadEffect",
    "HeadLoading",
    "Info",
    "LayerShare",
    "Node",
    "NodePath",
    "NotStoredError",
    "Prediction",
    "Provenance",
    "Scores",
    "Supernode",
    "Term",
    "TermMatrix",
    "TokenValue",
    "load",
]
