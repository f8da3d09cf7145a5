"""Where a run keeps its work until it is done: a folder beside its destination, named `<out>.partial`."""

import json
import re
import shutil
import sys
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from safetensors import SafetensorError
from tqdm.auto import tqdm

from dictionaries.distributed import World
from dictionaries.storage.manifest import FILE_NAME, FORMAT
from graphs.io.atomic import flush, replacing

_MARK = "qktrace-run"
_OWN_NAMES = re.compile(
    r"(layer|attention|mlp)_\d+|crosscoder|features|classes|sublayers|"
    r"(manifest|labels)\.json|(text|tokens)\.safetensors|\.labels\.lock"
)


def check_destination(out: Path, overwrite: bool) -> None:
    if blocking := [parent for parent in out.parents if parent.is_file()]:
        raise NotADirectoryError(
            f"{out} cannot be made, because {blocking[0]} is a file: choose another path"
        )
    if out.exists() and not (out.is_dir() and not any(out.iterdir())):
        ours = (out / FILE_NAME).is_file() and FORMAT.encode() in (out / FILE_NAME).read_bytes()
        if not (ours and overwrite):
            remedy = "or replace it, labels and all, with --overwrite" if ours else "it holds no dictionaries"
            raise FileExistsError(
                f"{out} already exists and is left as it is: choose another folder ({remedy})"
            )


def _copy_users_files(old: Path, new: Path) -> None:
    """Graphs and notes that were saved among dictionaries outlive them."""
    for path in old.iterdir():
        if _OWN_NAMES.fullmatch(path.name):
            continue
        if path.is_dir() and not path.is_symlink():
            shutil.copytree(path, new / path.name, symlinks=True)
        else:
            shutil.copy2(path, new / path.name, follow_symlinks=False)


@dataclass(frozen=True)
class Workspace:
    out: Path
    folder: Path
    request: Mapping[str, Any]

    def plan(self) -> dict[str, Any] | None:
        """What was decided when the run first started, if it has."""
        return json.loads(self._record.read_bytes())["plan"] if self._record.exists() else None

    def save_plan(self, plan: Mapping[str, Any]) -> None:
        with replacing(self._record) as partial:
            partial.write_text(
                json.dumps({"request": self.request, "plan": plan}, indent=2), encoding="utf-8"
            )

    def fresh_result(self) -> Path:
        shutil.rmtree(result := self.folder / "result", ignore_errors=True)
        result.mkdir()
        return result

    def publish(self, result: Path, overwrite: bool) -> None:
        """`out` appears whole. What it replaces is deleted only after that."""
        for path in result.rglob("*.*"):
            flush(path)
        try:
            check_destination(self.out, overwrite)
            if self.out.exists():  # even if it is empty, because Windows cannot rename onto a folder
                _copy_users_files(self.out, result)
                shutil.rmtree(self.folder / "replaced", ignore_errors=True)
                self.out.replace(self.folder / "replaced")
            result.replace(self.out)
        except OSError as error:
            raise OSError(
                f"{self.out} cannot be written ({error}): the finished dictionaries are in {result}"
            ) from error

    def open(self, overwrite: bool) -> None:
        """Go on with the run that is here if it is this one, and clear it away only if asked to."""
        try:
            earlier = json.loads(self._record.read_bytes())["request"] if self._record.exists() else None
        except (ValueError, KeyError, TypeError):
            earlier = {}
        request = json.loads(json.dumps(self.request))
        if earlier == request:
            tqdm.write(f"Resuming the run in {self.folder}", sys.stderr)
        elif earlier is None or overwrite:
            for path in (path for path in self.folder.iterdir() if path.name not in (_MARK, "lock")):
                shutil.rmtree(path) if path.is_dir() else path.unlink()
        else:
            name = next(name for name in {**request, **earlier} if earlier.get(name) != request.get(name))
            raise FileExistsError(
                f"{self.folder} holds an unfinished run whose {name} is {earlier.get(name)}, not "
                f"{request.get(name)}: resume it with its own settings, or start again with --overwrite"
            )
        for leftover in self.folder.rglob(".*.partial"):
            leftover.unlink()

    @property
    def _record(self) -> Path:
        return self.folder / "run.json"


@contextmanager
def workspace(out: Path, request: Mapping[str, Any], overwrite: bool, world: World) -> Iterator[Workspace]:
    """It is removed if the block ends well, or if there is nothing in it to resume."""
    out = out.resolve()
    space = Workspace(out, out.with_name(f"{out.name}.partial"), {"qktrace": version("qktrace"), **request})
    folder = space.folder
    if not world.is_main:
        world.barrier()
        if not (folder / _MARK).exists():
            raise FileNotFoundError(
                f"process {world.rank} cannot see {folder}: train into a folder that all share"
            )
        yield space
        world.barrier()
        return
    if folder.exists() and not (folder / _MARK).exists() and (folder.is_file() or any(folder.iterdir())):
        raise FileExistsError(f"training needs the name {folder}, which is taken: choose another folder")
    folder.mkdir(parents=True, exist_ok=True)
    (folder / _MARK).touch()
    try:
        lock = FileLock(folder / "lock").acquire(blocking=False)
    except Timeout:
        raise FileExistsError(
            f"another run is training into {out}: wait for it, or choose another folder"
        ) from None
    keep = True
    try:
        with lock:
            space.open(overwrite)
            world.barrier()
            try:
                yield space
                keep = False
            except SafetensorError as error:
                raise ValueError(
                    f"the run's files are damaged ({error}): delete {folder}, and start again"
                ) from error
            except BaseException:
                if keep := space.plan() is not None:
                    tqdm.write(f"The work so far is in {folder}: the same command resumes it.", sys.stderr)
                raise
    finally:
        if not keep:
            # Renamed first, so that a killed process never leaves half a run to be resumed.
            with suppress(OSError):
                shutil.rmtree(folder.rename(folder.with_name(f".{uuid.uuid4().hex[:12]}.partial")))
    world.barrier()
