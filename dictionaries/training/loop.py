"""Training each part on the activations that are on disk, from its checkpoint to its checkpoint."""

import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import count, islice
from pathlib import Path

import torch
from jaxtyping import Float, Int
from sae_lens import SAE, TrainingSAE
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor
from tqdm.auto import tqdm

from dictionaries.corpus.activations import STORED, ActivationCache
from dictionaries.corpus.sampling import Recorder, seeded
from dictionaries.dictionary import centre
from dictionaries.distributed import World
from dictionaries.progress import progress
from dictionaries.storage.folder import Part
from dictionaries.training.recipe import Recipe
from dictionaries.training.trainer import DistributedTrainer
from dictionaries.training.whitening import Whitening, partial_whitening
from graphs.io.atomic import replacing

_MOMENTS = ("exp_avg", "exp_avg_sq")

CHECKPOINT_SECONDS = 60.0
_WHITENING_ROWS = 8192
_BLOCK_BYTES = 2**25  # read from disk at a time

# Gives a part's blank object its first weights, from its whitening and whitened examples.
Initialiser = Callable[[TrainingSAE, Part, Whitening, Float[Tensor, "site n d_model"]], None]


def _optimised(trainer: DistributedTrainer) -> list[tuple[str, Tensor]]:
    """The weights by name, as the optimiser sees them."""
    names = (name for name, _ in trainer.sae.named_parameters())
    return list(zip(names, trainer.optimizer.param_groups[0]["params"], strict=True))


@dataclass(frozen=True)
class Checkpoint:
    """One part in training, as one safetensors file. sae_lens's own checkpoints use pickle."""

    path: Path

    def step(self) -> int:
        """The number of steps taken."""
        return int(self._read("step")["step"]) if self.path.exists() else 0

    def save(self, sae: TrainingSAE, whitening: Whitening, trainer: DistributedTrainer | None = None) -> None:
        """Without a trainer, these are the first weights."""
        tensors = {f"weights/{name}": weight for name, weight in sae.state_dict().items()}
        tensors |= {f"whitening/{name}": part for name, part in vars(whitening).items()}
        tensors["step"] = torch.tensor(0 if trainer is None else trainer.n_training_steps)
        if trainer is not None:
            tensors["silent"] = trainer.n_forward_passes_since_fired
            for name, parameter in _optimised(trainer):
                tensors |= {f"{kind}/{name}": trainer.optimizer.state[parameter][kind] for kind in _MOMENTS}
        with replacing(self.path) as partial:
            save_file({name: tensor.cpu().contiguous() for name, tensor in tensors.items()}, partial)

    def load(self, sae: TrainingSAE) -> Whitening:
        """Fill in the weights of `sae`, which are for activations under the whitening that is returned."""
        sae.load_state_dict(self._read("weights/"))
        return Whitening(**self._read("whitening/"))

    def restore(self, trainer: DistributedTrainer) -> None:
        """The trainer goes on exactly as the one that was saved would have."""
        if not (step := self.step()):
            return
        moments = {kind: self._read(f"{kind}/") for kind in _MOMENTS}
        for name, parameter in _optimised(trainer):
            state = {kind: torch.empty_like(parameter).copy_(moments[kind][name]) for kind in _MOMENTS}
            trainer.optimizer.state[parameter] = {"step": parameter.new_tensor(step), **state}
        trainer.n_forward_passes_since_fired.copy_(self._read("silent")["silent"])
        trainer.n_training_steps = step
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
            for _ in range(step):
                trainer.lr_scheduler.step()

    def _read(self, prefix: str) -> dict[str, Tensor]:
        with safe_open(self.path, "pt") as file:
            names = [name for name in list(file.keys()) if name.startswith(prefix)]
            return {name.split("/")[-1]: file.get_tensor(name).clone() for name in names}


@dataclass(frozen=True)
class TrainingLoop:
    """Parts are trained one after another, so only one optimiser is ever in memory."""

    recipe: Recipe
    recorder: Recorder  # that filled the cache
    home: Path
    world: World

    def checkpoint(self, part: Part) -> Checkpoint:
        return Checkpoint(self.home / f"{part.name}.safetensors")

    def steps_done(self) -> dict[Part, int]:
        return {part: self.world.broadcast(self.checkpoint(part).step) for part in self.recipe.parts}

    def activations(
        self, cache: ActivationCache, part: Part, rows: Int[Tensor, "n"]
    ) -> Float[Tensor, "site n d_model"]:
        return self._centred(torch.stack([cache.read(site, rows) for site in part.sites]))

    def fit(
        self,
        cache: ActivationCache,
        rows: Int[Tensor, "n"],
        steps: range,
        initialise: Initialiser,
        title: str,
    ) -> None:
        """Take every part to the end of `steps`, on shuffled passes over `rows`."""
        world = self.world
        left = {part: steps.stop - done for part, done in self.steps_done().items() if done < steps.stop}
        with progress(title, sum(left.values()) * self.recipe.settings.batch, shown=world.is_main) as bar:
            for part in left:
                if world.is_main and not self.checkpoint(part).path.exists():
                    self._begin(cache, part, rows, initialise)
                world.barrier()
                self._train(cache, part, rows, steps, bar)
                world.barrier()

    def results(self) -> Iterator[SAE]:
        for part in self.recipe.parts:
            sae = self.recipe.blank(part)
            yield self.recipe.finished(sae, self.checkpoint(part).load(sae))

    def _centred(self, stored: Float[Tensor, "site n d_model"]) -> Float[Tensor, "site n d_model"]:
        return centre(stored.float()) if self.recipe.model.centred else stored.float()

    def _begin(
        self, cache: ActivationCache, part: Part, rows: Int[Tensor, "n"], initialise: Initialiser
    ) -> None:
        generator = seeded(self.recipe.settings.seed, "whitening")
        drawn = rows[torch.randperm(len(rows), generator=generator)[:_WHITENING_ROWS]]
        examples = self.activations(cache, part, drawn)
        if not examples.isfinite().all():
            raise ValueError("the model gives NaN or infinite residuals on this text: check its weights")
        sae = self.recipe.blank(part)
        whitening = partial_whitening(examples)
        initialise(sae, part, whitening, whitening(examples))
        self.checkpoint(part).save(sae, whitening)

    def _train(
        self, cache: ActivationCache, part: Part, rows: Int[Tensor, "n"], steps: range, bar: tqdm
    ) -> None:
        checkpoint = self.checkpoint(part)
        sae = self.recipe.blank(part)
        whitening = checkpoint.load(sae)
        trainer = self.recipe.trainer(sae, part, self.world)
        checkpoint.restore(trainer)
        chosen = islice(
            self._order(rows, part, steps.start), trainer.n_training_steps - steps.start, len(steps)
        )
        saved = time.monotonic()
        for batch in self._batches(cache, part, whitening.to(sae.device), chosen):
            with torch.enable_grad():
                loss = trainer.step(batch).loss
            bar.update(self.recipe.settings.batch)
            due = trainer.n_training_steps == steps.stop or time.monotonic() - saved >= CHECKPOINT_SECONDS
            if due and self.world.is_main:
                if not loss.isfinite():
                    raise ValueError(f"training diverged in {part.name}: try another seed, or other text")
                checkpoint.save(sae, whitening, trainer)
                saved = time.monotonic()

    def _order(self, rows: Int[Tensor, "n"], part: Part, first_step: int) -> Iterator[Int[Tensor, "share"]]:
        """This process's share of each batch. The batches are the same however many processes there are."""
        size = self.recipe.batch_size(part)
        groups = rows.view(-1, self.recipe.sequence_rows(part))
        groups = groups.repeat(-(-size // len(groups)), 1)
        # Each part has an order of its own, by where it starts among what is recorded.
        sites = self.recorder.sites
        number = 1 + self.recorder.n_vectors(sites[: sites.index(part.sites[0])])
        for epoch in count():
            generator = seeded(self.recipe.settings.seed, "order", number, first_step, epoch)
            order = torch.randperm(len(groups), generator=generator)[: len(groups) // size * size]
            yield from groups[order.view(-1, size)[:, self.world.rank :: self.world.size]].flatten(1)

    def _batches(
        self, cache: ActivationCache, part: Part, whiten: Whitening, chosen: Iterator[Int[Tensor, "share"]]
    ) -> Iterator[Float[Tensor, "share column"]]:
        """As sae_lens's trainer takes them: a row has the whitened sites end to end, and then any pattern."""
        model = self.recipe.model
        row_bytes = STORED.itemsize * self.recorder.n_vectors(part.all_sites) * model.d_model
        while block := list(islice(chosen, max(1, _BLOCK_BYTES // (row_bytes * self.recipe.settings.batch)))):
            stored = [cache.read(site, torch.cat(block)).to(model.device) for site in part.all_sites]
            for values in zip(*(x.chunk(len(block)) for x in stored), strict=True):
                whitened = whiten(self._centred(torch.stack(values[: len(part.sites)])))
                patterns = [pattern.flatten(1).float() for pattern in values[len(part.sites) :]]
                yield torch.cat([*whitened, *patterns], dim=1)
