"""QK attribution: a pre-softmax score as the sum of query-side x key-side terms.

Terms are worked out in float64, on the CPU, whatever the model uses. Pythia's late scores reach 1e5
while the differences that matter are below 10, and a matrix is too small for this to cost anything.
"""

from collections.abc import Iterable
from typing import Literal

import numpy as np
import torch
from jaxtyping import Float
from numpy.typing import NDArray
from torch import Tensor

from attribution.engine.activations import Activations
from attribution.engine.labels import label
from attribution.models.forward import normed
from attribution.models.layers import Block
from graphs import Component, TermMatrix
from graphs.names import Head, Kind, Triple

Side = Literal["query", "key"]


def score_terms(
    queries: Float[Tensor, "q_component d_head"], keys: Float[Tensor, "k_component d_head"], scale: float
) -> Float[Tensor, "q_component k_component"]:
    """The entries add up to the score."""
    return scale * queries @ keys.T


def _exact(tensor: Tensor) -> Tensor:
    return tensor.cpu().double()


def head_input(
    block: Block, head: Head, side: Side, x: Float[Tensor, "... position d_model"], position: int
) -> Float[Tensor, "... d_head"]:
    """One head's query or key at one position, with nothing frozen."""
    attention = block.attention
    projected = attention.head_projection(side, head.number)(block.attention_norm(x[..., position, :]))
    unrotated = normed(attention.head_norm(side), projected)[..., None, None, :]
    return attention.rotation(x.shape[-2])(unrotated, torch.tensor([position], device=x.device))[..., 0, 0, :]


class FrozenSide:
    """One head's query or key at one position, as `linear(x) + bias`: the norms' denominators are frozen."""

    def __init__(self, run: Activations, head: Head, side: Side, position: int) -> None:
        block = run.model.transformer.blocks[head.layer]
        self._norm, self._x = block.attention_norm, _exact(run.stream[head.layer][position])
        self._position, self._rotation = (
            run.positions[position, None],
            block.attention.rotation(len(run.positions)),
        )
        projection = block.attention.head_projection(side, head.number)
        self._weight = _exact(projection.weight)
        self._gain = _exact(self._norm.gain) / self._norm.denominator(self._x)
        bias = _exact(self._norm.bias) @ self._weight + _exact(projection.bias)
        self._head_gain: Tensor | float = 1.0
        if (head_norm := block.attention.head_norm(side)) is not None:
            self._head_gain = _exact(head_norm.gain) / head_norm.denominator(self._project(self._x) + bias)
        self.bias = self._finish(bias)

    @property
    def whole(self) -> Float[Tensor, "d_head"]:
        return self.linear(self._x) + self.bias

    def linear(self, x: Float[Tensor, "... d_model"]) -> Float[Tensor, "... d_head"]:
        return self._finish(self._project(x))

    def reading(self, other: Float[Tensor, "d_head"]) -> Float[Tensor, "d_model"]:
        """The transpose of `linear`."""
        unrotated = self._rotation.transposed()(other[None, None], self._position)[0, 0]
        return self._norm.centre(self._gain * (self._weight @ (unrotated * self._head_gain)))

    def _project(self, x: Tensor) -> Tensor:
        return (self._norm.centre(x) * self._gain) @ self._weight

    def _finish(self, projected: Tensor) -> Tensor:
        return self._rotation((projected * self._head_gain)[..., None, None, :], self._position)[..., 0, 0, :]


class QKTerms:
    """Term matrices for one prompt. Many share a side or a row of scores, so a layer's are kept."""

    def __init__(self, run: Activations) -> None:
        self._run, self._layer = run, -1
        self._components: dict[int, tuple[Tensor, int, tuple[Component, ...]]] = {}
        self._sides: dict[tuple[int, Side, int], Tensor] = {}
        self._rows: dict[int, tuple[NDArray[np.float64], NDArray[np.float64]]] = {}

    def matrix(self, triple: Triple) -> TermMatrix:
        head, query, key = triple
        self.prepare(head.layer, [query])
        attention = self._run.model.transformer.blocks[head.layer].attention
        values = score_terms(self._side(head, "query", query), self._side(head, "key", key), attention.scale)
        scores, pattern = (rows[head.number, : query + 1].copy() for rows in self._rows[query])
        queries, keys = self._at(query)[2], self._at(key)[2]
        return TermMatrix(
            str(head), query, key, queries, keys, values.numpy(), scores, pattern, attention.soft_cap
        )

    def prepare(self, layer: int, queries: Iterable[int]) -> None:
        """Find these queries' scores and attention together, which is faster than one by one."""
        if layer != self._layer:
            self._layer, self._components, self._sides, self._rows = layer, {}, {}, {}
        if new := sorted(set(queries) - self._rows.keys()):
            scores, patterns = (
                _exact(rows(layer, self._run.positions[new])).transpose(0, 1).numpy()
                for rows in (self._run.score_rows, self._run.pattern_rows)
            )
            self._rows.update(zip(new, zip(scores, patterns, strict=True), strict=True))

    def _at(self, position: int) -> tuple[Float[Tensor, "component d_model"], int, tuple[Component, ...]]:
        """The components' vectors, the row of the bias, and their records."""
        if position not in self._components:
            all_ = self._run.components(self._layer)
            names = all_.names(span := all_.span(position))
            pairs = zip(names, all_.activation[span].tolist(), strict=True)
            records = tuple(Component(str(name), label(self._run, name), a) for name, a in pairs)
            bias = [name.kind for name in names].index(Kind.BIAS)
            self._components[position] = _exact(all_.vectors(span)), bias, records
        return self._components[position]

    def _side(self, head: Head, side: Side, position: int) -> Float[Tensor, "component d_head"]:
        """Each component through the frozen norms, the head's projection and the position's rotation."""
        if (head.number, side, position) not in self._sides:
            (vectors, bias, _), frozen = self._at(position), FrozenSide(self._run, head, side, position)
            projected = self._sides[head.number, side, position] = frozen.linear(vectors)
            projected[bias] += frozen.bias
        return self._sides[head.number, side, position]
