"""Commands that make one graph from another, without the model."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

import graphs
from attribution.cli import options
from attribution.cli.output import heading, print_json, say
from attribution.cli.reports import edge_reports, graph_reports
from graphs.analysis.supernodes import LEAST_SIMILARITY, SIMILARITY
from graphs.graph import change_file
from graphs.io.store import check_destination


def changed(path: Path, out: Path | None, change: Callable[[graphs.Graph], graphs.Graph]) -> graphs.Graph:
    """The graph at `path` after `change`. It is saved at `out`, if there is one."""
    check_destination(out)
    if out is not None and out.resolve() == path.resolve():
        return options.one_prompt(change_file(path, change))
    graph = change(options.one_prompt(graphs.load(path)))
    if out is not None:
        graph.save(out)
    return graph


def report_change(out: Path | None, document: Any, report: Callable[[], None]) -> None:
    """Print the JSON `document`, or if that is `None`, the report and whether the change was saved."""
    if document is not None:
        print_json(document)
        return
    report()
    say()
    say("Not saved: --out PATH saves it, in the same file or another." if out is None else f"Saved as {out}")


@click.command()
@options.graph_file
@click.option("--max-nodes", type=int, help="Keep the nodes with most effect, each connected to the targets.")
@click.option("--max-edges", type=int, help="Then keep the edges that matter most to the targets.")
@options.new_graph
@options.as_json
def prune(path: Path, max_nodes: int | None, max_edges: int | None, out: Path | None, as_json: bool) -> None:
    """Make a graph smaller. What goes is still counted in every sum and score."""
    if max_nodes is None and max_edges is None:
        raise click.UsageError("give --max-nodes, --max-edges or both")
    pruned = changed(path, out, lambda graph: graph.prune(max_nodes, max_edges=max_edges))
    report_change(out, pruned.info() if as_json else None, lambda: graph_reports.info(pruned))


def _groups(assignments: tuple[str, ...]) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    for assignment in assignments:
        name, equals, nodes = assignment.rpartition("=")
        if not equals:
            raise click.UsageError(
                f"--set is {assignment!r}: write NAME=NODE,NODE, such as aunt=L3:f1@14,L4:f2@14"
            )
        groups.setdefault(name.strip(), []).extend(node.strip() for node in nodes.split(",") if node.strip())
    return groups


@click.command()
@options.graph_file
@click.option(
    "--set",
    "assignments",
    metavar="NAME=NODE,...",
    multiple=True,
    help="A supernode. NAME= removes it. Repeats.",
)
@click.option("--auto", is_flag=True, help="Group each direction that a position carries through the layers.")
@click.option(
    "--similarity",
    type=click.FloatRange(LEAST_SIMILARITY, 1),
    default=SIMILARITY,
    help="The cosine for --auto.",
)
@options.top(15, "supernodes and edges")
@options.new_graph
@options.as_json
def group(
    path: Path,
    assignments: tuple[str, ...],
    auto: bool,
    similarity: float,
    top: int,
    out: Path | None,
    as_json: bool,
) -> None:
    """Group nodes into supernodes, and list them with their edges between positions."""

    def grouped(graph: graphs.Graph) -> graphs.Graph:
        graph = graph.group(_groups(assignments))
        return graph.auto_group(similarity) if auto else graph

    graph = changed(path, out, grouped)
    supernodes = graph.supernodes()
    edges = graph.edges(grouped=True, cross_position=True, top=top)

    def report() -> None:
        edge_reports.supernodes(graph, supernodes, top)
        if supernodes:
            heading("The largest edges between positions, added up")
            edge_reports.edges(graph, edges, None)

    if as_json or assignments or auto or out:
        report_change(out, {"supernodes": supernodes, "edges": edges} if as_json else None, report)
    else:
        report()
