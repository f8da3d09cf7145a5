"""From a prompt's forward pass to its whole graph."""

from dataclasses import replace
from typing import Any

import numpy as np

from attribution.engine.bases.openings import open_for_graph
from attribution.engine.gradients import Gradients
from attribution.inputs import defaults
from attribution.models.model import Model
from attribution.tracing import assembly, fit, memory, selection
from attribution.tracing.nodes import node_cosines, to_numpy
from attribution.tracing.objectives import TracedTarget
from attribution.tracing.provenance import computation_key, fingerprint_of, version
from attribution.tracing.ranking import rank_changes, rank_heads
from attribution.tracing.request import TraceRequest
from attribution.tracing.state import PromptState
from attribution.tracing.stored_terms import store_terms
from attribution.tracing.twins import UNCLOSED
from dictionaries.attached import Attached
from graphs import Graph, Provenance
from graphs.explanation import HEADS
from graphs.schema.annotations import Annotations
from graphs.schema.kinds import NO_DICTIONARIES, Kind
from graphs.schema.tables import GraphData, HeadEffects, Tokens, matrices_of, shown_units

_PREDICTIONS = 10


def check_size(
    model: Model, dictionaries: Attached | None, request: TraceRequest, budget: memory.Budget
) -> None:
    """Refuses a graph that is expected not to fit, without running the model."""
    n_edges = memory.expected_edges(
        model, dictionaries, request.token_ids, request.outputs, request.max_nodes
    )
    budget.make_room_on_host(
        memory.edge_bytes(model, n_edges), f"a graph of about {n_edges:,.0f} edges", assembly.FEWER_NODES
    )


def trace(state: PromptState, request: TraceRequest, target: TracedTarget) -> Graph:
    outputs = target.objective.outputs
    basis = state.opening(outputs).basis
    opened, unlisted = open_for_graph(basis, target.gradients, request.max_nodes, state.twin_forward)
    state = state.with_basis(opened)
    candidates = selection.find_candidates(state.graph_basis, state.extent, target, unlisted)
    groups = candidates.groups(selection.choose(state.extent, target, candidates, request.max_nodes))
    nodes, edges = assembly.without_strays(*assembly.connect(state, target, groups), len(outputs))
    head_effects = _head_effects(target.gradients)
    ranking = rank_changes(head_effects) if state.twin else rank_heads(state.forward, request, target)
    terms = store_terms(state, nodes, edges, head_effects, target.gradients, ranking.triples[:HEADS])
    features, spellings = state.labels.extract(shown_units(nodes, matrices_of(terms.stored_matrices)))

    logits = [node.index for node in outputs if node.kind == Kind.LOGIT]
    rival = [] if request.against is None else [request.against]
    predictions, targets, against = (_tokens(state, request, listed) for listed in (None, logits, rival))
    twin_predictions = _tokens(state.twin, request, None) if state.twin else _tokens(state, request, [])
    predicted = *predictions.token.tolist(), *twin_predictions.token.tolist()
    mentioned = sorted({*state.token_ids, *request.counterfactual, *predicted, *logits, *rival})
    n_candidates = len(outputs) + len(candidates) + candidates.n_stranded + unlisted.count
    return Graph(
        GraphData(
            provenance=_provenance(state, request, target, n_candidates),
            token_ids=state.token_ids,
            spellings=spellings | {token: state.model.spelling(token) for token in mentioned},
            predictions=predictions,
            targets=targets,
            against=against,
            direction=request.direction,
            output_weights=to_numpy(target.objective.weight)
            if request.weights or not logits
            else targets.probability,
            nodes=nodes,
            edges=edges,
            effect_sizes=candidates.effect_sizes,
            node_cosines=node_cosines(nodes, groups),
            supernodes={},
            head_effects=head_effects,
            ranking=ranking,
            opened=to_numpy(opened.opened),
            features=features,
            sweeps=[],
            annotations=Annotations(),
            twin_predictions=twin_predictions,
            **vars(terms),
            function=request.metric.function if request.metric else None,
        )
    )


def _tokens(state: PromptState, request: TraceRequest, tokens: list[int] | None) -> Tokens:
    """Those next tokens with their probabilities, or the likeliest."""
    probabilities = state.forward.probabilities(request.position)
    if tokens is None:
        tokens = probabilities.topk(min(_PREDICTIONS, len(probabilities))).indices.tolist()
    return Tokens(np.array(tokens, dtype=np.int32), to_numpy(probabilities[tokens]))


def _head_effects(gradients: Gradients) -> HeadEffects:
    layer, head, query, key = to_numpy(gradients.triples.T)
    effect, attention, *of_twin = to_numpy(gradients.triple_values.T)
    twin_attention, by_attention = of_twin or np.zeros((2, len(effect)), effect.dtype)
    return HeadEffects(layer, head, query, key, attention, effect, twin_attention, by_attention)


def _against_twin(state: PromptState, request: TraceRequest, target: TracedTarget) -> dict[str, Any]:
    """The fields of `Provenance` that are about a twin."""
    if state.twin is None:
        return {}
    objective = target.objective
    change = state.forward.residuals[0] - state.twin.forward.residuals[0]
    return {
        "counterfactual": list(request.counterfactual),
        "steps": target.gradients.steps,
        "steps_were_added": request.steps is None and target.gradients.steps > defaults.STEPS,
        "explained": [float(objective.total(s.forward.stream(objective.depth))) for s in (state, state.twin)],
        "embedding_effect": float((target.gradients.real[0] * change).sum()),
    }


def _provenance(
    state: PromptState, request: TraceRequest, target: TracedTarget, n_candidates: int
) -> Provenance:
    model = state.model
    dictionaries = state.dictionaries
    suitability = fit.Fit() if dictionaries is None else fit.measure(state.basis, dictionaries)
    unclosed = [UNCLOSED] if target.gradients.is_open else []
    return Provenance(
        qktrace_version=version(),
        model=model.name,
        model_revision=model.revision,
        model_fingerprint=model.fingerprint,
        n_layers=model.n_layers,
        n_heads=model.n_heads,
        windows=list(state.extent.windows),
        dtype=str(model.dtype).removeprefix("torch."),
        weights_dtype=model.weights_dtype,
        dictionaries="" if dictionaries is None else dictionaries.source,
        dictionaries_kind=NO_DICTIONARIES if dictionaries is None else dictionaries.kind,
        dictionaries_fingerprint=fingerprint_of(dictionaries),
        head_roles=model.head_roles,
        request=computation_key(model, dictionaries, request.settings),
        position=request.position,
        reading=request.reading,
        max_nodes=request.max_nodes,
        n_candidates=n_candidates,
        revisions=[],
        token_features="" if dictionaries is None else dictionaries.token_features,
        first_position=state.extent.first_position,
        parallel=state.extent.parallel,
        model_weights=list(model.weights),
        model_settings=model.settings,
        other_weights=dictionaries is not None and dictionaries.match.other_weights,
        target_weights=list(request.weights),
        attention_effect=float(target.gradients.attention_effect),
        metric=request.metric.metric if request.metric else None,
        dictionaries_dtype="float32" if dictionaries is None else dictionaries.dtype,
        neuronpedia={} if dictionaries is None else dictionaries.neuronpedia_ids,
        **_against_twin(state, request, target),
        **vars(replace(suitability, warnings=[*request.notes, *unclosed, *suitability.warnings])),
    )
