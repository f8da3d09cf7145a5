"""Writes docs/reference/interface.md from the commands and the exported names. A test keeps it up to date.

python scripts/write_reference.py
"""

import dataclasses
import importlib.metadata
import inspect
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, cast, get_args, get_type_hints

import click

import attribution
import dictionaries
import graphs

PAGE = Path(__file__).parents[1] / "docs" / "reference" / "interface.md"
INTRODUCTION = """# Reference

## The few names that most people need

| to | command | in Python |
|---|---|---|
| Load a model | | `tracer = attribution.Tracer.load(model=NAME)` |
| Load dictionaries and their model | | `tracer = attribution.Tracer.load(FOLDER)` |
| Find the heads, and why they look | `why` | `print(tracer.why(prompt))` |
| Trace a prompt | `trace` | `graph = tracer.trace(prompt)` |
| Read its story | `explain` | `graph.explain()` |
| Expand a score | `qk` | `tracer.qk(graph, "3.10", -1, 6, versus="rest").terms(10)` |
| Test the story | `steer` | `tracer.steer(graph, node, side="key")` |
| Study many prompts | `task` | `tracer.task(rows, path)` |
| Patch activations or paths | `patch` | `tracer.patch(rows, each="heads")` |
| Train dictionaries | `train` | `attribution.train(NAME, FOLDER, token_features=True)` |
| Keep and share a graph | `export` | `graph.save(path)`, `graphs.load(path)`, `graph.export(path)` |

A `Tracer` holds the model, and a `Graph` is plain data that needs no torch. Lists of results have
`.to_pandas()`, and show as tables in a notebook. For many questions about one prompt, `tracer.run(prompt)`
makes one forward pass and keeps it.

Every command that reports takes `--json`, and then prints one JSON document and nothing else on stdout.
Progress and warnings go to stderr. Bad input exits with status 2 and a message, and in Python it raises
`ValueError` or `OSError`. `qktrace --debug COMMAND` shows the traceback.

## The other reference pages

| page | what it covers |
|---|---|
| [Heads and neurons](heads-and-neurons.md) | The nodes of a graph with no dictionaries. |
| [Token features](token-features.md) | Their names, classes and limits. |
| [Transcoders](transcoders.md) | Dictionaries of MLPs and of attention, and circuit-tracer's edge. |
| [Features](features.md) | Examples, automatic labels and your own. |
| [Training](training.md) | Presets, corpora, resuming and evaluation. |
| [Published layouts](published-layouts.md) | How other projects' dictionaries are read. |
| [Working with a graph](graphs.md) | Saving, paths, supernodes, pruning, expanding and verifying. |
| [Circuits from weights](circuits.md) | The analyses that need no prompt. |
| [Models and devices](models.md) | Families, precision and GPUs. |
| [Files of prompts](prompt-files.md) | Their columns and encodings. |
| [File formats](file-formats.md) | Graph files and dictionary folders. |
| [The viewer's server](server.md) | Its routes and its guards. |
| [Limits](limits.md) | What a graph can say, what has been tried, and what survives a mishap. |

The rest of this page is the whole public interface, as `scripts/write_reference.py` lists it. The public
names are those in each package's `__all__`, with the fields of their results. `qktrace COMMAND --help` and
Python's `help()` say more.
"""
INNER = """
## Records inside results

These are not exported. Their fields are stable, and are also the keys of `--json`.
"""


def summary(documentation: str | None) -> str:
    return " ".join((documentation or "").strip().partition("\n\n")[0].split()).replace("|", r"\|")


def commands(group: click.Group, prefix: str = "") -> Iterator[str]:
    for name, command in group.commands.items():
        if isinstance(command, click.Group):
            yield from commands(command, f"{name} ")
            continue
        arguments = [
            param.human_readable_name for param in command.params if isinstance(param, click.Argument)
        ]
        flags = [
            flag
            for option in command.params
            if isinstance(option, click.Option)
            for flag in option.opts + option.secondary_opts
        ]
        usage = " ".join([prefix + name, *arguments]).replace("|", r"\|")
        yield f"| `{usage}` | {summary(command.help)} | {' '.join(f'`{flag}`' for flag in flags)} |"


def signature(function: Any) -> str:
    parameters = (
        parameter for parameter in inspect.signature(function).parameters.values() if parameter.name != "self"
    )
    return str(inspect.Signature([parameter.replace(annotation=parameter.empty) for parameter in parameters]))


def foreign_base(cls: type) -> Any:
    return next(
        (base for base in cls.__mro__ if base.__module__.startswith(("sae_lens", "transformers"))), None
    )


def is_ours(cls: type) -> bool:
    return cls.__module__.partition(".")[0] in ("attribution", "dictionaries", "graphs")


def described(name: str, exported: Any) -> Iterator[str]:
    if not inspect.isclass(exported):
        yield f"| `{name}{signature(exported)}` | {summary(exported.__doc__)} |"
        return
    text = "" if (exported.__doc__ or "").startswith(f"{name}(") else summary(exported.__doc__)
    if base := foreign_base(exported):
        yield f"| **`{name}`** | {text} It extends `{base.__name__}`. |"
        return
    declared = dataclasses.fields(exported) if dataclasses.is_dataclass(exported) else ()
    fields = [field.name for field in declared if field.name[0] != "_"]
    listed = f"Fields: {', '.join(f'`{field}`' for field in fields)}" if fields else ""
    yield f"| **`{name}`** | {f'{text} {listed}'.strip()} |"
    members = {
        name: value
        for base in reversed(exported.__mro__)
        if is_ours(base)
        for name, value in vars(base).items()
    }
    for member, value in members.items():
        if member[0] != "_" and isinstance(value, property | cached_property):
            yield f"| `.{member}` | {summary(value.__doc__)} |"
        elif member[0] != "_" and member not in fields and callable(method := getattr(exported, member)):
            yield f"| `.{member}{signature(method)}` | {summary(method.__doc__)} |"


def records_in(hint: Any, found: dict[str, Any]) -> None:
    """Adds the dataclasses that a type can hold, at any depth."""
    for inner in get_args(hint):
        records_in(inner, found)
    is_native = isinstance(hint, type) and not foreign_base(hint)
    if is_native and hint.__name__ not in found and dataclasses.is_dataclass(hint):
        found[cast(type, hint).__name__] = hint
        for name, inner in get_type_hints(hint).items():
            records_in(None if name[0] == "_" else inner, found)


def reference() -> str:
    (script,) = importlib.metadata.entry_points(group="console_scripts", name="qktrace")
    lines = [
        INTRODUCTION,
        "## Every command\n",
        "| command | | options |",
        "|---|---|---|",
        *commands(script.load()),
    ]
    records, exported = dict[str, Any](), set[str]()
    for package in (attribution, graphs, dictionaries):
        lines += [f"\n## `{package.__name__}`\n", "| name | |", "|---|---|"]
        lines += [line for name in package.__all__ for line in described(name, getattr(package, name))]
        exported.update(package.__all__)
        for name in package.__all__:
            records_in(getattr(package, name), records)
    lines += [INNER, "| record | |", "|---|---|"]
    lines += [line for name in sorted(records.keys() - exported) for line in described(name, records[name])]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(reference(), encoding="utf-8")
