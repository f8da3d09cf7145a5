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
    """One head's queries or keys, as `linear(x) + bias` at each position: denominators are frozen."""

    def __init__(self, run: Activations, head: Head, side: Side) -> None:
        block = run.model.transformer.blocks[head.layer]
        norm, projection = block.attention_norm, block.attention.head_projection(side, head.number)
        self._norm, self._head_norm, self._stream = (
            norm,
            block.attention.head_norm(side),
            run.stream[head.layer],
        )
        self._positions, self._rotation = run.positions, block.attention.rotation(len(run.positions))
        weight = _exact(projection.weight)
        self._bias = _exact(norm.bias) @ weight + _exact(projection.bias)
        self._weight = norm.centre(weight.T * _exact(norm.gain)).T

    def project(
        self, vectors: Float[Tensor, "n d_model"], position: int
    ) -> tuple[Float[Tensor, "n d_head"], Float[Tensor, "d_head"]]:
        """`linear(vectors)`, and the bias."""
        denominator, gain = self._frozen(position)
        stacked = torch.cat([vectors @ self._weight / denominator, self._bias[None]]) * gain
        rotated = self._rotation(stacked[:, None, None], self._positions[position, None])[:, 0, 0]
        return rotated[:-1], rotated[-1]

    def whole(self, position: int) -> tuple[Float[Tensor, "d_head"], Float[Tensor, "d_head"]]:
        """The query or the key itself, and the bias in it."""
        linear, bias = self.project(_exact(self._stream[position, None]), position)
        return linear[0] + bias, bias

    def reading(self, other: Float[Tensor, "d_head"], position: int) -> Float[Tensor, "d_model"]:
        """The transpose of `linear`."""
        denominator, gain = self._frozen(position)
        unrotated = self._rotation.transposed()(other[None, None], self._positions[position, None])[0, 0]
        return self._weight @ (unrotated * gain) / denominator

    def _frozen(self, position: int) -> tuple[Tensor, Tensor | float]:
        """The norm's denominator, and the QK-norm's gain over its own."""
        x = _exact(self._stream[position])
        denominator = self._norm.denominator(x)
        if self._head_norm is None:
            return denominator, 1.0
        unnormed = x @ self._weight / denominator + self._bias
        return denominator, _exact(self._head_norm.gain) / self._head_norm.denominator(unnormed)


class QKTerms:
    """Term matrices for one prompt. Many share a side or a row of scores, so a layer's are kept."""

    def __init__(self, run: Activations) -> None:
        self._run, self._layer = run, -1
        self._components: dict[int, tuple[Tensor, int, tuple[Component, ...]]] = {}
        self._frozen: dict[tuple[int, Side], FrozenSide] = {}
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
            self._layer, self._components, self._frozen, self._sides, self._rows = layer, {}, {}, {}, {}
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
            if (head.number, side) not in self._frozen:
                self._frozen[head.number, side] = FrozenSide(self._run, head, side)
            vectors, bias_row, _ = self._at(position)
            projected, bias = self._frozen[head.number, side].project(vectors, position)
            projected[bias_row] += bias
            self._sides[head.number, side, position] = projected
        return self._sides[head.number, side, position]
