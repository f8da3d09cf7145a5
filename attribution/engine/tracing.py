"""From a prompt's forward pass to its whole graph."""

import importlib.metadata
from collections.abc import Sequence
from itertools import chain, zip_longest
from typing import get_args

import numpy as np

from attribution.engine import assembly, fit
from attribution.engine.activations import Activations
from attribution.engine.arrays import to_numpy
from attribution.engine.edges import Reading
from attribution.engine.effects import backward, head_effects
from attribution.engine.frozen import FrozenBlock
from attribution.engine.qk import QKTerms
from attribution.engine.targets import Logits, Token, choose_logits
from graphs import Graph, Provenance, TermMatrix
from graphs.loadings import sum_loadings
from graphs.names import Head, Kind, NodeName, Triple
from graphs.tables import Edges, GraphData, HeadEffects, Nodes, Tokens

_PREDICTIONS = 10
_STORED_TRIPLES = 24  # from each of three rankings
_STORED_RIVALS = 2
_STORED_TERMS = 1_000_000  # a crosscoder's matrices are large, so fewer of them are stored


def trace(
    run: Activations,
    target: Token | Sequence[Token] | None,
    against: Token | None,
    max_nodes: int | None,
    reading: Reading,
) -> Graph:
    if reading not in get_args(Reading):
        raise ValueError(f"reading is {reading!r}: choose decoder or encoder")
    logits = choose_logits(run, target, against)
    n_logits = len(logits.token)
    if max_nodes is not None and max_nodes <= n_logits:
        raise ValueError(
            f"max_nodes is {max_nodes}, and the target logits alone take {n_logits}: "
            f"allow at least {n_logits + 1}"
        )
    blocks = list(map(FrozenBlock, run.model.transformer.blocks, run.passes))
    gradients = backward(run, blocks, logits)
    masks = assembly.choose(run, gradients, None if max_nodes is None else max_nodes - n_logits)
    nodes, edges = assembly.connect(run, blocks, logits, gradients, masks, reading)
    heads = head_effects(run, gradients)

    matrices = _stored_matrices(run, nodes, edges, heads)
    features, spellings = run.labeller.extract(_features(nodes, matrices))

    likeliest = run.probabilities.topk(min(_PREDICTIONS, len(run.probabilities))).indices
    mentioned = {*run.token_ids, *likeliest.tolist(), *logits.token.tolist(), *logits.against.tolist()}
    predictions, targets, rival = (
        Tokens(to_numpy(tokens), to_numpy(run.probabilities[tokens]))
        for tokens in (likeliest, logits.token, logits.against)
    )
    return Graph(
        GraphData(
            provenance=_provenance(run, logits, max_nodes, reading),
            token_ids=run.token_ids,
            spellings=spellings
            | {token: run.model.vocabulary.bytes_of(token) for token in sorted(mentioned)},
            predictions=predictions,
            targets=targets,
            against=rival,
            nodes=nodes,
            edges=edges,
            head_effects=heads,
            matrices=matrices,
            features=features,
        )
    )


def _features(nodes: Nodes, matrices: dict[Triple, TermMatrix]) -> set[tuple[int, int]]:
    sides = {component.name for matrix in matrices.values() for component in (*matrix.queries, *matrix.keys)}
    names = [*map(nodes.name, range(len(nodes))), *map(NodeName.parse, sides)]
    return {(name.layer, name.index) for name in names if name.kind == Kind.FEATURE}


def _stored_matrices(
    run: Activations, nodes: Nodes, edges: Edges, heads: HeadEffects
) -> dict[Triple, TermMatrix]:
    """For the triples that the edges load on most, or that have most effect, and for their rival keys."""
    loadings = sum_loadings(nodes, edges)
    columns = (c[:_STORED_TRIPLES].tolist() for c in (heads.layer, heads.head, heads.query, heads.key))
    rankings = (
        loadings.strongest(loadings.importance, _STORED_TRIPLES),
        loadings.strongest(loadings.size, _STORED_TRIPLES),
        [Triple(Head(layer, head), query, key) for layer, head, query, key in zip(*columns, strict=True)],
    )
    terms = QKTerms(run)
    matrices: dict[Triple, TermMatrix] = {}
    for triple in dict.fromkeys(filter(None, chain(*zip_longest(*rankings)))):
        if sum(matrix.values.size for matrix in matrices.values()) >= _STORED_TERMS:
            break
        matrices[triple] = matrices.get(triple) or terms.matrix(triple)
        by_score = np.argsort(-matrices[triple].score_row, kind="stable").tolist()
        for key in [key for key in by_score if key not in (0, triple.key)][:_STORED_RIVALS]:
            if (rival := triple._replace(key=key)) not in matrices:
                matrices[rival] = terms.matrix(rival)
    return matrices


def _provenance(run: Activations, logits: Logits, max_nodes: int | None, reading: Reading) -> Provenance:
    model, dictionaries, explained = run.model, run.dictionaries, fit.variance_explained(run)
    n_components = sum(int(assembly.eligible(run, layer).sum()) for layer in range(model.n_layers + 1))
    return Provenance(
        qktrace_version=importlib.metadata.version("qktrace"),
        model=model.name,
        model_fingerprint=model.fingerprint,
        n_layers=model.n_layers,
        n_heads=model.n_heads,
        dtype=str(model.dtype).removeprefix("torch."),
        dictionaries=dictionaries.source,
        dictionaries_kind=dictionaries.kind,
        dictionaries_fingerprint=dictionaries.fingerprint,
        focus=fit.focus(run),
        focused_share=fit.focused_share(run),
        reading=reading,
        max_nodes=max_nodes,
        n_candidates=n_components + len(logits.token),
        undecomposed=[layer for layer in range(1, model.n_layers + 1) if layer not in dictionaries.layers],
        variance_explained=explained,
        added_to_older=fit.added_to_older(run),
        warnings=fit.fit_warnings(run, explained),
    )
