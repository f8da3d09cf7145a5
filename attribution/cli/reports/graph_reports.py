"""A graph's summary, edges, paths and supernodes as text for a person."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from statistics import mean
from typing import cast

from attribution.cli.output import heading, say, table
from attribution.cli.reports.dictionary_reports import focus_notice
from dictionaries.sites import INPUTS, Place
from dictionaries.storage.manifest import at_revision
from graphs import (
    Component,
    Edge,
    Graph,
    HeadEffect,
    Info,
    NodePath,
    Prediction,
    Provenance,
    QKEdge,
    Supernode,
)
from graphs.schema.tables import SublayerFit
from graphs.schema.tokens import quote
from graphs.wording.labels import described
from graphs.wording.numbers import chance, signed
from graphs.wording.reasons import named, place

_NEAR = 0.15  # of a change
_SHOWN_TOKENS = 60
_SHOWN_HEADS = 3
_SHOWN_MEMBERS = 6
_TOKEN_FEATURES = {
    "": "",
    "trained": " of what token features leave",
    "fitted": ", with token features fitted to the errors",
}


def _placed(tokens: Iterable[tuple[int, str]]) -> str:
    places = [f"{position}:{quote(token)}" for position, token in tokens]
    if len(places) > _SHOWN_TOKENS:
        half = _SHOWN_TOKENS // 2
        places[half:-half] = [f"... {len(places) - 2 * half} more (--json lists them) ..."]
    return " ".join(places)


def prompt(graph: Graph) -> None:
    tokens = graph.tokens
    say(f"Tokens        {_placed(enumerate(tokens))}")
    position = graph.provenance.position
    where = "" if position == len(tokens) - 1 else f"after {place(tokens, position)}: "
    say(f"Predictions   {where}{listed(graph.predictions[:5])}")
    if twin := graph.provenance.counterfactual:
        changed = ((i, text) for i, text in enumerate(graph.twin_tokens) if twin[i] != graph.token_ids[i])
        say(f"Twin          has {_placed(changed)}, and predicts {listed(graph.info().twin_predictions[:3])}")


def difference(provenance: Provenance) -> None:
    """What a graph against a twin explains, and how well its effects add up to that."""
    if not provenance.counterfactual or provenance.embedding_effect is None:
        return
    here, on_twin = provenance.explained
    change = here - on_twin
    say(f"Difference    {signed(change)}: it is {signed(here)} here, and {signed(on_twin)} on the twin")
    how = estimated(provenance.steps, provenance.embedding_effect, change)
    say(f"Effects       are against the twin, {how}")


def targets(found: Info) -> str:
    first, *others = found.outputs
    if found.targets:
        baseline = "the mean logit" if found.against is None else f"the logit of {quote(found.against.token)}"
        logits = (f"logit:{t.token_id} {quote(t.token)} {chance(t.probability)}" for t in found.targets)
        if weights := found.provenance.target_weights:
            weighted = (f"{weight:+g} x {logit}" for weight, logit in zip(weights, logits, strict=True))
            return f"the sum of {', '.join(weighted)}; each less {baseline}"
        return f"{', '.join(logits)}; less {baseline}"
    if found.provenance.metric is not None:
        total = sum(output.value for output in found.outputs)
        return first.label if found.twin_tokens else f"{first.label}, which is {signed(total)}"
    if first.kind == "query":
        keys = " less ".join(f"{node.name} {quote(found.tokens[node.position])}" for node in others)
        query = f"{first.name} {quote(found.tokens[first.position])}"
        return f"the score {'' if found.twin_tokens else signed(first.value) + ' '}of {query} for {keys}"
    value = "" if found.twin_tokens else f", with the value {signed(first.value)}"
    return described(first.name, first.label, first.kind) + value


def info(graph: Graph) -> None:
    found = graph.info()
    provenance = graph.provenance
    covered = (
        f"; that covers {provenance.focused_share:.0%} of this prompt's tokens" if provenance.focus else ""
    )
    explained = [value for value in provenance.variance_explained if value is not None]
    weights = (
        "" if provenance.weights_dtype == provenance.dtype else f", from {provenance.weights_dtype} weights"
    )
    model = at_revision(provenance.model, provenance.model_revision)
    say(f"Model         {model} ({provenance.dtype}{weights})")
    if provenance.basis == "writes":
        say("Dictionaries  none: the nodes are the model's own heads, MLPs and neurons, so there is no error")
    elif provenance.dictionaries_kind == "tokens":
        say("Dictionaries  none: the nodes are token features, and all else in the stream is error")
    else:
        kind = provenance.dictionaries_kind + _TOKEN_FEATURES[provenance.token_features]
        kind = _of_sublayers(provenance) if provenance.sublayers else kind
        say(f"Dictionaries  {provenance.dictionaries or 'SAE objects'} ({kind})")
        say(f"Focus         {focus_notice(provenance.focus)}{covered}")
    prompt(graph)
    say(f"Targets       {targets(found)}")
    difference(provenance)
    say(
        f"Graph         {found.nodes:,} of {provenance.n_candidates:,} nodes, {found.edges:,} edges "
        f"({provenance.reading} reading), {found.term_matrices} QK term matrices"
        + (f", {found.supernodes:,} supernodes" if found.supernodes else "")
        + (f", {found.sweeps:,} steering sweeps" if found.sweeps else "")
    )
    say(
        f"Dropped       {found.dropped.nodes:,} nodes with {found.dropped.effect:.1%} of the effect's size; "
        f"{found.dropped.weight:.1%} of the kept nodes' input"
    )
    if provenance.revisions:
        say(f"Since traced  {'; '.join(provenance.revisions)}")
    if explained:
        parts = provenance.by_token_features
        apart = f", of which token features give {min(parts):.2f} to {max(parts):.2f}" if parts else ""
        say(
            f"Fit           variance explained {min(explained):.2f} to {max(explained):.2f} on this prompt"
            + apart
        )
    for i, (kind, rows) in enumerate(_by_dictionary(provenance).items()):
        shown = ", ".join(f"L{row.layer} {_explained(row.variance_explained)}" for row in rows)
        say(f"{'' if i else 'Fit':14}variance explained on this prompt by each {kind}: {shown}")
    if provenance.sublayers:
        l0 = mean(row.l0 for row in provenance.sublayers)
        say(f"              {l0:,.0f} features are active at a token, in the mean dictionary")
    if provenance.undecomposed:
        layers = ", ".join(map(str, provenance.undecomposed))
        say(f"No dictionary in layers {layers}: each residual there is one component, and counts as error")
    if provenance.added_to_older:
        shares = ", ".join(f"{share:.0%}" for share in provenance.added_to_older)
        last = provenance.n_layers - 1
        say(f"In no edge    the share of blocks 1-{last}'s output that goes to older features: {shares}")
    for message in provenance.warnings:
        say(f"Warning       {message}")
    heading("What the graph leaves unexplained")
    if provenance.basis == "writes":
        _shares_of_writes(found)
    else:
        _shares_of_features(found, bool(provenance.token_features))


def _by_dictionary(provenance: Provenance) -> dict[str, list[SublayerFit]]:
    """The last block's cross-layer transcoder has no later block, and is listed with the others."""
    found: dict[str, list[SublayerFit]] = {}
    for row in provenance.sublayers:
        is_last = row.dictionary == "transcoder" and "cross-layer transcoder" in found
        found.setdefault("cross-layer transcoder" if is_last else row.dictionary, []).append(row)
    return found


def _of_sublayers(provenance: Provenance) -> str:
    kinds = []
    for kind, rows in _by_dictionary(provenance).items():
        reads = cast(Place, rows[0].reads)
        is_told = reads in INPUTS and rows[0].sublayer == "mlp"  # attention's input is never in doubt
        kinds.append(
            f"{len(rows)} {kind}{'s' * (len(rows) > 1)}{f', read {INPUTS[reads]}' if is_told else ''}"
        )
    others = ["the model's own heads and neurons elsewhere"] * (
        len(provenance.sublayers) < 2 * provenance.n_layers
    )
    return "; ".join([*kinds, *others])


def _explained(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}"


def _shares_of_writes(found: Info) -> None:
    scores = found.scores
    table(
        ["score", ">share", "meaning"],
        [
            (
                "replacement",
                f"{scores.replacement:.1%}",
                "of influence reaches the embeddings through kept nodes",
            ),
            ("pruned", f"{scores.pruned:.1%}", "ends in nodes that were not kept"),
            ("completeness", f"{scores.completeness:.1%}", "of incoming weight is from kept nodes"),
        ],
    )
    say("Biases, and what heads write as they rest on the sink, are each node's constant and are left out.")
    heading("Where the effect lies, before pruning")
    table(
        [">layer", ">absolute effect", ">kept"],
        [(row.layer, f"{row.effect:.3g}", f"{row.kept:.0%}") for row in found.layers],
    )


def _shares_of_features(found: Info, has_token_features: bool) -> None:
    scores = found.scores
    constants = [
        ("bias", f"{scores.bias:.1%}", "of incoming weight is from biases, left out above"),
        ("sink", f"{scores.sink:.1%}", "is from the attention sink, left out above"),
    ]
    apart = [
        ("  token features", f"{scores.token_features:.1%}", "of incoming weight, a part of the above"),
        ("  learned features", f"{scores.learned_features:.1%}", "likewise"),
    ]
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
            *(apart if has_token_features else []),
            *([] if found.provenance.sublayers else constants),
        ],
    )
    say(
        f"On the kept nodes alone, circuit-tracer's definitions give a replacement of "
        f"{scores.circuit_tracer_replacement:.1%} and a completeness of "
        f"{scores.circuit_tracer_completeness:.1%}."
    )
    heading("Where the effect lies, before pruning")
    columns = {"features": "features", "errors": "error", "bias": "bias", "sink": "sink", "kept": "kept"}
    if found.provenance.sublayers:
        columns = {"features and heads": "features", "errors": "error", "kept": "kept"}
    if has_token_features:
        columns = {"token features": "token_features", "learned": columns.pop("features"), **columns}
    columns = {"embeddings": "embeddings", **columns}
    layers = [replace(row, features=row.features - row.embeddings) for row in found.layers]
    table(
        [">layer", ">absolute effect", *(f">{title}" for title in columns)],
        [
            (
                row.layer,
                f"{row.effect:.3g}",
                *(f"{x:.0%}" for x in (getattr(row, name) for name in columns.values())),
            )
            for row in layers
        ],
    )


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


def listed(predictions: Sequence[Prediction]) -> str:
    return ", ".join(f"{quote(p.token)} {chance(p.probability)}" for p in predictions)


def estimated(steps: int | str, of_tokens: float, change: float | None) -> str:
    """How effects against a baseline were found. The tokens' own effects should add up to any `change`."""
    how = f"by gradients integrated over {steps} steps" if steps else "by the gradient on the prompt"
    if change is None:
        return how
    sentence = f"{how}. Those of the changed tokens add up to {signed(of_tokens)}"
    if abs(of_tokens - change) <= _NEAR * abs(change):
        return f"{sentence}, which is near the real {signed(change)}"
    remedy = "raise --steps" if steps else "try --estimate integrated"
    return f"{sentence}, which is far from the real {signed(change)}: {remedy}"
