"""Circuits as text for a person."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, Any

from attribution.analysis.circuits.results import (
    Bigram,
    Composition,
    HeadScores,
    LogitPaths,
    OrderLosses,
    ScorePaths,
    SkipTrigrams,
)
from attribution.cli.output import heading, say, table
from graphs.schema.tokens import quote
from graphs.wording.numbers import chance, signed
from graphs.wording.reasons import place

if TYPE_CHECKING:
    from attribution import Circuits


def stated(model: "Circuits", distance: int) -> str:
    return f", at distance {distance}" if model.is_rotary else ""


def heads(found: Sequence[HeadScores], only_clear: bool, at: str) -> None:
    shown = [head for head in found if head.roles] if only_clear and len(found) > 20 else found
    scores = [">induction", ">previous", ">duplicate", ">copying", ">matching", ">composed"]
    rows = []
    for head in shown:
        attention = (f"{x:.2f}" for x in (head.induction, head.previous_token, head.duplicate_token))
        positivity = (
            "-" if x is None else f"{x:+.2f}" for x in (head.copying, head.matching, head.composed_matching)
        )
        rows.append((head.head, *attention, *positivity, head.composed_with or "-", ", ".join(head.roles)))
    table(["head", *scores, "with", "role"], rows)
    say()
    say(f"Three columns of attention on repeated random tokens, then three of eigenvalues' positivity{at}.")
    if len(shown) < len(found):
        say(f"The other {len(found) - len(shown)} heads have no clear role: --sort and --json list them.")


def composition(found: Sequence[Composition], kind: str, at: str) -> None:
    say(f"{kind.upper()}-composition, less that of random heads{at}", "bold")
    table(
        ["source", "target", ">score"], [(pair.source, pair.target, f"{pair.score:+.4f}") for pair in found]
    )


def matrix(document: Mapping[str, Any], top: int, is_qk: bool, at: str) -> None:
    say(f"{document['shape'][0]:,} x {document['shape'][1]:,}{at}, with a norm of {document['norm']:.4g}")
    say(f"Singular values  {', '.join(f'{value:.4g}' for value in document['singular_values'][:top])}")
    if "eigenvalues" in document:
        say(f"Eigenvalues      {', '.join(f'{complex(*z):.3g}' for z in document['eigenvalues'][:top])}")
        say(f"Positivity       {document['positivity']:+.3f}")
    heading(
        "The highest entries. Raw QK entries do not compare between rows: `trigrams` centres them"
        if is_qk
        else "The highest entries"
    )
    ends = ([entry["row"], entry["column"], entry["value"]] for entry in document["entries"])
    table(
        ["row", "column", ">value"],
        [(*(quote(e) if isinstance(e, str) else e for e in names), signed(value)) for *names, value in ends],
    )


def bigrams(found: Sequence[Bigram]) -> None:
    table(
        ["token", "next", ">logit", ">probability"],
        [
            (quote(bigram.first), quote(bigram.second), signed(bigram.logit), chance(bigram.probability))
            for bigram in found
        ],
    )
    say()
    say(
        "The logit is the direct path's entry, without biases. The probability has the final norm's bias too."
    )


def trigrams(found: Sequence[SkipTrigrams], at: str) -> None:
    rows = ((trigram.source, trigram.destinations, trigram.outs) for trigram in found)
    table(
        ["source", "destinations", "outs"],
        [
            (quote(source), *(", ".join(f"{quote(t.token)} {t.value:.3g}" for t in side) for side in sides))
            for source, *sides in rows
        ],
    )
    say()
    say(f"A destination's number is its score for the source, less its mean score over all tokens{at}.")
    say("An out's is what the source adds to its logit, up to a positive factor.")


def pattern(tokens: Sequence[str], rows: Sequence[Sequence[float]]) -> None:
    def keys(row: Sequence[float]) -> str:
        largest = sorted((key for key, weight in enumerate(row) if weight), key=lambda key: -row[key])[:3]
        return ", ".join(f"{place(tokens, key)} {row[key]:.3f}" for key in largest)

    table(
        ["query", "its strongest keys"], [(place(tokens, query), keys(row)) for query, row in enumerate(rows)]
    )


def logit(found: LogitPaths, top: int) -> None:
    baseline = "the mean" if found.against is None else f"that of {quote(found.against)}"
    say(
        f"The logit of {quote(found.token)} after position {found.position}, less {baseline}: "
        f"{signed(found.logit)}",
        "bold",
    )
    rows = [("the direct path", signed(found.direct))]
    for title, paths in (("heads", found.heads), ("virtual heads", found.virtual_heads)):
        rows.append((f"{len(paths):,} {title}", signed(sum(path.value for path in paths))))
        rows += [(f"    {' then '.join(path.heads)}: {signed(path.value)}", "") for path in paths[:top]]
    others = {
        "through three heads or more": found.longer,
        "from MLPs": found.mlps,
        "from biases": found.biases,
    }
    table(["paths", ">sum"], [*rows, *((title, signed(value)) for title, value in others.items())])


def score(tokens: Sequence[str], found: ScorePaths, top: int) -> None:
    say(
        f"Head {found.head}, query {place(tokens, found.query)}, key {place(tokens, found.key)}: "
        f"attention {found.attention:.3f}, score {signed(found.score)}"
    )
    say(
        "By composition with earlier heads: "
        f"{', '.join(f'{kind} {signed(x)}' for kind, x in found.composition.items())}"
    )
    say()
    rows = [(signed(term.value), term.query, term.key) for term in found.terms[:top]]
    table(
        [">term", "query side", "key side"],
        [*rows, (signed(sum(t.value for t in found.terms[top:])), "all others")],
    )


def orders(found: OrderLosses) -> None:
    names = [
        "none: a uniform guess",
        *(f"through at most {n} heads" for n in range(len(found.by_order))),
        "all",
    ]
    losses = [found.uniform, *found.by_order, found.loss]
    gains = ["", *(f"{before - after:+.4f}" for before, after in pairwise(losses))]
    say(
        f"The mean loss on {found.tokens:,} tokens. Patterns and any MLPs' outputs are those of the "
        "whole model"
    )
    table(
        ["paths", ">loss", ">explained"],
        [(name, f"{loss:.4f}", gain) for name, loss, gain in zip(names, losses, gains, strict=True)],
    )
