"""From a prompt's forward pass to its whole graph."""

import importlib.metadata
from functools import cache

import numpy as np

from attribution.engine import assembly, fit
from attribution.engine.activations import Activations
from attribution.engine.arrays import to_numpy
from attribution.engine.effects import Effects
from attribution.engine.nodes import likenesses
from attribution.engine.objective import Objective
from attribution.engine.request import Request
from attribution.engine.stored_terms import stored_matrices
from graphs import Graph, Provenance
from graphs.annotations import Annotations
from graphs.names import Kind
from graphs.pruning import node_budget
from graphs.tables import GraphData, Tokens, shown_features

_PREDICTIONS = 10


def trace(run: Activations, request: Request, objective: Objective, effects: Effects) -> Graph:
    outputs = objective.outputs
    masks = candidates = assembly.eligible(run, outputs)
    if (budget := node_budget(request.max_nodes, len(outputs))) is not None:
        masks = assembly.choose(run, outputs, effects, candidates, budget)
    nodes, edges = assembly.connect(run, objective, effects, masks, request.reading)
    matrices, searched, term_likenesses = stored_matrices(run, nodes, edges, effects)
    features, spellings = run.labeller.extract(shown_features(nodes, matrices.values()))

    probabilities = run.probabilities(request.position)
    likeliest = probabilities.topk(min(_PREDICTIONS, len(probabilities))).indices.tolist()
    logits = [node.index for node in outputs if node.kind == Kind.LOGIT]
    rival = [] if request.against is None else [request.against]
    predictions, targets, against = (
        Tokens(np.array(tokens, dtype=np.int32), to_numpy(probabilities[tokens]))
        for tokens in (likeliest, logits, rival)
    )
    mentioned = sorted({*run.token_ids, *likeliest, *logits, *rival})
    return Graph(
        GraphData(
            provenance=_provenance(run, request, len(outputs) + sum(int(mask.sum()) for mask in candidates)),
            token_ids=run.token_ids,
            spellings=spellings | {token: run.model.vocabulary.bytes_of(token) for token in mentioned},
            predictions=predictions,
            targets=targets,
            against=against,
            direction=request.direction,
            output_weights=targets.probability if logits else to_numpy(objective.weight),
            nodes=nodes,
            edges=edges,
            effect_sizes=assembly.effect_sizes(run, effects, candidates),
            likenesses=likenesses(run, nodes),
            supernodes={},
            head_effects=effects.heads,
            matrices=matrices,
            searched=searched,
            term_likenesses=term_likenesses,
            features=features,
            sweeps=[],
            annotations=Annotations(),
        )
    )


@cache
def _version() -> str:
    return importlib.metadata.version("qktrace")


def _provenance(run: Activations, request: Request, n_candidates: int) -> Provenance:
    model, dictionaries, explained = run.model, run.dictionaries, fit.variance_explained(run)
    return Provenance(
        qktrace_version=_version(),
        model=model.name,
        model_fingerprint=model.fingerprint,
        n_layers=model.n_layers,
        n_heads=model.n_heads,
        windows=list(run.extent.windows),
        dtype=str(model.dtype).removeprefix("torch."),
        weights_dtype=str(model.module.dtype).removeprefix("torch."),
        dictionaries=dictionaries.source,
        dictionaries_kind=dictionaries.kind,
        dictionaries_fingerprint=dictionaries.fingerprint,
        head_roles=model.head_roles,
        focus=fit.focus(run),
        focused_share=fit.focused_share(run),
        request=request.digest(model, dictionaries),
        position=request.position,
        reading=request.reading,
        max_nodes=request.max_nodes,
        n_candidates=n_candidates,
        undecomposed=[layer for layer in range(1, model.n_layers + 1) if layer not in dictionaries.layers],
        variance_explained=explained,
        added_to_older=fit.added_to_older(run),
        warnings=fit.fit_warnings(run, explained),
        revisions=[],
    )
