"""A residual basis with token features, beside a dictionary's features or alone."""

from collections.abc import Iterable, Iterator, Mapping

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from attribution.engine.bases.residual import ResidualBasis
from attribution.engine.components import Components, named
from attribution.engine.forward import ForwardPass
from dictionaries.dictionary import Dictionary
from dictionaries.splitting import Decomposition, decompose
from dictionaries.tokens.fitting import AFTER, ON, POSITION, TokenFeatures, TokenFit
from dictionaries.tokens.positions import TokenPositions
from graphs.schema.kinds import CLASSES, OWN_TOKENS, TOKEN_DIRECTIONS, TOKEN_FEATURES, Kind
from graphs.schema.names import NodeName

# Which of a position's three fitted directions a kind of component is, or is a part of.
DIRECTION_OF = {
    **{kinds[side]: side for kinds in (TOKEN_DIRECTIONS, OWN_TOKENS, CLASSES) for side in (ON, AFTER)},
    Kind.POSITION_FEATURE: POSITION,
}

Readings = tuple[Float[Tensor, "n d_model"], Float[Tensor, "n"]]


class TokenBasis(ResidualBasis):
    """A fitted direction is split into its token's classes and the token's own part, if there are classes."""

    knows_tokens = True

    def __init__(
        self,
        forward: ForwardPass,
        chunk_bytes: int,
        layers: Mapping[int, Dictionary],
        lasting: tuple[Kind, ...],
        tokens: TokenFeatures,
    ) -> None:
        self._tokens = tokens
        self._fits: dict[int, TokenFit] = {}  # by layer, of every position after the sink
        super().__init__(forward, chunk_bytes, layers, lasting)

    def has_activation(self, components: Components) -> Bool[Tensor, "n"]:
        is_fitted_first = self._comes_first(components.depth // 2)
        parts = components.is_among([*OWN_TOKENS, *CLASSES]) & is_fitted_first
        return parts | super().has_activation(components)

    def activations(
        self, features: Components, stream: Float[Tensor, "position d_model"]
    ) -> Float[Tensor, "n"]:
        found = torch.zeros_like(features.activation)
        if (is_learned := features.kind == Kind.FEATURE).any():
            found[is_learned] = super().activations(features[is_learned], stream)
        if len(parts := features[~is_learned]):
            rows = self._tokens.at(_places(self.forward, parts.position))
            amounts = rows.fit(parts.depth // 2, stream[parts.position]).amounts
            found[~is_learned] = amounts.gather(1, _which(parts)[:, None])[:, 0] * self._shares(parts)
        return found

    def _comes_first(self, layer: int) -> bool:
        """Whether token features are fitted to that layer's residual, and not to a dictionary's error."""
        return self._tokens.first or layer not in self.layers

    def _decompose(self, rows: Tensor | slice, streams: Iterable[Tensor]) -> Iterator[Decomposition]:
        return _decompositions(self.forward, self.layers, self._tokens, rows, streams)

    def _dictionary_input(self, layer: int, x: Float[Tensor, "n d_model"], rows: Tensor | slice) -> Tensor:
        if not self._tokens.first:
            return x
        return x - self._tokens.at(_places(self.forward, rows)).fit(layer, x).total

    def _components(self, layer: int, found: Decomposition | None) -> Components:
        if found is not None and found.tokens is not None:
            self._fits[layer] = found.tokens
        return super()._components(layer, found)

    def _parts(self, layer: int, found: Decomposition, positions: Int[Tensor, "row"]) -> list[Components]:
        fit = found.tokens
        assert fit is not None
        measured = fit.measured
        depth = 2 * layer
        parts = []
        for side in (ON, AFTER):
            row = measured.rows[:, side]
            amounts = fit.amounts[:, side]
            names = named(OWN_TOKENS[side], layer, positions, measured.tokens[row])
            parts.append(Components(depth, names, amounts, row, measured.own_directions(side, layer)))
            if (classes := self._tokens.calibration.classes) is not None:
                members, shares = (column[row] for column in measured.memberships)
                names = named(CLASSES[side], layer, positions[:, None], members)
                activation = (amounts[:, None] * shares).flatten()
                decoder = classes.decoder[side, layer - 1]
                parts.append(Components(depth, names, activation, members.flatten(), decoder))
        names = named(Kind.POSITION_FEATURE, layer, positions)
        parts.append(Components.of(depth, names, fit.directions[:, POSITION], fit.amounts[:, POSITION]))
        said = found.say_fit
        assert said is not None
        names = named(Kind.SAYS, layer, positions[said.row], said.token)
        parts.append(Components.of(depth, names, said.direction, said.amount))
        return [*(part[part.activation != 0] for part in parts), *super()._parts(layer, found, positions)]

    def _encoders(self, features: Components) -> Readings:
        """While the same components stay active, each stage of the decomposition is affine in `x`."""
        vectors = features.directions.new_empty(len(features), features.directions.shape[1])
        offsets = torch.empty_like(features.activation)
        is_learned = features.kind == Kind.FEATURE
        is_said = features.kind == Kind.SAYS
        stages = (
            (is_learned, self._learned_encoders),
            (~is_learned & ~is_said, self._fitted_encoders),
            (is_said, self._said_encoders),
        )
        for chosen, encoders in stages:
            if chosen.any():
                vectors[chosen], offsets[chosen] = encoders(features[chosen])
        return vectors, offsets

    def _learned_encoders(self, features: Components) -> Readings:
        """A dictionary of the rest reads `x` less each fitted direction, whose amount reads `x` in turn."""
        rows, offsets = super()._encoders(features)
        if not self._tokens.first:
            return rows, offsets
        fit = self._fit(features.depth)
        row = features.position - 1
        vectors = rows.clone()
        for which in (ON, AFTER, POSITION):
            overlap = (rows * fit.directions[row, which]).sum(1)
            amount, constant = fit.encoders(row, torch.full_like(row, which))
            vectors -= overlap[:, None] * amount
            offsets = offsets - overlap * constant
        return vectors, offsets

    def _fitted_encoders(self, parts: Components) -> Readings:
        fit = self._fit(parts.depth)
        which = _which(parts)
        vectors, offsets = fit.encoders(parts.position - 1, which)
        if fit.of_error:  # the amounts read `x` less the dictionary's features and its bias
            layer = self.components(parts.depth)
            is_rebuilt = layer.is_among([Kind.FEATURE, Kind.BIAS])
            rebuilt = layer[is_rebuilt & torch.isin(layer.position, parts.position)]
            for chosen in (which == one for one in which.unique()):
                at = parts.position[chosen]
                by_position = torch.zeros_like(self.forward.residuals[0]).index_copy_(0, at, vectors[chosen])
                readings, constants = self._less(rebuilt, by_position)
                vectors[chosen] = readings[at]
                offsets[chosen] += constants[at]
        shares = self._shares(parts)
        return shares[:, None] * vectors, shares * offsets

    def _said_encoders(self, said: Components) -> Readings:
        """Its amount is a projection of what all other features and the bias leave."""
        directions = said.directions[said.row]
        projections = directions / directions.square().sum(1, keepdim=True)
        by_position = torch.zeros_like(self.forward.residuals[0]).index_copy_(0, said.position, projections)
        layer = self.components(said.depth)
        is_earlier = ~layer.is_among([Kind.SAYS, Kind.ERROR]) & torch.isin(layer.position, said.position)
        vectors, offsets = self._less(layer[is_earlier], by_position)
        return vectors[said.position], offsets[said.position]

    def _fit(self, depth: int) -> TokenFit:
        self.components(depth)
        return self._fits[depth // 2]

    def _shares(self, parts: Components) -> Float[Tensor, "n"]:
        """Each one's activation for a unit of its direction: 1, or how much of a class the token has."""
        return parts.activation / self._fit(parts.depth).amounts[parts.position - 1, _which(parts)]

    def direction(self, node: NodeName, layer: int, rows: slice) -> tuple[Tensor, Tensor]:
        if node.kind not in TOKEN_FEATURES:
            return super().direction(node, layer, rows)
        *_, last = self._decompose_own(rows, node.layer)
        fit = last.tokens
        said = last.say_fit
        assert fit is not None and said is not None
        if node.kind == Kind.SAYS:
            by_layer = self._tokens.say_features.directions(said.token.new_tensor([node.index]))[0]
            activation = said.amount * (said.token == node.index)
            by_row = torch.zeros_like(last.error[:, 0]).index_copy_(0, said.row, activation)
            return by_row, self.forward.centre(by_layer[node.layer - 1].expand_as(last.error))
        side = DIRECTION_OF[node.kind]
        amounts, vectors, measured = fit.amounts[:, side], fit.directions[:, side], fit.measured
        if node.kind in OWN_TOKENS:
            amounts = amounts * (measured.tokens[measured.rows[:, side]] == node.index)
            vectors = self._tokens.own_direction(side, node.index, node.layer)
        elif node.kind in CLASSES:
            classes = self._tokens.calibration.classes
            assert classes is not None
            members, shares = (column[measured.rows[:, side]] for column in measured.memberships)
            amounts = amounts * (shares * (members == node.index)).sum(1)
            vectors = classes.decoder[side, node.layer - 1, node.index]
        return amounts, self.forward.centre(vectors.expand_as(last.error))


def _which(parts: Components) -> Int[Tensor, "n"]:
    return parts.kind.new_tensor([DIRECTION_OF.get(kind, -1) for kind in Kind])[parts.kind]


def _places(forward: ForwardPass, rows: Tensor | slice) -> TokenPositions:
    return TokenPositions(forward.tokens[rows], forward.previous_tokens[rows], forward.positions[rows])


def _decompositions(
    forward: ForwardPass,
    layers: Mapping[int, Dictionary],
    tokens: TokenFeatures,
    rows: Tensor | slice,
    streams: Iterable[Tensor],
) -> Iterator[Decomposition]:
    """Nothing is measured until the first layer is asked for."""
    candidates = tokens.say_features.candidates(forward.all_tokens, forward.first_position)
    decompositions = decompose(layers, streams, tokens.model.centred, tokens.at(_places(forward, rows)))
    for layer, found in enumerate(decompositions, 1):
        yield found.with_say_fit(candidates.fit(layer, found.error, forward.positions[rows]))
