"""The forward pass with edits, for a batch of them at once, from the first edited layer on."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from jaxtyping import Float
from torch import Tensor

from attribution.engine.activations import Activations
from attribution.models.forward import HeadInputs, finish, masked_scores, project
from attribution.models.layers import Block, Projection
from attribution.steering.results import Side
from graphs.names import Head, NodeName


@dataclass(frozen=True)
class Intervention:
    nodes: Sequence[NodeName]  # the layer and position of each edit
    side: Side
    heads: Sequence[Head]
    freeze_others: bool


@dataclass(frozen=True)
class Outcome:
    logits: Float[Tensor, "batch vocabulary"]
    scores: dict[Head, Float[Tensor, "batch query key"]]  # of the chosen heads


def run_edited(run: Activations, plan: Intervention, added: Float[Tensor, "batch edit d_model"]) -> Outcome:
    """Add `added[:, i]` at `plan.nodes[i]`, on the plan's side."""
    transformer = run.model.transformer
    first = min(node.layer for node in plan.nodes)
    x = run.stream[first].expand(len(added), -1, -1)
    deltas = {node.layer: torch.zeros_like(x) for node in plan.nodes}
    for i, node in enumerate(plan.nodes):
        deltas[node.layer][:, node.position] += added[:, i]

    watched = {h: run.scores(h).expand(len(added), -1, -1) for h in plan.heads if h.layer < first}
    for layer in range(first, len(transformer.blocks) + 1):
        if plan.side == "residual" and layer in deltas:
            x = x + deltas[layer]
        if layer == len(transformer.blocks):
            break
        block, own = transformer.blocks[layer], [head for head in plan.heads if head.layer == layer]
        chosen = torch.zeros(run.model.n_heads, 1, 1, dtype=torch.bool, device=x.device)
        chosen[[head.number for head in own]] = True
        inputs = project(block, x, run.rotate, run.positions)
        if plan.side != "residual" and layer in deltas:
            inputs = _edit_side(run, block, inputs, plan.side, x, deltas[layer], chosen)
        scores = masked_scores(block, inputs.query, inputs.key)
        watched |= {head: scores[:, head.number].clone() for head in own}
        pattern = scores.softmax(-1)
        if plan.freeze_others:
            pattern = torch.where(chosen, pattern, run.passes[layer].pattern)
        x = finish(block, x, inputs, pattern).output
    return Outcome(transformer.logits(x[:, -1]), watched)


def _edit_side(
    run: Activations,
    block: Block,
    inputs: HeadInputs,
    side: Projection,
    x: Float[Tensor, "batch position d_model"],
    delta: Float[Tensor, "batch position d_model"],
    chosen: Tensor,
) -> HeadInputs:
    """The denominator is that of the unedited `x`, so a score moves by exactly the edit's own terms."""
    norm, attention = block.attention_norm, block.attention
    change = attention.split(norm.linear(delta) / norm.denominator(x) @ attention.projection(side).weight)
    if side != "value":
        change = run.rotate(change, run.positions)
    return replace(inputs, **{side: getattr(inputs, side) + chosen * change.transpose(-2, -3)})
