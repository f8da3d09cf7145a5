"""Commands that run the model on a prompt."""

import shlex
from pathlib import Path
from typing import Any, get_args

import click

import attribution
import graphs
from attribution import defaults
from attribution.cli import dictionary_reports, graph_reports, options, reports
from attribution.cli.output import heading, print_json, say
from attribution.steering.results import Side
from graphs.tokens import quote

_DEMO_HEADS = 3
_DEMO_TERMS = 5


def _has_bias(term: graphs.Term) -> bool:
    return any(side is not None and side.kind == "bias" for side in (term.query, term.key))


@click.command()
@click.option("--model", default=defaults.DEMO_MODEL, help="A Hugging Face name or a folder.")
@click.option(
    "--out", type=options.PATH, help="Where dictionaries and graph go. By default the cache folder."
)
@options.device
def demo(model: str, out: Path | None, device: str | None) -> None:
    """Run the whole job on one prompt. The first run trains dictionaries."""
    result = attribution.demo(model, out, device=device)
    graph, first = result.graph, result.heads[0]
    say(f"1. Dictionaries ({'just trained' if result.trained else 'trained earlier'})", "bold")
    dictionary_reports.quality(result.manifest)

    heading("2. The graph")
    graph_reports.prompt(graph)
    scores = graph.scores
    say(
        f"Influence     {scores.replacement:.0%} reaches the embeddings through features, "
        f"{scores.error:.0%} ends in errors, {scores.pruned:.0%} in pruned nodes"
    )

    heading(
        f"3. The heads that carry {quote(graph.tokens[first.key])} forward, by their loadings on the edges"
    )
    reports.loadings(graph, result.heads, result.terms)

    heading("4. Why they look there: their largest QK terms without a bias")
    for matrix in result.terms[:_DEMO_HEADS]:
        reports.term_summary(graph, matrix)
        terms = [term for term in matrix.terms() if not _has_bias(term)]
        unlisted = {
            "all others": sum(term.value for term in terms[_DEMO_TERMS:]),
            "all terms with a bias": sum(term.value for term in matrix.terms() if _has_bias(term)),
        }
        reports.term_table(terms[:_DEMO_TERMS], unlisted)
        say()

    say("5. The test: steer the top key feature in each of their layers", "bold")
    reports.sweep(graph, result.sweep)

    path = shlex.quote(str(result.graph_path))
    heading("Go on from here")
    say(f"qktrace edges {path} --head {first.head}")
    say(f"qktrace qk {path} --head {first.head} --query {first.query} --key {first.key} --versus rest")


@click.command()
@options.graph_file
@click.option("--side", type=click.Choice(get_args(Side)), required=True, help="Which input is edited.")
@click.option(
    "--node", "nodes", metavar="NAME", multiple=True, required=True, help="Such as L3:f732@6. Repeats."
)
@click.option(
    "--heads", metavar="L.H,...|auto", default="auto", help="auto: those that carry the node's edges."
)
@click.option(
    "--scale",
    "scales",
    type=options.Numbers(),
    default=",".join(f"{scale:g}" for scale in defaults.SCALES),
    help="1 is the unmodified model.",
)
@click.option("--freeze-others", is_flag=True, help="Hold all other heads' patterns at the clean pass's.")
@options.reloading
@options.as_json
def steer(
    path: Path,
    nodes: tuple[str, ...],
    side: Side,
    heads: str,
    scales: list[float],
    freeze_others: bool,
    as_json: bool,
    **loading: Any,
) -> None:
    """Scale features inside chosen heads, beside a random control."""
    graph = graphs.load(path)
    tracer = attribution.Tracer.for_graph(graph, **loading)
    result = tracer.steer(graph, nodes, side=side, heads=heads, scales=scales, freeze_others=freeze_others)
    if as_json:
        print_json(result)
    else:
        reports.sweep(graph, result)
