"""Between the device and the host. Each copy makes a GPU wait, so loops gather what they need into one."""

from collections.abc import Sequence

import torch
from torch import Tensor

_HOST = torch.device("cpu")


def is_on_host(tensor: Tensor) -> bool:
    """There, a look at its values to skip some work costs nothing."""
    return tensor.device == _HOST


def exact(tensor: Tensor) -> Tensor:
    """In float64, on its device. MPS has no such type, so from there it goes to the host."""
    return (tensor.cpu() if tensor.is_mps else tensor).double()


def fetched(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Tensors of one type and device, on the host."""
    if not tensors or is_on_host(tensors[0]):
        return list(tensors)
    pieces = torch.cat([tensor.flatten() for tensor in tensors]).cpu().split([t.numel() for t in tensors])
    return [piece.view(tensor.shape) for piece, tensor in zip(pieces, tensors, strict=True)]
