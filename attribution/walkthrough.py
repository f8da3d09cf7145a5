"""The main job on one prompt: train, trace, find the heads, read their QK terms, steer."""

import os
import re
import sys
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import torch
from platformdirs import user_cache_path
from tqdm import tqdm

from attribution import defaults
from attribution.steering.edits import CARRYING_SHARE
from attribution.steering.results import Sweep
from attribution.tracer import Tracer
from attribution.training import train
from dictionaries import Manifest
from dictionaries.manifest import FILE_NAME, read_manifest
from graphs import Graph, HeadLoading, TermMatrix
from graphs.atomic import check_writable
from graphs.names import NodeName

_MOST_HEADS = 8


@dataclass(frozen=True)
class Demo:
    manifest: Manifest
    trained: bool  # false if the dictionaries were already there
    graph: Graph
    graph_path: Path
    heads: list[HeadLoading]  # those that carry the prediction to the last position, strongest first
    terms: list[TermMatrix]  # one for each of `heads`
    sweep: Sweep  # of the top key feature of each of their layers, in those heads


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
    dictionaries, graph_path = folder / "dictionaries", folder / "sally.h5"
    check_writable(graph_path)
    if trained := not (dictionaries / FILE_NAME).exists():
        tqdm.write(f"Training dictionaries for {model}, once. They are kept in {dictionaries}", sys.stderr)
        train(model, dictionaries, focus=defaults.DEMO_PROMPT, device=device)
    tracer = Tracer.load(dictionaries, model=model, device=device)

    graph = tracer.trace(defaults.DEMO_PROMPT)
    if len(graph.targets) > 1:
        graph = tracer.trace(defaults.DEMO_PROMPT, target=graph.predictions[0].token_id)
    graph.save(graph_path)

    heads = _carrying_heads(graph)
    run = tracer.run(graph.token_ids)
    terms = [run.qk(found.head, found.query, found.key) for found in heads]
    nodes = _top_key_features(heads, terms)
    sweep = tracer.steer(graph, nodes, side="key", heads=[found.head for found in heads])
    return Demo(read_manifest(dictionaries), trained, graph, graph_path, heads, terms, sweep)


def _carrying_heads(graph: Graph) -> list[HeadLoading]:
    """The heads that load most on the edges into the last position, from the key that sends it most."""
    last = len(graph.token_ids) - 1
    arriving = [found for found in graph.loadings() if found.query == last]
    key = max(range(last), key=lambda key: sum(found.importance for found in arriving if found.key == key))
    heads = [found for found in arriving if found.key == key][:_MOST_HEADS]
    if not heads:
        raise ValueError("no edge of this model's graph leads into the last position: try another model")
    return [found for found in heads if found.importance >= CARRYING_SHARE * heads[0].importance]


def _top_key_features(heads: list[HeadLoading], terms: list[TermMatrix]) -> list[str]:
    """For each layer, the feature that adds most to its heads' scores, with heads weighted by importance.

    A feature belongs to one layer, and heads in the others make up for an edit to that layer alone.
    In layer 0 the token's embedding stands in for a feature.
    """
    layers: dict[int, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    for found, matrix in zip(heads, terms, strict=True):
        for key, marginal in zip(matrix.keys, matrix.marginal("key"), strict=True):
            if key.kind in ("feature", "token"):
                layers[NodeName.parse(key.name).layer][key.name] += found.importance * marginal
    return [max(totals, key=totals.__getitem__) for _, totals in sorted(layers.items())]
