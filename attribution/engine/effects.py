"""First-order effects on the target, for every component and every (head, query, key)."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from attribution.engine.activations import Activations
from attribution.engine.arrays import to_numpy
from attribution.engine.frozen import FrozenBlock
from attribution.engine.targets import Logits, frozen_readings, logit_values
from graphs.tables import HeadEffects
from graphs.terms import largest

MOST_HEAD_EFFECTS = 20_000


@dataclass(frozen=True)
class Gradients:
    """Of the weighted sum of the target logits."""

    stream: Sequence[Float[Tensor, "position d_model"]]  # by x_0..x_L, in the unmodified model
    frozen: Sequence[Float[Tensor, "position d_model"]]  # the same, with patterns and norms frozen
    patterns: Sequence[Float[Tensor, "head query key"]]


def backward(run: Activations, blocks: Sequence[FrozenBlock], logits: Logits) -> Gradients:
    with torch.enable_grad():
        target = logits.weight @ logit_values(run, logits)
    gradients = torch.autograd.grad(target, [*run.stream, *(block.pattern for block in run.passes)])

    frozen = [torch.zeros_like(gradients[0])]
    frozen[0][-1] = logits.weight @ frozen_readings(run, logits)
    for block in reversed(blocks):
        frozen.insert(0, block.pull_back(frozen[0]))
    return Gradients(gradients[: len(run.stream)], frozen, gradients[len(run.stream) :])


def head_effects(run: Activations, gradients: Gradients) -> HeadEffects:
    """The triples that are largest in `A dT/dA`, without the sink and self-attention."""
    n = len(run.token_ids) - 1
    query, key = (torch.tril_indices(n, n, offset=-1) + 1).to(run.model.device)
    layers = []
    for layer, (block, gradient) in enumerate(zip(run.passes, gradients.patterns, strict=True)):
        attention = block.pattern[:, query, key].flatten()
        effect = attention * gradient[:, query, key].flatten()
        top = effect.abs().topk(min(MOST_HEAD_EFFECTS, len(effect))).indices
        head, pair = top // max(len(query), 1), top % max(len(query), 1)
        layers.append(
            (torch.full_like(top, layer), head, query[pair], key[pair], attention[top], effect[top])
        )
    columns = [np.concatenate([to_numpy(part) for part in column]) for column in zip(*layers, strict=True)]
    order = largest(columns[-1], MOST_HEAD_EFFECTS)
    return HeadEffects(*(column[order] for column in columns))
