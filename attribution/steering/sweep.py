"""A sweep of scales, each beside its random controls."""

import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import get_args

import torch
from jaxtyping import Float
from torch import Tensor

from attribution.engine.activations import Activations
from attribution.engine.labels import label
from attribution.engine.rerun import batch_size
from attribution.models.attention import HeadInputs, tiles
from attribution.models.layers import soft_capped
from attribution.steering.edits import (
    choose_heads,
    control_vectors,
    find_edit,
    place_edits,
    warn_of_dead_ends,
)
from attribution.steering.forward import Intervention, Outcome, own_inputs, run_edited
from attribution.steering.results import AttentionChange, Side, SteeredRun, Sweep
from graphs import Component, Graph, Prediction
from graphs.names import Head

N_CONTROLS = 8
_TOP = 5


def sweep(
    run: Activations,
    graph: Graph,
    nodes: str | Sequence[str],
    side: Side,
    heads: str | Sequence[str],
    scales: Iterable[float],
    freeze_others: bool,
) -> Sweep:
    scales = [float(scale) for scale in scales]
    if side not in get_args(Side):
        raise ValueError(f"side is {side!r}: choose one of {', '.join(get_args(Side))}")
    if not scales or not all(map(math.isfinite, scales)):
        raise ValueError(f"the scales are {scales}: give one or more finite numbers")
    found = (find_edit(run, name) for name in ([nodes] if isinstance(nodes, str) else nodes))
    named = list({edit.node: edit for edit in found}.values())
    if not named:
        raise ValueError("there is no node to steer: give one or more")
    chosen = choose_heads(run, graph, named, side, heads)
    edits = place_edits(run, named, side, chosen)
    position, cap = graph.provenance.position, run.model.transformer.unembedding.soft_cap
    warn_of_dead_ends(run, edits, side, position)
    plan = Intervention(
        [replace(edit.node, layer=edit.layer) for edit in edits], side, chosen, freeze_others, position
    )

    target = (graph.targets or graph.predictions)[0].token_id
    factors = torch.tensor(scales, dtype=run.model.dtype, device=run.model.device)[:, None, None] - 1
    steered = _joined(list(_batches(run, plan, factors * torch.stack([edit.vector for edit in edits]))))
    directions = torch.stack([control_vectors(run, edits, seed) for seed in range(N_CONTROLS)])
    control_runs = _batches(run, plan, (factors[:, None] * directions).flatten(0, 1))
    controls = torch.cat(
        [soft_capped(part.logits, cap).softmax(-1)[:, target].clone() for part in control_runs]
    )
    controls = controls.view(len(scales), N_CONTROLS)
    if not (steered.logits.isfinite().all() and controls.isfinite().all()):
        raise ValueError(f"a scale of {max(scales, key=abs):g} overflows the model: use smaller scales")

    against = graph.against
    baseline = steered.logits.mean(-1) if against is None else steered.logits[:, against.token_id]
    changes = [_attention_changes(run, plan, head, steered.watched[head]) for head in chosen]
    runs = [
        SteeredRun(
            scale=scale,
            probability=float(probabilities[target]),
            control=statistics.median(controls[i].tolist()),
            controls=controls[i].tolist(),
            logit=float(steered.logits[i, target] - baseline[i]),
            top=[
                _prediction(run, probabilities, token) for token in probabilities.topk(_TOP).indices.tolist()
            ],
            attention=[change for head in changes for change in head[i]],
        )
        for i, (scale, probabilities) in enumerate(
            zip(scales, soft_capped(steered.logits, cap).softmax(-1), strict=True)
        )
    ]
    return Sweep(
        side=side,
        nodes=[Component(str(edit.node), label(run, edit.node), edit.activation) for edit in named],
        heads=[str(head) for head in chosen],
        freeze_others=freeze_others,
        target=_prediction(run, run.probabilities(position), target),
        runs=runs,
    )


def _prediction(run: Activations, probabilities: Float[Tensor, "vocabulary"], token: int) -> Prediction:
    return Prediction(run.model.vocabulary.text_of(token), token, float(probabilities[token]))


def _batches(
    run: Activations, plan: Intervention, added: Float[Tensor, "run edit d_model"]
) -> Iterable[Outcome]:
    return (run_edited(run, plan, batch) for batch in added.split(batch_size(run)))


def _joined(outcomes: Sequence[Outcome]) -> Outcome:
    watched = {head: torch.cat([part.watched[head] for part in outcomes]) for head in outcomes[0].watched}
    return Outcome(torch.cat([part.logits for part in outcomes]), watched)


def _scores_and_pattern(
    run: Activations, head: Head, inputs: Float[Tensor, "... 2 position d_head"]
) -> tuple[Float[Tensor, "... query key"], Float[Tensor, "... query key"]]:
    query, key = inputs.unbind(-3)
    scores, pattern = query.new_zeros(2, *query.shape[:-1], len(run.token_ids))
    for tile in tiles(run.model.transformer.blocks[head.layer].attention, HeadInputs(query, key, key)):
        scores[..., tile.queries, tile.keys], pattern[..., tile.queries, tile.keys] = (
            tile.scores(),
            tile.pattern(),
        )
    return scores, pattern


def _attention_changes(
    run: Activations, plan: Intervention, head: Head, inputs: Float[Tensor, "scale 2 position d_head"]
) -> list[list[AttentionChange]]:
    """For each scale, the head's attention at a few pairs, the same for all scales.

    For each edited position they are the pair that had most attention and the pair that changed most,
    among those with the position on the edited side, leaving out the sink and self-attention.
    """
    clean, before = _scores_and_pattern(run, head, own_inputs(run.block_pass(head.layer).heads, head))
    scores, after = _scores_and_pattern(run, head, inputs)
    moved = (after - before).abs().amax(0)
    nodes = [node for node in plan.nodes if node.layer == head.layer] or plan.nodes
    pairs: set[tuple[int, int]] = set()
    for position in {node.position for node in nodes}:
        as_query = [(position, key) for key in range(1, position)]
        as_key = [(query, position) for query in range(position + 1, len(before))]
        options = {"query": as_query, "residual": as_query + as_key}.get(plan.side, as_key)
        options = [(query, key) for query, key in options if key in run.extent.keys(head.layer, query)]
        options = options or [(position, position)]
        queries, keys = map(list, zip(*options, strict=True))
        pairs.add(options[int(before[queries, keys].argmax())])
        if moved[queries, keys].max() > 0.01:
            pairs.add(options[int(moved[queries, keys].argmax())])
    return [
        [
            AttentionChange(str(head), *pair, *(float(x[pair]) for x in (before, pattern, clean, steered)))
            for pair in sorted(pairs)
        ]
        for pattern, steered in zip(after, scores, strict=True)
    ]
