"""The ways to say what to steer. Nothing here imports torch."""

import math
import re
from dataclasses import dataclass
from typing import Any, get_args

from attribution.inputs.targets import Direction
from graphs.schema.names import Extent
from graphs.schema.sweeps import Mode, Side

_SPAN = re.compile(r"(-?\d+)?:(-?\d+)?|(-?\d+)", re.ASCII)
# A token's text in a name may have any of the marks that stand around the name.
_EDIT = re.compile(r"^(?:([^/:]*)/)?(.*@[^=@]*|[^=]*)(=?)(.*)$", re.DOTALL)


@dataclass(frozen=True)
class Edit:
    """What a sweep does at scale 0. At scale `s` it does `1 - s` times that, and so at 1 nothing.

    `node` is a component at a position or a span, such as `L5:f732@6` or `L5:f732@3:7`; or a head, such as
    `5.5` or `5.5@14`, whose output is then scaled. The default removes it. `side` and `heads` take the place
    of the sweep's. The mode `twin` gives a component the value that it has in the graph's counterfactual. For
    a head that is its query, its key or its value if the side says so, and otherwise its output.
    `node` may be a `Direction`. Its component is the residual's projection on it, `at` some positions.
    """

    node: str | Direction
    mode: Mode = "scale"
    value: float = 0.0
    side: Side | None = None
    heads: str | tuple[str, ...] | list[str] | None = None
    at: int | str | None = None  # for a `Direction`: a position, or a span such as "3:7". By default all

    def __post_init__(self) -> None:
        if self.mode not in get_args(Mode):
            raise ValueError(f"the mode is {self.mode!r}: choose one of {', '.join(get_args(Mode))}")
        if not isinstance(self.node, str | Direction):
            raise ValueError(
                f"a {type(self.node).__name__} cannot be edited: give a name, or Direction(vector, layer)"
            )
        if self.at is not None and isinstance(self.node, str):
            raise ValueError(f"a name has its own position, as in L5:f732@6: leave at out for {self.node}")
        if not math.isfinite(self.value):
            raise ValueError(f"the value for {self.node} is {self.value}: give a finite number")
        object.__setattr__(self, "value", float(self.value))  # a tensor could not be saved with the sweep


def parse_edit(text: str, mode: Mode) -> Edit | str:
    """Reads an edit that is written as `[SIDE/]NAME[=VALUE]`, where the value may be `twin`; or `auto`."""
    side: Any
    side, name, equals, value = _EDIT.findall(text.strip())[0]
    if value == "twin" and mode != "add":
        return Edit(name, "twin", side=side or None)
    try:
        number = float(value) if equals or mode != "scale" else 0.0
    except ValueError:
        raise ValueError(f"{text!r} has no value: write it like L5:f732@6=8.5") from None
    return text if text == "auto" else Edit(name, mode, number, side or None)


@dataclass(frozen=True)
class Span:
    """Absolute positions. One with no end goes on through generated tokens."""

    start: int
    stop: int | None

    def __str__(self) -> str:
        return str(self.start) if self.stop == self.start + 1 else f"{self.start}:{self.stop or ''}"

    def among(self, positions: range) -> range:
        return range(max(self.start, positions.start), min(self.stop or positions.stop, positions.stop))

    def overlaps(self, other: "Span") -> bool:
        return self.start < (other.stop or math.inf) and other.start < (self.stop or math.inf)


def parse_span(text: str, extent: Extent, name: str, first: int) -> Span:
    """Reads a span as a Python slice of the prompt, which by default starts at `first`."""
    if (match := _SPAN.fullmatch(text)) is None:
        raise ValueError(
            f"{name!r} has no position or span in numbers: end it in one like @6, @-1, @3:7 or @3:"
        )
    start, stop, only = match.groups()
    if only is not None:
        return Span(position := extent.position(int(only)), position + 1)
    end = None if stop is None else int(stop)
    if end is not None and end != extent.n_positions:
        end = extent.position(end)
    span = Span(first if start is None else extent.position(int(start)), end)
    if span.stop is not None and span.stop <= span.start:
        raise ValueError(f"the span of {name} is empty: as in Python, its end is not part of it")
    return span
