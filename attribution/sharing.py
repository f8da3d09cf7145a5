"""One run at a time for a result, whose work torchrun's processes may share."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch

from dictionaries.distributed import World, join_world
from graphs.io.atomic import locked


@contextmanager
def exclusive_world(device: torch.device, path: Path | None, refusal: str) -> Iterator[World]:
    """This run's processes, whose leader holds the lock on any `path`. A second run gets the `refusal`."""
    with join_world(device) as world, ExitStack() as lock:

        def is_taken() -> bool:
            try:
                if path is not None:
                    lock.enter_context(locked(path, wait=False))
            except TimeoutError:
                return True
            return False

        if world.broadcast(is_taken):
            raise FileExistsError(refusal)
        yield world
