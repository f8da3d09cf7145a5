"""The `patch` command."""

import io
import warnings
from pathlib import Path
from typing import Any, get_args

import click
import numpy as np

import attribution
import graphs
from attribution.cli import figures, options, questions
from attribution.cli.output import print_json
from attribution.cli.reports import patch_reports
from attribution.inputs import defaults
from graphs.exports.spreadsheets import patching_csv
from graphs.io.atomic import check_replaceable, write_output
from graphs.io.hdf5 import is_hdf5
from graphs.io.store import check_destination
from graphs.schema.patching import Donor, Each
from graphs.schema.tasks import TaskWarning

_OF_PATCHES = ("source", "receiver", "side", "at", "each", "donor", "restore")
_OF_SUBSPACES = ("rank", "query", "key", "versus")


@click.command()
@click.argument("path", metavar="[FILE]", type=options.PATH, required=False)
@click.option("--prompt", metavar="TEXT", help="One prompt, in place of a FILE.")
@click.option("--counterfactual", metavar="TEXT", help="Its twin, with as many tokens.")
@options.sources
@click.option(
    "--source",
    metavar="NAME,...",
    multiple=True,
    help="What gets the donor's value: heads such as 8.6 or 8.6@last, L8:attention, L3:mlp, L2:n1331, "
    "an expert such as L4:e12, "
    "L5:f732, L5:stream or embeddings.",
)
@questions.direction("Patch only this direction or subspace of the stream")
@click.option(
    "--receiver", metavar="NAME,...", multiple=True, help="Only these heads, MLPs or logits read it."
)
@click.option(
    "--side",
    metavar="query|key|value,...",
    help="The input of the receiving heads, or with no receiver of the source heads themselves.",
)
@click.option("--at", metavar="PLACE,...", help="Where the sources are patched. each sweeps the places.")
@click.option(
    "--each",
    type=click.Choice(get_args(Each)),
    help="Sweep these as the source, or with a --source as its receiver.",
)
@click.option("--donor", type=click.Choice(get_args(Donor)), help="[default: twin, or with no twins mean]")
@click.option("--restore", is_flag=True, help="Run the twins, with the prompts as donors.")
@click.option("--subspace", metavar="L.H", help="Find the subspace by which this head chooses, and swap it.")
@click.option("--rank", type=int, help=f"Of that subspace.  [default: {defaults.RANK}]")
@click.option("--query", metavar="PLACE", help="Where that head looks from.  [default: last]")
@click.option("--key", metavar="PLACE", help="The key that it should choose.  [default: target]")
@click.option("--versus", metavar="PLACE,...", help="The keys that it should not.  [default: all others]")
@options.rows
@options.top(10, "patches of a sweep")
@click.option(
    "--out",
    type=options.PATH,
    help="Write each prompt's effects to this .csv file, or a subspace to NAME-query.npy and NAME-key.npy. "
    "With a task's FILE, an .h5 file keeps a sweep for the task's page, and may be FILE itself.",
)
@figures.option
@options.placement
@options.dtype
@options.memory
@options.as_json
def patch(
    path: Path | None,
    prompt: str | None,
    subspace: str | None,
    top: int,
    out: Path | None,
    plot: Path | None,
    as_json: bool,
    **rest: Any,
) -> None:
    """Patch activations or paths in real runs, over a task's prompts or on one pair.

    FILE is a table as for `task`, or a file that `task` wrote. The effect is the fall in the metric, as a
    mean with its standard error. The same command resumes a run that was stopped, and under torchrun the
    processes share the prompts.
    """
    if (path is None) == (prompt is None) or (path and rest["counterfactual"] is not None):
        raise click.UsageError("give a FILE of prompts, or else one --prompt with any --counterfactual")
    direction = questions.take_direction(rest)
    rest["source"] = [*rest["source"], *([direction] if direction else [])]
    patching, choosing = ({name: rest.pop(name) for name in names} for names in (_OF_PATCHES, _OF_SUBSPACES))
    unused = patching if subspace else choosing
    if odd := [name for name, value in unused.items() if value]:
        raise click.UsageError(
            f"--{odd[0]} goes {'without' if subspace else 'with'} --subspace: leave it out"
        )
    if plot and not patching["each"]:
        raise click.UsageError("--plot draws the map of a sweep: give --each too")
    is_of_task = path is not None and is_hdf5(path)
    kept = out if is_of_task and patching["each"] and out and out.suffix.lower() != ".csv" else None
    check_destination(kept)
    files = [] if kept else _files(out, subspace is not None)
    twin = rest.pop("counterfactual")
    options.take_rows(rest)
    prompts: Any = path or [{"prompt": prompt, "counterfactual": twin}]
    if is_of_task:
        prompts = graphs.load_task(prompts)
        tracer = options.tracer_for(prompts.example, options.take_sources(rest))
    else:
        options.check_sources(rest)
        if path is not None:
            options.check_prompts(path)
        tracer = attribution.Tracer.load(**options.take_sources(rest))
    if subspace is not None:
        asked = {name: value for name, value in choosing.items() if value is not None}
        _show_subspace(tracer.subspace(prompts, subspace, **asked, **rest), files, as_json)
        return
    with warnings.catch_warnings():
        if not as_json:
            warnings.filterwarnings("ignore", category=TaskWarning)  # the report below lists them
        found = tracer.patch(prompts, **patching, **rest)
    if not options.is_leader():
        return
    for file in files:  # before the report, which ends the command if its reader has gone
        _write(file, patching_csv(found).encode())
    if kept is not None:
        prompts.with_patching(found).save(kept)
        click.echo(f"Saved as {kept}", err=True)
    if plot is not None:
        figures.save(graphs.plot_patching(found), plot)
    if as_json:
        print_json(found)
    else:
        patch_reports.patching(found, top)


def _files(out: Path | None, is_subspace: bool) -> list[Path]:
    """Those that `--out` stands for, once it is known that they may be written."""
    if out is None:
        return []
    if out.suffix.lower() != (suffix := ".npy" if is_subspace else ".csv"):
        other = "" if is_subspace else ". Only a sweep of a task's own file is kept in an .h5 file"
        raise click.UsageError(f"--out is {out}: end it in {suffix}{other}")
    files = [out.with_stem(f"{out.stem}-{side}") for side in ("query", "key")] if is_subspace else [out]
    for file in files:
        check_replaceable(file)
    return files


def _write(path: Path, content: bytes) -> None:
    check_replaceable(path)  # again, since the work may have been long
    write_output(path, content)
    click.echo(f"Wrote {path}", err=True)


def _show_subspace(found: "attribution.HeadSubspace", files: list[Path], as_json: bool) -> None:
    if not options.is_leader():
        return
    sides = {name: getattr(found, name) for name in ("query_directions", "key_directions")}
    for file, direction in zip(files, sides.values(), strict=False):
        np.save(image := io.BytesIO(), direction.vector)
        _write(file, image.getvalue())
    if as_json:
        print_json(
            vars(found) | {name: {"vector": d.vector.tolist(), "layer": d.layer} for name, d in sides.items()}
        )
    else:
        patch_reports.subspace(found)
