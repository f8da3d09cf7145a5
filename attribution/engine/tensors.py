"""A forward pass's tensors, by the names that the docs give them."""

from collections.abc import Callable

from torch import Tensor

from attribution.engine.forward import ForwardPass
from attribution.models.sublayers.attention import AttentionPass
from attribution.models.sublayers.routing import Routing


def _attention(forward: ForwardPass, layer: int) -> AttentionPass:
    return forward.block_pass(layer).attention


def _routing(forward: ForwardPass, layer: int) -> Routing:
    if (routing := forward.block_pass(layer).mlp.routing) is None:
        raise ValueError("the model is no mixture of experts, and has no router: choose another tensor")
    return routing


def _head_outputs(forward: ForwardPass, layer: int) -> Tensor:
    at = _attention(forward, layer)
    return forward.block(layer).attention.head_writes(at.z.transpose(0, 1), at.raw).transpose(0, 1)


# Positions come first, but in scores and patterns, which are head x query x key.
TENSORS: dict[str, Callable[[ForwardPass, int], Tensor]] = {
    "residual": lambda forward, layer: forward.residuals[layer],
    "query": lambda forward, layer: _attention(forward, layer).heads.query.transpose(0, 1),
    "key": lambda forward, layer: _attention(forward, layer).heads.key.transpose(0, 1),
    "value": lambda forward, layer: _attention(forward, layer).heads.value.transpose(0, 1),
    "scores": lambda forward, layer: forward.score_rows(layer, forward.positions),
    "pattern": lambda forward, layer: forward.pattern_rows(layer, forward.positions),
    "z": lambda forward, layer: _attention(forward, layer).z,
    "head_output": _head_outputs,
    "attention_output": lambda forward, layer: _attention(forward, layer).write,
    "mlp_input": lambda forward, layer: forward.block_pass(layer).mlp.input,
    "neurons": lambda forward, layer: forward.block(layer).mlp.activations(forward.block_pass(layer).mlp),
    "router_logits": lambda forward, layer: _routing(forward, layer).logits,
    "router_weights": lambda forward, layer: _routing(forward, layer).by_expert,
    "mlp_output": lambda forward, layer: forward.block_pass(layer).mlp.write,
    "logits": lambda forward, layer: forward.transformer.logits(forward.residuals[layer]),
}
