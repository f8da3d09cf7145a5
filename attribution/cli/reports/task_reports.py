"""A task's results as text for a person."""

import shlex
from collections import defaultdict
from collections.abc import Container, Sequence
from pathlib import Path

from attribution.analysis.heads.results import PAIRS_A_LOOK
from attribution.cli.output import heading, say, table, titled
from attribution.cli.reports.graph_reports import estimated
from graphs import Patching, Task
from graphs.schema.kinds import LEARNED, Kind
from graphs.schema.tasks import (
    METRIC,
    LeadingHead,
    MeanEdge,
    MeanEffect,
    MeanHeadEffect,
    RecurringTerms,
)
from graphs.schema.tokens import quote
from graphs.wording.labels import described
from graphs.wording.numbers import share_with_error, signed, with_error
from graphs.wording.terms import recurring_lead, recurring_note, recurring_side

_HEADS = 10
_OTHERS = 5  # MLPs, and rows that were passed over
_FEATURES = 10
_WRITERS = 3
_PAIRS = 3
_MEMBERS = 30
_POOR = 0.5  # an estimate is marked if patching differs from it by this share of the larger
_VISIBLE = 0.05  # of the largest effect


def _twins(task: Task) -> str:
    return "the twins" if task.baseline == "twin" else "the task's mean"


def verdict(task: Task) -> None:
    metric = task.metric
    steps = task.steps and f"up to {task.steps}"
    how = estimated(steps, task.embedding_effect, task.change if task.baseline == "twin" else None)
    say(
        f"The model does the task on {metric.right:,} of {metric.prompts:,} prompts, where {metric.rule}.",
        "bold",
    )
    say(f"Metric        {signed(metric.prompt)} on the prompts, and {signed(metric.twin)} on {_twins(task)}")
    text = "".join(task.example.tokens[task.example.provenance.first_position :])
    say(f"Example       {task.unit} {task.example_line} is {quote(text[-200:])}")
    say(f"              and its metric is {metric.description}")
    if metric.likeliest is not None:
        say(f"Top token     a target is the likeliest token on {metric.likeliest:,} prompts")
    say(f"Split         {task.chosen_on:,} prompts rank the heads, and {task.held_out:,} others judge them")
    say(f"Effects       are against {_twins(task)}, {how}")
    row_problems(task)


def row_problems(task: Task | Patching) -> None:
    for line, problem in list(task.skipped.items())[:_OTHERS]:
        say(f"Passed over   {task.unit} {line}: {problem}")
    if len(task.skipped) > _OTHERS:
        say(f"              and {len(task.skipped) - _OTHERS:,} more rows, which --json lists")
    for message in task.warnings:
        say(f"Warning       {message}")


def summary(task: Task) -> None:
    verdict(task)
    heading(
        "The leading heads, by the size of their patched effect"
        if task.accounts
        else "Heads, by the size of their mean effect"
    )
    heads(task, listed := max(_HEADS, len(task.accounts)))
    if task.mlps:
        mlps = (f"{row.label} {with_error(row.effect, row.standard_error)}" for row in task.mlps[:_OTHERS])
        say(f"MLPs: {', '.join(mlps)}")
    if task.features:
        heading("Features, by the size of their mean effect")
        _features(task.features)
        errors = (
            f"{f'L{row.unit.layer}' if row.unit.node.kind == Kind.ERROR else row.name} {signed(row.effect)}"
            for row in task.errors
        )
        say(f"In no feature, by layer: {', '.join(errors)}")
    places(task, {row.place for row in task.heads[:listed]})
    faithfulness(task)


def places(task: Task, names: Container[str]) -> None:
    heading("Places: the positions that are matched from prompt to prompt, with their commonest tokens")
    rows = [
        (place.label, f"{place.prompts:,}", place.meaning) for place in task.places if place.name in names
    ]
    table(["place", ">prompts", "meaning"], rows)


def _places_in(leader: LeadingHead) -> list[str]:
    writers = [writer.place for route in leader.routes for writer in route.writers[:1]]
    return [leader.query, leader.key, *writers]


def heads(task: Task, top: int) -> None:
    labels = {place.name: place.label for place in task.places}
    least = _VISIBLE * max(abs(row.effect) for row in task.heads)

    def is_poor(row: MeanHeadEffect) -> bool:
        real = row.effect if row.patched is None else row.patched
        return abs(real - row.effect) > max(least, _POOR * max(abs(real), abs(row.effect)))

    def patched(row: MeanHeadEffect) -> str:
        return (
            ""
            if row.patched is None
            else with_error(row.patched, row.patched_standard_error) + (" !" if is_poor(row) else "  ")
        )

    shown = task.heads[:top]
    table(
        ["head", ">effect", ">spread", ">same sign", ">patched  ", "mostly at", "on test text"],
        [
            (
                row.head,
                with_error(row.effect, row.standard_error),
                f"{row.spread:.3f}",
                f"{row.agreement:.0%}",
                patched(row),
                labels[row.place],
                ", ".join(row.roles),
            )
            for row in shown
        ],
    )
    if any(row.standard_error is not None for row in shown):
        say("+- is a standard error, and the spread a standard deviation, over the prompts.")
    if task.accounts:
        say(
            f'"Patched" is the real fall in the metric when that head\'s output alone is from {_twins(task)}.'
        )
    if any(map(is_poor, shown)):
        why = "Other heads make up for it, or the estimate is poor" if task.steps else "The estimate is poor"
        say(f"! marks a head where that is far from the estimate. {why}.")
    if len(shown) < len(task.heads):
        say(f"These are {len(shown)} of {len(task.heads):,} heads. `qktrace heads --top` lists more.")


def _features(ranked: Sequence[MeanEffect]) -> None:
    """A token feature is the same in every layer, so it gets one row, for the layer of its largest effect."""
    by_feature = defaultdict(list)
    for row in ranked:
        node = row.unit.node
        by_feature[node.unit if node.kind in LEARNED else node.in_layer].append(row)
    table(
        ["feature", ">effect", ">spread", "smaller in"],
        [
            (
                f"{row.name} {row.label}",
                with_error(row.effect, row.standard_error),
                f"{row.spread:.3f}",
                " ".join(f"L{other.unit.layer}" for other in others),
            )
            for row, *others in list(by_feature.values())[:_FEATURES]
        ],
    )


def faithfulness(task: Task) -> None:
    if task.faithfulness or task.feature_faithfulness or task.circuits:
        heading(f"Faithfulness on {task.held_out:,} held-out prompts")
        say(f"What is not kept is from {_twins(task)}. 1 is the whole behaviour, and +- a standard error.")
    if task.faithfulness:
        table(
            [">top heads", ">faithfulness", ">random heads"],
            [(p.heads, *_shares(p, "value", "random")) for p in task.faithfulness],
        )
    if task.feature_faithfulness:
        say()
        table(
            [">top features", ">with the errors kept", ">random", ">alone", ">random"],
            [
                (f"{p.features:,}", *_shares(p, "value", "random", "alone", "random_alone"))
                for p in task.feature_faithfulness
            ],
        )
    if task.edge_faithfulness:
        _edge_curve(task)
    if task.all_features is not None:
        every = share_with_error(task.all_features, task.all_features_error)
        say(f"All features  {every} alone, with those that only the held-out prompts have")
    for circuit in task.circuits:
        alone = share_with_error(circuit.alone, circuit.alone_error)
        alone = "" if circuit.alone is None else f" with the errors kept, and {alone} alone"
        n = len(circuit.members)
        names = f"these {n:,}: {' '.join(circuit.members[:_MEMBERS])}{' ...' * (n > _MEMBERS)}"
        say(f"Kept          {share_with_error(circuit.value, circuit.error)}{alone}, with {names}")


def _shares(point: object, *names: str) -> list[str]:
    errors = ("error" if name == "value" else f"{name}_error" for name in names)
    return [
        share_with_error(getattr(point, name), getattr(point, error))
        for name, error in zip(names, errors, strict=True)
    ]


def _edge_curve(task: Task) -> None:
    titles = {"value": ">refined", "unrefined": ">by gradients", "random": ">random edges"}
    if not (task.edge_ranking and task.edge_ranking.is_refined):
        del titles["value"]
    total = task.edge_faithfulness[-1].edges
    rows = [(f"{p.edges:,}", f"{p.edges / total:.1%}", *_shares(p, *titles)) for p in task.edge_faithfulness]
    areas = (f"{task.edge_areas[name]:.3f}" if task.edge_areas else "-" for name in titles)
    say()
    table([">top edges", ">of all", *titles.values()], [*rows, ("area", "", *areas)])
    say("The area is between the curve and 1, so less is better. `qktrace edges` lists and draws the edges.")


def explanation(task: Task, shown: Sequence[LeadingHead], path: Path) -> None:
    verdict(task)
    roles = {row.head: f" ({', '.join(row.roles)})" if row.roles else "" for row in task.heads}
    if shown:
        places(task, {place for leader in shown for place in _places_in(leader)})
        heading("In short")
    for leader in shown:
        say(
            f"Head {leader.head}{roles[leader.head]} has the effect {leader.effect:+.2f} "
            f"(patched alone, {leader.patched:+.2f})."
        )
        for sentence in leader.in_short:
            say(f"  {sentence}")
    if shown:
        say()
        say("How to read   A role in brackets is what a head does on test text, which it need not do here.")
        say('              "Query", "key" and "value" split the effect by the input whose change gives it.')
        say("              A writer's figure is summed over all places, and the one named has most of it.")
        say('              "Why" lists QK pairs, with the share of prompts that have each and its mean term.')
    for leader in shown:
        _leading_head(task, leader)
    faithfulness(task)
    name = shlex.quote(str(path))
    heading("Go on from here")
    say(f"qktrace heads {name} --plot heads.png")
    for leader in shown[:1]:
        say(f"qktrace qk {name} --head {leader.head}")
        say(f"qktrace edges {name}")
    say(f"qktrace view {name}")


def _leading_head(task: Task, leader: LeadingHead) -> None:
    labels = {place.name: place.label for place in task.places}
    heading(f"Head {leader.head}, from {labels[leader.query]}")
    for i, look in enumerate(
        look for j, look in enumerate(leader.looks) if j < _PAIRS or look.key == leader.key
    ):
        figures = f"{look.attention:.2f} (baseline {look.twin_attention:.2f}), effect {look.effect:+.2f}"
        titled("" if i else "looks", f"{figures}  at {labels[look.key]}")
    for route in leader.routes:
        writers = (
            f"{w.label} {w.effect:+.2f} (mostly [{w.place}])"
            for w in route.writers[:_WRITERS]
            if round(w.effect, 2)
        )
        error = "" if route.standard_error is None else f" +- {route.standard_error:.2f}"
        titled(route.side, f"{route.effect:+.2f}{error}  {', '.join(writers)}".rstrip())
    if round(leader.unrouted, 2):
        titled(
            "other",
            f"{leader.unrouted:+.2f}  since the head's mean output is not its output on the mean residuals",
        )
    layer = next(row.layer for row in task.heads if row.head == leader.head)
    for terms in leader.terms if layer else leader.terms[:1]:  # layer 0's two are the same
        titled("why", f"{recurring_lead(leader, terms)}:")
        for pair in terms.pairs[:_PAIRS]:
            note = recurring_note(pair.on_rivals, pair.same_token)
            query = recurring_side(pair.query_label, pair.query_unit)
            sides = f"{query}  x  {recurring_side(pair.key_label, pair.key_unit)}"
            titled("", f"{pair.share:>4.0%} {signed(pair.mean):>7}  {sides}{f'  ({note})' if note else ''}")


def pairs(task: Task, leader: LeadingHead, terms: RecurringTerms, top: int) -> None:
    labels = {place.name: place.label for place in task.places}
    say(f"Head {leader.head}, from {labels[leader.query]} to {labels[leader.key]}")
    say(f"On average over {terms.prompts:,} prompts, {recurring_lead(leader, terms)}")
    say()
    table(
        [">prompts", ">mean term", "query side", "key side", "note"],
        [
            (
                f"{p.share:.0%}",
                signed(p.mean),
                recurring_side(p.query_label, p.query_unit),
                recurring_side(p.key_label, p.key_unit),
                recurring_note(p.on_rivals, p.same_token),
            )
            for p in terms.pairs[:top]
        ],
    )
    say()
    for side, marginals in (("query", terms.queries), ("key", terms.keys)):
        listed = ", ".join(
            f"{recurring_side(part.label, part.unit)} {signed(part.value)}" for part in marginals
        )
        say(f"Most of the lead on the {side} side: {listed or 'the bias'}")
    say(f"A prompt has a pair if that is among its {PAIRS_A_LOOK} largest terms with no error.")
    say("With --query and --key, this command gives all the terms of the example prompt.")


def edges(task: Task, found: Sequence[MeanEdge]) -> None:
    if not found:
        say("No edge of the mean graph matches. It has only the largest, and the others need not be zero.")
        say("Two heads as --source and --target are patched, and `task --edges` ranks every edge.")
        return
    names = {METRIC: "the metric"} | {node.name: described(node.name, node.label, "") for node in task.nodes}
    table(
        ["source", "target", "through", ">mean effect"],
        [
            (
                names[edge.source],
                names[edge.target],
                edge.through,
                with_error(edge.weight, edge.standard_error),
            )
            for edge in found
        ],
    )
    say()
    say("These are edges of the task's mean graph. After the @ is a place, as `explain` lists them.")
