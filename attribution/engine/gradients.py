"""The backward pass: `dT/dx` at every depth, in the unmodified model and in the frozen one.

Each sublayer's step is written out, because autograd would hold every layer's patterns until the end.
The two gradients share each product with a weight matrix.
"""

from collections.abc import Container, Mapping
from dataclasses import dataclass
from functools import partial

import torch
from jaxtyping import Float, Int
from torch import Tensor

from attribution.engine.components import Components
from attribution.engine.forward import ForwardPass
from attribution.engine.objective import Objective
from attribution.engine.top_k import Largest
from attribution.models.sublayers.norm import NO_NORM
from attribution.models.sublayers.patterns import Tile
from graphs.schema.kinds import Kind

MOST_HEAD_EFFECTS = 20_000

ByDepth = Mapping[int, Float[Tensor, "position d_model"]]
ByBlock = Mapping[int, Float[Tensor, "position d_mlp"]]


@dataclass(frozen=True)
class Gradients:
    """They stop at the depth that the target reads. What comes later has no effect on it."""

    real: ByDepth  # at an odd depth, of what attention writes
    frozen: ByDepth  # with patterns and norm denominators frozen
    z: Mapping[int, Float[Tensor, "head position d_head"]]  # the real one of each head's `z`, by block
    neurons: ByBlock  # the real one of the neurons, in the blocks where it was kept. It saves a product
    triples: Int[Tensor, "n 4"]  # the layer, head, query and key of the largest `A dT/dA`
    triple_values: Float[Tensor, "n column"]  # that effect and the attention `A`, as `HeadEffects` has them
    attention_effect: Float[Tensor, ""]  # the summed size of that effect over all triples
    objective: Objective
    steps: int = 0  # over which `real` is integrated towards a twin
    is_open: bool = False  # as in `Integration`


def effects(components: Components, gradients: ByDepth) -> Float[Tensor, "component"]:
    """`dT/dx . c` for each component."""
    if components.depth not in gradients:
        return torch.zeros_like(components.activation)
    return components.dot(gradients[components.depth])


def backward(
    forward: ForwardPass, objective: Objective, depths: Container[int], only_real: bool = False
) -> Gradients:
    """Takes the objective's gradients down through the model, and keeps those at `depths`.

    With `only_real` it takes half the time, and finds no frozen gradients and no triples.
    """
    with torch.enable_grad():
        x = forward.stream(objective.depth).detach().requires_grad_()
        (real,) = torch.autograd.grad(objective.total(x), x)
    weighted = objective.weight[:, None] * objective.readings.vectors
    frozen = torch.zeros_like(real).index_add_(0, objective.readings.position, weighted)
    if objective.of_attention is not None:
        frozen = objective.of_attention.frozen

    pair = torch.stack([real] if only_real else [real, frozen])
    kept = {objective.depth: pair}
    z = {}
    neurons = {}
    # Only a basis that splits each sublayer reads the neurons. It freezes a post-norm, which this does not.
    keeps_neurons = forward.keeps_blocks and 1 in depths and not only_real
    strongest = Largest(0 if only_real else MOST_HEAD_EFFECTS)
    total = real.new_zeros(())
    for layer in reversed(range((objective.depth + 1) // 2)):
        block = forward.block(layer)
        at = forward.block_pass(layer)
        through_mlp = torch.zeros_like(pair)
        if 2 * layer + 2 <= objective.depth:
            through_mlp, of_neurons = block.mlp.backward(at.mlp, pair)
            if keeps_neurons and block.mlp.post_norm is NO_NORM:
                neurons[layer] = of_neurons.clone()
        written = block.after_attention(pair, through_mlp)
        through_heads, z[layer] = block.attention.backward(
            at.attention, written, partial(collect_triples, strongest, total, forward.first_position, layer)
        )
        pair = pair + through_mlp + through_heads
        kept |= {
            depth: found for depth, found in ((2 * layer + 1, written), (2 * layer, pair)) if depth in depths
        }
    return Gradients(
        {depth: found[0] for depth, found in kept.items()},
        {depth: found[1] for depth, found in kept.items() if not only_real},
        z,
        neurons,
        *strongest.result(n_axes=3, n_columns=2, like=real),
        total,
        objective,
    )


def collect_triples(
    strongest: Largest,
    total: Tensor,
    first: int,
    layer: int,
    tile: Tile,
    pattern: Tensor,
    effect: Tensor,
    *more: Tensor,
) -> None:
    """Collects a tile's largest effects and adds up their size, without self-attention and a bare sink."""
    effect.diagonal(tile.queries.start - tile.keys.start, 1, 2).zero_()
    if tile.keys.start < first:
        effect[:, :, 0] = 0
    total += torch.linalg.vector_norm(effect, 1)
    strongest.add(layer, (0, tile.queries.start, tile.keys.start), effect, pattern, *more)


def score_gradients(
    forward: ForwardPass,
    gradients: Gradients,
    layer: int,
    queries: list[int],
    scores: Float[Tensor, "head query key"],
    pattern: Float[Tensor, "head query key"],
) -> Float[Tensor, "head query key"]:
    """`dT/dscore`, given those queries' rows of scores and of attention."""
    by_attention = torch.zeros_like(pattern)
    values = forward.block_pass(layer).attention.heads.value
    if layer in gradients.z:
        by_attention = gradients.z[layer][:, queries] @ values.mT
    objective = gradients.objective
    first, *keys = objective.outputs
    if first.kind == Kind.HEAD_KEY and first.layer == layer and first.position in queries:
        cell = first.index, queries.index(first.position), first.key  # T is this attention times a constant
        least = torch.finfo(pattern.dtype).tiny
        by_attention[cell] = objective.readings.value[0] / pattern[cell].clamp(min=least)
    if objective.of_attention is not None and first.layer == layer and first.position in queries:
        by_attention[:, queries.index(first.position)] = objective.of_attention.by_pattern
    result = pattern * (by_attention - (pattern * by_attention).sum(-1, keepdim=True))
    if (cap := forward.block(layer).attention.soft_cap) is not None:
        result *= 1 - (scores / cap).tanh().square()
    if first.kind == Kind.QUERY and first.layer == layer + 1 and first.position in queries:
        for sign, key in zip((1, -1), keys, strict=False):  # T is this score, less its rival's
            result[first.index, queries.index(first.position), key.position] = sign
    return result
