"""Commands about one head in general, which need dictionaries but no graph."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import click

import attribution
from attribution import defaults
from attribution.analysis.heads.results import HeadProfile, RecurringPair
from attribution.cli import options
from attribution.cli.output import heading, print_json, say, signed, table
from graphs.schema.tokens import quote

_head = options.together(
    click.argument("dictionaries", metavar="DIR|RELEASE"),
    click.option("--head", metavar="L.H", required=True, help="Such as 5.5."),
)
_loading = options.together(options.moved_model, options.placement, options.dtype)


@click.command()
@_head
@click.option("--prompts", type=options.PATH, required=True, help="A prompt, or a JSON record, on each line.")
@click.option(
    "--min-attention", default=defaults.LEAST_ATTENTION, help="What a key needs to count as looked at."
)
@options.top(10, "pairs")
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
        _report(found)


def _pairs(columns: Sequence[str], pairs: Sequence[RecurringPair]) -> None:
    table(
        [*columns, ">prompts", ">looks"],
        [
            (f"{p.first} {p.first_label}", f"{p.second} {p.second_label}", signed(p.mean), p.prompts, p.looks)
            for p in pairs
        ],
    )


def _report(found: HeadProfile) -> None:
    say(
        f"Head {found.head} looks at a key other than the sink from {found.looks:,} of {found.queries:,} "
        f"queries in {found.prompts:,} prompts"
    )
    if not found.studied:
        return
    say(f"{found.studied:,} such looks were studied. By size, {found.error:.0%} of their terms have an error")
    heading("The feature pairs that recur among a look's strongest terms")
    _pairs(["query side", "key side", ">mean term"], found.pairs)
    heading("What its OV circuit moves")
    _pairs(["from the key", "to the query", ">mean loading"], found.moves)
    if found.silhouette is None:
        heading("There are too few looks to tell whether it has distinct behaviours")
    elif len(found.behaviours) == 1:
        heading(f"Its looks fall into no distinct clusters (best silhouette {found.silhouette:.2f})")
    else:
        heading(f"Its looks fall into {len(found.behaviours)} clusters (silhouette {found.silhouette:.2f})")
    for behaviour in found.behaviours:
        examples = (
            f"{quote(e.query_token)} to {quote(e.key_token)} (line {e.prompt})" for e in behaviour.examples
        )
        say(f"{behaviour.looks:,} looks, typically {behaviour.distance:g} back: {', '.join(examples)}")
        for pair in behaviour.pairs:
            say(f"    {pair.first} {pair.first_label}  x  {pair.second} {pair.second_label}")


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
        return
    at = "" if found.distance is None else f", at distance {found.distance}"
    say(f"{found.feature} {found.label} on the {side} side of head {found.head}{at}")
    say("Terms are for activations of 1, before the norms' denominators")
    for title, partners in (("Most positive", found.sought), ("Most negative", found.avoided)):
        heading(title)
        table(
            [">term", "key feature" if side == "query" else "query feature"],
            [(signed(p.value), f"{p.feature} {p.label}") for p in partners],
        )
