"""Choosing a graph's nodes among the components, by their effects."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor

from attribution.engine.bases.differences import GraphBasis
from attribution.engine.bases.openings import Unlisted
from attribution.engine.components import Components, Names, node_ids
from attribution.tracing.nodes import to_numpy
from attribution.tracing.objectives import TracedTarget
from graphs.analysis.pruning import (
    Footprints,
    choose_nodes,
    footprints,
    footprints_of,
    node_budget,
    priority,
    reaching,
)
from graphs.schema.kinds import Kind
from graphs.schema.names import Extent
from graphs.schema.tables import Floats, Ints, Mask, taken

_NONE_UNLISTED = Unlisted()


@dataclass(frozen=True, eq=False)
class Candidates:
    """The components that could be nodes: those that are not zero, and have a path to an output."""

    tables: Mapping[int, Components]  # by depth
    ids: Int[Tensor, "candidate"]
    footprints: Footprints
    row: Ints  # each one's place in the table of its birth
    effect: Floats
    frozen_effect: Floats  # of heads' writes, which are also chosen by it; zero for all others
    effect_sizes: Floats  # layer x kind: the summed absolute effect of all components, listed or not
    n_stranded: int  # those whose only paths lead through parts that are not listed

    def __len__(self) -> int:
        return len(self.row)

    def groups(self, chosen: Mask) -> list[Components]:
        """The chosen ones, by the depth of their birth, from the top down."""
        return [
            table[torch.from_numpy(self.row[chosen & (self.footprints.born == depth)]).to(table.row)]
            for depth, table in reversed(list(self.tables.items()))
        ]


def footprints_of_names(basis: GraphBasis, extent: Extent, names: Names) -> Footprints:
    kind, layer, position, _, key = to_numpy(names.T.contiguous())
    return footprints(extent, basis.lasting, kind, layer, position, key)


def find_candidates(
    basis: GraphBasis, extent: Extent, target: TracedTarget, unlisted: Unlisted = _NONE_UNLISTED
) -> Candidates:
    outputs = footprints_of(extent, target.objective.outputs)
    tables = {depth: basis.components(depth) for depth in basis.depths if depth <= outputs.reads.max()}
    columns = []
    for table in tables.values():
        row = (table.is_new & table.is_nonzero).nonzero()[:, 0]
        has_keys = (table.kind == Kind.HEAD_KEY).any()
        frozen = basis.effects(table, target.gradients.frozen if table.depth % 2 else {}) * has_keys
        real = basis.effects(table, target.gradients.real)
        columns.append((table.names[row], row, real[row], frozen[row]))
    names, row, effect, frozen = map(torch.cat, zip(*columns, strict=True))
    wired = footprints_of_names(basis, extent, names)
    found = reaching(extent, wired, outputs)
    host_effect = to_numpy(effect)
    counted = found | ((host_effect != 0) & (unlisted.count > 0))
    return Candidates(
        tables,
        node_ids(names)[torch.from_numpy(found)],
        taken(wired, found),
        to_numpy(row)[found],
        host_effect[found],
        to_numpy(frozen)[found],
        _effect_sizes(extent, unlisted, to_numpy(names)[counted], host_effect[counted]),
        int(counted.sum() - found.sum()),
    )


def choose(extent: Extent, target: TracedTarget, candidates: Candidates, max_nodes: int | None) -> Mask:
    outputs = target.objective.outputs
    if (budget := node_budget(max_nodes, len(outputs))) is None:
        return np.ones(len(candidates), dtype=bool)
    sizes = priority(candidates.footprints.kind, candidates.effect, candidates.frozen_effect)
    return choose_nodes(extent, candidates.footprints, sizes, footprints_of(extent, outputs), budget)


def _effect_sizes(extent: Extent, unlisted: Unlisted, names: Ints, effect: Floats) -> Floats:
    """Layer x kind: the summed absolute effect of these, and of what was too weak to list."""
    shape = (extent.n_layers + 1, len(Kind))
    cell = names[:, 1] * len(Kind) + names[:, 0]
    sizes = np.bincount(cell, np.abs(effect), np.prod(shape)).astype(float).reshape(shape)
    sizes[list(unlisted.effect), Kind.HEAD_KEY] += list(unlisted.effect.values())
    return sizes
