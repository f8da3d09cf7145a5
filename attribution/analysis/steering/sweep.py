"""A sweep of scales, each beside its random controls, run from the first edited layer and position."""

import math
import statistics
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from attribution.analysis.steering.changes import (
    Draw,
    amount,
    changes_by_layer,
    control_kinds,
    crowded_layers,
    rows_of,
)
from attribution.analysis.steering.forward import EditedPass
from attribution.analysis.steering.generation import Sampling, generate
from attribution.analysis.steering.plan import SteeringPlan, check_plan
from attribution.analysis.steering.watching import attention_changes, queries_and_keys
from attribution.models.sublayers.tiles import soft_capped
from attribution.tracing.memory import batch_size
from attribution.tracing.state import PromptState
from graphs import Graph, Prediction
from graphs.schema.kinds import Kind
from graphs.schema.names import Head
from graphs.schema.sweeps import AppliedEdit, Control, Curve, SteeredRun, Sweep

_TOP = 5
_CURVES = 6
_LABELLED_BY_PLACE = (Kind.TOKEN, Kind.HEAD, Kind.MLP, Kind.ON, Kind.AFTER, Kind.POSITION_FEATURE)


def sweep(
    state: PromptState,
    graph: Graph,
    plan: SteeringPlan,
    scales: Sequence[float],
    n_controls: int,
    sampling: Sampling,
) -> Sweep:
    position = graph.provenance.position
    target = (graph.targets or graph.predictions)[0].token_id
    if not scales or not all(map(math.isfinite, scales)):
        raise ValueError(f"the scales are {scales}: give one or more finite numbers")
    if n_controls < 0:
        raise ValueError(f"the number of controls is {n_controls}: ask for zero or more")
    sampling.check(state, position + 1)
    check_plan(state, plan, position)
    if set(scales) == {1} and any(edit.mode != "scale" for edit in plan.components):
        warnings.warn("scale 1 is the unmodified model: scale 0 sets or adds the value in full", stacklevel=2)
    if n_controls and (crowded := crowded_layers(state, plan)):
        warnings.warn(
            f"layer {crowded[0]} has too few other heads for a control, so there is none", stacklevel=2
        )
        n_controls = 0

    transformer = state.model.transformer

    def measured(logits: Float[Tensor, "run vocabulary"]) -> Float[Tensor, "run 2"]:
        """The target's probability, and its logit less the mean or the graph's `against`."""
        probability = soft_capped(logits, transformer.unembedding.soft_cap).softmax(-1)[:, target]
        against = logits.mean(-1) if graph.against is None else logits[:, graph.against.token_id]
        return torch.stack([probability, logits[:, target] - against], dim=1)

    kinds = control_kinds(plan) if n_controls else []
    draws = [(kind, sampling.seed + i) for kind in kinds for i in range(n_controls)]
    final, watched = _run_all(state, plan, position, scales, draws)
    logits = transformer.uncapped_logits(final[: len(scales)])
    probabilities = soft_capped(logits, transformer.unembedding.soft_cap).softmax(-1)
    pieces = final[len(scales) :].split(batch_size(state.model, state.budget, len(state.token_ids)))
    controls = torch.cat([measured(transformer.uncapped_logits(x)) for x in pieces])
    controls = controls.view(len(kinds), n_controls, len(scales), 2)
    if not (logits.isfinite().all() and controls.isfinite().all()):
        raise ValueError(
            f"a scale of {max(scales, key=abs):g} overflows the model: use smaller scales and values"
        )

    target_logits = measured(logits)[:, 1].tolist()
    changes = [attention_changes(state, plan, head, position, watched[head]) for head in plan.heads]
    prompt = state.token_ids[: position + 1]
    runs = []
    for i, (scale, at_scale) in enumerate(zip(scales, probabilities, strict=True)):
        by_kind = [
            Control(kind, statistics.median(drawn), statistics.median(drawn_logits), drawn)
            for kind, (drawn, drawn_logits) in zip(kinds, controls[:, :, i].mT.tolist(), strict=True)
        ]
        random = next(iter(by_kind), None)
        runs.append(
            SteeredRun(
                scale=scale,
                probability=float(at_scale[target]),
                control=None if random is None else random.probability,
                controls=[] if random is None else random.probabilities,
                logit=target_logits[i],
                top=[
                    _prediction(state, at_scale, token)
                    for token in at_scale.topk(min(_TOP, len(at_scale))).indices.tolist()
                ],
                attention=[change for head in changes for change in head[i]],
                continuation=generate(state, plan, scale, prompt, sampling) if sampling.tokens else None,
                control_logit=None if random is None else random.logit,
                other_controls=by_kind[1:],
            )
        )
    likeliest = probabilities.amax(0).argsort(descending=True)[:_CURVES].tolist()
    return Sweep(
        edits=list(_applied(state, plan)),
        heads=list(map(str, plan.heads)),
        freeze_others=plan.freeze_others,
        target=_prediction(state, state.forward.probabilities(position), target),
        runs=runs,
        curves=[
            Curve(state.model.vocabulary.text_of(token), token, probabilities[:, token].tolist())
            for token in list(dict.fromkeys([target, *likeliest]))[:_CURVES]
        ],
        request=graph.provenance.request,
    )


def _run_all(
    state: PromptState, plan: SteeringPlan, position: int, scales: Sequence[float], draws: Sequence[Draw]
) -> tuple[Float[Tensor, "run d_model"], dict[Head, Float[Tensor, "scale 2 position d_head"]]]:
    """Returns x_L at the prediction for each scale and then each control's, and what the heads saw."""
    model = state.model
    clean = state.forward
    first = plan.first_layer
    start = min(plan.first_position, position)
    row = position - start
    changes = changes_by_layer(state, plan, clean, clean.span[start:], draws)
    n_variants = 1 + len(draws)
    variants = torch.arange(n_variants, device=model.device).repeat_interleave(len(scales))
    strengths = (1 - clean.residuals[0].new_tensor(scales)).repeat(n_variants)
    step = batch_size(model, state.budget, len(state.token_ids))
    finals = []
    seen = defaultdict(list)
    for variant, strength in zip(variants.split(step), strengths.split(step), strict=True):
        edited = EditedPass(model, plan, changes, clean.positions[start:], variant, strength)
        x = clean.residuals[first][start:].expand(len(variant), -1, -1)
        for layer in range(first, model.n_layers):
            x = edited.stream(layer, x)
            unedited = clean.block_pass(layer).attention.heads
            inputs = edited.inputs(layer, x, unedited)
            for head in (head for head in plan.heads if head.layer == layer and variant[0] == 0):
                seen[head].append(queries_and_keys(state, head, inputs)[variant == 0])
            if layer < model.n_layers - 1:
                x = edited.output(layer, x, inputs, unedited)
            else:  # only the prediction's position is read from here on
                x = edited.output(layer, x, inputs, unedited, slice(row, row + 1)).expand_as(x)
        finals.append(edited.stream(model.n_layers, x)[:, row].clone())
    below = {
        head: queries_and_keys(state, head).expand(len(scales), -1, -1, -1)
        for head in plan.heads
        if head.layer < first
    }
    return torch.cat(finals), below | {head: torch.cat(parts) for head, parts in seen.items()}


def _prediction(state: PromptState, probabilities: Float[Tensor, "vocabulary"], token: int) -> Prediction:
    return Prediction(state.model.vocabulary.text_of(token), token, float(probabilities[token]))


def _applied(state: PromptState, plan: SteeringPlan) -> Iterator[AppliedEdit]:
    labels = state.labels.of([edit.node for edit in plan.components])
    for edit, label in zip(plan.components, labels, strict=True):
        rows = rows_of(edit.span, state.forward.span)
        activation, _ = state.basis_of(edit.node).direction(edit.node, edit.node.layer, rows)
        changed = amount(edit, activation).nonzero()[:, 0]
        if not len(changed):
            warnings.warn(f"the edit of {edit} changes no activation in the prompt", stacklevel=2)
        names_one_position = len(activation) > 1 and edit.node.kind in _LABELLED_BY_PLACE
        yield AppliedEdit(
            node=str(edit),
            label=edit.node.kind.word if names_one_position else label,
            mode=edit.mode,
            value=edit.value,
            side=edit.side,
            heads=list(map(str, edit.heads)),
            positions=(changed + edit.span.start).tolist(),
            activations=activation[changed].tolist(),
            counterpart_of=edit.counterpart_of,
            cosine=edit.cosine,
        )
    for output in plan.outputs:
        positions = list(output.span.among(state.forward.span))
        yield AppliedEdit(
            str(output), "head", "scale", output.value, "output", [str(output.head)], positions, []
        )
