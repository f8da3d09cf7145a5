"""Saving a figure that a command was asked for."""

import io
from pathlib import Path
from typing import TYPE_CHECKING

import click

from attribution.cli import options
from graphs.io.atomic import check_replaceable, write_output

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_SUFFIXES = (".png", ".svg", ".pdf")


def _checked(ctx: click.Context, param: click.Parameter, path: Path | None) -> Path | None:
    if path is not None:
        if path.suffix.lower() not in _SUFFIXES:
            raise click.BadParameter(f"{path} names no image: end it in {', '.join(_SUFFIXES)}")
        check_replaceable(path)
    return path


option = click.option(
    "--plot", type=options.PATH, callback=_checked, help="Draw it in this .png, .svg or .pdf file."
)


def save(ax: "Axes", path: Path) -> None:
    from matplotlib import pyplot

    image = io.BytesIO()
    figure = ax.get_figure(root=True)
    assert figure is not None
    figure.savefig(image, format=path.suffix[1:].lower(), dpi=200)
    pyplot.close(figure)
    check_replaceable(path)  # again, since the work may have been long
    write_output(path, image.getbuffer())
    click.echo(f"Drew {path}", err=True)
