"""The write basis with no dictionary: embeddings, each head's write from each key, and each MLP neuron.

A long prompt has tens of millions of those, so most stay inside their head's or their MLP's sum. The ones
that are *opened* are components of their own, and what is left of the sum stands beside them. A component
is born at its sublayer and stays in the stream. Biases are in no component, and join each target's constant.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import copy
from dataclasses import replace
from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

from attribution.engine import writes
from attribution.engine.bases import openings
from attribution.engine.bases.basis import Basis, Reader, embedding_components, only_among, sink_components
from attribution.engine.bases.head_sums import HeadSums
from attribution.engine.components import Components, Names, births, named, node_ids, node_names
from attribution.engine.edges import MLP, Incoming, PointEdges, PointReadings
from attribution.engine.forward import ForwardPass
from attribution.engine.objective import Objective, Total
from attribution.models.sublayers.patterns import HeadInputs
from graphs.schema.kinds import LASTING, NO_DICTIONARIES, Kind

_POSITIONS_A_PIECE = 8


class _Column(NamedTuple):
    """One position's components in order of birth, followed by its bias at each depth."""

    born: list[int]
    names: Names
    activation: Float[Tensor, "row"]
    directions: Float[Tensor, "row d_model"]


class WriteBasis(Basis):
    name = "writes"
    is_cumulative = True
    lasting = LASTING[NO_DICTIONARIES]

    def __init__(self, forward: ForwardPass, chunk_bytes: int) -> None:
        super().__init__(forward, chunk_bytes)
        self.depths = range(2 * forward.n_layers + 1)
        self._shape = forward.transformer.blocks.shape
        self.summed = list(self.depths[1:])
        self._sums = HeadSums(forward, chunk_bytes)
        self._open(self.opened)

    def _open(self, opened: Names) -> None:
        """Sets the opened parts, in order of layer and then of position, and forgets all that they change."""
        self.opened = opened
        self._born: dict[int, Components] = {}
        self._columns: dict[tuple[int, int], _Column] = {}
        self._latest: Components | None = None

    def components(self, depth: int) -> Components:
        """What is left of a head's sum is not among them, so it is never a node."""
        if depth not in self._born:
            self._born[depth] = Components.joined(depth, self._born_at(depth))
        return self._born[depth]

    def _born_at(self, depth: int) -> list[Components]:
        layer, is_mlp = divmod(depth - 1, 2)
        if layer < 0:
            return embedding_components(self.forward)
        build = openings.mlp_components if is_mlp else openings.key_components
        return build(self.forward, self.opened, layer)

    def stream(self, depth: int, positions: Sequence[int]) -> Components:
        self.prepare(positions)
        parts = [
            self._stream_at(depth, position)
            if position >= self.forward.first_position
            else sink_components(self.forward, depth)
            for position in positions
        ]
        return parts[0] if len(parts) == 1 else Components.joined(depth, parts)

    def side_size(self, layer: int, position: int) -> int:
        return layer * (self._shape.n_heads + 1) + 3  # with the embeddings and the bias

    def prepare(self, positions: Iterable[int]) -> None:
        self._sums.prepare(positions)

    def edges(
        self, targets: Sequence[Components], reader: Reader, among: Int[Tensor, "id"] | None = None
    ) -> Iterator[Incoming]:
        """A target reads its own sublayer's input at one position: a head at its key, and an MLP in place."""
        readings = self.readings(targets, reader)
        return self.point_edges(PointReadings.joined(readings), among) if readings else iter(())

    def readings(self, targets: Sequence[Components], reader: Reader) -> list[PointReadings]:
        """How targets that each read one position read it, in pieces."""
        readings = []
        for born in filter(len, targets):
            sizes = self.forward.block((born.depth - 1) // 2).mlp.sizes(1)
            step = max(1, self.chunk_bytes // (sizes.per_target * born.directions.element_size()))
            readings += [
                self._read(born[start : start + step], reader) for start in range(0, len(born), step)
            ]
        return readings

    def point_edges(
        self, readings: PointReadings, among: Int[Tensor, "id"] | None = None
    ) -> Iterator[Incoming]:
        stages = readings.depth.new_tensor(list(map(self._stage, self.depths)))[readings.depth]
        for stage in stages.unique().tolist():
            yield from self._point_edges(readings[stages == stage].by_position(), among)

    def _point_edges(self, readings: PointReadings, among: Int[Tensor, "id"] | None) -> Iterator[Incoming]:
        positions = readings.position.unique_consecutive().tolist()
        for first in range(0, len(positions), _POSITIONS_A_PIECE):
            here = positions[first : first + _POSITIONS_A_PIECE]
            if first % (self._sums.capacity // _POSITIONS_A_PIECE * _POSITIONS_A_PIECE) == 0:
                self.prepare(positions[first:])
            targets = readings[(readings.position >= here[0]) & (readings.position <= here[-1])]
            depth = int(targets.depth.max())
            sources = only_among(Components.joined(depth, self._sources(depth, here)), among)
            biases = torch.stack([found.bias for found in self._sums.at(here)])
            place = torch.searchsorted(self.forward.positions[here], targets.position)
            from_biases = (biases[place, targets.depth] * targets.vectors).sum(1)
            step = max(1, self.chunk_bytes // (4 * max(1, len(sources)) * biases.element_size()))
            for span in (slice(start, start + step) for start in range(0, len(place), step)):
                yield PointEdges(targets[span], sources, self._shape.n_heads, from_biases[span])

    def objective(self, component: Components, reader: Reader) -> Objective:
        readings = self._read(component, reader.of_outputs)
        total = self.value_function(component, reader.of_outputs)
        weight = torch.ones_like(readings.value)
        (node,) = node_names(component.names)
        of_heads = self._head_value(component, component.vectors()) if node.kind == Kind.HEAD_KEY else None
        return Objective((node,), int(readings.depth), total, weight, readings, component, of_heads)

    def read_depth(self, born: int) -> int:
        """The depth of the input of the sublayer that writes at this one."""
        return born - 2 if self._shape.parallel and born % 2 == 0 else born - 1

    def write_readings(self, targets: Components, reader: Reader) -> Float[Tensor, "target d_model"]:
        """What each target's write is dotted with: the gradient of `T` at its birth, or else itself."""
        if reader.reading == "effect":
            return reader.gradients[targets.depth][targets.position]
        return targets.vectors()

    def value_function(self, component: Components, reader: Reader) -> Total:
        """One component's value, as its real sublayer computes it from the stream."""
        reading = self.write_readings(component, reader)
        (node,) = node_names(component.names)
        block = self.forward.block(node.layer)
        if node.kind != Kind.HEAD_KEY:
            mlp = block.mlp
            raw = self.forward.block_pass(node.layer).mlp.raw[component.position]
            of_raw = mlp.post_norm.frozen_transposed(reading, raw)[0]
            included = openings.neurons_of(self.forward, self.opened, component)[0]

            def value(x: Tensor) -> Tensor:
                return mlp.write_neurons(mlp.activations(mlp.forward(x[..., [node.position], :])) * included)

            return lambda x: value(x)[..., 0, :] @ of_raw
        of_heads = self._head_value(component, reading)
        seen = self.forward.positions[: node.position + 1]
        return lambda x: of_heads(block.attention.head_inputs(x[..., seen, :], seen, x.shape[-2]))

    def _head_value(
        self, component: Components, reading: Float[Tensor, "1 d_model"]
    ) -> Callable[[HeadInputs], Tensor]:
        """`reading . write` of a head's write from one key, given its block's queries, keys and values."""
        (node,) = node_names(component.names)
        attention = self.forward.block(node.layer).attention
        at = self.forward.block_pass(node.layer).attention
        per_value = attention.read_heads(reading, at.raw[component.position])[0, node.index]
        resting = writes.sink_values(at)[node.index]

        def value(heads: HeadInputs) -> Tensor:
            keys, values = (side[..., : node.position + 1, :] for side in (heads.key, heads.value))
            (tile,) = attention.tiles(HeadInputs(heads.query_at(node.position), keys, values))
            weight = tile.pattern()[..., node.index, 0, node.key - tile.keys.start]
            return weight * ((values[..., node.index, node.key, :] - resting) @ per_value)

        return value

    def opening(self, names: Names) -> "WriteBasis":
        is_part = torch.isin(names[:, 0], names.new_tensor([Kind.HEAD_KEY, Kind.NEURON, Kind.EXPERT]))
        is_part &= torch.isin(births(names), names.new_tensor(self.summed))
        new = names[is_part & ~torch.isin(node_ids(names), node_ids(self.opened))]
        if not len(new):
            return self
        opened = torch.cat([self.opened, new])
        ids, order = node_ids(opened).sort()
        is_first = ids != torch.nn.functional.pad(ids, (1, 0), value=-1)[:-1]
        other = copy(self)
        other._open(opened[order[is_first]])
        return other

    def _stream_at(self, depth: int, position: int) -> Components:
        """The components at one position in order of birth, and then the bias. A stage has one table."""
        stage = self._stage(depth)
        if (stage, position) not in self._columns:
            if len(self._columns) >= self._sums.capacity:
                self._columns.clear()
            every = Components.joined(stage, self._sources(stage, [position]))
            order = every.born.argsort(stable=True)
            biases = named(
                Kind.BIAS,
                self.forward.tokens.new_tensor(self.depths) // 2,
                every.position.new_tensor([position]),
            )
            self._columns[stage, position] = _Column(
                every.born[order].tolist(),
                torch.cat([every.names[order], biases]),
                torch.cat([every.activation[order], every.activation.new_ones(len(biases))]),
                torch.cat([every.directions[every.row[order]], self._sums.at([position])[0].bias]),
            )
        born, *table = self._columns[stage, position]
        rows = torch.tensor([*range(bisect_right(born, depth)), len(born) + depth], device=table[0].device)
        names, activation, directions = (column.index_select(0, rows) for column in table)
        return Components.of(depth, names, directions, activation)

    def _stage(self, depth: int) -> int:
        """The last depth at which the components are the same vectors as at this one."""
        return next((later - 1 for later in self.growing if later > depth), self.depths[-1])

    def _listed(self, stage: int) -> Components:
        """Every component but the heads' rests, as it is in that stage. The latest is kept to grow from."""
        latest = self._latest
        if latest is None or latest.depth > stage:
            latest = Components.joined(0, list(map(self.components, self.depths)))
        if latest.depth != stage:
            latest = replace(self.grown(latest, stage, since=latest.depth), depth=stage)
        self._latest = latest
        return latest

    def _sources(self, depth: int, positions: list[int], most: bool = False) -> list[Components]:
        """All at these ascending positions that is born by `depth`: what is listed, and the heads' rests.

        If they are `most` of the positions, copying their directions would be a waste.
        """
        here = self.forward.positions[positions]
        every = self._listed(self._stage(depth))
        is_source = torch.isin(every.position, here) & (every.born <= depth)
        listed = every.where(is_source) if most else every[is_source]
        if not (layers := openings.head_layers(self, depth)):
            return [listed]
        rests = torch.stack([found.heads[: len(layers)] for found in self._sums.at(positions)])
        n_left = openings.keys_seen(self.forward, here, layers)[:, :, None].repeat(1, 1, self._shape.n_heads)
        numbers = here.new_tensor(layers)
        if len(keys := listed[listed.kind == Kind.HEAD_KEY]):
            place = torch.searchsorted(here, keys.position)
            layer = torch.searchsorted(numbers, keys.layer.contiguous())
            cell = (place * len(layers) + layer) * self._shape.n_heads + keys.index
            rests.view(-1, rests.shape[-1]).index_add_(0, cell, keys.vectors(), alpha=-1)
            n_left.view(-1).index_add_(0, cell, torch.ones_like(cell), alpha=-1)
        place, layer, head = n_left.nonzero(as_tuple=True)
        row = n_left.flatten().nonzero()[:, 0]
        names = named(Kind.HEAD, numbers[layer], here[place], head)
        return [listed, Components(depth, names, rests.new_ones(len(row)), row, rests.flatten(0, 2))]

    def _read(self, targets: Components, reader: Reader) -> PointReadings:
        """Takes each target's reading of its own write back through its frozen sublayer."""
        layer, is_mlp = divmod(targets.depth - 1, 2)
        block = self.forward.block(layer)
        at = self.forward.block_pass(layer)
        reading = self.write_readings(targets, reader)
        if is_mlp:
            included = openings.neurons_of(self.forward, self.opened, targets)
            if reader.reading == "effect" and layer in reader.neurons:
                neurons = reader.neurons[layer][targets.position].mul_(included)
            else:
                neurons = block.mlp.read_neurons(at.mlp, targets.position, reading).mul_(included)
            vectors, offset = block.mlp.transposed(at.mlp, neurons, targets.position)
            position = targets.position
            path = torch.full_like(position, MLP)
        else:
            position = targets.key
            path = targets.index
            cells = path, targets.position, position
            attended = reading * targets.activation[:, None]
            vectors, offset = writes.head_key_readings(block.attention, at.attention, *cells, attended)
        depth = torch.full_like(position, self.read_depth(targets.depth))
        return PointReadings(
            targets.ids, depth, position, path, vectors, offset, (reading * targets.vectors()).sum(1)
        )
