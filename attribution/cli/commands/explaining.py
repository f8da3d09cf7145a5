"""Commands that put heads, edges and terms together."""

import warnings
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

import attribution
import graphs
from attribution.cli import options, questions
from attribution.cli.output import print_json
from attribution.cli.reports import explanation_reports, task_reports
from graphs.explanation import HEADS
from graphs.graph import data_of
from graphs.io.store import check_destination
from graphs.qk.clusters import SIMILARITY
from graphs.qk.comparison import EXPANDED_HEADS, are_checkpoints
from graphs.why import check_drawing_path


@click.command()
@questions.prompt
@options.sources
@questions.target
@options.top(HEADS, "heads")
@click.option(
    "--generate",
    type=click.IntRange(min=1),
    help="Let the model answer with up to this many tokens, and explain the one after --position, or else "
    "the one that depends most on the prompt.",
)
@click.option("--out", type=options.PATH, help="Also trace the prompt, and save the graph with these tests.")
@click.option("--plot", type=options.PATH, help="Draw the heads as arcs over the prompt, in this .svg file.")
@options.placement
@options.dtype
@options.memory
@options.as_json
def why(
    top: int, generate: int | None, out: Path | None, plot: Path | None, as_json: bool, **rest: Any
) -> None:
    """Find the heads behind PROMPT's next token by patching, say why each looks where it does, and test that.

    It needs only a model. It writes its own twins, unless you give a --counterfactual.
    """
    options.check_sources(rest)
    asked = questions.take_prompt(rest) | questions.take_target(rest)
    check_destination(out)
    if plot is not None:
        check_drawing_path(plot)
    tracer = attribution.Tracer.load(**rest)
    found = tracer.why(**asked, top=top, generate=generate)
    if plot is not None:
        found.draw(plot)
    if out is not None:
        if generate is not None:
            from attribution.models.model import unpadded  # which imports torch

            twin = None if asked["counterfactual"] is None else unpadded(found.twins[0].token_ids)
            asked |= {"prompt": unpadded(found.token_ids), "counterfactual": twin, "position": None}
        if asked["target"] is None:
            asked["target"] = found.prediction.token_id
        tracer.with_why(tracer.trace(**asked), found).save(out)
    if as_json:
        print_json(found)
    else:
        explanation_reports.tested(found, out, asked["counterfactual"] is not None)


@click.command()
@options.graph_file
@options.top(HEADS, "heads")
@click.option("--head", metavar="L.H", help="For a task: explain this head alone, leading or not.")
@click.option("--stored-only", is_flag=True, help="Do not load the model for tests that the file lacks.")
@click.option(
    "--details", is_flag=True, help="Add each head's terms and edges, and what the graph leaves open."
)
@click.option("--out", type=options.PATH, help="Save the graph with its tests here. It may be GRAPH itself.")
@options.reloading
@options.as_json
@click.pass_context
def explain(
    ctx: click.Context,
    /,
    path: Path,
    top: int,
    head: str | None,
    stored_only: bool,
    details: bool,
    out: Path | None,
    as_json: bool,
    **loading: Any,
) -> None:
    """Print the report of `why` for a graph, and run its tests if the file lacks them.

    For a task it lists all of the leading heads, unless --top is given.
    """
    graph = graphs.load(path)
    check_destination(out)
    is_default = ctx.get_parameter_source("top") == ParameterSource.DEFAULT
    if (task := options.task_in(graph)) is not None:
        if out is not None:
            raise click.UsageError("a task's file has no tests to add: leave out --out")
        shown = task.accounts[: None if is_default else top]
        if head is not None:
            shown = [task.account(head) if stored_only else options.account_of(task, head, loading)]
        if as_json:
            print_json({"metric": task.metric, "heads": shown, "warnings": task.warnings})
        else:
            task_reports.explanation(task, shown, path)
        return
    if head is not None:
        raise click.UsageError(
            "--head is for a task. For one prompt, use `why --head` with --query and --key"
        )
    top = graph.why.top if graph.why is not None and is_default else top
    if not stored_only and (graph.why is None or graph.why.top != top):
        graph = _with_tests(graph, top, loading, is_needed=out is not None or any(loading.values()))
    if graph.why is not None and graph.why.top != top:
        warnings.warn(
            f"the file's tests are of {graph.why.top} heads together, and are shown so", stacklevel=1
        )
        top = graph.why.top
    if out is not None:
        graph.save(out)
    found = graph.explain(None if is_default else top)
    if as_json:
        print_json(_document(found))
    else:
        explanation_reports.explanation(graph, found, out or path, details)


def _with_tests(graph: graphs.Graph, top: int, loading: dict[str, Any], is_needed: bool) -> graphs.Graph:
    """A graph is often read where its model is not. It then stays as it is, unless the tests are needed."""
    has = "no tests" if graph.why is None else f"the tests of {graph.why.top} heads together"
    click.echo(f"The file has {has}: loading the model to test {top}. --out saves the result.", err=True)
    try:
        tracer = options.tracer_for(graph, loading)
        return tracer.with_why(graph, tracer.why(graph, top=top))
    except (ValueError, OSError, ImportError) as error:
        if is_needed:
            raise
        warnings.warn(f"the tests could not be run, because {error}", stacklevel=1)
        return graph


def _document(found: graphs.Explanation) -> dict[str, Any]:
    """The explanation, with the fields of any tests beside its own."""
    if found.why is None:
        return vars(found)
    tests = {head.head: vars(head) for head in found.why.heads}
    heads = [tests.get(head.head, {}) | vars(head) for head in found.heads]
    return vars(found.why) | vars(found) | {"heads": heads}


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
