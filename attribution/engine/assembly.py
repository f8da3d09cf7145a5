"""A graph's nodes and edges: nodes are chosen by effect, then edges are found from the outputs down."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
import torch
from jaxtyping import Bool
from torch import Tensor

from attribution.engine.activations import Activations
from attribution.engine.arrays import to_numpy
from attribution.engine.edges import Incoming, into_components, into_outputs, link
from attribution.engine.effects import Effects
from attribution.engine.memory import edge_bytes
from attribution.engine.nodes import component_nodes, keys_of, output_nodes, rows_of, settle
from attribution.engine.objective import Objective
from attribution.targets import Reading
from graphs.names import Kind, NodeName
from graphs.pruning import Candidates, choose_nodes, reaching
from graphs.tables import N_SOURCE_KINDS, Edges, Floats, Nodes, stacked

Masks = Sequence[Bool[Tensor, "component"]]  # by layer, up to the outputs' sources

FEWER_NODES = "lower max_nodes (--max-nodes)"


def eligible(run: Activations, outputs: Sequence[NodeName]) -> Masks:
    """The components that could be nodes: those with a path to an output, in the layer of their name."""
    places = torch.from_numpy(reaching(run.extent, outputs)).to(run.model.device)
    layers = map(run.components, range(len(places)))
    return [own.in_stream & own.is_native & places[own.layer, own.position] for own in layers]


def effect_sizes(run: Activations, effects: Effects, masks: Masks) -> Floats:
    """Layer x kind: the summed absolute effect."""
    sizes = np.zeros((run.model.n_layers + 1, N_SOURCE_KINDS))
    for layer, mask in enumerate(masks):
        kind, effect = (
            to_numpy(column[mask]) for column in (run.components(layer).kind, effects.of(run, layer))
        )
        sizes[layer] = np.bincount(kind, np.abs(effect), minlength=N_SOURCE_KINDS)
    return sizes


def choose(
    run: Activations, outputs: Sequence[NodeName], effects: Effects, masks: Masks, budget: int
) -> Masks:
    layers = []
    for layer, mask in enumerate(masks):
        all_ = run.components(layer)
        persists = (all_.kind == Kind.FEATURE) & (run.dictionaries.kind == "crosscoder")
        columns = (all_.born, all_.position, effects.of(run, layer), all_.is_target, persists)
        layers.append(Candidates(*(to_numpy(column[mask]) for column in columns)))
    kept = torch.from_numpy(choose_nodes(stacked(layers), budget, run.extent, outputs)).to(run.model.device)
    by_layer = kept.split([len(layer.layer) for layer in layers])
    return [mask.masked_scatter(mask, chosen) for mask, chosen in zip(masks, by_layer, strict=True)]


def _as_sources(run: Activations, masks: Masks) -> Masks:
    """A crosscoder's feature is chosen where it is born, and is a source in every layer from there on."""
    if run.dictionaries.kind != "crosscoder":
        return masks
    chosen = torch.cat([run.components(layer).keys[mask] for layer, mask in enumerate(masks)])
    return [torch.isin(run.components(layer).keys, chosen) for layer in range(len(masks))]


def _count_edges(run: Activations, sources: Masks, masks: Masks) -> int:
    """Through the blocks below the outputs' sources."""
    n_edges = 0
    for layer, mask in enumerate(masks[1:]):
        keys, above = run.components(layer).position[sources[layer]], run.components(layer + 1)
        queries, window = (
            above.position[mask & above.is_target],
            run.extent.windows[layer] or len(run.token_ids),
        )
        last, before = (torch.searchsorted(keys, end, right=True) for end in (queries, queries - window))
        n_edges += int((last - before).sum())
    return n_edges


def connect(
    run: Activations, objective: Objective, effects: Effects, masks: Masks, reading: Reading
) -> tuple[Nodes, Edges]:
    """The kept nodes, outputs first and then layer by layer downwards, and every edge among them."""
    sources = _as_sources(run, masks)
    n_edges = _count_edges(run, sources, masks)
    run.make_room(edge_bytes(run.model, n_edges), f"a graph of {n_edges:,} edges", FEWER_NODES)

    nodes, edges, linked = [output_nodes(run, objective)], [], run.positions[:0]
    pieces: Iterable[Incoming] = into_outputs(run, run.components(len(masks) - 1), objective, reading)
    target_rows = np.arange(len(objective.outputs), dtype=np.int32)  # in nodes[-1]
    for layer in range(len(masks) - 1, -1, -1):
        everything = run.components(layer)
        if len(target_rows):
            found, accounts = link(pieces, everything, sources[layer])
            settle(nodes[-1], target_rows, accounts)
            first_target = sum(map(len, nodes[:-1]))
            edges.append((everything, replace(found, target=first_target + target_rows[found.target])))
            linked = torch.cat([linked, everything.keys[np.flatnonzero(np.bincount(found.source))]])

        # Attention can underflow to zero, and leave a chosen node with no edge.
        kept = masks[layer] & torch.isin(everything.keys, linked)
        nodes.append(component_nodes(run, effects, layer, kept))
        target_rows = to_numpy(everything.is_target[kept].nonzero()[:, 0])
        if len(target_rows):
            pieces = into_components(
                run, run.components(layer - 1), everything[kept & everything.is_target], reading
            )

    # A source may have been born far below its edge, so its row is known only now.
    keys = keys_of(run, table := stacked(nodes))
    return table, stacked(
        [replace(own, source=rows_of(keys, below.keys)[own.source]) for below, own in edges]
    )
