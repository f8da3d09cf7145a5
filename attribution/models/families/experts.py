"""The mixtures of experts in Llama's block: those of Mixtral, Qwen3, OLMoE, Granite and gpt-oss."""

from typing import Any

import torch
from torch import Tensor

from attribution.models.families.reader import WeightReader
from attribution.models.sublayers.experts import Experts
from attribution.models.sublayers.norm import Norm
from attribution.models.sublayers.routing import Router


def read_experts(mixture: Any, read: WeightReader, norm: Norm) -> Experts:
    """A router with no `norm_topk_prob` always renormalises."""
    gate = mixture.gate if hasattr(mixture, "gate") else mixture.router
    router = Router(read.linear(gate), gate.top_k, getattr(gate, "norm_topk_prob", True))
    experts = mixture.experts
    up, down = (read.matrix(experts, name) for name in ("gate_up_proj", "down_proj"))
    if not hasattr(experts, "limit"):  # they have no biases, and store each matrix as a `Linear` does
        up_bias, down_bias = (norm.bias.new_zeros(matrix.shape[:2]) for matrix in (up, down))
        return Experts(norm, experts.act_fn, router, up.mT, up_bias, down.mT, down_bias)

    def activation(gate: Tensor) -> Tensor:
        """gpt-oss's, which clamps both factors."""
        gate = gate.clamp(max=experts.limit)
        return gate * torch.sigmoid(gate * experts.alpha)

    def gated(up: Tensor) -> Tensor:
        return up.clamp(-experts.limit, experts.limit) + 1

    up_bias, down_bias = (read.weights(experts, name) for name in ("gate_up_proj_bias", "down_proj_bias"))
    return Experts(norm, activation, router, up, up_bias, down, down_bias, interleaves=True, gated=gated)
