"""The `qktrace` command. torch is imported inside the commands that need it, never here."""

import io
import sys
import warnings
from typing import Any

import click

from attribution.cli.commands import (
    circuits,
    demo,
    editing,
    explaining,
    features,
    head_studies,
    patching,
    reading,
    steering,
    tasks,
    terms,
    tracing,
    training,
    viewing,
)
from attribution.cli.groups import Listing
from attribution.models.out_of_memory import REMEDY, is_out_of_memory
from graphs.schema.tokens import printable


def _show_warning(message: Warning | str, *where: Any, **more: Any) -> None:
    click.echo(f"warning: {printable(str(message))}", err=True)


class _Commands(Listing):
    def invoke(self, ctx: click.Context) -> Any:
        """The packages refuse bad input with a ValueError or an OSError that names cause and remedy."""
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            try:
                return super().invoke(ctx)
            except (ValueError, OSError) as error:
                if ctx.params["debug"] or isinstance(error, BrokenPipeError):
                    raise
                click.echo(f"error: {printable(str(error))}", err=True)
                ctx.exit(2)
            except (MemoryError, RuntimeError) as error:
                if ctx.params["debug"] or not is_out_of_memory(error):
                    raise
                click.echo(f"error: {REMEDY}", err=True)
                ctx.exit(2)


@click.group(
    cls=_Commands,
    sections={
        "Start here": [explaining.why, tasks.task, patching.patch, viewing.view, tracing.trace],
        "Go on from a graph": [explaining.explain, steering.steer],
        "Ask why a head looks where it does": [
            terms.qk,
            terms.rivals,
            explaining.together,
            explaining.compare,
            head_studies.profile,
            head_studies.partners,
            circuits.circuits,
        ],
        "Read and check a graph": [reading.info, reading.heads, reading.edges, reading.paths, tracing.verify],
        "Change and share a graph": [
            tracing.expand,
            editing.prune,
            editing.group,
            viewing.annotate,
            viewing.export,
        ],
        "Dictionaries and their features": [training.train, training.evaluate, features.features, demo.demo],
    },
    context_settings={"help_option_names": ["-h", "--help"], "show_default": True, "max_content_width": 100},
)
@click.version_option(package_name="qktrace")
@click.option("--debug", is_flag=True, help="Show the traceback of an error.")
def main(debug: bool) -> None:
    """Attribution graphs that explain attention.

    Start with `why`, which finds the heads behind a prediction, says why they look where they do, and tests
    that. A model alone is enough, and dictionaries add features. Positions count from 0, which has any BOS,
    and may be negative.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a terminal may not have every token's script
