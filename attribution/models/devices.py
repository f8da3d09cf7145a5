"""Choosing the device and the precision."""

import torch

from attribution.inputs.defaults import DTYPES


def choose_device(device: str | torch.device | None) -> torch.device:
    """The device as given, once it is known to work; otherwise the first of CUDA, MPS and the CPU."""
    if device is None or device == "auto":
        if torch.cuda.is_available():
            return torch.device("cuda")
        return torch.device("mps" if torch.backends.mps.is_available() else "cpu")
    try:
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).splitlines()[0].split(". ")[0]
        raise ValueError(
            f"device {str(device)!r} cannot be used ({reason}): choose cpu, or a cuda or mps device "
            "that this machine has"
        ) from None
    return torch.device(device)


def choose_dtype(dtype: str | torch.dtype | None, device: torch.device) -> torch.dtype:
    name = "float32" if dtype is None else str(dtype).removeprefix("torch.")
    if name not in DTYPES:
        raise ValueError(f"dtype {name} is not one that weights can have: choose {', '.join(DTYPES)}")
    if name == "float64" and device.type == "mps":
        raise ValueError("MPS has no float64: choose the device cpu")
    return getattr(torch, name)
