"""Printing: lines, tables and JSON. Nothing that is printed is ever read as markup."""

import json
import sys
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from typing import Any

import click
from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from graphs.schema.tokens import printable

_PIPED_WIDTH = 400  # wide enough that a file or a pipe gets one row a line


def _console() -> Console:
    return Console(width=None if sys.stdout.isatty() else _PIPED_WIDTH)


def say(line: str = "", style: str = "") -> None:
    _console().print(Text(printable(line), style=style), soft_wrap=True)


def heading(line: str) -> None:
    say()
    say(line, "bold")


def titled(title: str, text: str) -> None:
    """An indented line under a heading, with a short title in a column of its own."""
    say(f"  {title:8}{text}")


def table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """A column whose name starts with `>` holds numbers, and is aligned to the right."""
    numeric = [name.startswith(">") for name in columns]
    result = Table(
        *(
            Column(
                Text(printable(name.lstrip(">"))),
                justify="right" if right else "left",
                no_wrap=right,
                overflow="fold",
            )
            for name, right in zip(columns, numeric, strict=True)
        ),
        box=box.SIMPLE_HEAD,
        show_edge=False,
        pad_edge=False,
        padding=(0, 1, 0, 0),
    )
    for row in rows:
        result.add_row(*(Text(printable(str(cell))) for cell in row))
    console = _console()
    with console.capture() as captured:
        console.print(result)
    click.echo("\n".join(line.rstrip() for line in captured.get().splitlines()))


def print_json(document: Any) -> None:
    click.echo(json.dumps(document, default=asdict, allow_nan=False))
