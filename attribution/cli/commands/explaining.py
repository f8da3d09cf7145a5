"""Commands that put heads, edges and terms together."""

from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

import graphs
from attribution.cli import options
from attribution.cli.output import print_json
from attribution.cli.reports import explanation_reports, task_reports
from graphs.explanation import HEADS
from graphs.graph import data_of
from graphs.qk.clusters import SIMILARITY
from graphs.qk.comparison import EXPANDED_HEADS, are_checkpoints


@click.command()
@options.graph_file
@options.top(HEADS, "heads")
@options.as_json
@click.pass_context
def explain(ctx: click.Context, /, path: Path, top: int, as_json: bool) -> None:
    """Say which heads matter, where each looks, what it moves and why, on one page.

    For a task it lists all of the leading heads, unless --top is given.
    """
    graph = graphs.load(path)
    if (task := options.task_in(graph)) is not None:
        top = len(task.accounts) if ctx.get_parameter_source("top") == ParameterSource.DEFAULT else top
        if as_json:
            print_json({"metric": task.metric, "heads": task.accounts[:top], "warnings": task.warnings})
        else:
            task_reports.explanation(task, top, path)
    elif as_json:
        print_json(graph.explain(top))
    else:
        explanation_reports.explanation(graph, graph.explain(top), path)
        explanation_reports.next_steps(graph, path)


@click.command()
@options.graph_file
@options.edge_ends
@click.option(
    "--similarity", type=click.FloatRange(-1, 1), default=SIMILARITY, help="The cosine within a cluster."
)
@options.top(8, "heads")
@options.reloading
@options.as_json
def together(path: Path, as_json: bool, **rest: Any) -> None:
    """Rank the heads that carry some edges, and cluster them by how alike their QK terms are."""
    graph = options.one_prompt(graphs.load(path))
    found = options.stored_or_computed("together", graph, options.take_loading(rest), **rest)
    if as_json:
        print_json(found)
    else:
        explanation_reports.clusters(graph, found)


@click.command()
@click.argument("paths", metavar="FIRST SECOND", nargs=2, type=options.PATH)
@options.top(8, "heads, edges and terms")
@click.option("--stored-only", is_flag=True, help="Do not load the model for terms that a file lacks.")
@options.reloading
@options.as_json
def compare(paths: tuple[Path, Path], top: int, stored_only: bool, as_json: bool, **loading: Any) -> None:
    """Show which heads, edges and terms differ between two graphs."""
    first, second = (options.one_prompt(graphs.load(path)) for path in paths)
    found = first.compare(second, top=top)
    if not stored_only and any(head.terms is None for head in found.heads[:EXPANDED_HEADS]):
        click.echo("Some terms are not in the files: loading the model to compute them.", err=True)
        is_apart = are_checkpoints(data_of(first), data_of(second))
        other = options.tracer_for(second, dict(loading)) if is_apart else None
        found = options.tracer_for(first, loading).compare(first, second, top=top, second_tracer=other)
    if as_json:
        print_json(found)
    else:
        explanation_reports.comparison(first, second, found)
