"""Choosing the device and the precision, and finding how much memory is free."""

import math
import os
from pathlib import Path

import psutil
import torch

from attribution.inputs.defaults import DTYPES

_CGROUPS = Path("/sys/fs/cgroup")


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


def _container_headroom() -> float:
    """Under a cgroup's limit, psutil still reports the host's memory. File caches can be given up."""
    try:
        group = Path("/proc/self/cgroup").read_text().partition("0::/")[2].strip()
        groups = (_CGROUPS / part / "memory.max" for part in (Path(group), *Path(group).parents))
        limited = [path for path in groups if path.exists() and path.read_text().strip() != "max"]
        used = (path.with_name("memory.stat").read_text().split() for path in limited)
        return min(
            int(path.read_text()) - int(stat[stat.index("anon") + 1])
            for path, stat in zip(limited, used, strict=True)
        )
    except (OSError, ValueError):  # another system, or no limit
        return math.inf


def free_bytes(device: torch.device) -> int:
    """What this process can still take there. torchrun's processes share the host's memory."""
    if device.type != "cuda":
        free = min(psutil.virtual_memory().available, _container_headroom())
        return int(free) // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached
