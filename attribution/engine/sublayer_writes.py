"""What a sublayer with a dictionary writes, as components of the stream."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from jaxtyping import Float, Int
from torch import Tensor

from attribution.engine.components import Components, named
from attribution.engine.forward import ForwardPass
from attribution.models.sites import SublayerPass, module_of, written
from dictionaries.dictionary import Dictionary
from dictionaries.sites import Site, Sublayer
from dictionaries.splitting import Split, is_listed, relisted, split_outputs
from graphs.schema.kinds import Kind

FEATURE_KINDS = {"attention": Kind.ATTN_FEATURE, "mlp": Kind.MLP_FEATURE}
_ERROR_KINDS = {"attention": Kind.ATTN_ERROR, "mlp": Kind.MLP_ERROR}

Centre = Callable[[Tensor], Tensor]


def sublayer_pass(forward: ForwardPass, sublayer: Sublayer) -> SublayerPass:
    return SublayerPass.of(forward.block(sublayer.block), forward.block_pass(sublayer.block), sublayer.kind)


def written_decoder(
    forward: ForwardPass, dictionary: Dictionary, feature: int, layer: int
) -> Float[Tensor, "d_model"]:
    """What a unit of a feature has added to `x_layer`, but for a post-norm's denominator."""
    module = module_of(forward.block(dictionary.layer), dictionary.sublayer.kind)
    return written(
        module, dictionary.writes, dictionary.written_below(layer, forward.tokens.new_tensor(feature))
    )


@dataclass(frozen=True)
class SplitWrite:
    """`write = components + older + bias`, row by row. `older` is in the components of earlier blocks."""

    split: Split
    table: Components
    older: Float[Tensor, "row d_model"]
    bias: Float[Tensor, "row d_model"]
    gains: Float[Tensor, "row"] | None  # what a row's decoders are multiplied by, if anything
    at_sink: Float[Tensor, "1 d_model"]  # the bias at position 0: what a bare sink would write


def split_write(
    split: Split, sublayer: SublayerPass, positions: Int[Tensor, "row"], centre: Centre, first: int
) -> SplitWrite:
    """The split is of the pass's rows from `first` on, which are named as these positions."""
    dictionary = split.dictionary
    block, kind = dictionary.sublayer
    active = split.active
    found = sublayer.denominators(dictionary.writes)
    denominators = None if found is None else found[..., first:, :].reshape(-1, 1)

    def in_stream(vectors: Tensor, constant: Tensor | float = 0.0) -> Tensor:
        result = centre(written(sublayer.module, dictionary.writes, vectors) + constant)
        return (result if denominators is None else result / denominators).expand(len(positions), -1)

    gains = active.scale
    if denominators is not None:
        gains = (1 if gains is None else gains) / denominators[:, 0]
    distinct, row = active.feature.unique(return_inverse=True)
    directions = centre(written(sublayer.module, dictionary.writes, dictionary.decoder(distinct, block)))
    names = named(FEATURE_KINDS[kind], block, positions[active.position], active.feature)
    depth = dictionary.sublayer.depth
    features = Components(depth, names, active.activation, row, directions)
    if gains is not None:
        features = Components.of(
            depth, names, directions[row] * gains[active.position, None], active.activation
        )
    sums = {Kind.ATTN_REST: split.rest, Kind.SKIP: split.skip, _ERROR_KINDS[kind]: split.error}
    others = [
        Components.of(depth, named(part, block, positions), in_stream(vectors))
        for part, vectors in sums.items()
        if vectors is not None
    ]
    bias = in_stream(split.bias, sublayer.constant(dictionary.writes, split.bias))
    older = in_stream(split.older) if split.older.any() else bias.new_zeros(()).expand_as(bias)
    table = Components.joined(depth, [features, *others])
    return SplitWrite(split, table, older, bias, gains, at_sink=bias.new_zeros(1, bias.shape[1]))


class SplitWrites:
    """One pass's sublayers, split as they are asked for. A row is a position of the pass, less any sink.

    A multi-token feature that the `twin` lists is listed here too, so that the two can be compared by name.
    """

    def __init__(
        self, forward: ForwardPass, dictionaries: Sequence[Dictionary], twin: "SplitWrites | None" = None
    ) -> None:
        self.dictionaries = {dictionary.sublayer.depth: dictionary for dictionary in dictionaries}
        self.first_row = int(forward.span.start == 0)
        self._forward = forward
        self._twin = twin
        self._found: dict[int, SplitWrite] = {}
        self._is_cross_layer = any(len(dictionary.reach) > 1 for dictionary in dictionaries)

    def __getitem__(self, depth: int) -> SplitWrite:
        if depth not in self._found:
            dictionaries = [self.dictionaries[depth]]
            if self._is_cross_layer and depth % 2 == 0:  # each one's split depends on those before it
                dictionaries = [one for one in self.dictionaries.values() if one.sublayer.kind == "mlp"]
            for split in split_outputs(dictionaries, partial(_value_at, self._forward, self.first_row)):
                self._found[split.dictionary.sublayer.depth] = self._in_stream(split)
        return self._found[depth]

    def components(self, depth: int) -> list[Components]:
        """No dictionary describes position 0. With a real token, what a bare sink lacks is the error."""
        forward = self._forward
        table = self[depth].table
        if forward.first_position:
            return [table]
        sublayer = self.dictionaries[depth].sublayer
        names = named(_ERROR_KINDS[sublayer.kind], sublayer.block, forward.positions[:1])
        write = forward.centre(sublayer_pass(forward, sublayer).at.write[:1])
        return [Components.of(depth, names, write - self[depth].at_sink), table]

    def bias(self, depth: int) -> Float[Tensor, "position d_model"]:
        """With a row for the sink."""
        return torch.cat([self[depth].at_sink[: self.first_row], self[depth].bias])

    def _in_stream(self, split: Split) -> SplitWrite:
        forward = self._forward
        sublayer = split.dictionary.sublayer
        if self._twin is not None and split.carried is not None:
            split = relisted(split, is_listed(split) | is_listed(self._twin[sublayer.depth].split))
        positions = forward.positions[self.first_row :]
        done = sublayer_pass(forward, sublayer)
        found = split_write(split, done, positions, forward.centre, self.first_row)
        if forward.first_position or not self.first_row:
            return found
        at_sink = forward.sink_part(
            forward.centre(done.at.write[0]), sublayer.depth, since=sublayer.depth - 1
        )
        return replace(found, at_sink=at_sink[None])


def _value_at(forward: ForwardPass, first: int, site: Site) -> Tensor:
    return sublayer_pass(forward, site.sublayer).value(site.place)[None, first:]
