"""How much memory is free."""

import math
import os
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

_CGROUPS = Path("/sys/fs/cgroup")


@dataclass(frozen=True)
class Host:
    """The model that dictionaries will be used with, as its config describes it."""

    name: str
    n_layers: int
    d_model: int
    free_bytes: int  # of the memory that the dictionaries go to, once the model is there
    on_cpu: bool
    free_cpu_bytes: int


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
