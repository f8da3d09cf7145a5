"""Influence, replacement and completeness, as in "Circuit Tracing" (Ameisen et al., 2025)."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from graphs.schema.kinds import EMBEDDINGS, ERRORS, LEARNED, NAMED, TOKEN_FEATURES, UNITS, Kind
from graphs.schema.tables import Edges, Floats, GraphData, Nodes

_COUNTED = [*NAMED, *ERRORS]  # bias and sink are reported apart


@dataclass(frozen=True)
class Scores:
    """Influence ends in embeddings, errors or pruned nodes: the first three add up to 1."""

    replacement: float  # the share of influence that reaches the embeddings with no error on the way
    error: float  # the share that ends in error nodes
    pruned: float  # the share that ends in nodes that were not kept
    completeness: float  # incoming weight from kept nodes other than errors, weighted by influence
    bias: float  # incoming weight from biases, as a share of all, weighted by influence
    sink: float  # the same for the sink
    token_features: float = 0.0  # the part of `completeness` that comes from token features
    learned_features: float = 0.0  # and the part from a dictionary's features
    # As circuit-tracer defines them. Pruned nodes do not count, and embeddings and errors count as complete.
    circuit_tracer_replacement: float = 0.0
    circuit_tracer_completeness: float = 0.0


def kept_incoming(nodes: Nodes, edges: Edges) -> Floats:
    """Node x source kind: the absolute weight of these edges."""
    cell = edges.target.astype(np.int64) * len(Kind) + nodes.kind[edges.source]
    totals = np.bincount(cell, np.abs(edges.weight), minlength=len(nodes) * len(Kind))
    return totals.astype(float).reshape(len(nodes), len(Kind))


def all_incoming(nodes: Nodes, edges: Edges) -> Floats:
    """Each node's absolute incoming weight, kept or dropped."""
    return (kept_incoming(nodes, edges) + nodes.dropped_abs).sum(1)


def share(part: Floats, whole: Floats) -> Floats:
    return np.divide(part, whole, out=np.zeros(np.shape(part)), where=whole > 0)


def effect_per_weight(data: GraphData) -> Floats:
    """What a unit of weight into each node is worth: its absolute effect over its absolute input.

    Edges that are read by effect are in the target's units already, but for each output's own weight.
    """
    if data.provenance.reading == "effect":
        return np.append(np.abs(data.output_weights), np.ones(len(data.nodes) - data.n_outputs))
    return share(np.abs(data.nodes.effect), all_incoming(data.nodes, data.edges))


def _passes_on(data: GraphData) -> NDArray[np.bool_]:
    """The nodes that influence goes on through. An error absorbs it, unless the graph explains it."""
    return np.isin(data.nodes.kind, UNITS) | (np.arange(len(data.nodes)) < data.n_outputs)


def influence(data: GraphData) -> Floats:
    """`w (N + N^2 + ...)` for every node, in one sweep down the layers. An output keeps its own `w`."""
    return _influence(data, kept_incoming(data.nodes, data.edges) + data.nodes.dropped_abs)


def _influence(data: GraphData, incoming: Floats) -> Floats:
    """Each edge counts as its share of `incoming`, which is by node and source kind."""
    nodes = data.nodes
    edges = data.edges
    normalised = share(np.abs(edges.weight), incoming[:, _COUNTED].sum(1)[edges.target])
    flows = np.isin(nodes.kind[edges.source], _COUNTED) & _passes_on(data)[edges.target]
    result = np.zeros(len(nodes))
    result[: data.n_outputs] = np.abs(data.output_weights)
    into_depth = nodes.depth[edges.target]
    for depth in np.unique(into_depth)[::-1]:
        chosen = flows & (into_depth == depth)
        passed = result[edges.target[chosen]] * normalised[chosen]
        result += np.bincount(edges.source[chosen], passed, minlength=len(nodes))
    return result


def _as_circuit_tracer(data: GraphData, kept: Floats) -> tuple[float, float]:
    """Replacement and completeness on the kept edges alone, with errors as leaves."""
    influence = _influence(data, kept)
    passes_on = _passes_on(data)
    embedded = influence[np.isin(data.nodes.kind, EMBEDDINGS)].sum()
    error = influence[np.isin(data.nodes.kind, ERRORS) & ~passes_on].sum()
    from_errors = share(kept[:, ERRORS].sum(1), kept[:, _COUNTED].sum(1)) * passes_on
    return float(embedded / (embedded + error or 1)), float(influence @ (1 - from_errors) / influence.sum())


def scores(data: GraphData, influence: Floats) -> Scores:
    nodes = data.nodes
    kept = kept_incoming(nodes, data.edges)
    incoming = kept + nodes.dropped_abs
    counted = incoming[:, _COUNTED].sum(1)
    passing = np.where(_passes_on(data), influence, 0.0)

    def weighted(part: Floats, whole: Floats) -> float:
        return float(passing @ share(part, whole))

    embedded = weighted(kept[:, EMBEDDINGS].sum(1), counted)
    error = weighted(kept[:, ERRORS].sum(1), counted)
    pruned = weighted(nodes.dropped_abs[:, _COUNTED].sum(1), counted)
    ended = (embedded + error + pruned) or 1.0
    passed = float(passing.sum()) or 1.0
    their_replacement, their_completeness = _as_circuit_tracer(data, kept)
    return Scores(
        replacement=embedded / ended,
        error=error / ended,
        pruned=pruned / ended,
        completeness=weighted(kept[:, NAMED].sum(1), counted) / passed,
        bias=weighted(incoming[:, Kind.BIAS], incoming.sum(1)) / passed,
        sink=weighted(incoming[:, Kind.SINK], incoming.sum(1)) / passed,
        token_features=weighted(kept[:, TOKEN_FEATURES].sum(1), counted) / passed,
        learned_features=weighted(kept[:, LEARNED].sum(1), counted) / passed,
        circuit_tracer_replacement=their_replacement,
        circuit_tracer_completeness=their_completeness,
    )
