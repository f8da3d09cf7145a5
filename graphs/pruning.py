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
    persists: NDArray[np.bool_]  # it is a source in every later layer too, as a crosscoder's feature is


def choose_nodes(candidates: Candidates, budget: int) -> NDArray[np.bool_]:
    """At most `budget` candidates, by size of effect, each with a way up to the logits.

    A node's edges lead to targets at its position or later: one layer up, or if it persists, any number.
    Where none has been kept, the strongest in the next layer comes in with the node, and so on upwards.
    """
    layers, positions = candidates.layer, candidates.position
    if budget >= len(layers):
        return np.ones(len(layers), dtype=bool)
    order = np.argsort(-np.abs(candidates.effect), kind="stable")
    top = int(layers.max())
    targets = order[candidates.is_target[order]]
    ranked = [targets[layers[targets] == layer] for layer in range(top + 1)]
    reach = np.full(top + 1, -1)  # the latest position of a kept target, in each layer
    kept, last = np.zeros(len(layers), dtype=bool), positions.max()

    def has_a_way_up(node: int) -> bool:
        layer, position = layers[node], positions[node]
        if layer == top or (candidates.persists[node] and position == last):
            return True
        return reach[layer + 1 : None if candidates.persists[node] else layer + 2].max() >= position

    for candidate in order:
        if budget == 0:
            break
        if kept[candidate]:
            continue
        path = [candidate]
        while len(path) <= budget and not has_a_way_up(path[-1]):
            above = ranked[layers[path[-1]] + 1]
            path.append(above[np.argmax(positions[above] >= positions[path[-1]])])
        if len(path) <= budget:
            budget -= len(path)
            kept[path] = True
            for node in path:
                if candidates.is_target[node]:
                    reach[layers[node]] = max(reach[layers[node]], positions[node])
    return kept
