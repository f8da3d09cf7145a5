"""Commands that read a graph's file."""

from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

import graphs
from attribution.cli import figures, options
from attribution.cli.commands.task_edges import show_edges
from attribution.cli.output import print_json
from attribution.cli.reports import edge_reports, graph_reports, task_reports
from graphs.graph import data_of
from graphs.plots.tasks import plot_task
from graphs.schema.lookup import Lookup
from graphs.schema.ranking import largest
from graphs.schema.tasks import printed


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
        print_json(printed(task))
    else:
        task_reports.summary(task)


@click.command()
@options.graph_file
@click.option("--source", metavar="NAME", help="Only edges out of this node or supernode, such as L3:f732@6.")
@click.option(
    "--target", "--receiver", metavar="NAME", help="Only edges into this node, or this target token."
)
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
@figures.option
@options.reloading
@options.as_json
@click.pass_context
def edges(
    ctx: click.Context,
    /,
    path: Path,
    side: str,
    through_attention: bool,
    plot: Path | None,
    as_json: bool,
    **filters: Any,
) -> None:
    """List edges by size with their residual, MLP and head parts, or with --side what steers each head.

    For a task they are its ranked edges, or if it has none those of its mean graph, and --plot draws them.
    --source with --target opens any edge, by patching it and into its QK terms.
    """
    graph = graphs.load(path)
    loading = options.take_loading(filters)
    if through_attention:
        _through_attention(options.one_prompt(graph), loading, side, as_json, **filters)
        return
    if (task := options.task_in(graph)) is not None:
        top = None if ctx.get_parameter_source("top") == ParameterSource.DEFAULT else filters["top"]
        sides = None if ctx.get_parameter_source("side") == ParameterSource.DEFAULT else side
        if plot is not None:
            figures.save(task.draw(edges=top), plot)
        show_edges(task, sides, loading, as_json, **filters)
        return
    if plot is not None:
        raise click.UsageError(
            "--plot draws the circuit of a task, and this is one prompt's graph: leave it out"
        )
    if side != "value":
        if filters.pop("grouped") | filters.pop("cross_position"):
            raise click.UsageError("--grouped and --cross-position are for value edges: leave them out")
        steering = graph.qk_edges(side=None if side == "qk" else side, **filters)
        if as_json:
            print_json(steering)
        else:
            edge_reports.qk_edges(graph, steering)
        return
    found = graph.edges(**filters)
    if as_json:
        print_json(found)
    else:
        edge_reports.edges(graph, found, filters["head"])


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
        edge_reports.edges_through_attention(graph, into, listed)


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
        edge_reports.paths(graph, found)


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
        edge_reports.heads(graph, graph.heads(top))
