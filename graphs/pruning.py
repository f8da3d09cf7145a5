"""Choosing a graph's nodes by effect, before any edge is computed."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from graphs.names import READOUTS, Extent, NodeName
from graphs.tables import Floats, Ints


@dataclass(frozen=True, eq=False)
class Candidates:
    """Components that could be nodes."""

    layer: Ints
    position: Ints
    effect: Floats
    is_target: NDArray[np.bool_]  # edges can lead into it
    persists: NDArray[np.bool_]  # it is a source in every later layer too, as a crosscoder's feature is


def _feeding(extent: Extent, outputs: Sequence[NodeName]) -> NDArray[np.bool_]:
    """Layer x position, up to the outputs' sources: where a component has an edge into an output."""
    found = np.zeros((outputs[0].layer, extent.n_positions), dtype=bool)
    for node in outputs:
        found[
            -1, [node.position] if node.kind in READOUTS else extent.keys(node.layer - 1, node.position)
        ] = 1
    return found


def reaching(extent: Extent, outputs: Sequence[NodeName]) -> NDArray[np.bool_]:
    """Layer x position: where a component has a path to an output. The sink is no target."""
    found, positions = _feeding(extent, outputs), np.arange(extent.n_positions)
    for layer in range(len(found) - 2, -1, -1):
        queries = np.flatnonzero(found[layer + 1, 1:]) + 1
        window = extent.windows[layer] or extent.n_positions
        found[layer] = np.searchsorted(queries, positions + window) > np.searchsorted(queries, positions)
    return found


def choose_nodes(
    candidates: Candidates, budget: int, extent: Extent, outputs: Sequence[NodeName]
) -> NDArray[np.bool_]:
    """At most `budget` candidates, by size of effect, each with a way up to the outputs.

    A node's edges lead to the targets that see its position: one layer up, or if it persists, any number.
    Where none has been kept, the strongest in the next layer comes in with the node, and so on upwards.
    """
    layers, positions = candidates.layer, candidates.position
    if budget >= len(layers):
        return np.ones(len(layers), dtype=bool)
    fed = _feeding(extent, outputs)  # where a component has an edge into something that is kept
    order = np.argsort(-np.abs(candidates.effect), kind="stable")
    order = order[layers[order] < len(fed)]
    targets = order[candidates.is_target[order]]
    ranked = [targets[layers[targets] == layer] for layer in range(len(fed) + 1)]
    kept = np.zeros(len(layers), dtype=bool)

    def way_up(node: int) -> list[int] | None:
        layer, position = layers[node], positions[node]
        if fed[layer : None if candidates.persists[node] else layer + 1, position].any():
            return [node]
        if len(above := ranked[layer + 1]):
            ahead = positions[above] - position
            above = above[(ahead >= 0) & (ahead < (extent.windows[layer] or extent.n_positions))]
        rest = way_up(above[0]) if len(above) else None
        return rest and [node, *rest]

    for candidate in order:
        if budget == 0:
            break
        if not kept[candidate] and (path := way_up(candidate)) and len(path) <= budget:
            budget -= len(path)
            kept[path] = True
            for node in (node for node in path if candidates.is_target[node]):
                keys = extent.keys(layers[node] - 1, positions[node])
                fed[layers[node] - 1, keys.start : keys.stop] = True
    return kept


def node_budget(max_nodes: int | None, n_outputs: int) -> int | None:
    """What is left for the nodes below the outputs."""
    if max_nodes is not None and max_nodes <= n_outputs:
        raise ValueError(
            f"max_nodes is {max_nodes}, and the targets take {n_outputs}: allow at least {n_outputs + 1}"
        )
    return None if max_nodes is None else max_nodes - n_outputs
