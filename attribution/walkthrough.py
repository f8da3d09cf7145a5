"""The main job on one prompt: train, trace, find the heads, read their QK terms, steer."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

import torch
from platformdirs import user_cache_path

from attribution import defaults
from attribution.steering.results import Sweep
from attribution.tracer import Tracer
from attribution.training import train
from dictionaries import Manifest
from graphs import Graph, HeadEffect, TermMatrix
from graphs.atomic import check_writable

_MOST_HEADS = 5


@dataclass(frozen=True)
class Demo:
    manifest: Manifest
    trained: bool  # false if the dictionaries were already there
    graph: Graph
    graph_path: Path
    heads: list[HeadEffect]  # those that carry the prediction to the last position, strongest first
    terms: list[TermMatrix]  # one for each of `heads`
    sweep: Sweep  # of the key feature with the largest marginal in the first of them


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
    if trained := not dictionaries.exists():
        train(model, dictionaries, focus=defaults.DEMO_PROMPT, device=device)
    tracer = Tracer.load(dictionaries, model=model, device=device)

    graph = tracer.trace(defaults.DEMO_PROMPT)
    if len(graph.targets) > 1:
        graph = tracer.trace(defaults.DEMO_PROMPT, target=graph.predictions[0].token_id)
    graph.save(graph_path)

    heads = _carrying_heads(graph)
    run = tracer.run(graph.token_ids)
    terms = [run.qk(found.head, found.query, found.key) for found in heads]
    layer = heads[0].head.split(".")[0]
    same_layer = [found.head for found in heads if found.head.split(".")[0] == layer]
    sweep = tracer.steer(graph, _top_key_feature(terms[0]), side="key", heads=same_layer)
    return Demo(tracer.dictionaries.manifest, trained, graph, graph_path, heads, terms, sweep)


def _carrying_heads(graph: Graph) -> list[HeadEffect]:
    """The heads that help the target most from the one position that helps it most."""
    last = len(graph.token_ids) - 1
    helping = [found for found in graph.heads() if found.query == last and found.effect > 0]
    if not helping:
        raise ValueError("no head of this model helps its prediction on the demo's prompt: try another model")
    key = max(range(last), key=lambda key: sum(found.effect for found in helping if found.key == key))
    return [found for found in helping if found.key == key][:_MOST_HEADS]


def _top_key_feature(matrix: TermMatrix) -> str:
    """In layer 0 there are no features, and the token's embedding stands in."""
    marginals = zip(matrix.marginal("key"), matrix.keys, strict=True)
    return max((value, key.name) for value, key in marginals if key.kind in ("feature", "token"))[1]
