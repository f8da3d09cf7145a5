"""The MLP sublayer: its norm, `W_in`, any gate, `W_out`, and any post-norm."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import pad

from attribution.models.sublayers.feedforward import Feedforward, MlpPass, Rows
from attribution.models.sublayers.linear import Linear
from attribution.models.sublayers.sizes import Sizes
from attribution.models.transfers import is_on_host


@dataclass(frozen=True)
class Mlp(Feedforward):
    inputs: tuple[Linear, ...]  # (up,) or (gate, up)
    down: Linear

    @property
    def n_neurons(self) -> int:
        return self.down.d_in

    @property
    def has_gate(self) -> bool:
        return len(self.inputs) == 2

    def sizes(self, n: int) -> Sizes:
        d_model = len(self.down.bias)
        pre = len(self.inputs) * self.n_neurons
        return Sizes(
            kept=n * (d_model + pre),
            working=2 * n * pre,
            backward=6 * n * (d_model + pre),
            per_target=4 * (d_model + pre),
        )

    def tensors(self) -> Iterator[Tensor]:
        for linear in (*self.inputs, self.down):
            yield from (linear.stored, linear.bias)

    def forward(self, x: Float[Tensor, "... d_model"]) -> MlpPass:
        pre = self._pre_activations(x)
        raw = self.down(self.neurons(*pre))
        return MlpPass(x, pre, raw, self.post_norm(raw))

    def backward(
        self, at: MlpPass, gradients: Float[Tensor, "2 position d_model"]
    ) -> tuple[Float[Tensor, "2 position d_model"], Float[Tensor, "position neuron"]]:
        # The block below a target has no gradient before its position.
        is_late = is_on_host(gradients) and not gradients[:, 0].any()
        if is_late and (start := int(gradients.any(dim=(0, 2)).byte().argmax())):
            later = MlpPass(
                at.input[start:], tuple(pre[start:] for pre in at.pre), at.raw[start:], at.write[start:]
            )
            of_input, of_neurons = self.backward(later, gradients[:, start:])
            return pad(of_input, (0, 0, start, 0)), pad(of_neurons, (0, 0, start, 0))
        neurons = self.down.transposed(self.post_norm.backward(at.raw, gradients))
        return self.norm.backward(at.input, self._read_input(self._tangent(at.pre)[1], neurons)), neurons[0]

    def activations(self, at: MlpPass, rows: Rows = slice(None), neurons: Tensor | None = None) -> Tensor:
        return self.neurons(
            *(values[rows] if neurons is None else values[rows, neurons] for values in at.pre)
        )

    def input_rows(self, neurons: Int[Tensor, "n"], of_gate: bool) -> Float[Tensor, "n d_model"]:
        return self.inputs[0 if of_gate else -1].columns(neurons).weight.T

    def output_rows(self, neurons: Int[Tensor, "..."]) -> Float[Tensor, "... d_model"]:
        return self.down.rows(neurons)

    def write_neurons(self, neurons: Float[Tensor, "... neuron"]) -> Float[Tensor, "... d_model"]:
        return self.down.linear(neurons)

    def raw_bias(self, at: MlpPass, rows: Rows = slice(None)) -> Float[Tensor, "... d_model"]:
        return self.down.bias.expand_as(at.raw[rows])

    def read_raw(
        self, at: MlpPass, rows: Rows, reading: Float[Tensor, "m d_model"], which: Tensor | None = None
    ) -> Float[Tensor, "n neuron"]:
        found = self.down.transposed(reading)
        return found if which is None else found.index_select(0, which)

    def transposed(
        self, at: MlpPass, neurons: Float[Tensor, "n neuron"], position: Int[Tensor, "n"]
    ) -> tuple[Float[Tensor, "n d_model"], Float[Tensor, "n"]]:
        positions, place = position.unique(return_inverse=True)
        pre = tuple(values[positions] for values in at.pre)
        at_zero, slopes = self._tangent(pre)
        readings = []
        for linear, values, zero, slope in zip(self.inputs, pre, self._pre_at_zero, slopes, strict=True):
            at_zero = at_zero - slope * (values - zero)  # each neuron's tangent, followed back to zero input
            readings.append(linear.transposed(slope.index_select(0, place).mul_(neurons)))
        constant = at_zero.index_select(0, place).mul_(neurons).sum(1)
        denominator = self.norm.denominator(at.input[positions])[place]
        return self.norm.transposed(sum(readings[1:], readings[0])).div_(denominator), constant

    def read_change(
        self, reading: Float[Tensor, "... d_model"], at: MlpPass, other: MlpPass
    ) -> Float[Tensor, "... d_model"]:
        neurons = self.down.transposed(self.post_norm.read_change(reading, at.raw, other.raw))
        of_normed = self._read_input(self._secants(at.pre, other.pre), neurons)
        return self.norm.read_change(of_normed, at.input, other.input)

    def carry(
        self, at: MlpPass, parts: Float[Tensor, "part position d_model"]
    ) -> Float[Tensor, "part position d_model"]:
        normed = self.norm.frozen(parts, at.input)
        neurons = self._carried(at.pre, [linear.linear(normed) for linear in self.inputs])
        return self.post_norm.frozen(self.down.linear(neurons), at.raw)

    def _pre_activations(self, x: Float[Tensor, "... d_model"]) -> tuple[Float[Tensor, "... neuron"], ...]:
        normed = self.norm(x)
        return tuple(linear(normed) for linear in self.inputs)

    def _read_input(self, slopes: Sequence[Tensor], neurons: Tensor) -> Float[Tensor, "... d_model"]:
        first, *others = (
            linear.transposed(slope * neurons) for linear, slope in zip(self.inputs, slopes, strict=True)
        )
        return sum(others, first)

    @cached_property
    def _pre_at_zero(self) -> tuple[Float[Tensor, "neuron"], ...]:
        return self._pre_activations(torch.zeros_like(self.down.bias))
