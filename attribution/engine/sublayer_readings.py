"""How the components of a sublayer's dictionary read its input.

A feature that is active is its pre-activation, and so reads by its encoder. An error is the real write less
all else, and reads as that difference does. Both are first put as readings of the dictionary's own places,
and then taken back to the stream through the frozen sublayer.
"""

from dataclasses import dataclass

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import pad

from attribution.engine.components import Components
from attribution.engine.key_edges import KeyReadings, Slots
from attribution.engine.sublayer_writes import SplitWrite
from attribution.models.sites import SublayerPass
from attribution.models.sublayers.attention import Attention, AttentionPass
from attribution.models.sublayers.feedforward import Feedforward, MlpPass
from dictionaries.dictionary import Dictionary
from dictionaries.sites import INPUTS
from dictionaries.splitting import every_decoder, is_listed
from graphs.schema.kinds import ERRORS, SUBLAYER_FEATURES, Kind


@dataclass(frozen=True)
class PlaceReadings:
    """`value = of_write . write + of_input . input + of_carried . arrived + offset`, at its position."""

    write: SplitWrite
    position: Int[Tensor, "target"]
    of_write: Float[Tensor, "target d_model"]
    of_input: Float[Tensor, "target d_in"]
    of_carried: Float[Tensor, "target width"] | None  # of a multi-token transcoder's features
    offset: Float[Tensor, "target"]


def place_readings(
    write: SplitWrite,
    sublayer: SublayerPass,
    targets: Components,
    reading: Float[Tensor, "target d_model"],
    per_unit: Float[Tensor, "target"],
) -> PlaceReadings:
    """A feature's value is `per_unit` times its activation. Any other's is `reading` dotted with it."""
    dictionary = write.split.dictionary
    is_split = (targets.position > 0)[:, None]  # no dictionary describes position 0
    is_feature = targets.is_among(SUBLAYER_FEATURES)
    of_write = reading * targets.is_among(ERRORS)[:, None]
    offset = -(of_write * torch.cat([write.at_sink, write.bias + write.older])[targets.position]).sum(1)
    x = sublayer.value(dictionary.reads)
    of_input = x.new_zeros(len(targets), x.shape[1])

    if write.split.carried is not None:
        in_rest = pad(~is_listed(write.split), (0, 0, 1, 0))
        decoders = every_decoder(dictionary, dictionary.sublayer.block, x)
        of_rest = reading * (targets.kind == Kind.ATTN_REST)[:, None]
        of_carried = (of_rest @ decoders.T) * in_rest[targets.position] - of_write @ decoders.T
        of_carried[is_feature, targets.index[is_feature]] = per_unit[is_feature]
        return PlaceReadings(write, targets.position, of_write, of_input, of_carried, offset)

    # Each pair is a target, and a feature that it is or that it leaves out.
    features = write.table.where(write.table.is_among(SUBLAYER_FEATURES))
    errors = of_write.any(1).nonzero()[:, 0]
    error, left_out = (targets.position[errors, None] == features.position).nonzero(as_tuple=True)
    found = (features.directions[features.row[left_out]] * of_write[errors[error]]).sum(1)
    target = torch.cat([is_feature.nonzero()[:, 0], errors[error]])
    amounts = torch.cat([per_unit[is_feature], -found])
    index = torch.cat([targets.index[is_feature], features.index[left_out]])
    rows, biases = dictionary.encoder(index, x[targets.position[target]])
    of_input.index_add_(0, target, rows * amounts[:, None])
    offset.index_add_(0, target, biases * amounts)
    if write.split.skip is not None:
        of_skip = reading * (targets.kind == Kind.SKIP)[:, None] - of_write * is_split
        of_input += of_skip_input(dictionary, sublayer, of_skip, targets.position)
    return PlaceReadings(write, targets.position, of_write, of_input, None, offset)


def of_skip_input(
    dictionary: Dictionary,
    sublayer: SublayerPass,
    reading: Float[Tensor, "n d_model"],
    position: Int[Tensor, "n"],
) -> Float[Tensor, "n d_in"]:
    """Takes readings of what a skip term writes at these positions to readings of the dictionary's input."""
    skip = dictionary.skip_matrix(reading)
    assert skip is not None
    if dictionary.writes == "raw":
        reading = sublayer.module.post_norm.frozen_transposed(reading, sublayer.at.raw[position])
    return reading @ skip.T


def _of_raw(readings: PlaceReadings, sublayer: SublayerPass) -> Float[Tensor, "target d_model"]:
    """All that they read of the sublayer's output, as a reading of it before the post-norm."""
    reads = readings.write.split.dictionary.reads
    of_write = readings.of_write + readings.of_input if reads == "write" else readings.of_write
    of_raw = sublayer.module.post_norm.frozen_transposed(of_write, sublayer.at.raw[readings.position])
    return of_raw + readings.of_input if reads == "raw" else of_raw


def through_mlp(
    readings: PlaceReadings, sublayer: SublayerPass
) -> tuple[Float[Tensor, "target d_model"], Float[Tensor, "target"]]:
    """The readings of the MLP's input that have the same values, and their constants."""
    mlp = sublayer.module
    at = sublayer.at
    assert isinstance(mlp, Feedforward) and isinstance(at, MlpPass)
    reads = readings.write.split.dictionary.reads
    x = at.input[readings.position]
    of_input = readings.of_input
    of_raw = _of_raw(readings, sublayer)
    offset = readings.offset + (of_raw * mlp.raw_bias(at, readings.position)).sum(1)
    if reads == "stream":  # its mean over d_model, which the model may not see, is in no component
        vectors = mlp.norm.centre(of_input).clone()
        offset += (of_input - vectors).sum(1) * x.mean(1)
    elif reads in INPUTS:
        gained = mlp.norm.transposed(of_input) if reads == "normed" else mlp.norm.centre(of_input)
        vectors = gained / mlp.norm.denominator(x)
        offset += (of_input * mlp.norm.bias).sum(1) * (reads == "normed")
    else:
        vectors = torch.zeros_like(x)
    if len(rows := of_raw.any(1).nonzero()[:, 0]):
        position = readings.position[rows]
        through, constant = mlp.transposed(at, mlp.read_raw(at, position, of_raw[rows]), position)
        vectors[rows] += through
        offset[rows] += constant
    return vectors, offset


def through_attention(
    readings: PlaceReadings,
    sublayer: SublayerPass,
    pattern: Float[Tensor, "target head key"],
    targets: Components,
    value: Float[Tensor, "target"],
) -> KeyReadings:
    """`pattern` has each target's attention, to the keys up to the last that any of them sees."""
    attention = sublayer.module
    at = sublayer.at
    assert isinstance(attention, Attention) and isinstance(at, AttentionPass)
    reads = readings.write.split.dictionary.reads
    of_raw = _of_raw(readings, sublayer)
    of_z = attention.split(attention.output.transposed(of_raw))
    z = attention.z_at_zero(at)[readings.position]
    offset = readings.offset + of_raw @ attention.output.bias + (of_z * z).sum((1, 2))
    if reads in ("z", "unbiased z"):
        of_z = of_z + attention.split(readings.of_input)
        offset += (readings.of_input * (z - attention.value_at_zero * (reads != "z")).flatten(1)).sum(1)
    heads = attention.read_values(of_z)
    n_keys = pattern.shape[2]
    slots = None
    if readings.of_carried is not None:
        amounts, mix, encoders, biases = _slots(readings, sublayer, n_keys)
        slots = Slots(amounts, mix, attention.norm.centre(encoders))
        offset += (torch.einsum("thk,ksh->tks", pattern, mix) * amounts * biases).sum((1, 2))
    gates = pattern / attention.norm.denominator(at.input[:n_keys])[:, 0]
    return KeyReadings(targets.ids, targets.depth - 1, gates, heads, slots, offset, value)


def _slots(
    readings: PlaceReadings, sublayer: SublayerPass, n_keys: int
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """For the features that fire at each key: each target's reading, and their mixes, encoders and biases."""
    features = readings.write.split.dictionary
    carried = readings.write.split.carried
    assert carried is not None and features.mix is not None and readings.of_carried is not None
    fired, activations = (
        pad(part[0, : n_keys - 1], (0, 0, 1, 0))  # nothing fires at the sink
        for part in (carried.features, carried.activations)
    )
    encoders, biases = features.encoder(fired.flatten(), sublayer.at.input[:1])
    amounts = readings.of_carried[:, fired] * (activations != 0)
    encoders = encoders.unflatten(0, fired.shape)
    return amounts, features.mix.weights[fired], encoders, biases.view_as(activations)


def real_value(readings: PlaceReadings, clean: SublayerPass, changed: SublayerPass) -> Float[Tensor, "..."]:
    """One target's value in a pass of the prompt's last positions. Only which features are active is held."""
    reads = readings.write.split.dictionary.reads
    n_positions = len(clean.at.input)
    row = int(readings.position) - n_positions
    x = changed.value(reads)
    if reads == "stream":  # a mean over d_model that the model cannot see is in no component, and is held
        centre = clean.module.norm.centre
        x = centre(x) + (clean.at.input - centre(clean.at.input))[n_positions - x.shape[-2] :]
    value = changed.at.write[..., row, :] @ readings.of_write[0] + x[..., row, :] @ readings.of_input[0]
    if readings.of_carried is None:
        return value + readings.offset[0]
    before = clean.value(reads)[: n_positions - x.shape[-2]]
    every = torch.cat([before.expand(*x.shape[:-2], -1, -1), x], dim=-2)
    carried = changed.value("pattern")[..., row, :, :] * carried_by_pattern(readings, clean, every)
    return value + carried.sum((-1, -2)) + readings.offset[0]


def carried_by_pattern(
    readings: PlaceReadings, clean: SublayerPass, x: Float[Tensor, "... key d_model"]
) -> Float[Tensor, "... head key"]:
    """What one target reads of multi-token features for each unit of attention, if their input is `x`."""
    amounts, mix, encoders, biases = _slots(readings, clean, x.shape[-2])
    activations = (encoders @ x[..., None])[..., 0] + biases
    return torch.einsum("...ks,ksh->...hk", activations * amounts[0], mix)
