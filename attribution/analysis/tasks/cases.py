"""A task's rows as checked prompts, split into those that choose a circuit and those that judge it."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from attribution.analysis.tasks.places import automatic_roles, named_roles, places_of
from attribution.engine.objective import Measurement
from attribution.inputs.prompt_files import Entry
from attribution.inputs.rows import target_of
from attribution.inputs.targets import AttentionScore, Direction
from attribution.models.model import Model
from attribution.tracing.metrics import make_metric
from attribution.tracing.twins import twin_ids


@dataclass(frozen=True, eq=False)
class Case:
    number: int  # among the task's rows
    line: int
    tokens: list[int]  # up to the position where the metric is read
    twin: list[int]  # empty in a task with no twins
    metric: Measurement
    places: tuple[str, ...]
    asked: Mapping[str, Any]  # the `target`, `against` and `metric` that gave that
    names_roles: bool  # or else its roles are automatic
    held_out: bool = False


def read_cases(
    model: Model, entries: Sequence[Entry], shared: Mapping[str, Any]
) -> tuple[list[Case], dict[int, str]]:
    """The rows that can be used, and by line why the others cannot. Most rows decide if there are twins."""
    whole = [entry for entry in entries if entry.problem is None]
    has_twins = 2 * sum(entry.twin is not None for entry in whole) >= len(whole)
    cases = []
    skipped = {}
    for number, entry in enumerate(entries):
        try:
            cases.append(_case(model, number, entry, target_of(entry, shared), has_twins))
        except ValueError as error:
            skipped[entry.line] = str(error)
    return cases, skipped


def _case(model: Model, number: int, entry: Entry, asked: dict[str, Any], has_twins: bool) -> Case:
    if entry.problem is not None:
        raise ValueError(entry.problem)
    if has_twins != (entry.twin is not None):
        this_row, most_rows = ("no", "one") if has_twins else ("a", "none")
        raise ValueError(
            f"it has {this_row} counterfactual, and most rows have {most_rows}: give one in every row, "
            "or in none"
        )
    if asked["target"] is None or isinstance(asked["target"], AttentionScore | Direction):
        raise ValueError("it has no tokens to measure: give a target, with any against, or weights")
    tokens = model.prompt_ids(entry.prompt)
    twin = [] if entry.twin is None else twin_ids(model, tokens, entry.twin)
    roles = named_roles(list(map(model.spelling, tokens)), entry.roles)
    position = asked.pop("position")
    length = 1 + model.extent(len(tokens)).position(-1 if position is None else position)
    if length == 1 or tokens[:length] == twin[:length]:
        raise ValueError(
            f"nothing before position {length} can differ from its baseline: give a later position"
        )
    metric = make_metric(model, asked["target"], asked["against"], asked["metric"])
    tokens = tokens[:length]
    twin = twin[:length]
    if not entry.roles:
        roles = automatic_roles(tokens, twin, metric.metric)
    roles = {at: role for at, role in roles.items() if at < length}
    return Case(number, entry.line, tokens, twin, metric, places_of(length, roles), asked, bool(entry.roles))


def split(cases: Sequence[Case], held_out: float, seed: int) -> list[Case]:
    """Holds out that share of the distinct prompts, whatever order the rows are in.

    Two prompts that are each other's twins have the same effects, and so count as one.
    """
    pairs = {(tuple(case.tokens), tuple(case.twin)) for case in cases}
    mirrored = {prompt: min(prompt, twin) for prompt, twin in sorted(pairs) if (twin, prompt) in pairs}
    prompts = {case.number: list(mirrored.get(tuple(case.tokens), case.tokens)) for case in cases}
    draws = {row: hashlib.sha256(repr((seed, tokens)).encode()).digest() for row, tokens in prompts.items()}
    distinct = sorted(set(draws.values()))
    if held_out and len(distinct) < 2:
        raise ValueError(
            "the task has one prompt or one pair, and faithfulness is measured on others: give two or more"
        )
    count = min(max(round(held_out * len(distinct)), bool(held_out)), len(distinct) - 1)
    judging = set(distinct[:count])
    return [replace(case, held_out=draws[case.number] in judging) for case in cases]


def digest(cases: Iterable[Case], settings: object) -> str:
    """A hash that is equal for two tasks with the same result."""
    hashed = hashlib.sha256(repr(settings).encode())
    for case in cases:
        row = case.number, case.line, case.tokens, case.twin, case.metric.metric, case.places, case.held_out
        hashed.update(repr(row).encode())
    return hashed.hexdigest()[:32]
