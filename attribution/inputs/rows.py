"""The target of one row of a file of prompts: its own, or the one that all rows share."""

from collections.abc import Iterator, Mapping
from typing import Any

from attribution.inputs import limits
from attribution.inputs.arguments import listed
from attribution.inputs.prompt_files import Entry
from attribution.inputs.targets import Against, Target, has_own_position
from graphs.schema.metrics import Measure


def shared_target(
    target: Target, against: Against, position: int | None, metric: Measure | None
) -> dict[str, Any]:
    """The arguments that every row needs, and so cannot be generators."""
    given = {"target": target, "against": against, "position": position, "metric": metric}
    return {
        name: listed(value, "targets", limits.TARGETS) if isinstance(value, Iterator) else value
        for name, value in given.items()
    }


def target_of(entry: Entry, shared: Mapping[str, Any]) -> dict[str, Any]:
    """The row's `target`, `against`, `position` and `metric`. Its own target takes the shared one's place."""
    row_target = entry.target.get("target")
    unsuited = [] if row_target is None else ["against"]
    if has_own_position(row_target):
        unsuited += ["position", "metric"]
    if callable(row_target):
        unsuited += ["metric"]
    return {**shared, **dict.fromkeys(unsuited), **entry.target}
