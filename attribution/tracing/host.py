"""From the engine's tensors to a graph's arrays."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor


def to_numpy(tensor: Tensor) -> NDArray[Any]:
    """Floats keep their precision, and indices become 32-bit."""
    array = tensor.detach().cpu().numpy()
    return array.astype(np.int32) if array.dtype == np.int64 else array
