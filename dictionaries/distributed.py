"""The processes that work together under torchrun. Alone, a process is a world of one."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

# The others wait while the main process tokenises a corpus or describes the features.
_LONG_TIMEOUT = timedelta(hours=24)


@dataclass(frozen=True)
class World:
    rank: int = 0
    size: int = 1
    slow_group: Any = None  # a second group, on gloo, for waits that would time the first one out

    @property
    def is_main(self) -> bool:
        """Only the main process writes checkpoints and results."""
        return self.rank == 0

    def barrier(self) -> None:
        self._collective(dist.barrier, self.slow_group)

    def broadcast(self, find: Callable[[], int]) -> int:
        """What the main process finds. A network file system could show the others something older."""
        value = torch.tensor(find() if self.is_main else 0)
        self._collective(dist.broadcast, value, 0, self.slow_group)
        return int(value)

    def all_gather(self, value: Any) -> list[Any]:
        """Every process's `value`, by rank."""
        found = [value] * self.size
        self._collective(dist.all_gather_object, found, value, self.slow_group)
        return found

    def all_sum(self, tensor: Tensor) -> None:
        """Sum in place. The tensor may be stored transposed, as long as it is on every process."""
        self._collective(dist.all_reduce, tensor.as_strided((tensor.numel(),), (1,)))

    def all_min(self, tensor: Tensor) -> None:
        self._collective(dist.all_reduce, tensor, dist.ReduceOp.MIN)

    def _collective(self, operation: Callable[..., Any], *arguments: Any) -> None:
        try:
            if self.size > 1:
                operation(*arguments)
        except RuntimeError as error:
            raise ConnectionError(
                f"process {self.rank} has lost another process of this run: see that one's message, "
                "and run the same command again to resume"
            ) from error


def local_device(device: str | torch.device | None) -> str | torch.device | None:
    """Under torchrun, each process takes its own GPU unless one is named."""
    if "LOCAL_RANK" not in os.environ or str(device) not in ("None", "auto", "cuda"):
        return device
    return f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() or str(device) == "cuda" else "cpu"


def _current_world() -> World:
    return World(
        dist.get_rank(), dist.get_world_size(), dist.new_group(backend="gloo", timeout=_LONG_TIMEOUT)
    )


@contextmanager
def join_world(device: torch.device) -> Iterator[World]:
    """A process group that the caller has made is used, and left open."""
    if dist.is_available() and dist.is_initialized():
        yield _current_world()
    elif "RANK" not in os.environ or int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield World()
    else:
        if on_gpu := device.type == "cuda":
            torch.cuda.set_device(device)
        dist.init_process_group("nccl" if on_gpu else "gloo")
        try:
            yield _current_world()
        finally:
            dist.destroy_process_group()
