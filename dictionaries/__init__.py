"""Sparse dictionaries: they turn a site's activations into features, a bias and an error.

The public names are listed in `__init__.pyi`. They load on first use, so that reading a folder's features
never imports torch.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
