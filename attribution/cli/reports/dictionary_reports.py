"""Dictionaries and their features as text for a person."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from attribution.cli.output import heading, say, table
from graphs import Example, Feature, TokenValue
from graphs.schema.tokens import quote

if TYPE_CHECKING:
    from dictionaries import Evaluation, Manifest

_ARCHITECTURES = {"sparse-topk": "TopK", "topk": "TopK", "batchtopk": "BatchTopK", "jumprelu": "JumpReLU"}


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
    what = (
        "A weakly causal crosscoder"
        if manifest.kind == "crosscoder"
        else f"{_ARCHITECTURES[settings.architecture]} SAEs"
    )
    say(f"{what} for {manifest.model.name}: {settings.width:,} features a layer, {settings.k} active")
    say(f"Trained on {corpus.tokens:,} tokens {source}{extra}")
    say(f"Focus: {focus_notice(corpus.focus)}")
    if manifest.adaptations:
        say(f"Adapted: features from number {manifest.adaptations[-1].width} on are new; no other changed")
    heading(f"Quality on {corpus.held_out_tokens:,} held-out tokens")
    table(
        [">layer", ">variance explained", ">L0", ">never fired"],
        [(q.layer, f"{q.variance_explained:.3f}", f"{q.l0:.1f}", f"{q.dead:.1%}") for q in manifest.quality],
    )


def evaluation(result: "Evaluation") -> None:
    say(f"On {result.tokens:,} tokens of {result.text}")
    say(
        f"Losses are in nats, on the first {result.loss_tokens:,}; the model's own is {result.clean_loss:.3f}"
    )
    say()
    table(
        [
            ">layer",
            ">variance explained",
            ">L0",
            ">never fired",
            ">spliced loss",
            ">mean-ablated",
            ">recovered",
        ],
        [
            (
                row.layer,
                f"{row.variance_explained:.3f}",
                f"{row.l0:.1f}",
                f"{row.dead:.1%}",
                f"{row.loss:.3f}",
                f"{row.ablated_loss:.3f}",
                f"{row.loss_recovered:.1%}",
            )
            for row in result.layers
        ],
    )


def _density(feature: Feature) -> str:
    return f"{100 * feature.density:.2g}%" if feature.density < 0.1 else f"{feature.density:.0%}"


def _peak(example: Example, before: int) -> str:
    tokens = example.tokens
    peak = example.peak
    return "".join([*tokens[max(0, peak - before) : peak], f"[{tokens[peak]}]", *tokens[peak + 1 : peak + 2]])


def feature_list(features: Sequence[Feature]) -> None:
    if not features:
        say("No feature matches.")
        return
    rows = [(f.name, f.label, _density(f), *(_peak(top, 6) for top in f.examples[:1])) for f in features]
    table(["name", "label", ">density", "top example"], rows)


def feature_cards(features: Sequence[Feature]) -> None:
    def listed(values: Sequence[TokenValue], form: str) -> str:
        return ", ".join(f"{quote(value.token)} {value.value:{form}}" for value in values)

    def marked(example: Example) -> str:
        pairs = zip(example.tokens, example.activations, strict=True)
        return "".join(f"[{token}|{value:.1f}]" if value else token for token, value in pairs)

    for feature in features:
        say(f"{feature.name}  {feature.label}", "bold")
        if feature.label != feature.automatic_label:
            say(f"Otherwise   {feature.automatic_label}")
        is_bare_neuron = feature.driven_by and not feature.firings
        if not is_bare_neuron:
            say(f"Density     {_density(feature)} of tokens ({feature.firings:,} firings)")
            say(f"Fires on    {listed(feature.fires_on, '.0%')}")
            say(f"After       {listed(feature.fires_after, '.0%')}")
        if feature.driven_by:
            say(
                f"Driven by   {listed(feature.driven_by, '+.1f')} (standard deviations; chance gives about 4)"
            )
        say(f"Promotes    {listed(feature.promotes, '+.2f')}")
        say(f"Suppresses  {listed(feature.suppresses, '+.2f')}")
        rows = [
            (("top" if e.quantile == 1 else f"{e.quantile:.0%}") + ", focus" * e.focus, marked(e))
            for e in feature.examples
        ]
        if is_bare_neuron:
            say("These are from its weights. `qktrace features --model MODEL --scan` finds examples.")
        else:
            table(["quantile", "example, with [token|activation]"], rows)
        say()
