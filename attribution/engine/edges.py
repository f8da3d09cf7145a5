"""The edges into one layer of targets, through a block or into readouts, in pieces that fit in memory."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Protocol

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from attribution.engine.activations import Activations
from attribution.engine.arrays import to_numpy
from attribution.engine.components import Components
from attribution.engine.frozen import FrozenBlock, Parts
from attribution.engine.objective import Objective
from attribution.engine.readings import reading_vectors
from attribution.targets import Reading
from graphs.tables import N_SOURCE_KINDS, Edges, Floats, stacked


class Incoming(Protocol):
    """Conservation: with all of a layer as sources, `weights().sum(0) + constant() = value()`."""

    def weights(self) -> Float[Tensor, "source target"]: ...

    def parts(self, source: Int[Tensor, "edge"], target: Int[Tensor, "edge"]) -> Parts: ...

    def constant(self) -> Float[Tensor, "target"]: ...

    def value(self) -> Float[Tensor, "target"]: ...


class _IntoComponents:
    def __init__(self, run: Activations, block: FrozenBlock, targets: Components, reading: Reading) -> None:
        self._run, self._block = run, block
        self._targets, self._offset = reading_vectors(run, targets, reading)
        self._readings = block.read(self._targets)

    def weights(self) -> Float[Tensor, "source target"]:
        return self._block.weights(self._readings)

    def parts(self, source: Int[Tensor, "edge"], target: Int[Tensor, "edge"]) -> Parts:
        return self._block.parts(self._readings, source, target)

    def constant(self) -> Float[Tensor, "target"]:
        return self._block.constant(self._readings) + self._offset

    def value(self) -> Float[Tensor, "target"]:
        return self._targets.dot(self._run.residual(self._targets.layer)) + self._offset


class _IntoReadouts:
    """No block lies between a layer and what reads it out, so these edges are all residual."""

    def __init__(self, objective: Objective, sources: Components, n_heads: int) -> None:
        self._objective, self._n_heads = objective, n_heads
        weights = (sources.directions @ objective.readings.T)[sources.row] * sources.activation[:, None]
        self._weights = torch.where(sources.position[:, None] == objective.position, weights, 0.0)

    def weights(self) -> Float[Tensor, "source target"]:
        return self._weights

    def parts(self, source: Int[Tensor, "edge"], target: Int[Tensor, "edge"]) -> Parts:
        residual = self._weights[source, target]
        heads = residual.new_zeros(len(residual), self._n_heads)
        return Parts(residual, torch.zeros_like(residual), heads, heads)

    def constant(self) -> Float[Tensor, "target"]:
        return self._objective.constant

    def value(self) -> Float[Tensor, "target"]:
        return self._objective.value


def into_components(
    run: Activations, sources: Components, targets: Components, reading: Reading
) -> Iterator[Incoming]:
    """Into features and errors of the next layer, as many at a time as the memory budget allows."""
    model, block = run.model, FrozenBlock(run, sources)
    one_target = (
        (model.n_heads + 4) * len(sources)
        + 3 * model.n_heads * len(run.token_ids)
        + 4 * model.transformer.blocks.sizes.mlp_pre
        + 8 * model.d_model
    )
    step = max(1, run.budget.chunk // (one_target * model.dtype.itemsize))
    for start in range(0, len(targets), step):
        yield _IntoComponents(run, block, targets[start : start + step], reading)


def into_outputs(
    run: Activations, sources: Components, objective: Objective, reading: Reading
) -> Iterable[Incoming]:
    if objective.component is None:
        return [_IntoReadouts(objective, sources, run.model.n_heads)]
    return into_components(run, sources, objective.component, reading)


@dataclass(frozen=True, eq=False)
class Accounts:
    """For each target, its value and all of that which no kept edge shows."""

    value: Floats
    constant: Floats
    dropped: Floats
    dropped_abs: Floats  # target x source kind


def link(
    pieces: Iterable[Incoming], sources: Components, kept: Bool[Tensor, "source"]
) -> tuple[Edges, Accounts]:
    """The edges from the kept sources. Their ends count among `sources`, and among the pieces' targets."""
    rows, edges, accounts, first = kept.nonzero()[:, 0], [], [], 0
    lost_by_kind = (torch.nn.functional.one_hot(sources.kind, N_SOURCE_KINDS).T * ~kept).to(
        sources.directions
    )
    for piece in pieces:
        weights = piece.weights()
        source, target = weights[rows].nonzero(as_tuple=True)
        parts = {name: to_numpy(part) for name, part in vars(piece.parts(rows[source], target)).items()}
        # Summed again from the parts, so that they add up to it even where rounding has cancelled digits.
        weight = parts["residual"] + parts["mlp"] + parts["heads"].sum(1)
        edges.append(Edges(to_numpy(rows[source]), to_numpy(target + first), weight=weight, **parts))
        lost = (lost_by_kind @ weights).sum(0), (lost_by_kind @ weights.abs()).T
        accounts.append(Accounts(*map(to_numpy, (piece.value(), piece.constant(), *lost))))
        first += weights.shape[1]
    return stacked(edges), stacked(accounts)
