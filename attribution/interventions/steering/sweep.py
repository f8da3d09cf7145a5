"""A sweep of scales, each beside its random controls."""

import math
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from numbers import Real
from statistics import median

import torch
from jaxtyping import Float
from torch import Tensor

from attribution.engine.bases.basis import Basis
from attribution.engine.objective import Measurement, Objective
from attribution.inputs import limits
from attribution.inputs.arguments import one_row
from attribution.interventions.steering.attention import attention_changes
from attribution.interventions.steering.changes import added, crowded_layers
from attribution.interventions.steering.controls import control_kinds
from attribution.interventions.steering.generation import Sampling, generate
from attribution.interventions.steering.plan import SteeringPlan, check_plan
from attribution.interventions.steering.runs import Runs, check_room, run_all
from attribution.models.model import Model
from attribution.models.sublayers.experts import Experts
from attribution.models.sublayers.patterns import soft_capped
from attribution.models.transformer import Transformer
from attribution.tracing.labels import Labels
from attribution.tracing.objectives import make_objective
from attribution.tracing.request import request_of
from attribution.tracing.state import PromptState
from graphs import Graph, Prediction
from graphs.graph import data_of
from graphs.schema.kinds import Kind
from graphs.schema.names import Head
from graphs.schema.sweeps import AppliedEdit, Control, Curve, Mode, SteeredRouting, SteeredRun, Sweep

_TOP = 5
_CURVES = 6
_LABELLED_BY_PLACE = (
    Kind.TOKEN,
    Kind.HEAD,
    Kind.MLP,
    Kind.EXPERT,
    Kind.ON,
    Kind.AFTER,
    Kind.POSITION_FEATURE,
)


def sweep(
    state: PromptState,
    graph: Graph,
    plan: SteeringPlan,
    scales: Sequence[float],
    n_controls: int,
    sampling: Sampling,
) -> Sweep:
    model = state.model
    step = state.budget.batch_size  # few enough runs at a time for each to have a whole vocabulary's logits
    position = graph.provenance.position
    target = (graph.targets or graph.predictions)[0].token_id
    sampling.make_room(model, state.budget, position + 1)
    check_plan(state.basis, plan, position)
    if set(scales) == {1} and any(edit.mode != "scale" for edit in plan.components):
        warnings.warn("scale 1 is the unmodified model: scale 0 sets or adds the value in full", stacklevel=2)
    if n_controls and (crowded := crowded_layers(model, plan)):
        warnings.warn(
            f"layer {crowded[0]} has too few other heads for a control, so there is none", stacklevel=2
        )
        n_controls = 0
    kinds = control_kinds(state.dictionaries, plan) if n_controls else {}
    draws = [(kind, sampling.seed + i) for kind in kinds for i in range(n_controls)]
    check_room(state.forward, state.budget, plan, len(scales), len(draws))

    traced = _traced(graph)
    objective = make_objective(state.basis, request_of(data_of(graph))) if traced else None
    if objective is not None and plan.first_depth > objective.depth:
        warnings.warn(
            f"every edit is made after the model has computed {traced}, so that value cannot change",
            stacklevel=2,
        )
    # A traced head is watched, and never frozen.
    if objective is not None and objective.of_heads is not None:
        head = Head(objective.depth // 2, objective.outputs[0].index)
        plan = replace(plan, heads=sorted({*plan.heads, head}))
    done = run_all(state, plan, position, scales, draws, objective)
    against = None if graph.against is None else graph.against.token_id
    measured = _measured(model.transformer, step, done, len(scales), target, against)
    if not measured.isfinite().all():
        raise ValueError(
            f"a scale of {max(scales, key=abs):g} overflows the model: use smaller scales and values"
        )
    steered = measured[: len(scales)].tolist()
    controls = measured[len(scales) :].view(len(kinds), n_controls, len(scales), 3)
    tops, curves = _predictions(model, step, done.final[: len(scales)], target)
    changes = [
        attention_changes(state.forward, step, plan, head, position, done.watched[head])
        for head in plan.heads
    ]
    routings = _routings(state, objective, done, len(scales), n_controls)
    prompt = state.token_ids[: position + 1]
    runs = []
    for i, (scale, (probability, logit, value)) in enumerate(zip(scales, steered, strict=True)):
        drawn = controls[:, :, i].mT.tolist()
        by_kind = [
            Control(kind, median(chances), median(logits), chances, median(values) if traced else None)
            for kind, (chances, logits, values) in zip(kinds, drawn, strict=True)
        ]
        random = next(iter(by_kind), None)
        runs.append(
            SteeredRun(
                scale=scale,
                probability=probability,
                control=None if random is None else random.probability,
                controls=[] if random is None else random.probabilities,
                logit=logit,
                top=tops[i],
                attention=[change for head in changes for change in head[i]],
                continuation=generate(state, plan, prompt, sampling, scale) if sampling.tokens else None,
                control_logit=None if random is None else random.logit,
                other_controls=by_kind[1:],
                value=value if traced else None,
                control_value=None if random is None else random.value,
                control_values=drawn[0][2] if traced and drawn else [],
                routing=routings[i] if routings else None,
            )
        )
    return Sweep(
        edits=list(_applied(state.basis, state.labels, plan)),
        heads=list(map(str, plan.heads)),
        freeze_others=plan.freeze_others,
        target=_prediction(model, state.forward.probabilities(position), target),
        runs=runs,
        curves=curves,
        request=graph.provenance.request,
        traced=traced,
        control_kinds=kinds,
    )


def checked_scales(scales: Iterable[float], n_controls: int) -> list[float]:
    given = one_row(scales, "scales", limits.SCALES)
    bad = [scale for scale in given if not isinstance(scale, Real) or not math.isfinite(scale)]
    if bad or not given:
        raise ValueError(
            f"the scales have {bad[0] if bad else 'no entry'!r}: give one or more finite numbers"
        )
    if n_controls < 0:
        raise ValueError(f"the number of controls is {n_controls}: ask for zero or more")
    limits.check_sweep(len(given), n_controls)
    return list(map(float, given))


def _traced(graph: Graph) -> str:
    """What the graph explains, unless a token's probability and logit report that."""
    first, *keys = graph.outputs
    if graph.targets:
        return "the weighted sum of logits" if graph.provenance.target_weights else ""
    if (metric := graph.provenance.metric) is not None:
        if Measurement(metric, data_of(graph).function).is_runnable:
            return metric.description
        warnings.warn(
            f"no file can hold {metric.description}, so the sweep reports the next token", stacklevel=3
        )
        return ""
    if first.kind == "query":
        return f"the score of {first.name} for {' less '.join(key.name for key in keys)}"
    return first.name


def _measured(
    transformer: Transformer, step: int, done: Runs, n_scales: int, target: int, against: int | None
) -> Float[Tensor, "run 3"]:
    """The target's probability, its logit less the mean or that of `against`, and the objective's value."""
    pieces = []
    # The edit's runs are batched as for the curves, so that both have the same digits.
    for final in (*done.final[:n_scales].split(step), *done.final[n_scales:].split(step)):
        logits = transformer.uncapped_logits(final)
        probability = soft_capped(logits, transformer.unembedding.soft_cap).softmax(-1)[:, target]
        baseline = logits.mean(-1) if against is None else logits[:, against]
        pieces.append(torch.stack([probability, logits[:, target] - baseline], dim=1))
    return torch.column_stack([torch.cat(pieces), done.values])


def _routings(
    state: PromptState, objective: Objective | None, done: Runs, n_scales: int, n_controls: int
) -> list[SteeredRouting]:
    """For each scale, if the graph explains an expert that the router could leave out."""
    if objective is None or not (n_experts := done.router_logits.shape[1]):
        return []
    node = objective.outputs[0]
    mlp = state.forward.block(node.layer).mlp
    assert isinstance(mlp, Experts)
    if (n_chosen := mlp.router.n_chosen) == n_experts:
        return []
    logits = done.router_logits.cpu()
    others = logits[:, torch.arange(n_experts) != node.index]
    margins = (logits[:, node.index] - others.topk(n_chosen).values[:, -1]).view(-1, n_scales).T.tolist()
    return [
        SteeredRouting(chosen, margin, median(drawn[:n_controls]) if drawn else None)
        for chosen, (margin, *drawn) in zip(logits.topk(n_chosen).indices.tolist(), margins, strict=False)
    ]


def _predictions(
    model: Model, step: int, final: Float[Tensor, "scale d_model"], target: int
) -> tuple[list[list[Prediction]], list[Curve]]:
    """The likeliest tokens at each scale, and the curves of the target and of the likeliest at any."""
    tops = []
    highest = final.new_zeros(model.vocabulary.size)
    for batch in final.split(step):
        probabilities = model.logits(batch).softmax(-1)
        highest = torch.maximum(highest, probabilities.amax(0))
        for at_scale in probabilities:
            likeliest = at_scale.topk(min(_TOP, len(at_scale))).indices.tolist()
            tops.append([_prediction(model, at_scale, token) for token in likeliest])
    tokens = list(dict.fromkeys([target, *highest.argsort(descending=True)[:_CURVES].tolist()]))[:_CURVES]
    chosen = torch.cat([model.logits(batch).softmax(-1)[:, tokens] for batch in final.split(step)])
    curves = zip(tokens, chosen.T.tolist(), strict=True)
    return tops, [Curve(model.vocabulary.text_of(token), token, curve) for token, curve in curves]


def _prediction(model: Model, probabilities: Float[Tensor, "vocabulary"], token: int) -> Prediction:
    return Prediction(model.vocabulary.text_of(token), token, float(probabilities[token]))


def _applied(basis: Basis, labels: Labels, plan: SteeringPlan) -> Iterator[AppliedEdit]:
    components = labels.components([edit.node for edit in plan.components])
    for edit, component in zip(plan.components, components, strict=True):
        activation, sign, vectors = added(basis, plan.twin, edit, edit.node.layer)
        changed = (vectors.any(1) if edit.mode == "twin" else sign).nonzero()[:, 0]
        if not len(changed):
            warnings.warn(f"the edit of {edit} changes no activation in the prompt", stacklevel=2)
        names_one_position = len(activation) > 1 and edit.node.kind in _LABELLED_BY_PLACE
        yield AppliedEdit(
            node=str(edit),
            label=edit.node.kind.word if names_one_position else component.label,
            mode=edit.mode,
            value=edit.value,
            side=edit.side,
            heads=list(map(str, edit.heads)),
            positions=(changed + edit.span.start).tolist(),
            activations=activation[changed].tolist(),
            counterpart_of=edit.counterpart_of,
            cosine=edit.cosine,
            kind=component.kind,
        )
    for whole in plan.whole_heads:
        positions = list(whole.span.among(basis.forward.span))
        mode: Mode = "scale" if whole.side == "output" else "twin"
        yield AppliedEdit(str(whole), "head", mode, whole.value, whole.side, [str(whole.head)], positions, [])
