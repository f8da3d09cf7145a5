"""Replacing a file all at once, and knowing which files must never be replaced.

`dictionaries` writes its files through this module too, so it imports nothing else of ours.
"""

import hashlib
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock
from platformdirs import user_data_path
from safetensors import SafetensorError

_WEIGHTS = (".safetensors", ".bin", ".pt", ".npz")
# What stands beside the weights of dictionaries, ours or published, or of a model.
_BESIDE_WEIGHTS = re.compile(
    r"(manifest|labels|cfg|\w*config|vocab|tekken|\w*tokens\w*|.*\.index)\.(json|yaml)"
    r"|(tokenizer|merges|chat_template)\.\w+"
)


def _is_part_of_weights(path: Path) -> bool:
    if path.suffix in _WEIGHTS:
        return path.exists()
    beside = (
        (*path.parent.glob("*"), *path.parent.glob("features/*"))
        if _BESIDE_WEIGHTS.fullmatch(path.name)
        else ()
    )
    return any(file.suffix in _WEIGHTS for file in beside)


def _check_not_read_only(path: Path) -> None:
    # The mode is read too, because to root every file is writable.
    if path.exists() and not (path.stat().st_mode & 0o222 and os.access(path, os.W_OK)):
        raise PermissionError(
            f"{path} is read-only, and is left as it is: make it writable, or choose another path"
        )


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
    _check_not_read_only(path)
    if _is_part_of_weights(path) or _is_part_of_weights(path.resolve()):
        raise FileExistsError(
            f"{path} is a part of dictionaries or of a model, and is left as it is: choose another name"
        )


@contextmanager
def locked(path: Path, wait: bool = True) -> Iterator[None]:
    """One process or thread at a time for `path`. The system lets go of the lock if its holder is killed."""
    final = path.resolve()
    final.parent.mkdir(parents=True, exist_ok=True)
    lock = final.with_name(f".{final.name[:200]}.lock")
    with FileLock(lock).acquire(blocking=wait, poll_interval=0.01):
        try:
            yield
        finally:
            with suppress(OSError):
                lock.unlink()  # filelock starts again if it finds that it has locked a deleted file


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Names `path` if the block fails to write. safetensors reports a full disk as an error of its own."""
    try:
        yield
    except (OSError, SafetensorError) as error:
        cause = getattr(error, "strerror", None) or error
        raise OSError(
            f"{path} could not be written ({cause}) and is left as it was: free some space, "
            "or choose another path"
        ) from error


@contextmanager
def replacing(path: Path, durably: bool = True) -> Iterator[Path]:
    """A path to write to, which takes the place of `path` if the block ends well.

    A reader, or a crash, finds the old file or the new one. Unless it is written `durably`, a power cut
    may leave it empty.
    """
    _check_not_read_only(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex[:12]}.partial")
    try:
        with writing(path):
            if path.exists():
                partial.touch(0o600)  # the old file may be private
            yield partial
            if durably:
                flush(partial)
            if path.exists():
                _copy_permissions(path, partial)
            partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_atomically(path: Path, content: bytes | memoryview) -> None:
    """For a path that a user has named: it is checked first, and a link is written through."""
    check_writable(path)
    with replacing(path.resolve()) as partial:
        partial.write_bytes(content)


def _receipt(path: Path) -> Path:
    """An empty file, which says that qktrace wrote this very content. A table or a figure has no room to."""
    with path.open("rb") as file:
        return user_data_path("qktrace") / "written" / hashlib.file_digest(file, "sha256").hexdigest()[:32]


def write_output(path: Path, content: bytes | memoryview) -> None:
    """Writes an export or a figure, which a later one may replace for as long as nobody changes it."""
    write_atomically(path, content)
    with suppress(OSError):
        (receipt := _receipt(path)).parent.mkdir(parents=True, exist_ok=True)
        receipt.touch()


def check_replaceable(path: Path, remedy: str = "remove it") -> None:
    """Refuses a file with any content but what `write_output` has written."""
    check_writable(path)
    if path.exists() and path.stat().st_size and not _receipt(path).exists():
        raise FileExistsError(
            f"{path} is not known to be qktrace's own unchanged output, and is left as it is: choose another "
            f"name, or {remedy}"
        )


def flush(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def _copy_permissions(old: Path, new: Path) -> None:
    found = old.stat()
    with suppress(OSError, AttributeError):  # only root may give a file away, and Windows has no chown
        os.chown(new, -1, found.st_gid)
        os.chown(new, found.st_uid, -1)
    shutil.copymode(old, new)
