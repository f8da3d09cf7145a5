"""The `circuits` commands, which need a model and no dictionaries."""

from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import attribution
from attribution.analysis.circuits.results import HeadScores
from attribution.cli import figures, options
from attribution.cli.groups import Listing
from attribution.cli.output import print_json
from attribution.cli.reports import circuit_reports as reports
from attribution.inputs import defaults
from graphs.schema.names import Head

if TYPE_CHECKING:
    from attribution import Circuits

Result = tuple[Any, Callable[[], None]]  # the JSON document, and what prints it for a person

_LOADING = ("bos", "revision", "chat_template_kwargs", "device", "device_map", "dtype")
_SORTS = ("induction", "previous_token", "duplicate_token", "copying", "matching", "composed_matching")
_distance = click.option(
    "--distance", default=defaults.DISTANCE, help="From key to query, in a rotary model."
)
_prompt = options.together(click.argument("prompt"), options.bos)


@click.group(cls=Listing)
def circuits() -> None:
    """Read circuits from a model's weights and its frozen attention. No dictionaries are needed."""


def _command(work: Callable[..., Result]) -> click.Command:
    """It takes MODEL first, and is given that model loaded."""

    @wraps(work)
    def run(model: str, as_json: bool, **rest: Any) -> None:
        loading = {name: rest.pop(name, None) for name in _LOADING}
        document, report = work(attribution.Circuits.load(model, **loading), **rest)
        if as_json:
            print_json(document)
        else:
            report()

    command = circuits.command()(click.argument("model")(run))
    return options.together(options.as_json, options.dtype, options.placement, options.revision)(command)


@_command
@click.option(
    "--sort", type=click.Choice(_SORTS), help="List by this score.  [default: the heads with a role]"
)
@options.top(15, "heads with --sort")
@_distance
@click.option("--seed", type=click.IntRange(0, 2**62), default=0, help="Decides the random tokens.")
def heads(model: "Circuits", sort: str | None, top: int, distance: int, seed: int) -> Result:
    """Score every head: induction, previous and duplicate token, copying and matching."""
    found: list[HeadScores] = model.heads(distance=distance, seed=seed)
    if sort is not None:
        found = sorted(
            (head for head in found if getattr(head, sort) is not None), key=lambda head: -getattr(head, sort)
        )[:top]
    return found, lambda: reports.heads(found, sort is None, reports.stated(model, distance))


@_command
@click.option(
    "--kind", type=click.Choice(["q", "k", "v"]), required=True, help="Which input of the later head."
)
@click.option("--target", metavar="L.H", help="Only into this head.")
@click.option(
    "--top", type=click.IntRange(min=0), help="How many pairs to list.  [default: 20, and in JSON all]"
)
@_distance
@figures.option
def composition(
    model: "Circuits", kind: Any, target: str | None, top: int | None, distance: int, plot: Path | None
) -> Result:
    """Score Q-, K- or V-composition between all heads, less the random baseline."""
    if target is not None:
        model.qk(target, distance=0)  # which refuses a head that does not exist
        target = str(Head.match(target))
    found = [pair for pair in model.composition(kind, distance=distance) if target in (None, pair.target)]
    shown = 20 if top is None else top
    if plot is not None:
        figures.save(attribution.plot_composition(found, shown), plot)
    return found[:top], lambda: reports.composition(
        found[:shown], kind, reports.stated(model, distance) if kind != "v" else ""
    )


@_command
@click.option("--qk", metavar="L.H", help="This head's QK circuit between tokens.")
@click.option(
    "--keys-from", metavar="L.H", default="", help="With --qk: read the keys through this earlier head."
)
@click.option(
    "--ov", metavar="L.H[,L.H]", help="This head's, or virtual head's, OV circuit from tokens to logits."
)
@click.option(
    "--between", nargs=2, metavar="WRITER READER", help="Virtual weights, such as attention:4.11 key:5.5."
)
@options.top(10, "entries and values")
@_distance
@figures.option
def matrix(
    model: "Circuits",
    qk: str | None,
    keys_from: str,
    ov: str | None,
    between: tuple[str, str] | None,
    top: int,
    distance: int,
    plot: Path | None,
) -> Result:
    """Sum up one circuit: its norm, singular values, eigenvalues and highest entries."""
    if distance != defaults.DISTANCE and not qk:
        raise click.UsageError("only a QK circuit has a --distance: leave it out")
    if between and not (qk or ov or keys_from):
        found = model.virtual_weights(*between)
        spelled = [name.endswith("embedding") for name in between]
    elif bool(qk) != bool(ov) and not between and (qk or not keys_from):
        found = (
            model.qk(qk, distance=distance, full=True, keys_from=keys_from)
            if qk
            else model.ov(ov or "", full=True)
        )
        spelled = [True, True]
    else:
        raise click.UsageError("give one of --qk, --ov and --between; --keys-from goes with --qk")
    document: dict[str, Any] = {
        "shape": found.shape,
        "norm": found.norm(),
        "singular_values": found.singular_values().tolist(),
    }
    if all(spelled):  # only then are rows and columns the same things
        eigenvalues = [[value.real, value.imag] for value in found.eigenvalues().tolist()]
        document |= {"positivity": found.positivity(), "eigenvalues": eigenvalues}
    elif plot is not None:
        raise click.UsageError("--plot draws eigenvalues, which only a circuit from tokens to tokens has")
    document["entries"] = [
        {
            "row": model.token(i) if spelled[0] else i,
            "column": model.token(j) if spelled[1] else j,
            "value": value,
        }
        for i, j, value in found.top_entries(top)
    ]
    if plot is not None:
        figures.save(attribution.plot_eigenvalues(found), plot)
    return document, lambda: reports.matrix(
        document, top, bool(qk), reports.stated(model, distance) if qk else ""
    )


@_command
@click.option("--token", help="List this token's successors.  [default: search all pairs, which is slow]")
@options.top(15, "bigrams")
def bigrams(model: "Circuits", token: str | None, top: int) -> Result:
    """List the direct path's bigrams."""
    found = model.bigrams(token, top=top)
    return found, lambda: reports.bigrams(found)


@_command
@click.option("--head", metavar="L.H", required=True)
@click.option("--source", metavar="TOKEN", help="The token that is looked at.  [default: the strongest]")
@options.top(10, "sources")
@_distance
def trigrams(model: "Circuits", head: str, source: str | None, top: int, distance: int) -> Result:
    """List a head's skip-trigrams: source ... destination out."""
    found = model.skip_trigrams(head, source, distance=distance, top=top)
    return found, lambda: reports.trigrams(found, reports.stated(model, distance))


@_command
@_prompt
@click.option("--head", metavar="L.H[,L.H]", required=True, help="A head, or a virtual head, earliest first.")
@click.option("--value-weighted", is_flag=True, help="Scale each key by the length of its value.")
def pattern(model: "Circuits", prompt: str, head: str, value_weighted: bool) -> Result:
    """Show where a head, or a virtual head, looks from each token."""
    tokens = model.tokens(prompt)
    rows = model.pattern(prompt, head, value_weighted=value_weighted).tolist()
    return {"tokens": tokens, "pattern": rows}, lambda: reports.pattern(tokens, rows)


@_command
@_prompt
@click.option("--target", metavar="TOKEN", help="[default: the likeliest]")
@click.option("--against", metavar="TOKEN", help="Subtract this token's logit, in place of the mean.")
@click.option("--position", default=-1, help="Where the logit is read.")
@options.top(8, "heads and virtual heads")
def logit(model: "Circuits", prompt: str, top: int, **asked: Any) -> Result:
    """Expand a logit into the direct path, heads and virtual heads, with attention frozen."""
    found = model.logit_paths(prompt, **asked)
    return found, lambda: reports.logit(found, top)


@_command
@_prompt
@click.option("--head", metavar="L.H", required=True)
@click.option("--query", type=int, required=True, help="The position that looks.")
@click.option("--key", type=int, required=True, help="The position that is looked at.")
@options.top(12, "terms")
def score(model: "Circuits", prompt: str, top: int, **asked: Any) -> Result:
    """Expand an attention score into its composition terms."""
    found = model.score_paths(prompt, **asked)
    return found, lambda: reports.score(model.tokens(prompt), found, top)


@_command
@click.option(
    "--prompts", type=click.Path(exists=True, dir_okay=False), required=True, help="One on each line."
)
@click.option(
    "--orders", type=click.IntRange(min=0), default=3, help="The most heads in a path that is told apart."
)
@options.template_kwargs
def orders(model: "Circuits", prompts: str, orders: int) -> Result:
    """Measure the loss that paths through 0, 1, 2, ... heads explain."""
    found = model.order_losses(prompts, orders=orders)
    return found, lambda: reports.orders(found)
