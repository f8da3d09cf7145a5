"""Writing a file so that a killed process leaves all of it or none."""

import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """safetensors reports a full disk as it does a damaged file."""
    try:
        yield
    except (SafetensorError, OSError) as error:
        raise OSError(f"{path} could not be written ({error}): free some space, and try again") from error


@contextmanager
def replacing(path: Path, durably: bool = True) -> Iterator[Path]:
    """A path to write to, which takes the place of `path` if the block ends well.

    Unless it is written `durably`, a power cut may leave it empty.
    """
    if path.exists() and not (path.stat().st_mode & stat.S_IWUSR and os.access(path, os.W_OK)):
        raise PermissionError(f"{path} is read-only, and is left as it is: make it writable")
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with writing(path):
            yield partial
            if durably:
                flush(partial)
            if path.exists():
                shutil.copymode(path, partial)
            partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def flush(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())
