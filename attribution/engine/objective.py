"""The number `T` that a graph explains, and how each of its outputs reads the residual."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from jaxtyping import Float, Int
from torch import Tensor

from attribution.engine.activations import Activations
from attribution.engine.components import Components, lone_feature
from attribution.engine.finding import at_every_position, find_component
from attribution.engine.readings import reading_vectors
from attribution.engine.request import Request
from attribution.engine.sides import FrozenSide, head_input
from graphs.names import Head, Kind, NodeName

_MOST_LOGITS = 10
_COVERED_PROBABILITY = 0.95


@dataclass(frozen=True)
class Objective:
    """With norms frozen, output `j` is `readings[j] . x_layer[position[j]] + constant[j]`."""

    outputs: tuple[NodeName, ...]
    layer: int
    total: Callable[[Float[Tensor, "... position d_model"]], Float[Tensor, "..."]]  # T from x_layer, unfrozen
    weight: Float[Tensor, "output"]  # T's derivative by each output
    value: Float[Tensor, "output"]
    readings: Float[Tensor, "output d_model"]
    constant: Float[Tensor, "output"]
    component: Components | None = None  # an output that is a feature or an error has edges through a block

    @property
    def position(self) -> Int[Tensor, "output"]:
        return torch.tensor([node.position for node in self.outputs], device=self.value.device)


def make_objective(run: Activations, request: Request) -> Objective:
    match request.outputs[0].kind:
        case Kind.LOGIT:
            return _logits(run, request)
        case Kind.QUERY:
            return _score(run, request.outputs)
        case Kind.DIRECTION:
            (node,), like = request.outputs, run.stream[0]
            vector = torch.from_numpy(request.direction).to(like.dtype).to(like.device)
            return _linear(
                run, node, node.layer - 1, run.model.transformer.final_norm.centre(vector), like.new_zeros(1)
            )
    return _component(run, request)


def _likeliest(probabilities: Float[Tensor, "vocabulary"], rival: int | None) -> list[int]:
    top = probabilities.topk(min(_MOST_LOGITS, len(probabilities)))
    if rival is not None:  # a difference is between two tokens
        return [token for token in top.indices.tolist() if token != rival][:1]
    return top.indices[top.values.cumsum(0) - top.values < _COVERED_PROBABILITY].tolist()


def _logits(run: Activations, request: Request) -> Objective:
    """Each less the vocabulary's mean or a rival's, before any soft cap."""
    norm, unembedding = run.model.transformer.final_norm, run.model.transformer.unembedding
    position, rival, outputs = request.position, request.against, request.outputs
    probabilities, x = run.probabilities(position), run.stream[-1][position]
    if request.wants_likeliest:
        outputs = tuple(replace(outputs[0], index=token) for token in _likeliest(probabilities, rival))
    token = torch.tensor([node.index for node in outputs], device=x.device)
    rows = unembedding.rows(token) - (unembedding.mean_row if rival is None else unembedding.rows(rival))
    bias = unembedding.bias[token] - (unembedding.bias.mean() if rival is None else unembedding.bias[rival])
    weight = probabilities[token] if len(token) > 1 else probabilities.new_ones(1)
    return Objective(
        outputs=outputs,
        layer=run.model.n_layers,
        total=lambda stream: (norm(stream[..., position, :]) @ rows.T + bias) @ weight,
        weight=weight,
        value=rows @ norm(x) + bias,
        readings=norm.transposed(rows) / norm.denominator(x),
        constant=rows @ norm.bias + bias,
    )


def _linear(
    run: Activations, node: NodeName, layer: int, vector: Tensor, offset: Float[Tensor, "1"]
) -> Objective:
    def total(stream: Tensor) -> Tensor:
        return stream[..., node.position, :] @ vector + offset[0]

    return Objective(
        (node,), layer, total, torch.ones_like(offset), total(run.stream[layer])[None], vector[None], offset
    )


def _component(run: Activations, request: Request) -> Objective:
    """T is the node's value: its own reading of the residual, with the reading held as it is."""
    (node,) = request.outputs
    if request.reading == "encoder" and not len(at_every_position(run, node, node.layer).at(node.position)):
        index = torch.tensor([node.index], device=run.model.device)
        found = lone_feature(node, run.dictionaries.layers[node.layer].decoder(index, node.layer))
    else:
        found = find_component(run, node, "only the encoder reading can trace it")
    vectors, offset = reading_vectors(run, found, request.reading)
    return replace(_linear(run, node, node.layer, vectors.vectors()[0], offset), component=found)


def _score(run: Activations, outputs: tuple[NodeName, ...]) -> Objective:
    """A score is a product. Each side reads with the other held, so each side's edges add up to all of it."""
    head, (query, *keys) = Head(outputs[0].layer - 1, outputs[0].index), (node.position for node in outputs)
    block, x, signs = run.model.transformer.blocks[head.layer], run.stream[head.layer], (1, -1)[: len(keys)]
    scale = block.attention.scale

    def total(stream: Tensor) -> Tensor:
        rivalry = sum(s * head_input(block, head, "key", stream, k) for s, k in zip(signs, keys, strict=True))
        return scale * (head_input(block, head, "query", stream, query) * rivalry).sum(-1)

    queries, own_keys = FrozenSide(block, x, head.number, "query"), FrozenSide(block, x, head.number, "key")
    places = [(queries, query), *((own_keys, key) for key in keys)]
    (whole_query, *whole_keys), biases = zip(
        *(side.whole(position) for side, position in places), strict=True
    )
    rivalry = torch.stack([sign * key for sign, key in zip(signs, whole_keys, strict=True)]).sum(0)
    facing = scale * torch.stack(
        [rivalry, *(sign * whole_query for sign in signs)]
    )  # what each is dotted with
    readings = torch.stack([side.reading(other, p) for (side, p), other in zip(places, facing, strict=True)])
    constant = (torch.stack(biases) * facing).sum(1)
    scores = run.score_rows(head.layer, run.positions[query, None])[head.number, 0, keys] * x.new_tensor(
        signs
    )
    value = torch.cat([scores.sum()[None], scores])
    readings, constant = (exact.to(x.dtype).to(x.device) for exact in (readings, constant))
    return Objective(outputs, head.layer, total, torch.ones_like(value), value, readings, constant)
