"""Token features in a training run: they are measured, split into classes, and taken out of the residuals."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import count, islice
from pathlib import Path

import torch
from jaxtyping import Float, Int
from safetensors.torch import load_file, save_file
from torch import Tensor

from dictionaries.corpus.activations import (
    STORED,
    WHOLE_LAST,
    ActivationCache,
    column_of,
    has_tokens_subtracted,
    read_column,
    token_bytes,
)
from dictionaries.corpus.sampling import Recorder, read_size, seeded
from dictionaries.dictionary import centre
from dictionaries.distributed import World
from dictionaries.language_model import LanguageModel
from dictionaries.progress import progress
from dictionaries.sites import Site, residual_sites
from dictionaries.storage.folder import Part
from dictionaries.storage.manifest import TOKENS_FILE, Settings
from dictionaries.tokens.calibrating import calibrate
from dictionaries.tokens.calibration import Calibration, Classes
from dictionaries.tokens.fitting import TokenFeatures
from dictionaries.tokens.measuring import Measured, Measurer, Templates
from dictionaries.training import initialization
from dictionaries.training.recipe import Recipe
from dictionaries.training.whitening import partial_whitening
from graphs.io.atomic import replacing

_SHARD = 1024  # tokens

_CALIBRATION_ROWS = 8192
_CALIBRATION_BYTES = 2**28  # as the residuals are stored

_MOST_CLASSES = 768
_TOKENS_A_CLASS = 16  # at least, on average
_CLASSES_A_TOKEN = 6
_PASSES = 12
_MOST_STEPS = 600
_BATCH = 512
_CHUNK = 1024
_RIDGE = 1e-3


class TokenTable:
    """It grows in numbered stages, so that a resumed run measures its tokens in the same batches."""

    def __init__(self, model: LanguageModel, templates: Templates, folder: Path) -> None:
        self._model = model
        self._folder = folder
        self._measure = Measurer(model, templates)
        self._shards: list[Path] = []
        self.tokens = torch.empty(0, dtype=torch.long)
        self._places = torch.full((0, 2), -1)  # by token id: the shard, and the row in it

    def add(self, stage: int, tokens: Int[Tensor, "n"], world: World, title: str) -> None:
        """The processes share out the tokens that no earlier stage has."""
        self.open(stage - 1)
        new = tokens.unique()
        new = new[~torch.isin(new, self.tokens)]
        shards = list(enumerate(new.split(_SHARD) if len(new) else ()))[world.rank :: world.size]
        mine = {self._path(stage, i): shard for i, shard in shards if not self._path(stage, i).exists()}
        with progress(title, sum(map(len, mine.values())), shown=world.is_main) as bar:
            for path, shard in mine.items():
                measured = torch.cat([batch.to("cpu", STORED) for batch in self._measure.batches(shard)])
                with replacing(path) as partial:
                    save_file({"token": shard.clone(), "measured": measured}, partial)
                bar.update(len(shard))
        world.barrier()
        self.open(stage)

    def open(self, last_stage: int) -> None:
        stages = (self._folder.glob(f"{stage}_*.safetensors") for stage in range(last_stage + 1))
        self._shards = [path for paths in stages for path in sorted(paths)]
        by_shard = [read_column(path, "token").clone() for path in self._shards]
        self.tokens = torch.cat([self.tokens[:0], *by_shard])
        self._places = torch.full((max(self.tokens.tolist(), default=0) + 2, 2), -1)
        for shard, tokens in enumerate(by_shard):
            self._places[tokens, 0] = shard
            self._places[tokens, 1] = torch.arange(len(tokens))

    def __call__(self, tokens: Int[Tensor, "token"]) -> Measured:
        """A token that is not in the table is measured now."""
        model = self._model
        shards, rows = self._places[tokens.cpu().clamp(max=len(self._places) - 1)].T
        found = torch.empty(
            len(tokens), 2, model.n_layers, model.d_model, dtype=model.dtype, device=model.device
        )
        for shard in shards.unique().tolist():
            chosen = (shards == shard).nonzero()[:, 0]
            if shard < 0:
                found[chosen] = self._measure(tokens[chosen])
            else:
                found[chosen] = read_column(self._shards[shard], "measured")[rows[chosen]].to(found)
        return found.sub_(found.mean(-1, keepdim=True)) if model.centred else found  # rounding moved the mean

    def _path(self, stage: int, shard: int) -> Path:
        return self._folder / f"{stage}_{shard:05}.safetensors"


class TokenSubtractor:
    """Takes token features out of a run's residuals: those of the folder `source`, or else new ones."""

    def __init__(self, recorder: Recorder, folder: Path, world: World, source: Path | None = None) -> None:
        self._recorder = recorder
        self._model = model = recorder.model
        self._world = world
        self.file = (source or folder) / TOKENS_FILE
        self._templates = Templates.of(model) if source is None else self._load().templates
        self.table = TokenTable(model, self._templates, folder / "tokens")

    def features(self) -> TokenFeatures:
        return TokenFeatures(self._model, self._load(), True, self.table)

    def subtract(self, stage: int, shards: Sequence[Path], seed: int) -> None:
        """Replaces each shard's residuals by what token features leave. The first stage also calibrates."""
        world = self._world
        cache = ActivationCache(shards)
        places = cache.positions()
        self.table.add(stage, torch.cat([places.token, places.previous]), world, "Measuring tokens")
        if world.is_main and not self.file.exists():
            self._calibrate(cache, seed).save(self.file)
        world.barrier()
        features = self.features()
        mine = [shard for shard in shards[world.rank :: world.size] if not has_tokens_subtracted(shard)]
        with progress("Fitting token features", len(ActivationCache(mine)), shown=world.is_main) as bar:
            for shard in mine:
                bar.update(_subtract(features, shard))
        world.barrier()

    def _load(self) -> Calibration:
        return Calibration.load(self.file, "restore it, or train again")

    def _calibrate(self, cache: ActivationCache, seed: int) -> Calibration:
        """On the corpus's first sequences."""
        model = self._model
        places = cache.positions()
        length = int(places.position.max())
        wanted = min(_CALIBRATION_ROWS, _CALIBRATION_BYTES // token_bytes(self._recorder))
        rows = torch.arange(min(len(cache), max(wanted // length, 4) * length))
        stored = torch.stack([cache.read(site, rows) for site in residual_sites(model.n_layers)])
        residuals = stored.transpose(0, 1).to(model.device, model.dtype)
        found = calibrate(model, self._templates, self.table, places[rows], residuals)
        features = TokenFeatures(model, found, True, self.table)
        return replace(found, classes=train_classes(features, self.table.tokens, seed))


def _subtract(features: TokenFeatures, shard: Path) -> int:
    model = features.model
    columns = {name: column.clone() for name, column in load_file(shard).items()}
    columns[WHOLE_LAST] = columns[column_of(Site.residual(model.n_layers))].clone()
    places = ActivationCache([shard]).positions()
    for start in range(0, len(places), size := read_size(1)):
        rows = features.at(places[start : start + size])
        for site in residual_sites(model.n_layers):
            stored = columns[column_of(site)][start : start + size]
            x = stored.to(model.device, model.dtype)
            left = x - rows.fit(site.block, x).total
            stored.copy_((centre(left) if model.centred else left).to(STORED))
    with replacing(shard) as partial:
        save_file(columns, partial)
    return len(places)


def train_classes(features: TokenFeatures, tokens: Int[Tensor, "token"], seed: int) -> Classes:
    """The SAE reads one summary of each token. Its decoders, for every layer and side, are fitted after."""
    model = features.model
    chunks = tokens.to(model.device).split(_CHUNK)
    sample = tokens[:: -(-len(tokens) // _CHUNK)].to(model.device)
    # Each layer counts alike, though residuals grow from one to the next.
    mix = features.directions(sample).square().sum(-1).mean(0).clamp(min=1e-12).rsqrt()
    summaries = torch.cat([torch.einsum("tsld,sl->td", features.directions(chunk), mix) for chunk in chunks])

    width = max(2, min(_MOST_CLASSES, len(tokens) // _TOKENS_A_CLASS))
    k = max(1, min(_CLASSES_A_TOKEN, width // 4))
    encoder, offset = _train_encoder(features, summaries.float(), width, k, seed)
    like = summaries[0]
    classes = Classes(mix, encoder.to(like), offset.to(like), torch.tensor(k), like.new_ones(width), like[:0])
    members, amounts = classes.encode(summaries)
    peak = like.new_full((width,), 1e-6).scatter_reduce_(0, members.flatten(), amounts.flatten(), "amax")
    amounts = amounts / peak[members]

    gram = _RIDGE * torch.eye(width).to(like)
    moments = like.new_zeros(width, 2 * model.n_layers * model.d_model)
    for chunk, of_chunk, sizes in zip(chunks, members.split(_CHUNK), amounts.split(_CHUNK), strict=True):
        dense = like.new_zeros(len(chunk), width).scatter_(1, of_chunk, sizes)
        gram += dense.T @ dense
        moments += dense.T @ features.directions(chunk).flatten(1)
    decoder = torch.linalg.solve(gram, moments).unflatten(1, (2, model.n_layers, -1)).permute(1, 2, 0, 3)
    return replace(classes, peak=peak, decoder=decoder.contiguous())


def _train_encoder(
    features: TokenFeatures, summaries: Float[Tensor, "token d_model"], width: int, k: int, seed: int
) -> tuple[Float[Tensor, "d_model class"], Float[Tensor, "class"]]:
    n_steps = max(40, min(_MOST_STEPS, _PASSES * len(summaries) // _BATCH))
    settings = Settings("sparse-topk", width, k, 0, seed, _PASSES, _BATCH, learning_rate=4e-3, decay=0.0)
    part = Part("classes", "sae", (Site.residual(1),))  # any site of size d_model would do
    recipe = Recipe(features.model, [part], settings, n_steps)
    whitening = partial_whitening(summaries.cpu()[None])
    whitened = whitening.to(summaries.device)(summaries[None])
    sae = recipe.blank(part)
    generator = seeded(seed, "classes")
    initialization.from_examples(sae, whitened.cpu(), k, generator)
    trainer = recipe.trainer(sae, part, World())
    order = (row for _ in count() for row in torch.randperm(len(summaries), generator=generator).tolist())
    with progress("Finding classes", n_steps * _BATCH) as bar:
        for _ in range(n_steps):
            with torch.enable_grad():
                trainer.step(whitened[0, list(islice(order, _BATCH))])
            bar.update(_BATCH)
    trained = recipe.finished(sae.to("cpu"), whitening)
    return trained.W_enc.data, (trained.b_enc - trained.b_dec @ trained.W_enc).data
