"""A sweep of scales, each beside its random controls, run from the first edited layer and position."""

import math
import statistics
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from attribution.engine.activations import Activations
from attribution.engine.labels import label
from attribution.engine.rerun import batch_size
from attribution.models.layers import soft_capped
from attribution.steering.changes import Stretch, amount, changes_by_layer, component, crowded_layers
from attribution.steering.forward import EditedPass
from attribution.steering.generation import Sampling, generate
from attribution.steering.plan import Plan, check_plan
from attribution.steering.watching import attention_changes, queries_and_keys
from graphs import Graph, Prediction
from graphs.names import Head, Kind
from graphs.sweeps import AppliedEdit, Curve, SteeredRun, Sweep

_TOP = 5
_CURVES = 6


def sweep(
    run: Activations, graph: Graph, plan: Plan, scales: Sequence[float], n_controls: int, sampling: Sampling
) -> Sweep:
    position, target = graph.provenance.position, (graph.targets or graph.predictions)[0].token_id
    if not scales or not all(map(math.isfinite, scales)):
        raise ValueError(f"the scales are {scales}: give one or more finite numbers")
    if n_controls < 0:
        raise ValueError(f"the number of controls is {n_controls}: ask for zero or more")
    sampling.check(run, position + 1)
    check_plan(run, plan, position)
    if set(scales) == {1} and any(edit.mode != "scale" for edit in plan.components):
        warnings.warn("scale 1 is the unmodified model: scale 0 sets or adds the value in full", stacklevel=2)
    if n_controls and (crowded := crowded_layers(run, plan)):
        warnings.warn(
            f"layer {crowded[0]} has too few other heads for a control, so there is none", stacklevel=2
        )
        n_controls = 0

    start, transformer = min(plan.first_position, position), run.model.transformer
    clean = Stretch(range(start, len(run.token_ids)), run.tokens[start:], [x[start:] for x in run.stream])
    seeds = range(sampling.seed, sampling.seed + n_controls)
    final, watched = _run_all(run, plan, clean, position, scales, seeds)
    logits = transformer.uncapped_logits(final[: len(scales)])
    probabilities = soft_capped(logits, transformer.unembedding.soft_cap).softmax(-1)
    pieces = final[len(scales) :].split(batch_size(run))
    controls = torch.cat([transformer.logits(x).softmax(-1)[:, target].clone() for x in pieces])
    if not (logits.isfinite().all() and controls.isfinite().all()):
        raise ValueError(
            f"a scale of {max(scales, key=abs):g} overflows the model: use smaller scales and values"
        )

    against = logits.mean(-1) if graph.against is None else logits[:, graph.against.token_id]
    changes = [attention_changes(run, plan, head, position, watched[head]) for head in plan.heads]
    prompt, runs = run.token_ids[: position + 1], []
    for i, (scale, own) in enumerate(zip(scales, probabilities, strict=True)):
        own_controls = controls[i :: len(scales)].tolist()
        runs.append(
            SteeredRun(
                scale=scale,
                probability=float(own[target]),
                control=statistics.median(own_controls) if own_controls else None,
                controls=own_controls,
                logit=float(logits[i, target] - against[i]),
                top=[
                    _prediction(run, own, token) for token in own.topk(min(_TOP, len(own))).indices.tolist()
                ],
                attention=[change for head in changes for change in head[i]],
                continuation=generate(run, plan, scale, prompt, sampling) if sampling.tokens else None,
            )
        )
    likeliest = probabilities.amax(0).argsort(descending=True)[:_CURVES].tolist()
    return Sweep(
        edits=list(_applied(run, plan, clean)),
        heads=list(map(str, plan.heads)),
        freeze_others=plan.freeze_others,
        target=_prediction(run, run.probabilities(position), target),
        runs=runs,
        curves=[
            Curve(run.model.vocabulary.text_of(token), token, probabilities[:, token].tolist())
            for token in list(dict.fromkeys([target, *likeliest]))[:_CURVES]
        ],
        request=graph.provenance.request,
    )


def _run_all(
    run: Activations, plan: Plan, clean: Stretch, position: int, scales: Sequence[float], seeds: Sequence[int]
) -> tuple[Float[Tensor, "run d_model"], dict[Head, Float[Tensor, "scale 2 position d_head"]]]:
    """x_L at the prediction for each scale, then for each control's; and what the heads saw."""
    model, first, n_variants = run.model, plan.first_layer, 1 + len(seeds)
    changes, positions = changes_by_layer(run, plan, clean, seeds), run.positions[clean.positions.start :]
    variants = torch.arange(n_variants, device=model.device).repeat_interleave(len(scales))
    strengths = (1 - clean.stream[0].new_tensor(scales)).repeat(n_variants)
    row, finals, seen = position - clean.positions.start, [], defaultdict(list)
    for variant, strength in zip(
        variants.split(batch_size(run)), strengths.split(batch_size(run)), strict=True
    ):
        edited = EditedPass(model, plan, changes, positions, len(run.token_ids), variant, strength)
        x = clean.stream[first].expand(len(variant), -1, -1)
        for layer in range(first, model.n_layers):
            x, own = edited.stream(layer, x), run.block_pass(layer).heads
            inputs = edited.inputs(layer, x, own)
            for head in (head for head in plan.heads if head.layer == layer and variant[0] == 0):
                seen[head].append(queries_and_keys(run, head, inputs)[variant == 0])
            if layer < model.n_layers - 1:
                x = edited.output(layer, x, inputs, own)
            else:  # only the prediction's position is read from here on
                x = edited.output(layer, x, inputs, own, slice(row, row + 1)).expand(-1, len(positions), -1)
        finals.append(edited.stream(model.n_layers, x)[:, row].clone())
    below = {
        h: queries_and_keys(run, h).expand(len(scales), -1, -1, -1) for h in plan.heads if h.layer < first
    }
    return torch.cat(finals), below | {head: torch.cat(parts) for head, parts in seen.items()}


def _prediction(run: Activations, probabilities: Float[Tensor, "vocabulary"], token: int) -> Prediction:
    return Prediction(run.model.vocabulary.text_of(token), token, float(probabilities[token]))


def _applied(run: Activations, plan: Plan, clean: Stretch) -> Iterator[AppliedEdit]:
    for edit in plan.components:
        activation, _ = component(run, edit.node, edit.node.layer, clean, clean.rows(edit.span))
        changed = amount(edit, activation).nonzero()[:, 0]
        if not len(changed):
            warnings.warn(f"the edit of {edit} changes no activation in the prompt", stacklevel=2)
        is_many_tokens = edit.node.kind == Kind.TOKEN and len(activation) > 1
        yield AppliedEdit(
            node=str(edit),
            label="token" if is_many_tokens else label(run, edit.node),
            mode=edit.mode,
            value=edit.value,
            side=edit.side,
            heads=list(map(str, edit.heads)),
            positions=(changed + edit.span.start).tolist(),
            activations=activation[changed].tolist(),
            counterpart_of=edit.counterpart_of,
            cosine=edit.cosine,
        )
    for own in plan.outputs:
        positions = list(own.span.among(clean.positions))
        yield AppliedEdit(str(own), "head", "scale", own.value, "output", [str(own.head)], positions, [])
