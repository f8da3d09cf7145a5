"""Residual-stream dictionaries: they turn a residual into features, a bias and an error.

Names load on first use, so that reading a folder's features never imports torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dictionaries.architectures.sparse_topk import SparseTopKTrainingSAE
    from dictionaries.collection import Dictionaries
    from dictionaries.evaluation import Evaluation, LayerEvaluation
    from dictionaries.manifest import Manifest
    from dictionaries.training.trainer import FusedSAETrainer

__all__ = [
    "Dictionaries",
    "Evaluation",
    "FusedSAETrainer",
    "LayerEvaluation",
    "Manifest",
    "SparseTopKTrainingSAE",
]

_HOMES = {
    "Dictionaries": "collection",
    "Evaluation": "evaluation",
    "FusedSAETrainer": "training.trainer",
    "LayerEvaluation": "evaluation",
    "Manifest": "manifest",
    "SparseTopKTrainingSAE": "architectures.sparse_topk",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
