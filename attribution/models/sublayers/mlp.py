"""The MLP sublayer: its norm, `W_in`, any gate, `W_out`, and any post-norm."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import pad

from attribution.models.sublayers.linear import Linear
from attribution.models.sublayers.norm import NO_NORM, Norm
from attribution.models.sublayers.secants import secant
from attribution.models.sublayers.sizes import Sizes


@dataclass(frozen=True)
class MlpPass:
    input: Float[Tensor, "... position d_model"]
    pre: tuple[Float[Tensor, "... position d_mlp"], ...]  # the pre-activations, one for each of `inputs`
    raw: Float[Tensor, "... position d_model"]  # the output of `W_out`
    write: Float[Tensor, "... position d_model"]  # what is added to the stream: `raw` after any post-norm


@dataclass(frozen=True)
class Mlp:
    """`down(activation(up(x)))`, or with a gate, `down(activation(gate(x)) * up(x))`."""

    norm: Norm
    inputs: tuple[Linear, ...]  # (up,) or (gate, up)
    activation: Callable[[Tensor], Tensor]
    down: Linear
    post_norm: Norm = NO_NORM

    @property
    def n_neurons(self) -> int:
        return self.down.d_in

    def sizes(self, n: int) -> Sizes:
        d_model = len(self.down.bias)
        pre = len(self.inputs) * self.n_neurons
        return Sizes(
            kept=n * (d_model + pre),
            working=2 * n * pre,
            backward=6 * n * (d_model + pre),
            per_target=4 * (d_model + pre),
        )

    def pre_activations(self, x: Float[Tensor, "... d_model"]) -> tuple[Float[Tensor, "... d_mlp"], ...]:
        normed = self.norm(x)
        return tuple(linear(normed) for linear in self.inputs)

    def neurons(self, *pre: Float[Tensor, "... d_mlp"]) -> Float[Tensor, "... d_mlp"]:
        """The neurons' activations. Each depends on its own pre-activations alone."""
        return self.activation(pre[0]) * pre[1] if len(pre) == 2 else self.activation(pre[0])

    def forward(self, x: Float[Tensor, "... d_model"]) -> MlpPass:
        pre = self.pre_activations(x)
        raw = self.down(self.neurons(*pre))
        return MlpPass(x, pre, raw, self.post_norm(raw))

    def backward(
        self, at: MlpPass, gradients: Float[Tensor, "2 position d_model"]
    ) -> tuple[Float[Tensor, "2 position d_model"], Float[Tensor, "position d_mlp"]]:
        """Takes gradients from the write to the input. It also returns the real gradient of the neurons."""
        if not gradients[:, 0].any() and (start := int(gradients.any(dim=(0, 2)).byte().argmax())):
            # The block below a target has no gradient before the target's position.
            later = MlpPass(
                at.input[start:], tuple(pre[start:] for pre in at.pre), at.raw[start:], at.write[start:]
            )
            of_input, of_neurons = self.backward(later, gradients[:, start:])
            return pad(of_input, (0, 0, start, 0)), pad(of_neurons, (0, 0, start, 0))
        neurons = self.down.transposed(self.post_norm.backward(at.raw, gradients))
        _, slopes = self._tangent(at.pre)
        first, *others = (
            linear.transposed(slope * neurons) for linear, slope in zip(self.inputs, slopes, strict=True)
        )
        return self.norm.backward(at.input, sum(others, first)), neurons[0]

    def neuron_directions(
        self, neurons: Int[Tensor, "n"], raw: Float[Tensor, "n d_model"]
    ) -> Float[Tensor, "n d_model"]:
        """Those rows of `W_out`, through the post-norm as it is frozen at `raw`."""
        return self.post_norm.frozen(self.down.rows(neurons), raw)

    def read_neurons(self, reading: Float[Tensor, "n d_model"]) -> Float[Tensor, "n d_mlp"]:
        """Takes a reading of the write to one of the neurons, but for a post-norm's denominator."""
        return self.down.transposed(self.post_norm.transposed(reading))

    def transposed(
        self, at: MlpPass, neurons: Float[Tensor, "n d_mlp"], position: Int[Tensor, "n"]
    ) -> tuple[Float[Tensor, "n d_model"], Float[Tensor, "n"]]:
        """Takes readings of the neurons at these positions to readings of the input, and their constants."""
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
        """The reading of the change in the input that finds exactly what `reading` finds in the write's.

        The activation function is replaced by its secant between the two passes.
        """
        neurons = self.down.transposed(self.post_norm.read_change(reading, at.raw, other.raw))
        slopes = [secant(self.activation, at.pre[0], other.pre[0])]
        if len(self.inputs) == 2:
            mean_gate = (self.activation(at.pre[0]) + self.activation(other.pre[0])) / 2
            slopes = [slopes[0] * (at.pre[1] + other.pre[1]) / 2, mean_gate]
        first, *others = (
            linear.transposed(slope * neurons) for linear, slope in zip(self.inputs, slopes, strict=True)
        )
        return self.norm.read_change(sum(others, first), at.input, other.input)

    def carry(
        self, at: MlpPass, parts: Float[Tensor, "part position d_model"]
    ) -> Float[Tensor, "part position d_model"]:
        """What parts of the input add to the write, with the norms frozen and the activation's secant from 0.

        A gated product gives half of itself to each of its factors.
        """
        normed = self.norm.frozen(parts, at.input)
        slope = secant(self.activation, at.pre[0], torch.zeros_like(at.pre[0]))
        neurons = slope * self.inputs[0].linear(normed)
        if len(self.inputs) == 2:
            neurons = (neurons * at.pre[1] + self.activation(at.pre[0]) * self.inputs[1].linear(normed)) / 2
        return self.post_norm.frozen(self.down.linear(neurons), at.raw)

    def constant_write(self, raw: Float[Tensor, "n d_model"]) -> Float[Tensor, "n d_model"]:
        """What is written when every neuron is zero."""
        return self.post_norm.frozen(self.down.bias.expand_as(raw), raw)

    @cached_property
    def _pre_at_zero(self) -> tuple[Float[Tensor, "d_mlp"], ...]:
        return self.pre_activations(torch.zeros_like(self.down.bias))

    def _tangent(self, pre: tuple[Tensor, ...]) -> tuple[Tensor, tuple[Tensor, ...]]:
        """The activations, and their derivatives by each pre-activation, from the model's own function."""
        with torch.enable_grad():
            leaves = [values.detach().requires_grad_() for values in pre]
            activations = self.neurons(*leaves)
            return activations.detach(), torch.autograd.grad(activations.sum(), leaves)
