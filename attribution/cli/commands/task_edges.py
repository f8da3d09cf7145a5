"""What `edges` does on a task's file."""

from itertools import islice
from typing import Any

import click

import graphs
from attribution.cli import options
from attribution.cli.output import print_json
from attribution.cli.reports import patch_reports, task_reports
from graphs.analysis.edge_circuits import CircuitEdge, RankedEdges
from graphs.graph import data_of
from graphs.schema.names import Extent, Head
from graphs.schema.tasks import METRIC, MeanEdge
from graphs.schema.wiring import match_end, wires_named


def show_edges(
    task: graphs.Task,
    side: str | None,
    loading: dict[str, Any],
    as_json: bool,
    source: str | None,
    target: str | None,
    head: str | None,
    top: int,
    **others: bool,
) -> None:
    if any(others.values()):
        raise click.UsageError("--grouped and --cross-position are for one prompt's graph: leave them out")
    extent = data_of(task.example).extent
    sides = None if side is None else ["query", "key"] if side == "qk" else [side]
    head = head and str(extent.head(head))
    receiver = "logits" if target == METRIC else target or head
    # A feature, or a node at a place, is in the mean graph alone.
    are_ends = all(name is None or match_end(extent, name) for name in (source, receiver))
    mean = _mean_edges(task, sides, source, target, head, top)
    if are_ends and source and receiver and task.rows and (task.edge_ranking or not (as_json and mean)):
        wires = [w for w in wires_named(extent, f"{source}->{receiver}") if sides is None or w.side in sides]
        if not wires:
            raise click.UsageError(f"{receiver} is no head, and has no side: leave out --side")
        tracer = options.tracer_for(task.example, loading)
        opened = [tracer.edge(task, str(wire)) for wire in wires]
        if as_json:
            print_json(opened)
        for edge in () if as_json else opened:
            patch_reports.opened(edge)
    elif are_ends and task.edge_ranking:
        ranked = _ranked_edges(task, extent, sides, source, receiver, top)
        if as_json:
            print_json(ranked)
        else:
            patch_reports.circuit(task, ranked)
    elif as_json:
        print_json(mean)
    else:
        task_reports.edges(task, mean)


def _ranked_edges(
    task: graphs.Task,
    extent: Extent,
    sides: list[str] | None,
    source: str | None,
    receiver: str | None,
    top: int,
) -> list[CircuitEdge]:
    ranked = RankedEdges(task, extent)
    ends = [name and match_end(extent, name) for name in (source, receiver)]

    def is_wanted(number: int) -> bool:
        wire = ranked.wiring[number]
        has_ends = all(end in (None, own) for end, own in zip(ends, wire[:2], strict=True))
        return has_ends and (sides is None or wire.side in sides)

    return ranked.records(islice(filter(is_wanted, ranked.order.tolist()), top))


def _mean_edges(
    task: graphs.Task,
    sides: list[str] | None,
    source: str | None,
    target: str | None,
    head: str | None,
    top: int,
) -> list[MeanEdge]:
    units = {node.name: node.unit.node.unit for node in task.nodes}

    def is_named(name: str | None, end: str) -> bool:
        if named := Head.match(name):
            name = "L{}:h{}".format(*named)
        return name in (None, end, units.get(end))

    found = [
        edge
        for edge in task.edges
        if is_named(source, edge.source)
        and is_named(target, edge.target)
        and (sides is None or edge.through in sides)
        if is_named(head, edge.target) or edge.through == f"head {head}"
    ]
    return sorted(found, key=lambda edge: -abs(edge.weight))[:top]
