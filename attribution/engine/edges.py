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
        if reading == "encoder":
            is_feature = targets.kind == Kind.FEATURE
            rows, self._offset[is_feature] = run.dictionaries.encoder(
                targets.layer, targets.index[is_feature]
            )
            directions = targets.directions.clone()
            directions[targets.row[is_feature]] = rows
            targets = replace(targets, directions=directions, activation=torch.ones_like(self._offset))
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
