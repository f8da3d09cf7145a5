"""A whole training run. At any moment it can be killed, and goes on from what is in its workspace."""

from dataclasses import asdict
from functools import partial
from itertools import accumulate
from pathlib import Path

import torch
from jaxtyping import Float, Int
from sae_lens import TrainingSAE
from torch import Tensor

from dictionaries.architectures.transcoder import TrainingTranscoder
from dictionaries.corpus import sampling
from dictionaries.corpus.activations import ActivationCache, Role
from dictionaries.corpus.sampling import seeded
from dictionaries.corpus.shards import HeldOut, Shards, focus_shards, focus_tokens, hold_out, split_evenly
from dictionaries.distributed import World, join_world
from dictionaries.features.description import tokens_to_scan
from dictionaries.language_model import LanguageModel
from dictionaries.products import chosen_precision
from dictionaries.progress import progress
from dictionaries.storage.manifest import Corpus, Manifest, read_manifest
from dictionaries.training import initialization
from dictionaries.training.fitting import Fitting
from dictionaries.training.plan import Plan, Request, Round, make_plan
from dictionaries.training.recipe import Recipe
from dictionaries.training.results import Origin, write_bare_folder, write_folder, write_sublayers
from dictionaries.training.sublayers import SublayerRecipe, training_layout
from dictionaries.training.token_features import TokenWork
from dictionaries.training.whitening import Whitening
from dictionaries.training.workspace import workspace

_OPENINGS = 1024  # sequences whose starts serve as the prefixes of focus contexts


@torch.no_grad()
def train_dictionaries(
    exact_model: LanguageModel, out: Path, request: Request, overwrite: bool = False
) -> Manifest:
    """`out` appears whole, at the end. Under torchrun, every process calls this."""
    settings = request.settings(exact_model)
    precision = chosen_precision(request.precision, exact_model.device)
    model = exact_model.hurried(precision)
    layers = request.chosen_layers(model)
    only_layers = layers if len(layers) < model.n_layers else ()
    layout = (
        training_layout(model, request.attention, settings.context, layers) if request.attention else None
    )
    prompts = focus_tokens(model, request.focus)
    identity = {"model": model.weights[0], **request.identity(), **asdict(settings), "precision": precision}
    identity |= {"layers": only_layers} if only_layers else {}
    with join_world(model.device) as world, workspace(out, identity, overwrite, world) as space:
        if not model.n_layers:
            if world.is_main:
                write_bare_folder(result := space.fresh_result(), model, settings)
                space.publish(result, overwrite)
            world.barrier()
            return read_manifest(space.out)
        shards = Shards(
            model if layout is None else model.viewed(layout), space.folder, settings.context, settings.seed
        )
        if world.is_main and space.plan() is None:
            plan = make_plan(request, settings, model, shards, prompts)
            if request.sources.names:  # so that text with nothing to hold out is refused before any work
                _held_out(shards, plan, is_text=True)
            space.save_plan(asdict(plan))
        world.barrier()
        plan = Plan(**(space.plan() or {}))
        rounds = plan.rounds(settings)
        recipe = Recipe(
            model, request.kind, settings, rounds[-1].steps.stop, precision=precision, only_layers=only_layers
        )
        if layout is not None and request.attention is not None:
            recipe = SublayerRecipe(**vars(recipe), layout=layout, attention=request.attention)
        if world.size > (fewest := min(map(recipe.batch_size, recipe.parts.values()))):
            raise ValueError(f"a batch has {fewest} sequences to share out: use at most that many processes")
        fitting = Fitting(recipe, space.folder / "checkpoints", world)
        tokens = TokenWork(model, space.folder, world) if request.token_features else None
        done = min(fitting.steps_done().values())
        for number, current in enumerate(rounds, 1):
            title = f" {number}/{len(rounds)}" if len(rounds) > 1 else ""
            if done < current.steps.stop:
                verb = "Reading" if request.sources.names else "Sampling"
                paths = _fill(shards, current, prompts, world, verb + title)
                if tokens is not None:
                    tokens.subtract(number, paths, settings.seed)
                cache = ActivationCache(paths)
                rows = (cache.column("role") != Role.PREFIX).nonzero()[:, 0]
                fitting.fit(cache, rows, current.steps, partial(_start, fitting), f"Training{title}")
            if world.is_main and current is not rounds[-1]:
                for span in current.shards:
                    shards.path(span).unlink(missing_ok=True)
        if world.is_main:
            result = space.fresh_result()
            if tokens is not None:
                tokens.table.open(len(rounds))
            origin = _origin(request, shards, plan, rounds, settings.width, exact_model)
            if isinstance(recipe, SublayerRecipe):
                write_sublayers(result, recipe, list(fitting.results()), origin)
            else:
                write_folder(result, recipe, list(fitting.results()), origin, tokens)
            space.publish(result, overwrite)
    return read_manifest(space.out)


def _fill(shards: Shards, current: Round, prompts: list[list[int]], world: World, title: str) -> list[Path]:
    """The processes share out the shards that are not on disk yet."""
    focus = focus_shards(current.contexts)
    mine = [span for span in current.shards[world.rank :: world.size] if not shards.path(span).exists()]
    my_focus = [
        span for span in focus[world.rank :: world.size] if not shards.path(span, focus=True).exists()
    ]
    total = sum(map(len, mine)) * (shards.length - 1) + sum(map(len, my_focus)) * sampling.FOCUS_TOKENS
    with progress(title, total, shown=world.is_main) as bar:
        for span in mine:
            shards.make(span, bar)
        world.barrier()
        for span in my_focus:
            shards.make_focus(span, prompts, _openings(shards, current), bar)
    world.barrier()
    return [*map(shards.path, current.shards), *(shards.path(span, focus=True) for span in focus)]


def _openings(shards: Shards, current: Round) -> Int[Tensor, "sequence length"]:
    enough = current.shards[: -(-_OPENINGS // len(current.shards[0]))]
    longest = sampling.FOCUS_PREFIX + sampling.FOCUS_TOKENS
    return torch.cat([shards.sequences(span) for span in enough])[:_OPENINGS, :longest]


def _start(
    fitting: Fitting,
    sae: TrainingSAE,
    layers: range,
    whitening: Whitening,
    examples: Float[Tensor, "layer n d_model"],
) -> None:
    settings = fitting.recipe.settings
    generator = seeded(settings.seed, "start")
    if isinstance(sae, TrainingTranscoder):
        initialization.from_pairs(sae, examples, generator)
    elif layers[0] - 1 not in fitting.recipe.layers or fitting.recipe.kind == "transcoder":
        initialization.from_examples(sae, examples, settings.k, generator)
    else:
        initialization.from_neighbour(
            sae, whitening, fitting.checkpoint(range(layers[0] - 1, layers[0])).load(sae)
        )


def _held_out(shards: Shards, plan: Plan, is_text: bool) -> HeldOut:
    span = range(plan.n_trained, plan.n_trained + plan.n_held_out)
    if is_text:
        sequences = shards.text(span)
    else:
        with progress("Sampling held-out text", len(span) * (shards.length - 1)) as bar:
            parts = split_evenly(span, plan.shard)
            sequences = torch.cat([batch.sequences for part in parts for batch in shards.batches(part, bar)])
    return hold_out(sequences, map(shards.sequences, split_evenly(range(plan.n_trained), plan.shard)))


def _origin(
    request: Request, shards: Shards, plan: Plan, rounds: list[Round], width: int, exact_model: LanguageModel
) -> Origin:
    """Examples come from the first shards of the last round, and from all focus contexts."""
    names, last, per_sequence = request.sources.names, rounds[-1], shards.length - 1
    before = accumulate((len(span) * per_sequence for span in last.shards), initial=0)
    scanned = [
        shards.path(span) for span, n in zip(last.shards, before, strict=False) if n < tokens_to_scan(width)
    ]
    focus = [shards.path(span, focus=True) for each in rounds for span in focus_shards(each.contexts)]
    cache, held_out = ActivationCache(scanned + focus), _held_out(shards, plan, bool(names))
    corpus = Corpus(
        source="text" if names else "sampled",
        files=names,
        tokens=plan.n_trained * per_sequence,
        held_out_tokens=int(held_out.unseen.sum()),
        focus=request.focus,
        focus_tokens=int((cache.column("role") == Role.FOCUS).sum()),
    )
    return Origin(corpus, cache, held_out, held_out, _openings(shards, rounds[0]), exact_model)
