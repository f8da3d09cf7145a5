"""QK terms as text for a person: one score's, a head's over many prompts, and a feature's partners."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal

from attribution.analysis.heads.results import DistanceProfile, HeadProfile, Partners, RecurringPair
from attribution.cli.output import heading, say, table
from graphs import Competition, Component, Factors, Graph, Term, TermMatrix
from graphs.schema.tokens import quote
from graphs.wording.numbers import chance, signed, signed_or_dash
from graphs.wording.reasons import named, place

if TYPE_CHECKING:  # it imports torch
    from graphs.schema.routers import RouterChoice


def _noun(side: Sequence[Component], layer: int) -> str:
    kinds = {component.kind for component in side}
    if "source" in kinds:
        return "source"
    if layer == 0:
        return "embedding"
    return "writer" if "head" in kinds and "mlp_error" not in kinds else "feature"


def shares(matrix: TermMatrix) -> str:
    found = matrix.shares()
    sides = matrix.queries, matrix.keys if matrix.key else matrix.queries  # the sink is in no basis
    pairs = " x ".join(_noun(side, matrix.layer) for side in sides)
    others = (f"{found[kind]:.0%} with {kind}" for kind in ("bias", "error", "sink") if found[kind])
    if "token_features" in found:
        with_learned = [f"{found['features']:.0%} with a learned feature"] if found["features"] else []
        return ", ".join([f"{found['token_features']:.0%} between token features", *with_learned, *others])
    return ", ".join([f"{found['features']:.0%} {pairs}", *others])


def summary(graph: Graph, matrix: TermMatrix, of_twin: bool) -> None:
    tokens = graph.twin_tokens if of_twin else graph.tokens
    notes = [] if matrix.soft_cap is None else [f"{signed(matrix.capped_score)} after the soft cap"]
    notes.append(
        "the sink is outside the window"
        if matrix.sink_gap is None
        else f"{signed(matrix.sink_gap)} from the sink's"
    )
    say(
        f"Head {matrix.head}, query {place(tokens, matrix.query)}, key {place(tokens, matrix.key)}: "
        f"attention {matrix.attention:.3f}, score {signed(matrix.score)} ({'; '.join(notes)})"
    )
    if matrix.gap is not None:
        rival = f"key {place(tokens, matrix.versus)}" if isinstance(matrix.versus, int) else "the other keys"
        sums = "the gap is" if matrix.change is not None else "they add up to the gap of"
        say(f"Terms less those of {rival}: {sums} {signed(matrix.gap)}")
    if matrix.change is not None:
        say(
            f"Each term is less the twin's, where the attention is {matrix.twin_attention:.3f}. They add up "
            f"to the change of {signed(matrix.change)} in the {'score' if matrix.gap is None else 'gap'}"
        )
    say(f"By absolute size the terms are {shares(matrix)}")
    layer = matrix.layer
    if layer in graph.provenance.undecomposed and matrix.shares()["error"]:
        say(
            f"Layer {layer} has no dictionary, so its residual is not split into features: try --basis writes"
        )


def terms(
    found: Sequence[Term], remainder: float, marginal: Literal["query", "key"] | None, is_difference: bool
) -> None:
    sides = [f"{name} side" for name in ("query", "key") if marginal in (None, name)]
    held_by = ["held by"] if any(term.held_by for term in found) else []
    rows = [
        (
            signed(term.value),
            *map(named, filter(None, (term.query, term.key))),
            *filter(None, [term.held_by]),
            signed_or_dash(term.effect),
            chance(term.attention_without),
        )
        for term in found
    ]
    without = ">attention with the twin's" if is_difference else ">attention without"
    table(
        [">term" if marginal is None else ">marginal", *sides, *held_by, ">effect", without],
        [*rows, (signed(remainder), "all others")],
    )


def factors(found: Factors) -> None:
    heading(f"In short: the effective rank is {found.effective_rank:.1f}")
    rows = []
    for factor in found.factors:
        sides = [
            [f"{m.weight:+.2f} {named(m.component)}" for m in side] for side in (factor.queries, factor.keys)
        ]
        for i in range(max(map(len, sides))):
            numbers = ("", "") if i else (f"{factor.share:.0%}", signed(factor.value))
            rows.append((*numbers, *(side[i] if i < len(side) else "" for side in sides)))
    table([">share", ">sum", "query group", "key group"], [*rows, ("", signed(found.remainder), "all else")])


def distances(found: DistanceProfile, is_contrast: bool) -> None:
    here = found.query - found.key
    farthest = len(found.scores) - 1
    shown = sorted({d for d in (1, 2, 4, 8, 32, farthest, here) if d <= farthest})
    say(f"The terms if the same query and key were at other distances. In the prompt it is {here}.")
    say(f"Content is 1 for a term that is the same at distances 0-{farthest}, and 0 if it averages out.")
    rows = [
        (
            f"{t.query} {t.query_label}",
            f"{t.key} {t.key_label}",
            f"{t.content:.2f}",
            *(signed(t.values[d]) for d in shown),
        )
        for t in found.terms
    ]
    total = (
        "the whole gap" if is_contrast else "the whole score",
        "",
        "",
        *(signed(found.scores[d]) for d in shown),
    )
    table(["query side", "key side", ">content", *(f">at {d}" for d in shown)], [*rows, total])


def competition(graph: Graph, found: Competition) -> None:
    tokens = graph.tokens
    say(
        f"Head {found.head}, query {place(tokens, found.query)}: key {place(tokens, found.key)} gets "
        f"{found.attention:.3f} of the attention, and the sink {found.sink_attention:.3f}"
    )
    heading("Its rivals")
    table(
        ["key", ">attention", ">score behind by"],
        [(place(tokens, rival.key), chance(rival.attention), signed(rival.gap)) for rival in found.rivals],
    )
    heading("Inhibitory terms, by the attention that removing one would move")
    table(
        [
            ">term",
            "on key",
            "query side",
            "key side",
            ">effect",
            ">attention",
            ">without",
            f">left for {found.key}",
        ],
        [
            (
                signed(inhibitor.value),
                place(tokens, inhibitor.rival),
                named(inhibitor.query),
                named(inhibitor.key),
                signed_or_dash(inhibitor.effect),
                *map(chance, (inhibitor.attention, inhibitor.attention_without, inhibitor.left_for_key)),
            )
            for inhibitor in found.inhibitors
        ],
    )


def _pairs(columns: Sequence[str], pairs: Sequence[RecurringPair]) -> None:
    table(
        [*columns, ">prompts", ">looks"],
        [
            (f"{p.first} {p.first_label}", f"{p.second} {p.second_label}", signed(p.mean), p.prompts, p.looks)
            for p in pairs
        ],
    )


def profile(found: HeadProfile) -> None:
    say(
        f"Head {found.head} looks at a key other than the sink from {found.looks:,} of {found.queries:,} "
        f"queries in {found.prompts:,} prompts"
    )
    if not found.studied:
        return
    say(f"{found.studied:,} such looks were studied. By size, {found.error:.0%} of their terms have an error")
    heading("The feature pairs that recur among a look's strongest terms")
    _pairs(["query side", "key side", ">mean term"], found.pairs)
    heading("What its OV circuit moves")
    _pairs(["from the key", "to the query", ">mean loading"], found.moves)
    if found.silhouette is None:
        heading("There are too few looks to tell whether it has distinct behaviours")
    elif len(found.behaviours) == 1:
        heading(f"Its looks fall into no distinct clusters (best silhouette {found.silhouette:.2f})")
    else:
        heading(f"Its looks fall into {len(found.behaviours)} clusters (silhouette {found.silhouette:.2f})")
    for behaviour in found.behaviours:
        examples = (
            f"{quote(e.query_token)} to {quote(e.key_token)} (line {e.prompt})" for e in behaviour.examples
        )
        say(f"{behaviour.looks:,} looks, typically {behaviour.distance:g} back: {', '.join(examples)}")
        for pair in behaviour.pairs:
            say(f"    {pair.first} {pair.first_label}  x  {pair.second} {pair.second_label}")


def partners(found: Partners) -> None:
    at = "" if found.distance is None else f", at distance {found.distance}"
    say(f"{found.feature} {found.label} on the {found.side} side of head {found.head}{at}")
    say("Terms are for activations of 1, before the norms' denominators")
    for title, listed in (("Most positive", found.sought), ("Most negative", found.avoided)):
        heading(title)
        table(
            [">term", "key feature" if found.side == "query" else "query feature"],
            [(signed(p.value), f"{p.feature} {p.label}") for p in listed],
        )


def router(graph: Graph, choice: "RouterChoice", top: int) -> None:
    outcome = "chose" if choice.expert in choice.weights else "did not choose"
    token = quote(graph.tokens[choice.position])
    say(
        f"At {choice.position} {token}, the router of layer {choice.layer} {outcome} expert {choice.expert}",
        "bold",
    )
    say("Chosen, with weights  " + ", ".join(f"{e} ({weight:.2f})" for e, weight in choice.weights.items()))
    ours, theirs = (signed(choice.logits[expert]) for expert in (choice.expert, choice.rival))
    say(f"Its logit is {ours}, and expert {choice.rival}'s is {theirs}: a margin of {signed(choice.margin)}")
    say()
    rows = [(signed(term.value), term.name, term.label) for term in choice.terms[:top]]
    if others := choice.terms[top:]:
        rows.append((signed(sum(term.value for term in others)), f"{len(others):,} more", ""))
    table([">term", "component", "label"], rows)
    say()
    say(f"A positive term favours expert {choice.expert}. The terms add up to the margin.")
    if graph.twin_tokens:
        say("They are the prompt's own, and not its difference from the twin.")
