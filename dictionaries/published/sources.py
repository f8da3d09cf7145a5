"""Where published dictionaries are: in a folder, a sae_lens release or a repository on the hub."""

import re
from collections.abc import Iterator
from pathlib import Path

from huggingface_hub import snapshot_download
from sae_lens.constants import ACTIVATION_SCALER_CFG_FILENAME, SAE_CFG_FILENAME, SAE_WEIGHTS_FILENAME

from dictionaries.published import circuit_tracer, loading, sparsify
from dictionaries.published.circuit_tracer import MappedCoder

JOINT = "+"  # between the names of sets that are used together

_ON_THE_HUB = re.compile(r"(\w[\w.-]*/\w[\w.-]*)((?:/[^@:]+)?)(?:@([^:]+))?(?::(.+))?")
_OF_ONE = (SAE_CFG_FILENAME, SAE_WEIGHTS_FILENAME, ACTIVATION_SCALER_CFG_FILENAME, sparsify.WEIGHTS)

Found = loading.Named | MappedCoder


def names_in(source: str) -> list[str]:
    """The sets that a source names. A folder's is its absolute path."""
    names = [source] if _folder(source) else source.split(JOINT)
    return [":".join(filter(None, map(str, found))) if (found := _folder(name)) else name for name in names]


def can_exist(name: str) -> bool:
    """Whether it is a folder or a release, or could be on the hub, which a mistyped folder cannot."""
    is_remote = _ON_THE_HUB.fullmatch(name) and not Path(name.partition("/")[0]).is_dir()
    return bool(_folder(name) or loading.is_release(name) or is_remote)


def read(name: str) -> Iterator[Found]:
    if found := _folder(name):
        return _read_folder(*found)
    if loading.is_release(name):
        return loading.from_release(name)
    if not can_exist(name):
        raise _missing(name, "")
    return _read_folder(*_downloaded(name))


def _folder(name: str) -> tuple[Path, str] | None:
    """A folder, and any pattern after its last colon."""
    path, _, patterns = name.rpartition(":")
    if Path(name).is_dir():
        return Path(name).resolve(), ""
    return (Path(path).resolve(), patterns) if path and Path(path).is_dir() else None


def _read_folder(folder: Path, patterns: str) -> Iterator[Found]:
    if not (folder / circuit_tracer.CONFIG).is_file() or any(folder.rglob(SAE_CFG_FILENAME)):
        return loading.from_folder(folder, patterns)
    if patterns:
        raise ValueError(
            f"{folder} is one set of circuit-tracer's, with nothing to choose: leave out :{patterns}"
        )
    return iter(circuit_tracer.read_set(folder))


def _downloaded(name: str) -> tuple[Path, str]:
    """`OWNER/REPOSITORY[/FOLDER][@REVISION][:PATTERN,...]`, as circuit-tracer names its sets."""
    ((repository, inside, revision, patterns),) = _ON_THE_HUB.findall(name)
    subfolders = [f"{pattern}/" for pattern in patterns.split(",")] if patterns else ["*"]
    files = [*circuit_tracer.FILES, sparsify.RUN, *(start + file for start in subfolders for file in _OF_ONE)]
    wanted = [f"{inside}/{file}".lstrip("/") for file in files]
    try:
        folder = Path(
            snapshot_download(repository, revision=revision or None, allow_patterns=wanted) + inside
        )
    except Exception as error:  # the hub's errors have no one base
        raise _missing(
            name, f", and the hub does not give it ({' '.join(str(error).split()):.200})"
        ) from error
    if not ((folder / circuit_tracer.CONFIG).is_file() or any(folder.rglob(SAE_CFG_FILENAME))):
        raise _missing(name, ", and the hub has no dictionaries under that name")
    return folder, patterns


def _missing(name: str, more: str) -> FileNotFoundError:
    if Path(name).name == circuit_tracer.CONFIG:
        return FileNotFoundError(f"{name} is no folder of dictionaries: give the folder that holds it")
    similar = "".join(f", such as {release}" for release in loading.similar_releases(name)[:1])
    return FileNotFoundError(
        f"dictionary folder {name} does not exist{more}: give one, or a sae_lens release{similar}. "
        "A model alone is given as --model, or model="
    )
