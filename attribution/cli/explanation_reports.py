"""Explanations, clusters of heads and comparisons as text for a person."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from attribution.cli import graph_reports
from attribution.cli.output import chance, heading, say, signed, table
from attribution.cli.reports import named, place
from graphs import Comparison, Explanation, Graph, HeadClusters
from graphs.attention.explanation import HeadStory, Reasons
from graphs.tokens import quote


def _line(title: str, text: str) -> None:
    say(f"  {title:8}{text}")


def _story(tokens: Sequence[str], story: HeadStory) -> None:
    attention = "" if story.reasons is None else f"attention {story.reasons.attention:.2f}, "
    roles = f" ({', '.join(story.roles)})" if story.roles else ""
    alike = f"; its terms are like those of {', '.join(story.alike)}" if story.alike else ""
    heading(
        f"Head {story.head}{roles} looks from {place(tokens, story.query)} to {place(tokens, story.key)} "
        f"({attention}importance {story.importance:.2f}{alike})"
    )
    for i, move in enumerate(story.moves):
        _line(
            "" if i else "moves", f"{signed(move.loading):>7}  {named(move.source)}  ->  {named(move.target)}"
        )
    if story.reasons is None:
        _line("why", "its terms are not in the file: `qktrace qk` computes them")
    else:
        _reasons(tokens, story.reasons)
    moved = [f"{story.error_moved:.0%} of what it moves"] if story.importance else []
    in_terms = [] if story.reasons is None else [f"{story.reasons.shares['error']:.0%} of the terms' size"]
    _line("error", " and ".join(moved + in_terms))


def _reasons(tokens: Sequence[str], reasons: Reasons) -> None:
    between = f"feature pairs give {signed(reasons.between_features)}"
    if (rival := reasons.rival) is None:
        _line("why", f"it sees no other key but the sink; {between} of its score")
    else:
        lead = f"{signed(rival.gap)} against its strongest rival, {place(tokens, rival.key)}"
        _line("why", f"it scores {lead}; {between} of that, bias and error the rest")
    if reasons.terms:
        _line("", f"the pairs that most favour it (effective rank {reasons.effective_rank:.1f}):")
    for term in reasons.terms:
        pair = "  x  ".join(map(named, filter(None, (term.query, term.key))))
        note = "on the rival; " if term.held_by == "rivals" else ""
        _line("", f"{signed(term.value):>7}  {pair}  ({note}without it {chance(term.attention_without)})")
    if not reasons.searched:
        _line("not to", "the file does not say: `qktrace rivals` searches the other keys")
    if own := reasons.inhibitor:
        _line(
            "not to",
            f"{signed(own.value):>7}  {named(own.query)}  x  {named(own.key)}  "
            f"(without it {place(tokens, own.rival)} gets {chance(own.attention_without)})",
        )


def explanation(graph: Graph, found: Explanation) -> None:
    graph_reports.prompt(graph)
    say(f"Explained     {graph_reports.targets(graph.info())}")
    for story in found.heads:
        _story(graph.tokens, story)
    if not found.heads:
        heading("No head carries an edge of this graph between two positions.")
    heading("How far to trust this")
    scores = found.scores
    say(f"Heads         these have {found.covered:.0%} of the importance of all attention between positions")
    say(
        f"Influence     {scores.replacement:.1%} reaches the embeddings through features, "
        f"{scores.error:.0%} ends in errors, {scores.pruned:.0%} in pruned nodes"
    )
    if found.focused_share:
        say(f"Focus         the dictionaries were focused on {found.focused_share:.0%} of these tokens")
    else:
        say("Focus         the dictionaries were not focused on this prompt")
    for message in found.warnings:
        say(f"Warning       {message}")


def next_steps(graph: Graph, path: Path) -> None:
    if stories := graph.explain(1).heads:
        first, name = stories[0], shlex.quote(str(path))
        where = f"--query {first.query} --key {first.key}"
        heading("Go on from here")
        say(f"qktrace qk {name} --head {first.head} {where} --factors")
        say(f"qktrace together {name} {where}" if first.importance else f"qktrace paths {name}")
        say(f"qktrace steer {name} --side key --node auto --freeze-others")
        say(f"qktrace view {name} --live")


def clusters(graph: Graph, found: HeadClusters) -> None:
    tokens = graph.tokens
    table(
        [
            "head",
            "query",
            "key",
            ">attention",
            ">loading",
            ">importance",
            ">cluster",
            *(f">{h.head}" for h in found.heads),
        ],
        [
            (
                own.head,
                place(tokens, own.query),
                place(tokens, own.key),
                f"{own.attention:.3f}",
                signed(own.loading),
                f"{own.importance:.3f}",
                own.cluster,
                *("-" if cosine is None else f"{cosine:.2f}" for cosine in cosines),
            )
            for own, cosines in zip(found.heads, found.similarity, strict=True)
        ],
    )
    say()
    say("The last columns are the cosines between the heads' QK terms.")
    if any(None in row for row in found.similarity):
        say("A dash is for a layer whose keys are not split into features, and so cannot be compared.")


def _both(values: Sequence[float | None]) -> list[str]:
    return ["-" if value is None else signed(value) for value in values]


def comparison(first: Graph, second: Graph, found: Comparison) -> None:
    tokens, others = first.tokens, second.tokens
    for title, graph in (("First ", first), ("Second", second)):
        say(f"{title}  {graph_reports.targets(graph.info())}")
    changed = [
        f"{place(tokens, a)} -> {quote(others[b])}" for a, b in found.positions if tokens[a] != others[b]
    ]
    unmatched = len(tokens) + len(others) - 2 * len(found.positions)
    say(f"Tokens  {', '.join(changed) or 'the same'}" + (f"; {unmatched} have no match" if unmatched else ""))
    heading("Heads, by the change in their importance. Positions are the first graph's")
    table(
        ["head", "query", "key", ">importance, first", ">second", ">attention, first", ">second"],
        [
            (
                own.head,
                place(tokens, own.query),
                place(tokens, own.key),
                *("-" if value is None else f"{value:.3f}" for value in (*own.importance, *own.attention)),
            )
            for own in found.heads
        ],
    )
    heading("Edges, by the change in their importance. A dash is an edge that is inactive or pruned")
    table(
        ["source", "target", ">weight, first", ">second"],
        [(named(own.source), named(own.target), *_both(own.weight)) for own in found.edges],
    )
    for own in found.heads:
        if own.terms:
            heading(f"Terms of head {own.head} from {own.query} to {own.key}, by their change")
            table(
                ["query side", "key side", ">first", ">second"],
                [
                    (named(term.query), named(term.key), *_both([term.first, term.second]))
                    for term in own.terms
                ],
            )
