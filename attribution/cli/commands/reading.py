"""Commands that read a graph's file."""

from pathlib import Path
from typing import Any

import click

import graphs
from attribution.cli import options
from attribution.cli.output import print_json
from attribution.cli.reports import graph_reports


def show_info(graph: graphs.Graph, as_json: bool) -> None:
    if as_json:
        print_json(graph.info())
    else:
        graph_reports.info(graph)


@click.command()
@options.graph_file
@options.as_json
def info(path: Path, as_json: bool) -> None:
    """Show a graph's prompt, predictions, size and what it leaves unexplained."""
    show_info(graphs.load(path), as_json)


@click.command()
@options.graph_file
@click.option("--source", metavar="NAME", help="Only edges out of this node or supernode, such as L3:f732@6.")
@click.option("--target", metavar="NAME", help="Only edges into this node, such as logit:25737.")
@click.option("--head", metavar="L.H", help="Only edges that this head loads on, by size of its loading.")
@click.option("--cross-position", is_flag=True, help="Only edges between two positions.")
@click.option("--grouped", is_flag=True, help="Add up the edges of each supernode.")
@click.option(
    "--side",
    type=click.Choice(["value", "query", "key", "qk"]),
    default="value",
    help="query, key, or qk for both: the edges that steer heads' attention.",
)
@options.top(20, "edges")
@options.as_json
def edges(path: Path, side: str, as_json: bool, **filters: Any) -> None:
    """List edges by size with their residual, MLP and head parts, or with --side what steers each head."""
    graph = graphs.load(path)
    if side != "value":
        if filters.pop("grouped") | filters.pop("cross_position"):
            raise click.UsageError("--grouped and --cross-position are for value edges: leave them out")
        steering = graph.qk_edges(side=None if side == "qk" else side, **filters)
        if as_json:
            print_json(steering)
        else:
            graph_reports.qk_edges(graph, steering)
        return
    found = graph.edges(**filters)
    if as_json:
        print_json(found)
    else:
        graph_reports.edges(graph, found, filters["head"])


@click.command()
@options.graph_file
@click.option("--source", metavar="NAME", help="A node or a supernode.  [default: any token]")
@click.option("--target", metavar="NAME", help="A node or a supernode.  [default: any output]")
@options.top(5, "paths")
@options.as_json
def paths(path: Path, source: str | None, target: str | None, top: int, as_json: bool) -> None:
    """List the strongest paths between two nodes.

    A path's strength is the product of its edges, each as a share of its target's absolute input.
    An edge that is read by effect counts as positive if it has the sign of its target's effect.
    """
    graph = graphs.load(path)
    found = graph.paths(source, target, top=top)
    if as_json:
        print_json(found)
    else:
        graph_reports.paths(graph, found)


@click.command()
@options.graph_file
@options.top(20, "rows")
@options.as_json
def heads(path: Path, top: int, as_json: bool) -> None:
    """List where heads look, by size of effect on the target.

    Attention to the sink and to the query's own position is left out. A graph holds the largest 20,000.
    """
    graph = graphs.load(path)
    if as_json:
        print_json(graph.heads(top))
    else:
        graph_reports.heads(graph, graph.heads(top))
