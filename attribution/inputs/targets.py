"""The ways to say what a graph should explain. Nothing here imports torch."""

import ast
import json
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

from graphs.schema.names import is_node_name

Token = str | int
Reading = Literal["decoder", "encoder", "effect"]
Estimate = Literal["integrated", "gradient"]


@dataclass(frozen=True)
class AttentionScore:
    """One head's score, before any soft cap, and less that of the key at `versus` if there is one."""

    head: str
    query: int
    key: int
    versus: int | None = None


@dataclass(frozen=True, eq=False)
class Direction:
    """A direction of the residual `x_layer`, or with several rows a subspace: a tensor, an array or a list.

    As a target it is `vector . x_layer`. Elsewhere it is a component: the projection of `x_layer` onto it.
    """

    vector: Any
    layer: int


@dataclass(frozen=True)
class BareNumber:
    """Digits in a table's column of answers, which could be a token's id or its text."""

    text: str

    @property
    def id(self) -> int:
        return int(self.text)


Target = (
    Token | Iterable[Token] | Mapping[Any, float] | Callable[[Any], Any] | AttentionScore | Direction | None
)
Against = Token | Iterable[Token] | None


def score_if_given(
    head: str | None, query: int | None, key: int | None, versus: int | None
) -> AttentionScore | None:
    if head is not None and query is not None and key is not None:
        return AttentionScore(head, query, key, versus)
    if (head, query, key, versus) != (None,) * 4:
        raise ValueError("a score to trace needs a head, a query and a key: give all three")
    return None


def parsed(text: str) -> Any:
    """The value that a cell or an option spells, as JSON or as pandas writes it, or else the text itself."""
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return parse(text)
    return text


def tokens_in(text: str) -> Any:
    """A list of tokens or a table of weights, if the text spells one. `33` and `[` are tokens themselves."""
    return parsed(text) if re.match(r"""[\[{]\s*["'\d]""", text) else text


def chat(text: str, system: str | None, prefill: str | None) -> list[dict[str, str]]:
    turns = {"system": system, "user": text, "assistant": prefill}
    return [{"role": role, "content": content} for role, content in turns.items() if content is not None]


def has_own_position(target: object) -> bool:
    """Whether a target says where it is read, as a score and a component do."""
    is_component = isinstance(target, str) and is_node_name(target) and "@" in target
    return is_component or isinstance(target, AttentionScore)
