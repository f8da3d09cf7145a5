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
from graphs.graph import data_of
from graphs.io.store import check_destination
from graphs.plots import plot_task
from graphs.schema.tasks import TaskWarning

_LOADING = (
    "model",
    "revision",
    "chat_template_kwargs",
    "dictionaries",
    "token_features",
    "bos",
    "allow_other_weights",
    "device",
    "device_map",
    "dtype",
    "dictionaries_dtype",
    "memory_gb",
)


@click.command()
@click.argument("path", metavar="FILE", type=options.PATH)
@options.sources
@click.option("--out", type=options.PATH, required=True, help="Such as ioi.h5.")
@click.option(
    "--keep",
    metavar="NAME,...",
    multiple=True,
    help="Also measure the faithfulness of these heads, such as 9.9,9.6, or of these features.",
)
@click.option("--target", metavar="TOKEN", multiple=True, help="For rows that have none, as in trace.")
@options.metric
@options.twin_column
@click.option(
    "--min-usable",
    type=click.FloatRange(0, 1),
    default=defaults.MIN_USABLE,
    help="Stop unless this share of the rows can be used.",
)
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
@options.together(*options.chat)
@figures.option
@options.placement
@options.dtype
@options.memory
@options.as_json
def task(path: Path, out: Path, keep: tuple[str, ...], plot: Path | None, as_json: bool, **rest: Any) -> None:
    """Study a behaviour over many prompts: which heads do it, why they look there, and if they suffice.

    FILE is CSV, JSON or JSON Lines. Each row has a prompt, usually a counterfactual of as many tokens, and
    a target with what it is measured against, or weights. The same command resumes a run that was stopped,
    and adds a new --keep to one that is done. Under torchrun the processes share the prompts.
    """
    options.check_sources(rest)
    options.check_prompts(path)
    check_destination(out)
    rest |= {name: options.tokens_of(rest[name]) for name in ("target", "against")}
    rest["chat"] |= rest["chat_template_kwargs"] is not None
    tracer = attribution.Tracer.load(**{name: rest.pop(name) for name in _LOADING})
    with warnings.catch_warnings():
        if not as_json:
            warnings.filterwarnings("ignore", category=TaskWarning)  # the report below lists them
        result = tracer.task(path, out, keep=",".join(keep), **rest)
    if not options.is_leader():
        return
    if as_json:
        print_json(data_of(result.example).task)
    else:
        task_reports.summary(result)
        say()
        say(f"Saved as {out}. Next: qktrace explain {shlex.quote(str(out))}")
    if plot is not None:
        figures.save(plot_task(result), plot)
