"""Heads, terms and sweeps as text for a person."""

from collections.abc import Mapping, Sequence
from typing import Literal

from attribution.cli.output import chance, heading, say, signed, table
from attribution.steering.results import Sweep
from graphs import Component, Graph, HeadEffect, HeadLoading, Prediction, Term, TermMatrix
from graphs.names import NodeName
from graphs.tokens import quote


def place(tokens: Sequence[str], position: int) -> str:
    return f"{position} {quote(tokens[position])}"


def listed(predictions: Sequence[Prediction]) -> str:
    return ", ".join(f"{quote(p.token)} {chance(p.probability)}" for p in predictions)


def described(name: str, label: str, kind: str) -> str:
    return name if label == kind else f"{name} {label}"


def heads(graph: Graph, found: Sequence[HeadEffect]) -> None:
    tokens = graph.tokens
    table(
        ["head", "query", "key", ">attention", ">effect"],
        [
            (h.head, place(tokens, h.query), place(tokens, h.key), f"{h.attention:.3f}", signed(h.effect))
            for h in found
        ],
    )


def loadings(graph: Graph, found: Sequence[HeadLoading], terms: Sequence[TermMatrix]) -> None:
    tokens = graph.tokens
    table(
        ["head", "query", "key", ">attention", ">importance"],
        [
            (
                row.head,
                place(tokens, row.query),
                place(tokens, row.key),
                f"{matrix.attention:.3f}",
                f"{row.importance:.2f}",
            )
            for row, matrix in zip(found, terms, strict=True)
        ],
    )


def term_table(
    terms: Sequence[Term], unlisted: Mapping[str, float], marginal: Literal["query", "key"] | None = None
) -> None:
    def side(component: Component | None) -> list[str]:
        return [] if component is None else [described(component.name, component.label, component.kind)]

    rows = [(signed(t.value), *side(t.query), *side(t.key), *filter(None, [t.held_by])) for t in terms]
    columns = [f"{name} side" for name in ("query", "key") if marginal in (None, name)]
    if any(term.held_by for term in terms):
        columns.append("held by")
    table(
        [">term" if marginal is None else ">marginal", *columns],
        [*rows, *((signed(value), what) for what, value in unlisted.items())],
    )


def term_summary(graph: Graph, matrix: TermMatrix) -> None:
    tokens = graph.tokens
    notes = [] if matrix.soft_cap is None else [f"{signed(matrix.capped_score)} after the soft cap"]
    notes.append(
        "the sink is outside the window"
        if matrix.sink_gap is None
        else f"{signed(matrix.sink_gap)} from the sink's"
    )
    say(
        f"Head {matrix.head}, query {place(tokens, matrix.query)}, key {place(tokens, matrix.key)}: "
        f"attention {matrix.attention:.3f}, score {signed(matrix.score)} "
        f"({'; '.join(notes)})"
    )
    if matrix.gap is not None:
        rival = f"key {place(tokens, matrix.versus)}" if isinstance(matrix.versus, int) else "the other keys"
        say(f"Terms less those of {rival}: they add up to the gap of {signed(matrix.gap)}")
    shares = matrix.shares()
    pairs = "embedding x embedding" if matrix.head.startswith("0.") else "feature x feature"
    others = ", ".join(
        f"{shares[kind]:.0%} with {kind}" for kind in ("bias", "error", "sink") if shares[kind]
    )
    say(f"By absolute size the terms are {shares['features']:.0%} {pairs}, {others}")
    if (layer := int(matrix.head.split(".")[0])) in graph.provenance.undecomposed:
        say(f"Layer {layer} has no dictionary, so its residual is not split into features")


def _edits(graph: Graph, result: Sweep) -> None:
    """Each node goes to the heads of its own layer, and a crosscoder's feature to later ones too."""
    for node in result.nodes:
        layer = NodeName.parse(node.name).layer
        persists = node.kind == "feature" and graph.provenance.dictionaries_kind == "crosscoder"
        reach = range(layer, graph.provenance.n_layers if persists else layer + 1)
        own = ", ".join(head for head in result.heads if int(head.split(".")[0]) in reach)
        where = (
            "in the residual stream" if result.side == "residual" else f"on the {result.side} side of {own}"
        )
        say(f"Scaling {described(node.name, node.label, node.kind)} {where}")
    if result.freeze_others:
        but = f" but {', '.join(result.heads)}" if result.heads else ""
        say(f"All heads{but} keep their clean patterns")


def sweep(graph: Graph, result: Sweep) -> None:
    tokens = graph.tokens
    _edits(graph, result)
    say(f"The control is the median of {len(result.runs[0].controls)} random directions of the same norm")
    target, against = quote(result.target.token), graph.against
    logit = "logit" if against is None else f"logit less {quote(against.token)}"
    table(
        [">scale", f">p({target})", ">control", f">{logit}", "top predictions"],
        [
            (f"{r.scale:g}", chance(r.probability), chance(r.control), f"{r.logit:+.2f}", listed(r.top[:3]))
            for r in result.runs
        ],
    )
    if result.heads:
        heading("Attention")
        by_pair = zip(*(run.attention for run in result.runs), strict=True)
        table(
            ["head", "query", "key", ">before", *(f">scale {run.scale:g}" for run in result.runs)],
            [
                (
                    changes[0].head,
                    place(tokens, changes[0].query),
                    place(tokens, changes[0].key),
                    *(f"{value:.3f}" for value in (changes[0].before, *(change.after for change in changes))),
                )
                for changes in by_pair
            ],
        )
