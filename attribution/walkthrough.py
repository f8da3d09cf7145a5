"""The main job on one prompt: train, trace and steer."""

import hashlib
import os
import re
import sys
from dataclasses import dataclass
from pathlib import Path

import torch
from platformdirs import user_cache_path
from tqdm import tqdm

from attribution.inputs import defaults
from attribution.models.loading import load_model
from attribution.tracer import Tracer
from attribution.training import train
from dictionaries import Manifest
from dictionaries.storage.manifest import FILE_NAME, at_revision, read_manifest
from graphs import Graph
from graphs.io.atomic import check_replaceable
from graphs.io.store import check_destination

_NAMING_WORDS = 4


@dataclass(frozen=True)
class Demo:
    manifest: Manifest
    trained: bool  # false if the dictionaries were already there
    graph: Graph  # with its sweep
    graph_path: Path
    page_path: Path
    not_steered: str = ""  # why the graph has no sweep, if it has none


def demo(
    model: str = defaults.DEMO_MODEL,
    out: str | os.PathLike[str] | None = None,
    *,
    prompt: str = defaults.DEMO_PROMPT,
    revision: str | None = None,
    device: str | torch.device | None = None,
) -> Demo:
    """Dictionaries and the graph go into `out`, or the user's cache folder; dictionaries there are reused.

    They have token features, and no prompt plays a part in training them.
    """
    name = at_revision(model, revision)
    loaded = load_model(model, revision=revision, device=device)
    loaded.prompt_ids(prompt)  # so that a bad prompt is refused before any training
    key = re.sub(r"[^\w.-]+", "--", f"{name}-{loaded.signature[:8]}")
    del loaded  # so that two are never held
    folder = user_cache_path("qktrace") / "demo" / key if out is None else Path(out)
    dictionaries = folder / "dictionaries"
    graph_path = folder / f"{_file_name(prompt)}.h5"
    page_path = graph_path.with_suffix(".html")
    check_destination(graph_path)
    if out is not None:
        check_replaceable(page_path)
    if trained := not (dictionaries / FILE_NAME).exists():
        tqdm.write(f"Training dictionaries for {name}, once. They are kept in {dictionaries}", sys.stderr)
        train(
            model,
            dictionaries,
            token_features=True,
            tokens=defaults.DEMO_TOKENS,
            revision=revision,
            device=device,
        )
    tracer = Tracer.load(dictionaries, model=model, revision=revision, device=device, token_features=True)

    graph = tracer.trace(prompt)
    if len(graph.targets) > 1:
        graph = tracer.trace(prompt, target=graph.predictions[0].token_id)
    graph = tracer.with_why(graph, tracer.why(graph))
    not_steered = ""
    try:
        graph = graph.with_sweep(tracer.steer(graph, "auto", side="key"))
    except ValueError as error:  # in a short prompt no head may have a choice of keys
        not_steered = str(error)
    graph.save(graph_path)
    graph.export(page_path, overwrite=out is None)
    return Demo(read_manifest(dictionaries), trained, graph, graph_path, page_path, not_steered)


def _file_name(prompt: str) -> str:
    """Each prompt has a file of its own."""
    if prompt == defaults.DEMO_PROMPT:
        return "sally"
    words = re.findall(r"[a-z0-9]{1,12}", prompt.lower())[:_NAMING_WORDS]
    return "-".join([*words, hashlib.sha256(ascii(prompt).encode()).hexdigest()[:6]])
