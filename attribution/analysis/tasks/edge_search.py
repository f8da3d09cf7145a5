"""A task's circuit of edges: ranked by gradients, refined by masked runs, and judged on held-out prompts."""

import random
from collections.abc import Sequence
from functools import partial
from itertools import groupby

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.special import expit

from attribution.analysis.tasks.cases import Case
from attribution.analysis.tasks.faithfulness import CircuitSet, judged
from attribution.analysis.tasks.passes import Passes, add_by_prompt
from attribution.analysis.tasks.samples import Sample, WithError
from attribution.analysis.tasks.sums import Sums
from attribution.inputs import defaults
from attribution.interventions.batches import Contrasted
from attribution.interventions.edge_runs import EdgeRun, edge_effects, edge_mask
from graphs.analysis.edge_circuits import by_score
from graphs.schema.softmax import Floats
from graphs.schema.tasks import EdgeRanking, EdgesKept

SHARES = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0)  # of the edges, as MIB has them
# The share of the edges that each step keeps. Small circuits are what is read, and large ones give the area.
_BUDGETS = np.concatenate([np.geomspace(0.0007, 0.1, 160), np.linspace(0.1, 0.7, 80)])
_PROMPTS_A_STEP = 4
_RATE = 0.06  # at first. It falls to zero in a line
_DECAYS = (0.9, 0.999)  # of Adam's two moments
_LEAST_SIZE = 1e-12  # of the largest effect
_KEPT_BYTES = 2**30  # of the prompts' own passes, which every step would otherwise run again


class EdgeSearch:
    def __init__(self, passes: Passes, seed: int) -> None:
        self.passes = passes
        self.schedule = passes.schedule
        self.sizes = passes.sizes(of_edges=True)
        self.seed = abs(seed)  # as `random` reads one. numpy refuses a negative one
        self._kept: dict[tuple[Case, ...], list[Contrasted]] = {}
        self._room = 0.0  # in bytes, for more of those

    def ranking(self, refine: bool) -> EdgeRanking:
        cases = self.passes.rows.chosen
        steps = defaults.STEPS if self.passes.steps is None else self.passes.steps
        self.schedule.run("Ranking edges", cases, partial(self._add_effects, steps), self.sizes)
        effects = self.passes.sums["edges"][()] / len(cases)
        scores = np.copysign(self._refined(cases, np.abs(effects)), effects) if refine else effects
        errors = Sample(self.passes.sums, cases).standard_errors("edges")
        figures = (scores, effects, np.empty(0) if errors is None else errors)
        return EdgeRanking(refine, self.passes.model.d_model, *map(_rounded, figures))

    def curve(self, ranking: EdgeRanking) -> tuple[list[EdgesKept], dict[str, float]]:
        """The faithfulness at each of `SHARES`, and each curve's area."""
        if not self.passes.rows.held_out:
            return [], {}
        n = len(ranking.scores)
        sizes = [int(share * n) for share in SHARES]
        orders = {
            "unrefined": by_score(ranking.effects),
            "random": np.random.default_rng(self.seed).permutation(n),
        }
        orders |= {"value": by_score(ranking.scores)} if ranking.is_refined else {}
        circuits = CircuitSet(
            f"edges, {ranking.is_refined}",
            edges={(name, size): order[:size] for name, order in orders.items() for size in sizes},
        )
        faithfulness = judged(self.passes, circuits, "Judging circuits of edges")

        def measured(name: str, size: int) -> WithError:
            return faithfulness(name if name in orders else "unrefined", size)

        curves = {
            name: [measured(name, size)[0] for size in sizes] for name in ("value", "unrefined", "random")
        }
        points = [
            EdgesKept(size, *measured("value", size), *measured("unrefined", size), *measured("random", size))
            for size in sorted(set(sizes))
        ]
        return points, {
            name: float(np.trapezoid(np.abs(1 - np.array(values)), SHARES))
            for name, values in curves.items()
            if None not in values
        }

    def _add_effects(self, steps: int, cases: Sequence[Case]) -> Sums:
        sums = Sums()
        wiring = self.passes.wiring
        for branch, batch in self.passes.branches(cases):
            effects = edge_effects(wiring, batch, steps).cpu()
            add_by_prompt(sums, "edges", branch, effects[:, torch.from_numpy(wiring.exists)])
        return sums

    def _refined(self, cases: Sequence[Case], sizes: Floats) -> Floats:
        """Adam on the logarithms of the sizes. A step runs the circuit of the largest few.

        Its gradient passes straight through that choice, as if an edge were kept by the sigmoid of its lead
        over the last one in.
        """
        state = self.schedule.sums["refining"]
        floor = max(_LEAST_SIZE * sizes.max(), np.finfo(np.float32).tiny)
        state.setdefault((), np.stack([np.log(sizes.clip(min=floor)), 0 * sizes, 0 * sizes]))
        batches = self._batches(cases)
        budgets = np.random.default_rng(self.seed).permutation(_BUDGETS)
        budget = self.passes.budget_of(cases[0].tokens)
        self._room = min(_KEPT_BYTES, (budget.total - budget.base) / 4)

        def step(number: int) -> None:
            logs, first, second = state[()]
            n_kept = max(1, int(budgets[number] * len(logs)))
            kept = np.argpartition(-logs, n_kept - 1)[:n_kept]
            batch = batches[number % len(batches)]
            by_edge = self.schedule.total(batch, partial(self._add_slopes, kept), self.sizes)["slopes"][()]
            share = expit(logs - logs[kept].min())
            slope = share * (1 - share)
            # The budget is fixed, so an edge can come in only by pushing others out.
            gradient = slope * (by_edge - slope @ by_edge / slope.sum()) / len(batch)
            first = _DECAYS[0] * first + (1 - _DECAYS[0]) * gradient
            second = _DECAYS[1] * second + (1 - _DECAYS[1]) * gradient**2
            mean, square = (
                m / (1 - decay ** (number + 1)) for m, decay in zip((first, second), _DECAYS, strict=True)
            )
            logs = logs - _RATE * (1 - number / len(budgets)) * mean / (np.sqrt(square) + 1e-8)
            state[()] = np.stack([logs, first, second])

        self.schedule.repeat("Refining edges", len(budgets), step)
        self._kept.clear()
        return np.exp(state[()][0])

    def _batches(self, cases: Sequence[Case]) -> list[Sequence[Case]]:
        """Each has one shape, and they are in random order."""
        generator = random.Random(self.seed)
        shuffled = generator.sample(sorted(cases, key=lambda case: (case.tokens, case.twin)), len(cases))
        found: list[Sequence[Case]] = []
        for _, group in groupby(sorted(shuffled, key=lambda case: case.shape), key=lambda case: case.shape):
            alike = list(group)
            n_batches = -(-len(alike) // _PROMPTS_A_STEP)
            found += [alike[i::n_batches] for i in range(n_batches)]
        return generator.sample(found, len(found))

    def _add_slopes(self, kept: NDArray[np.integer], cases: Sequence[Case]) -> Sums:
        """The derivative of the prompts' `|m_circuit - m_prompt|` by each edge's mask."""
        sums = Sums()
        wiring = self.passes.wiring
        batches = self._contrasted(tuple(cases))
        mask = edge_mask(wiring, kept, batches[0].values)
        with torch.enable_grad():
            runs = [EdgeRun(wiring, batch, mask) for batch in batches]
        misses = torch.stack([run.values - batch.values[0] for run, batch in zip(runs, batches, strict=True)])
        for run in runs:
            slopes = run.gradients(misses.sum(0).sign()).flatten(1) @ run.changes.flatten(1).T
            sums.add("slopes", (), slopes.cpu().numpy()[wiring.exists])
        return sums

    def _contrasted(self, cases: tuple[Case, ...]) -> list[Contrasted]:
        if cases in self._kept:
            return self._kept[cases]
        found = [batch for _, batch in self.passes.branches(cases)]
        self._room -= sum(batch.prompt.n_bytes + batch.baseline.n_bytes for batch in found)
        if self._room >= 0:
            self._kept[cases] = found
        return found


def _rounded(values: Floats) -> list[float]:
    """To six digits, since later ones would be noise, and most of the file."""
    return [float(f"{value:.6g}") for value in values.tolist()]
