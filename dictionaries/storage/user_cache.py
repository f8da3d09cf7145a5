"""The user's cache folder, for what depends on a model alone. Anything in it can be deleted at any time."""

import hashlib
from contextlib import suppress
from pathlib import Path

from platformdirs import user_cache_path
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from graphs.io.atomic import replacing


def cache_path(kind: str, *inputs: object) -> Path:
    """Where something of that kind is kept, if it is worked out from these inputs alone.

    A change to how a kind is worked out has to give it a new name, or its old results would be served.
    """
    return user_cache_path("qktrace") / kind / hashlib.sha256(repr(inputs).encode()).hexdigest()[:32]


def read_cached(path: Path) -> Tensor | None:
    """The tensor at that path, unless it is missing or damaged."""
    try:
        (tensor,) = load(path.read_bytes()).values()
    except (OSError, ValueError, SafetensorError):
        return None
    return tensor


def write_cached(path: Path, tensor: Tensor) -> None:
    """A folder that cannot be written to costs only time, and so is no error."""
    with suppress(OSError), replacing(path, durably=False) as partial:
        partial.write_bytes(save({"tensor": tensor.cpu().contiguous()}))
