"""Two graphs side by side: the heads, edges and terms that differ."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from difflib import SequenceMatcher
from typing import Any, TypeVar

import numpy as np

from graphs.analysis.influence import effect_per_weight
from graphs.analysis.loadings import sum_loadings
from graphs.qk.contrasts import Aligned
from graphs.qk.sources import NotStoredError, TermSource
from graphs.schema.components import Component, kinds_of
from graphs.schema.frames import ShownAsTables
from graphs.schema.kinds import Kind
from graphs.schema.names import NodeName, Triple
from graphs.schema.ranking import check_top, largest
from graphs.schema.tables import GraphData
from graphs.schema.terms import TermMatrix

Key = TypeVar("Key")

EXPANDED_HEADS = 3


@dataclass(frozen=True)
class TermDifference:
    query: Component  # as the first graph has it, or else the second
    key: Component
    first: float  # zero where one of the two components is not active
    second: float


@dataclass(frozen=True)
class HeadDifference:
    """How one head differs between two graphs, at the first graph's positions."""

    head: str
    query: int
    key: int
    importance: tuple[float, float]
    attention: tuple[float | None, float | None]  # `None` where a file does not say
    terms: list[TermDifference] | None  # until a few heads have some; `None` too if a file lacks them


@dataclass(frozen=True)
class EdgeDifference:
    source: Component  # as the first graph has it, or else the second
    target: Component
    weight: tuple[float | None, float | None]  # `None` where a graph lacks the edge, or has pruned it
    # Its signed share of the target's input, times that one's absolute effect.
    importance: tuple[float, float]


@dataclass(frozen=True)
class Comparison(ShownAsTables):
    positions: list[tuple[int, int]]  # those that were matched. What lies at others is not compared
    heads: list[HeadDifference]
    edges: list[EdgeDifference]


def matched_positions(first: Sequence[int], second: Sequence[int]) -> list[tuple[int, int]]:
    """Pairs two prompts' positions: place by place, or if lengths differ, by their common stretches."""
    if len(first) == len(second):
        return [(position, position) for position in range(len(first))]
    stretches = SequenceMatcher(None, first, second, autojunk=False).get_opcodes()
    return [(b - i, d - i) for _, a, b, c, d in stretches for i in range(min(b - a, d - c), 0, -1)]


def compare(graphs: Sequence[GraphData], sources: Sequence[TermSource], top: int) -> Comparison:
    check_top(top)
    prints = [data.provenance.dictionaries_fingerprint for data in graphs]
    if prints[0] != prints[1]:
        both = " and ".join(fingerprint or "none" for fingerprint in prints)
        raise ValueError(
            f"the graphs were traced with different dictionaries ({both}), so their features "
            "are not the same: trace both prompts with one set"
        )
    if graphs[0].provenance.token_features != graphs[1].provenance.token_features:
        raise ValueError(
            "only one of the graphs has token features, so their components are not the same: trace both "
            "prompts with them, or both without"
        )
    if (
        not prints[0]
        and not are_checkpoints(*graphs)
        and _model_hashes(graphs[0]).isdisjoint(_model_hashes(graphs[1]))
    ):
        raise ValueError(
            f"the graphs are of different models ({' and '.join(data.provenance.model for data in graphs)}), "
            "so their heads and neurons are not the same: trace both prompts with one"
        )
    if graphs[0].provenance.reading != graphs[1].provenance.reading:
        raise ValueError(
            "the graphs have different readings, so their edges do not compare: trace both with one"
        )
    pairs = matched_positions(graphs[0].token_ids, graphs[1].token_ids)
    as_first = [{pair[i]: pair[0] for pair in pairs} for i in (0, 1)]
    heads = _heads(graphs, sources, as_first, top)
    return Comparison(pairs, heads, _edges(graphs, as_first, top))


def _most_different(first: Mapping[Key, float], second: Mapping[Key, float], top: int) -> list[Key]:
    gaps = {key: abs(first.get(key, 0.0) - second.get(key, 0.0)) for key in [*first, *second]}
    return sorted((key for key, gap in gaps.items() if gap), key=lambda key: -gaps[key])[:top]


def _heads(
    graphs: Sequence[GraphData],
    sources: Sequence[TermSource],
    as_first: Sequence[Mapping[int, int]],
    top: int,
) -> list[HeadDifference]:
    first, second = (dict(_importances(*pair)) for pair in zip(graphs, as_first, strict=True))
    to_second = {in_first: in_second for in_second, in_first in as_first[1].items()}
    found: list[HeadDifference] = []
    for triple in _most_different(first, second, top):
        twins = triple, Triple(triple.head, to_second[triple.query], to_second[triple.key])
        a, b = map(_terms, graphs, sources, twins)
        attention = _attention(graphs[0], twins[0], a), _attention(graphs[1], twins[1], b)
        has_room = sum(bool(earlier.terms) for earlier in found) < EXPANDED_HEADS
        terms = (
            _term_differences(a, b, top, graphs[0].provenance.basis == "writes")
            if a and b and has_room
            else None
        )
        importance = first.get(triple, 0.0), second.get(triple, 0.0)
        found.append(HeadDifference(str(triple.head), triple.query, triple.key, importance, attention, terms))
    return found


def _importances(data: GraphData, as_first: Mapping[int, int]) -> Iterable[tuple[Triple, float]]:
    table = sum_loadings(data.nodes, data.edges)
    for (head, query, key), cell in table.strongest(table.importance, None).items():
        if query in as_first and key in as_first:
            yield Triple(head, as_first[query], as_first[key]), float(table.importance[cell])


def _terms(data: GraphData, source: TermSource, triple: Triple) -> TermMatrix | None:
    try:
        return (
            source.matrix(triple) if triple.key in data.extent.keys(triple.head.layer, triple.query) else None
        )
    except NotStoredError:
        return None


def _attention(data: GraphData, triple: Triple, matrix: TermMatrix | None) -> float | None:
    if matrix is not None:
        return matrix.attention
    table = data.head_effects
    return next(iter(table.attention[table.rows_of(triple)].tolist()), None)


def _term_differences(
    first: TermMatrix, second: TermMatrix, top: int, of_writes: bool
) -> list[TermDifference]:
    aligned = Aligned([first, second])
    ours, theirs = aligned.sum([1, 0]), aligned.sum([0, 1])
    gaps = ours - theirs
    if of_writes:  # a bias is large, and says nothing of who wrote
        gaps *= np.outer(kinds_of(aligned.queries) != Kind.BIAS, kinds_of(aligned.keys) != Kind.BIAS)
    cells = zip(*np.unravel_index(largest(gaps.ravel(), top), gaps.shape), strict=True)
    return [
        TermDifference(aligned.queries[i], aligned.keys[j], float(ours[i, j]), float(theirs[i, j]))
        for i, j in cells
        if gaps[i, j]
    ]


def _as_first(node: NodeName, positions: Mapping[int, int]) -> str | None:
    """A node's name at the first graph's positions, if they have a match."""
    if node.position not in positions or (node.key >= 0 and node.key not in positions):
        return None
    return str(replace(node, position=positions[node.position], key=positions.get(node.key, -1)))


def _edges(
    graphs: Sequence[GraphData], as_first: Sequence[Mapping[int, int]], top: int
) -> list[EdgeDifference]:
    """The edges whose importance differs most, without those into a logit that only one graph has."""
    first, second = ({data.nodes.name(i) for i in range(data.n_outputs)} for data in graphs)
    unshared = {name for name in first ^ second if name.kind == Kind.LOGIT}
    components: list[dict[str | None, Component]] = []
    weights: list[dict[Any, float]] = []
    importances: list[dict[Any, float]] = []
    for data, positions in zip(graphs, as_first, strict=True):
        names = []
        components.append({})
        for row in range(len(data.nodes)):
            component = _comparable(data, row)
            names.append(None if data.nodes.name(row) in unshared else _as_first(component.node, positions))
            components[-1][names[-1]] = component
        edges = data.edges
        worth = edges.weight * effect_per_weight(data)[edges.target]
        weights.append(defaultdict(float))
        importances.append(defaultdict(float))
        columns = (column.tolist() for column in (edges.source, edges.target, edges.weight, worth))
        for source, target, weight, importance in zip(*columns, strict=True):
            if None not in (pair := (names[source], names[target])):
                weights[-1][pair] += weight
                importances[-1][pair] += importance
    found = []
    for pair in _most_different(importances[0], importances[1], top):
        source, target = (components[pair not in weights[0]][name] for name in pair)
        sizes = importances[0].get(pair, 0.0), importances[1].get(pair, 0.0)
        found.append(EdgeDifference(source, target, (weights[0].get(pair), weights[1].get(pair)), sizes))
    return found


def _comparable(data: GraphData, row: int) -> Component:
    """A node, or for a part of an MLP the whole, because two graphs seldom open the same neurons."""
    whole = data.nodes.placed(row).whole
    return data.contexts[0].component(whole) if whole.kind == Kind.MLP else data.component(row)


def are_checkpoints(first: GraphData, second: GraphData) -> bool:
    """Whether they are of two revisions of one model, whose heads and neurons then go by the same names."""
    ours, theirs = first.provenance, second.provenance
    return ours.model == theirs.model and ours.model_revision != theirs.model_revision


def _model_hashes(data: GraphData) -> set[str]:
    """A file of an earlier release has a fingerprint of another kind, and may have the same weights."""
    return {data.provenance.model_fingerprint, *data.provenance.model_weights}
