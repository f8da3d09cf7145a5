"""The processes that work together under torchrun. Alone, a process is a team of one."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

# The others wait while the leader tokenises a corpus or describes the features.
_PATIENCE = timedelta(hours=24)


@dataclass(frozen=True)
class Team:
    rank: int = 0
    size: int = 1
    patient: Any = None  # a second group, on gloo, for waits that would time the first one out

    @property
    def leads(self) -> bool:
        """Only the leader writes checkpoints and results."""
        return self.rank == 0

    def wait(self) -> None:
        self._together(dist.barrier, self.patient)

    def told(self, find: Callable[[], int]) -> int:
        """What the leader finds. A network file system could show the others something older."""
        value = torch.tensor(find() if self.leads else 0)
        self._together(dist.broadcast, value, 0, self.patient)
        return int(value)

    def gathered(self, value: Any) -> list[Any]:
        """Every process's `value`, by rank."""
        found = [value] * self.size
        self._together(dist.all_gather_object, found, value, self.patient)
        return found

    def add(self, tensor: Tensor) -> None:
        """Sum in place. The tensor may be stored transposed, as long as it is on every process."""
        self._together(dist.all_reduce, tensor.as_strided((tensor.numel(),), (1,)))

    def least(self, tensor: Tensor) -> None:
        self._together(dist.all_reduce, tensor, dist.ReduceOp.MIN)

    def _together(self, collective: Callable[..., Any], *arguments: Any) -> None:
        try:
            if self.size > 1:
                collective(*arguments)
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


def _team() -> Team:
    return Team(dist.get_rank(), dist.get_world_size(), dist.new_group(backend="gloo", timeout=_PATIENCE))


@contextmanager
def joined(device: torch.device) -> Iterator[Team]:
    """A process group that the caller has made is used, and left open."""
    if dist.is_available() and dist.is_initialized():
        yield _team()
    elif "RANK" not in os.environ or int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield Team()
    else:
        if on_gpu := device.type == "cuda":
            torch.cuda.set_device(device)
        dist.init_process_group("nccl" if on_gpu else "gloo")
        try:
            yield _team()
        finally:
            dist.destroy_process_group()
