"""Real runs in which only some features are left to the model, and all others are the baseline's."""

from collections import deque
from collections.abc import Callable, Container
from dataclasses import replace

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from attribution.engine.bases.residual import ResidualBasis
from attribution.engine.components import Components

# For each of some components and each run: whether the run leaves it as the model computes it.
Keeps = Callable[[Components], Bool[Tensor, "run component"]]


def run_with_features(
    own: ResidualBasis, baseline: ResidualBasis, keeps: Keeps, n_runs: int, layers: Container[int], start: int
) -> Float[Tensor, "run d_model"]:
    """`x_L` at the last position. In each of `layers` the stream is split, and what is not kept is replaced.

    The two prompts are the same before `start`. Token features would carry the prompt's token into a stream
    that no longer has it. So each residual is split with the tokens of the prompt that it is nearer to.
    """
    forward = own.forward
    positions = forward.positions[start:]
    rows = positions.repeat(n_runs)
    differs = own.knows_tokens and not torch.equal(forward.tokens, baseline.forward.tokens)
    bases = [own, baseline] if differs else [own]
    waiting: list[deque[Tensor]] = [deque() for _ in bases]
    splits = [
        basis.split(rows, map(deque.pop, [queue] * forward.n_layers))
        for basis, queue in zip(bases, waiting, strict=True)
    ]
    x = forward.residuals[0][start:].expand(n_runs, -1, -1)
    for layer in range(1, forward.n_layers + 1):
        x = forward.rerun_block(layer - 1, x).output
        for queue in waiting:
            queue.append(x.flatten(0, 1))
        tables = list(map(next, splits))
        if layer not in layers:
            continue
        live = [_kept_in_own_run(table, keeps, len(positions), len(rows)).view_as(x) for table in tables]
        clean, other = (basis.forward.residuals[layer][start:] for basis in (own, baseline))
        is_nearer = forward.centre(x - clean).norm(dim=-1) <= forward.centre(x - other).norm(dim=-1)
        table = baseline.components(2 * layer)
        held = [_total(table, kept, len(forward.span))[start:] for kept in keeps(table)]
        x = other + live[0].where(is_nearer[..., None], live[-1]) - torch.stack(held)
    return x[:, -1]


def _kept_in_own_run(
    table: Components, keeps: Keeps, length: int, n_rows: int
) -> Float[Tensor, "row d_model"]:
    run: Int[Tensor, "component"] = table.position // length
    return _total(table, keeps(table).gather(0, run[None])[0], n_rows)


def _total(table: Components, kept: Bool[Tensor, "component"], n_rows: int) -> Float[Tensor, "row d_model"]:
    columns = {name: getattr(table, name)[kept] for name in ("names", "activation", "row")}
    return replace(table, **columns).total(n_rows)
