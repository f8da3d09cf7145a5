"""Arguments and options that several commands share."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

PATH = click.Path(path_type=Path)

graph_file = click.argument("path", metavar="GRAPH", type=PATH)
as_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON document in place of tables.")
device = click.option(
    "--device", help="cpu, cuda, cuda:1, mps, ... By default the first of CUDA, MPS and CPU."
)
moved_model = click.option("--model", help="Where the model is, if not under the name that was recorded.")
moved_dictionaries = click.option(
    "--dictionaries", metavar="DIR|RELEASE", help="Where the graph's dictionaries are, if they have moved."
)


def corpus(command: Any) -> Any:
    options = [
        click.option(
            "--text", type=PATH, multiple=True, help="A text or JSON Lines file, or a folder. Repeats."
        ),
        click.option("--dataset", metavar="NAME[:CONFIG]", help="A Hugging Face data set, by name or path."),
        click.option("--split", default="train", help="The data set's split."),
        click.option("--text-field", default="text", help="The field of a record or a row with the text."),
    ]
    for option in reversed(options):
        command = option(command)
    return command


def top(default: int, what: str) -> Callable[[Any], Any]:
    return click.option(
        "--top", type=click.IntRange(min=0), default=default, help=f"How many {what} to list."
    )


class NumberOr(click.ParamType):
    """A whole number, or one word."""

    def __init__(self, word: str) -> None:
        self.word, self.name = word, f"N|{word}"

    def get_metavar(self, param: click.Parameter, ctx: click.Context) -> str:
        return self.name

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> int | str:
        try:
            return value if value == self.word else int(value)
        except ValueError:
            self.fail(f"{value!r} is neither a whole number nor {self.word!r}", param, ctx)


class Numbers(click.ParamType):
    name = "X,Y,..."

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> list[float]:
        try:
            return [float(number) for number in value.split(",")]
        except ValueError:
            self.fail(f"{value!r} is not a list of numbers such as 1,0,-2", param, ctx)
