"""The `steer` command."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args

import click

import graphs
from attribution.cli import figures, options, questions
from attribution.cli.output import print_json, say
from attribution.cli.reports import steering_reports
from attribution.inputs import defaults, limits
from attribution.inputs.targets import Direction
from attribution.interventions.steering.edits import Edit, parse_edit
from graphs.graph import data_of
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
@questions.direction("The direction or subspace that an edit names as direction@6")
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
    direction = questions.take_direction(rest)
    edits = [parse_edit(text, mode) for mode, texts in given.items() for text in texts]
    if not (edits or direction):
        raise click.UsageError("say what to steer: give --node, --set or --add. --node auto picks some")
    limits.check_sweep(len(rest["scales"]), rest["controls"])
    graph = options.one_prompt(graphs.load(path))
    edits = _with_direction(edits or [Edit("direction")], direction, graph)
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


def _with_direction(
    edits: list[Edit | str], given: Direction | None, graph: graphs.Graph
) -> list[Edit | str]:
    """An edit named `direction` is of the one that is given, or else of the one that the graph explains."""
    traced = data_of(graph).direction
    direction = given or (Direction(traced, graph.outputs[0].layer - 1) if len(traced) else None)
    found = []
    for edit in edits:
        if isinstance(edit, Edit) and (
            match := re.fullmatch(r"direction(?::\d+)?(?:@(.*))?", str(edit.node))
        ):
            if direction is None:
                raise click.UsageError(
                    "the graph explains no direction: give one, with --direction and --layer"
                )
            edit = replace(edit, node=direction, at=match[1])
        found.append(edit)
    if given and found == edits:
        raise click.UsageError("no edit names the --direction: add one such as --node direction@6")
    return found
