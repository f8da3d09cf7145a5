"""Attribution graphs and QK terms as data. Nothing here imports torch."""

from graphs.features import Example, Feature, TokenValue
from graphs.graph import Graph, NotStoredError, load
from graphs.influence import Scores
from graphs.records import Edge, HeadEffect, HeadLoading, Info, Node, Prediction
from graphs.tables import Provenance
from graphs.terms import Component, Term, TermMatrix

__all__ = [
    "Component",
    "Edge",
    "Example",
    "Feature",
    "Graph",
    "HeadEffect",
    "HeadLoading",
    "Info",
    "Node",
    "NotStoredError",
    "Prediction",
    "Provenance",
    "Scores",
    "Term",
    "TermMatrix",
    "TokenValue",
    "load",
]
