"""The main job on one prompt: train, trace and steer."""

import os
import re
import sys
from dataclasses import dataclass
from pathlib import Path

import torch
from platformdirs import user_cache_path
from tqdm import tqdm

from attribution import defaults
from attribution.tracer import Tracer
from attribution.training import train
from dictionaries import Manifest
from dictionaries.manifest import FILE_NAME, read_manifest
from graphs import Graph
from graphs.io.atomic import check_writable


@dataclass(frozen=True)
class Demo:
    manifest: Manifest
    trained: bool  # false if the dictionaries were already there
    graph: Graph  # with its sweep
    graph_path: Path
    page_path: Path


def demo(
    model: str = defaults.DEMO_MODEL,
    out: str | os.PathLike[str] | None = None,
    *,
    device: str | torch.device | None = None,
) -> Demo:
    """Dictionaries and the graph go into `out`, or the user's cache folder; dictionaries there are reused."""
    folder = (
        user_cache_path("qktrace") / "demo" / re.sub(r"[^\w.-]+", "--", model) if out is None else Path(out)
    )
    dictionaries = folder / "dictionaries"
    graph_path = folder / "sally.h5"
    check_writable(graph_path)
    if trained := not (dictionaries / FILE_NAME).exists():
        tqdm.write(f"Training dictionaries for {model}, once. They are kept in {dictionaries}", sys.stderr)
        train(model, dictionaries, focus=defaults.DEMO_PROMPT, device=device)
    tracer = Tracer.load(dictionaries, model=model, device=device)

    graph = tracer.trace(defaults.DEMO_PROMPT)
    if len(graph.targets) > 1:
        graph = tracer.trace(defaults.DEMO_PROMPT, target=graph.predictions[0].token_id)
    graph = graph.with_sweep(tracer.steer(graph, "auto", side="key"))
    graph.save(graph_path)
    return Demo(
        read_manifest(dictionaries), trained, graph, graph_path, graph.export(folder / "sally.html")[0]
    )
