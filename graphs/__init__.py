"""Attribution graphs and QK terms as data. Nothing here imports torch."""

from graphs.analysis.coverage import Dropped, LayerShare
from graphs.analysis.influence import Scores
from graphs.analysis.info import Info
from graphs.graph import Graph, load
from graphs.plots import plot_faithfulness, plot_head_effects, plot_loadings, plot_sweep, plot_terms
from graphs.qk.comparison import Comparison
from graphs.qk.explanation import Explanation
from graphs.qk.rivals import Competition
from graphs.qk.sources import NotStoredError
from graphs.qk.together import HeadClusters
from graphs.schema.annotations import Annotations
from graphs.schema.factors import Factors
from graphs.schema.features import Example, Feature, TokenValue
from graphs.schema.frames import Records
from graphs.schema.records import (
    Component,
    Edge,
    HeadEffect,
    HeadLoading,
    Node,
    NodePath,
    Prediction,
    QKEdge,
    Supernode,
)
from graphs.schema.sweeps import Sweep
from graphs.schema.tables import Provenance
from graphs.schema.terms import Term, TermMatrix
from graphs.task import Task, load_task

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
    "QKEdge",
    "Records",
    "Scores",
    "Supernode",
    "Sweep",
    "Task",
    "Term",
    "TermMatrix",
    "TokenValue",
    "load",
    "load_task",
    "plot_faithfulness",
    "plot_head_effects",
    "plot_loadings",
    "plot_sweep",
    "plot_terms",
]
