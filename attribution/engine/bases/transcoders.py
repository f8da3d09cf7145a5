"""The write basis with dictionaries. A sublayer that has one is split by it, and any other as with none."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from jaxtyping import Float, Int
from torch import Tensor

from attribution.engine import sublayer_readings
from attribution.engine.bases.basis import Basis, Reader, only_among
from attribution.engine.bases.head_sums import HeadSums
from attribution.engine.bases.writes import WriteBasis
from attribution.engine.components import Components, node_names
from attribution.engine.edges import MLP, RESIDUAL, Incoming, PointReadings
from attribution.engine.forward import ForwardPass
from attribution.engine.key_edges import KeyEdges, KeyReadings
from attribution.engine.objective import Objective, OfAttention, Total
from attribution.engine.sublayer_readings import PlaceReadings
from attribution.engine.sublayer_writes import SplitWrites, sublayer_pass, written_decoder
from attribution.models.sites import SublayerPass
from attribution.models.sublayers.attention import Attention, AttentionPass
from dictionaries.dictionary import Dictionary
from graphs.schema.kinds import DICTIONARY_PARTS, LASTING, SUBLAYER_FEATURES, Kind
from graphs.schema.names import NodeName


class TranscoderBasis(WriteBasis):
    name = "features"
    lasting = LASTING["transcoder"]

    def __init__(
        self,
        forward: ForwardPass,
        chunk_bytes: int,
        dictionaries: Sequence[Dictionary],
        twin: SplitWrites | None = None,
    ) -> None:
        super().__init__(forward, chunk_bytes)
        self.splits = SplitWrites(forward, dictionaries, twin)
        self._dictionaries = self.splits.dictionaries
        self.summed = [depth for depth in self.summed if depth not in self._dictionaries]
        self._sums = HeadSums(forward, chunk_bytes, self._dictionaries, self.splits.bias)
        self.growing = sorted(
            {2 * block + 2 for dictionary in dictionaries for block in dictionary.reach[1:]}
        )

    def beside(self, twin: Basis) -> Basis:
        assert isinstance(twin, TranscoderBasis)
        dictionaries = list(self._dictionaries.values())
        if all(dictionary.mix is None for dictionary in dictionaries):
            return self
        return TranscoderBasis(self.forward, self.chunk_bytes, dictionaries, twin.splits).opening(self.opened)

    def _born_at(self, depth: int) -> list[Components]:
        return self.splits.components(depth) if depth in self._dictionaries else super()._born_at(depth)

    def side_size(self, layer: int, position: int) -> int:
        splits = (self.components(depth) for depth in self._dictionaries if depth <= 2 * layer)
        spans = (table.span(range(position, position + 1)) for table in splits)
        plain = (self._shape.n_heads if depth % 2 else 1 for depth in self.summed if depth <= 2 * layer)
        return sum(span.stop - span.start for span in spans) + sum(plain) + 3

    def later_write(self, components: Components, depth: int) -> Components:
        """A cross-layer transcoder's feature writes at each later MLP too."""
        directions = torch.zeros_like(components.directions)
        is_older = (components.kind == Kind.MLP_FEATURE) & (components.born < depth)
        columns = torch.stack([components.layer, components.row, components.index])
        block, row, index = columns[:, is_older].unique(dim=1)
        for born in block.unique().tolist():
            features = self._dictionaries[2 * born + 2]
            if depth // 2 - 1 in features.reach:
                directions[row[block == born]] = features.decoder(index[block == born], depth // 2 - 1)
        return replace(components, depth=depth, directions=self.forward.centre(directions))

    # How each reads its input.

    def edges(
        self, targets: Sequence[Components], reader: Reader, among: Int[Tensor, "id"] | None = None
    ) -> Iterator[Incoming]:
        """A feature of attention reads all keys. Any other target reads one position."""
        yield from super().edges(
            [born for born in targets if not self._reads_keys(born.depth)], reader, among
        )
        of_attention = (born for born in targets if len(born) and self._reads_keys(born.depth))
        for born in sorted(of_attention, key=lambda born: born.depth):
            depth = born.depth - 1
            keys = list(range(int(born.position[-1]) + 1))
            at_keys = self._sources(depth, keys[self.forward.first_position :], most=True)
            sources = only_among(Components.joined(depth, at_keys), among)
            bias = torch.stack([found.bias[depth] for found in self._sums.at(keys)])
            per_target = 4 * len(sources) + 2 * bias.numel()
            step = max(1, self.chunk_bytes // (per_target * bias.element_size()))
            for start in range(0, len(born), step):
                yield KeyEdges(self._read_keys(born[start : start + step], reader, len(keys)), sources, bias)

    def objective(self, component: Components, reader: Reader) -> Objective:
        if not self._reads_keys(component.depth):
            return super().objective(component, reader)
        reader = reader.of_outputs
        through = self._read_keys(component, reader, len(self.forward.span))
        places, _ = self._places(component, reader)
        clean = self._sublayer(component.depth)

        def value(at: AttentionPass) -> Tensor:
            return sublayer_readings.real_value(places, clean, replace(clean, at=at))

        of_attention = OfAttention(value, through.vectors[:, 0], _by_pattern(places, clean))
        nothing = torch.zeros_like(through.vectors[0])
        depth = torch.full_like(component.position, through.depth)
        path = torch.full_like(depth, RESIDUAL)
        readings = PointReadings(
            through.ids, depth, component.position, path, nothing, through.value, through.value
        )
        return Objective(
            tuple(node_names(component.names)),
            through.depth,
            lambda x: sublayer_readings.real_value(places, clean, clean.on(x)),
            torch.ones_like(through.value),
            readings,
            component,
            of_attention=of_attention,
        )

    def value_function(self, component: Components, reader: Reader) -> Total:
        if component.depth not in self._dictionaries:
            return super().value_function(component, reader)
        places, _ = self._places(component, reader)
        clean = self._sublayer(component.depth)
        return lambda x: sublayer_readings.real_value(places, clean, clean.on(x))

    def _reads_keys(self, depth: int) -> bool:
        return depth % 2 == 1 and depth in self._dictionaries

    def _sublayer(self, depth: int) -> SublayerPass:
        return sublayer_pass(self.forward, self._dictionaries[depth].sublayer)

    def _places(self, targets: Components, reader: Reader) -> tuple[PlaceReadings, Float[Tensor, "target"]]:
        """The targets' readings of their dictionary's places, and their values."""
        reading = self.write_readings(targets, reader)
        units = replace(targets, activation=torch.ones_like(targets.activation))
        if reader.reading == "effect":
            per_unit = self.effects(units, reader.gradients)
        else:
            per_unit = (reading * units.vectors()).sum(1)
        if reader.reading == "encoder":  # all but a feature have no encoder, and read by themselves
            per_unit = per_unit.masked_fill(targets.is_among(SUBLAYER_FEATURES), 1)
        splits = self.splits[targets.depth]
        places = sublayer_readings.place_readings(
            splits, self._sublayer(targets.depth), targets, reading, per_unit
        )
        return places, per_unit * targets.activation

    def _read(self, targets: Components, reader: Reader) -> PointReadings:
        if targets.depth not in self._dictionaries:
            return super()._read(targets, reader)
        places, value = self._places(targets, reader)
        vectors, offset = sublayer_readings.through_mlp(places, self._sublayer(targets.depth))
        depth = torch.full_like(targets.position, self.read_depth(targets.depth))
        return PointReadings(
            targets.ids, depth, targets.position, torch.full_like(depth, MLP), vectors, offset, value
        )

    def _read_keys(self, targets: Components, reader: Reader, n_keys: int) -> KeyReadings:
        places, value = self._places(targets, reader)
        queries, place = targets.position.unique_consecutive(return_inverse=True)
        pattern = self.forward.pattern_rows(targets.depth // 2, queries).transpose(0, 1)[place, :, :n_keys]
        return sublayer_readings.through_attention(
            places, self._sublayer(targets.depth), pattern, targets, value
        )

    def direction(self, node: NodeName, layer: int, rows: slice) -> tuple[Tensor, Tensor]:
        if node.kind not in DICTIONARY_PARTS:
            return super().direction(node, layer, rows)
        splits = self.splits[node.depth]
        n_rows = len(splits.bias)
        if node.kind not in SUBLAYER_FEATURES:
            activations = splits.bias.new_ones(n_rows)
            vectors = splits.table[splits.table.kind == node.kind].vectors()
        else:
            activations = splits.split.activations_of(node.index)
            vectors = written_decoder(self.forward, splits.split.dictionary, node.index, layer).expand(
                n_rows, -1
            )
            vectors = vectors if splits.gains is None else vectors * splits.gains[:, None]
        chosen = slice(rows.start - self.splits.first_row, rows.stop - self.splits.first_row)
        return activations[chosen], self.forward.centre(vectors[chosen])


def _by_pattern(places: PlaceReadings, clean: SublayerPass) -> Float[Tensor, "head key"]:
    """The derivative of one target's value by the attention from its position."""
    attention = clean.module
    at = clean.at
    assert isinstance(attention, Attention) and isinstance(at, AttentionPass)
    with torch.enable_grad():
        z = at.z.detach().requires_grad_()
        changed = replace(clean, at=attention.forward(at.input, at.heads, z))
        (of_z,) = torch.autograd.grad(sublayer_readings.real_value(places, clean, changed), z)
    found = (at.heads.value @ of_z[int(places.position), :, :, None])[..., 0]
    if places.of_carried is None:
        return found
    return found + sublayer_readings.carried_by_pattern(
        places, clean, clean.value(places.write.split.dictionary.reads)
    )
