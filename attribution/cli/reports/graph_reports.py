"""What a graph is of, and how much it explains, as text for a person."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from statistics import mean
from typing import cast

from attribution.cli.output import heading, say, table
from attribution.cli.reports.dictionary_reports import focus_notice
from dictionaries.sites import INPUTS, Place
from dictionaries.storage.manifest import at_revision
from graphs import Graph, Info, Prediction, Provenance
from graphs.schema.tables import SublayerFit
from graphs.schema.tokens import quote
from graphs.wording.labels import described
from graphs.wording.numbers import chance, signed
from graphs.wording.reasons import place

_NEAR = 0.15  # of a change
_SHOWN_TOKENS = 60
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


def _scores(rows: Iterable[tuple[str, float, str]]) -> None:
    table(["score", ">share", "meaning"], [(name, f"{share:.1%}", meaning) for name, share, meaning in rows])


def _layers(found: Info, columns: Mapping[str, str]) -> None:
    """`columns` has the names of a layer's shares, by their titles."""
    heading("Where the effect lies, before pruning")
    layers = [replace(row, features=row.features - row.embeddings) for row in found.layers]
    rows = [
        (row.layer, f"{row.effect:.3g}", *(f"{getattr(row, name):.0%}" for name in columns.values()))
        for row in layers
    ]
    table([">layer", ">absolute effect", *(f">{title}" for title in columns)], rows)


def _shares_of_writes(found: Info) -> None:
    scores = found.scores
    rows = [
        ("replacement", scores.replacement, "of influence reaches the embeddings through kept nodes"),
        ("pruned", scores.pruned, "ends in nodes that were not kept"),
        ("completeness", scores.completeness, "of incoming weight is from kept nodes"),
    ]
    _scores(rows)
    say("Biases, and what heads write as they rest on the sink, are each node's constant and are left out.")
    _layers(found, {"kept": "kept"})


def _shares_of_features(found: Info, has_token_features: bool) -> None:
    scores = found.scores
    rows = [
        ("replacement", scores.replacement, "of influence reaches the embeddings through features"),
        ("error", scores.error, "ends in error nodes"),
        ("pruned", scores.pruned, "ends in nodes that were not kept"),
        ("completeness", scores.completeness, "of incoming weight is from kept features and embeddings"),
    ]
    if has_token_features:
        rows.append(("  token features", scores.token_features, "of incoming weight, a part of the above"))
        rows.append(("  learned features", scores.learned_features, "likewise"))
    if found.provenance.sublayers:
        columns = {"features and heads": "features", "errors": "error", "kept": "kept"}
    else:
        rows.append(("bias", scores.bias, "of incoming weight is from biases, left out above"))
        rows.append(("sink", scores.sink, "is from the attention sink, left out above"))
        columns = {"features": "features", "errors": "error", "bias": "bias", "sink": "sink", "kept": "kept"}
    _scores(rows)
    say(
        f"On the kept nodes alone, circuit-tracer's definitions give a replacement of "
        f"{scores.circuit_tracer_replacement:.1%} and a completeness of "
        f"{scores.circuit_tracer_completeness:.1%}."
    )
    if has_token_features:
        columns = {"token features": "token_features", "learned": columns.pop("features"), **columns}
    _layers(found, {"embeddings": "embeddings", **columns})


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
