"""Which edges the drawing of a task's circuit has. Every node in it leads on to the output."""

from typing import NamedTuple

import numpy as np

from graphs.analysis.edge_circuits import RankedEdges
from graphs.schema.kinds import Kind
from graphs.schema.names import Extent, NodeName
from graphs.schema.tasks import METRIC, BasisName, MeanEdge, TaskResult
from graphs.schema.wiring import EMBEDDINGS, LOGITS, SIDES, end_name

USUAL_EDGES = 40
ELSEWHERE = "elsewhere"  # the place of a node that has none, or whose own has no room
_NEEDS = {"writes": "leading heads, or with --edges", "features": "dictionaries and leading heads"}
_WHOLE = 100  # edges. A faithful circuit of no more is drawn whole by default


class Node(NamedTuple):
    unit: NodeName
    place: str
    depth: float
    words: str = ""  # of a feature, which a key below the drawing gives


class Link(NamedTuple):
    source: Node
    receiver: Node
    side: str | None
    effect: float
    is_beyond: bool = False  # it is not in the circuit, and only shows where its source leads


OUTPUT = Node(LOGITS, "last", np.inf)


def label_of(unit: NodeName) -> str:
    return {Kind.MLP: f"MLP{unit.layer}", Kind.TOKEN: "embed"}.get(unit.kind) or end_name(unit)


def usual_size(ranked: RankedEdges) -> int:
    return ranked.circuit_size if ranked.circuit_size <= _WHOLE else USUAL_EDGES


def ranked_links(task: TaskResult, extent: Extent, n_edges: int | None) -> tuple[list[Link], str]:
    """The leading edges, and a title. A node that they leave with no way on gets its best other edge."""
    ranked = RankedEdges(task, extent)
    places = {row.unit.node: row.place for row in task.mlps} | {EMBEDDINGS: task.embedding_place}
    places |= {NodeName(Kind.HEAD, row.layer, index=row.number): row.place for row in task.heads}

    def node(unit: NodeName) -> Node:
        return OUTPUT if unit == LOGITS else Node(unit, places.get(unit) or ELSEWHERE, unit.depth)

    def link(number: int, is_beyond: bool) -> Link:
        source, receiver, side = ranked.wiring[number]
        return Link(node(source), node(receiver), side, ranked.ranking.effects[number], is_beyond)

    links = [link(number, False) for number in ranked.order[: n_edges or usual_size(ranked)].tolist()]
    held = [point.value for point in task.edge_faithfulness if point.edges == len(links) and point.value]
    title = f"The first {len(links)} of {len(ranked.order):,} edges"
    title += f", with a faithfulness of {held[0]:.2f}" if held else ""
    drawn = {OUTPUT, *(end for one in links for end in (one.source, one.receiver))}
    stranded = drawn - {OUTPUT, *(one.source for one in links)}
    if stranded:
        title += ". A faint edge is beyond them, and shows where a node leads"
    for number in ranked.order[len(links) :].tolist():
        if not stranded:
            break
        if (later := link(number, True)).source in stranded and later.receiver in drawn:
            stranded.remove(later.source)
            links.append(later)
    return links, title


def mean_links(task: TaskResult, basis: BasisName, n_edges: int | None) -> tuple[list[Link], str]:
    """The first of `joined_edges`, and a title."""
    nodes = {METRIC: OUTPUT}
    for node in (node for node in task.nodes if node.basis == basis):
        words = f"{node.name.rpartition('@')[0]} {node.unit.caption}, {node.effect:+.2g}"
        nodes[node.name] = Node(node.unit.node, node.place, node.depth, words * (basis == "features"))
    links = [
        Link(
            nodes[edge.source],
            nodes[edge.target],
            edge.through if edge.through in SIDES else None,
            edge.weight,
        )
        for edge in joined_edges(task, basis)[: n_edges or USUAL_EDGES]
    ]
    if not links:
        raise ValueError(f"the task has no mean graph of {basis} to draw: run it with {_NEEDS[basis]}")
    return links, f"{len(links)} edges of the mean graph, from the metric down"


def joined_edges(task: TaskResult, basis: BasisName) -> list[MeanEdge]:
    """The mean graph's edges that lead to the metric. Each is the largest into what those before it reach."""
    left = sorted((edge for edge in task.edges if edge.basis == basis), key=lambda edge: -abs(edge.weight))
    reached = {METRIC}
    found = []
    while edge := next((edge for edge in left if edge.target in reached), None):
        left.remove(edge)
        reached.add(edge.source)
        found.append(edge)
    return found
