"""QK attribution: a pre-softmax score as the sum of query-side x key-side terms."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from attribution.engine.activations import Activations
from attribution.engine.components import Components, node_keys
from attribution.engine.effects import Effects
from attribution.engine.labels import label
from attribution.engine.sides import FrozenSide, Side, exact
from attribution.engine.similarity import term_cosines
from graphs import Component, TermMatrix
from graphs.attention.rivals import attention_moved, inhibitory
from graphs.attention.softmax import Floats, softmax
from graphs.names import Head, Kind, Triple

_SEARCHED_TERMS = 2**21  # at a time


def score_terms(
    queries: Float[Tensor, "q_component d_head"], keys: Float[Tensor, "k_component d_head"], scale: float
) -> Float[Tensor, "q_component k_component"]:
    """The entries add up to the score."""
    return scale * queries @ keys.T


@dataclass(frozen=True)
class _Query:
    """What all keys of one head and query share."""

    scores: Floats
    attention: Floats
    value_norms: Floats
    gradients: Floats | None
    effects: Floats | None  # of each query component, through all keys
    attention_without: Floats  # query component x key


class QKTerms:
    """The `TermSource` that computes. Many matrices share a side or a row, so the latest layer's are kept."""

    def __init__(self, run: Activations, effects: Effects | None = None) -> None:
        self._run, self._effects, self._layer = run, effects, -1
        self._components: dict[int, tuple[Components, tuple[Component, ...]]] = {}
        self._frozen: dict[tuple[int, Side], FrozenSide] = {}
        self._sides: dict[tuple[int, Side, int], Tensor] = {}
        self._rows: dict[int, Float[Tensor, "2_or_3 head key"]] = {}
        self._queries: dict[tuple[int, int], _Query] = {}

    def matrix(self, triple: Triple) -> TermMatrix:
        head, query, key = triple
        self.prepare(head.layer, [query])
        attention, row = self._run.model.transformer.blocks[head.layer].attention, self._query(head, query)
        values = score_terms(self._side(head, "query", query), self._side(head, "key", key), attention.scale)
        return TermMatrix(
            head=str(head),
            query=query,
            key=key,
            queries=self._at(query)[1],
            keys=self._at(key)[1],
            values=values.numpy(),
            score_row=row.scores,
            attention_row=row.attention,
            value_norms=row.value_norms,
            gradient_row=row.gradients,
            query_effects=row.effects,
            query_attention=row.attention_without[:, key].copy(),
            soft_cap=attention.soft_cap,
        )

    def prepare(self, layer: int, queries: Iterable[int]) -> None:
        """Find these queries' scores and attention together, which is faster than one by one."""
        run = self._run
        if layer != self._layer:
            self._layer = layer
            for kept in (self._components, self._frozen, self._sides, self._rows, self._queries):
                kept.clear()
        if new := sorted(set(queries) - self._rows.keys()):
            rows = [run.score_rows(layer, run.positions[new]), run.pattern_rows(layer, run.positions[new])]
            if self._effects is not None:
                rows.append(self._effects.score_gradients(run, layer, new, *rows))
            self._rows.update(zip(new, exact(torch.stack(rows)).unbind(2), strict=True))

    def rival_keys(self, triple: Triple, top: int) -> list[int]:
        """Every visible key is searched, without building its matrix."""
        (head, query, key), run, matrix = triple, self._run, self.matrix(triple)
        all_, visible = run.components(head.layer), run.extent.keys(head.layer, query)
        scale = run.model.transformer.blocks[head.layer].attention.scale
        ours, least = self._identities(self._at(key)[0]), np.zeros(query + 1)
        start, stop = all_.span(max(1, visible.start)).start, all_.span(query).stop
        step = max(1, _SEARCHED_TERMS // max(len(matrix.queries), len(ours)))
        for piece in (all_[i : min(i + step, stop)] for i in range(start, stop, step)):
            terms = score_terms(
                self._side(head, "query", query), self.frozen(head, "key").project(piece), scale
            )
            shared, column = (self._identities(piece)[:, None] == ours).max(1)
            at_key = matrix.values[:, column.cpu().numpy()] * shared.cpu().numpy()
            np.minimum.at(least, piece.position.cpu().numpy(), inhibitory(terms.numpy(), at_key).min(0))
        least[key] = 0
        keys = np.flatnonzero(least)
        return keys[np.lexsort((least[keys], -attention_moved(matrix, keys, least[keys])))][:top].tolist()

    def similarity(self, triples: Sequence[Triple]) -> Floats:
        found = {triple: self.matrix(triple) for triple in sorted(triples)}
        return term_cosines(self._run, {triple: found[triple] for triple in triples})

    def frozen(self, head: Head, side: Side) -> FrozenSide:
        if (head.number, side) not in self._frozen:
            block, x = self._run.model.transformer.blocks[head.layer], self._run.stream[head.layer]
            self._frozen[head.number, side] = FrozenSide(block, x, head.number, side)
        return self._frozen[head.number, side]

    def _identities(self, components: Components) -> Int[Tensor, "component"]:
        """As `Component.identity`, but numbers."""
        index = components.index.where(components.kind != Kind.TOKEN, self._run.tokens[components.position])
        return node_keys(components.kind, components.born, torch.zeros_like(index), index)

    def _at(self, position: int) -> tuple[Components, tuple[Component, ...]]:
        if position not in self._components:
            own = self._run.components(self._layer).at(position)
            pairs = zip(own.names(), own.activation.tolist(), strict=True)
            records = tuple(Component(str(name), label(self._run, name), a) for name, a in pairs)
            self._components[position] = own, records
        return self._components[position]

    def _side(self, head: Head, side: Side, position: int) -> Float[Tensor, "component d_head"]:
        """Each component through the frozen norms, the head's projection and the position's rotation."""
        if (head.number, side, position) not in self._sides:
            self._sides[head.number, side, position] = self.frozen(head, side).project(self._at(position)[0])
        return self._sides[head.number, side, position]

    def _query(self, head: Head, query: int) -> _Query:
        if (head.number, query) not in self._queries:
            attention = self._run.model.transformer.blocks[head.layer].attention
            scores, pattern, *gradients = self._rows[query][:, head.number, : query + 1].numpy().copy()
            heads, seen = self._run.block_pass(head.layer).heads, (head.number, slice(query + 1))
            keys, norms = exact(heads.key[seen]), exact(heads.value[seen].norm(dim=1)).numpy()
            marginals = score_terms(self._side(head, "query", query), keys, attention.scale).numpy()
            without, slopes = softmax(scores - marginals, attention.soft_cap), next(iter(gradients), None)
            effects = None if slopes is None else (marginals * slopes).sum(1)
            self._queries[head.number, query] = _Query(scores, pattern, norms, slopes, effects, without)
        return self._queries[head.number, query]
