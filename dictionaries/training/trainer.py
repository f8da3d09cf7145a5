"""sae_lens's trainer, made faster and able to share a batch among processes."""

from functools import partial
from typing import Any

from jaxtyping import Float
from sae_lens import SAETrainer
from sae_lens.saes.sae import TrainStepOutput
from torch import Tensor

from dictionaries.distributed import World


def _hand_over(views: dict[Tensor, Tensor], *_: Any) -> None:
    for weight, view in views.items():
        view.grad, weight.grad = None if weight.grad is None else weight.grad.mT, None


class FusedSAETrainer(SAETrainer):
    """Takes the place of sae_lens's `SAETrainer`. Its Adam is fused: one pass over the weights a step."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        weights = list(self.sae.to(self.cfg.device).parameters())
        # Fused Adam copies a weight that is stored transposed at every step, so it is given a plain view.
        views = {w: w.detach().mT for w in weights if not w.is_contiguous() and w.mT.is_contiguous()}
        self.optimizer.param_groups[0].update(fused=True, params=[views.get(w, w) for w in weights])
        self.optimizer.register_step_pre_hook(partial(_hand_over, views))


class DistributedTrainer(FusedSAETrainer):
    """Each process steps on its part of a batch, and all take the step that the whole batch gives."""

    def __init__(self, world: World, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._world = world
        size = self.cfg.train_batch_size_samples
        share = len(range(world.rank, size, world.size)) / size
        if world.size > 1:
            for parameter in self.sae.parameters():
                parameter.register_post_accumulate_grad_hook(lambda w: world.all_sum(w.grad.mul_(share)))

    def step(self, batch: Float[Tensor, "n d_in"]) -> TrainStepOutput:
        output = super().step(batch)
        self._world.all_min(self.n_forward_passes_since_fired)
        self.n_training_steps += 1
        return output
