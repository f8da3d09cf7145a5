"""Residual-stream dictionaries: they turn a residual into features, a bias and an error."""

from dictionaries.folder import Dictionaries
from dictionaries.manifest import Manifest

__all__ = ["Dictionaries", "Manifest"]
