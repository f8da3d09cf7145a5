"""Dictionaries and their features as text for a person."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from attribution.cli.output import heading, say, table
from dictionaries.features.store import PASSING_SCORE
from dictionaries.sites import Sublayer
from dictionaries.storage.manifest import at_revision
from graphs import Example, Feature, TokenValue
from graphs.schema.kinds import OWN_TOKENS, TOKEN_FEATURES, Kind
from graphs.schema.tokens import quote

if TYPE_CHECKING:
    from dictionaries import Evaluation, Manifest
    from dictionaries.evaluation import LayerEvaluation
    from dictionaries.storage.manifest import LayerQuality

_HEADS = 4
_ARCHITECTURES = {"sparse-topk": "TopK", "topk": "TopK", "batchtopk": "BatchTopK", "jumprelu": "JumpReLU"}
_BESIDE = {None: "", "heads": "", "sae": " and attention SAEs", "mtc": " and multi-token transcoders"}


def focus_notice(focus: Sequence[str]) -> str:
    if not focus:
        return "none"
    prompts = "; ".join(map(quote, focus))
    return (
        f"contexts sampled around each token of {prompts} were added to training, and count in labels; "
        "none of them holds that text"
    )


def quality(manifest: "Manifest") -> None:
    corpus = manifest.corpus
    settings = manifest.settings
    source = "sampled from the model" if corpus.source == "sampled" else f"of {', '.join(corpus.files)}"
    extra = f", and {corpus.focus_tokens:,} focus tokens" if corpus.focus else ""
    what = {
        "sae": f"{_ARCHITECTURES[settings.architecture]} SAEs",
        "crosscoder": "A weakly causal crosscoder",
        "transcoder": f"Transcoders{_BESIDE[manifest.attention]}",
    }[manifest.kind]
    model = at_revision(manifest.model.name, manifest.model.revision)
    say(f"{what} for {model}: {settings.width:,} features a layer, {settings.k} active")
    if manifest.only_layers:
        others = "have token features alone" if manifest.token_features else "are not split into features"
        say(f"Layers: {', '.join(map(str, manifest.only_layers))}. The others {others}")
    if (tokens := manifest.token_features) is not None:
        say(f"They learned what is left after 3 token features, with {tokens.classes:,} classes")
    say(f"Trained on {corpus.tokens:,} tokens {source}{extra}")
    say(f"Focus: {focus_notice(corpus.focus)}")
    if manifest.adaptations:
        say(f"Adapted: features from number {manifest.adaptations[-1].width} on are new; no other changed")
    heading(f"Quality on {corpus.held_out_tokens:,} held-out tokens")
    table(*_fit(manifest.quality))


def _fit(layers: Sequence["LayerQuality | LayerEvaluation"]) -> tuple[list[str], list[list[object]]]:
    """A table's columns and rows."""
    columns = [">layer", ">variance explained", ">L0", ">never fired"]
    rows: list[list[object]] = [
        [
            Sublayer(q.layer, q.sublayer) if q.sublayer else q.layer,
            f"{q.variance_explained:.3f}",
            f"{q.l0:.1f}",
            f"{q.dead:.1%}",
        ]
        for q in layers
    ]
    if any(q.by_token_features for q in layers):
        columns[2:2] = ">by token features", ">by learned features"
        for row, q in zip(rows, layers, strict=True):
            row[2:2] = f"{q.by_token_features:.3f}", f"{q.variance_explained - q.by_token_features:.3f}"
    return columns, rows


def evaluation(result: "Evaluation") -> None:
    say(f"On {result.tokens:,} tokens of {result.text}")
    say(
        f"Losses are in nats, on the first {result.loss_tokens:,}; the model's own is {result.clean_loss:.3f}"
    )
    say()
    columns, rows = _fit(result.layers)
    for row, layer in zip(rows, result.layers, strict=True):
        row += f"{layer.loss:.3f}", f"{layer.ablated_loss:.3f}", f"{layer.loss_recovered:.1%}"
    table([*columns, ">spliced loss", ">mean-ablated", ">recovered"], rows)
    if any(layer.sublayer == "mlp" and layer.variance_explained < 0 for layer in result.layers):
        say()
        say("A variance explained under 0 is worse than no dictionary, and often means a wrong input hook.")
        say("For published transcoders, `qktrace trace` tries the other hooks and names one that fits.")


def _density(feature: Feature) -> str:
    if Kind[feature.kind.upper()] in OWN_TOKENS:
        return "-"
    return f"{100 * feature.density:.2g}%" if feature.density < 0.1 else f"{feature.density:.0%}"


def feature_list(features: Sequence[Feature]) -> None:
    if not features:
        say("No feature matches.")
        return
    rows = [
        (f.name, f.label, _density(f), *(top.around_peak(6, 1) for top in f.examples[:1])) for f in features
    ]
    table(["name", "label", ">density", "top example"], rows)
    if any(Kind[feature.kind.upper()] in TOKEN_FEATURES for feature in features):
        say("A token's features and classes have the same number in every layer. They are listed under L1.")


def feature_cards(features: Sequence[Feature]) -> None:
    for feature in features:
        say(f"{feature.name}  {feature.label}", "bold")
        if feature.label != feature.automatic_label:
            say(f"Otherwise   {feature.automatic_label}")
        if Kind[feature.kind.upper()] in OWN_TOKENS:
            _token_card(feature)
        else:
            _card(feature)
        say()


def _listed(title: str, values: Sequence[TokenValue], form: str, note: str = "") -> None:
    if values:
        say(f"{title:12}{', '.join(f'{quote(v.token)} {v.value:{form}}' for v in values)}{note}")


def _token_card(feature: Feature) -> None:
    say("This direction is measured by running the model on the token, so its label needs no test.")
    _listed("Much like", feature.related, ".2f", " (cosines). What holds of this token may hold of those")
    if not feature.related:
        say("It is the token's own part of the direction. What it shares with others is in classes,")
        say("which `qktrace features GRAPH L5:on@6` shows for the token at position 6 of a graph.")


def _card(feature: Feature) -> None:
    def marked(example: Example) -> str:
        pairs = zip(example.texts, example.activations, strict=True)
        return "".join(f"[{token}|{value:.1f}]" if value else token for token, value in pairs if token)

    if (test := feature.test) is not None:
        verdict = "passed" if test.passed else "failed"
        if not test.passed and test.score >= PASSING_SCORE:
            verdict = "failed, because it fired too seldom in the held-out text"
        say(f"Label test  {verdict}: {test.claim}, with r={test.score:.2f}")
    is_bare_neuron = feature.driven_by and not feature.firings
    if not is_bare_neuron:
        say(f"Density     {_density(feature)} of tokens ({feature.firings:,} firings)")
    _listed("Members", feature.related, ".2f")
    _listed("Fires on", feature.fires_on, ".0%")
    _listed("After", feature.fires_after, ".0%")
    _listed("Arrives at", feature.arrives_at, ".0%", " (the destinations; the lines above are of the source)")
    if feature.heads:
        heads = (
            f"{head.head} {head.share:.0%} (weight {head.weight:+.2f})" for head in feature.heads[:_HEADS]
        )
        say(f"Carried by  {', '.join(heads)}")
    _listed("Driven by", feature.driven_by, "+.1f", " (standard deviations; chance gives about 4)")
    _listed("Promotes", feature.promotes, "+.2f")
    _listed("Suppresses", feature.suppresses, "+.2f")
    rows = [
        (("top" if e.quantile == 1 else f"{e.quantile:.0%}") + ", focus" * e.focus, marked(e))
        for e in feature.examples
    ]
    if is_bare_neuron:
        say("These are from its weights. `qktrace features --model MODEL --scan` finds examples.")
    else:
        table(["quantile", "example, with [token|activation]"], rows)
