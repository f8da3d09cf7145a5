"""Explanations, clusters of heads and comparisons as text for a person."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from attribution.cli.output import chance, heading, say, signed, signed_or_dash, table, titled
from attribution.cli.reports import graph_reports
from graphs import Comparison, Explanation, Graph, HeadClusters, Term
from graphs.explanation import HeadExplanation
from graphs.qk.edges import SIDES
from graphs.qk.reasons import ENOUGH, Change, Reason, Reasons
from graphs.schema.tokens import quote
from graphs.wording.reasons import GRAPH, changed_lead, named, pair, place

_ROUNDING = 1e-4  # of a score
_FEW_COVERED = 0.03  # of the effect of all attention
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
_WORTH_OPENING = 0.2  # of a reason: the share that its classes must have to be listed


def _entry(title: str, value: float, text: str) -> None:
    titled(title, f"{signed(value):>7}  {text}")


def _looks(tokens: Sequence[str], explained: HeadExplanation) -> str:
    roles = f" ({', '.join(explained.roles)})" if explained.roles else ""
    query, key = place(tokens, explained.query), place(tokens, explained.key)
    return f"Head {explained.head}{roles} looks from {query} to {key}"


def _in_short(tokens: Sequence[str], heads: Sequence[HeadExplanation], path: Path) -> None:
    """The heads that can be read come first. Against a twin it says what differs, in order of effect."""

    def is_unread(explained: HeadExplanation) -> bool:
        return (
            bool(explained.advice)
            or explained.reasons is None
            or (explained.reasons.readable or 0.0) < ENOUGH
        )

    heading("In short")
    for explained in heads if any(explained.change for explained in heads) else sorted(heads, key=is_unread):
        say(f"{_looks(tokens, explained)}.")
        if explained.change is not None:
            say(f"  {explained.what_differs}")
            continue
        say(f"  {explained.in_short}")
        if explained.advice:
            say(f"  {explained.advice.replace(GRAPH, shlex.quote(str(path)))}")


def _head(tokens: Sequence[str], explained: HeadExplanation, of_writes: bool) -> None:
    attention = "" if explained.reasons is None else f"attention {explained.reasons.attention:.2f}, "
    size = f"importance {explained.importance:.2f}"
    if explained.effect is not None:
        size = f"carries {explained.frozen_effect:+.2f}, net effect {explained.effect:+.2f}"
    if explained.change is not None:
        size = f"effect against the twin {explained.change.effect:+.2f}"
    alike = f"; its terms are like those of {', '.join(explained.alike)}" if explained.alike else ""
    heading(f"{_looks(tokens, explained)} ({attention}{size}{alike})")
    if explained.change is not None and explained.change.is_in_attention:
        _change(tokens, explained.change)
    if explained.reasons is not None and not of_writes:
        _reasons(tokens, explained.reasons, of_writes)
    for i, move in enumerate(explained.moves):
        target = "" if of_writes else f"  ->  {named(move.target)}"
        _entry("" if i else "reads" if of_writes else "moves", move.loading, named(move.source) + target)
    for i, move in enumerate(explained.feeds):
        _entry("" if i else "feeds", move.loading, named(move.target))
    if explained.reasons is None:
        titled("why", "its terms are not in the file: `qktrace qk` computes them")
    elif of_writes:
        _reasons(tokens, explained.reasons, of_writes)
    if not of_writes:
        moved = (
            [f"{explained.error_moved:.0%} of what it moves among the kept nodes"]
            if explained.importance
            else []
        )
        in_terms = (
            []
            if explained.reasons is None
            else [f"{explained.reasons.shares['error']:.0%} of the terms' size"]
        )
        titled("error", " and ".join(moved + in_terms))
        if explained.reasons is not None and explained.reasons.error_sides:
            _behind_the_error(explained.reasons)


def _change(tokens: Sequence[str], change: Change) -> None:
    if change.gap is None:
        return
    lead = changed_lead(change, tokens)
    titled("differs", f"its {lead} is {signed(change.gap)} from the twin's. These differ most that way:")
    for term in change.terms:
        side = "" if term.query and term.key else "query" if term.query else "key"
        _entry(
            side, term.value, f"{pair(term)}  (as in the twin, attention {chance(term.attention_without)})"
        )


def _reasons(tokens: Sequence[str], reasons: Reasons, of_writes: bool) -> None:
    if (rival := reasons.rival) is None:
        lead = "it sees no other key but the sink"
    else:
        lead = f"it scores {signed(rival.gap)} against its strongest rival, {place(tokens, rival.key)}"
        lead += ", which gets more" if rival.gap < 0 else ""
    if of_writes:
        titled("why", f"{lead}. Each side's writers add up to that, and these most favour the key:")
        _writers(reasons)
        for term in reasons.terms[:1]:
            _entry("pair", term.value, f"{pair(term)}  {_without(term)}")
    else:
        held = "most favour the key" if reasons.held is None else f"add up to {reasons.held:.0%} of that"
        if reasons.held is not None and reasons.readable != reasons.held:
            held += f", and those that can be read to {reasons.readable:.0%}"
        titled("why", f"{lead}. These reasons {held}:" if reasons.leading else lead)
        for i, reason in enumerate(reasons.leading):
            _reason(reason, with_classes=i == 0 and reason.readable)
        titled("in all", _sums(reasons))
    if not (reasons.searched or of_writes):
        titled("not to", "the file does not say: `qktrace rivals` searches the other keys")
    if inhibitor := reasons.inhibitor:
        sides = f"{named(inhibitor.query)}  x  {named(inhibitor.key)}"
        gain = f"(without it {place(tokens, inhibitor.rival)} gets {chance(inhibitor.attention_without)})"
        _entry("not to", inhibitor.value, f"{sides}  {gain}")


def _reason(reason: Reason, with_classes: bool) -> None:
    note = "on the rival; " if reason.on_rival else ""
    _entry("", reason.value, f"{pair(reason)}  ({note}without it {chance(reason.attention_without)})")
    if with_classes and reason.class_pairs and reason.by_classes >= _WORTH_OPENING * reason.value:
        titled("", f"{'':9}of which {signed(reason.by_classes)} is from classes of tokens, such as")
        for term in reason.class_pairs:
            note = "  (on the rival)" if term.held_by == "rivals" else ""
            titled("", f"{'':9}{signed(term.value):>7}  {pair(term)}{note}")


def _sums(reasons: Reasons) -> str:
    with_features = "with a learned feature" if "token_features" in reasons.sums else "between features"
    words = {
        "token_features": "between token features",
        "features": with_features,
        "bias": "with a bias",
        "error": "with an error",
    }
    return ", ".join(f"{signed(total)} {words[sort]}" for sort in words if (total := reasons.sums.get(sort)))


def _without(term: Term) -> str:
    note = "on the rival; " if term.held_by == "rivals" else ""
    return f"({note}without it {chance(term.attention_without)})"


def _writers(reasons: Reasons) -> None:
    for side in SIDES:
        terms = [term for term in reasons.writers if getattr(term, side)]
        for i, term in enumerate(terms):
            _entry("" if i else side, term.value, f"{named(getattr(term, side))}  {_without(term)}")
        rest = 0.0 if reasons.rival is None else reasons.rival.gap - sum(term.value for term in terms)
        if terms and abs(rest) >= _ROUNDING:
            _entry("", rest, "all others")


def _behind_the_error(reasons: Reasons) -> None:
    sides = "both sides" if len(reasons.error_sides) > 1 else f"the {reasons.error_sides[0]} side"
    if reasons.writers:
        titled("", f"an error leads on {sides}. These heads and MLPs wrote what favours the key there:")
        _writers(reasons)
    else:
        titled(
            "", f"an error leads on {sides}: `qktrace qk --basis writes` says which heads and MLPs wrote it"
        )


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


def explanation(graph: Graph, found: Explanation, path: Path) -> None:
    of_writes = graph.provenance.basis == "writes"
    graph_reports.prompt(graph)
    say(f"Explained     {graph_reports.targets(graph.info())}")
    graph_reports.difference(graph.provenance)
    if graph.provenance.sublayers and found.warnings:
        say("Warning       this graph has warnings: read them below before anything else")
    if found.heads:
        _in_short(graph.tokens, found.heads, path)
    if graph.twin_tokens and found.heads:
        say()
        for line in _HOW_TO_READ_A_TWIN:
            say(line)
    elif of_writes and found.heads:
        say()
        say('How to read   "Carries" is the effect on that with all attention held fixed. "Net effect"')
        say('              lets later heads respond. "Without it" is the attention without one writer.')
    elif found.heads:
        say()
        for line in _HOW_TO_READ:
            say(line)
    for explained in found.heads:
        _head(graph.tokens, explained, of_writes)
    if not (found.heads or graph.loadings(top=1)):
        heading("No head carries an edge of this graph between two positions.")
    if found.mlps or found.neurons or found.mlp_features:
        _mlps(graph.tokens, found)
    heading("How far to trust this")
    scores = found.scores
    if any(explained.roles for explained in found.heads):
        say("Roles         one in brackets is what the head does on test text, which it need not do here")
    say(f"Heads         these have {found.covered:.0%} of the effect of all attention between positions")
    if found.covered < _FEW_COVERED and not any(explained.change for explained in found.heads):
        say("              To leave out what any such prompt needs, trace against a twin (--counterfactual)")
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
    for message in found.warnings:
        say(f"Warning       {message}")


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
