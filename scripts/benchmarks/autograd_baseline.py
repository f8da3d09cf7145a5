"""Edges by the usual method, for trace.py to compare the closed form with.

It is Hugging Face's block with its attention pattern and norm denominators detached, and one vectorised
backward pass for each batch of targets.
"""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AutoModelForCausalLM

import attribution


def frozen_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, scaling: float, **_: Any
) -> tuple[Tensor, None]:
    key, value = (x.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for x in (key, value))
    scores = query.detach() @ key.detach().mT * scaling
    pattern = scores.where(torch.ones_like(scores, dtype=torch.bool).tril(), -torch.inf).softmax(-1)
    return (pattern @ value).transpose(1, 2), None


def frozen_norm(norm: Any, inputs: tuple[Tensor], output: Tensor) -> Tensor:
    is_layer_norm = isinstance(norm, torch.nn.LayerNorm)
    x = inputs[0] - inputs[0].mean(-1, keepdim=True) if is_layer_norm else inputs[0]
    variance = x.detach().square().mean(-1, keepdim=True)
    gain = norm.weight * (variance + (norm.eps if is_layer_norm else norm.variance_epsilon)).rsqrt()
    return x * gain + norm.bias if is_layer_norm else x * gain


def frozen_pass(model: Any, token_ids: list[int]) -> list[tuple[Tensor, Tensor]]:
    """Each block's input and output, joined by autograd."""
    ends: list[tuple[Tensor, Tensor]] = []
    with ExitStack() as hooks:
        for module in model.modules():
            if "Norm" in type(module).__name__:
                hooks.enter_context(module.register_forward_hook(frozen_norm))
            elif hasattr(module, "mlp"):
                hooks.enter_context(module.register_forward_hook(lambda _, i, o: ends.append((i[0], o))))
        embedded = model.get_input_embeddings()(torch.tensor([token_ids], device=model.device))
        model.base_model(inputs_embeds=embedded.requires_grad_(), use_cache=False)
    return ends


def stacked(run: attribution.Run, layer: int, names: list[str]) -> tuple[Tensor, Tensor]:
    """The named components' vectors and positions."""
    components = run.components(layer)
    vectors = torch.stack([components[name] for name in names])
    return vectors, torch.tensor([int(name.split("@")[1]) for name in names], device=vectors.device)


def autograd_edges(
    ends: tuple[Tensor, Tensor], sources: tuple[Tensor, Tensor], targets: tuple[Tensor, Tensor], batch: int
) -> Tensor:
    x, y = ends
    by_position = [sources[0][sources[1] == position] for position in range(x.shape[1])]
    columns = []
    for readings, positions in zip(targets[0].split(batch), targets[1].split(batch), strict=True):
        seeds = y.new_zeros(len(readings), *y.shape)
        seeds[torch.arange(len(readings)), 0, positions] = readings
        gradients = torch.vmap(lambda seed: torch.autograd.grad(y, x, seed, retain_graph=True)[0])(seeds)
        columns.append(torch.cat([vectors @ gradients[:, 0, p].T for p, vectors in enumerate(by_position)]))
    return torch.cat(columns, dim=1)


class Baseline:
    """It starts from the same components as `run.edges`, and ends with the same matrices."""

    def __init__(self, model: str, run: attribution.Run, ours: list[attribution.LayerEdges]) -> None:
        AttentionInterface.register("frozen", frozen_attention)
        frozen = AutoModelForCausalLM.from_pretrained(model, dtype="float32", attn_implementation="frozen")
        self._ends = frozen_pass(frozen.to(ours[0].weights.device).requires_grad_(False), run.token_ids)
        self._sources = [stacked(run, layer, edges.sources) for layer, edges in enumerate(ours)]
        self._targets = [stacked(run, layer + 1, edges.targets) for layer, edges in enumerate(ours)]

    def edges(self, layer: int, batch: int) -> Tensor:
        return autograd_edges(self._ends[layer], self._sources[layer], self._targets[layer], batch)
