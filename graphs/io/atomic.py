"""Replacing a file all at once."""

import os
import uuid
from pathlib import Path


def check_writable(path: Path) -> None:
    """Say what stands in the way of saving to `path`, before the work that fills it is done."""
    if path.exists() and not path.is_file():
        raise IsADirectoryError(f"{path} is not a regular file: give the name of a file to write")
    existing = next(folder for folder in path.resolve().parents if folder.exists())
    if not existing.is_dir():
        raise NotADirectoryError(
            f"{path} cannot be written, because {existing} is a file: choose another path"
        )
    if not os.access(existing, os.W_OK):
        raise PermissionError(
            f"{path} cannot be written, because {existing} is read-only: choose another path"
        )


def write_atomically(path: Path, content: bytes | memoryview) -> None:
    """Write beside `path`, then rename: a reader, or a crash, finds the old file or the new one."""
    check_writable(path)
    final = path.resolve()
    final.parent.mkdir(parents=True, exist_ok=True)
    partial = final.with_name(f".{uuid.uuid4().hex[:12]}.partial")
    try:
        with partial.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(final)
    except OSError as error:
        raise OSError(
            f"{path} could not be written ({error.strerror}) and is left as it was: free some space, "
            "or choose another path"
        ) from error
    finally:
        partial.unlink(missing_ok=True)
