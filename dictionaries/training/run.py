"""A whole training run. At any moment it can be killed, and goes on from what is in its workspace."""

from dataclasses import asdict, replace
from functools import partial
from itertools import accumulate
from pathlib import Path

import torch
from jaxtyping import Float, Int
from sae_lens import TrainingSAE
from torch import Tensor

from dictionaries.corpus import sampling
from dictionaries.corpus.activations import ActivationCache, Role
from dictionaries.corpus.sampling import seeded
from dictionaries.corpus.shards import HeldOut, Shards, focus_shards, focus_tokens, hold_out, split_evenly
from dictionaries.distributed import join_world
from dictionaries.features.description import tokens_to_scan
from dictionaries.language_model import LanguageModel
from dictionaries.products import chosen_precision
from dictionaries.progress import progress
from dictionaries.sites import Site, residual_sites
from dictionaries.storage import folder
from dictionaries.storage.folder import Part
from dictionaries.storage.manifest import Convention, Corpus, Manifest, read_manifest
from dictionaries.training import initialization
from dictionaries.training.loop import TrainingLoop
from dictionaries.training.plan import Plan, Request, Round, make_plan
from dictionaries.training.recipe import Recipe
from dictionaries.training.results import RunText, model_record, write_bare_folder, write_folder
from dictionaries.training.token_features import TokenSubtractor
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
    model = exact_model.in_precision(precision)
    layers = request.chosen_layers(model)
    draft = Manifest(
        kind=request.kind,
        fingerprint="",
        model=model_record(model),
        convention=Convention(model.centred, "none"),
        corpus=Corpus("sampled", (), 0, 0, (), 0, model.text_starts_with_bos),
        settings=settings,
        quality=(),
        precision=precision,
        attention=request.attention,
        only_layers=layers if len(layers) < model.n_layers else (),
    )
    parts = folder.parts(request.kind, request.attention, request.outputs(model))
    prompts = focus_tokens(model, request.focus)
    identity = {"model": exact_model.identity, **request.identity(), **asdict(settings)}
    identity |= {"precision": precision, "layers": layers, "bos": model.text_starts_with_bos}
    with join_world(model.device) as world, workspace(out, identity, overwrite, world) as space:
        if not model.n_layers:
            if world.is_main:
                write_bare_folder(result := space.fresh_result(), draft, model)
                space.publish(result, overwrite)
            world.barrier()
            return read_manifest(space.out)
        sites = [site for part in parts for site in part.all_sites]
        # Token features are fitted in every layer, and a layer's corpus is the same whatever else is trained.
        sites = residual_sites(model.n_layers) if sites[0].is_residual else sites
        shards = Shards(sampling.Recorder(model, sites, settings.context), space.folder, settings.seed)
        if world.is_main and space.plan() is None:  # the run starts for the first time
            plan = make_plan(request, settings, shards, prompts)
            if shards.has_text:  # so that text with nothing to hold out is refused before any work
                _held_out(shards, plan)
            space.save_plan(asdict(plan))
        world.barrier()
        plan = Plan(**(space.plan() or {}))
        rounds = plan.rounds(settings)
        recipe = Recipe(model, parts, settings, rounds[-1].steps.stop, precision)
        if world.size > (fewest := min(map(recipe.batch_size, parts))):
            raise ValueError(f"a batch has {fewest} sequences to share out: use at most that many processes")
        loop = TrainingLoop(recipe, shards.recorder, space.folder / "checkpoints", world)
        tokens = TokenSubtractor(shards.recorder, space.folder, world) if request.token_features else None
        _train_rounds(loop, shards, rounds, prompts, tokens)
        if world.is_main:
            result = space.fresh_result()
            corpus, text = _corpus(request, shards, plan, rounds, settings.width)
            saes = list(loop.results())
            write_folder(result, replace(draft, corpus=corpus), recipe, saes, text, exact_model, tokens)
            space.publish(result, overwrite)
    return read_manifest(space.out)


def _train_rounds(
    loop: TrainingLoop,
    shards: Shards,
    rounds: list[Round],
    prompts: list[list[int]],
    tokens: TokenSubtractor | None,
) -> None:
    """Each round fills the cache, trains every part on it, and but for the last, empties it."""
    world = loop.world
    done = min(loop.steps_done().values())
    for number, current in enumerate(rounds, 1):
        title = f" {number}/{len(rounds)}" if len(rounds) > 1 else ""
        if done < current.steps.stop:
            openings = partial(_openings, shards, current)
            paths = shards.fill(current.shards, world, title, current.contexts, prompts, openings)
            if tokens is not None:
                tokens.subtract(number, paths, shards.seed)
            cache = ActivationCache(paths)
            rows = (cache.column("role") != Role.PREFIX).nonzero()[:, 0]
            loop.fit(cache, rows, current.steps, partial(_initialise, loop), f"Training{title}")
        if world.is_main and current is not rounds[-1]:
            for span in current.shards:
                shards.path(span).unlink(missing_ok=True)
    if tokens is not None:
        tokens.table.open(len(rounds))


def _openings(shards: Shards, current: Round) -> Int[Tensor, "sequence length"]:
    enough = current.shards[: -(-_OPENINGS // len(current.shards[0]))]
    longest = sampling.FOCUS_PREFIX + sampling.FOCUS_TOKENS
    return torch.cat([shards.sequences(span) for span in enough])[:_OPENINGS, :longest]


def _initialise(
    loop: TrainingLoop,
    sae: TrainingSAE,
    part: Part,
    whitening: Whitening,
    examples: Float[Tensor, "site n d_model"],
) -> None:
    """An SAE of the stream starts from that of the layer below, if there is one."""
    settings = loop.recipe.settings
    generator = seeded(settings.seed, "start")
    layer_below = (Site.residual(part.sites[0].block - 1),)
    below = next((other for other in loop.recipe.parts if other.sites == layer_below), None)
    if part.kind == "transcoder":
        initialization.from_pairs(sae, examples, generator)
    elif below is None:
        initialization.from_examples(sae, examples, settings.k, generator)
    else:
        initialization.from_neighbour(sae, whitening, loop.checkpoint(below).load(sae))


def _held_out(shards: Shards, plan: Plan) -> HeldOut:
    span = range(plan.n_trained, plan.n_trained + plan.n_held_out)
    if shards.has_text:
        sequences = shards.text(span)
    else:
        with progress("Sampling held-out text", len(span) * (shards.length - 1)) as bar:
            parts = split_evenly(span, plan.shard)
            sequences = torch.cat([batch.sequences for part in parts for batch in shards.batches(part, bar)])
    return hold_out(sequences, map(shards.sequences, split_evenly(range(plan.n_trained), plan.shard)))


def _corpus(
    request: Request, shards: Shards, plan: Plan, rounds: list[Round], width: int
) -> tuple[Corpus, RunText]:
    """Examples come from the first shards of the last round, and from all focus contexts."""
    names, last, per_sequence = request.sources.names, rounds[-1], shards.length - 1
    before = accumulate((len(span) * per_sequence for span in last.shards), initial=0)
    scanned = [
        shards.path(span) for span, n in zip(last.shards, before, strict=False) if n < tokens_to_scan(width)
    ]
    focus = [shards.path(span, focus=True) for each in rounds for span in focus_shards(each.contexts)]
    cache, held_out = ActivationCache(scanned + focus), _held_out(shards, plan)
    corpus = Corpus(
        source="text" if names else "sampled",
        files=names,
        tokens=plan.n_trained * per_sequence,
        held_out_tokens=int(held_out.unseen.sum()),
        focus=request.focus,
        focus_tokens=int((cache.column("role") == Role.FOCUS).sum()),
        starts_with_bos=shards.recorder.model.text_starts_with_bos,
    )
    return corpus, RunText(cache, held_out, held_out, _openings(shards, rounds[0]))
