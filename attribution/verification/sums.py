"""A graph's sums, against the residuals, attention and logits of transformers' own forward pass."""

from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import ArrayLike

from attribution.engine.activations import Activations
from attribution.engine.arrays import to_numpy
from attribution.engine.nodes import keys_of, rows_of
from attribution.engine.objective import Objective
from attribution.engine.readings import reading_vectors
from attribution.models.reference import Reference, reference_pass
from attribution.targets import Reading
from attribution.verification.results import Check
from graphs.influence import all_incoming, share
from graphs.names import Kind
from graphs.tables import Floats, GraphData
from graphs.terms import softmax

# Wide enough for another machine's float32 rounding, which Pythia's large scores amplify.
_SUM_LIMIT = 1e-3
_ATTENTION_LIMIT = 1e-2


def _check(name: str, errors: ArrayLike, limit: float = _SUM_LIMIT) -> Check:
    errors = np.nan_to_num(np.abs(np.asarray(errors, dtype=float)), nan=np.finfo(float).max)
    worst = float(errors.max(initial=0))
    return Check(name, errors.size, worst, limit, worst <= limit)


def check_sums(run: Activations, objective: Objective, data: GraphData, reading: Reading) -> list[Check]:
    n, model = len(run.token_ids), run.model
    whole_patterns = 4 * model.n_heads * n * n + (model.n_layers + 1) * n * model.d_model
    run.make_room(model.dtype.itemsize * whole_patterns, "transformers' own pass", "verify a shorter prompt")
    rows = list({(head.layer, head.number, query) for head, query, _ in data.matrices})
    real = reference_pass(model, run.tokens, run.positions[data.provenance.position, None], rows)
    probabilities, edges = to_numpy(real.logits[0].softmax(-1)), data.edges
    parts = np.column_stack([edges.residual, edges.mlp, edges.heads]).astype(float)
    return [
        _check(
            "predictions",
            probabilities[data.predictions.token] - data.predictions.probability,
            _ATTENTION_LIMIT,
        ),
        _check("components add up to the residual", np.concatenate(list(_component_errors(run, real)))),
        _check("edges add up to their target", _conservation_errors(run, objective, data, reading, real)),
        _check("parts add up to their edge", share(parts.sum(1) - edges.weight, np.abs(parts).sum(1))),
        _check(
            "QK terms add up to the score",
            [(m.values.sum() - m.score) / max(np.abs(m.values).sum(), 1) for m in data.matrices.values()],
        ),
        _check("QK terms give the attention", list(_attention_errors(data, real)), _ATTENTION_LIMIT),
    ]


def _component_errors(run: Activations, real: Reference) -> Iterator[Floats]:
    for layer, x in enumerate(real.stream):
        centred = run.model.transformer.final_norm.centre(x)
        missing = run.components(layer).total(len(x)) - centred
        yield share(to_numpy(missing.norm(dim=1)), to_numpy(centred.norm(dim=1)))


def _conservation_errors(
    run: Activations, objective: Objective, data: GraphData, reading: Reading, real: Reference
) -> Floats:
    """The file's edges and constants against what each target reads in the real residual."""
    nodes, edges, keys = data.nodes, data.edges, keys_of(run, data.nodes)
    values = np.full(len(nodes), np.nan)  # a target that this pass does not have fails the check
    for layer, x in enumerate(real.stream[1:], 1):
        all_ = run.components(layer)
        vectors, offsets = reading_vectors(run, all_[all_.is_target & torch.isin(all_.keys, keys)], reading)
        values[rows_of(keys, vectors.keys)] = to_numpy(vectors.dot(x) + offsets)
    totals = np.bincount(edges.target, edges.weight, minlength=len(nodes)) + nodes.dropped + nodes.constant
    sizes = all_incoming(nodes, edges) + np.abs(nodes.constant)

    # The outputs are checked as T, their weighted sum. A score's key side repeats its query side.
    outputs, total = slice(data.n_outputs), float(objective.total(real.stream[objective.layer]))
    weight = to_numpy(objective.weight) / (2 if nodes.kind[0] == Kind.QUERY else 1)
    of_outputs = share(np.array([weight @ totals[outputs] - total]), np.array([weight @ sizes[outputs]]))
    is_target = np.isin(nodes.kind, [Kind.FEATURE, Kind.ERROR])
    is_target[outputs] = False
    return np.append(of_outputs, share(totals - values, sizes)[is_target])


def _attention_errors(data: GraphData, real: Reference) -> Iterator[float]:
    """With the sum of the terms in place of the key's score."""
    for (head, query, key), matrix in data.matrices.items():
        scores = matrix.score_row.copy()
        scores[key] = matrix.values.sum()
        yield softmax(scores, matrix.soft_cap)[key] - float(real.attention[*head, query][key])
