"""From chosen components to a graph's tables of nodes and edges."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain

import numpy as np
import torch
from jaxtyping import Bool
from torch import Tensor

from attribution.engine.components import Components
from attribution.engine.edges import Incoming, Links, link
from attribution.models.transfers import is_on_host
from attribution.tracing.memory import edge_bytes
from attribution.tracing.nodes import NodeIndex, component_nodes, output_nodes, to_numpy
from attribution.tracing.objectives import TracedTarget
from attribution.tracing.selection import footprints_of_names
from attribution.tracing.state import PromptState
from graphs.analysis.pruning import connected, count_edges
from graphs.schema.tables import Edges, Floats, Nodes, stacked, taken

FEWER_NODES = "lower max_nodes (--max-nodes)"
_LOADING_BITS = 17  # below an edge's largest loading. Each other one moves by at most 4e-6 of that


def targets_in(groups: Sequence[Components]) -> list[Components]:
    return [
        group if is_on_host(group.row) and group.is_target.all() else group[group.is_target]
        for group in groups
    ]


def connect(state: PromptState, target: TracedTarget, groups: Sequence[Components]) -> tuple[Nodes, Edges]:
    """The outputs and then these components as nodes, and every edge among them."""
    names = torch.cat([group.names for group in groups])
    n_edges = count_edges(state.extent, footprints_of_names(state.basis, state.extent, names))
    state.budget.make_room_on_host(
        edge_bytes(state.model, n_edges), f"a graph of {n_edges:,} edges", FEWER_NODES
    )
    nodes = stacked([output_nodes(state, target.objective), component_nodes(state, target.gradients, groups)])
    index = NodeIndex(nodes, state.model.device)
    pieces = chain(
        state.graph_basis.output_edges(target.objective, target.reader),
        state.graph_basis.edges(targets_in(groups), target.reader),
    )
    return nodes, stacked(
        [connect_piece(piece, index.has(piece.sources.ids), nodes, index) for piece in pieces]
    )


def connect_piece(piece: Incoming, kept: Bool[Tensor, "source"], nodes: Nodes, index: NodeIndex) -> Edges:
    """The edges from the kept sources. What else the targets read is written into their rows of `nodes`."""
    links = link(piece, kept)
    rows = index.rows(piece.targets)
    nodes.value[rows] = to_numpy(piece.value())
    nodes.constant[rows] = to_numpy(piece.constant())
    nodes.dropped[rows] = to_numpy(links.dropped)
    nodes.dropped_abs[rows] = to_numpy(links.dropped_abs)
    return edge_table(piece, links, index)


def edge_table(piece: Incoming, links: Links, index: NodeIndex) -> Edges:
    parts = {name: to_numpy(part) for name, part in vars(links.parts).items()}
    # Summed again from the parts, so that they add up to it even where rounding has cancelled digits.
    weight = parts["residual"] + parts["mlp"] + parts["heads"].sum(1)
    if weight.dtype == np.float32:
        parts |= {name: rounded_loadings(parts[name]) for name in ("heads", "heads_direct")}
    return Edges(
        source=index.rows(piece.sources.ids)[to_numpy(links.source)],
        target=index.rows(piece.targets)[to_numpy(links.target)],
        weight=weight,
        **parts,
    )


def rounded_loadings(loadings: Floats) -> Floats:
    """Edge x head, without the last bits, which are the bulk of a file that does not compress.

    Each edge's largest loading sets the step, and takes up what the others lose, so their sum stays.
    """
    largest = np.arange(len(loadings)), np.abs(loadings).argmax(1)
    exponents = np.frexp(loadings[largest])[1][:, None] - 1 - _LOADING_BITS
    rounded = np.ldexp(np.rint(np.ldexp(loadings, -exponents)), exponents)
    rounded[largest] = loadings[largest]
    rounded[largest] += (loadings - rounded).sum(1)
    return rounded


def without_strays(nodes: Nodes, edges: Edges, n_outputs: int) -> tuple[Nodes, Edges]:
    """Leaves out the nodes with no path to an output, which happens where attention underflows to zero."""
    has_edge = np.bincount(edges.source, minlength=len(nodes)) > 0
    if has_edge[n_outputs:].all():
        return nodes, edges
    kept = connected(nodes, edges, n_outputs, has_edge)
    row = kept.cumsum(dtype=np.int32) - 1
    edges = taken(edges, kept[edges.target])
    return taken(nodes, kept), replace(edges, source=row[edges.source], target=row[edges.target])
