"""What dictionaries reconstruct, as exact sums of features, a bias and an error.

`decompose` splits the residual stream layer by layer, and `split_outputs` what the sublayers write.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.nn.functional import embedding_bag

from dictionaries.dictionary import Dictionary, HeadMix, centre
from dictionaries.sites import Site
from dictionaries.tokens.fitting import TokenFit, TokenRows
from dictionaries.tokens.say_features import SayFit

_QUERIES = 128  # whose multi-token activations are worked out at a time


@dataclass(frozen=True)
class Decomposition:
    """`x[p] = sum_i activation_i * decoder[row_i] + bias[p] + error[p]`, over the i with `position_i = p`.

    With token features, `tokens.total[p]` is one more part, and so is any `say_fit`. In a layer with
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
    say_fit: SayFit | None = None

    def with_say_fit(self, say_fit: SayFit) -> "Decomposition":
        taken = say_fit.amount[:, None] * say_fit.direction
        return replace(self, error=self.error.index_add(0, say_fit.row, taken, alpha=-1), say_fit=say_fit)


@dataclass(frozen=True)
class Active:
    """Those of one dictionary's features that fire."""

    dictionary: Dictionary
    position: Int[Tensor, "active"]
    feature: Int[Tensor, "active"]
    activation: Float[Tensor, "active"]
    scale: Float[Tensor, "position"] | None

    def decoders(self, layer: int) -> tuple[Float[Tensor, "row d_model"], Int[Tensor, "active"]]:
        if self.scale is None:
            distinct, row = self.feature.unique(return_inverse=True)
            return self.dictionary.decoder(distinct, layer), row
        scaled = self.dictionary.decoder(self.feature, layer) * self.scale[self.position, None]
        return scaled, torch.arange(len(scaled), device=scaled.device)


def decompose(
    layers: Mapping[int, Dictionary],
    stream: Iterable[Float[Tensor, "position d_model"]],
    centred: bool,
    tokens: TokenRows | None = None,
    first: int = 1,
) -> Iterator[Decomposition]:
    """Splits the residuals from `x_first` on, as the model has them. With `centred`, each part is centred."""
    alive: list[Active] = []
    for layer, x in enumerate(stream, first):
        alive = [active for active in alive if layer in active.dictionary.reach]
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


def encode(dictionary: Dictionary, x: Float[Tensor, "position d_model"]) -> Active:
    return Active(dictionary, *dictionary.firing(x), dictionary.scale(x))


def _assemble(layer: int, alive: Sequence[Active], x: Tensor, bias: Tensor, centred: bool) -> Decomposition:
    none = torch.empty(0, dtype=torch.long, device=x.device)
    columns, decoders = [(none, none, none, x[:0, 0], none)], [x[:0]]
    for active in alive:
        decoder, row = active.decoders(layer)
        born = torch.full_like(row, active.dictionary.reach[0])
        columns.append(
            (active.position, born, active.feature, active.activation, row + sum(map(len, decoders)))
        )
        decoders.append(decoder)
    joined, decoder = [torch.cat(column) for column in zip(*columns, strict=True)], torch.cat(decoders)
    order = joined[0].argsort(stable=True)
    position, born, feature, activation, row = (column[order] for column in joined)
    if centred:
        x, decoder, bias = centre(x), centre(decoder), centre(bias)
    error = x - bias - _summed(decoder, row, position, activation, len(x))
    return Decomposition(position, born, feature, activation, row, decoder, bias, error)


@dataclass(frozen=True)
class Carried:
    """A multi-token transcoder's features: where they fire, and how much of each arrives where."""

    features: Int[Tensor, "batch key slot"]
    activations: Float[Tensor, "batch key slot"]
    arrived: Float[Tensor, "row width"]


@dataclass(frozen=True)
class Split:
    """`output = active features + rest + skip + older + bias + error`, at the dictionary's output.

    Rows are the positions of a batch of sequences, end to end. A multi-token transcoder has something of most
    features at each position, so only the strongest count as active there, and the others are its `rest`.
    """

    dictionary: Dictionary
    active: Active
    carried: Carried | None
    rest: Float[Tensor, "row d_out"] | None
    skip: Float[Tensor, "row d_out"] | None
    older: Float[Tensor, "row d_out"]  # from the features of cross-layer transcoders of earlier blocks
    bias: Float[Tensor, "1_or_row d_out"]
    error: Float[Tensor, "row d_out"]

    @property
    def fired(self) -> tuple[Int[Tensor, "active"], Int[Tensor, "active"]]:
        """The row and the number of each feature that fires. A multi-token one does so at its source."""
        if self.carried is None:
            return self.active.position, self.active.feature
        row, slot = self.carried.activations.flatten(0, 1).nonzero(as_tuple=True)
        return row, self.carried.features.flatten(0, 1)[row, slot]

    def activations_of(self, feature: int) -> Float[Tensor, "row"]:
        """One feature's activation in each row, which for a multi-token one may be in the rest."""
        if self.carried is not None:
            return self.carried.arrived[:, feature]
        is_it = self.active.feature == feature
        zeros = self.error.new_zeros(len(self.error))
        return zeros.index_put_((self.active.position[is_it],), self.active.activation[is_it])


def split_outputs(dictionaries: Iterable[Dictionary], value_at: Callable[[Site], Tensor]) -> Iterator[Split]:
    """Splits each dictionary's sublayer in turn. A site is read only then, so it may depend on those before.

    A value's axes are the sequence, each position after the sink, and its width. For a pattern the last is
    the head and the key.
    """
    alive: list[Active] = []
    for dictionary in dictionaries:
        block = dictionary.layer
        x = value_at(dictionary.input)
        output = value_at(dictionary.output).flatten(0, 1)
        rows = x.flatten(0, 1)
        older = torch.zeros_like(output)
        for active in alive if dictionary.sublayer.kind == "mlp" else ():
            older += summed(active, block, len(rows)) if block in active.dictionary.reach else 0
        carried = None
        if dictionary.mix is None:
            active = encode(dictionary, rows)
        else:
            carried = carry(dictionary, dictionary.mix, x, value_at(Site(dictionary.sublayer, "pattern")))
            active = _strongest(dictionary, block, carried.arrived, dictionary.mix.k)
        listed = summed(active, block, len(rows))
        rest = None if carried is None else _rest(active, carried, block)
        skip = None if (matrix := dictionary.skip_matrix(rows)) is None else rows @ matrix
        bias = dictionary.bias(rows)
        error = output - listed - older - bias - sum(part for part in (rest, skip) if part is not None)
        alive += [active] if len(dictionary.reach) > 1 else []
        yield Split(dictionary, active, carried, rest, skip, older, bias, error)


def every_decoder(dictionary: Dictionary, block: int, like: Tensor) -> Float[Tensor, "width d_out"]:
    return dictionary.decoder(torch.arange(dictionary.width, device=like.device), block)


def _rest(active: Active, carried: Carried, block: int) -> Float[Tensor, "row d_out"]:
    """What the multi-token features write that are not among the active ones."""
    arrived = carried.arrived
    unlisted = arrived.index_put((active.position, active.feature), arrived.new_zeros(()))
    return unlisted @ every_decoder(active.dictionary, block, arrived)


def is_listed(split: Split) -> Bool[Tensor, "row width"]:
    """Which of a multi-token transcoder's features are components, and not in its rest."""
    assert split.carried is not None
    listed = torch.zeros_like(split.carried.arrived, dtype=torch.bool)
    listed[split.active.position, split.active.feature] = True
    return listed


def relisted(split: Split, listed: Bool[Tensor, "row width"]) -> Split:
    """The same split of a multi-token transcoder, with these features as its components."""
    assert split.carried is not None
    arrived = split.carried.arrived
    position, feature = (arrived * listed).nonzero(as_tuple=True)
    active = Active(split.dictionary, position, feature, arrived[position, feature], None)
    return replace(split, active=active, rest=_rest(active, split.carried, split.dictionary.layer))


def summed(active: Active, block: int, n_rows: int) -> Float[Tensor, "row d_out"]:
    """What the active features write in that block."""
    return _summed(*active.decoders(block), active.position, active.activation, n_rows)


def _summed(decoder: Tensor, row: Tensor, position: Tensor, activation: Tensor, n_rows: int) -> Tensor:
    if not len(row):
        return decoder.new_zeros(n_rows, decoder.shape[1])
    starts = torch.searchsorted(position, torch.arange(n_rows, device=row.device))
    return embedding_bag(row, decoder, starts, per_sample_weights=activation, mode="sum")


def carry(
    dictionary: Dictionary,
    mix: HeadMix,
    x: Float[Tensor, "batch key d_in"],
    pattern: Float[Tensor, "batch query head key_and_sink"],
) -> Carried:
    """`arrived[q, f] = sum_k sum_h mix[f, h] A_h[q, k] a_f[k]`. Nothing fires at the sink."""
    activations, fired = dictionary.encode(x.flatten(0, 1)).unflatten(0, x.shape[:2]).topk(mix.k)
    by_head = mix.weights[fired] * activations[..., None]
    pieces = []
    for queries in pattern[..., 1 : 1 + x.shape[1]].split(_QUERIES, dim=1):
        amounts = torch.einsum("bqhk,bksh->bqks", queries, by_head).flatten(2)
        arrived = amounts.new_zeros(*amounts.shape[:2], dictionary.width)
        pieces.append(arrived.scatter_add_(2, fired.flatten(1)[:, None].expand_as(amounts), amounts))
    return Carried(fired, activations, torch.cat(pieces, dim=1).flatten(0, 1))


def _strongest(dictionary: Dictionary, block: int, arrived: Float[Tensor, "row width"], count: int) -> Active:
    sizes = arrived.abs() * every_decoder(dictionary, block, arrived).norm(dim=1)
    chosen = sizes.topk(count).indices.sort().values
    position, slot = arrived.gather(1, chosen).nonzero(as_tuple=True)
    feature = chosen[position, slot]
    return Active(dictionary, position, feature, arrived[position, feature], None)
