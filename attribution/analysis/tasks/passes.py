"""A task's prompts through the model, a batch at a time, beside their twins or the task's mean."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from attribution.analysis.tasks.cases import Case, Rows
from attribution.analysis.tasks.places import SINK
from attribution.analysis.tasks.schedule import BatchSizes, Schedule, Work
from attribution.analysis.tasks.sums import Key, Sums
from attribution.analysis.tasks.task_places import positions_in
from attribution.interventions.batches import BatchGradients, BatchPass, Contrasted, run_batch
from attribution.interventions.patches import Features, Patch, patched
from attribution.models.model import Model
from attribution.tracing.memory import Budget, edge_batch_size, patched_runs, task_batch_size
from attribution.tracing.state import PromptState
from dictionaries.attached import Attached
from dictionaries.distributed import World
from graphs.schema.names import NodeName
from graphs.schema.wiring import Wiring

_KEPT_BYTES = 2**28

StateOf = Callable[[Sequence[int], Sequence[Tensor]], PromptState]  # from a prompt's tokens and residuals


@dataclass(frozen=True)
class Passes:
    """What every stage of a task works with. By default it works in this process alone, and saves nothing."""

    model: Model
    dictionaries: Attached | None
    state_of: StateOf
    budget_of: Callable[[Sequence[int]], Budget]
    rows: Rows
    steps: int | None = None
    schedule: Schedule = field(default_factory=lambda: Schedule(World()))
    with_neurons: Sequence[int] = ()  # the layers whose neurons' activations the passes hold
    # By a batch's cases. They are kept from one stage for the next only if all of them fit.
    kept_gradients: dict[tuple[Case, ...], BatchGradients] = field(default_factory=dict)
    _sizes: dict[bool, BatchSizes] = field(default_factory=dict, init=False)

    @cached_property
    def wiring(self) -> Wiring:
        return Wiring.of(self.model.extent())

    @property
    def writers(self) -> list[NodeName]:
        return self.wiring.sources

    @property
    def sums(self) -> Sums:
        """Those of all prompts so far."""
        return self.schedule.sums

    def sizes(self, of_edges: bool = False) -> BatchSizes:
        """It refuses prompts that do not fit. Free memory varies, so they are found once for all stages."""
        if of_edges not in self._sizes:
            cases = {case.shape: case for case in self.rows.cases}
            found = {shape: self._size(case, of_edges) for shape, case in cases.items()}
            self._sizes[of_edges] = self.schedule.agreed(found)
        return self._sizes[of_edges]

    def run(self, stage: str, cases: Sequence[Case], work: Work, title: str | None = None) -> None:
        self.schedule.run(stage, cases, work, self.sizes(), title)

    def prompts(self, cases: Sequence[Case]) -> BatchPass:
        return run_batch(self.model.transformer, self._tensor([c.tokens for c in cases]), self.with_neurons)

    def twins(self, cases: Sequence[Case]) -> BatchPass:
        return run_batch(self.model.transformer, self._tensor([c.twin for c in cases]), self.with_neurons)

    def branches(self, cases: Sequence[Case]) -> Iterator[tuple[Sequence[Case], Contrasted]]:
        """The batch beside its baselines, and then its rivals if it has any."""
        return ((branch, self.contrasted(branch)) for branch in branches_of(cases))

    def patched(
        self,
        cases: Sequence[Case],
        batch: Contrasted,
        patches: Sequence[Patch],
        features: Features | None = None,
    ) -> Float[Tensor, "patch batch"]:
        """As many patches share a run as fit, and as make it faster."""
        n = len(cases[0].tokens)
        has_receivers = any(patch.receivers for patch in patches)
        rows = patched_runs(self.model, self.budget_of(cases[0].tokens), n, n - batch.start, has_receivers)
        return patched(batch, patches, positions_in(cases), max(1, rows // len(cases)), features)

    def contrasted(self, cases: Sequence[Case], by_zeros: bool = False) -> Contrasted:
        prompts = self.prompts(cases)
        firsts = [self.model.extent(case.tokens).first_position for case in cases]
        start = min(firsts)
        if by_zeros:
            baseline, start = prompts.zeros(), 0
        elif cases[0].twin:
            twins = self._tensor([case.twin for case in cases])
            baseline = self.twins(cases)
            start = int((twins != self._tensor([case.tokens for case in cases])).any(0).byte().argmax())
        else:
            baseline = self._means(cases)
        has_bare_sink = self._tensor([firsts])[0].bool()
        metrics = [case.metric for case in cases]
        return Contrasted(self.model.transformer, metrics, prompts, baseline, start, has_bare_sink)

    def gradients(self, cases: Sequence[Case], batch: Contrasted, keep: bool = False) -> BatchGradients:
        found = self.kept_gradients.pop(tuple(cases), None) or batch.gradients(
            self.steps, bool(cases[0].twin)
        )
        if keep:
            self.kept_gradients[tuple(cases)] = found
        return found

    def can_keep_gradients(self, cases: Sequence[Case]) -> bool:
        per_token = 3 * self.model.n_layers * self.model.d_model * self.model.dtype.itemsize
        return per_token * sum(len(b.tokens) for case in cases for b in case.branches) <= _KEPT_BYTES

    def states(self, cases: Sequence[Case], batch: Contrasted) -> Iterator[tuple[PromptState, PromptState]]:
        """Each prompt and its baseline on their own. The task's mean is read with the prompt's tokens."""
        for i, case in enumerate(cases):
            prompt = self.state_of(case.tokens, [x[i] for x in batch.prompt.x])
            baseline = self.state_of(case.twin or case.tokens, [x[i] for x in batch.baseline.x])
            yield prompt.beside(baseline), baseline.beside(prompt)

    def _size(self, case: Case, of_edges: bool) -> int:
        """A run of edges holds all of a prompt's branches together, and any other one at a time."""
        tokens = [branch.tokens for branch in case.branches]
        budget = self.budget_of(longest := max(tokens, key=len))
        if of_edges:
            return edge_batch_size(self.model, budget, sum(map(len, tokens)), self.wiring.exists.size)
        return task_batch_size(self.model, budget, len(longest))

    def _tensor(self, rows: Sequence[Sequence[int]]) -> Int[Tensor, "batch position"]:
        return torch.tensor(rows, device=self.model.device)

    def _means(self, cases: Sequence[Case]) -> BatchPass:
        """At each position, the mean of every prompt's activations at that place."""
        model = self.model
        totals = self.sums["activations"]
        keys, place = np.unique([_with_sink(case).places for case in cases], return_inverse=True)
        table = np.stack([totals[key,][1:] / totals[key,][0] for key in keys.tolist()])
        means = torch.from_numpy(table).to(model.dtype).to(model.device)
        d_z = model.n_heads * model.transformer.blocks.shape.d_head
        widths = [model.d_model] * (2 * model.n_layers + 1) + [d_z] * model.n_layers
        widths += [model.n_neurons] * len(self.with_neurons)
        rows = self._tensor(place.reshape(len(cases), -1).tolist())
        parts = [part[rows] for part in means.split(widths, dim=1)]
        neurons = {layer: parts.pop() for layer in sorted(self.with_neurons, reverse=True)}
        x = parts[: model.n_layers + 1]
        z = [part.unflatten(-1, (model.n_heads, -1)) for part in parts[-model.n_layers :]]
        positions = torch.arange(rows.shape[1], device=model.device)
        heads = [
            block.attention.head_inputs(stream, positions, len(positions))
            for block, stream in zip(model.transformer.blocks, x, strict=False)
        ]
        return BatchPass(x, z, parts[model.n_layers + 1 : -model.n_layers], heads, neurons)


def _with_sink(case: Case) -> Case:
    """Position 0 has a mean of its own whatever its place is, since its stream is far larger than others."""
    return replace(case, places=(SINK, *case.places[1:]))


def branches_of(cases: Sequence[Case]) -> Iterator[Sequence[Case]]:
    return zip(*(case.branches for case in cases), strict=True)


def add_activations(
    sums: Sums, cases: Sequence[Case], done: BatchPass, counted: Bool[Tensor, "batch #position"]
) -> None:
    """Adds some of a batch's positions to the sums by place that the task's mean is made from."""
    columns = [torch.ones_like(done.x[0][..., :1]), *done.x, *done.mlp, *(z.flatten(-2) for z in done.z)]
    values = torch.cat([*columns, *done.neurons.values()], dim=-1).where(counted[..., None], 0)
    keys, place = np.unique([_with_sink(case).places for case in cases], return_inverse=True)
    totals = values.new_zeros(len(keys), values.shape[2])
    totals.index_add_(0, torch.from_numpy(place.ravel()).to(values.device), values.flatten(0, 1))
    sums.add_each("activations", ((key,) for key in keys.tolist()), totals)


def add_by_place(sums: Sums, name: str, cases: Sequence[Case], values: Tensor, before: Key = ()) -> None:
    """Adds values whose first axes are the batch and the position. A key is `before` and then the place."""
    for case, own in zip(cases, values.cpu(), strict=True):
        sums.of(case.number).add_each(name, ((*before, place) for place in case.places), own)


def add_by_prompt(sums: Sums, name: str, cases: Sequence[Case], values: Tensor, key: Key = ()) -> None:
    for case, own in zip(cases, values.cpu(), strict=True):
        sums.of(case.number).add(name, key, own)
