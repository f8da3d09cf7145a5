"""A residual basis: dictionaries describe `x_l` afresh in each layer, as features, a bias and an error."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from attribution.engine.bases.basis import Basis, Reader, embedding_components, only_among, sink_components
from attribution.engine.block_edges import BlockEdges
from attribution.engine.components import Components, named, node_names
from attribution.engine.edges import Incoming, PointEdges, PointReadings
from attribution.engine.forward import ForwardPass
from attribution.engine.objective import Objective, linear_objective
from dictionaries.dictionary import Dictionary
from dictionaries.splitting import Decomposition, decompose
from graphs.schema.kinds import FEATURES, Kind
from graphs.schema.names import NodeName


class ResidualBasis(Basis):
    name = "features"
    knows_tokens = False  # whether how it splits a residual depends on the prompt's tokens

    def __init__(
        self,
        forward: ForwardPass,
        chunk_bytes: int,
        layers: Mapping[int, Dictionary],
        lasting: tuple[Kind, ...],
    ) -> None:
        super().__init__(forward, chunk_bytes)
        self.layers = layers
        self.lasting = lasting
        self.depths = range(0, 2 * forward.n_layers + 1, 2)
        self._by_layer: dict[int, Components] = {}
        self._decompositions = self._decompose_own(slice(1, None), forward.n_layers)

    def components(self, depth: int) -> Components:
        """An SAE is read only if its layer is asked for. Layers that share work are decomposed in order."""
        wanted = depth // 2
        if self.knows_tokens or Kind.FEATURE in self.lasting:
            while (layer := len(self._by_layer)) <= wanted:
                self._by_layer[layer] = self._components(layer, next(self._decompositions) if layer else None)
        elif wanted not in self._by_layer:
            x = self.forward.residuals[wanted][1:]
            alone = decompose(self.layers, [x], self.forward.transformer.final_norm.centres, first=wanted)
            self._by_layer[wanted] = self._components(wanted, next(alone) if wanted else None)
        return self._by_layer[wanted]

    def stream(self, depth: int, positions: Sequence[int]) -> Components:
        components = self.components(depth)
        if len(positions) == len(self.forward.span):
            return components
        if len(positions) == 1:
            return components.at(positions[0])
        return components[torch.isin(components.position, self.forward.positions[list(positions)])]

    def side_size(self, layer: int, position: int) -> int:
        span = self.components(2 * layer).span(range(position, position + 1))
        return span.stop - span.start

    def edges(
        self, targets: Sequence[Components], reader: Reader, among: Int[Tensor, "id"] | None = None
    ) -> Iterator[Incoming]:
        """A target reads the output of the block below it, whose input holds all its sources."""
        for above in filter(len, targets):
            if not len(sources := only_among(self.components(above.depth - 2), among)):
                continue
            blocks = self.forward.transformer.blocks
            by_head = 3 * blocks.shape.n_heads * sources.directions.shape[1]
            per_target = (blocks.shape.n_heads + 4) * len(sources) + by_head
            per_target += blocks.sizes(len(self.forward.span)).per_target
            step = max(1, self.chunk_bytes // (per_target * sources.directions.element_size()))
            for start in range(0, len(above), step):
                piece = above if step >= len(above) else above[start : start + step]
                yield BlockEdges(self.forward, sources, *self.readings(piece, reader))

    def point_edges(
        self, readings: PointReadings, among: Int[Tensor, "id"] | None = None
    ) -> Iterator[Incoming]:
        for depth in readings.depth.unique().tolist():
            sources = only_among(self.components(depth), among)
            n_heads = self.forward.transformer.blocks.shape.n_heads
            yield PointEdges(readings[readings.depth == depth].by_position(), sources, n_heads)

    def objective(self, component: Components, reader: Reader) -> Objective:
        readings, offsets = self.readings(component, reader.of_outputs)
        (node,) = node_names(component.names)
        linear = linear_objective(self.forward, node, component.depth, readings.vectors()[0], offsets)
        return replace(linear, component=component)

    def readings(self, targets: Components, reader: Reader) -> tuple[Components, Float[Tensor, "target"]]:
        """The vectors and offsets by which targets read their own layer: `value = vector . x + offset`."""
        offsets = torch.zeros_like(targets.activation)
        if reader.reading == "decoder":
            return targets, offsets
        vectors = targets.vectors()
        is_feature = targets.is_among(FEATURES)
        if reader.reading == "encoder":  # an error has no encoder, and reads by itself
            vectors[is_feature], offsets[is_feature] = self._encoders(targets[is_feature])
        else:
            gradient = reader.gradients[targets.depth]
            vectors[is_feature], offsets[is_feature] = self._feature_effects(targets[is_feature], gradient)
            vectors[~is_feature], offsets[~is_feature] = self._error_effects(targets[~is_feature], gradient)
        return Components.of(targets.depth, targets.names, vectors), offsets

    def split(
        self, rows: Int[Tensor, "n"], streams: Iterable[Float[Tensor, "n d_model"]]
    ) -> Iterator[Components]:
        """The components of other `x_1..x_L` at these positions. Each is named by its place among `rows`.

        A stream is read only when its layer is asked for, so it may depend on the layers before.
        """
        places = torch.arange(len(rows), device=rows.device)
        for layer, found in enumerate(self._decompose(rows, streams), 1):
            yield Components.joined(2 * layer, self._parts(layer, found, places))

    def has_activation(self, components: Components) -> Bool[Tensor, "n"]:
        """True for those that `activations` can work out."""
        return components.kind == Kind.FEATURE

    def activations(
        self, features: Components, stream: Float[Tensor, "position d_model"]
    ) -> Float[Tensor, "n"]:
        """What the activations of one layer's features would be, if that layer's residuals were these."""
        positions, place = features.position.unique(return_inverse=True)
        layer = features.depth // 2
        x = self._dictionary_input(layer, stream[positions], positions)
        return self.layers[layer].encode(x)[place, features.index]

    def _dictionary_input(self, layer: int, x: Float[Tensor, "n d_model"], rows: Tensor | slice) -> Tensor:
        """What a layer's dictionary encodes, where the residuals at these rows are `x`."""
        return x

    def _encoders(self, features: Components) -> tuple[Float[Tensor, "n d_model"], Float[Tensor, "n"]]:
        """The readings whose values are the features' pre-activations."""
        if not len(features):
            return features.directions, features.activation
        x = self.forward.stream(features.depth)[features.position]
        rows, biases = self.layers[features.depth // 2].encoder(features.index, x)
        centred = self.forward.centre(rows)
        # An SAE of raw residuals may read their mean. The model cannot, so it is in no component.
        return centred, biases + (rows - centred).sum(1) * x.mean(1)

    def _feature_effects(self, features: Components, gradient: Tensor) -> tuple[Tensor, Tensor]:
        """The readings whose values are the features' effects: the encoder times `gradient . decoder`."""
        rows, offsets = self._encoders(features)
        per_unit = (features.directions[features.row] * gradient[features.position]).sum(1)
        return per_unit[:, None] * rows, per_unit * offsets

    def _error_effects(self, errors: Components, gradient: Tensor) -> tuple[Tensor, Tensor]:
        """The same for errors. An error is the residual less all else, and reads as that difference does."""
        layer = self.components(errors.depth)
        others = layer[torch.isin(layer.position, errors.position) & (layer.kind != Kind.ERROR)]
        vectors, offsets = self._less(others, gradient)
        return vectors[errors.position], offsets[errors.position]

    def _less(
        self, others: Components, gradient: Float[Tensor, "position d_model"]
    ) -> tuple[Float[Tensor, "position d_model"], Float[Tensor, "position"]]:
        """The readings of `x` whose values are `gradient . (x - others)`, at each position."""
        features = others[others.is_target]
        held = others[~others.is_target]  # the bias, and a crosscoder's older features
        rows, biases = self._feature_effects(features, gradient)
        vectors = gradient.index_add(0, features.position, rows, alpha=-1)
        offsets = torch.zeros_like(gradient[:, 0]).index_add_(0, features.position, biases, alpha=-1)
        offsets.index_add_(0, held.position, held.dot(gradient), alpha=-1)
        return vectors, offsets

    def _decompose_own(self, rows: slice, last: int) -> Iterator[Decomposition]:
        return self._decompose(rows, [x[rows] for x in self.forward.residuals[1 : last + 1]])

    def _decompose(self, rows: Tensor | slice, streams: Iterable[Tensor]) -> Iterator[Decomposition]:
        return decompose(self.layers, streams, self.forward.transformer.final_norm.centres)

    def _components(self, layer: int, found: Decomposition | None) -> Components:
        """One layer's table, from the decomposition of every position after the sink. Layer 0 needs none."""
        forward = self.forward
        sink = [sink_components(forward, 2 * layer)] if layer or forward.first_position else []
        if found is not None:
            return Components.joined(2 * layer, [*sink, *self._parts(layer, found, forward.positions[1:])])
        biases = _biases(
            0, forward.positions[forward.first_position :], torch.zeros_like(forward.residuals[0][:1])
        )
        return Components.joined(0, [*sink, *embedding_components(forward), biases])

    def _parts(self, layer: int, found: Decomposition, positions: Int[Tensor, "row"]) -> list[Components]:
        """The components of a decomposition, whose rows are named as these positions."""
        names = named(Kind.FEATURE, found.born, positions[found.position], found.feature)
        return [
            Components(2 * layer, names, found.activation, found.row, found.decoder),
            Components.of(2 * layer, named(Kind.ERROR, layer, positions), found.error),
            _biases(layer, positions, found.bias),
        ]

    def direction(self, node: NodeName, layer: int, rows: slice) -> tuple[Tensor, Tensor]:
        if node.kind not in (Kind.FEATURE, Kind.ERROR):
            return super().direction(node, layer, rows)
        x = self.forward.residuals[node.layer][rows]
        if node.kind == Kind.ERROR:
            *_, last = self._decompose_own(rows, layer)
            return x.new_ones(len(x)), self.forward.centre(last.error)
        x = self._dictionary_input(node.layer, x, rows)
        dictionary = self.layers[node.layer]
        decoder = dictionary.decoder(self.forward.tokens.new_tensor(node.index), layer)
        vectors = self.forward.centre(decoder).expand_as(x)
        scale = dictionary.scale(x)
        return dictionary.encode(x)[:, node.index], vectors if scale is None else vectors * scale[:, None]


def _biases(layer: int, positions: Int[Tensor, "n"], bias: Float[Tensor, "1_or_n d_model"]) -> Components:
    """Most dictionaries have one bias for all positions."""
    row = torch.arange(len(positions), device=positions.device).clamp(max=len(bias) - 1)
    return Components(2 * layer, named(Kind.BIAS, layer, positions), bias.new_ones(len(row)), row, bias)
