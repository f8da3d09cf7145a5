"""The `steer` command."""

from pathlib import Path
from typing import Any, get_args

import click

import graphs
from attribution.cli import figures, options
from attribution.cli.output import print_json, say
from attribution.cli.reports import steering_reports
from attribution.inputs import defaults, limits
from attribution.interventions.steering.edits import parse_edit
from graphs.io.store import check_destination
from graphs.schema.sweeps import Mode, Side

_SIDES = get_args(Side)


@click.command()
@options.graph_file
@click.option("--side", type=click.Choice(_SIDES), help="Which input of the heads is edited, or the stream.")
@click.option(
    "--node",
    metavar="NAME|auto",
    multiple=True,
    help="Multiply by the scale: a component such as L4:h11@6 or L3:f732@3:7, or a head such as 5.5. "
    "auto picks the components that draw the heads to their key. Repeats.",
)
@click.option(
    "--set",
    "set_",
    metavar="NAME=VALUE",
    multiple=True,
    help="Set an activation, even a zero one. NAME=twin takes a component, or a head's input as in "
    "query/9.9=twin, from the graph's counterfactual. Repeats.",
)
@click.option("--add", metavar="NAME=VALUE", multiple=True, help="Add to an activation. Repeats.")
@click.option(
    "--heads", metavar="L.H,...|auto|none", default="auto", help="auto: those that carry the edges."
)
@options.edge_ends
@click.option(
    "--follow", is_flag=True, help="Edit each feature's counterparts in the heads' other layers too."
)
@click.option(
    "--scale",
    "scales",
    type=options.Numbers(),
    default=",".join(f"{scale:g}" for scale in defaults.SCALES),
    help="A list, or FIRST:LAST:COUNT. 1 is the unmodified model, and 0 makes each --set and --add in full.",
)
@click.option("--freeze-others", is_flag=True, help="Hold all other heads' patterns at the clean pass's.")
@click.option(
    "--controls",
    type=click.IntRange(min=0),
    default=defaults.CONTROLS,
    help="Runs of each kind of control, at each scale.",
)
@click.option("--generate", type=click.IntRange(min=0), default=0, help="Tokens to generate at each scale.")
@click.option("--temperature", type=click.FloatRange(min=0), default=0.0, help="For --generate; 0 is greedy.")
@click.option("--seed", type=click.IntRange(min=0), default=0, help="For the controls and for sampling.")
@figures.option
@click.option(
    "--out", type=options.PATH, help="Save the graph with this sweep in it. It may be GRAPH itself."
)
@options.reloading
@options.as_json
def steer(
    path: Path,
    node: tuple[str, ...],
    set_: tuple[str, ...],
    add: tuple[str, ...],
    plot: Path | None,
    out: Path | None,
    as_json: bool,
    **rest: Any,
) -> None:
    """Edit components inside chosen heads, over a sweep of scales, beside controls.

    An edit may name its own side, as in --set query/L3:f732@14=5.
    """
    given: dict[Mode, tuple[str, ...]] = {"scale": node, "set": set_, "add": add}
    if not (edits := [parse_edit(text, mode) for mode, texts in given.items() for text in texts]):
        raise click.UsageError("say what to steer: give --node, --set or --add. --node auto picks some")
    limits.check_sweep(len(rest["scales"]), rest["controls"])
    graph = options.one_prompt(graphs.load(path))
    check_destination(out)
    result = options.tracer_for(graph, rest).steer(graph, edits, **rest)
    if out is not None:
        graph.with_sweep(result).save(out)
    if as_json:
        print_json(result)
    else:
        steering_reports.sweep(graph, result)
        if out is not None:
            say()
            say(f"Saved as {out}")
    if plot is not None:
        figures.save(graphs.plot_sweep(result), plot)
