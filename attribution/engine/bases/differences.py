"""A prompt less its twin, in any basis. Components and edges are matched by name, and absent ones are zero.

Each prompt's edges add up in its own frozen model, so their differences add up too.
"""

from collections.abc import Iterator, Sequence

import torch
from jaxtyping import Float, Int
from torch import Tensor

from attribution.engine.bases.basis import Basis, Reader
from attribution.engine.components import Components, places_of
from attribution.engine.edges import Incoming, Parts, Stream
from attribution.engine.objective import Objective


def difference(prompt: Components, twin: Components) -> Components:
    """Each component less the twin's. A feature keeps its direction, with the change in its activation."""
    match = places_of(prompt.ids, twin.ids)
    both = (match >= 0).nonzero()[:, 0]
    rows, pair = torch.stack([prompt.row[both], twin.row[match[both]]]).unique(dim=1, return_inverse=True)
    is_parallel = (prompt.directions[rows[0]] == twin.directions[rows[1]]).all(1)[pair]
    scaled = both[is_parallel]
    turned = both[~is_parallel]
    activation = prompt.activation.index_add(0, scaled, twin.activation[match[scaled]], alpha=-1)
    unturned = torch.ones_like(match, dtype=torch.bool).index_fill_(0, turned, False)
    only_twin = twin[places_of(twin.ids, prompt.ids) < 0]
    parts = [
        Components(prompt.depth, prompt.names, activation, prompt.row, prompt.directions)[unturned],
        Components.of(
            prompt.depth, prompt.names[turned], prompt[turned].vectors() - twin[match[turned]].vectors()
        ),
        Components(prompt.depth, only_twin.names, -only_twin.activation, only_twin.row, only_twin.directions),
    ]
    return Components.joined(prompt.depth, parts)


class EdgeDifferences:
    """The `Incoming` of a piece of the prompt's edges, less the twin's pieces into the same targets."""

    def __init__(self, prompt: Incoming | None, twins: Sequence[Incoming]) -> None:
        self._prompt = prompt
        self._signed = [*([] if prompt is None else [(1, prompt)]), *((-1, piece) for piece in twins)]
        _, first = self._signed[0]
        self.targets = first.targets
        names = torch.cat([piece.sources.names for _, piece in self._signed]).unique(dim=0)
        zeros = first.sources.directions.new_zeros
        # Only the sources' names are read, so they are given no vectors.
        self.sources = Components.of(first.sources.depth, names, zeros(len(names), 0))

    def weights(self) -> Float[Tensor, "source target"]:
        result = self.sources.directions.new_zeros(len(self.sources), len(self.targets))
        for sign, piece in self._signed:
            rows = places_of(piece.sources.ids, self.sources.ids)
            result[rows[:, None], places_of(piece.targets, self.targets)] += sign * piece.weights()
        return result

    def parts(self, source: Int[Tensor, "edge"], target: Int[Tensor, "edge"]) -> Parts:
        totals: list[Tensor] = []
        for sign, piece in self._signed:
            row = places_of(self.sources.ids, piece.sources.ids)[source]
            column = places_of(self.targets, piece.targets)[target]
            has = (row >= 0) & (column >= 0)
            found = vars(piece.parts(row[has], column[has])).values()
            totals = totals or [part.new_zeros(len(source), *part.shape[1:]) for part in found]
            for total, part in zip(totals, found, strict=True):
                total[has] += sign * part
        return Parts(*totals)

    def constant(self) -> Float[Tensor, "target"]:
        return self._summed([piece.constant() for _, piece in self._signed])

    def value(self) -> Float[Tensor, "target"]:
        return self._summed([piece.value() for _, piece in self._signed])

    def value_in(self, stream: Stream) -> Float[Tensor, "target"]:
        """`stream` stands in for the prompt's alone."""
        return self._summed([p.value_in(stream) if p is self._prompt else p.value() for _, p in self._signed])

    def _summed(self, by_piece: Sequence[Tensor]) -> Float[Tensor, "target"]:
        result = by_piece[0].new_zeros(len(self.targets))
        for (sign, piece), values in zip(self._signed, by_piece, strict=True):
            result.index_add_(0, places_of(piece.targets, self.targets), values, alpha=sign)
        return result


class Differences:
    """It gives a graph its nodes and edges, as a `Basis` does. The two bases have the same parts opened."""

    def __init__(self, prompt: Basis, twin: Basis) -> None:
        self._prompt = prompt
        self._twin = twin
        self.depths = prompt.depths
        self.lasting = prompt.lasting
        self.effects = prompt.effects
        self._by_depth: dict[int, Components] = {}

    def components(self, depth: int) -> Components:
        if depth not in self._by_depth:
            self._by_depth[depth] = difference(self._prompt.components(depth), self._twin.components(depth))
        return self._by_depth[depth]

    def edges(
        self, targets: Sequence[Components], reader: Reader, among: Int[Tensor, "id"] | None = None
    ) -> Iterator[Incoming]:
        def chosen(basis: Basis, ids: Int[Tensor, "n"]) -> list[Components]:
            tables = (basis.components(group.depth) for group in targets)
            return [table[table.is_new & torch.isin(table.ids, ids)] for table in tables]

        if not targets:
            return
        left = torch.cat([group.ids for group in targets])
        for piece in self._prompt.edges(chosen(self._prompt, left), reader, among):
            left = left[~torch.isin(left, piece.targets)]
            twins = self._twin.edges(chosen(self._twin, piece.targets), reader, among)
            yield EdgeDifferences(piece, list(twins))
        for piece in self._twin.edges(chosen(self._twin, left), reader, among):
            yield EdgeDifferences(None, [piece])

    def output_edges(
        self, objective: Objective, reader: Reader, among: Int[Tensor, "id"] | None = None
    ) -> Iterator[Incoming]:
        """The two prompts' outputs read the same places, and so come in the same pieces."""
        assert objective.twin is not None
        twins = list(self._twin.output_edges(objective.twin, reader, among))
        for piece in self._prompt.output_edges(objective, reader, among):
            yield EdgeDifferences(piece, [twin for twin in twins if twin.targets[0] in piece.targets])


GraphBasis = Basis | Differences
