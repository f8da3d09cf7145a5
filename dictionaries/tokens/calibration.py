"""All that token features hold besides the model. Directions themselves are measured when they are needed."""

from dataclasses import dataclass, replace
from pathlib import Path

import torch
from jaxtyping import Float, Int
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from dictionaries.dictionary import centre
from dictionaries.tokens.measuring import Measured, Templates
from graphs.io.atomic import replacing


@dataclass(frozen=True, eq=False)
class Classes:
    """A TopK encoder of tokens, and a direction for each class on each side in each layer.

    A token has the same classes in every layer and on both sides, so a class's number keeps its meaning.
    """

    mix: Float[Tensor, "side layer"]  # a token's directions, summed with these weights, are encoded
    encoder: Float[Tensor, "d_model class"]
    offset: Float[Tensor, "class"]
    k: Int[Tensor, ""]
    peak: Float[Tensor, "class"]  # the most that any token of the training table has
    decoder: Float[Tensor, "side layer class d_model"]

    def summary(self, directions: Measured) -> Float[Tensor, "token d_model"]:
        return torch.einsum("tsld,sl->td", directions, self.mix)

    def encode(
        self, summary: Float[Tensor, "token d_model"]
    ) -> tuple[Int[Tensor, "token k"], Float[Tensor, "token k"]]:
        """Each token's classes, and how much it has of each. A class's most typical token has 1."""
        values, classes = (summary @ self.encoder + self.offset).topk(int(self.k))
        return classes, values.relu() / self.peak[classes]


@dataclass(frozen=True, eq=False)
class Calibration:
    templates: Templates
    mean: Float[Tensor, "side layer d_model"]  # of the measured residuals, over the tokens of some text
    bias: Float[Tensor, "layer d_model"]
    knots: Int[Tensor, "knot"]
    positions: Float[Tensor, "layer knot d_model"]
    classes: Classes | None = None

    def to(self, device: torch.device, dtype: torch.dtype) -> "Calibration":
        tensors = self._tensors()
        return self._of({name: t.to(device, dtype if t.is_floating_point() else None) for name, t in tensors})

    def centred(self) -> "Calibration":
        """Takes away the means over d_model that rounding has left, which a finer precision would see."""
        classes = self.classes and replace(self.classes, decoder=centre(self.classes.decoder))
        return Calibration(
            self.templates, centre(self.mean), centre(self.bias), self.knots, centre(self.positions), classes
        )

    def save(self, path: Path) -> None:
        with replacing(path) as partial:
            save_file({name: tensor.cpu().contiguous() for name, tensor in self._tensors()}, partial)

    @classmethod
    def load(cls, path: Path, remedy: str) -> "Calibration":
        try:
            return cls._of({name: tensor.clone() for name, tensor in load_file(path).items()})
        except (OSError, KeyError, TypeError, SafetensorError) as error:
            raise ValueError(f"{path} cannot be read ({error}): {remedy}") from error

    def _tensors(self) -> list[tuple[str, Tensor]]:
        tensors = [(name, value) for name, value in vars(self).items() if isinstance(value, Tensor)]
        classes = {} if self.classes is None else vars(self.classes)
        return [
            *vars(self.templates).items(),
            *tensors,
            *((f"class_{name}", t) for name, t in classes.items()),
        ]

    @classmethod
    def _of(cls, tensors: dict[str, Tensor]) -> "Calibration":
        templates = Templates(tensors.pop("contexts"), tensors.pop("followers"))
        names = [name for name in tensors if name.startswith("class_")]
        classes = {name.removeprefix("class_"): tensors.pop(name) for name in names}
        return cls(templates, **tensors, classes=Classes(**classes) if classes else None)
