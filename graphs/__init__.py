"""Attribution graphs and QK terms as data. Nothing here imports torch."""

from graphs.annotations import Annotations
from graphs.attention.explanation import Explanation
from graphs.attention.factors import Factors
from graphs.attention.rivals import Competition
from graphs.attention.sources import NotStoredError
from graphs.attention.together import HeadClusters
from graphs.comparison import Comparison
from graphs.coverage import Dropped, LayerShare
from graphs.features import Example, Feature, TokenValue
from graphs.graph import Graph, load
from graphs.influence import Scores
from graphs.info import Info
from graphs.plots import plot_loadings, plot_sweep, plot_terms
from graphs.records import Component, Edge, HeadEffect, HeadLoading, Node, NodePath, Prediction, Supernode
from graphs.sweeps import Sweep
from graphs.tables import Provenance
from graphs.terms import Term, TermMatrix

__all__ = [
    "Annotations",
    "Comparison",
    "Competition",
    "Component",
    "Dropped",
    "Edge",
    "Example",
    "Explanation",
    "Factors",
    "Feature",
    "Graph",
    "HeadClusters",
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
    "Sweep",
    "Term",
    "TermMatrix",
    "TokenValue",
    "load",
    "plot_loadings",
    "plot_sweep",
    "plot_terms",
]
