"""What loading published dictionaries will take, settled before any of their weights is fetched."""

import re
import shutil
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import torch
from huggingface_hub import constants

from dictionaries.memory import Host
from dictionaries.published import directory
from dictionaries.published.directory import Entry
from dictionaries.published.hooks import CHOICES
from dictionaries.sites import Site

_FILE_BYTES = 4  # of a weight. Nearly all releases are in float32


class ListedFile(NamedTuple):
    """One of a set of circuit-tracer's, as the hub lists it."""

    size: int
    is_missing: bool  # from the hub's cache
    is_held: bool  # in the CPU's memory, because it cannot be mapped


@dataclass(frozen=True)
class Plan:
    """Which dictionaries a release or a repository would give, and how large they are."""

    source: str
    repository: str
    model: str  # empty if nothing names it
    entries: Sequence[Entry]  # none for a set of circuit-tracer's, which does not list them
    dtype: torch.dtype = torch.float32  # that their matrices are held in
    d_in: int | None = None  # of a dictionary, once a config has told it
    cached: frozenset[str] = frozenset()  # the ids of those that need no download
    warnings: Sequence[str] = field(default=())
    is_converted: bool = False  # a copy of each is written to qktrace's cache, and mapped from there
    files: Sequence[ListedFile] = ()  # of a set of circuit-tracer's, if the hub can be reached

    @property
    def layers(self) -> list[int]:
        """The layers of the residual stream, or for dictionaries of sublayers, the blocks."""
        return sorted({entry.output.block for entry in self.entries if entry.output})

    @property
    def is_of_sublayers(self) -> bool:
        return any(entry.output and not entry.output.is_residual for entry in self.entries)

    @property
    def download_bytes(self) -> int | None:
        if self.files:
            return sum(file.size for file in self.files if file.is_missing)
        return self._bytes(self._missing, _FILE_BYTES)

    @property
    def disk_bytes(self) -> int:
        """Of what is still to be fetched, with any converted copies."""
        copies = self._bytes(self._missing, self.dtype.itemsize) if self.is_converted else 0
        return (self.download_bytes or 0) + (copies or 0)

    @property
    def memory_bytes(self) -> int | None:
        if self.files:
            return self._held_bytes + sum(file.size for file in self.files if not file.is_held)
        return self._bytes(self.entries, self.dtype.itemsize)

    def __str__(self) -> str:
        what = f"{len(self.entries)} dictionaries" if self.entries else "transcoders"
        where = f", in {'blocks' if self.is_of_sublayers else 'layers'} {_spans(self.layers)}"
        about = f"{self.source} has {what} for {self.model or 'an unnamed model'}{where * bool(self.layers)}."
        if self.download_bytes is None or self.memory_bytes is None:
            return f"{about} Their size is not known, because {self.repository} did not give it."
        precision = str(self.dtype).removeprefix("torch.")
        held = f" in {precision}" if self.entries or self._held_bytes else ""
        copies = ""
        if self.disk_bytes > self.download_bytes:
            copies = f" With their converted copies, they need {_gigabytes(self.disk_bytes)} of disk."
        return (
            f"{about} About {_gigabytes(self.download_bytes)} is still to be fetched from {self.repository}, "
            f"and they take up to {_gigabytes(self.memory_bytes)}{held}.{copies}"
        )

    @property
    def _held_bytes(self) -> int:
        stored = sum(file.size for file in self.files if file.is_held)
        return stored * min(self.dtype.itemsize, _FILE_BYTES) // _FILE_BYTES

    @property
    def _missing(self) -> list[Entry]:
        return [entry for entry in self.entries if entry.id not in self.cached]

    def _bytes(self, entries: Sequence[Entry], each: int) -> int | None:
        if self.d_in is None or not self.entries or not all(entry.width for entry in entries):
            return None
        return 2 * self.d_in * sum(entry.width or 0 for entry in entries) * each


def _gigabytes(n_bytes: float) -> str:
    return f"{n_bytes / 1e9:,.1f} GB"


def _spans(numbers: Sequence[int]) -> str:
    runs = ([n for _, n in run] for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]))
    return ", ".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs)


def matches(name: str, patterns: str) -> bool:
    return any(fnmatchcase(name, pattern or "*") for pattern in patterns.split(","))


def plan_release(name: str) -> Plan:
    """`RELEASE`, or `RELEASE:PATTERN,...` for those of its SAEs whose ids match a shell pattern."""
    release, _, patterns = name.partition(":")
    listed = directory.releases()[release]
    if listed.conversion_func == "mntss_clt_layer_transcoder":
        raise ValueError(
            f"{release} sums each cross-layer feature's decoders, and so predicts no one MLP: give the "
            f"cross-layer transcoder itself, {listed.repo_id}"
        )
    if listed.conversion_func == "temporal":
        raise ValueError(
            f"{release} has temporal SAEs, which do not rebuild their input by a linear decoder: choose "
            "another release"
        )
    every = directory.entries(release)
    if not (chosen := [entry for entry in every if matches(entry.id, patterns)]):
        raise ValueError(f"no SAE of {release} has an id like {patterns}: its ids are like {every[0].id}")
    model, doubt = directory.model_of(release)
    return Plan(name, listed.repo_id, model, usable(release, chosen), warnings=[doubt] if doubt else [])


def usable(source: str, entries: Sequence[Entry]) -> list[Entry]:
    """The entries but for any of the embeddings, which need no dictionary. A clash among them is refused."""
    for entry in entries:
        if entry.hook is not None and entry.output is None:
            raise ValueError(f"{source}:{entry.id} reads {entry.hook}, which qktrace cannot use: {CHOICES}")
    if not (later := [entry for entry in entries if entry.output != Site.residual(0)]):
        raise ValueError(
            f"{source} has no SAE past the embeddings, which need none: give one of a later layer"
        )
    if clash := _clash(later):
        site = clash[0].output
        where = f"{site}, which block {site.block - 1} puts out" if site and site.is_residual else site
        raise ValueError(
            f"{clash[0].id} and {clash[1].id} of {source} are both for {where}: choose one for each, as "
            f"with '{source}:{_widest_pattern(later)}'"
        )
    return later


def _clash(entries: Sequence[Entry]) -> list[Entry]:
    """Those of the first layer or sublayer that has several."""
    by_output = defaultdict(list)
    for entry in entries:
        if site := entry.output:
            by_output[site.sublayer, site.is_residual].append(entry)
    return next((several for several in by_output.values() if len(several) > 1), [])


def _widest_pattern(entries: Sequence[Entry]) -> str:
    """The pattern that gives most layers one dictionary each, and among those the smallest dictionaries."""
    chosen = {entry.id: [entry] for entry in entries}
    for pattern in dict.fromkeys(re.sub(r"\d+", "*", entry.id, count=1) for entry in entries):
        chosen[pattern] = [entry for entry in entries if matches(entry.id, pattern)]
    patterns = (pattern for pattern in chosen if not _clash(chosen[pattern]))
    return max(patterns, key=lambda pattern: (len(chosen[pattern]), -(chosen[pattern][0].width or 0)))


def check_room(plans: Sequence[Plan], host: Host | None) -> None:
    """Refuses what the disk or the memory cannot hold. On a CPU, mapped decoders need not stay in memory."""
    remedy = "choose fewer layers or narrower dictionaries, as RELEASE:PATTERN"
    sources = " and ".join(plan.source for plan in plans)
    cache = Path(constants.HF_HUB_CACHE)
    free = shutil.disk_usage(next(folder for folder in (cache, *cache.parents) if folder.exists())).free
    if (download := sum(plan.disk_bytes for plan in plans)) > free:
        raise ValueError(
            f"{sources} would take about {_gigabytes(download)} in {cache}, which has {_gigabytes(free)} "
            f"free: {remedy}"
        )
    if host is None:
        return
    needed = 0.0
    for plan in plans:
        is_mapped = plan.is_converted or plan.dtype.itemsize > 2
        if plan.entries:  # a set of circuit-tracer's is read from its files as it is used
            needed += (plan.memory_bytes or 0) / (2 if host.on_cpu and is_mapped else 1)
    held = sum(plan._held_bytes for plan in plans)
    for wanted, free in ((needed + held * host.on_cpu, host.free_bytes), (held, host.free_cpu_bytes)):
        if wanted > max(0, free):
            halving = "use --dtype bfloat16, or " if plans[0].dtype.itemsize > 2 else ""
            raise ValueError(
                f"{sources} would need about {_gigabytes(wanted)} of memory, and {host.name} leaves "
                f"{_gigabytes(max(0, free))}: {halving}{remedy}"
            )
