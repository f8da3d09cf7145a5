"""The ways to say what a graph should explain. Nothing here imports torch."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

Token = str | int
Reading = Literal["decoder", "encoder", "effect"]


@dataclass(frozen=True)
class AttentionScore:
    """One head's score, before any soft cap, and less that of the key at `versus` if there is one."""

    head: str
    query: int
    key: int
    versus: int | None = None


@dataclass(frozen=True, eq=False)
class Direction:
    """`vector . x_layer`, at the trace's position. The vector is a tensor, an array or a list."""

    vector: Any
    layer: int


Target = Token | Iterable[Token] | Mapping[Any, float] | AttentionScore | Direction | None


def score_if_given(
    head: str | None, query: int | None, key: int | None, versus: int | None
) -> AttentionScore | None:
    if head is not None and query is not None and key is not None:
        return AttentionScore(head, query, key, versus)
    if (head, query, key, versus) != (None,) * 4:
        raise ValueError("a score to trace needs a head, a query and a key: give all three")
    return None


def chat(text: str, system: str | None, prefill: str | None) -> list[dict[str, str]]:
    turns = {"system": system, "user": text, "assistant": prefill}
    return [{"role": role, "content": content} for role, content in turns.items() if content is not None]
