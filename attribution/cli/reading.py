"""Commands that read a graph's file. Only `qk`, for terms that the file lacks, loads the model."""

from pathlib import Path
from typing import Any, Literal

import click

import graphs
from attribution.cli import graph_reports, options, reports
from attribution.cli.output import print_json, say
from graphs.terms import Versus

_MOSTLY_BIAS = 0.8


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
@options.top(20, "edges")
@options.as_json
def edges(path: Path, as_json: bool, **filters: Any) -> None:
    """List edges by size, each with its residual, MLP and head parts."""
    graph = graphs.load(path)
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
    """
    graph = graphs.load(path)
    found = graph.paths(source, target, top)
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
        reports.heads(graph, graph.heads(top))


@click.command()
@options.graph_file
@click.option("--head", metavar="L.H", required=True, help="Such as 5.5.")
@click.option("--query", type=int, required=True, help="The position that looks.")
@click.option("--key", type=int, required=True, help="The position that is looked at.")
@click.option(
    "--versus", type=options.NumberOr("rest"), help="Subtract the terms of a rival key, or of the rest."
)
@click.option("--marginal", type=click.Choice(["query", "key"]), help="List one side, summed over the other.")
@options.top(15, "terms")
@options.reloading
@options.as_json
def qk(
    path: Path,
    head: str,
    query: int,
    key: int,
    versus: Versus,
    marginal: Literal["query", "key"] | None,
    top: int,
    as_json: bool,
    **loading: Any,
) -> None:
    """Expand one attention score into query x key terms.

    Terms that the file does not hold are computed from the model and dictionaries that it names.
    """
    graph = graphs.load(path)
    try:
        matrix = graph.qk(head, query, key, versus=versus)
    except graphs.NotStoredError:
        click.echo("These terms are not in the file: loading the model to compute them.", err=True)
        from attribution import Tracer

        matrix = Tracer.for_graph(graph, **loading).qk(graph, head, query, key, versus=versus)
    terms = matrix.terms(marginal=marginal)
    listed, remainder = terms[:top], sum((term.value for term in terms[top:]), 0.0)
    if as_json:
        print_json(_terms_document(matrix, listed, remainder))
    else:
        reports.term_summary(graph, matrix)
        say()
        reports.term_table(listed, {"all others": remainder}, marginal)
        if versus is None and matrix.shares()["bias"] > _MOSTLY_BIAS:
            say()
            say("Softmax ignores what all keys share, which is most of this: --versus rest takes it away.")


def _terms_document(matrix: graphs.TermMatrix, listed: list[graphs.Term], remainder: float) -> dict[str, Any]:
    facts = (
        "head",
        "query",
        "key",
        "score",
        "soft_cap",
        "capped_score",
        "attention",
        "sink_gap",
        "versus",
        "gap",
    )
    terms = [
        {
            "query": term.query and term.query.name,
            "key": term.key and term.key.name,
            "value": term.value,
            "query_label": term.query and term.query.label,
            "key_label": term.key and term.key.label,
            "held_by": term.held_by,
        }
        for term in listed
    ]
    document = {fact: getattr(matrix, fact) for fact in facts}
    return {**document, "shares": matrix.shares(), "terms": terms, "remainder": remainder}
