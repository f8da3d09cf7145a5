"""A graph's edges, heads, paths and supernodes as text for a person."""

from collections.abc import Sequence

from attribution.cli.output import heading, say, table
from graphs import Component, Edge, Graph, HeadEffect, NodePath, QKEdge, Supernode
from graphs.schema.tokens import quote
from graphs.wording.labels import described
from graphs.wording.numbers import signed
from graphs.wording.reasons import named, place

_SHOWN_HEADS = 3
_SHOWN_MEMBERS = 6


def edges_through_attention(graph: Graph, target: str, found: Sequence[tuple[Component, float]]) -> None:
    say(f"Edges into {target}, each summed over all paths through frozen attention, as in circuit-tracer")
    say("They are of the prompt alone, with no twin, and a logit is taken less the mean logit.")
    say()
    rows = [
        (named(source), quote(graph.tokens[source.node.position]), signed(weight)) for source, weight in found
    ]
    table(["source", "on", ">weight"], rows)


def edges(graph: Graph, found: Sequence[Edge], head: str | None) -> None:
    tokens = graph.tokens
    members = {supernode.name: supernode.nodes for supernode in graph.supernodes()}

    def end(name: str) -> tuple[str, str]:
        if name in members:
            positions = sorted({graph.node(member).position for member in members[name]})
            return name, " ".join(quote(tokens[position]) for position in positions)
        node = graph.node(name)
        return described(node.name, node.label, node.kind), quote(tokens[node.position])

    def loadings(edge: Edge) -> str:
        ranked = sorted(edge.heads.items(), key=lambda item: (item[0] != head, -abs(item[1])))
        shown = [f"{name} {signed(value)}" for name, value in ranked[:_SHOWN_HEADS] if value]
        others = sum(value for _, value in ranked[_SHOWN_HEADS:])
        return ", ".join(shown + ([f"others {signed(others)}"] if others else []))

    if not found:
        say("No edge of the graph matches. A pruned one need not be zero: `qktrace expand` adds more.")
        return
    table(
        ["source", "at", "target", "at", ">weight", ">residual", ">mlp", "head loadings"],
        [
            (*end(e.source), *end(e.target), *map(signed, (e.weight, e.residual, e.mlp)), loadings(e))
            for e in found
        ],
    )


def qk_edges(graph: Graph, found: Sequence[QKEdge]) -> None:
    if not found:
        say("No query or key edge matches. A graph has those of the few heads whose terms it stores.")
        say("For any other, use `qktrace qk --versus rest --marginal query` or `--marginal key`.")
        return
    tokens = graph.tokens
    table(
        ["source", "side", "of head", "query", "key", ">marginal", ">contrast", ">importance"],
        [
            (
                described(edge.source, edge.label, edge.kind),
                edge.side,
                edge.head,
                place(tokens, edge.query),
                place(tokens, edge.key),
                *map(signed, (edge.weight, edge.contrast, edge.importance)),
            )
            for edge in found
        ],
    )
    say()
    say("The marginal is what the source adds to the key's score. The contrast is that less what the same")
    say("writer adds to the strongest rival's, so on the key side it may come mostly from the rival.")


def nodes(graph: Graph, names: Sequence[str]) -> None:
    found = map(graph.node, names)
    table(
        ["node", ">activation", ">effect"],
        [(described(n.name, n.label, n.kind), f"{n.activation:.3g}", signed(n.effect)) for n in found],
    )


def heads(graph: Graph, found: Sequence[HeadEffect]) -> None:
    tokens = graph.tokens

    def figures(row: HeadEffect) -> list[str]:
        if row.twin_attention is None or row.by_attention is None:
            return [f"{row.attention:.3f}", signed(row.effect)]
        return [
            f"{row.attention:.3f}",
            f"{row.twin_attention:.3f}",
            signed(row.effect),
            signed(row.by_attention),
        ]

    columns = [">in the twin", ">effect", ">by attention"] if graph.twin_tokens else [">effect"]
    table(
        ["head", "query", "key", ">attention", *columns, "role"],
        [
            (h.head, place(tokens, h.query), place(tokens, h.key), *figures(h), ", ".join(h.roles))
            for h in found
        ],
    )
    if graph.twin_tokens:
        say()
        say('Effects are against the twin. "By attention" is the part that the change in attention gives.')


def account(graph: Graph, name: str) -> str:
    node = graph.node(name)
    kept = sum(edge.weight for edge in graph.edges(target=name))
    return (
        f"{described(node.name, node.label, node.kind)}: value {signed(node.value)} = edges {signed(kept)}, "
        f"dropped {signed(node.dropped)}, constant {signed(node.constant)}"
    )


def paths(graph: Graph, found: Sequence[NodePath]) -> None:
    if not found:
        say("No path of the graph joins them.")
    tokens = graph.tokens
    for number, path in enumerate(found, 1):
        (heading if number > 1 else lambda line: say(line, "bold"))(
            f"{number}. Strength {path.strength:+.2e}, {path.share:.2%} of all the paths"
        )
        rows = []
        for name, edge in zip(path.nodes, [None, *path.edges], strict=True):
            node = graph.node(name)
            how = ("", "") if edge is None else (signed(edge.weight), _mostly_through(edge))
            rows.append((described(node.name, node.label, node.kind), quote(tokens[node.position]), *how))
        table(["node", "at", ">weight in", "mostly through"], rows)


def _mostly_through(edge: Edge) -> str:
    parts = {"residual": edge.residual, "MLP": edge.mlp, **{f"head {h}": x for h, x in edge.heads.items()}}
    return max(parts, key=lambda part: abs(parts[part]))


def supernodes(graph: Graph, found: Sequence[Supernode], top: int) -> None:
    if not found:
        say("The graph has no supernodes: make some with --set. --auto joins only features that are alike.")
        return
    n_nodes = graph.info().nodes
    grouped = sum(len(supernode.nodes) for supernode in found)
    say(f"Supernodes: {len(found):,}, with {grouped:,} of the {n_nodes:,} nodes", "bold")

    def members(nodes: Sequence[str]) -> str:
        more = len(nodes) - _SHOWN_MEMBERS
        return " ".join(nodes[:_SHOWN_MEMBERS]) + (f" and {more} more" if more > 0 else "")

    table(
        ["supernode", ">effect", "nodes"], [(s.name, signed(s.effect), members(s.nodes)) for s in found[:top]]
    )
