"""Patching, a task's edges and a head's subspace as text for a person."""

from collections.abc import Sequence

from attribution.analysis.tasks.results import HeadSubspace, Mean, OpenedEdge
from attribution.cli.output import heading, say, table, titled
from attribution.cli.reports.task_reports import row_problems
from graphs import Patching, Task
from graphs.analysis.edge_circuits import CircuitEdge
from graphs.wording.numbers import share_with_error, with_error
from graphs.wording.patching import described
from graphs.wording.why import tests_of_look

_TERMS = 6
_LITTLE = 0.5


def patching(found: Patching, top: int) -> None:
    n = len(found.prompts)
    change = "rise" if found.restore else "fall"
    say(described(found), "bold")
    if found.effect is not None:
        share = (
            ""
            if found.share is None
            else f", which is {share_with_error(found.share, found.share_error)} of the gap"
        )
        say(f"Effect        {with_error(found.effect, found.standard_error)}{share}")
    if found.gap is not None:
        donors = "its twin" if found.donor == "twin" else "the mean"
        say(f"Gap           {with_error(found.gap, found.gap_error)} between a prompt and {donors}")
    say(f"Metric        {found.metric}" + f", on the first of {n:,} prompts" * (n > 1))
    row_problems(found)
    if found.sweep:
        _sweep(found, top)
    say()
    error = ", as a mean with its standard error" * (n > 1)
    say(f"An effect is the {change} in the metric{error}. --out and --json give each prompt's.")


def _sweep(found: Patching, top: int) -> None:
    labels = {place.name: place.label for place in found.places}
    shown = found.leading(top)
    heading(f"The largest {len(shown):,} of {len(found.sweep):,} patches")
    columns = ["receiver" if found.sources else "source", ">effect", ">of the gap", "place", ">prompts"]
    rows = [
        (
            patch.name,
            with_error(patch.effect, patch.standard_error),
            share_with_error(patch.share, patch.share_error),
            labels.get(patch.place or ""),
            sum(effect is not None for effect in patch.effects),
        )
        for patch in shown
    ]
    width = len(columns) if labels else 3
    table(columns[:width], [row[:width] for row in rows])


def _mean(mean: Mean) -> str:
    return with_error(mean.value, mean.error)


def _share(mean: Mean) -> str:
    return share_with_error(mean.value, mean.error)


def subspace(found: HeadSubspace) -> None:
    rivals = " and ".join(f"[{place}]" for place in found.versus) or "the other keys"
    say(
        f"Head {found.head} from [{found.query}]: the subspace that chooses [{found.key}] over {rivals}",
        "bold",
    )
    say(f"It is found on {found.found_on:,} prompts. All figures are of {found.held_out:,} others.")
    say(f"The key leads by {_mean(found.lead)}, and gets an attention of {_share(found.attention)}.")
    say()
    rows = []
    for row in found.ranks:
        swapped = row.query_swapped, row.random_query_swapped, row.key_swapped, row.random_key_swapped
        rows.append((row.rank, _share(row.share), *map(_share, swapped)))
    whole = ("all", "", _share(found.query_swapped), "", _share(found.key_swapped), "")
    table(
        [">rank", ">share of the lead", ">query swapped", ">random", ">keys swapped", ">random"],
        [*rows, whole],
    )
    say()
    say(
        "Swapped: the key's attention when only that subspace, or a random one, is from the twin or the mean."
    )
    say("A side that the twins leave as it is cannot move it: see the row `all`.")
    if (share := found.ranks[-1].share.value) is not None and share < _LITTLE:
        say("The largest rank holds under half of the lead, so this subspace does not explain it.")


def circuit(task: Task, edges: Sequence[CircuitEdge]) -> None:
    table(
        [">rank", "source", "receiver", "side", ">effect"],
        [
            (f"{e.rank:,}", e.source, e.receiver, e.side or "", with_error(e.effect, e.standard_error))
            for e in edges
        ],
    )
    say()
    how = (
        "Masked runs refined the rank"
        if task.edge_ranking and task.edge_ranking.is_refined
        else "It gives the rank"
    )
    say(f"An effect is estimated by gradients. {how}. --source with --receiver opens an edge.")


def opened(edge: OpenedEdge) -> None:
    heading(f"Edge {edge.name}")
    titled(
        "patched",
        f"{_mean(edge.patched)}  the fall in the metric when it alone is from the twin, or the mean",
    )
    if (ranked := edge.ranked) is not None:
        titled(
            "rank",
            f"{ranked.rank:,}, and gradients estimate {with_error(ranked.effect, ranked.standard_error)}",
        )
    if (terms := edge.terms) is not None:
        titled(
            "looks",
            f"from [{terms.query}] to [{terms.key}], which leads the other keys by {_mean(terms.lead)}",
        )
        titled(
            "terms",
            f"its source adds {_mean(terms.term)} to it, {_mean(terms.change)} more than in the twins",
        )
        side = "key" if edge.name.endswith("<q>") else "query"
        table(
            [">adds", ">more", f"against the {side}, on {terms.prompts} prompts", "by the score of"],
            [
                (_mean(t.term), _mean(t.change), t.label, "the rivals" if t.on_rivals else "the key")
                for t in terms.terms[:_TERMS]
            ],
        )
    if edge.tests is not None:
        for title, text in tests_of_look(edge.tests):
            titled(title, text)
