"""Taking components out of the real model, one at a time, beside what the graph predicts of that."""

from collections.abc import Iterator

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from attribution.analysis.verification.agreement import agreement
from attribution.analysis.verification.results import Ablation, Agreement
from attribution.engine.components import Components, node_names
from attribution.tracing.host import to_numpy
from attribution.tracing.memory import batch_size
from attribution.tracing.nodes import NodeIndex
from attribution.tracing.selection import find_candidates
from attribution.tracing.state import PromptState
from attribution.tracing.target import TracedTarget
from dictionaries.progress import progress
from graphs.analysis.influence import influence
from graphs.schema.kinds import ERRORS, NAMED, UNITS
from graphs.schema.tables import GraphData, Mask

REMOVABLE = (*NAMED, *ERRORS)  # the model is never without its biases and its sink


def drawn(allowed: Mask, count: int, seed: int) -> Mask:
    """At most `count` of those that are allowed, at random."""
    order = torch.randperm(int(allowed.sum()), generator=torch.Generator().manual_seed(seed))
    chosen = allowed.copy()
    chosen[allowed] = order.numpy() < count
    return chosen


def changes_without(
    state: PromptState, removed: Components, depth: int
) -> Iterator[Float[Tensor, "batch n d_model"]]:
    """How the stream at `depth` changes without each component.

    A clean copy runs in each batch, so that it rounds as the others do.
    """
    forward = state.forward
    first_layer, of_attention = divmod(removed.depth, 2)
    step = batch_size(state.model, state.budget, len(state.token_ids))
    for first in range(0, len(removed), step):
        batch = removed[first : first + step]
        start = int(batch.position[0])
        clean = forward.residuals[first_layer][start:].repeat(len(batch) + 1, 1, 1)
        taken_out = _taken_out(batch, clean, start)
        x = clean if of_attention else clean + taken_out
        for layer in range(first_layer, (depth + 1) // 2):
            done = forward.rerun_block(layer, x, taken_out if of_attention and layer == first_layer else None)
            x = done.output if 2 * layer + 2 <= depth else done.mlp.input
            if 2 * layer + 2 <= depth and 2 * layer + 2 in state.basis.growing:
                x = x + _taken_out(state.basis.later_write(batch, 2 * layer + 2), clean, start)
        yield torch.nn.functional.pad(x[:-1] - x[-1], (0, 0, start, 0))


def _taken_out(removed: Components, like: Float[Tensor, "batch n d_model"], start: int) -> Tensor:
    """For each sequence of the batch, minus its own component at its position."""
    change = torch.zeros_like(like)
    change[range(len(removed)), removed.position - start] = -removed.vectors()
    return change


def ablate_nodes(
    state: PromptState, target: TracedTarget, data: GraphData, count: int, seed: int
) -> tuple[list[Agreement], list[Ablation]]:
    """Ablates a random draw of the units that have a path to the outputs, and one of the kept nodes."""
    objective = target.objective
    index = NodeIndex(data.nodes, state.model.device)
    candidates = find_candidates(state, target)
    kind = candidates.wiring.kind
    in_graph = to_numpy(index.has(candidates.ids))
    is_unit = drawn(np.isin(kind, UNITS), count, seed)
    is_kept = drawn(in_graph & np.isin(kind, REMOVABLE), count, seed)
    chosen = is_unit | is_kept
    groups = candidates.groups(chosen)[::-1]

    clean = state.forward.stream(objective.depth)
    falls = [clean[0, :0]]
    with progress("Ablating", int(chosen.sum()), unit="nodes") as bar:
        for change in (
            change for group in groups for change in changes_without(state, group, objective.depth)
        ):
            falls.append(objective.total(clean) - objective.total(clean + change))
            bar.update(len(change))
    measured = to_numpy(torch.cat(falls))

    # What the graph says is read from the graph.
    rows = index.rows(candidates.ids)[chosen]
    in_graph, is_unit, is_kept = (mask[chosen] for mask in (in_graph, is_unit, is_kept))
    fresh = to_numpy(torch.cat([state.basis.effects(group, target.gradients.frozen) for group in groups]))
    effect = np.where(in_graph, data.nodes.effect[rows], candidates.effect[chosen])
    frozen = np.where(in_graph, data.nodes.frozen_effect[rows], fresh)
    found = [
        agreement(name, over, predicted[draw], measured[draw])
        for over, draw in ((f"random {data.provenance.basis}", is_unit), ("kept nodes", is_kept))
        for name, predicted in (("effect", effect), ("frozen_effect", frozen))
    ]
    found.append(
        agreement("influence", "kept nodes", influence(data)[rows][is_kept], measured[is_kept], signed=False)
    )
    names = (str(name) for group in groups for name in node_names(group.names))
    return found, list(map(Ablation, names, in_graph.tolist(), effect.tolist(), measured.tolist()))
