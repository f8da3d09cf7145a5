"""Integrated gradients, and the gradients by which one traced prompt is set against its twin."""

from bisect import insort
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from attribution.engine.blended_routing import blended
from attribution.engine.forward import ForwardPass
from attribution.engine.gradients import MOST_HEAD_EFFECTS, Gradients, backward, collect_triples
from attribution.engine.objective import Objective
from attribution.engine.top_k import Largest
from attribution.engine.writes import key_values
from attribution.inputs.defaults import STEPS
from attribution.models.sublayers.experts import routing_of

OfZ = Mapping[int, Float[Tensor, "head position d_head"]]


# From some prompts' rows and embeddings: their targets' values, and gradients, the embeddings' first.
GradientsAt = Callable[[list[int], Tensor], tuple[Float[Tensor, "row"], Sequence[Tensor]]]

_TOLERANCE = 0.05  # of the range that the target covers between a prompt and its baseline
_ROUNDING = 100  # of the target's last digits
_MOST_STEPS = 65


@dataclass
class _Step:
    """A piece of the line from the prompt, at 0, to the baseline, at 1. Its midpoint stands for it."""

    middle: float
    width: float
    value: float = 0.0  # of the target
    slope: float = 0.0


class Integration(NamedTuple):
    gradients: list[Tensor]
    steps: list[int]  # by prompt
    is_open: list[bool]  # its sum does not close, though steps were added to the limit


def integrated_gradients(
    gradients_at: GradientsAt,
    prompts: Float[Tensor, "batch position d_model"],
    baselines: Float[Tensor, "batch position d_model"],
    ends: Float[Tensor, "2 batch"],
    steps: int | None,
) -> Integration:
    """The mean of some gradients along the line from each prompt's embeddings to its baseline's.

    `ends` are the target's values on the two. That many equal `steps` are taken, and with 0 the gradients are
    the prompts' own. With `None`, a prompt's worst step is then split in three until its sum closes.
    """
    means: list[Tensor] = []

    def add(chosen: Mapping[int, _Step], share: float = 1.0) -> None:
        """Adds the gradients at one step of each of these prompts, for that share of its width."""
        rows = list(chosen)
        middles, widths = prompts.new_tensor([(step.middle, step.width) for step in chosen.values()]).T
        values, gradients = gradients_at(rows, prompts[rows].lerp(baselines[rows], middles[:, None, None]))
        slopes = (gradients[0] * (baselines[rows] - prompts[rows])).sum((1, 2))
        for step, value, slope in zip(chosen.values(), values.tolist(), slopes.tolist(), strict=True):
            step.value, step.slope = value, slope
        means[:] = means or map(torch.zeros_like, gradients)
        for mean, gradient in zip(means, gradients, strict=True):
            for row, width, part in zip(rows, widths.tolist(), gradient, strict=True):
                mean[row].add_(part, alpha=share * width)

    n = STEPS if steps is None else steps
    lines = [[_Step((i + 0.5) / n, 1 / n) for i in range(n)] or [_Step(0.0, 1.0)] for _ in prompts]
    for together in zip(*lines, strict=True):
        add(dict(enumerate(together)))
    if steps is not None:
        return Integration(means, [steps] * len(lines), [False] * len(lines))

    eps = torch.finfo(prompts.dtype).eps
    while True:
        worst = [_worst_step(line, end, eps) for line, end in zip(lines, ends.T.tolist(), strict=True)]
        split = {row: step for row, step in enumerate(worst) if step and len(lines[row]) < _MOST_STEPS}
        if not split:
            return Integration(means, list(map(len, lines)), list(map(bool, worst)))
        add(split, -2 / 3)  # running its midpoint again spares keeping every step's gradients
        for step in split.values():
            step.width /= 3
        for side in (-1, 1):
            add(new := {row: _Step(s.middle + side * s.width, s.width) for row, s in split.items()})
            for row, step in new.items():
                insort(lines[row], step, key=lambda step: step.middle)


def _worst_step(line: Sequence[_Step], ends: Sequence[float], eps: float) -> _Step | None:
    """The wider of the two steps between whose midpoints the slopes miss most, unless their sum closes."""
    points = [_Step(0.0, 0.0, ends[0]), *line, _Step(1.0, 0.0, ends[1])]
    pairs = list(pairwise(points))
    misses = [b.value - a.value - (a.slope * a.width + b.slope * b.width) / 2 for a, b in pairs]
    values = [point.value for point in points]
    allowed = _TOLERANCE * (max(values) - min(values)) + _ROUNDING * eps * max(map(abs, values))
    if not abs(sum(misses)) > allowed:  # no step mends a NaN
        return None
    _, pair = max(zip(misses, pairs, strict=True), key=lambda found: abs(found[0]))
    return max(pair, key=lambda step: (step.width, abs(step.slope)))


def twin_gradients(
    forward: ForwardPass, twin: ForwardPass, objective: Objective, depths: Container[int], steps: int | None
) -> Gradients:
    """Unless `steps` is 0, the real gradients are integrated.

    The frozen gradients, and those of `z` that give QK terms their effects, stay the prompt's own.
    """
    alone = replace(backward(forward, objective, depths), neurons={})
    if steps == 0:
        return _with_triples(alone, forward, twin, alone.z)

    def value(done: ForwardPass) -> Tensor:
        return objective.total(done.stream(objective.depth)).reshape(1)

    mixtures = range(forward.n_layers if forward.transformer.blocks.shape.n_experts else 0)
    routers = [
        torch.stack([routing_of(side.block_pass(layer).mlp).logits for side in (forward, twin)])
        for layer in mixtures
    ]
    transformer = blended(forward.transformer, routers)

    def gradients_at(rows: list[int], embeddings: Tensor) -> tuple[Tensor, list[Tensor]]:
        between = ForwardPass(
            transformer,
            forward.tokens.tolist(),
            keep_blocks=forward.keeps_blocks,
            n_blocks=(objective.depth + 1) // 2,
            streams=[embeddings[0]],
        )
        found = backward(between, objective, depths, only_real=True)
        gradients = *(found.real[depth] for depth in sorted(alone.real)), *found.z.values()
        return value(between), [gradient[None] for gradient in gradients]

    ends = torch.stack([value(forward), value(twin)])
    found = integrated_gradients(
        gradients_at, forward.residuals[0][None], twin.residuals[0][None], ends, steps
    )
    means = [mean[0] for mean in found.gradients]
    real = dict(zip(sorted(alone.real), means, strict=False))
    z = dict(zip(alone.z, means[len(real) :], strict=True))
    integrated = replace(alone, real=real, steps=found.steps[0], is_open=found.is_open[0])
    return _with_triples(integrated, forward, twin, z)


def _with_triples(gradients: Gradients, forward: ForwardPass, twin: ForwardPass, z: OfZ) -> Gradients:
    """A triple's effect is that of the change in what its head takes from the key, `A (v[k] - v[0])`."""
    strongest = Largest(MOST_HEAD_EFFECTS)
    total = torch.zeros_like(gradients.attention_effect)
    collect = partial(collect_triples, strongest, total, forward.first_position)
    for layer, gradient in z.items():
        attention = forward.block(layer).attention
        passes = [side.block_pass(layer).attention for side in (forward, twin)]
        for tile, twin_tile in zip(*(attention.tiles(at.heads) for at in passes), strict=True):
            read, twin_read = (gradient[:, tile.queries] @ key_values(at)[:, tile.keys].mT for at in passes)
            pattern = tile.pattern()
            twin_pattern = twin_tile.pattern()
            effect = pattern * read - twin_pattern * twin_read
            by_attention = (pattern - twin_pattern) * (read + twin_read) / 2
            collect(layer, tile, pattern, effect, twin_pattern, by_attention)
    triples, values = strongest.result(n_axes=3, n_columns=4, like=total)
    return replace(gradients, triples=triples, triple_values=values, attention_effect=total)
