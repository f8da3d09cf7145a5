"""One dictionary in training, as one safetensors file. sae_lens's own checkpoints use pickle."""

import warnings
from dataclasses import dataclass
from pathlib import Path

import torch
from sae_lens import TrainingSAE
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from dictionaries.training.trainer import DistributedTrainer
from dictionaries.training.whitening import Whitening
from graphs.io.atomic import replacing

_MOMENTS = ("exp_avg", "exp_avg_sq")


def _optimised(trainer: DistributedTrainer) -> list[tuple[str, Tensor]]:
    """The weights by name, as the optimiser sees them."""
    names = (name for name, _ in trainer.sae.named_parameters())
    return list(zip(names, trainer.optimizer.param_groups[0]["params"], strict=True))


@dataclass(frozen=True)
class Checkpoint:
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
        """Fill in the weights of `sae`, which are for residuals under the whitening that is returned."""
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
