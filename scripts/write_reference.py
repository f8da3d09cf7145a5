"""Writes docs/reference.md from the commands and the exported names. A test holds that it is up to date.

python scripts/write_reference.py
"""

import dataclasses
import importlib.metadata
import inspect
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import click

import attribution
import dictionaries
import graphs

PAGE = Path(__file__).parents[1] / "docs" / "reference.md"
INTRODUCTION = """# Reference

This is the public interface, as `scripts/write_reference.py` lists it. `qktrace COMMAND --help` and
Python's `help()` say more. A result's fields may hold further records, whose fields are stable too. The
server's routes are in [the viewer's page](viewer.md#the-server).
"""


def summary(documentation: str | None) -> str:
    return " ".join((documentation or "").strip().partition("\n\n")[0].split()).replace("|", r"\|")


def commands(group: click.Group, prefix: str = "") -> Iterator[str]:
    for name, command in group.commands.items():
        if isinstance(command, click.Group):
            yield from commands(command, f"{name} ")
            continue
        arguments = [own.human_readable_name for own in command.params if isinstance(own, click.Argument)]
        flags = [
            flag
            for own in command.params
            if isinstance(own, click.Option)
            for flag in own.opts + own.secondary_opts
        ]
        usage = " ".join([prefix + name, *arguments]).replace("|", r"\|")
        yield f"| `{usage}` | {summary(command.help)} | {' '.join(f'`{flag}`' for flag in flags)} |"


def signature(function: Any) -> str:
    parameters = (own for own in inspect.signature(function).parameters.values() if own.name != "self")
    return str(inspect.Signature([own.replace(annotation=own.empty) for own in parameters]))


def described(name: str, own: Any) -> Iterator[str]:
    if not inspect.isclass(own):
        yield f"| `{name}{signature(own)}` | {summary(own.__doc__)} |"
        return
    text = "" if (own.__doc__ or "").startswith(f"{name}(") else summary(own.__doc__)
    bases = (base for base in own.__mro__ if base.__module__.startswith(("sae_lens", "transformers")))
    if base := next(bases, None):
        yield f"| **`{name}`** | {text} It extends `{base.__name__}`. |"
        return
    declared = dataclasses.fields(own) if dataclasses.is_dataclass(own) else ()
    fields = [field.name for field in declared if field.name[0] != "_"]
    listed = f"Fields: {', '.join(f'`{field}`' for field in fields)}" if fields else ""
    yield f"| **`{name}`** | {f'{text} {listed}'.strip()} |"
    for member, value in vars(own).items():
        if member[0] != "_" and isinstance(value, property | cached_property):
            yield f"| `.{member}` | {summary(value.__doc__)} |"
        elif member[0] != "_" and member not in fields and callable(method := getattr(own, member)):
            yield f"| `.{member}{signature(method)}` | {summary(method.__doc__)} |"


def reference() -> str:
    (script,) = importlib.metadata.entry_points(group="console_scripts", name="qktrace")
    lines = [
        INTRODUCTION,
        "## Commands\n",
        "| command | | options |",
        "|---|---|---|",
        *commands(script.load()),
    ]
    for package in (attribution, graphs, dictionaries):
        lines += [f"\n## `{package.__name__}`\n", "| name | |", "|---|---|"]
        lines += [line for name in package.__all__ for line in described(name, getattr(package, name))]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(reference(), encoding="utf-8")
