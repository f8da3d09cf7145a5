"""The gradients by which a prompt is set against its twin: the prompt's own, or integrated ones."""

from collections.abc import Container, Mapping
from dataclasses import replace

import torch
from jaxtyping import Float
from torch import Tensor

from attribution.engine.batches import midpoints
from attribution.engine.forward import ForwardPass
from attribution.engine.gradients import MOST_HEAD_EFFECTS, Gradients, backward, collect_triples
from attribution.engine.objective import Objective
from attribution.engine.top_k import Largest
from attribution.engine.writes import key_values

OfZ = Mapping[int, Float[Tensor, "head position d_head"]]


def twin_gradients(
    forward: ForwardPass, twin: ForwardPass, objective: Objective, depths: Container[int], steps: int
) -> Gradients:
    """With `steps`, the real gradients are their mean at that many points between the two embeddings.

    The frozen gradients, and those of `z` that give QK terms their effects, stay the prompt's own.
    """
    alone = replace(backward(forward, objective, depths), neurons={})
    real = alone.real
    z = alone.z
    if steps:
        real = {depth: torch.zeros_like(gradient) for depth, gradient in real.items()}
        z = {layer: torch.zeros_like(gradient) for layer, gradient in z.items()}
    for point in midpoints(steps) if steps else ():
        between = ForwardPass(
            forward.transformer,
            forward.tokens.tolist(),
            keep_blocks=forward.keeps_blocks,
            n_blocks=(objective.depth + 1) // 2,
            streams=[forward.residuals[0].lerp(twin.residuals[0], point)],
        )
        found = backward(between, objective, depths, only_real=True)
        for means, gradients in ((real, found.real), (z, found.z)):
            for key, mean in means.items():
                mean.add_(gradients[key], alpha=1 / steps)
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
