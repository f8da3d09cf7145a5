"""Commands about one head in general, which need no graph."""

from pathlib import Path
from typing import Any, Literal

import click

import attribution
from attribution.cli import options, questions
from attribution.cli.output import print_json
from attribution.cli.reports import term_reports
from attribution.inputs import defaults
from attribution.inputs.targets import Direction
from graphs.schema.tokens import quote

_loading = options.together(options.moved_model, options.placement, options.dtype)


@click.command()
@click.argument("dictionaries", metavar="DIR|RELEASE")
@options.head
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
@click.argument("dictionaries", metavar="[DIR|RELEASE]", required=False)
@options.head
@click.option("--feature", metavar="NAME", help="Such as L5:f732.")
@questions.direction("Your own direction or subspace in place of a feature")
@click.option("--among", type=options.PATH, help="List its terms with these directions of --layer instead.")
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
    feature: str | None,
    among: Path | None,
    side: Literal["query", "key"],
    distance: int,
    top: int,
    as_json: bool,
    **loading: Any,
) -> None:
    """From weights alone, list the key features that a query feature seeks most in a head, or the reverse."""
    direction = questions.take_direction(loading)
    if (given := feature or direction) is None or (feature and direction) or (among and not direction):
        raise click.UsageError("give one of --feature and --direction, and --among only with the latter")
    options.check_sources(loading)
    others = Direction(questions.read_vector(among), direction.layer) if direction and among else None
    tracer = attribution.Tracer.load(**loading)
    found = tracer.partners(head, given, side=side, distance=distance, top=top, among=others)
    if as_json:
        print_json(found)
    else:
        term_reports.partners(found)
