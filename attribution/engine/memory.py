"""What a prompt will take in memory, worked out before any of it is run.

The model's and the dictionaries' weights are already loaded, and are not counted.
"""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil
import torch

from attribution.models.attention import TILE_QUERIES
from attribution.models.model import Model
from dictionaries.collection import Attached
from graphs.names import NodeName
from graphs.pruning import reaching

_MOST_CHUNK_BYTES = 2**28  # larger chunks are no faster
_CHUNK_SHARE = 0.25  # of what the prompt itself leaves spare
_COMPONENT_BYTES = 128  # its columns, its effect, and their copies while nodes are chosen
_EDGE_COPIES = 3  # of the edge table, at the peak of building and saving it
_USUAL_L0 = 32.0  # for SAEs that do not say
_CGROUPS = Path("/sys/fs/cgroup")


def _gigabytes(n_bytes: float) -> str:
    return f"{n_bytes / 1e9:,.1f} GB" if n_bytes >= 1e9 else f"{n_bytes / 1e9:.2g} GB"


@dataclass(frozen=True)
class Budget:
    """In bytes."""

    total: int
    given: bool  # by the user; otherwise it is what is free
    base: int  # the residuals, their components and gradients, and the work on one block
    passes: int  # every block's pass. Where these do not fit, each is run again when it is needed

    @property
    def chunk(self) -> int:
        """For one piece of a product that is worked out in pieces."""
        return min(_MOST_CHUNK_BYTES, int(_CHUNK_SHARE * (self.total - self.base)))

    def fits(self, n_bytes: float) -> bool:
        return self._with(n_bytes) <= self.total

    def require(self, n_bytes: float, what: str, remedy: str) -> None:
        if not self.fits(n_bytes):
            limit = f"{_gigabytes(self.total)} of memory is free: {remedy}"
            if self.given:
                limit = f"the budget is {_gigabytes(self.total)}: {remedy}, or raise memory_gb (--memory-gb)"
            raise ValueError(f"{what} would need about {_gigabytes(self._with(n_bytes))}, and {limit}")

    def _with(self, n_bytes: float) -> float:
        return self.base + min(n_bytes + _MOST_CHUNK_BYTES, n_bytes / (1 - _CHUNK_SHARE))


def check_memory_gb(memory_gb: float | None) -> None:
    if memory_gb is not None and not 0 < memory_gb < math.inf:
        raise ValueError(f"memory_gb is {memory_gb}: give a positive number of gigabytes")


def _container_headroom() -> float:
    """Under a cgroup's limit, psutil still reports the host's memory. File caches can be given up."""
    try:
        own = Path("/proc/self/cgroup").read_text().partition("0::/")[2].strip()
        groups = (_CGROUPS / part / "memory.max" for part in (Path(own), *Path(own).parents))
        limited = [path for path in groups if path.exists() and path.read_text().strip() != "max"]
        used = (path.with_name("memory.stat").read_text().split() for path in limited)
        return min(
            int(path.read_text()) - int(stat[stat.index("anon") + 1])
            for path, stat in zip(limited, used, strict=True)
        )
    except (OSError, ValueError):  # another system, or no limit
        return math.inf


def _free_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        free = min(psutil.virtual_memory().available, _container_headroom())
        return int(free) // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


def _born(dictionaries: Attached, n_layers: int) -> list[float]:
    """For layers 0..L, how many new features to expect at a position."""
    l0 = [dictionaries.l0.get(i, _USUAL_L0) if i in dictionaries.layers else 0 for i in range(n_layers + 1)]
    return np.diff(l0, prepend=0).clip(0).tolist() if dictionaries.kind == "crosscoder" else l0


def _by_layer(dictionaries: Attached, born: Sequence[float]) -> list[float]:
    """For each layer, the sum over the layers whose features are components of it."""
    return np.cumsum(born).tolist() if dictionaries.kind == "crosscoder" else list(born)


def plan(model: Model, dictionaries: Attached, n: int, memory_gb: float | None) -> Budget:
    """The budget for a prompt of `n` tokens. It refuses one that cannot fit."""
    sizes, d_model, born = model.transformer.blocks.sizes, model.d_model, _born(dictionaries, model.n_layers)
    d_heads, probe = sizes.n_heads * sizes.d_head, model.transformer.final_norm.weight[None]
    distinct = [n * l0 for l0 in born]
    for layer, own in dictionaries.layers.items():
        if own.scale(probe) is None:  # or else each position scales its decoders
            distinct[layer] = min(distinct[layer], own.width)
    rows = [n + own for own in _by_layer(dictionaries, distinct)]

    held = (2 * n * len(rows) + sum(rows)) * d_model + n * d_heads * model.n_layers
    one_pass = n * (3 * d_model + 5 * d_heads + sizes.mlp_pre)
    backward = n * (12 * d_model + 8 * d_heads + 6 * sizes.mlp_pre + 6 * sizes.n_heads * min(n, TILE_QUERIES))
    sources = 3 * max(rows) * max(d_model, d_heads)
    components = n * sum(own + 3 for own in _by_layer(dictionaries, born))
    base = model.dtype.itemsize * (held + one_pass + max(backward, sources))
    budget = Budget(
        total=_free_bytes(model.device) if memory_gb is None else int(memory_gb * 1e9),
        given=memory_gb is not None,
        base=int(base + 2 * sizes.copied_bytes + _COMPONENT_BYTES * components),
        passes=model.dtype.itemsize * one_pass * model.n_layers,
    )
    budget.require(0, f"a prompt of {n:,} tokens", "shorten it")
    return budget


def edge_bytes(model: Model, n_edges: float) -> float:
    return _EDGE_COPIES * n_edges * (2 * model.n_heads + 5) * model.dtype.itemsize


def expected_edges(
    model: Model, dictionaries: Attached, n: int, outputs: Sequence[NodeName], max_nodes: int | None
) -> float:
    """From the usual number of active features. With a budget it is too low: kept nodes bunch together."""
    extent, born = model.extent(n), _born(dictionaries, model.n_layers)
    places, n_edges = reaching(extent, outputs), 0.0
    sources = [l0 + 2 for l0 in _by_layer(dictionaries, born)]  # with the error and the bias
    sources[0] = 1 + (model.transformer.position_embedding is not None)
    for layer in range(len(places) - 1):
        seen = np.minimum(np.flatnonzero(places[layer + 1]), extent.windows[layer] or n)
        n_edges += float(seen.sum()) * sources[layer] * (born[layer + 1] + 1)
    n_nodes = sum(int(own.sum()) * (l0 + 2) for own, l0 in zip(places, born, strict=False))
    return n_edges * (1.0 if max_nodes is None else min(1.0, max_nodes / n_nodes)) ** 2
