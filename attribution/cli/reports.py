"""Graphs, terms and sweeps as text for a person."""

from collections.abc import Mapping, Sequence
from typing import Literal

from attribution.cli.dictionary_reports import focus_notice
from attribution.cli.output import chance, heading, say, signed, table
from attribution.steering.results import Sweep
from graphs import Component, Edge, Graph, HeadEffect, HeadLoading, Prediction, Term, TermMatrix
from graphs.names import NodeName
from graphs.tokens import quote

_SHOWN_TOKENS = 60
_SHOWN_HEADS = 3


def place(tokens: Sequence[str], position: int) -> str:
    return f"{position} {quote(tokens[position])}"


def _listed(predictions: Sequence[Prediction]) -> str:
    return ", ".join(f"{quote(p.token)} {chance(p.probability)}" for p in predictions)


def _described(name: str, label: str, kind: str) -> str:
    return name if label == kind else f"{name} {label}"


def prompt(graph: Graph) -> None:
    tokens = graph.tokens
    places = [f"{position}:{quote(token)}" for position, token in enumerate(tokens)]
    if len(places) > _SHOWN_TOKENS:
        half = _SHOWN_TOKENS // 2
        places[half:-half] = [f"... {len(places) - 2 * half} more (--json lists them) ..."]
    say(f"Tokens        {' '.join(places)}")
    say(f"Predictions   {_listed(graph.predictions[:5])}")


def info(graph: Graph) -> None:
    found, made, scores = graph.info(), graph.provenance, graph.scores
    baseline = "the mean logit" if found.against is None else f"the logit of {quote(found.against.token)}"
    targets = ", ".join(f"logit:{t.token_id} {quote(t.token)} {chance(t.probability)}" for t in found.targets)
    covered = f"; that covers {made.focused_share:.0%} of this prompt's tokens" if made.focus else ""
    explained = [value for value in made.variance_explained if value is not None]
    say(f"Model         {made.model} ({made.dtype})")
    say(f"Dictionaries  {made.dictionaries or 'SAE objects'} ({made.dictionaries_kind})")
    say(f"Focus         {focus_notice(made.focus)}{covered}")
    prompt(graph)
    say(f"Targets       {targets}; less {baseline}")
    say(
        f"Graph         {found.nodes:,} of {made.n_candidates:,} nodes, {found.edges:,} edges "
        f"({made.reading} reading), {found.term_matrices} QK term matrices"
    )
    if explained:
        say(f"Fit           variance explained {min(explained):.2f} to {max(explained):.2f} on this prompt")
    if made.undecomposed:
        layers = ", ".join(map(str, made.undecomposed))
        say(f"No dictionary in layers {layers}: each residual there is one component, and counts as error")
    if made.added_to_older:
        shares, last = ", ".join(f"{share:.0%}" for share in made.added_to_older), made.n_layers - 1
        say(f"In no edge    the share of blocks 1-{last}'s output that goes to older features: {shares}")
    for message in made.warnings:
        say(f"Warning       {message}")
    heading("What the graph leaves unexplained")
    table(
        ["score", ">share", "meaning"],
        [
            (
                "replacement",
                f"{scores.replacement:.1%}",
                "of influence reaches the embeddings through features",
            ),
            ("error", f"{scores.error:.1%}", "ends in error nodes"),
            ("pruned", f"{scores.pruned:.1%}", "ends in nodes that were not kept"),
            (
                "completeness",
                f"{scores.completeness:.1%}",
                "of incoming weight is from kept features and embeddings",
            ),
            ("bias", f"{scores.bias:.1%}", "of incoming weight is from biases, left out above"),
            ("sink", f"{scores.sink:.1%}", "is from the attention sink, left out above"),
        ],
    )


def edges(graph: Graph, found: Sequence[Edge], head: str | None) -> None:
    tokens = graph.tokens

    def end(name: str) -> tuple[str, str]:
        node = graph.node(name)
        return _described(node.name, node.label, node.kind), quote(tokens[node.position])

    def loadings(edge: Edge) -> str:
        ranked = sorted(edge.heads.items(), key=lambda item: (item[0] != head, -abs(item[1])))
        shown = [f"{name} {signed(value)}" for name, value in ranked[:_SHOWN_HEADS] if value]
        others = sum(value for _, value in ranked[_SHOWN_HEADS:])
        return ", ".join(shown + ([f"others {signed(others)}"] if others else []))

    if not found:
        say("No edge of the graph matches.")
        return
    table(
        ["source", "at", "target", "at", ">weight", ">residual", ">mlp", "head loadings"],
        [
            (*end(e.source), *end(e.target), *map(signed, (e.weight, e.residual, e.mlp)), loadings(e))
            for e in found
        ],
    )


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
        return [] if component is None else [_described(component.name, component.label, component.kind)]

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
    say(
        f"Head {matrix.head}, query {place(tokens, matrix.query)}, key {place(tokens, matrix.key)}: "
        f"attention {matrix.attention:.3f}, score {signed(matrix.score)} "
        f"({signed(matrix.sink_gap)} from the sink's)"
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
        say(f"Scaling {_described(node.name, node.label, node.kind)} {where}")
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
            (f"{r.scale:g}", chance(r.probability), chance(r.control), f"{r.logit:+.2f}", _listed(r.top[:3]))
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
