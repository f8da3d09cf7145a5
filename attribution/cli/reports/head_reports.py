"""A head's profile and a feature's partners as text for a person."""

from collections.abc import Sequence

from attribution.analysis.heads.results import HeadProfile, Partners, RecurringPair
from attribution.cli.output import heading, say, signed, table
from graphs.schema.tokens import quote


def _pairs(columns: Sequence[str], pairs: Sequence[RecurringPair]) -> None:
    table(
        [*columns, ">prompts", ">looks"],
        [
            (f"{p.first} {p.first_label}", f"{p.second} {p.second_label}", signed(p.mean), p.prompts, p.looks)
            for p in pairs
        ],
    )


def profile(found: HeadProfile) -> None:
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


def partners(found: Partners) -> None:
    at = "" if found.distance is None else f", at distance {found.distance}"
    say(f"{found.feature} {found.label} on the {found.side} side of head {found.head}{at}")
    say("Terms are for activations of 1, before the norms' denominators")
    for title, listed in (("Most positive", found.sought), ("Most negative", found.avoided)):
        heading(title)
        table(
            [">term", "key feature" if found.side == "query" else "query feature"],
            [(signed(p.value), f"{p.feature} {p.label}") for p in listed],
        )
