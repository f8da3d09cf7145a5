"""The `task` command."""

import shlex
import warnings
from pathlib import Path
from typing import Any

import click

import attribution
from attribution.cli import figures, options
from attribution.cli.output import print_json, say
from attribution.cli.reports import task_reports
from attribution.inputs import defaults, limits
from graphs.io.store import check_destination
from graphs.plots.tasks import plot_task
from graphs.schema.tasks import TaskWarning, printed


@click.command()
@click.argument("path", metavar="FILE", type=options.PATH)
@options.sources
@click.option("--out", type=options.PATH, required=True, help="Such as ioi.h5.")
@click.option(
    "--keep",
    metavar="NAME,...",
    multiple=True,
    help="Also measure the faithfulness of these heads and MLPs, such as 9.9@last,9.6,L0:mlp, of these "
    "edges, such as '8.6->9.9<q>', or of these features.",
)
@click.option("--edges", is_flag=True, help="Also find a circuit of query, key, value and MLP edges.")
@click.option(
    "--refine/--no-refine", default=True, help="Refine the gradients' ranking of edges by masked runs."
)
@options.rows
@options.estimate
@click.option(
    "--leading",
    type=click.IntRange(0, limits.LEADING_HEADS),
    default=defaults.LEADING_HEADS,
    help="How many heads are really patched and explained.",
)
@click.option(
    "--sizes",
    type=options.Numbers(),
    help="The numbers of heads on the curve.  [default: 0,1,2,4,6,10,16,26,...]",
)
@click.option(
    "--held-out",
    type=click.FloatRange(0, 1, max_open=True),
    default=defaults.HELD_OUT,
    help="The share of prompts that faithfulness is measured on.",
)
@click.option("--seed", type=click.IntRange(min=0), default=0, help="Decides which prompts are held out.")
@figures.option
@options.placement
@options.dtype
@options.memory
@options.as_json
def task(path: Path, out: Path, keep: tuple[str, ...], plot: Path | None, as_json: bool, **rest: Any) -> None:
    """Study a behaviour over many prompts: which heads do it, why they look there, and if they suffice.

    FILE is CSV, JSON or JSON Lines. Each row has a prompt, usually a counterfactual of as many tokens, and
    a target with what it is measured against, or weights. The same command resumes a run that was stopped,
    and adds --keep or --edges to one that is done. Under torchrun the processes share the prompts.
    """
    options.check_sources(rest)
    options.check_prompts(path)
    check_destination(out)
    options.take_rows(rest)
    tracer = attribution.Tracer.load(**options.take_sources(rest))
    with warnings.catch_warnings():
        if not as_json:
            warnings.filterwarnings("ignore", category=TaskWarning)  # the report below lists them
        result = tracer.task(path, out, keep=keep, **rest)
    if not options.is_leader():
        return
    if as_json:
        print_json(printed(result))
    else:
        task_reports.summary(result)
        say()
        say(f"Saved as {out}. Next: qktrace explain {shlex.quote(str(out))}")
    if plot is not None:
        figures.save(plot_task(result), plot)
