"""The number `T` that a graph explains, and how each of its outputs reads the stream."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from jaxtyping import Float, Int
from torch import Tensor

from attribution.engine.components import Components, names_of, node_ids
from attribution.engine.edges import RESIDUAL, PointReadings
from attribution.engine.forward import ForwardPass
from attribution.engine.qk import FrozenSide, head_input
from attribution.models.sublayers.attention import AttentionPass
from attribution.models.sublayers.patterns import HeadInputs, soft_capped
from attribution.models.transformer import Transformer
from graphs.schema.kinds import Kind
from graphs.schema.metrics import Metric
from graphs.schema.names import NodeName

OfLogits = Callable[[Float[Tensor, "vocabulary"]], Float[Tensor, ""]]


@dataclass(frozen=True, eq=False)
class Measurement:
    """A metric that can be run. `function` is the user's, if the metric is no weighted sum."""

    metric: Metric
    function: OfLogits | None = None

    @property
    def is_runnable(self) -> bool:
        """False for a function's record that was read from a file."""
        return self.metric.measure != "function" or self.function is not None

    @cached_property
    def parts(self) -> dict[int, "Measurement"]:
        """What is read at each position, by its distance from the prompt's last. They add up."""
        return {at: Measurement(part, self.function) for at, part in self.metric.by_offset().items()}

    def __call__(self, uncapped: Float[Tensor, "... vocabulary"], cap: float | None) -> Float[Tensor, "..."]:
        """A logit is taken before any soft cap and less the mean, as in every graph of logits."""
        if self.metric.measure == "logit":
            values = uncapped - uncapped.mean(-1, keepdim=True)
        else:
            values = soft_capped(uncapped, cap)
        if self.function is not None:
            rows = [self.function(row.clone()).reshape(()) for row in values.reshape(-1, values.shape[-1])]
            return torch.stack(rows).to(values).view(values.shape[:-1])
        if self.metric.measure != "logit":
            values = values.softmax(-1) if self.metric.measure == "probability" else values.log_softmax(-1)
        return values[..., self.metric.tokens] @ values.new_tensor(self.metric.weights)


Total = Callable[[Float[Tensor, "... position d_model"]], Float[Tensor, "..."]]


@dataclass(frozen=True)
class OfAttention:
    """What a number that reads many keys through many heads has in place of one reading."""

    value: Callable[[AttentionPass], Float[Tensor, "..."]]  # of a pass at the prompt's last positions
    frozen: Float[Tensor, "position d_model"]  # its gradient in the frozen model
    by_pattern: Float[Tensor, "head key"]  # its derivative by the attention from its position


@dataclass(frozen=True)
class Objective:
    outputs: tuple[NodeName, ...]
    depth: int  # of the stream that `T` is a function of
    total: Total  # that function, with nothing frozen
    weight: Float[Tensor, "output"]  # T's derivative by each output
    readings: PointReadings  # each output as an affine function of that stream, in the frozen model
    component: Components | None = None  # the output, if it is a component and not a readout
    # If one head gives `T`: the same function, of that block's queries, keys and values.
    of_heads: Callable[[HeadInputs], Float[Tensor, "..."]] | None = None
    of_attention: OfAttention | None = None  # if it is a feature or an error of attention's output
    twin: "Objective | None" = None  # the same number on a counterfactual prompt

    @property
    def explained(self) -> Float[Tensor, "output"]:
        """Each output's value, less the twin's if there is one."""
        return self.readings.value - (0 if self.twin is None else self.twin.readings.value)


def value_on(clean: ForwardPass, objective: Objective, last: Float[Tensor, "batch n d_model"]) -> Tensor:
    """The objective, on a stream that is the clean one but for its last positions."""
    before = clean.stream(objective.depth)[: -last.shape[1]]
    return objective.total(torch.cat([before.expand(len(last), -1, -1), last], dim=1))


def _readouts(
    outputs: Sequence[NodeName], depth: int, vectors: Tensor, offset: Tensor, value: Tensor
) -> PointReadings:
    names = names_of(outputs, vectors.device)
    position = names[:, 2].contiguous()
    depths = torch.full_like(position, depth)
    return PointReadings(
        node_ids(names), depths, position, torch.full_like(position, RESIDUAL), vectors, offset, value
    )


def logit_differences(
    transformer: Transformer, tokens: Int[Tensor, "n"], against: int | None
) -> tuple[Float[Tensor, "n d_model"], Float[Tensor, "n"]]:
    """The rows of `W_U` and the biases that give these logits, less a rival's or else less the mean."""
    unembedding = transformer.unembedding
    row = unembedding.mean_row if against is None else unembedding.rows(against)
    bias = unembedding.bias.mean() if against is None else unembedding.bias[against]
    return unembedding.rows(tokens) - row, unembedding.bias[tokens] - bias


def logit_objective(
    forward: ForwardPass, outputs: tuple[NodeName, ...], against: int | None, weights: Sequence[float] = ()
) -> Objective:
    """One logit difference before any soft cap, or a sum of several: by `weights`, or by probability."""
    norm = forward.transformer.final_norm
    position = outputs[0].position
    x = forward.residuals[-1][position]
    tokens = forward.tokens.new_tensor([node.index for node in outputs])
    rows, bias = logit_differences(forward.transformer, tokens, against)
    weight = forward.probabilities(position)[tokens] if len(tokens) > 1 else x.new_ones(1)
    weight = x.new_tensor(weights) if weights else weight
    depth = 2 * forward.n_layers

    def total(stream: Tensor) -> Tensor:
        return (norm(stream[..., position, :]) @ rows.T + bias) @ weight

    vectors = norm.frozen_transposed(rows, x)
    readings = _readouts(outputs, depth, vectors, rows @ norm.bias + bias, rows @ norm(x) + bias)
    return Objective(outputs, depth, total, weight, readings)


def metric_objective(forward: ForwardPass, outputs: tuple[NodeName, ...], metric: Measurement) -> Objective:
    """A function of the logits, with an output for each of its parts. They read by its tangent here."""
    norm = forward.transformer.final_norm
    unembedding = forward.transformer.unembedding
    depth = 2 * forward.n_layers
    positions = [node.position for node in outputs]

    def of_normed(normed: Float[Tensor, "... output d_model"]) -> Float[Tensor, "... output"]:
        logits = (unembedding.linear(normed) + unembedding.bias).unbind(-2)
        parts = zip(metric.parts.values(), logits, strict=True)
        return torch.stack([part(own, unembedding.soft_cap) for part, own in parts], dim=-1)

    def total(stream: Tensor) -> Tensor:
        return of_normed(norm(stream[..., positions, :])).sum(-1)

    x = forward.residuals[-1][positions]
    with torch.enable_grad():
        normed = norm(x).detach().requires_grad_()
        values = of_normed(normed)
        (rows,) = torch.autograd.grad(values.sum(), normed)
    values = values.detach()
    offset = values + (rows * (norm.bias - normed.detach())).sum(1)
    readings = _readouts(outputs, depth, norm.frozen_transposed(rows, x), offset, values)
    return Objective(outputs, depth, total, torch.ones_like(values), readings)


def log_odds_objective(forward: ForwardPass, position: int, tokens: Sequence[int]) -> Objective:
    """`log(p / (1 - p))`, where `p` is the summed probability of these tokens after the position."""
    chosen = forward.tokens.new_tensor(tokens)

    def log_odds(logits: Tensor) -> Tensor:
        return logits[chosen].logsumexp(0) - logits.index_fill(0, chosen, -torch.inf).logsumexp(0)

    node = NodeName(Kind.METRIC, forward.n_layers + 1, position)
    return metric_objective(forward, (node,), Measurement(Metric("function", "log-odds"), log_odds))


def linear_objective(
    forward: ForwardPass,
    node: NodeName,
    depth: int,
    vector: Float[Tensor, "d_model"],
    offset: Float[Tensor, "1"],
) -> Objective:
    """`vector . x + offset`, at the node's position."""

    def total(stream: Tensor) -> Tensor:
        return stream[..., node.position, :] @ vector + offset[0]

    readings = _readouts([node], depth, vector[None], offset, total(forward.stream(depth))[None])
    return Objective((node,), depth, total, torch.ones_like(offset), readings)


def score_objective(forward: ForwardPass, outputs: tuple[NodeName, ...]) -> Objective:
    """A head's score, less any rival key's. The outputs are its query, its key and the rival.

    A score is a product. Each side reads with the other held, so each side's edges add up to all of it.
    """
    layer = outputs[0].layer - 1
    head = outputs[0].index
    query, *keys = (node.position for node in outputs)
    signs = (1, -1)[: len(keys)]
    attention = forward.block(layer).attention
    at = forward.block_pass(layer).attention
    slope = 0.0 if attention.slopes is None else float(attention.slopes[head])
    by_distance = [sign * slope * (key - query) for sign, key in zip(signs, keys, strict=True)]

    def score(of_query: Tensor, of_keys: Iterable[Tensor]) -> Tensor:
        signed = sum(sign * key for sign, key in zip(signs, of_keys, strict=True))
        return attention.scale * (of_query * signed).sum(-1) + sum(by_distance)

    def total(stream: Tensor) -> Tensor:
        of_keys = (head_input(attention, head, "key", stream, key) for key in keys)
        return score(head_input(attention, head, "query", stream, query), of_keys)

    def of_heads(heads: HeadInputs) -> Tensor:
        return score(heads.query_at(query)[..., head, 0, :], (heads.key[..., head, key, :] for key in keys))

    key_side = FrozenSide(attention, at, head, "key")
    places = [(FrozenSide(attention, at, head, "query"), query), *((key_side, key) for key in keys)]
    (whole_query, *whole_keys), biases = zip(
        *(side.whole(position) for side, position in places), strict=True
    )
    key_difference = torch.stack([sign * key for sign, key in zip(signs, whole_keys, strict=True)]).sum(0)
    facing = attention.scale * torch.stack([key_difference, *(sign * whole_query for sign in signs)])
    vectors = torch.stack([side.reading(other, p) for (side, p), other in zip(places, facing, strict=True)])
    offset = (torch.stack(biases) * facing).sum(1) + facing.new_tensor([sum(by_distance), *by_distance])

    x = at.input
    scores = forward.score_rows(layer, forward.positions[query, None])[head, 0, keys] * x.new_tensor(signs)
    value = torch.cat([scores.sum()[None], scores])
    vectors, offset = (exact.to(x.dtype).to(x.device) for exact in (vectors, offset))
    return Objective(
        outputs,
        2 * layer,
        total,
        torch.ones_like(value),
        _readouts(outputs, 2 * layer, vectors, offset, value),
        of_heads=of_heads,
    )
