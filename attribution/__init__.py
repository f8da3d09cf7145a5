"""From a model, with or without dictionaries, to attribution graphs, QK terms and steering.

The public names are listed in `__init__.pyi`. They load on first use, so that the commands that only read a
file never import torch.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
