"""circuit-tracer's edge: from one MLP feature to another, summed over all paths through frozen attention.

A graph here has a node for each head on the way, so that each edge crosses one. This sums those nodes out.
"""

from collections import defaultdict

import torch
from jaxtyping import Float
from torch import Tensor

from attribution.engine.bases.transcoders import TranscoderBasis
from attribution.engine.components import Components, same_position
from attribution.engine.edges import PointReadings
from attribution.engine.forward import ForwardPass
from attribution.engine.sublayer_readings import PlaceReadings, of_skip_input, through_mlp
from attribution.engine.sublayer_writes import sublayer_pass
from graphs.schema.kinds import Kind

Spread = Float[Tensor, "target position d_model"]


def sources_of(basis: TranscoderBasis) -> list[Components]:
    """The embeddings, and all that each MLP writes but a skip term, which passes its input on."""
    tables = (basis.components(depth) for depth in basis.depths[::2])
    return [table[table.kind != Kind.SKIP] for table in tables]


def weights_through_attention(
    basis: TranscoderBasis, readings: PointReadings
) -> Float[Tensor, "source target"]:
    """The sources are those of `sources_of`, end to end."""
    forward = basis.forward
    tables = sources_of(basis)
    weights = [readings.vectors.new_zeros(len(table), len(readings.ids)) for table in tables]
    gradient = readings.vectors.new_zeros(len(readings.ids), *forward.residuals[0].shape)
    waiting: dict[int, Tensor | float] = defaultdict(float)  # by the depth that a skip term reads
    for depth in range(int(readings.depth.max()), -1, -1):
        starting = (readings.depth == depth).nonzero()[:, 0]
        gradient[starting, readings.position[starting]] += readings.vectors[starting]
        gradient += waiting.pop(depth, 0.0)
        if depth % 2:
            gradient += _through_heads(forward, depth // 2, gradient)
            continue
        weights[depth // 2] += _dotted(tables[depth // 2], gradient)
        for older in range(depth // 2) if depth in basis.growing else ():
            weights[older] += _dotted(basis.later_write(tables[older], depth), gradient)
        if depth in basis.splits.dictionaries and basis.splits[depth].split.skip is not None:
            waiting[basis.read_depth(depth)] = _through_skip(basis, depth, gradient)
    return torch.cat(weights)


def _dotted(sources: Components, gradient: Spread) -> Float[Tensor, "source target"]:
    products = gradient.new_zeros(len(sources), len(gradient))
    positions = torch.arange(gradient.shape[1], device=gradient.device)
    for rows, position in same_position(sources.position, positions):
        products[rows] = sources.vectors(rows) @ gradient[:, position.start].T
    return products


def _through_heads(forward: ForwardPass, layer: int, gradient: Spread) -> Spread:
    attention = forward.block(layer).attention
    at = forward.block_pass(layer).attention
    of_z = attention.read_heads(gradient, at.raw).transpose(1, 2)
    of_values = torch.zeros_like(of_z)
    for tile in attention.tiles(at.heads):
        of_values[:, :, tile.keys] += tile.pattern().mT @ of_z[:, :, tile.queries]
    return attention.read_input(of_values.transpose(1, 2), at.input)


def _through_skip(basis: TranscoderBasis, depth: int, gradient: Spread) -> Spread:
    splits = basis.splits[depth]
    sublayer = sublayer_pass(basis.forward, splits.split.dictionary.sublayer)
    position = basis.forward.positions.repeat(len(gradient))
    rows = gradient.flatten(0, 1)
    of_input = of_skip_input(splits.split.dictionary, sublayer, rows, position)
    nothing = torch.zeros_like(rows)
    vectors, _ = through_mlp(
        PlaceReadings(splits, position, nothing, of_input, None, nothing[:, 0]), sublayer
    )
    return vectors.view_as(gradient)
