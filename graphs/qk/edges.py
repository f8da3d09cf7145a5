"""Query and key edges: the marginals of a head's stored terms, from the components that steer it."""

from collections.abc import Iterator
from typing import Literal

import numpy as np

from graphs.analysis.loadings import sum_loadings, traced_triples
from graphs.qk.contrasts import against_strongest_rival, stored_terms
from graphs.qk.sources import NotStoredError
from graphs.schema.components import kinds_of
from graphs.schema.kinds import Kind
from graphs.schema.names import NodeName, Triple
from graphs.schema.ranking import largest
from graphs.schema.records import QKEdge
from graphs.schema.tables import GraphData

QKSide = Literal["query", "key"]
SIDES: tuple[QKSide, ...] = ("query", "key")


def qk_edges(
    data: GraphData,
    side: str | None,
    head: str | None,
    source: str | None,
    target: str | None,
    top: int | None,
) -> list[QKEdge]:
    """Lists the query and key edges of the heads that carry the graph's edges, by size of importance."""
    if side not in (None, *SIDES):
        raise ValueError(f"the side is {side!r}: choose query or key")
    only_head = None if head is None else data.extent.head(head)
    only_source = None if source is None else str(data.extent.node(source))
    if source is not None and (whole := str(data.extent.node(source).whole)) != only_source:
        raise ValueError(
            f"{source} is a part of {whole}, and query and key edges come from whole heads and MLPs: give "
            "that, or see single neurons with `qktrace qk --neurons`"
        )
    only_target = None if target is None else data.extent.node(target)
    if only_target is not None and only_target.whole.kind != Kind.HEAD:
        raise ValueError(f"{target} is no head, so it has no query or key edges: give one such as L9:h9@14")
    found = [
        edge
        for triple, importance in _stored_triples(data).items()
        if only_head in (None, triple.head) and only_target in (None, _write(triple), _write(triple).whole)
        for edge in edges_into(data, triple, importance)
        if side in (None, edge.side) and only_source in (None, edge.source)
    ]
    return [found[i] for i in largest(np.array([edge.importance for edge in found]), top)]


def _stored_triples(data: GraphData) -> dict[Triple, float]:
    """Those with stored terms that carry edges or are traced, each with its importance."""
    table = sum_loadings(data.nodes, data.edges)
    found = {t: float(table.importance[cell]) for t, cell in table.strongest(table.importance, None).items()}
    found |= dict.fromkeys(traced_triples(data.nodes)[:1], abs(float(data.nodes.effect[0])))
    return {triple: importance for triple, importance in found.items() if triple in data.matrices}


def _write(triple: Triple) -> NodeName:
    return NodeName(Kind.HEAD_KEY, triple.head.layer, triple.query, triple.head.number, triple.key)


def edges_into(data: GraphData, triple: Triple, importance: float) -> Iterator[QKEdge]:
    """The edges from every component of both sides of one stored score. Any twin's are subtracted."""
    source = stored_terms(data)
    matrix = source.matrix(triple)
    try:
        contrast = against_strongest_rival(data.extent, source, triple)
    except NotStoredError:  # the score was stored only as another key's rival
        return
    target = str(_write(triple))
    for side, components in zip(SIDES, (matrix.queries, matrix.keys), strict=True):
        gaps = contrast.marginal(side)
        columns = contrast.queries if side == "query" else contrast.keys
        writers = kinds_of(columns) != Kind.BIAS
        shares = importance * gaps * writers / (float(np.abs(gaps[writers]).sum()) or 1.0)
        # A contrast's first columns are the key's own. The others are the rival's, and give no edge.
        numbers = matrix.marginal(side).tolist(), gaps.tolist(), shares.tolist()
        for component, weight, gap, share in zip(components, *numbers, strict=False):
            yield QKEdge(
                source=component.name,
                label=component.label,
                target=target,
                side=side,
                head=matrix.head,
                query=triple.query,
                key=triple.key,
                weight=weight,
                contrast=gap,
                importance=share,
                kind=component.kind,
            )
