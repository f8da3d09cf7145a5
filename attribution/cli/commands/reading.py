"""Commands that read a graph's file."""

from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

import graphs
from attribution.cli import figures, options
from attribution.cli.output import print_json
from attribution.cli.reports import graph_reports, task_reports
from graphs.graph import data_of
from graphs.plots import plot_task
from graphs.schema.lookup import Lookup
from graphs.schema.names import Head
from graphs.schema.ranking import largest
from graphs.schema.tasks import MeanEdge


def show_info(graph: graphs.Graph, as_json: bool) -> None:
    if as_json:
        print_json(graph.info())
    else:
        graph_reports.info(graph)


@click.command()
@options.graph_file
@options.as_json
def info(path: Path, as_json: bool) -> None:
    """Show a graph's prompt, predictions, size and what it leaves unexplained, or a task's results."""
    graph = graphs.load(path)
    if (task := options.task_in(graph)) is None:
        show_info(graph, as_json)
    elif as_json:
        print_json(data_of(graph).task)
    else:
        task_reports.summary(task)


@click.command()
@options.graph_file
@click.option("--source", metavar="NAME", help="Only edges out of this node or supernode, such as L3:f732@6.")
@click.option("--target", metavar="NAME", help="Only edges into this node, or this target token.")
@click.option("--head", metavar="L.H", help="Only edges that this head loads on, by size of its loading.")
@click.option("--cross-position", is_flag=True, help="Only edges between two positions.")
@click.option("--grouped", is_flag=True, help="Add up the edges of each supernode.")
@click.option(
    "--side",
    type=click.Choice(["value", "query", "key", "qk"]),
    default="value",
    help="query, key, or qk for both: the edges that steer heads' attention.",
)
@click.option(
    "--through-attention",
    is_flag=True,
    help="With transcoders: circuit-tracer's edges into --target, summed over all heads. It loads the model.",
)
@options.top(20, "edges")
@options.reloading
@options.as_json
@click.pass_context
def edges(
    ctx: click.Context, /, path: Path, side: str, through_attention: bool, as_json: bool, **filters: Any
) -> None:
    """List edges by size with their residual, MLP and head parts, or with --side what steers each head.

    For a task they are the edges of its mean graph.
    """
    graph = graphs.load(path)
    loading = options.take_loading(filters)
    if through_attention:
        _through_attention(options.one_prompt(graph), loading, side, as_json, **filters)
        return
    if (task := options.task_in(graph)) is not None:
        is_default = ctx.get_parameter_source("side") == ParameterSource.DEFAULT
        mean = _mean_edges(task, None if is_default else side, **filters)
        if as_json:
            print_json(mean)
        else:
            task_reports.edges(task, mean)
        return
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


def _through_attention(
    graph: graphs.Graph,
    loading: dict[str, Any],
    side: str,
    as_json: bool,
    target: str | None,
    top: int,
    **others: Any,
) -> None:
    from attribution.run import state_of  # which imports torch

    if side != "value" or any(others.values()):
        raise click.UsageError(
            "--through-attention lists all edges into one --target: leave out other filters"
        )
    run = options.tracer_for(graph, loading).run(graph)
    found = run.edges_through_attention(Lookup(data_of(graph)).of_token(target or graph.outputs[0].name))
    weights = found.weights[:, 0].cpu().numpy()
    rows = [row for row in largest(weights, top).tolist() if weights[row]]
    components = state_of(run).labels.components([found._source_nodes[row] for row in rows])
    listed = list(zip(components, weights[rows].tolist(), strict=True))
    [into] = found.targets
    if as_json:
        print_json([{"source": c.name, "label": c.label, "target": into, "weight": w} for c, w in listed])
    else:
        graph_reports.edges_through_attention(graph, into, listed)


def _mean_edges(
    task: graphs.Task,
    side: str | None,
    source: str | None,
    target: str | None,
    head: str | None,
    top: int,
    **others: bool,
) -> list[MeanEdge]:
    if any(others.values()):
        raise click.UsageError("--grouped and --cross-position are for one prompt's graph: leave them out")
    head = head and str(data_of(task.example).extent.head(head))
    units = {node.name: node.unit.node.unit for node in task.nodes}
    sides = ["query", "key"] if side == "qk" else [side]

    def is_named(name: str | None, end: str) -> bool:
        if named := Head.match(name):
            name = "L{}:h{}".format(*named)
        return name in (None, end, units.get(end))

    found = [
        edge
        for edge in task.edges
        if is_named(source, edge.source)
        and is_named(target, edge.target)
        and (side is None or edge.through in sides)
        if is_named(head, edge.target) or edge.through == f"head {head}"
    ]
    return sorted(found, key=lambda edge: -abs(edge.weight))[:top]


@click.command()
@options.graph_file
@click.option("--source", metavar="NAME", help="A node or a supernode.  [default: any token]")
@click.option(
    "--target", metavar="NAME", help="A node, a supernode or a target token.  [default: any output]"
)
@options.top(5, "paths")
@options.as_json
def paths(path: Path, source: str | None, target: str | None, top: int, as_json: bool) -> None:
    """List the strongest paths between two nodes.

    A path's strength is the product of its edges, each as a share of its target's absolute input.
    An edge that is read by effect counts as positive if it has the sign of its target's effect.
    """
    graph = options.one_prompt(graphs.load(path))
    found = graph.paths(source, target, top=top)
    if as_json:
        print_json(found)
    else:
        graph_reports.paths(graph, found)


@click.command()
@options.graph_file
@options.top(20, "rows")
@figures.option
@options.as_json
def heads(path: Path, top: int, plot: Path | None, as_json: bool) -> None:
    """List where heads look, by size of effect on the target.

    Attention to BOS and to the query's own position is left out. A graph holds the largest 20,000.
    For a task it lists whole heads by their mean effect, and --plot draws them beside the faithfulness curve.
    """
    graph = graphs.load(path)
    if (task := options.task_in(graph)) is not None:
        if as_json:
            print_json(task.heads[:top])
        else:
            task_reports.heads(task, top)
        if plot is not None:
            figures.save(plot_task(task), plot)
    elif plot is not None:
        raise click.UsageError(
            "--plot draws the heads of a task, and this is one prompt's graph: leave it out"
        )
    elif as_json:
        print_json(graph.heads(top))
    else:
        graph_reports.heads(graph, graph.heads(top))
