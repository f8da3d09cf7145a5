"""Real runs in which only some features are left to the model, and all others are the baseline's."""

from collections import deque
from collections.abc import Callable
from typing import cast

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from attribution.engine.bases.basis import Basis
from attribution.engine.bases.residual import ResidualBasis
from attribution.engine.bases.transcoders import TranscoderBasis
from attribution.engine.components import Components, named
from attribution.engine.forward import ForwardPass
from attribution.engine.sublayer_writes import split_write, sublayer_pass
from attribution.models.runner import ActivationEdit, Stream, run
from attribution.models.sites import SublayerPass, module_of
from attribution.models.sublayers.attention import AttentionPass
from attribution.models.sublayers.feedforward import MlpPass
from dictionaries.sites import Sublayer
from dictionaries.splitting import is_listed, relisted, split_outputs
from graphs.schema.kinds import Kind

# For each of some components and each run: whether the run leaves it as the model computes it.
Keeps = Callable[[Components], Bool[Tensor, "run component"]]


def run_keeping(
    prompt: Basis, baseline: Basis, keeps: Keeps, n_runs: int, start: int
) -> Float[Tensor, "run n d_model"]:
    """`x_L` at the last positions, in runs where the features that are not kept are the baseline's.

    The two prompts are the same before `start`. Position 0 has no features, and goes with the errors.
    """
    edit: ActivationEdit
    if isinstance(prompt, ResidualBasis):
        edit = _PatchStreamFeatures(prompt, cast(ResidualBasis, baseline), keeps, n_runs, start)
    else:
        start = min(start, 1)  # a multi-token feature is found from every position
        both = cast(list[TranscoderBasis], [prompt, baseline])
        edit = _PatchSublayerFeatures(both[0], both[1], keeps, n_runs)
    forward = prompt.forward
    x = forward.residuals[0][start:].expand(n_runs, -1, -1)
    return run(forward.transformer, x, [edit], prefix=forward.prefix(start)).output


class _PatchStreamFeatures(ActivationEdit):
    """In each layer that has features the stream is split, and what is not kept is replaced.

    Token features would carry the prompt's token into a stream that no longer has it. So each residual is
    split with the tokens of the prompt that it is nearer to.
    """

    def __init__(
        self, prompt: ResidualBasis, baseline: ResidualBasis, keeps: Keeps, n_runs: int, start: int
    ) -> None:
        self._prompt = prompt
        self._baseline = baseline
        self._keeps = keeps
        self._start = start = max(start, 1)
        forward = prompt.forward
        differs = prompt.knows_tokens and not torch.equal(forward.tokens, baseline.forward.tokens)
        bases = [prompt, baseline] if differs else [prompt]
        rows = forward.positions[start:].repeat(n_runs)
        self._waiting: list[deque[Tensor]] = [deque() for _ in bases]
        self._splits = [
            basis.split(rows, map(deque.pop, [queue] * forward.n_layers))
            for basis, queue in zip(bases, self._waiting, strict=True)
        ]

    def stream(self, layer: int, x: Stream) -> Stream:
        if not layer:
            return x
        at_sink, x = x.tensor_split([self._start - len(self._prompt.forward.span) + x.shape[1]], dim=1)
        for queue in self._waiting:
            queue.append(x.flatten(0, 1))
        tables = list(map(next, self._splits))
        if not (layer in self._prompt.layers or self._prompt.knows_tokens):
            return torch.cat([at_sink, x], dim=1)

        forward = self._prompt.forward
        live = [
            _kept_in_own_run(table, self._keeps, x.shape[1], x[..., 0].numel()).view_as(x) for table in tables
        ]
        clean, other = (
            side.forward.residuals[layer][self._start :] for side in (self._prompt, self._baseline)
        )
        is_nearer = forward.centre(x - clean).norm(dim=-1) <= forward.centre(x - other).norm(dim=-1)
        table = self._baseline.components(2 * layer)
        held = [_total(table, kept, len(forward.span))[self._start :] for kept in self._keeps(table)]
        x = other + live[0].where(is_nearer[..., None], live[-1]) - torch.stack(held)
        at_sink = at_sink.where(
            _keeps_errors(self._keeps, forward), self._baseline.forward.residuals[layer][:1]
        )
        return torch.cat([at_sink, x], dim=1)


class _PatchSublayerFeatures(ActivationEdit):
    """Each sublayer that has a dictionary is split as it runs, and what is not kept is replaced."""

    def __init__(self, prompt: TranscoderBasis, baseline: TranscoderBasis, keeps: Keeps, n_runs: int) -> None:
        self._prompt = prompt
        self._baseline = baseline
        self._keeps = keeps
        self._n_runs = n_runs
        self._length = len(prompt.forward.span) - 1
        running: dict[Sublayer, SublayerPass] = {}
        split_rows = slice(-self._length, None)
        self._running = running
        self._splits = split_outputs(
            prompt.splits.dictionaries.values(),
            lambda site: running[site.sublayer].value(site.place)[:, split_rows],
        )
        self._older: list[tuple[Components, Components]] = []  # of the runs and of the baseline

    def write(self, depth: int, at: AttentionPass | MlpPass, write: Stream) -> Stream:
        prompt = self._prompt
        if (dictionary := prompt.splits.dictionaries.get(depth)) is None:
            return write
        forward = prompt.forward
        sublayer = SublayerPass(
            module_of(forward.block(dictionary.sublayer.block), dictionary.sublayer.kind), at
        )
        self._running[dictionary.sublayer] = sublayer
        split = next(self._splits)
        self._running.clear()

        held = self._baseline.splits[depth]
        if split.carried is not None:  # a feature that is replaced has to be listed on both sides
            listed = is_listed(prompt.splits[depth].split) | is_listed(held.split)
            split = relisted(split, listed.repeat(self._n_runs, 1))
        rows = torch.arange(self._n_runs * self._length, device=write.device)
        live = split_write(split, sublayer, rows, forward.centre, write.shape[1] - self._length)
        at_sink, write = write.tensor_split([-self._length], dim=1)

        keeps_errors = _keeps_errors(self._keeps, forward)  # a bias goes with them
        change = (
            self._replaced(live.table, held.table) + (held.bias - live.bias.reshape_as(write)) * ~keeps_errors
        )
        for older in self._older if depth in prompt.growing else ():
            change += self._replaced(*(prompt.later_write(table, depth) for table in older))
        if prompt.growing and dictionary.sublayer.kind == "mlp":
            self._older.append((live.table, held.table))
        of_baseline = sublayer_pass(self._baseline.forward, dictionary.sublayer).at.write[:1]
        return torch.cat([at_sink.where(keeps_errors, of_baseline), write + change], dim=1)

    def _replaced(self, live: Components, held: Components) -> Float[Tensor, "run position d_model"]:
        n_rows = self._n_runs * self._length
        taken = _kept_in_own_run(live, lambda table: ~self._keeps(table), self._length, n_rows)
        given = torch.stack([_total(held, ~kept, self._length + 1)[1:] for kept in self._keeps(held)])
        return given - taken.view_as(given)


def _keeps_errors(keeps: Keeps, forward: ForwardPass) -> Bool[Tensor, "run 1 1"]:
    names = named(Kind.ERROR, 1, forward.positions[:1])
    return keeps(Components.of(2, names, forward.residuals[0][:1]))[..., None]


def _kept_in_own_run(
    table: Components, keeps: Keeps, length: int, n_rows: int
) -> Float[Tensor, "row d_model"]:
    run: Int[Tensor, "component"] = table.position // length
    return _total(table, keeps(table).gather(0, run[None])[0], n_rows)


def _total(table: Components, kept: Bool[Tensor, "component"], n_rows: int) -> Float[Tensor, "row d_model"]:
    return table.where(kept).total(n_rows)
