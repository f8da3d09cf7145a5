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
from attribution.steering.edits import (
    choose_heads,
    control_vectors,
    find_edit,
    place_edits,
    warn_of_dead_ends,
)
from attribution.steering.forward import Intervention, Outcome, run_edited
from attribution.steering.results import AttentionChange, Side, SteeredRun, Sweep
from graphs import Component, Graph, Prediction
from graphs.names import Head

N_CONTROLS = 8
_TOP = 5
_BATCH_BYTES = 2**28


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
    warn_of_dead_ends(run, edits, side)
    plan = Intervention([replace(edit.node, layer=edit.layer) for edit in edits], side, chosen, freeze_others)

    target = graph.targets[0].token_id
    factors = torch.tensor(scales, dtype=run.model.dtype, device=run.model.device)[:, None, None] - 1
    steered = _joined(list(_batches(run, plan, factors * torch.stack([edit.vector for edit in edits]))))
    directions = torch.stack([control_vectors(run, edits, seed) for seed in range(N_CONTROLS)])
    control_runs = _batches(run, plan, (factors[:, None] * directions).flatten(0, 1))
    controls = torch.cat([part.logits.softmax(-1)[:, target].clone() for part in control_runs])
    controls = controls.view(len(scales), N_CONTROLS)
    if not (steered.logits.isfinite().all() and controls.isfinite().all()):
        raise ValueError(f"a scale of {max(scales, key=abs):g} overflows the model: use smaller scales")

    against = graph.against
    baseline = steered.logits.mean(-1) if against is None else steered.logits[:, against.token_id]
    changes = [_attention_changes(run, plan, head, steered.scores[head]) for head in chosen]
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
        for i, (scale, probabilities) in enumerate(zip(scales, steered.logits.softmax(-1), strict=True))
    ]
    return Sweep(
        side=side,
        nodes=[Component(str(edit.node), label(run, edit.node), edit.activation) for edit in named],
        heads=[str(head) for head in chosen],
        freeze_others=freeze_others,
        target=_prediction(run, run.probabilities, target),
        runs=runs,
    )


def _prediction(run: Activations, probabilities: Float[Tensor, "vocabulary"], token: int) -> Prediction:
    return Prediction(run.model.vocabulary.text_of(token), token, float(probabilities[token]))


def _batches(
    run: Activations, plan: Intervention, added: Float[Tensor, "run edit d_model"]
) -> Iterable[Outcome]:
    largest = max(run.passes[0].pattern.nbytes, run.passes[0].mlp_pre[0].nbytes, run.probabilities.nbytes)
    return (run_edited(run, plan, batch) for batch in added.split(max(1, _BATCH_BYTES // (4 * largest))))


def _joined(outcomes: Sequence[Outcome]) -> Outcome:
    scores = {head: torch.cat([part.scores[head] for part in outcomes]) for head in outcomes[0].scores}
    return Outcome(torch.cat([part.logits for part in outcomes]), scores)


def _attention_changes(
    run: Activations, plan: Intervention, head: Head, scores: Float[Tensor, "scale query key"]
) -> list[list[AttentionChange]]:
    """For each scale, the head's attention at a few pairs, the same for all scales.

    For each edited position they are the pair that had most attention and the pair that changed most,
    among those with the position on the edited side, leaving out the sink and self-attention.
    """
    clean = run.scores(head)
    before, after = clean.softmax(-1), scores.softmax(-1)
    moved = (after - before).abs().amax(0)
    nodes = [node for node in plan.nodes if node.layer == head.layer] or plan.nodes
    pairs: set[tuple[int, int]] = set()
    for position in {node.position for node in nodes}:
        as_query = [(position, key) for key in range(1, position)]
        as_key = [(query, position) for query in range(position + 1, len(before))]
        options = {"query": as_query, "residual": as_query + as_key}.get(plan.side, as_key)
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
