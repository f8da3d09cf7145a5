"""Training one dictionary on the residuals that are on disk, from its checkpoint to its checkpoint."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import count, islice
from pathlib import Path

import torch
from jaxtyping import Float, Int
from sae_lens import SAE, TrainingSAE
from torch import Tensor
from tqdm.auto import tqdm

from dictionaries.corpus.activations import ActivationCache
from dictionaries.corpus.sampling import seeded
from dictionaries.dictionary import centre
from dictionaries.distributed import World
from dictionaries.progress import progress
from dictionaries.training.checkpoints import Checkpoint
from dictionaries.training.recipe import Recipe
from dictionaries.training.whitening import Whitening, partial_whitening

CHECKPOINT_SECONDS = 60.0
_WHITENING_ROWS = 8192
_BLOCK_BYTES = 2**25  # read from disk at a time

# Gives a blank dictionary of these layers its first weights, from their whitening and whitened examples.
Start = Callable[[TrainingSAE, range, Whitening, Float[Tensor, "layer n d_model"]], None]


@dataclass(frozen=True)
class Fitting:
    """Layers are trained one after another, so only one optimiser is ever in memory."""

    recipe: Recipe
    home: Path
    world: World

    def checkpoint(self, layers: range) -> Checkpoint:
        return Checkpoint(self.home / f"{layers[0]}.safetensors")

    def steps_done(self) -> dict[range, int]:
        return {
            layers: self.world.broadcast(self.checkpoint(layers).step)
            for layers in self.recipe.parts.values()
        }

    def residuals(
        self, cache: ActivationCache, layers: range, rows: Int[Tensor, "n"]
    ) -> Float[Tensor, "layer n d_model"]:
        return self._prepared(layers, cache.read(layers, rows))

    def fit(
        self, cache: ActivationCache, rows: Int[Tensor, "n"], steps: range, start: Start, title: str
    ) -> None:
        """Take every dictionary to the end of `steps`, on shuffled passes over `rows`."""
        left = {layers: steps.stop - done for layers, done in self.steps_done().items() if done < steps.stop}
        with progress(
            title, sum(left.values()) * self.recipe.settings.batch, shown=self.world.is_main
        ) as bar:
            for layers in left:
                if self.world.is_main and not self.checkpoint(layers).path.exists():
                    self._begin(cache, layers, rows, start)
                self.world.barrier()
                self._train(cache, layers, rows, steps, bar)
                self.world.barrier()

    def results(self) -> Iterator[SAE]:
        for layers in self.recipe.parts.values():
            sae = self.recipe.blank(layers)
            yield self.recipe.finished(sae, self.checkpoint(layers).load(sae))

    def _prepared(self, layers: range, stored: Float[Tensor, "layer n d_model"]) -> Tensor:
        x = stored.float()
        if self.recipe.model.centred:
            n = self.recipe.n_whitened(layers)
            x[:n] = centre(x[:n])
        return x

    def _begin(self, cache: ActivationCache, layers: range, rows: Int[Tensor, "n"], start: Start) -> None:
        generator = seeded(self.recipe.settings.seed, "whitening")
        drawn = rows[torch.randperm(len(rows), generator=generator)[:_WHITENING_ROWS]]
        examples = self.residuals(cache, layers[: self.recipe.n_whitened(layers)], drawn)
        if not examples.isfinite().all():
            raise ValueError("the model gives NaN or infinite residuals on this text: check its weights")
        sae, whitening = self.recipe.blank(layers), partial_whitening(examples)
        start(sae, layers, whitening, whitening(examples))
        self.checkpoint(layers).save(sae, whitening)

    def _train(
        self, cache: ActivationCache, layers: range, rows: Int[Tensor, "n"], steps: range, bar: tqdm
    ) -> None:
        checkpoint, sae = self.checkpoint(layers), self.recipe.blank(layers)
        whitening = checkpoint.load(sae)
        trainer = self.recipe.trainer(sae, layers, self.world)
        checkpoint.restore(trainer)
        done, whiten = trainer.n_training_steps, whitening.to(sae.device)
        chosen = islice(self._order(rows, layers, steps.start), done - steps.start, len(steps))
        saved = time.monotonic()
        for x in self._batches(cache, layers, chosen):
            with torch.enable_grad():
                loss = trainer.step(whiten(x).transpose(0, 1).flatten(1)).loss
            bar.update(self.recipe.settings.batch)
            due = trainer.n_training_steps == steps.stop or time.monotonic() - saved >= CHECKPOINT_SECONDS
            if due and self.world.is_main:
                if not loss.isfinite():
                    name = next(name for name, span in self.recipe.parts.items() if span == layers)
                    raise ValueError(f"training diverged in {name}: try another seed, or other text")
                checkpoint.save(sae, whitening, trainer)
                saved = time.monotonic()

    def _order(
        self, rows: Int[Tensor, "n"], layers: range, first_step: int
    ) -> Iterator[Int[Tensor, "share"]]:
        """This process's part of each batch. The batches are the same however many processes there are."""
        settings = self.recipe.settings
        size = self.recipe.batch_size(layers)
        groups = rows.view(-1, self.recipe.sequence_rows(layers))
        groups = groups.repeat(-(-size // len(groups)), 1)
        for epoch in count():
            generator = seeded(settings.seed, "order", layers[0], first_step, epoch)
            order = torch.randperm(len(groups), generator=generator)[: len(groups) // size * size]
            yield from groups[order.view(-1, size)[:, self.world.rank :: self.world.size]].flatten(1)

    def _batches(
        self, cache: ActivationCache, layers: range, chosen: Iterator[Int[Tensor, "share"]]
    ) -> Iterator[Float[Tensor, "layer share d_model"]]:
        model = self.recipe.model
        at_once = max(1, _BLOCK_BYTES // (2 * len(layers) * model.d_model * self.recipe.settings.batch))
        while block := list(islice(chosen, at_once)):
            stored = cache.read(layers, torch.cat(block)).to(model.device)
            yield from (self._prepared(layers, batch) for batch in stored.chunk(len(block), dim=1))
