"""Where published dictionaries are: in a folder, a sae_lens release or a repository on the hub."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from difflib import get_close_matches
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download, snapshot_download
from sae_lens.constants import ACTIVATION_SCALER_CFG_FILENAME, SAE_CFG_FILENAME, SAE_WEIGHTS_FILENAME

from dictionaries.published import circuit_tracer, directory, loading, releases, sparsify
from dictionaries.published.circuit_tracer import MappedTranscoder, OnHub
from dictionaries.published.directory import Entry
from dictionaries.published.hooks import hub_name
from dictionaries.published.plans import ListedFile, Plan, matches, plan_release, usable
from dictionaries.storage.folder import UNREADABLE

JOINT = "+"  # between the names of sets that are used together

_ON_THE_HUB = re.compile(r"(\w[\w.-]*/\w[\w.-]*)((?:/[^@:]+)?)(?:@([^:]+))?(?::(.+))?")
_OF_ONE = (SAE_CFG_FILENAME, SAE_WEIGHTS_FILENAME, ACTIVATION_SCALER_CFG_FILENAME, sparsify.WEIGHTS)

Found = loading.LoadedSae | MappedTranscoder


def names_in(source: str) -> list[str]:
    """The sets that a source names. A folder's is its absolute path."""
    names = [source] if _folder(source) else source.split(JOINT)
    return [":".join(filter(None, map(str, found))) if (found := _folder(name)) else name for name in names]


def can_exist(name: str) -> bool:
    """Whether it is a folder or a release, or could be on the hub, which a mistyped folder cannot."""
    is_remote = _ON_THE_HUB.fullmatch(name) and not Path(name.partition("/")[0]).is_dir()
    return bool(_folder(name) or is_release(name) or is_remote)


def is_release(name: str) -> bool:
    return name.partition(":")[0] in directory.releases()


def plan(name: str, dtype: torch.dtype) -> Plan | None:
    """It fetches no more than configs, and for a release nothing. A folder with its weights has no plan."""
    if found := _folder(name):
        planned = _plan_set(name, found[0], None) if _is_set(found[0]) else None
        return replace(planned, dtype=dtype) if planned and planned.repository else None
    if not can_exist(name):
        raise _missing(name, "")
    return replace(plan_release(name) if is_release(name) else _plan_repository(name), dtype=dtype)


def sized(planned: Plan, d_model: int | None) -> Plan:
    return releases.sized(planned, d_model) if is_release(planned.source) else planned


def read(name: str, planned: Plan | None, dtype: torch.dtype) -> Iterator[Found]:
    if planned is None or _folder(name):
        return _read_folder(*_folder(name) or (Path(name), ""), dtype)
    if is_release(name):
        return releases.read_release(planned)
    subfolders = [entry.id for entry in planned.entries]
    files = [f"{subfolder}/{file}".removeprefix("./") for subfolder in subfolders for file in _OF_ONE]
    folder = _downloaded(name, files or circuit_tracer.FILES)
    return _read_folder(folder, ",".join(subfolders), dtype, _on_hub(name))


def _folder(name: str) -> tuple[Path, str] | None:
    """A folder, and any pattern after its last colon."""
    path, _, patterns = name.rpartition(":")
    if Path(name).is_dir():
        return Path(name).resolve(), ""
    return (Path(path).resolve(), patterns) if path and Path(path).is_dir() else None


def _is_set(folder: Path) -> bool:
    """Whether it is one of circuit-tracer's."""
    return (folder / circuit_tracer.CONFIG).is_file() and not any(folder.rglob(SAE_CFG_FILENAME))


def _read_folder(
    folder: Path, patterns: str, dtype: torch.dtype, origin: OnHub | None = None
) -> Iterator[Found]:
    if not _is_set(folder):
        return loading.from_folder(folder, patterns, dtype)
    if patterns:
        raise ValueError(
            f"{folder} is one set of circuit-tracer's, with nothing to choose: leave out :{patterns}"
        )
    return iter(circuit_tracer.read_set(folder, dtype, origin))


def _on_hub(name: str) -> OnHub:
    """`OWNER/REPOSITORY[/FOLDER][@REVISION][:PATTERN,...]`, as circuit-tracer names its sets."""
    ((repository, inside, revision, _),) = _ON_THE_HUB.findall(name)
    return OnHub(repository, inside.strip("/"), revision or None)


def _downloaded(name: str, files: Sequence[str]) -> Path:
    repository, inside, revision = _on_hub(name)
    wanted = [f"{inside}/{file}".lstrip("/") for file in files]
    try:
        return Path(snapshot_download(repository, revision=revision, allow_patterns=wanted), inside)
    except Exception as error:  # the hub's errors have no one base
        raise _missing(
            name, f", and the hub does not give it ({' '.join(str(error).split()):.200})"
        ) from error


def _plan_set(name: str, folder: Path, origin: OnHub | None) -> Plan:
    """Of a set of circuit-tracer's, whose weights are where its config lists them, or else beside that."""
    config = circuit_tracer.read_config(folder / circuit_tracer.CONFIG)
    listed = list(filter(None, map(OnHub.parse, config.transcoders or ())))
    files = []
    with suppress(Exception):  # as with no network, when the cache may still have them
        files = [hf_hub_download(*file[:2], revision=file.revision, dry_run=True) for file in listed]
        if origin is not None and not listed:
            wanted = [f"{origin.path}/{file}".lstrip("/") for file in circuit_tracer.FILES[1:]]
            files = snapshot_download(
                origin.repository, revision=origin.revision, allow_patterns=wanted, dry_run=True
            )
    sizes = [
        ListedFile(file.file_size or 0, file.will_download, file.filename.endswith(".npz")) for file in files
    ]
    repository = next((place.repository for place in (*listed, origin) if place), "")
    return Plan(name, repository, hub_name(config.model_name), [], files=sizes)


def _plan_repository(name: str) -> Plan:
    ((repository, _, _, patterns),) = _ON_THE_HUB.findall(name)
    folder = _downloaded(name, [circuit_tracer.CONFIG, sparsify.RUN, f"*{SAE_CFG_FILENAME}"])
    configs = {
        file.parent.relative_to(folder).as_posix(): file for file in sorted(folder.rglob(SAE_CFG_FILENAME))
    }
    if _is_set(folder) and not patterns:
        return _plan_set(name, folder, _on_hub(name))
    if not (chosen := [subfolder for subfolder in configs if matches(subfolder, patterns)]):
        raise _missing(name, ", and the hub has no dictionaries under that name")
    chosen = chosen if patterns else sparsify.by_default(name, chosen)
    try:
        entries, models, sizes = zip(
            *(_described(subfolder, configs[subfolder]) for subfolder in chosen), strict=True
        )
    except (*UNREADABLE, AttributeError) as error:
        raise ValueError(
            f"a config of {name} cannot be read ({error!r}): choose others, as {repository}:PATTERN"
        ) from error
    cached = frozenset(entry.id for entry in entries if (folder / entry.file).is_file())
    source = name.removesuffix(f":{patterns}")
    return Plan(name, repository, hub_name(models[0]), usable(source, entries), d_in=sizes[0], cached=cached)


def _described(subfolder: str, file: Path) -> tuple[Entry, str, int]:
    """A dictionary, its model and the size of its input, from a config of sae_lens's or of sparsify's."""
    config = json.loads(file.read_bytes())
    if "d_sae" not in config:
        module, run = sparsify.module_and_run(file.parent)
        width = config.get("num_latents") or config["d_in"] * config["expansion_factor"]
        entry = Entry(subfolder, f"{subfolder}/{sparsify.WEIGHTS}", module, width, config.get("k"), None)
        return entry, run.get("model") or "", config["d_in"]
    about = config | config.get("metadata", {})
    hook = about.get("hook_name_out") or about.get("hook_name") or about.get("hook_point")
    entry = Entry(subfolder, f"{subfolder}/{SAE_WEIGHTS_FILENAME}", hook, config["d_sae"], None, None)
    return entry, about.get("model_name") or "", config["d_in"]


def _missing(name: str, more: str) -> FileNotFoundError:
    if Path(name).name == circuit_tracer.CONFIG:
        return FileNotFoundError(f"{name} is no folder of dictionaries: give the folder that holds it")
    start = name.partition(":")[0]
    listed = directory.releases()
    close = [release for release in listed if start.startswith(listed[release].repo_id)]
    similar = "".join(
        f", such as {release}" for release in (close or get_close_matches(start, listed, cutoff=0.75))[:1]
    )
    return FileNotFoundError(
        f"dictionary folder {name} does not exist{more}: give one, or a sae_lens release{similar}. "
        "A model alone is given as --model, or model="
    )
