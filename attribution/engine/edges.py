"""The edges into one layer of targets, through a block or through the final norm."""

from dataclasses import replace
from typing import Literal, Protocol

import torch
from jaxtyping import Float, Int
from torch import Tensor

from attribution.engine.activations import Activations
from attribution.engine.components import Components
from attribution.engine.frozen import FrozenBlock, Parts
from attribution.engine.targets import Logits, frozen_readings, logit_values
from graphs.names import Kind

Reading = Literal["decoder", "encoder"]


class Incoming(Protocol):
    """Conservation: `weights(all sources).sum(0) + constant() = value()`."""

    def weights(self, sources: Components) -> Float[Tensor, "source target"]: ...

    def parts(
        self, sources: Components, source: Int[Tensor, "edge"], target: Int[Tensor, "edge"]
    ) -> Parts: ...

    def constant(self) -> Float[Tensor, "target"]: ...

    def value(self) -> Float[Tensor, "target"]: ...


class IntoComponents:
    """Into features and errors. An error has no encoder, so it is always read by its own vector."""

    def __init__(self, run: Activations, block: FrozenBlock, targets: Components, reading: Reading) -> None:
        self._offset = torch.zeros_like(targets.activation)
        if reading == "encoder" and (is_feature := targets.kind == Kind.FEATURE).any():
            features, directions = targets[is_feature], targets.vectors()
            directions[is_feature], self._offset[is_feature] = _encoders(run, features)
            row = torch.arange(len(targets), device=directions.device)
            targets = replace(
                targets, directions=directions, row=row, activation=torch.ones_like(self._offset)
            )
        self._run, self._block, self._targets = run, block, targets
        self._readings = block.read(targets)

    def weights(self, sources: Components) -> Float[Tensor, "source target"]:
        return self._block.weights(self._readings, sources)

    def parts(self, sources: Components, source: Int[Tensor, "edge"], target: Int[Tensor, "edge"]) -> Parts:
        return self._block.parts(self._readings, sources, source, target)

    def constant(self) -> Float[Tensor, "target"]:
        return self._block.constant(self._readings) + self._offset

    def value(self) -> Float[Tensor, "target"]:
        return self._targets.dot(self._run.residual(self._targets.layer)) + self._offset


def _encoders(
    run: Activations, features: Components
) -> tuple[Float[Tensor, "n d_model"], Float[Tensor, "n"]]:
    """Rows and offsets that give the pre-activations from the layer's components."""
    x = run.stream[features.layer].detach()[features.position]
    rows, offsets = run.dictionaries.layers[features.layer].encoder(features.index, x)
    centred = run.model.transformer.final_norm.centre(rows)
    # An SAE of raw residuals may read their mean. The model cannot, so it is in no component.
    return centred, offsets + (rows - centred).sum(1) * x.mean(1)


class IntoLogits:
    """No block lies between x_L and a logit, so these edges are all residual."""

    def __init__(self, run: Activations, logits: Logits) -> None:
        self._run, self._logits = run, logits
        self._readings = frozen_readings(run, logits)

    def weights(self, sources: Components) -> Float[Tensor, "source target"]:
        weights = (sources.directions @ self._readings.T)[sources.row] * sources.activation[:, None]
        return torch.where(sources.position[:, None] == self._run.positions[-1], weights, 0.0)

    def parts(self, sources: Components, source: Int[Tensor, "edge"], target: Int[Tensor, "edge"]) -> Parts:
        residual = self.weights(sources)[source, target]
        heads = residual.new_zeros(len(residual), self._run.model.n_heads)
        return Parts(residual, torch.zeros_like(residual), heads, heads)

    def constant(self) -> Float[Tensor, "target"]:
        return self._logits.unembedding @ self._run.model.transformer.final_norm.bias + self._logits.bias

    def value(self) -> Float[Tensor, "target"]:
        return logit_values(self._run, self._logits)
