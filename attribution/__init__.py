"""From a model and its dictionaries to attribution graphs, QK terms and steering.

Names load on first use, so that the commands that only read a file never import torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from attribution.batch import TracedPrompt
    from attribution.circuits.circuits import Circuits
    from attribution.circuits.factored import FactoredMatrix
    from attribution.circuits.plots import plot_composition, plot_eigenvalues
    from attribution.circuits.results import (
        Bigram,
        Composition,
        HeadScores,
        LogitPaths,
        OrderLosses,
        ScorePaths,
        SkipTrigrams,
    )
    from attribution.features import Features
    from attribution.heads.results import DistanceProfile, HeadProfile, Partners
    from attribution.models.attention_only_model import AttentionOnlyConfig
    from attribution.run import LayerEdges, Run
    from attribution.steering.edits import Edit
    from attribution.targets import AttentionScore, Direction
    from attribution.tracer import Tracer
    from attribution.training import adapt, train
    from attribution.verification.results import Ablation, Agreement, Check, Verification
    from attribution.walkthrough import Demo, demo

__all__ = [
    "Ablation",
    "Agreement",
    "AttentionOnlyConfig",
    "AttentionScore",
    "Bigram",
    "Check",
    "Circuits",
    "Composition",
    "Demo",
    "Direction",
    "DistanceProfile",
    "Edit",
    "FactoredMatrix",
    "Features",
    "HeadProfile",
    "HeadScores",
    "LayerEdges",
    "LogitPaths",
    "OrderLosses",
    "Partners",
    "Run",
    "ScorePaths",
    "SkipTrigrams",
    "TracedPrompt",
    "Tracer",
    "Verification",
    "adapt",
    "demo",
    "plot_composition",
    "plot_eigenvalues",
    "train",
]

_MODULES = {
    "batch": ("TracedPrompt",),
    "circuits.circuits": ("Circuits",),
    "circuits.factored": ("FactoredMatrix",),
    "circuits.plots": ("plot_composition", "plot_eigenvalues"),
    "circuits.results": (
        "Bigram",
        "Composition",
        "HeadScores",
        "LogitPaths",
        "OrderLosses",
        "ScorePaths",
        "SkipTrigrams",
    ),
    "models.attention_only_model": ("AttentionOnlyConfig",),
    "features": ("Features",),
    "heads.results": ("DistanceProfile", "HeadProfile", "Partners"),
    "run": ("LayerEdges", "Run"),
    "steering.edits": ("Edit",),
    "targets": ("AttentionScore", "Direction"),
    "tracer": ("Tracer",),
    "training": ("adapt", "train"),
    "verification.results": ("Ablation", "Agreement", "Check", "Verification"),
    "walkthrough": ("Demo", "demo"),
}


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
