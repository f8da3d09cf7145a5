"""Which heads a graph puts first before any of them is tested."""

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from attribution.engine.forward import ForwardPass
from attribution.engine.objective import log_odds_objective, value_on
from attribution.models.runner import run
from attribution.tracing.nodes import to_numpy
from attribution.tracing.objectives import TracedTarget, odds_tokens
from attribution.tracing.request import TraceRequest
from graphs.schema.tables import HeadEffects, Ranking, taken
from graphs.schema.why import LEAST_LOOK

_MOST = 200


def rank_changes(changes: HeadEffects) -> Ranking:
    """Against a twin: the largest changes, with one key for each head and query."""
    _, firsts = np.unique(np.stack([changes.layer, changes.head, changes.query]), axis=1, return_index=True)
    table = Ranking(changes.layer, changes.head, changes.query, changes.key, changes.effect)
    return taken(table, np.sort(firsts)[:_MOST])


def rank_heads(forward: ForwardPass, request: TraceRequest, target: TracedTarget) -> Ranking:
    """By `dT/dz . (z - mean z)` where the target is read, with the mean over the prompt's own positions.

    What a head writes everywhere says nothing about this place. For plain tokens `T` is their log-odds.
    """
    outputs = target.objective.outputs
    queries = sorted({p for node in outputs for p in (node.position, node.key) if p > forward.first_position})
    if not (queries and target.gradients.z):
        return Ranking(none := np.empty(0, np.int32), none, none, none, np.empty(0))
    if tokens := odds_tokens(forward, request):
        gradients = _log_odds_gradients(forward, request.position, tokens)
    else:
        gradients = [of_z[:, queries] for _, of_z in sorted(target.gradients.z.items())]

    rows = forward.positions[queries]
    is_other = (forward.positions >= forward.first_position) & (forward.positions != rows[:, None])
    effects, keys = [], []
    for layer, gradient in enumerate(gradients):
        at = forward.block_pass(layer).attention
        pattern = forward.pattern_rows(layer, rows)
        by_key = pattern * (gradient @ (at.heads.value - at.z[: queries[-1] + 1].mean(0)[:, None]).mT)
        best = by_key.where(is_other & (pattern >= LEAST_LOOK), -torch.inf).max(-1)
        effects.append(by_key.sum(-1).where(best.values.isfinite(), -torch.inf))
        keys.append(best.indices)
    effect, key = to_numpy(torch.stack(effects)), to_numpy(torch.stack(keys))
    order = np.argsort(-effect.ravel(), kind="stable")[: min(_MOST, np.isfinite(effect).sum())]
    layers, heads, row = cells = np.unravel_index(order, effect.shape)
    return Ranking(layers, heads, np.take(queries, row), key[cells], effect[cells])


def _log_odds_gradients(
    forward: ForwardPass, position: int, tokens: list[int]
) -> list[Float[Tensor, "head 1 d_head"]]:
    """Of each layer's `z` at the position. Only that position is run, since no earlier one reads it."""
    objective = log_odds_objective(forward, position, tokens)
    prefix = forward.prefix(position)
    with torch.enable_grad():
        x = forward.residuals[0][position : position + 1].detach().requires_grad_()
        last, z = run(
            forward.transformer,
            x,
            record=lambda _, done: done.attention.z,
            prefix=prefix,
            length=forward.span.stop,
        )
        stream = torch.cat([last, forward.residuals[-1][position + 1 :]])
        gradients = torch.autograd.grad(value_on(forward, objective, stream[None]), z)
    return [gradient.transpose(0, 1) for gradient in gradients]
