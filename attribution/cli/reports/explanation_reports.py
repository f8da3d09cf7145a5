"""Explanations, clusters of heads and comparisons as text for a person."""

import shlex
from collections.abc import Iterable, Sequence
from pathlib import Path

from attribution.cli.output import heading, say, table, titled
from attribution.cli.reports import graph_reports
from graphs import Comparison, Explanation, Graph, HeadClusters
from graphs.explanation import HeadExplanation
from graphs.qk.reasons import ENOUGH
from graphs.schema.tokens import quote
from graphs.schema.why import Findings
from graphs.wording.numbers import signed, signed_or_dash
from graphs.wording.reasons import GRAPH, named, place
from graphs.wording.terms import Line, behind_the_error, change_lines, entry, reason_lines
from graphs.wording.why import report

_MOSTLY_PRUNED = 0.8
_HOW_TO_READ = (
    'How to read   A reason is query x key, in units of the score. "Without it" is the attention without',
    '              that term. One "on the rival" helps by lowering the rival, and "not to" holds another',
    '              key down. "Moves" are edges, by importance. Their sizes compare only within one target.',
)
_HOW_TO_READ_A_TWIN = (
    'How to read   "Differs" and the edges are the prompt less its twin. "Why" is of the prompt alone, in',
    '              units of the score, and "without it" is the attention without that term.',
)


def _entry(title: str, value: float, text: str) -> None:
    titled(*entry(title, value, text))


def _say_all(lines: Iterable[Line]) -> None:
    for line in lines:
        titled(*line)


def _looks(tokens: Sequence[str], head: HeadExplanation) -> str:
    roles = f" ({', '.join(head.roles)})" if head.roles else ""
    query, key = place(tokens, head.query), place(tokens, head.key)
    return f"Head {head.head}{roles} looks from {query} to {key}"


def _untested(graph: Graph, found: Explanation, path: Path) -> None:
    graph_reports.prompt(graph)
    say(f"Explained     {graph_reports.targets(graph.info())}")
    graph_reports.difference(graph.provenance)
    if not found.heads:
        heading("No head looks from the target's position to another token.")
        return
    heading("The heads, by an estimate. They are not tested: without --stored-only, `explain` patches them")
    for head in found.heads:
        size = (
            "" if head.estimate is None or head.change else f", with an effect of about {head.estimate:+.2f}"
        )
        say(f"{_looks(graph.tokens, head)}{size}.")
        say(f"  {head.in_short if head.change is None else head.what_differs}")
        if head.advice and head.change is None:
            say(f"  {head.advice.replace(GRAPH, shlex.quote(str(path)))}")


def _details(tokens: Sequence[str], head: HeadExplanation, of_writes: bool) -> None:
    attention = "" if head.reasons is None else f"attention {head.reasons.attention:.2f}, "
    size = f"importance {head.importance:.2f}"
    if head.effect is not None:
        size = f"carries {head.frozen_effect:+.2f}, net effect {head.effect:+.2f}"
    if head.change is not None:
        size = f"effect against the twin {head.change.effect:+.2f}"
    alike = f"; its terms are like those of {', '.join(head.alike)}" if head.alike else ""
    heading(f"{_looks(tokens, head)} ({attention}{size}{alike})")
    if head.change is not None and head.change.is_in_attention:
        _say_all(change_lines(tokens, head.change))
    if head.reasons is not None and not of_writes:
        _say_all(reason_lines(tokens, head.reasons, of_writes))
    for i, move in enumerate(head.moves):
        target = "" if of_writes else f"  ->  {named(move.target)}"
        _entry("" if i else "reads" if of_writes else "moves", move.loading, named(move.source) + target)
    for i, move in enumerate(head.feeds):
        _entry("" if i else "feeds", move.loading, named(move.target))
    if head.reasons is None:
        titled("why", "its terms are not in the file: `qktrace qk` computes them")
    elif of_writes:
        _say_all(reason_lines(tokens, head.reasons, of_writes))
    if not of_writes:
        moved = [f"{head.error_moved:.0%} of what it moves among the kept nodes"] if head.importance else []
        in_terms = [] if head.reasons is None else [f"{head.reasons.shares['error']:.0%} of the terms' size"]
        titled("error", " and ".join(moved + in_terms))
        if head.reasons is not None and head.reasons.error_sides:
            _say_all(behind_the_error(head.reasons))


def _mlps(tokens: Sequence[str], found: Explanation) -> None:
    heading("The MLPs and the neurons of most effect" if found.mlps else "The MLP features of most effect")
    for i, feature in enumerate(found.mlp_features):
        where = f"on {quote(tokens[feature.position])}"
        _entry("" if i else "features", feature.effect, f"{named(feature.component)}  ({where})")
    for i, mlp in enumerate(found.mlps):
        _entry("" if i else "MLPs", mlp.effect, named(mlp.component))
    for i, neuron in enumerate(found.neurons):
        where = f"on {quote(tokens[neuron.position])}, activation {neuron.component.activation:.3g}"
        _entry("" if i else "neurons", neuron.effect, f"{named(neuron.component)}  ({where})")


def tested(found: Findings, path: Path | None, is_against_twin: bool) -> None:
    """The report of `why`. With a graph's `path` it ends on a command that lists a head's terms."""
    after = []
    first = next((head for head in found.heads if head.is_a_look and head.reasons), None)
    if path is not None and first is not None:
        where = (
            f"--head {first.head} --query {first.query} --key {first.key}" + " --of prompt" * is_against_twin
        )
        after = [
            f"All terms: qktrace qk {shlex.quote(str(path))} {where} --versus rest --basis {first.basis}"
        ]
    answer, *lines = report(found, after)
    say(answer, "bold")
    for line in lines:
        say(line)


def explanation(graph: Graph, found: Explanation, path: Path, details: bool) -> None:
    if found.why is None:
        _untested(graph, found, path)
    else:
        tested(found.why, path, bool(graph.twin_tokens))
    if details:
        _in_full(graph, found)
        next_steps(graph, path)
    for message in found.warnings:
        say(f"Warning       {message}")


def _in_full(graph: Graph, found: Explanation) -> None:
    of_writes = graph.provenance.basis == "writes"
    if graph.twin_tokens and found.heads:
        say()
        for line in _HOW_TO_READ_A_TWIN:
            say(line)
    elif of_writes and found.heads:
        say()
        say('How to read   "Carries" is the effect on the target with attention held fixed. "Net effect"')
        say('              lets later heads respond. "Without it" is the attention without one writer.')
    elif found.heads:
        say()
        for line in _HOW_TO_READ:
            say(line)
    for head in found.heads:
        _details(graph.tokens, head, of_writes)
    if found.mlps or found.neurons or found.mlp_features:
        _mlps(graph.tokens, found)
    heading("How far to trust this")
    scores = found.scores
    if any(head.roles for head in found.heads):
        say("Roles         one in brackets is what the head does on test text, which it need not do here")
    if found.why is None:
        say(f"Heads         these have {found.covered:.0%} of the effect of all attention between positions")
    if of_writes:
        say(f"Influence     {scores.replacement:.0%} reaches the embeddings, {scores.pruned:.0%} is pruned")
        if scores.pruned > _MOSTLY_PRUNED:
            say("              That leaves the figures above exact. A larger --max-nodes follows more paths")
        say(
            "Labels        they say who wrote, and from which token. To see what, trace with --token-features"
        )
    else:
        say(
            f"Influence     {scores.replacement:.1%} reaches the embeddings through features, "
            f"{scores.error:.0%} ends in errors, {scores.pruned:.0%} in pruned nodes"
        )
        if scores.pruned > ENOUGH:
            say("              What is pruned hides its own errors. A larger --max-nodes follows more paths")
        if graph.provenance.token_features:
            say(
                f"Inputs        {scores.token_features:.0%} of the nodes' input is from token features, and "
                f"{scores.learned_features:.0%} from learned ones"
            )
            say("Labels        a token feature says which token it was, not what the model made of it")
        if found.focused_share:
            say(f"Focus         the dictionaries were focused on {found.focused_share:.0%} of these tokens")
        elif graph.provenance.dictionaries_kind != "tokens":
            say("Focus         the dictionaries were not focused on this prompt")


def next_steps(graph: Graph, path: Path) -> None:
    if not (heads := graph.explain(1).heads):
        return
    first = heads[0]
    name = shlex.quote(str(path))
    where = f"--query {first.query} --key {first.key}"
    heading("Go on from here")
    versus = " --versus rest" if first.reasons and first.reasons.rival else ""
    if graph.provenance.basis == "writes":
        say(f"qktrace qk {name} --head {first.head} {where}{versus} --marginal key --neurons 5")
        say(f"qktrace edges {name} --side qk")
    else:
        say(f"qktrace qk {name} --head {first.head} {where}{versus} --factors")
    say(f"qktrace together {name} {where}" if first.importance else f"qktrace paths {name}")
    if graph.twin_tokens:
        say(f"qktrace steer {name} --set query/{first.head}@{first.query}=twin --scale 1,0")
    else:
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
                head.head,
                place(tokens, head.query),
                place(tokens, head.key),
                f"{head.attention:.3f}",
                signed(head.loading),
                f"{head.importance:.3f}",
                head.cluster,
                *("-" if cosine is None else f"{cosine:.2f}" for cosine in cosines),
            )
            for head, cosines in zip(found.heads, found.similarity, strict=True)
        ],
    )
    say()
    say("The last columns are the cosines between the heads' QK terms.")
    if any(None in row for row in found.similarity):
        say("A dash is for a layer whose keys are not split into features, and so cannot be compared.")


def comparison(first: Graph, second: Graph, found: Comparison) -> None:
    tokens = first.tokens
    others = second.tokens
    for title, graph in (("First ", first), ("Second", second)):
        at = f"At {revision}: " if (revision := graph.provenance.model_revision) else ""
        say(f"{title}  {at}{graph_reports.targets(graph.info())}")
    changed = [
        f"{place(tokens, a)} -> {quote(others[b])}"
        for a, b in found.positions
        if first.token_ids[a] != second.token_ids[b]
    ]
    unmatched = len(tokens) + len(others) - 2 * len(found.positions)
    say(f"Tokens  {', '.join(changed) or 'the same'}" + (f"; {unmatched} have no match" if unmatched else ""))
    heading("Heads, by the change in their importance. Positions are the first graph's")
    table(
        ["head", "query", "key", ">importance, first", ">second", ">attention, first", ">second"],
        [
            (
                head.head,
                place(tokens, head.query),
                place(tokens, head.key),
                *("-" if value is None else f"{value:.3f}" for value in (*head.importance, *head.attention)),
            )
            for head in found.heads
        ],
    )
    heading("Edges, by the change in their importance. A dash is an edge that is inactive or pruned")
    table(
        ["source", "target", ">weight, first", ">second"],
        [(named(edge.source), named(edge.target), *map(signed_or_dash, edge.weight)) for edge in found.edges],
    )
    for difference in found.heads:
        if difference.terms:
            heading(f"Terms of head {difference.head} from {difference.query} to {difference.key}, by change")
            table(
                ["query side", "key side", ">first", ">second"],
                [
                    (named(term.query), named(term.key), *map(signed_or_dash, [term.first, term.second]))
                    for term in difference.terms
                ],
            )
