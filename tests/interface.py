"""The public interface as lines of text, one fact a line, so that two releases can be compared as sets."""

import dataclasses
import inspect
from typing import get_args, get_type_hints

import click
from pydantic import BaseModel

import attribution
import dictionaries
import graphs
from attribution.cli import main
from graphs.server.app import make_app

PACKAGES = (attribution, dictionaries, graphs)
BUILT_BY_QKTRACE = ("Circuits", "Features", "Graph", "Run", "Tracer")  # from objects that are not public


def facts():
    lines = set(command_facts("qktrace", main)) | set(route_facts())
    classes = {}
    for package in PACKAGES:
        for name in package.__all__:
            exported = getattr(package, name)
            lines.add(f"{package.__name__} exports {name}")
            if inspect.isclass(exported):
                collect_classes(exported, classes)
            else:
                lines.update(call_facts(name, exported))
    for name, class_ in classes.items():
        lines.update(class_facts(name, class_))
    return lines


def is_ours(thing):
    return getattr(thing, "__module__", "").partition(".")[0] in [package.__name__ for package in PACKAGES]


def collect_classes(hint, found):
    """Adds a class of ours, and the records that its fields can hold at any depth."""
    for inner in get_args(hint):
        collect_classes(inner, found)
    if inspect.isclass(hint) and is_ours(hint) and hint.__name__ not in found:
        found[hint.__name__] = hint
        hints = get_type_hints(hint) if all(map(is_ours, hint.__mro__[:-1])) else {}
        for field in dataclasses.fields(hint) if hints and dataclasses.is_dataclass(hint) else ():
            if not field.name.startswith("_"):
                collect_classes(hints[field.name], found)


def class_facts(name, class_):
    if dataclasses.is_dataclass(class_) and all(map(is_ours, class_.__mro__[:-1])):
        yield from (f"{name} has {f.name}" for f in dataclasses.fields(class_) if not f.name.startswith("_"))
    if "__init__" in vars(class_) and name not in BUILT_BY_QKTRACE:
        yield from call_facts(name, class_.__init__)
    for member in (member for base in filter(is_ours, class_.__mro__) for member in vars(base)):
        if not member.startswith("_") and not dataclasses.is_dataclass(getattr(class_, member, None)):
            yield f"{name} has {member}"
            if inspect.isroutine(value := getattr(class_, member)) and callable(value):
                yield from call_facts(f"{name}.{member}", value)


def call_facts(name, function):
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    yield f"{name} can be called"
    for place, parameter in enumerate(parameters):
        if parameter.name.startswith("_"):
            continue
        yield f"{name} takes {parameter.name}"
        if parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
            yield f"{name} takes {parameter.name} as argument {place}"
        if parameter.default is not parameter.empty:
            yield f"{name} defaults {parameter.name} to {parameter.default!r}"
        elif parameter.kind is not parameter.VAR_KEYWORD:
            yield f"{name} requires {parameter.name}"


def command_facts(name, command):
    yield f"{name} can be called"
    arguments = [parameter for parameter in command.params if isinstance(parameter, click.Argument)]
    for parameter in command.params:
        is_argument = parameter in arguments
        flags = [f"argument {arguments.index(parameter)}"] if is_argument else parameter.opts
        for flag in flags + parameter.secondary_opts:
            yield f"{name} takes {flag}"
            yield from (f"{name} takes {flag} {choice}" for choice in getattr(parameter.type, "choices", ()))
            if parameter.multiple or parameter.nargs == -1:
                yield f"{name} takes {flag} many times"
            if parameter.required:
                yield f"{name} requires {flag}"
            elif isinstance(parameter.default, str | int | float):
                yield f"{name} defaults {flag} to {parameter.default!r}"
    for inner, subcommand in getattr(command, "commands", {}).items():
        yield from command_facts(f"{name} {inner}", subcommand)


def route_facts():
    for route in make_app(None, None, "").routes:
        (method,) = route.methods
        name = f"{method} {route.path}"
        yield f"{name} can be called"
        for parameter, hint in get_type_hints(route.endpoint).items():
            verb = "returns" if parameter == "return" else "takes"
            if not (inspect.isclass(hint) and issubclass(hint, BaseModel)):
                yield from [f"{name} takes {parameter}"] * (verb == "takes")
                continue
            for key, field in hint.model_fields.items():
                yield f"{name} {verb} {key}"
                if verb == "takes" and field.is_required():
                    yield f"{name} requires {key}"
