"""A task's mean graph: its leading units at their places, and the mean edges among them."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from attribution.analysis.tasks.means import Means
from attribution.analysis.tasks.routes import Leaders
from attribution.engine.components import unit_of
from graphs.schema.names import Head, NodeName
from graphs.schema.tasks import METRIC, BasisName, MeanEdge, MeanNode

_EDGES = 120  # in each basis

Placed = tuple[NodeName, str, float, float | None]  # a unit, its place, and its effect with its error


def mean_graph(means: Means, leaders: Leaders) -> tuple[list[MeanNode], list[MeanEdge]]:
    writers = [
        (means.writers[writer], place, *means.mean("writers by place", (place,), writer))
        for writer, place in leaders.nodes
    ]
    features = [
        (unit_of(id_), place, *means.mean("feature nodes", (id_, place)))
        for id_, place in means.sums["feature nodes"]
    ]
    of_writes = _graph(means, "writes", writers, list(_writer_edges(means, leaders)))
    of_features = _graph(means, "features", features, list(_feature_edges(means)))
    return of_writes[0] + of_features[0], of_writes[1] + of_features[1]


def _name(unit: NodeName, place: str) -> str:
    return f"{unit.unit}@{place}"


def _graph(
    means: Means, basis: BasisName, placed: Sequence[Placed], edges: list[MeanEdge]
) -> tuple[list[MeanNode], list[MeanEdge]]:
    edges = sorted((edge for edge in edges if edge.weight), key=lambda edge: -abs(edge.weight))[:_EDGES]
    listed = defaultdict[str, float](float)
    for edge in edges:
        listed[edge.target] += edge.weight
    nodes = [
        MeanNode(
            name := _name(unit, place),
            basis=basis,
            depth=unit.depth,
            place=place,
            effect=effect,
            unlisted=effect - listed[name] if unit.depth else 0.0,
            standard_error=error,
            **means.worded(unit),
        )
        for unit, place, effect, error in sorted(placed, key=lambda node: -abs(node[2]))
    ]
    return nodes, edges


def _writer_edges(means: Means, leaders: Leaders) -> Iterator[MeanEdge]:
    for row, reader in enumerate(leaders.readers(means.writers)):
        if reader.writer is not None and reader.place is None:  # a whole head, which is no node
            continue
        target = METRIC if reader.writer is None else _name(means.writers[reader.writer], reader.place or "")
        for writer, place in leaders.nodes:
            weight = means.mean("routes", (place,), (row, writer))
            yield MeanEdge(_name(means.writers[writer], place), target, "writes", reader.through, *weight)


def _feature_edges(means: Means) -> Iterator[MeanEdge]:
    for key, paths in means.sums["paths of feature edges"].items():
        source, source_place, target, target_place = key
        above = unit_of(target)
        names = [
            "residual",
            "MLP",
            *(f"head {Head((above.depth - 1) // 2, head)}" for head in range(means.model.n_heads)),
        ]
        ends = _name(unit_of(source), source_place), _name(above, target_place)
        through = names[int(np.abs(paths).argmax())]
        yield MeanEdge(*ends, "features", through, *means.mean("feature edges", key))
    for unit, place in means.sums["direct effects"]:
        weight = means.mean("direct effects", (unit, place))
        yield MeanEdge(_name(unit_of(unit), place), METRIC, "features", "residual", *weight)
