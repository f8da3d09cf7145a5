"""Commands that make and measure dictionaries."""

from pathlib import Path
from typing import Any, get_args

import click
from click.core import ParameterSource

import attribution
from attribution.cli import options
from attribution.cli.output import print_json, say
from attribution.cli.reports import dictionary_reports
from attribution.inputs import defaults
from dictionaries.storage.manifest import Architecture, AttentionKind, DictionaryKind, Precision
from dictionaries.training.presets import PRESETS

_ADAPTING = ("focus", "tokens", "seed", "overwrite", "revision", "device", "device_map", "dtype", "precision")
_EVALUATING = (
    *("model", "revision", "device", "device_map", "dtype", "dictionaries_dtype"),
    *("token_features", "allow_other_weights"),
)
_PLANNED = ("source", "repository", "model", "layers", "download_bytes", "memory_bytes", "warnings")
_PRESETS = ", ".join(f"{name} {preset.tokens:,}" for name, preset in PRESETS.items())


@click.command()
@click.argument("model", required=False)
@click.option("--out", type=options.PATH, required=True, help="A new folder for the dictionaries.")
@click.option(
    "--kind",
    type=click.Choice(get_args(DictionaryKind)),
    default="sae",
    help="An SAE a layer, one crosscoder, or a transcoder for each MLP.",
)
@click.option(
    "--attention",
    type=click.Choice(get_args(AttentionKind)),
    help="Beside transcoders: SAEs of attention's output, multi-token transcoders, or the bare heads.  "
    "[default: sae]",
)
@click.option(
    "--preset", type=click.Choice(list(PRESETS)), default=defaults.PRESET, help=f"Tokens: {_PRESETS}."
)
@click.option(
    "--token-features",
    is_flag=True,
    help="Measure directions for tokens and positions, and learn only the rest. Best for new prompts.",
)
@click.option(
    "--layers",
    type=options.Layers(),
    help="Train only these, such as 5,12-14. The heads of block L read layer L.  [default: all]",
)
@options.corpus
@click.option("--focus", metavar="PROMPT", multiple=True, help="Add contexts around its tokens. Repeats.")
@click.option("--from", "source", type=options.PATH, help="Adapt these dictionaries to the focus prompts.")
@click.option("--tokens", type=int, help="How many tokens to train on.  [default: the preset's]")
@click.option("--epochs", type=int, help="Passes over them. The model runs once.  [default: the preset's]")
@click.option("--width", type=int, help="Features born in a layer.  [default: the preset's]")
@click.option("--k", type=int, default=defaults.K, help="Of those, how many are active at a position.")
@click.option("--context", type=int, help="Tokens in a training sequence.  [default: the preset's]")
@click.option(
    "--architecture",
    type=click.Choice(get_args(Architecture)),
    default="sparse-topk",
    help="All but the first are stock sae_lens.",
)
@click.option("--seed", type=int, default=0, help="Decides the samples and the first weights.")
@click.option(
    "--cache-gb", type=float, default=defaults.CACHE_GB, help="Disk space for residuals while it runs."
)
@click.option(
    "--precision",
    type=click.Choice(["auto", *get_args(Precision)]),
    default="auto",
    help="Of the large matrix products. auto takes bfloat16 where the device has it.",
)
@click.option("--overwrite", is_flag=True, help="Replace dictionaries, or another unfinished run, at --out.")
@options.revision
@options.placement
@options.dtype
@options.bos
@options.as_json
@click.pass_context
def train(
    ctx: click.Context, /, model: str | None, out: Path, source: Path | None, as_json: bool, **settings: Any
) -> None:
    """Train dictionaries for MODEL, a Hugging Face name or a folder.

    Without --text or --dataset, the model samples its own corpus. If the run is killed, the same command
    resumes it. With --from, MODEL is only needed if the model has moved.
    """
    if source is not None:
        for option in ctx.command.params:
            given = ctx.get_parameter_source(option.name or "") is not ParameterSource.DEFAULT
            if given and option.name in settings and option.name not in _ADAPTING:
                raise click.UsageError(
                    f"--from keeps the settings and corpus of {source}: leave out {option.opts[0]}"
                )
        manifest = attribution.adapt(source, out, model=model, **{name: settings[name] for name in _ADAPTING})
    elif model is None:
        raise click.UsageError("give a MODEL to train for, or dictionaries to adapt with --from")
    else:
        manifest = attribution.train(model, out, **settings)
    if not options.is_leader():
        return
    if as_json:
        print_json(manifest)
    else:
        dictionary_reports.quality(manifest)
        say()
        say(f"Saved in {out}")


@click.command()
@click.argument("dictionaries")
@options.corpus
@click.option("--tokens", type=int, help="The most to measure on.  [default: all held out, or 25000]")
@click.option(
    "--loss-tokens", type=int, default=defaults.LOSS_TOKENS, help="How many of them for the losses."
)
@click.option(
    "--plan", is_flag=True, help="Only say what would be fetched from the hub, and how large it is."
)
@options.token_features
@options.moved_model
@options.other_weights
@options.placement
@options.dtype
@options.dictionaries_dtype
@options.as_json
def evaluate(dictionaries: str, plan: bool, as_json: bool, **text: Any) -> None:
    """Measure how well DICTIONARIES, which are SAEs or transcoders, rebuild each layer.

    Without --text or --dataset, the text is what training held out, or else the model's own samples.
    """
    loading = {name: text.pop(name) for name in _EVALUATING}
    if plan:
        _show_plans(dictionaries, loading, as_json)
        return
    result = attribution.Tracer.load(dictionaries, **loading).evaluate(**text)
    if as_json:
        print_json(result)
    else:
        dictionary_reports.evaluation(result)


def _show_plans(dictionaries: str, loading: dict[str, Any], as_json: bool) -> None:
    import torch

    from attribution.models.loading import outline
    from dictionaries.collection import Dictionaries

    dtype = getattr(torch, loading["dictionaries_dtype"] or loading["dtype"])
    d_model = None
    if loading["model"] is not None:
        d_model = outline(loading["model"], loading["revision"]).config.get_text_config().hidden_size
    plans = Dictionaries.plan(dictionaries, dtype=dtype, d_model=d_model)
    if as_json:
        print_json([{name: getattr(plan, name) for name in _PLANNED} for plan in plans])
        return
    for plan in plans:
        say(" ".join([str(plan), *(f"{doubt}." for doubt in plan.warnings)]))
    if not plans:
        say(f"{dictionaries} is on this machine, so nothing would be fetched.")
