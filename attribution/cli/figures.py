"""Saving a figure that a command was asked for."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from attribution.cli import options
from graphs.plots.style import check_figure_path, save_figure

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def _checked(ctx: click.Context, param: click.Parameter, path: Path | None) -> Path | None:
    if path is not None:
        check_figure_path(path)
    return path


option = click.option(
    "--plot", type=options.PATH, callback=_checked, help="Draw it in this .png, .svg or .pdf file."
)


def save(ax: "Axes", path: Path) -> None:
    save_figure(ax, path)
    click.echo(f"Drew {path}", err=True)
