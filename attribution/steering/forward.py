"""The forward pass with edits, for a batch of them at once, from the first edited layer on."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from jaxtyping import Float
from torch import Tensor

from attribution.engine.activations import Activations
from attribution.models.attention import HeadInputs
from attribution.models.forward import finish, project
from attribution.models.layers import Block, Projection
from attribution.steering.results import Side
from graphs.names import Head, NodeName


@dataclass(frozen=True)
class Intervention:
    nodes: Sequence[NodeName]  # the layer and position of each edit
    side: Side
    heads: Sequence[Head]
    freeze_others: bool
    position: int  # of the prediction


@dataclass(frozen=True)
class Outcome:
    logits: Float[Tensor, "batch vocabulary"]  # before any soft cap
    watched: dict[Head, Float[Tensor, "batch 2 position d_head"]]  # the chosen heads' queries and keys


def run_edited(run: Activations, plan: Intervention, added: Float[Tensor, "batch edit d_model"]) -> Outcome:
    """Add `added[:, i]` at `plan.nodes[i]`, on the plan's side."""
    transformer = run.model.transformer
    first = min(node.layer for node in plan.nodes)
    x = run.stream[first].expand(len(added), -1, -1)
    deltas = {node.layer: torch.zeros_like(x) for node in plan.nodes}
    for i, node in enumerate(plan.nodes):
        deltas[node.layer][:, node.position] += added[:, i]

    watched = {
        head: own_inputs(run.block_pass(head.layer).heads, head).expand(len(added), -1, -1, -1)
        for head in plan.heads
        if head.layer < first
    }
    for layer in range(first, len(transformer.blocks) + 1):
        if plan.side == "residual" and layer in deltas:
            x = x + deltas[layer]
        if layer == len(transformer.blocks):
            break
        block, own = transformer.blocks[layer], [head for head in plan.heads if head.layer == layer]
        chosen = torch.zeros(run.model.n_heads, 1, 1, dtype=torch.bool, device=x.device)
        chosen[[head.number for head in own]] = True
        inputs = project(block, x, run.positions, len(run.positions))
        if plan.side != "residual" and layer in deltas:
            inputs = _edit_side(run, block, inputs, plan.side, x, deltas[layer], chosen)
        watched |= {head: own_inputs(inputs, head) for head in own}
        if plan.freeze_others:  # clean queries and keys give the clean pattern
            clean = run.block_pass(layer).heads
            inputs = replace(
                inputs, query=inputs.query.where(chosen, clean.query), key=inputs.key.where(chosen, clean.key)
            )
        x = finish(block, x, inputs).output
    return Outcome(transformer.uncapped_logits(x[:, plan.position]), watched)


def own_inputs(inputs: HeadInputs, head: Head) -> Float[Tensor, "... 2 position d_head"]:
    return torch.stack([side[..., head.number, :, :] for side in (inputs.query, inputs.key)], dim=-3)


def _edit_side(
    run: Activations,
    block: Block,
    inputs: HeadInputs,
    side: Projection,
    x: Float[Tensor, "batch position d_model"],
    delta: Float[Tensor, "batch position d_model"],
    chosen: Tensor,
) -> HeadInputs:
    """The denominators are those of the unedited `x`, so a score moves by exactly the edit's own terms."""
    norm, attention = block.attention_norm, block.attention
    change = attention.split(norm.linear(delta) / norm.denominator(x) @ attention.projection(side).weight)
    if (head_norm := attention.head_norm(side)) is not None:
        change = head_norm.linear(change) / head_norm.denominator(inputs.unnormed[side])
    if side != "value":
        change = attention.rotation(len(run.positions))(change, run.positions)
    return replace(inputs, **{side: getattr(inputs, side) + chosen * change.transpose(-2, -3)})
