"""Commands that run the model on a prompt."""

import shlex
import warnings
from itertools import count
from pathlib import Path
from typing import Any, get_args

import click

import attribution
import graphs
from attribution import defaults
from attribution.cli import dictionary_reports, options, reports
from attribution.cli.output import heading, print_json, say
from attribution.cli.reading import show_info
from attribution.steering.results import Side
from graphs.atomic import check_writable
from graphs.hdf5 import holds_something_else
from graphs.tokens import printable, quote

_DEMO_HEADS = 3
_DEMO_TERMS = 5
_SHOWN_PROMPT = 300  # characters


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
    reports.prompt(graph)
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
@click.argument("prompt", required=False)
@click.option("--prompt-file", type=options.PATH, help="Read the prompt from a file, less one final newline.")
@click.option(
    "--dictionaries",
    metavar="DIR|RELEASE",
    required=True,
    help="A folder of dictionaries, or a sae_lens release.",
)
@click.option("--out", type=options.PATH, required=True, help="The graph's file, such as sally.h5.")
@click.option(
    "--target", metavar="TOKEN", multiple=True, help='Such as " Sally". Repeats.  [default: the likeliest]'
)
@click.option("--against", metavar="TOKEN", help="Subtract this token's logit, in place of the mean.")
@click.option(
    "--max-nodes", type=options.NumberOr("all"), default=defaults.MAX_NODES, help="The node budget."
)
@click.option(
    "--reading", type=click.Choice(["decoder", "encoder"]), default="decoder", help="How a feature reads."
)
@options.moved_model
@options.device
@click.option("--dtype", type=click.Choice(["float32", "float64"]), default="float32", help="The precision.")
@options.as_json
def trace(
    prompt: str | None,
    prompt_file: Path | None,
    out: Path,
    target: tuple[str, ...],
    against: str | None,
    max_nodes: int | str,
    reading: Any,
    as_json: bool,
    **loading: Any,
) -> None:
    """Build the attribution graph of the token after PROMPT."""
    if (prompt is None) == (prompt_file is None):
        raise click.UsageError("give either a PROMPT or --prompt-file")
    check_writable(out)
    if holds_something_else(out):
        raise FileExistsError(f"{out} is not a graph, and is left as it is: choose another name for --out")
    if prompt_file is not None:
        from dictionaries.corpus.text_files import read_prompt

        prompt = read_prompt(prompt_file)
    budget = max_nodes if isinstance(max_nodes, int) else None
    tracer = attribution.Tracer.load(**loading)
    with warnings.catch_warnings():
        if not as_json:
            warnings.simplefilter("ignore", UserWarning)  # the report below lists them
        graph = tracer.trace(
            prompt or "", target=target or None, against=against, max_nodes=budget, reading=reading
        )
    graph.save(out)
    show_info(graph, as_json)
    if not as_json:
        say()
        say(f"Saved as {out}")
    if tracer.dictionaries.manifest is not None:
        _suggest_focus(graph, prompt or "")


def _suggest_focus(graph: graphs.Graph, prompt: str) -> None:
    made, scores = graph.provenance, graph.scores
    if scores.error > scores.replacement and made.focused_share < 1:
        names = (f"{made.dictionaries}-focused{n if n > 1 else ''}" for n in count(1))
        source, out = (
            shlex.quote(made.dictionaries),
            shlex.quote(next(n for n in names if not Path(n).exists())),
        )
        shown = shlex.quote(prompt) if prompt.isprintable() and len(prompt) <= _SHOWN_PROMPT else "PROMPT"
        click.echo(
            "\nMore of this graph ends in errors than in embeddings. Features for its tokens may help:",
            err=True,
        )
        click.echo(printable(f"qktrace train --from {source} --focus {shown} --out {out}"), err=True)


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
@options.moved_dictionaries
@options.moved_model
@options.device
@options.as_json
def steer(
    path: Path, dictionaries: str | None, model: str | None, device: str | None, as_json: bool, **edit: Any
) -> None:
    """Scale features inside chosen heads, beside a random control."""
    graph = graphs.load(path)
    tracer = attribution.Tracer.for_graph(graph, dictionaries=dictionaries, model=model, device=device)
    result = tracer.steer(graph, **edit)
    if as_json:
        print_json(result)
    else:
        reports.sweep(graph, result)
