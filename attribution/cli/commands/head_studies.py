"""Commands about one head in general, which need dictionaries but no graph."""

from pathlib import Path
from typing import Any, Literal

import click

import attribution
from attribution.cli import options
from attribution.cli.output import print_json
from attribution.cli.reports import term_reports
from attribution.inputs import defaults
from graphs.schema.tokens import quote

_head = options.together(
    click.argument("dictionaries", metavar="DIR|RELEASE"),
    options.head,
)
_loading = options.together(options.moved_model, options.placement, options.dtype)


@click.command()
@_head
@click.option("--prompts", type=options.PATH, required=True, help="A prompt, or a JSON record, on each line.")
@click.option(
    "--min-attention", default=defaults.LEAST_ATTENTION, help="What a key needs to count as looked at."
)
@options.top(10, "pairs")
@options.template_kwargs
@_loading
@options.as_json
def profile(head: str, prompts: Path, min_attention: float, top: int, as_json: bool, **loading: Any) -> None:
    """Profile a head over many prompts: the pairs that recur, what it moves, and its distinct behaviours."""
    options.check_prompts(prompts)
    found = attribution.Tracer.load(**loading).profile(head, prompts, min_attention=min_attention, top=top)
    for line, problem in found.skipped.items():
        click.echo(f"warning: line {line} was passed over: {quote(problem)[1:-1]}", err=True)
    if as_json:
        print_json(found)
    else:
        term_reports.profile(found)


@click.command()
@_head
@click.option("--feature", metavar="NAME", required=True, help="Such as L5:f732.")
@click.option("--side", type=click.Choice(["query", "key"]), default="query", help="The side that it is on.")
@click.option(
    "--distance",
    type=click.IntRange(min=0),
    default=defaults.DISTANCE,
    help="From key to query, in a rotary model.",
)
@options.top(10, "features")
@_loading
@options.as_json
def partners(
    head: str,
    feature: str,
    side: Literal["query", "key"],
    distance: int,
    top: int,
    as_json: bool,
    **loading: Any,
) -> None:
    """From weights alone, list the key features that a query feature seeks most in a head, or the reverse."""
    found = attribution.Tracer.load(**loading).partners(head, feature, side=side, distance=distance, top=top)
    if as_json:
        print_json(found)
    else:
        term_reports.partners(found)
