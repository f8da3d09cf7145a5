"""Choosing a graph's nodes by effect, before any edge is computed."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from graphs.tables import Floats, Ints


@dataclass(frozen=True, eq=False)
class Candidates:
    """Components that could be nodes. Those of the top layer are all where the logits read."""

    layer: Ints
    position: Ints
    effect: Floats
    is_target: NDArray[np.bool_]  # edges can lead into it


def choose_nodes(candidates: Candidates, budget: int) -> NDArray[np.bool_]:
    """At most `budget` candidates, by size of effect, each with a way up to the logits.

    A node's edges lead to targets one layer up, at its position or later. Where none has been kept,
    the strongest one comes in with the node, and so on upwards.
    """
    layers, positions = candidates.layer, candidates.position
    if budget >= len(layers):
        return np.ones(len(layers), dtype=bool)
    order = np.argsort(-np.abs(candidates.effect), kind="stable")
    top = int(layers.max())
    targets = order[candidates.is_target[order]]
    ranked = [targets[layers[targets] == layer] for layer in range(top + 1)]
    reach = np.full(top + 1, -1)  # the latest position of a kept target, in each layer
    kept = np.zeros(len(layers), dtype=bool)
    for candidate in order:
        if budget == 0:
            break
        if kept[candidate]:
            continue
        path = [candidate]
        for layer in range(layers[candidate] + 1, top + 1):
            position = positions[path[-1]]
            if reach[layer] >= position or len(path) > budget:
                break
            path.append(ranked[layer][np.argmax(positions[ranked[layer]] >= position)])
        if len(path) <= budget:
            budget -= len(path)
            kept[path] = True
            for node in path:
                if candidates.is_target[node]:
                    reach[layers[node]] = max(reach[layers[node]], positions[node])
    return kept
