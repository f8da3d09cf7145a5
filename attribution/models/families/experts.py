"""Mixtures of experts in Llama's block: Mixtral, Qwen3-MoE, OLMoE, Granite's and gpt-oss."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.models.llama.modeling_llama import rotate_half

from attribution.models.families import granite, llama, olmo2
from attribution.models.families.reader import WeightReader
from attribution.models.sublayers.experts import Experts
from attribution.models.sublayers.norm import Norm
from attribution.models.sublayers.routing import Router
from attribution.models.transformer import Transformer


def _gated_experts(
    router: Any, experts: Any, read: WeightReader, norm: Norm, renormalises: bool = True
) -> Experts:
    """They have no biases, and store each matrix as a `Linear` does."""
    up, down = (read.matrix(experts, name).mT for name in ("gate_up_proj", "down_proj"))
    up_bias, down_bias = (norm.bias.new_zeros(len(matrix), matrix.shape[2]) for matrix in (up, down))
    routes = Router(read.linear(router), router.top_k, renormalises)
    return Experts(norm, experts.act_fn, routes, up, up_bias, down, down_bias)


def _behind_gate(block: Any, read: WeightReader, norm: Norm) -> Experts:
    """Mixtral's router has no such option, and always renormalises."""
    mlp = block.mlp
    return _gated_experts(mlp.gate, mlp.experts, read, norm, getattr(mlp.gate, "norm_topk_prob", True))


def adapt_mixtral(model: Any, read: WeightReader) -> Transformer:
    return llama.adapt(model, read, lambda heads: {"window": model.config.sliding_window}, _behind_gate)


def adapt_qwen3(model: Any, read: WeightReader) -> Transformer:
    return llama.adapt(model, read, partial(llama.qwen3_extras, read), _behind_gate)


def adapt_olmoe(model: Any, read: WeightReader) -> Transformer:
    return llama.adapt(model, read, partial(olmo2.norms_across_heads, read), _behind_gate)


def adapt_granite(model: Any, read: WeightReader) -> Transformer:
    def experts(block: Any, read: WeightReader, norm: Norm) -> Experts:
        mixture = block.block_sparse_moe
        found = _gated_experts(mixture.router, mixture.experts, read, norm)
        return replace(found, gain=block.residual_multiplier)

    return granite.adapt(model, read, experts)


def _clamped_experts(block: Any, read: WeightReader, norm: Norm) -> Experts:
    router, experts = block.mlp.router, block.mlp.experts

    def activation(gate: Tensor) -> Tensor:
        gate = gate.clamp(max=experts.limit)
        return gate * torch.sigmoid(gate * experts.alpha)

    return Experts(
        norm,
        activation,
        Router(read.linear(router), router.top_k, renormalises=True),
        up=read.matrix(experts, "gate_up_proj"),
        up_bias=read.weights(experts, "gate_up_proj_bias"),
        down=read.matrix(experts, "down_proj"),
        down_bias=read.weights(experts, "down_proj_bias"),
        interleaves=True,
        gated=lambda up: up.clamp(-experts.limit, experts.limit) + 1,
    )


def adapt_gpt_oss(model: Any, read: WeightReader) -> Transformer:
    def angles(like: Tensor, positions: Tensor) -> list[Tensor]:
        """It gives each pair of coordinates its angle once."""
        return [half.repeat(1, 1, 2) for half in model.model.rotary_emb(like, positions)]

    def extras(heads: Any) -> dict[str, Any]:
        return {
            "window": heads.sliding_window,
            "sink_logits": read.weights(heads, "sinks"),
            "rotation": turns,
        }

    turns = read.rotary(angles, rotate_half)
    return llama.adapt(model, read, extras, _clamped_experts)
