"""A task's rows as checked prompts, split into those that choose a circuit and those that judge it."""

import hashlib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from attribution.analysis.tasks.places import LAST, automatic_roles, named_roles, places_of
from attribution.engine.objective import Measurement, OfLogits
from attribution.inputs.prompt_files import Entry
from attribution.inputs.targets import AttentionScore, Direction
from attribution.models.model import Model
from attribution.tracing.answers import read_answers
from attribution.tracing.metrics import Branch, branches, is_long_answer, with_fed
from attribution.tracing.twins import twin_ids
from graphs.schema.tasks import TaskResult, TaskRow


@dataclass(frozen=True, eq=False)
class Case:
    number: int  # among the task's rows
    line: int
    tokens: list[int]  # up to the last position where the metric is read
    twin: list[int]  # empty in a task with no twins
    metric: Measurement
    places: tuple[str, ...]
    asked: Mapping[str, Any]  # the `target`, `against` and `metric` that gave that
    names_roles: bool  # or else its roles are automatic
    held_out: bool = False
    rival: "Case | None" = None  # the rest of its metric, if that is read on another answer's tokens

    @property
    def length(self) -> int:
        """Of the prompt, without the tokens of its answer that are fed."""
        return len(self.tokens) + 1 - self.metric.metric.span

    @property
    def branches(self) -> list["Case"]:
        """The sequences that are run for it. Their metrics, and so all their effects, add up."""
        return [self] if self.rival is None else [self, self.rival]

    @property
    def shape(self) -> tuple[int, ...]:
        """Cases of one shape run in one batch."""
        return *(len(branch.tokens) for branch in self.branches), self.length

    @property
    def settings(self) -> tuple[object, ...]:
        """All that the task's result depends on."""
        return self.number, self.stored()

    def stored(self) -> TaskRow:
        rival = self.rival.stored() if self.rival else None
        metric = self.metric.metric
        return TaskRow(self.line, self.tokens, self.twin, metric, list(self.places), self.held_out, rival)

    def without_twin(self) -> "Case":
        return replace(self, twin=[], rival=self.rival and self.rival.without_twin())


def stored_rows(task: TaskResult, function: OfLogits | None) -> "Rows":
    """The rows of a finished task. `function` is the one that its example was traced with, if any."""
    if not task.rows:
        raise ValueError("this task's file is from a release that kept no prompts: run the task again")
    signatures = {row.metric.signature for row in task.rows}
    if signatures != {""} and (function is None or len(signatures) > 1):
        raise ValueError(
            "the task's metric is a Python function, which no file can hold: use the task that Tracer.task "
            "returns, with one function for all rows"
        )

    def case(number: int, row: TaskRow) -> Case:
        rival = case(number, row.rival) if row.rival else None
        metric = Measurement(row.metric, function if row.metric.signature else None)
        places = tuple(row.places)
        return Case(number, row.line, row.token_ids, row.twin, metric, places, {}, True, row.held_out, rival)

    return Rows(len(task.rows), task.unit, [case(*row) for row in enumerate(task.rows)], {}, [])


@dataclass
class Rows:
    """What became of a task's rows."""

    count: int
    unit: str  # what their numbers count, such as `line`
    cases: list[Case]
    skipped: dict[int, str]  # by line, why a row cannot be used
    notes: list[str]  # on how the rows were read
    min_usable: float = 0.0  # the share of them that has to be left

    @property
    def chosen(self) -> list[Case]:
        return [case for case in self.cases if not case.held_out]

    @property
    def held_out(self) -> list[Case]:
        return [case for case in self.cases if case.held_out]

    def check_enough(self) -> None:
        """The rows that are left are no fair sample of the others, so a remnant gives no result."""
        if self.cases and self.count - len(self.skipped) >= self.min_usable * self.count:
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


def read_rows(
    model: Model, entries: Sequence[Entry], shared: dict[str, Any], min_usable: float = 0.0
) -> Rows:
    """A task measures one thing, so a row whose baseline or metric is unlike most rows' is passed over."""
    if not (isinstance(min_usable, int | float) and 0 <= min_usable <= 1):
        raise ValueError(f"min_usable is {min_usable!r}: give a share of the rows, from 0 to 1")
    entries, notes = read_answers(model, entries, shared)
    rows = Rows(len(entries), entries[0].unit if entries else "line", [], {}, notes, min_usable)
    whole = [entry for entry in entries if entry.problem is None]
    has_twins = 2 * sum(entry.twin is not None for entry in whole) >= len(whole)
    if any(is_long_answer(model, entry.target[side]) for entry in whole for side in ("target", "against")):
        entries = list(map(_by_log_probability, entries))
        notes.append("some answers have several tokens, so each answer counts by its summed log-probability")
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
        metrics = [branch.metric.metric for branch in case.branches]
        weights = tuple(frozenset(zip(metric.tokens, metric.weights, strict=True)) for metric in metrics)
        content = tuple(case.tokens), tuple(case.twin), weights, metrics[0].signature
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


def _by_log_probability(entry: Entry) -> Entry:
    if callable(entry.target["target"]) or entry.target["metric"] is not None:
        return entry
    return replace(entry, target=entry.target | {"metric": "log-probability"})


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
    first, *other = branches(model, asked["target"], asked["against"], asked["metric"])
    tokens = tokens[:length]
    twin = twin[:length]
    if not entry.roles:
        first_tokens = next(iter(first.metric.parts.values())).metric
        roles = automatic_roles(tokens, twin, first_tokens, extent.first_position)
    places = places_of(length, {at: role for at, role in roles.items() if at < length}, extent.first_position)

    def case(branch: Branch, rival: Case | None) -> Case:
        return Case(
            number,
            entry.line,
            with_fed(model, tokens, branch),
            twin and twin + branch.fed,
            branch.metric,
            places + tuple(f"{LAST}+{i + 1}" for i in range(len(branch.fed))),
            asked,
            bool(entry.roles),
            rival=rival,
        )

    return case(first, case(other[0], None) if other else None)


def split(cases: Sequence[Case], held_out: float, seed: int) -> list[Case]:
    """Holds out that share of the distinct prompts, whatever order the rows are in.

    Two prompts that are each other's twins have the same effects, and so count as one.
    """
    own = {case: tuple(case.tokens[: case.length]) for case in cases}
    pairs = {(own[case], tuple(case.twin[: case.length])) for case in cases}
    mirrored = {prompt: min(prompt, twin) for prompt, twin in sorted(pairs) if (twin, prompt) in pairs}
    prompts = {case.number: list(mirrored.get(own[case], own[case])) for case in cases}
    draws = {row: hashlib.sha256(repr((seed, tokens)).encode()).digest() for row, tokens in prompts.items()}
    distinct = sorted(set(draws.values()))
    if held_out and len(distinct) < 2:
        raise ValueError(
            "the task has one prompt or one pair, and faithfulness is measured on others: give two or more"
        )
    count = min(max(round(held_out * len(distinct)), bool(held_out)), len(distinct) - 1)
    judging = set(distinct[:count])
    return [replace(case, held_out=draws[case.number] in judging) for case in cases]
