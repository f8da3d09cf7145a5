"""From a task's sums to where each leading head looks, what feeds it, and why it looks there."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from attribution.analysis.tasks.means import Means
from attribution.analysis.tasks.places import SINK
from attribution.analysis.tasks.routes import Leaders
from attribution.analysis.tasks.sums import Key
from attribution.analysis.tasks.task_places import some_tokens
from attribution.engine.components import unit_of
from graphs.schema.kinds import Kind
from graphs.schema.names import Head, NodeName
from graphs.schema.ranking import largest
from graphs.schema.tasks import (
    BasisName,
    LeadingHead,
    MeanLook,
    MeanMarginal,
    MeanWriter,
    RecurringTerm,
    RecurringTerms,
    Route,
)
from graphs.schema.wiring import SIDES
from graphs.wording.labels import OF_TOKENS
from graphs.wording.reasons import over_task, recurring_pair, side_of_pair, task_unit

_LEFT = 0.25  # a key that keeps less of the attention that the twin gives it counts for that much
_LOOKS = 6
_WRITERS = 5
_PAIRS = 15
_MARGINALS = 4


def _looks(means: Means, head: Head, query: str) -> list[MeanLook]:
    """By attention."""
    counts = Counter(place for case in means.chosen if query in case.places for place in set(case.places))
    found = [
        MeanLook(
            place,
            counts[place],
            attention / counts[place],
            of_twin / counts[place],
            effect / means.n,
            means.error("looks", (*head, place), 2),
        )
        for (*looker, place), cells in means.sums["looks"].items()
        for attention, of_twin, effect in [cells.tolist()]
        if Head(*looker) == head and attention + of_twin > 0
    ]
    return sorted(found, key=lambda look: -look.attention)


def main_looks(means: Means, leaders: Leaders) -> dict[Head, tuple[str, str]]:
    """Each head's query, and the key that it takes most of its effect from. Nothing comes from the sink."""

    def weight(look: MeanLook) -> float:
        """Where attention moves, both ends have an effect. The prompt's end is the one that terms explain."""
        is_left = look.attention < _LEFT * look.twin_attention
        return abs(look.effect) * (_LEFT if is_left else 1.0)

    def key_of(head: Head, query: str) -> str:
        looks = [look for look in _looks(means, head, query) if look.key != SINK]
        return max(looks, key=weight).key if looks else query

    return {head: (query, key_of(head, query)) for head, query in leaders.heads.items()}


def leading_heads(means: Means, leaders: Leaders) -> Iterator[LeadingHead]:
    routes = means.sums["routes"]
    places = [place for (place,) in routes]
    for number, (head, (query, key)) in enumerate(main_looks(means, leaders).items()):
        by_side = []
        for row, side in enumerate(SIDES, len(SIDES) * number):
            table = np.stack([by_reader[row] for by_reader in routes.values()], axis=1) / means.n
            totals = table.sum(1)
            writers = [
                MeanWriter(
                    writer.unit,
                    place=places[int(np.abs(table[i]).argmax())],
                    effect=float(totals[i]),
                    standard_error=means.error("routes by writer", (), (row, i)),
                    **means.worded(writer),
                )
                for i in largest(totals, _WRITERS)
                for writer in [means.writers[i]]
                if totals[i]
            ]
            by_side.append(Route(side, float(totals.sum()), writers, means.error("whole routes", (), row)))
        effect = float(means.effect[means.head_numbers[head]])
        looks = _looks(means, head, query)
        bases: tuple[BasisName, ...] = ("features", "writes")
        leader = LeadingHead(
            head=str(head),
            effect=effect,
            patched=means.patched[head],
            query=query,
            key=key,
            looks=[look for i, look in enumerate(looks) if i < _LOOKS or look.key == key],
            routes=by_side,
            unrouted=effect - sum(route.effect for route in by_side),
            terms=[_terms(means, head, basis) for basis in bases if (*head, basis) in means.sums["gaps"]],
            in_short=[],
        )
        yield replace(leader, in_short=over_task(leader, means.places, bool(means.chosen[0].twin), means.n))


def _terms(means: Means, head: Head, basis: BasisName) -> RecurringTerms:
    n, gap, error = means.sums["gaps"][*head, basis].tolist()
    counts = means.sums["counts of pairs"]
    pairs = sorted((pair for pair in counts if pair[:3] == (*head, basis)), key=lambda pair: -counts[pair][1])
    listed = [_term(means, pair, n) for pair in pairs[:_PAIRS]]
    queries, keys = (_marginals(means, (*head, basis, side), n) for side in range(2))
    return RecurringTerms(basis, int(n), gap / n, error / n, listed, queries, keys)


def _marginals(means: Means, side: Key, n_prompts: float) -> list[MeanMarginal]:
    totals = {
        unit_of(key[-1]): float(total) for key, total in means.sums["marginals"].items() if key[:-1] == side
    }
    units = sorted((u for u in totals if totals[u] > 0 and u.kind != Kind.BIAS), key=lambda u: -totals[u])
    return [
        MeanMarginal(unit.unit, value=totals[unit] / n_prompts, **means.worded(unit))
        for unit in units[:_MARGINALS]
    ]


def _term(means: Means, pair: Key, n_prompts: float) -> RecurringTerm:
    count, total, on_rivals, same_token = means.sums["counts of pairs"][pair].tolist()
    units = list(map(unit_of, pair[-2:]))
    avoids = 2 * on_rivals > count
    details = [
        Counter(
            {
                key[-1]: int(n[0])
                for key, n in means.sums["counts of details"].items()
                if key[:-1] == (*pair, side)
            }
        )
        for side in range(2)
    ]
    if avoids:  # what it stands for at the key is not what is avoided
        details[1].clear()
    sides = list(map(means.component, units))
    shown = [_detail(means, *side) for side in zip(units, details, strict=True)]
    query_label, key_label = (side_of_pair(*side)[0] for side in zip(sides, shown, strict=True))
    of_tokens = all(unit.kind in OF_TOKENS for unit in units) and not avoids
    return RecurringTerm(
        query=units[0].unit,
        key=units[1].unit,
        query_label=query_label,
        key_label=key_label,
        share=count / n_prompts,
        mean=total / count,
        on_rivals=avoids,
        same_token=same_token / count if of_tokens else None,
        in_words=recurring_pair(sides, shown, avoids, of_tokens and 2 * same_token > count),
        readable=all(side.is_labelled or side.node.kind == Kind.BIAS for side in sides),
        query_unit=task_unit(sides[0], query_label),
        key_unit=task_unit(sides[1], key_label),
    )


def _detail(means: Means, unit: NodeName, counts: Counter) -> str:
    """What a unit mostly stands for in a pair: some tokens, or the place that a head reads."""
    if unit.kind in OF_TOKENS:
        return some_tokens(means.model, counts)
    return next((place for place, _ in counts.most_common(1)), "")
