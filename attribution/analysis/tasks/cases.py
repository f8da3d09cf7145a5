"""A task's rows as checked prompts, split into those that choose a circuit and those that judge it."""

import hashlib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from attribution.analysis.tasks.places import automatic_roles, named_roles, places_of
from attribution.engine.objective import Measurement
from attribution.inputs.prompt_files import Entry
from attribution.inputs.targets import AttentionScore, Direction
from attribution.models.model import Model
from attribution.tracing.answers import read_answers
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

    @property
    def settings(self) -> tuple[object, ...]:
        """All that the task's result depends on."""
        return self.number, self.line, self.tokens, self.twin, self.metric.metric, self.places, self.held_out


@dataclass
class Rows:
    """What became of a task's rows."""

    count: int
    unit: str  # what their numbers count, such as `line`
    cases: list[Case]
    skipped: dict[int, str]  # by line, why a row cannot be used
    notes: list[str]  # on how the rows were read

    def check_enough(self, min_usable: float) -> None:
        """The rows that are left are no fair sample of the others, so a remnant gives no result."""
        if self.cases and self.count - len(self.skipped) >= min_usable * self.count:
            return
        if not self.skipped:
            raise ValueError("there are no prompts: give two or more")
        line, why = min(self.skipped.items())
        remedy = ". To study what is left all the same, lower --min-usable" if self.cases else ""
        raise ValueError(
            f"{len(self.skipped):,} of the {self.count:,} rows cannot be used. On {self.unit} {line}: {why}"
            + "".join(f". Note that {note}" for note in self.notes)
            + remedy
        )


def read_rows(model: Model, entries: Sequence[Entry], shared: dict[str, Any]) -> Rows:
    """A task measures one thing, so a row whose baseline or metric is unlike most rows' is passed over."""
    entries, notes = read_answers(model, entries, shared)
    rows = Rows(len(entries), entries[0].unit if entries else "line", [], {}, notes)
    whole = [entry for entry in entries if entry.problem is None]
    has_twins = 2 * sum(entry.twin is not None for entry in whole) >= len(whole)
    cases = []
    for number, entry in enumerate(entries):
        try:
            cases.append(_case(model, number, entry, has_twins))
        except ValueError as error:
            rows.skipped[entry.line] = str(error)
    kinds = Counter(filter(None, map(_kind_of_metric, cases)))
    usual = max(kinds, key=kinds.__getitem__, default=None)
    first_lines: dict[object, int] = {}
    repeats = []
    for case in cases:
        metric = case.metric.metric
        weights = frozenset(zip(metric.tokens, metric.weights, strict=True))
        content = tuple(case.tokens), tuple(case.twin), weights, metric.signature
        if (kind := _kind_of_metric(case)) not in (usual, None):
            rows.skipped[case.line] = (
                f"it measures {kind}, and other rows {usual}: give the same columns in every row"
            )
        elif content in first_lines:
            repeats.append(f"{rows.unit} {case.line} is {rows.unit} {first_lines[content]} again")
        else:
            first_lines[content] = case.line
            rows.cases.append(case)
    if repeats:
        notes.append(f"{len(repeats):,} rows are repeats, and each prompt counts once: {repeats[0]}")
    return rows


def _kind_of_metric(case: Case) -> str | None:
    """In words. Nothing is known of a function."""
    if case.metric.function is not None:
        return None
    metric = case.metric.metric
    return f"a {metric.measure} {'against other tokens' if min(metric.weights) < 0 else 'with no against'}"


def _case(model: Model, number: int, entry: Entry, has_twins: bool) -> Case:
    asked = dict(entry.target)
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
    extent = model.extent(tokens)
    roles = named_roles(list(map(model.spelling, tokens)), entry.roles, extent.first_position)
    position = asked.pop("position")
    length = 1 + extent.position(-1 if position is None else position)
    if length == extent.first_position or tokens[:length] == twin[:length]:
        raise ValueError(
            f"nothing before position {length} can differ from its baseline: give a later position"
        )
    metric = make_metric(model, asked["target"], asked["against"], asked["metric"])
    tokens = tokens[:length]
    twin = twin[:length]
    if not entry.roles:
        roles = automatic_roles(tokens, twin, metric.metric, extent.first_position)
    roles = {at: role for at, role in roles.items() if at < length}
    return Case(
        number,
        entry.line,
        tokens,
        twin,
        metric,
        places_of(length, roles, extent.first_position),
        asked,
        bool(entry.roles),
    )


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
