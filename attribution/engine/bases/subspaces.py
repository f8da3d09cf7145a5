"""A user's direction or subspace of the residual stream, and the split of the stream along it."""

from collections.abc import Sequence

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from attribution.engine.bases.basis import Splitting
from attribution.engine.components import Components, named
from attribution.engine.forward import ForwardPass
from attribution.inputs.targets import Direction
from attribution.models.model import Model
from graphs.schema.kinds import Kind
from graphs.schema.names import whole_number

_DEPENDENT = 1e-5  # of a vector's length, if that is all that the earlier ones leave of it


def vectors_of(model: Model, direction: Direction) -> Float[Tensor, "rank d_model"]:
    """As they were given, in float64 on the CPU, once they are known to fit the model."""
    if not 0 <= whole_number(direction.layer, "a layer") <= model.n_layers:
        raise ValueError(
            f"layer {direction.layer} does not exist: {model.name or 'the model'} has residual layers "
            f"0-{model.n_layers}"
        )
    given = direction.vector
    if isinstance(given, list | tuple) and given and all(isinstance(row, Tensor) for row in given):
        given = [row.tolist() for row in given]
    array = np.asarray(given.detach().cpu().double() if isinstance(given, Tensor) else given).squeeze()
    if array.ndim == 2 and array.shape[1] != model.d_model:  # an SVD or a PCA gives its vectors as columns
        array = array.T if len(array) == model.d_model else array
    if (
        array.dtype.kind not in "fiu"
        or array.ndim > 2
        or array.shape[-1:] != (model.d_model,)
        or not array.size
    ):
        raise ValueError(
            f"the direction is {array.dtype} of shape {array.shape}: give {model.d_model} numbers, one "
            "for each dimension of the residual, or several rows of them"
        )
    if not np.isfinite(array).all():
        raise ValueError("the direction has NaN or infinite entries: give finite numbers")
    rows = np.atleast_2d(array).astype(np.float64)
    if not (np.ptp(rows, axis=1) if model.centred else rows.any(1)).all():
        what = "the same in every dimension, which the model cannot see" if rows.any(1).all() else "zero"
        raise ValueError(f"the direction is {what}: give another")
    return torch.from_numpy(rows)


def orthonormal(model: Model, direction: Direction) -> Float[Tensor, "rank d_model"]:
    """Unit vectors that span it, by Gram and Schmidt, without any mean that the model cannot see."""
    given = vectors_of(model, direction)
    given = torch.nn.functional.normalize(model.transformer.final_norm.centre(given), dim=1, eps=0)
    units, triangle = torch.linalg.qr(given.T)
    left = triangle.diagonal()
    if len(left) < len(given) or left.abs().min() < _DEPENDENT:
        number = int((torch.cat([left.abs(), left.new_zeros(1)]) < _DEPENDENT).byte().argmax())
        raise ValueError(
            f"vector {number} of the subspace is a sum of those before it, so it adds no dimension: leave "
            "it out"
        )
    return (units * left.sign()).T.to(model.dtype).to(model.device)


def projected(x: Float[Tensor, "... d_model"], units: Float[Tensor, "rank d_model"]) -> Tensor:
    return x @ units.T @ units


class SubspaceBasis(Splitting):
    """A residual's projection on each unit vector, which stays in the stream, and the rest of the stream."""

    name = "directions"

    def __init__(self, forward: ForwardPass, layer: int, units: Float[Tensor, "rank d_model"]) -> None:
        super().__init__(forward, 0)
        self._layer = layer
        self._units = units

    def on(self, forward: ForwardPass) -> "SubspaceBasis":
        return SubspaceBasis(forward, self._layer, self._units)

    def side_size(self, layer: int, position: int) -> int:
        return len(self._units) + 2

    def stream(self, depth: int, positions: Sequence[int]) -> Components:
        forward = self.forward
        if (layer := depth // 2) < self._layer:
            raise ValueError(
                f"the direction is in layer {self._layer}, and the head reads layer {layer}, which comes "
                "before it: give a direction of that layer or an earlier one"
            )
        at = forward.positions[list(positions)]
        rank = len(self._units)
        numbers = torch.arange(rank, device=at.device)
        sizes = forward.residuals[self._layer][at] @ self._units.T
        names = named(Kind.PROJECTION, self._layer, at[:, None], numbers)
        along = Components(depth, names, sizes.flatten(), numbers.repeat(len(at)), self._units)
        rest = forward.centre(forward.residuals[layer][at]) - sizes @ self._units
        others = [
            Components.of(depth, named(kind, layer, at), vectors)
            for kind, vectors in ((Kind.PROJECTION_REST, rest), (Kind.BIAS, 0 * rest))
        ]
        return Components.joined(depth, [along, *others])
