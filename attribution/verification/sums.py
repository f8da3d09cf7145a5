"""A graph's sums, against the residuals, attention and logits of transformers' own forward pass."""

from collections.abc import Iterator

import numpy as np
import torch

from attribution.engine.activations import Activations
from attribution.engine.arrays import to_numpy
from attribution.engine.nodes import keys_of, rows_of
from attribution.engine.objective import Objective
from attribution.engine.readings import reading_vectors
from attribution.models.reference import Reference, reference_pass
from attribution.targets import Reading
from attribution.verification.checks import check, relative
from attribution.verification.results import Check
from graphs.attention.softmax import softmax
from graphs.influence import all_incoming
from graphs.names import Kind
from graphs.tables import Floats, GraphData

# Wide enough for another machine's float32 rounding, which Pythia's large scores amplify.
_SUM_LIMIT = 1e-3
_ATTENTION_LIMIT = 1e-2


def check_sums(run: Activations, objective: Objective, data: GraphData, reading: Reading) -> list[Check]:
    n, model = len(run.token_ids), run.model
    whole_patterns = 4 * model.n_heads * n * n + (model.n_layers + 1) * n * model.d_model
    run.make_room(model.dtype.itemsize * whole_patterns, "transformers' own pass", "verify a shorter prompt")
    rows = list({(head.layer, head.number, query) for head, query, _ in data.matrices})
    real = reference_pass(model, run.tokens, run.positions[data.provenance.position, None], rows)
    probabilities, edges = to_numpy(real.logits[0].softmax(-1)), data.edges
    parts = np.column_stack([edges.residual, edges.mlp, edges.heads]).astype(float)
    term_errors = [
        (m.values.sum() - m.score) / max(np.abs(m.values).sum(), 1) for m in data.matrices.values()
    ]
    sums = {
        "components add up to the residual": np.concatenate(list(_component_errors(run, real))),
        "edges add up to their target": _conservation_errors(run, objective, data, reading, real),
        "parts add up to their edge": relative(parts.sum(1) - edges.weight, np.abs(parts).sum(1)),
        "QK terms add up to the score": np.array(term_errors),
    }
    predictions = probabilities[data.predictions.token] - data.predictions.probability
    return [
        check("predictions", predictions, _ATTENTION_LIMIT),
        *(check(name, errors, _SUM_LIMIT) for name, errors in sums.items()),
        check("QK terms give the attention", list(_attention_errors(data, real)), _ATTENTION_LIMIT),
    ]


def _component_errors(run: Activations, real: Reference) -> Iterator[Floats]:
    for layer, x in enumerate(real.stream):
        centred = run.model.transformer.final_norm.centre(x)
        missing = run.components(layer).total(len(x)) - centred
        yield relative(to_numpy(missing.norm(dim=1)), to_numpy(centred.norm(dim=1)))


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

    # The outputs are checked one by one, and as T with nothing frozen. A score's two sides each give T.
    outputs, x = slice(data.n_outputs), real.stream[objective.layer]
    values[outputs] = to_numpy((objective.readings * x[objective.position]).sum(1) + objective.constant)
    weight = to_numpy(objective.weight) / (2 if nodes.kind[0] == Kind.QUERY else 1)
    of_total = relative(weight @ totals[outputs] - float(objective.total(x)), weight @ sizes[outputs])
    is_target = np.isin(nodes.kind, [Kind.FEATURE, Kind.ERROR])
    is_target[outputs] = True
    return np.append(of_total, relative(totals - values, sizes)[is_target])


def _attention_errors(data: GraphData, real: Reference) -> Iterator[float]:
    """With the sum of the terms in place of the key's score."""
    for (head, query, key), matrix in data.matrices.items():
        scores = matrix.score_row.copy()
        scores[key] = matrix.values.sum()
        yield softmax(scores, matrix.soft_cap)[key] - float(real.attention[*head, query][key])
