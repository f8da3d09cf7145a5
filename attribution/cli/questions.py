"""The options that give one prompt, its twin and its target, which `why` and `trace` share."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
import numpy as np

from attribution.cli import options
from attribution.inputs import limits, targets
from attribution.inputs.targets import Direction, score_if_given

prompt = options.together(
    click.argument("prompt", required=False),
    click.option(
        "--prompt-file", type=options.PATH, help="Read the prompt from a file, less one final newline."
    ),
    click.option("--token-ids", metavar="N,N,...", help="The prompt as token ids."),
    *options.chat,
    click.option(
        "--counterfactual",
        metavar="TEXT",
        help="A twin with as many tokens. What differs between the two is then explained.",
    ),
)
PROMPT_SOURCES = ("prompt", "prompt_file", "token_ids")


def direction(use: str) -> Callable[[Any], Any]:
    return options.together(
        click.option("--direction", type=options.PATH, help=f"{use}, from a .npy or .json file."),
        click.option("--layer", type=int, help="The residual layer that --direction is in."),
    )


target = options.together(
    click.option(
        "--target",
        metavar="TOKEN|NODE",
        multiple=True,
        help='A next token such as " Sally" or logit:25737, which repeats; a JSON list of them, or weights '
        'such as {"33": 1, "31": -1}; or a node such as L2:n1331@6, L4:e12@6 or L5:f732@6. '
        "A text of several tokens is one answer.  [default: the likeliest]",
    ),
    options.metric,
    click.option("--position", type=int, help="Where logits or a direction are read.  [default: the last]"),
    direction("Trace this vector"),
    click.option("--head", metavar="L.H", help="Trace this head's attention score, from --query to --key."),
    click.option("--query", type=int, help="The position that looks."),
    click.option("--key", type=int, help="The position that is looked at."),
    click.option("--versus", type=int, help="Subtract the score of the key at this position."),
)


def read_vector(path: Path) -> Any:
    if path.suffix.lower() in (".pt", ".pth", ".npz"):  # archives, of which numpy would read the names
        raise ValueError(f"{path} is an archive: give one vector or rows, saved by numpy.save or as JSON")
    try:
        return (
            json.loads(path.read_bytes())
            if path.suffix.lower() == ".json"
            else np.load(path, mmap_mode="r", allow_pickle=False)
        )
    except (OSError, ValueError, EOFError) as error:
        raise ValueError(
            f"{path} holds no direction ({error}): give one vector or rows, saved by numpy.save or as JSON"
        ) from error


def take_direction(given: dict[str, Any]) -> Direction | None:
    """Takes the `direction` options out of `given`."""
    path, layer = given.pop("direction"), given.pop("layer")
    if (path is None) != (layer is None):
        raise click.UsageError("--direction and --layer go together: give both")
    return path and Direction(read_vector(path), layer)


def take_target(given: dict[str, Any]) -> dict[str, Any]:
    """Takes the `target` options out of `given`, and returns them as a tracer takes them."""
    tokens = given.pop("target")
    vector = take_direction(given)
    score = score_if_given(*(given.pop(name) for name in ("head", "query", "key", "versus")))
    if sum(map(bool, (tokens, vector, score))) > 1:
        raise click.UsageError("give only one of --target, --direction and --head")
    return {
        "target": vector or score or options.tokens_of(tokens),
        "against": options.tokens_of(given.pop("against")),
        "position": given.pop("position"),
        "metric": given.pop("metric"),
    }


def _token_ids(text: str) -> list[int]:
    try:
        return [int(token) for token in re.split(r"[,\s]+", text.strip().strip("[]").strip())]
    except ValueError:
        raise click.UsageError(f"--token-ids is {text!r}: give whole numbers, such as 464,3797") from None


def take_chat(given: dict[str, Any]) -> dict[str, Any]:
    """Takes the chat's options out of `given`, but for the template's own, which go with the model."""
    chat, system, prefill = (given.pop(name) for name in ("chat", "system", "prefill"))
    is_chat = chat or any(value is not None for value in (system, prefill, given["chat_template_kwargs"]))
    return {"chat": is_chat, "system": system, "prefill": prefill}


def take_prompt(given: dict[str, Any]) -> dict[str, Any]:
    """Takes the `prompt` options out of `given`, and returns them as a tracer takes them."""
    text, path, token_ids = sources = [given.pop(name) for name in PROMPT_SOURCES]
    if sum(source is not None for source in sources) != 1:
        raise click.UsageError("give one of a PROMPT, --prompt-file and --token-ids")
    chatting = take_chat(given)
    if chatting["chat"] and token_ids is not None:
        raise click.UsageError("--token-ids are traced as they are: leave out the chat's options")
    if path is not None:
        from attribution.inputs.prompt_files import read_prompt  # which imports pydantic

        text = read_prompt(path)

    def as_prompt(text: str) -> Any:
        limits.check_prompt_length(len(text))
        return targets.chat(text, chatting["system"], chatting["prefill"]) if chatting["chat"] else text

    twin = given.pop("counterfactual")
    return {
        "prompt": as_prompt(text) if token_ids is None else _token_ids(token_ids),
        "counterfactual": None if twin is None else as_prompt(twin),
    }
