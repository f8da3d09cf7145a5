"""Integrated gradients, and the gradients by which one traced prompt is set against its twin."""

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import replace

import torch
from jaxtyping import Float
from torch import Tensor

from attribution.engine.forward import ForwardPass
from attribution.engine.gradients import MOST_HEAD_EFFECTS, Gradients, backward, collect_triples
from attribution.engine.objective import Objective
from attribution.engine.top_k import Largest
from attribution.engine.writes import key_values

OfZ = Mapping[int, Float[Tensor, "head position d_head"]]


def integrated_gradients(
    gradients_at: Callable[[Tensor], Sequence[Tensor]], prompt: Tensor, baseline: Tensor, steps: int
) -> list[Tensor]:
    """The mean of some gradients at the midpoints of equal steps from a prompt's embeddings to a baseline's.

    With no steps they are the prompt's own.
    """
    points = [(step + 0.5) / steps for step in range(steps)] or [0.0]
    means: list[Tensor] = []
    for point in points:
        gradients = gradients_at(prompt.lerp(baseline, point))
        means = means or list(map(torch.zeros_like, gradients))
        for mean, gradient in zip(means, gradients, strict=True):
            mean.add_(gradient, alpha=1 / len(points))
    return means


def twin_gradients(
    forward: ForwardPass, twin: ForwardPass, objective: Objective, depths: Container[int], steps: int
) -> Gradients:
    """With `steps` the real gradients are integrated.

    The frozen gradients, and those of `z` that give QK terms their effects, stay the prompt's own.
    """
    alone = replace(backward(forward, objective, depths), neurons={})
    if not steps:
        return _with_triples(alone, forward, twin, alone.z)

    def gradients_at(embeddings: Tensor) -> list[Tensor]:
        between = ForwardPass(
            forward.transformer,
            forward.tokens.tolist(),
            keep_blocks=forward.keeps_blocks,
            n_blocks=(objective.depth + 1) // 2,
            streams=[embeddings],
        )
        found = backward(between, objective, depths, only_real=True)
        return [*found.real.values(), *found.z.values()]

    means = integrated_gradients(gradients_at, forward.residuals[0], twin.residuals[0], steps)
    real = dict(zip(alone.real, means, strict=False))
    z = dict(zip(alone.z, means[len(real) :], strict=True))
    return _with_triples(replace(alone, real=real), forward, twin, z)


def _with_triples(gradients: Gradients, forward: ForwardPass, twin: ForwardPass, z: OfZ) -> Gradients:
    """A triple's effect is that of the change in what its head takes from the key, `A (v[k] - v[0])`."""
    strongest = Largest(MOST_HEAD_EFFECTS)
    total = torch.zeros_like(gradients.attention_effect)
    for layer, gradient in z.items():
        attention = forward.block(layer).attention
        passes = [side.block_pass(layer).attention for side in (forward, twin)]
        for tile, twin_tile in zip(*(attention.tiles(at.heads) for at in passes), strict=True):
            read, twin_read = (gradient[:, tile.queries] @ key_values(at)[:, tile.keys].mT for at in passes)
            pattern = tile.pattern()
            twin_pattern = twin_tile.pattern()
            effect = pattern * read - twin_pattern * twin_read
            by_attention = (pattern - twin_pattern) * (read + twin_read) / 2
            collect_triples(strongest, total, layer, tile, pattern, effect, twin_pattern, by_attention)
    triples, values = strongest.result(n_axes=3, n_columns=4, like=total)
    return replace(gradients, triples=triples, triple_values=values, attention_effect=total)
