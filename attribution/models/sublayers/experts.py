"""A mixture of experts: a router, and gated MLPs of which only the chosen ones are computed.

Its neurons are those of all experts in a row, so neuron `j` of expert `e` has the number `e * width + j`.
A neuron's activation includes its expert's weight, and is 0 where that is not chosen. Frozen, the router's
choice and its weights are held, as a pattern is.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Float, Int
from torch import Tensor

from attribution.models.sublayers.feedforward import Feedforward, MlpPass, Rows
from attribution.models.sublayers.routing import Dispatch, Router, Routing
from attribution.models.sublayers.sizes import Sizes


def routing_of(at: MlpPass) -> Routing:
    assert at.routing is not None
    return at.routing


@dataclass(frozen=True)
class Experts(Feedforward):
    """It has no post-norm, and its norm has no bias. The matrices may be stored in half precision."""

    router: Router
    up: Float[Tensor, "expert d_model 2*width"]  # with the gate
    up_bias: Float[Tensor, "expert 2*width"]
    down: Float[Tensor, "expert width d_model"]
    down_bias: Float[Tensor, "expert d_model"]
    interleaves: bool = False  # the gate has every other column of `up`, and not the first half
    gain: float = 1.0  # of `down`

    @property
    def n_experts(self) -> int:
        return len(self.down)

    @property
    def width(self) -> int:
        return self.down.shape[1]

    @property
    def n_neurons(self) -> int:
        return self.n_experts * self.width

    @property
    def has_gate(self) -> bool:
        return True

    def sizes(self, n: int) -> Sizes:
        d_model = self.down.shape[2]
        slots = self.router.n_chosen * (2 * self.width + d_model)
        return Sizes(
            kept=n * (d_model + slots + self.n_experts),
            working=3 * n * slots,
            backward=n * (8 * slots + self.n_neurons),
            per_target=4 * slots + 2 * self.n_neurons,
        )

    def tensors(self) -> Iterator[Tensor]:
        yield from (self.router.linear.stored, self.router.linear.bias)
        yield from (self.up, self.up_bias, self.down, self.down_bias)

    def forward(self, x: Float[Tensor, "... d_model"]) -> MlpPass:
        normed = self.norm(x)
        logits = self.router.linear(normed)
        chosen, weights = self.router.choose(logits)
        dispatch = Dispatch(chosen.flatten())
        pre, outputs = self._run(normed, chosen, dispatch)
        raw = (weights[..., None] * (outputs + self.down_bias[chosen])).sum(-2)
        return MlpPass(x, pre, raw, raw, Routing(logits, chosen, weights, outputs, dispatch))

    def output_of(self, expert: int, x: Float[Tensor, "n d_model"]) -> Float[Tensor, "n d_model"]:
        """What one expert writes for each unit of its weight, chosen or not, without any bias."""
        chosen = torch.full((len(x), 1), expert, device=x.device)
        return self._run(self.norm(x), chosen, Dispatch(chosen.flatten()))[1][:, 0]

    def backward(
        self, at: MlpPass, gradients: Float[Tensor, "2 position d_model"]
    ) -> tuple[Float[Tensor, "2 position d_model"], Float[Tensor, "position neuron"]]:
        routing = routing_of(at)
        neurons = self._to_slots(gradients, routing.chosen, routing.dispatch, self.down.mT) * self.gain
        weighted = neurons * routing.weights[..., None]
        normed = self._read_input(self._tangent(at.pre)[1], weighted, routing.chosen, routing.dispatch).sum(
            -2
        )
        outputs = routing.outputs + self.down_bias[routing.chosen]
        normed[0] += self.router.backward(routing, (outputs * gradients[0, :, None]).sum(-1))
        return self.norm.backward(at.input, normed), self._spread(neurons[0], routing.chosen)

    def activations(self, at: MlpPass, rows: Rows = slice(None), neurons: Tensor | None = None) -> Tensor:
        routing = routing_of(at)
        chosen, weights = routing.chosen[rows], routing.weights[rows]
        if neurons is None:
            return self._spread(self.neurons(*(pre[rows] for pre in at.pre)) * weights[..., None], chosen)
        by_slot = self.neurons(*(pre[rows, :, neurons % self.width] for pre in at.pre))
        return (by_slot * weights * (chosen == neurons[:, None] // self.width)).sum(1)

    def input_rows(self, neurons: Int[Tensor, "n"], of_gate: bool) -> Float[Tensor, "n d_model"]:
        half = self._halves(self.up)[not of_gate]
        return half[neurons // self.width, :, neurons % self.width].to(self.up_bias.dtype)

    def output_rows(self, neurons: Int[Tensor, "..."]) -> Float[Tensor, "... d_model"]:
        return self.down[neurons // self.width, neurons % self.width].to(self.down_bias.dtype) * self.gain

    def write_neurons(self, neurons: Float[Tensor, "... neuron"]) -> Float[Tensor, "... d_model"]:
        by_expert = neurons.reshape(-1, self.n_experts, self.width)
        row, expert = by_expert.any(-1).nonzero().T
        written = Dispatch(expert).times(by_expert[row, expert], self.down) * self.gain
        total = written.new_zeros(len(by_expert), written.shape[1]).index_add_(0, row, written)
        return total.view(*neurons.shape[:-1], -1)

    def raw_bias(self, at: MlpPass, rows: Rows = slice(None)) -> Float[Tensor, "... d_model"]:
        return routing_of(at).by_expert[rows] @ self.down_bias

    def read_raw(
        self, at: MlpPass, rows: Rows, reading: Float[Tensor, "m d_model"], which: Tensor | None = None
    ) -> Float[Tensor, "n neuron"]:
        """It is 0 for the neurons of an expert that is not chosen."""
        chosen = routing_of(at).chosen[rows]
        reading = reading if which is None else reading[which]
        by_slot = self._to_slots(reading, chosen, Dispatch(chosen.flatten()), self.down.mT)
        return self._spread(by_slot * self.gain, chosen)

    def transposed(
        self, at: MlpPass, neurons: Float[Tensor, "n neuron"], position: Int[Tensor, "n"]
    ) -> tuple[Float[Tensor, "n d_model"], Float[Tensor, "n"]]:
        routing = routing_of(at)
        chosen = routing.chosen[position]
        by_slot = neurons.unflatten(1, (self.n_experts, self.width)).take_along_dim(chosen[..., None], 1)
        target, slot = by_slot.any(-1).nonzero().T  # most targets read one expert alone
        cells = position[target], slot
        expert = routing.chosen[cells]
        weighted = by_slot[target, slot] * routing.weights[cells][:, None]
        pre = [values[cells] for values in at.pre]
        at_zero, slopes = self._tangent(pre)
        for values, zero, slope in zip(pre, self._halves(self.up_bias[expert]), slopes, strict=True):
            at_zero = at_zero - slope * (values - zero)
        found = self._read_input(slopes, weighted, expert, Dispatch(expert))
        readings = found.new_zeros(len(position), found.shape[1]).index_add_(0, target, found)
        constant = found.new_zeros(len(position)).index_add_(0, target, (at_zero * weighted).sum(1))
        return self.norm.frozen_transposed(readings, at.input[position]), constant

    def read_change(
        self, reading: Float[Tensor, "... d_model"], at: MlpPass, other: MlpPass
    ) -> Float[Tensor, "... d_model"]:
        """Each expert that either pass chose is run on both inputs, and its product is split evenly."""
        ours, theirs = routing_of(at), routing_of(other)
        chosen = torch.cat([ours.chosen, theirs.chosen], dim=-1)
        dispatch = Dispatch(chosen.flatten())
        (pre, outputs), (other_pre, other_outputs) = (
            self._run(self.norm(side.input), chosen, dispatch) for side in (at, other)
        )
        neurons = self._to_slots(reading, chosen, dispatch, self.down.mT) * self.gain
        neurons *= torch.cat([ours.weights, theirs.weights], dim=-1)[..., None] / 2
        of_normed = self._read_input(self._secants(pre, other_pre), neurons, chosen, dispatch).sum(-2)
        by_slot = (((outputs + other_outputs) / 2 + self.down_bias[chosen]) * reading[..., None, :]).sum(-1)
        by_expert = by_slot.new_zeros(*by_slot.shape[:-1], self.n_experts)
        by_expert.scatter_(-1, chosen.expand_as(by_slot), by_slot)
        of_normed += self.router.read_change(by_expert, ours, theirs)
        return self.norm.read_change(of_normed, at.input, other.input)

    def carry(
        self, at: MlpPass, parts: Float[Tensor, "part position d_model"]
    ) -> Float[Tensor, "part position d_model"]:
        routing = routing_of(at)
        pre = self._to_slots(self.norm.frozen(parts, at.input), routing.chosen, routing.dispatch, self.up)
        neurons = self._carried(at.pre, self._halves(pre)) * routing.weights[..., None]
        return self._by_slot(neurons, routing.chosen, routing.dispatch, self.down).sum(-2) * self.gain

    def _run(self, normed: Tensor, chosen: Tensor, dispatch: Dispatch) -> tuple[tuple[Tensor, ...], Tensor]:
        """Each slot's pre-activations and its output."""
        pre = self._halves(self._to_slots(normed, chosen, dispatch, self.up) + self.up_bias[chosen])
        return pre, self._by_slot(self.neurons(*pre), chosen, dispatch, self.down) * self.gain

    def _read_input(
        self, slopes: Sequence[Tensor], neurons: Tensor, chosen: Tensor, dispatch: Dispatch
    ) -> Float[Tensor, "... slot d_model"]:
        both = torch.stack([slope * neurons for slope in slopes], dim=-1 if self.interleaves else -2)
        return self._by_slot(both.flatten(-2), chosen, dispatch, self.up.mT)

    def _halves(self, both: Float[Tensor, "... 2*width"]) -> tuple[Tensor, ...]:
        """The gate's and the other's."""
        return (both[..., ::2], both[..., 1::2]) if self.interleaves else both.chunk(2, dim=-1)

    def _to_slots(self, x: Tensor, chosen: Tensor, dispatch: Dispatch, matrices: Tensor) -> Tensor:
        """As `_by_slot`, where all slots of a position get the same vector."""
        copies = x[..., None, :].expand(*x.shape[:-1], chosen.shape[-1], -1)
        return self._by_slot(copies, chosen, dispatch, matrices)

    @staticmethod
    def _by_slot(x: Tensor, chosen: Tensor, dispatch: Dispatch, matrices: Tensor) -> Tensor:
        """Each slot's vector times its expert's matrix. `x` may have more axes in front than `chosen`."""
        found = dispatch.times(x.flatten(-1 - chosen.ndim, -2), matrices)
        return found.view(*x.shape[:-1], found.shape[-1])

    def _spread(
        self, by_slot: Float[Tensor, "... slot width"], chosen: Tensor
    ) -> Float[Tensor, "... neuron"]:
        zeros = by_slot.new_zeros(*chosen.shape[:-1], self.n_experts, self.width)
        return zeros.scatter_(-2, chosen[..., None].expand_as(by_slot), by_slot).flatten(-2)
