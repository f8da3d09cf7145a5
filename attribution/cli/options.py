"""Arguments and options that several commands share."""

import os
import re
from collections.abc import Callable, Sequence
from functools import reduce
from pathlib import Path
from typing import Any, get_args

import click
import numpy as np

import attribution
import graphs
from attribution.inputs import limits
from attribution.inputs.defaults import DEVICE_MAPS, DTYPES, MIN_USABLE, STEPS
from attribution.inputs.targets import Estimate, parsed, tokens_in
from graphs.graph import data_of
from graphs.schema.metrics import Measure
from graphs.schema.tasks import LeadingHead
from graphs.task import task_of

PATH = click.Path(path_type=Path)

graph_file = click.argument("path", metavar="GRAPH", type=PATH)
as_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON document in place of tables.")
device = click.option(
    "--device", help="cpu, cuda, cuda:1, mps, ... By default the first of CUDA, MPS and CPU."
)
revision = click.option(
    "--revision", help="The model's branch, tag or commit on Hugging Face, such as Pythia's step1000."
)
moved_dictionaries = click.option(
    "--dictionaries", metavar="DIR|RELEASE", help="Where the graph's dictionaries are, if they have moved."
)
device_map = click.option(
    "--device-map", type=click.Choice(DEVICE_MAPS), help="Spread the model over devices, with accelerate."
)
dtype = click.option(
    "--dtype",
    type=click.Choice(DTYPES),
    default="float32",
    help="Of the weights. The engine works in float32 on half-precision ones.",
)
dictionaries_dtype = click.option(
    "--dictionaries-dtype",
    type=click.Choice(DTYPES),
    help="What published dictionaries are held in.  [default: --dtype]",
)
token_features = click.option(
    "--token-features",
    is_flag=True,
    help="Fit directions for tokens and positions to what the dictionaries miss. It needs no training.",
)
other_weights = click.option(
    "--allow-other-weights",
    is_flag=True,
    help="Use the dictionaries on a --model that they were not trained on, such as a fine-tuned one.",
)
bos = click.option(
    "--bos/--no-bos",
    default=None,
    help="Start every prompt with BOS, or none.  [default: as the tokenizer or the template has it]",
)
memory = click.option(
    "--memory-gb", type=float, help="For one prompt, besides the weights.  [default: what is free]"
)
template_kwargs = click.option(
    "--chat-template-kwargs",
    metavar="JSON",
    callback=lambda context, option, text: None if text is None else parsed(text),
    help="""The chat template's own arguments, such as '{"enable_thinking": false}'.""",
)
chat = (
    click.option("--chat", is_flag=True, help="Put the prompt in the chat template, as the user's."),
    click.option("--system", metavar="TEXT", help="The chat's system message. It implies --chat."),
    click.option("--prefill", metavar="TEXT", help="How the assistant's answer starts. It implies --chat."),
    template_kwargs,
)
twin_column = click.option(
    "--twin-column", metavar="NAME", help="The table's column of counterfactuals, if several could be it."
)
head = click.option("--head", metavar="L.H", required=True, help="Such as 5.5.")
basis = click.option(
    "--basis",
    metavar="features|writes|sources",
    help="writes: by the heads and MLPs that wrote each side. sources: by the tokens that it came from. "
    "QUERY,KEY gives one for each side.  [default: the graph's]",
)
new_graph = click.option("--out", type=PATH, help="Save the result here. It may be GRAPH itself.")


def together(*options: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda command: reduce(lambda decorated, option: option(decorated), reversed(options), command)


moved_model = together(
    click.option("--model", help="Where the model is, if not under the name that was recorded."), revision
)
placement = together(device, device_map)
reloading = together(moved_dictionaries, moved_model, placement, memory)
edge_ends = together(
    click.option(
        "--source", metavar="NAME", help="With --target: the edges between two nodes or supernodes."
    ),
    click.option("--target", metavar="NAME"),
    click.option("--query", type=int, help="With --key: all edges between two positions."),
    click.option("--key", type=int),
)
corpus = together(
    click.option("--text", type=PATH, multiple=True, help="A text or JSON Lines file, or a folder. Repeats."),
    click.option("--dataset", metavar="NAME[:CONFIG]", help="A Hugging Face data set, by name or path."),
    click.option("--split", default="train", help="The data set's split."),
    click.option("--text-field", default="text", help="The field of a record or a row with the text."),
)


metric = together(
    click.option(
        "--against",
        metavar="TOKEN",
        multiple=True,
        help="Subtract this token's logit, in place of the mean. It repeats, or is a JSON list.",
    ),
    click.option(
        "--metric",
        type=click.Choice(get_args(Measure)),
        help="Explain one number: the targets' summed probability, or their mean logit or log-probability, "
        "less that of --against.",
    ),
)
estimate = together(
    click.option(
        "--estimate",
        type=click.Choice(get_args(Estimate)),
        help="How effects against a twin are found. The gradient is faster.  [default: integrated]",
    ),
    click.option(
        "--steps",
        type=click.IntRange(1, limits.STEPS),
        help=f"Of the integration.  [default: {STEPS}, and more until the effects add up]",
    ),
)
sources = together(
    click.option(
        "--model", help="A Hugging Face name or a folder.  [default: the one that the dictionaries name]"
    ),
    revision,
    click.option(
        "--dictionaries",
        metavar="DIR|RELEASE",
        help="SAEs or transcoders: a folder, a sae_lens release or a Hugging Face repository, or several "
        "joined by +. Without any, the nodes are the model's heads and neurons.",
    ),
    dictionaries_dtype,
    token_features,
    other_weights,
    bos,
)

rows = together(
    click.option("--target", metavar="TOKEN", multiple=True, help="For rows that have none, as in trace."),
    metric,
    twin_column,
    click.option(
        "--min-usable",
        type=click.FloatRange(0, 1),
        default=MIN_USABLE,
        help="Stop unless this share of the rows can be used.",
    ),
    *chat,
)


def take_rows(given: dict[str, Any]) -> None:
    """Turns the `rows` options into what a tracer takes."""
    given |= {name: tokens_of(given[name]) for name in ("target", "against")}
    given["chat"] |= given["chat_template_kwargs"] is not None


def take_sources(given: dict[str, Any]) -> dict[str, Any]:
    """Takes all that `Tracer.load` needs out of `given`."""
    names = "token_features", "bos", "allow_other_weights", "dtype", "dictionaries_dtype"
    return take_loading(given) | {name: given.pop(name) for name in names}


def tokens_of(given: Sequence[str]) -> Any:
    """The tokens of an option that repeats. Each may be a JSON list, and one alone a table of weights."""
    values = list(map(tokens_in, given))
    if len(values) == 1 and isinstance(values[0], dict):
        return values[0]
    if any(isinstance(value, dict) for value in values):
        raise click.UsageError("weights stand alone: put all the tokens in one table of them")
    return [token for value in values for token in (value if isinstance(value, list) else [value])] or None


def check_sources(given: dict[str, Any]) -> None:
    if given["model"] is None and given["dictionaries"] is None:
        raise click.UsageError("give a --model such as distilbert/distilgpt2, or --dictionaries, or both")


def is_leader() -> bool:
    return os.environ.get("RANK", "0") == "0"


def task_in(graph: graphs.Graph) -> graphs.Task | None:
    """The task that the graph's file holds, if it holds one."""
    return None if data_of(graph).task is None else task_of(graph)


def one_prompt(graph: graphs.Graph) -> graphs.Graph:
    """For a command about one prompt. On a task's file it says that this is the example."""
    if (task := data_of(graph).task) is not None:
        click.echo(
            f"This is about the task's example prompt alone, {task.unit} {task.example_line}.", err=True
        )
    return graph


def take_loading(given: dict[str, Any]) -> dict[str, Any]:
    """Takes the `reloading` options out of `given`."""
    names = "dictionaries", "model", "revision", "chat_template_kwargs", "device", "device_map", "memory_gb"
    return {name: given.pop(name, None) for name in names}


def tracer_for(graph: graphs.Graph, given: dict[str, Any]) -> "attribution.Tracer":
    return attribution.Tracer.for_graph(graph, **take_loading(given))


def stored_or_computed(
    method: str, graph: graphs.Graph, loading: dict[str, Any], /, *given: Any, **named: Any
) -> Any:
    """The graph's method, or if its file lacks the terms, the tracer's of the same name."""
    try:
        return getattr(graph, method)(*given, **named)
    except graphs.NotStoredError:
        click.echo("These terms are not in the file: loading the model to compute them.", err=True)
        return getattr(tracer_for(graph, loading), method)(graph, *given, **named)


def account_of(task: graphs.Task, head: str, loading: dict[str, Any]) -> LeadingHead:
    name = str(data_of(task.example).extent.head(head))
    if any(account.head == name for account in task.accounts):
        return task.account(name)
    click.echo(f"Head {name} is not a leading one: loading the model to study it.", err=True)
    return tracer_for(task.example, loading).account(task, name)


def check_prompts(path: Path) -> None:
    if not path.is_file():
        raise FileNotFoundError(f"{path} is not a file: give one with a prompt on each line")
    from attribution.inputs.prompt_files import prompt_lines  # which imports pydantic

    prompt_lines(path)  # a file past a limit is refused before the model is loaded


def top(default: int, what: str) -> Callable[[Any], Any]:
    return click.option(
        "--top", type=click.IntRange(min=0), default=default, help=f"How many {what} to list."
    )


class NumberOr(click.ParamType):
    """A whole number, or one word."""

    def __init__(self, word: str) -> None:
        self.word = word
        self.name = f"N|{word}"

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
            if ":" not in value:
                return [float(number) for number in value.split(",")]
            first, last, count = value.split(":")
            if int(count) > limits.SCALES:
                self.fail(
                    f"{value!r} has more than {limits.SCALES:,} numbers, which is the limit", param, ctx
                )
            return np.linspace(float(first), float(last), int(count)).round(12).tolist()
        except ValueError:
            self.fail(
                f"{value!r} is not a list of numbers such as 1,0,-2, or a range such as 1:-2:21", param, ctx
            )


class Layers(click.ParamType):
    name = "L,L-L,..."

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> list[int]:
        matches = [
            re.fullmatch(r"(\d{1,3})(?:-(\d{1,3}))?", part.strip(), re.ASCII) for part in value.split(",")
        ]
        spans = [range(int(match[1]), int(match[2] or match[1]) + 1) if match else None for match in matches]
        if not all(spans):
            self.fail(f"{value!r} is not a list of layers such as 5,12-14", param, ctx)
        return [layer for span in spans for layer in span or ()]
