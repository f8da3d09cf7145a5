"""What the engine asks of a block's second sublayer, whether that is one MLP or a mixture of experts."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass

import torch
from jaxtyping import Float, Int
from torch import Tensor

from attribution.models.sublayers.norm import NO_NORM, Norm
from attribution.models.sublayers.routing import Routing
from attribution.models.sublayers.secants import secant
from attribution.models.sublayers.sizes import Sizes

Rows = Int[Tensor, "n"] | slice  # some positions of a pass


@dataclass(frozen=True)
class MlpPass:
    input: Float[Tensor, "... position d_model"]
    # The pre-activations of any gate and of the rest. A mixture has a row for each chosen expert.
    pre: tuple[Float[Tensor, "... d_mlp"], ...]
    raw: Float[Tensor, "... position d_model"]  # the output of `W_out`
    write: Float[Tensor, "... position d_model"]  # what is added to the stream: `raw` after any post-norm
    routing: Routing | None = None


@dataclass(frozen=True)
class Feedforward(ABC):
    """A neuron is `activation(pre)`, or with a gate `activation(gate) * gated(pre)`. It writes one row."""

    norm: Norm
    activation: Callable[[Tensor], Tensor]
    _: KW_ONLY
    gated: Callable[[Tensor], Tensor] | None = None  # if it is not the identity
    post_norm: Norm = NO_NORM

    @property
    @abstractmethod
    def n_neurons(self) -> int: ...

    @property
    @abstractmethod
    def has_gate(self) -> bool: ...

    @property
    def n_experts(self) -> int:
        return 0

    @abstractmethod
    def sizes(self, n: int) -> Sizes: ...

    @abstractmethod
    def tensors(self) -> Iterator[Tensor]:
        """Its weights and biases, but for the norms'."""

    @abstractmethod
    def forward(self, x: Float[Tensor, "... d_model"]) -> MlpPass: ...

    @abstractmethod
    def backward(
        self, at: MlpPass, gradients: Float[Tensor, "2 position d_model"]
    ) -> tuple[Float[Tensor, "2 position d_model"], Float[Tensor, "position neuron"]]:
        """Takes gradients from the write to the input. It also returns the real gradient of the neurons."""

    @abstractmethod
    def activations(self, at: MlpPass, rows: Rows = slice(None), neurons: Tensor | None = None) -> Tensor:
        """Those of all neurons at these rows, or of one of `neurons` at each."""

    @abstractmethod
    def input_rows(self, neurons: Int[Tensor, "n"], of_gate: bool) -> Float[Tensor, "n d_model"]:
        """What they read of the normed input."""

    @abstractmethod
    def output_rows(self, neurons: Int[Tensor, "..."]) -> Float[Tensor, "... d_model"]:
        """Their rows of `W_out`."""

    @abstractmethod
    def write_neurons(self, neurons: Float[Tensor, "... neuron"]) -> Float[Tensor, "... d_model"]:
        """`W_out`, without its bias."""

    @abstractmethod
    def raw_bias(self, at: MlpPass, rows: Rows = slice(None)) -> Float[Tensor, "... d_model"]:
        """What `raw` has besides `write_neurons`."""

    @abstractmethod
    def read_raw(
        self, at: MlpPass, rows: Rows, reading: Float[Tensor, "m d_model"], which: Tensor | None = None
    ) -> Float[Tensor, "n neuron"]:
        """The transpose of `write_neurons`. Rows that share a reading say `which` one they have."""

    @abstractmethod
    def transposed(
        self, at: MlpPass, neurons: Float[Tensor, "n neuron"], position: Int[Tensor, "n"]
    ) -> tuple[Float[Tensor, "n d_model"], Float[Tensor, "n"]]:
        """Takes readings of the neurons at these positions to readings of the input, and their constants."""

    @abstractmethod
    def read_change(
        self, reading: Float[Tensor, "... d_model"], at: MlpPass, other: MlpPass
    ) -> Float[Tensor, "... d_model"]:
        """The reading of the change in the input that finds exactly what `reading` finds in the write's.

        The activation function is replaced by its secant between the two passes.
        """

    @abstractmethod
    def carry(
        self, at: MlpPass, parts: Float[Tensor, "part position d_model"]
    ) -> Float[Tensor, "part position d_model"]:
        """What parts of the input add to the write, with the norms frozen and the activation's secant from 0.

        A gated product gives half of itself to each of its factors.
        """

    def neuron_directions(
        self, neurons: Int[Tensor, "n"], raw: Float[Tensor, "n d_model"]
    ) -> Float[Tensor, "n d_model"]:
        """Those rows of `W_out`, through the post-norm as it is frozen at `raw`."""
        return self.post_norm.frozen(self.output_rows(neurons), raw)

    def read_neurons(
        self, at: MlpPass, rows: Rows, reading: Float[Tensor, "m d_model"], which: Tensor | None = None
    ) -> Float[Tensor, "n neuron"]:
        """As `read_raw`, for a reading of the write."""
        per_unit = self.read_raw(at, rows, self.post_norm.transposed(reading), which)
        return per_unit if self.post_norm is NO_NORM else per_unit / self.post_norm.denominator(at.raw[rows])

    def constant_write(self, at: MlpPass, rows: Rows) -> Float[Tensor, "n d_model"]:
        """What is written when every neuron is zero."""
        return self.post_norm.frozen(self.raw_bias(at, rows), at.raw[rows])

    def neurons(self, *pre: Tensor) -> Tensor:
        """Each activation depends on its own pre-activations alone."""
        return self.activation(pre[0]) * self._gated(pre[1]) if len(pre) == 2 else self.activation(pre[0])

    def _gated(self, pre: Tensor) -> Tensor:
        return pre if self.gated is None else self.gated(pre)

    def _gated_slope(self, pre: Tensor, other: Tensor) -> Tensor | float:
        return 1.0 if self.gated is None else secant(self.gated, pre, other)

    def _tangent(self, pre: Sequence[Tensor]) -> tuple[Tensor, tuple[Tensor, ...]]:
        """The activations, and their derivatives by each pre-activation, from the model's own function."""
        with torch.enable_grad():
            leaves = [values.detach().requires_grad_() for values in pre]
            activations = self.neurons(*leaves)
            return activations.detach(), torch.autograd.grad(activations.sum(), leaves)

    def _secants(self, pre: Sequence[Tensor], other: Sequence[Tensor]) -> list[Tensor]:
        """The slopes by each pre-activation that give the change in the activations exactly."""
        slope = secant(self.activation, pre[0], other[0])
        if len(pre) == 1:
            return [slope]
        mean_gate = (self.activation(pre[0]) + self.activation(other[0])) / 2
        mean_gated = (self._gated(pre[1]) + self._gated(other[1])) / 2
        return [slope * mean_gated, mean_gate * self._gated_slope(pre[1], other[1])]

    def _carried(self, pre: Sequence[Tensor], parts: Sequence[Tensor]) -> Tensor:
        """From parts of the pre-activations to their parts of the activations."""
        zeros = torch.zeros_like(pre[0])
        first = secant(self.activation, pre[0], zeros) * parts[0]
        if len(pre) == 1:
            return first
        second = self.activation(pre[0]) * self._gated_slope(pre[1], zeros)
        return (first * self._gated(pre[1]) + second * parts[1]) / 2
