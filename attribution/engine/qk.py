"""QK attribution: a pre-softmax score as the sum of query-side x key-side terms.

Terms are worked out in float64, on the CPU, whatever the model uses. Pythia's late scores reach 1e5
while the differences that matter are below 10, and a matrix is too small for this to cost anything.
"""

from typing import Literal

from jaxtyping import Float
from torch import Tensor

from attribution.engine.activations import Activations
from attribution.engine.components import Components
from attribution.engine.labels import label
from graphs import Component, TermMatrix
from graphs.names import Head, Kind, Triple


def score_terms(
    queries: Float[Tensor, "q_component d_head"], keys: Float[Tensor, "k_component d_head"], scale: float
) -> Float[Tensor, "q_component k_component"]:
    """The entries add up to the score."""
    return scale * queries @ keys.T


def _exact(tensor: Tensor) -> Tensor:
    return tensor.detach().cpu().double()


class QKTerms:
    """Term matrices for one prompt. Many share a position or a row of scores, so those are kept."""

    def __init__(self, run: Activations) -> None:
        self._run = run
        self._sides: dict[tuple[int, int], tuple[Components, tuple[Component, ...]]] = {}
        self._score_rows: dict[tuple[Head, int], Tensor] = {}

    def matrix(self, triple: Triple) -> TermMatrix:
        head, query, key = triple
        scale = self._run.model.transformer.blocks[head.layer].attention.scale
        values = score_terms(self._project(head, "query", query), self._project(head, "key", key), scale)
        return TermMatrix(
            head=str(head),
            query=query,
            key=key,
            queries=self._side(head.layer, query)[1],
            keys=self._side(head.layer, key)[1],
            values=values.numpy(),
            score_row=self._score_row(head, query).numpy(),
            attention_row=_exact(
                self._run.passes[head.layer].pattern[head.number, query, : query + 1]
            ).numpy(),
        )

    def _side(self, layer: int, position: int) -> tuple[Components, tuple[Component, ...]]:
        if (layer, position) not in self._sides:
            found = self._run.components(layer).at(position)
            pairs = zip(found.names(), found.activation.tolist(), strict=True)
            records = tuple(Component(str(name), label(self._run, name), a) for name, a in pairs)
            self._sides[layer, position] = found, records
        return self._sides[layer, position]

    def _project(
        self, head: Head, side: Literal["query", "key"], position: int
    ) -> Float[Tensor, "component d_head"]:
        """Each component through the frozen norm, the head's projection and the position's rotation."""
        run = self._run
        block, components = run.model.transformer.blocks[head.layer], self._side(head.layer, position)[0]
        norm, projection = block.attention_norm, block.attention.head_projection(side, head.number)
        weight = _exact(projection.weight)
        denominator = norm.denominator(_exact(run.stream[head.layer][position]))
        projected = (norm.centre(_exact(components.vectors())) * _exact(norm.gain) / denominator) @ weight
        projected[components.kind.cpu() == Kind.BIAS] += _exact(norm.bias) @ weight + _exact(projection.bias)
        return run.rotate(projected[:, None], components.position)[:, 0]

    def _score_row(self, head: Head, query: int) -> Float[Tensor, "key"]:
        if (head, query) not in self._score_rows:
            self._score_rows[head, query] = _exact(self._run.scores(head)[query, : query + 1].clone())
        return self._score_rows[head, query]
