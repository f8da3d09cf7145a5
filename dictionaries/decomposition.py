"""Residuals as exact sums of components: all that the engine asks of any kind of dictionary."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import embedding_bag

from dictionaries.layers import Layer, centre
from dictionaries.tokens.features import TokenFit, TokenRows
from dictionaries.tokens.says import Said

_ENCODED_CELLS = 2**21  # positions x features at a time: activations come dense
_LEAST_ROWS = 64  # so that a very wide encoder is not read again for every few positions


@dataclass(frozen=True)
class Decomposition:
    """`x[p] = sum_i activation_i * decoder[row_i] + bias[p] + error[p]`, over the i with `position_i = p`.

    With token features, `tokens.total[p]` is one more part, and so is any that was `said`. In a layer with
    neither features nor token features, the error is all of `x`.
    """

    position: Int[Tensor, "active"]  # ascending
    born: Int[Tensor, "active"]  # the layer that the feature belongs to
    feature: Int[Tensor, "active"]
    activation: Float[Tensor, "active"]
    row: Int[Tensor, "active"]
    decoder: Float[Tensor, "row d_model"]  # a feature that is active at many positions has one row
    bias: Float[Tensor, "1_or_position d_model"]
    error: Float[Tensor, "position d_model"]
    tokens: TokenFit | None = None
    said: Said | None = None

    def with_said(self, said: Said) -> "Decomposition":
        taken = said.amount[:, None] * said.direction
        return replace(self, error=self.error.index_add(0, said.row, taken, alpha=-1), said=said)


@dataclass(frozen=True)
class Active:
    """The features born in one layer that fire."""

    layer: Layer
    position: Int[Tensor, "active"]
    feature: Int[Tensor, "active"]
    activation: Float[Tensor, "active"]
    scale: Float[Tensor, "position"] | None

    def decoders(self, layer: int) -> tuple[Float[Tensor, "row d_model"], Int[Tensor, "active"]]:
        if self.scale is None:
            distinct, row = self.feature.unique(return_inverse=True)
            return self.layer.decoder(distinct, layer), row
        scaled = self.layer.decoder(self.feature, layer) * self.scale[self.position, None]
        return scaled, torch.arange(len(scaled), device=scaled.device)


def decompose(
    layers: Mapping[int, Layer],
    stream: Iterable[Float[Tensor, "position d_model"]],
    centred: bool,
    tokens: TokenRows | None = None,
    first: int = 1,
) -> Iterator[Decomposition]:
    """Splits the residuals from `x_first` on, as the model has them. With `centred`, each part is centred."""
    alive: list[Active] = []
    for layer, x in enumerate(stream, first):
        alive = [active for active in alive if layer in active.layer.reach]
        dictionary = layers.get(layer)
        bias = torch.zeros_like(x[:1])
        fit = None
        if tokens is not None and (tokens.features.first or dictionary is None):
            fit = tokens.fit(layer, x)
            x = x - fit.total
            bias = tokens.bias(layer)
        if dictionary is not None:
            bias = dictionary.bias(x)
            alive.append(encode(dictionary, x))
        found = replace(_assemble(layer, alive, x, bias, centred), tokens=fit)
        if tokens is not None and fit is None:
            fit = tokens.fit_error(layer, found.error)
            found = replace(found, error=found.error - fit.total, tokens=fit)
        yield found


def encode(layer: Layer, x: Float[Tensor, "position d_model"]) -> Active:
    step, pieces = max(_LEAST_ROWS, _ENCODED_CELLS // layer.width), []
    for first in range(0, max(len(x), 1), step):
        dense = layer.encode(x[first : first + step])
        position, feature = dense.nonzero(as_tuple=True)
        pieces.append((position + first, feature, dense[position, feature]))
    position, feature, activation = (torch.cat(column) for column in zip(*pieces, strict=True))
    return Active(layer, position, feature, activation, layer.scale(x))


def _assemble(layer: int, alive: Sequence[Active], x: Tensor, bias: Tensor, centred: bool) -> Decomposition:
    none = torch.empty(0, dtype=torch.long, device=x.device)
    columns, decoders = [(none, none, none, x[:0, 0], none)], [x[:0]]
    for active in alive:
        decoder, row = active.decoders(layer)
        born = torch.full_like(row, active.layer.reach[0])
        columns.append(
            (active.position, born, active.feature, active.activation, row + sum(map(len, decoders)))
        )
        decoders.append(decoder)
    joined, decoder = [torch.cat(column) for column in zip(*columns, strict=True)], torch.cat(decoders)
    order = joined[0].argsort(stable=True)
    position, born, feature, activation, row = (column[order] for column in joined)
    if centred:
        x, decoder, bias = centre(x), centre(decoder), centre(bias)
    error = x - bias
    if len(row):
        starts = torch.searchsorted(position, torch.arange(len(x), device=x.device))
        error -= embedding_bag(row, decoder, starts, per_sample_weights=activation, mode="sum")
    return Decomposition(position, born, feature, activation, row, decoder, bias, error)
