"""Real runs in which only some features are left to the model, and all others are the baseline's."""

from collections import deque
from collections.abc import Container, Iterable, Iterator
from typing import Protocol

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from attribution.engine.bases.basis import Basis, Keeps
from attribution.engine.coded_writes import CodedWrites, coded_write
from attribution.engine.components import Components
from attribution.engine.forward import ForwardPass
from attribution.models.sites import SublayerPass
from attribution.models.sublayers.block import BlockPass
from dictionaries.sites import Sublayer
from dictionaries.splitting import is_listed, relisted, split_outputs
from graphs.schema.kinds import ERRORS


class Splitting(Protocol):
    """A basis that can split any residual stream into its features."""

    @property
    def forward(self) -> ForwardPass: ...

    @property
    def layers(self) -> Container[int]: ...

    @property
    def knows_tokens(self) -> bool: ...

    def components(self, depth: int) -> Components: ...

    def split(self, positions: Int[Tensor, "row"], residuals: Iterable[Tensor]) -> Iterator[Components]: ...


def run_with_features(
    basis: Splitting, baseline: Splitting, keeps: Keeps, n_runs: int, start: int
) -> Float[Tensor, "run d_model"]:
    """In each layer that has features the stream is split, and what is not kept is replaced.

    Token features would carry the prompt's token into a stream that no longer has it. So each residual is
    split with the tokens of the prompt that it is nearer to.
    """
    forward = basis.forward
    positions = forward.positions[start:]
    rows = positions.repeat(n_runs)
    differs = basis.knows_tokens and not torch.equal(forward.tokens, baseline.forward.tokens)
    bases = [basis, baseline] if differs else [basis]
    waiting: list[deque[Tensor]] = [deque() for _ in bases]
    splits = [
        side.split(rows, map(deque.pop, [queue] * forward.n_layers))
        for side, queue in zip(bases, waiting, strict=True)
    ]
    x = forward.residuals[0][start:].expand(n_runs, -1, -1)
    for layer in range(1, forward.n_layers + 1):
        x = forward.rerun_block(layer - 1, x).output
        for queue in waiting:
            queue.append(x.flatten(0, 1))
        tables = list(map(next, splits))
        if not (layer in basis.layers or basis.knows_tokens):
            continue
        live = [_kept_in_own_run(table, keeps, len(positions), len(rows)).view_as(x) for table in tables]
        clean, other = (side.forward.residuals[layer][start:] for side in (basis, baseline))
        is_nearer = forward.centre(x - clean).norm(dim=-1) <= forward.centre(x - other).norm(dim=-1)
        table = baseline.components(2 * layer)
        held = [_total(table, kept, len(forward.span))[start:] for kept in keeps(table)]
        x = other + live[0].where(is_nearer[..., None], live[-1]) - torch.stack(held)
    return x[:, -1]


def run_with_sublayer_features(
    basis: Basis, prompt: CodedWrites, baseline: CodedWrites, keeps: Keeps, n_runs: int
) -> Float[Tensor, "run d_model"]:
    """Each sublayer that has a dictionary is split as it runs, and what is not kept is replaced."""
    forward = basis.forward
    dictionaries = prompt.dictionaries
    length = len(forward.span) - 1
    rows = torch.arange(n_runs * length, device=forward.positions.device)
    running: dict[Sublayer, SublayerPass] = {}
    splits = split_outputs(dictionaries.values(), lambda site: running[site.sublayer].value(site.place))
    tables: list[tuple[Components, Components]] = []  # of the runs and of the baseline

    def replaced(live: Components, held: Components) -> Float[Tensor, "run position d_model"]:
        taken = _kept_in_own_run(live, lambda table: ~keeps(table), length, len(rows))
        given = torch.stack([_total(held, ~kept, length + 1)[1:] for kept in keeps(held)])
        return given - taken.view_as(given)

    def change(sublayer: Sublayer, done: BlockPass) -> Float[Tensor, "run position d_model"]:
        running[sublayer] = SublayerPass.of(forward.block(sublayer.block), done, sublayer.kind)
        split = next(splits)
        held = baseline[sublayer.depth]
        if split.carried is not None:  # a feature that is replaced has to be listed on both sides
            listed = is_listed(prompt[sublayer.depth].split) | is_listed(held.split)
            split = relisted(split, listed.repeat(n_runs, 1))
        live = coded_write(split, running[sublayer], rows, forward.centre, 0)
        running.clear()
        keeps_errors = keeps(held.table[held.table.is_among(ERRORS)])[:, :, None]  # a bias goes with them
        total = (
            replaced(live.table, held.table)
            + (held.bias - live.bias.unflatten(0, (n_runs, -1))) * ~keeps_errors
        )
        for older in tables if sublayer.depth in basis.growing else ():
            total += replaced(*(basis.later_write(table, sublayer.depth) for table in older))
        if basis.growing and sublayer.kind == "mlp":
            tables.append((live.table, held.table))
        return total

    x = forward.residuals[0][1:].expand(n_runs, -1, -1)
    for layer in range(forward.n_layers):
        done = forward.rerun_block(layer, x)
        if 2 * layer + 1 in dictionaries:
            done = forward.rerun_block(layer, x, change(Sublayer(layer, "attention"), done))
        x = done.output + (change(Sublayer(layer, "mlp"), done) if 2 * layer + 2 in dictionaries else 0)
    return x[:, -1]


def _kept_in_own_run(
    table: Components, keeps: Keeps, length: int, n_rows: int
) -> Float[Tensor, "row d_model"]:
    run: Int[Tensor, "component"] = table.position // length
    return _total(table, keeps(table).gather(0, run[None])[0], n_rows)


def _total(table: Components, kept: Bool[Tensor, "component"], n_rows: int) -> Float[Tensor, "row d_model"]:
    return table.where(kept).total(n_rows)
