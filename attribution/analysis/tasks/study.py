"""A whole task, stage by stage. Each stage goes once through its prompts, and keeps only sums."""

import math
import random
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from statistics import fmean

import numpy as np

from attribution.analysis.tasks.cases import Case
from attribution.analysis.tasks.edge_search import EdgeSearch
from attribution.analysis.tasks.effects import measure_effects, patch_heads, rule_of, try_prompts
from attribution.analysis.tasks.faithfulness import CircuitSet, judged, without
from attribution.analysis.tasks.leading_heads import leading_heads, main_looks
from attribution.analysis.tasks.mean_graph import mean_graph
from attribution.analysis.tasks.means import Means
from attribution.analysis.tasks.pairs import find_pairs
from attribution.analysis.tasks.passes import Passes
from attribution.analysis.tasks.routes import Leaders, follow_routes
from attribution.analysis.tasks.samples import WithError, count_independent, ratio_of
from attribution.analysis.tasks.settings import Settings
from attribution.tracing import fit
from attribution.tracing.twins import UNCLOSED
from graphs.schema.names import Head
from graphs.schema.tasks import (
    FeaturesKept,
    HeadsKept,
    LeadingHead,
    NamedCircuit,
    PromptResult,
    TaskMetric,
    TaskResult,
)

_FEATURE_COUNTS = (0, 10, 30, 100, 300, 1000, 3000, 10_000)
_SPARE_HEADS = 3  # that are patched besides the leaders, which often saves another round
_WITHOUT_HEADS = 0.5  # the faithfulness of no heads, above which a task is not about them
_DOES_THE_TASK = 0.7  # of the prompts


def account(passes: Passes, head: Head) -> LeadingHead:
    """That of any head, as a leading one gets it."""
    means = _means(passes, 0)
    _patch(means, [head])
    leaders = Leaders({head: means.main_query(head)}, [], [])
    _follow(means, leaders)
    return next(leading_heads(means, leaders))


def _means(passes: Passes, leading: int) -> Means:
    chosen = passes.rows.chosen
    passes.run("Ranking", chosen, partial(measure_effects, passes, passes.can_keep_gradients(chosen)))
    return Means(passes, leading)


def _patch(means: Means, heads: Sequence[Head]) -> None:
    work = partial(patch_heads, means.passes, heads)
    means.passes.run(f"Patching after {len(means.patched)}", means.chosen, work, "Patching heads")
    means.patched |= {head: means.mean("patched", head)[0] for head in heads}


def _patch_leaders(means: Means) -> None:
    """Patches until the leaders are all patched ones. One that falls short of its estimate gives way."""
    while not means.patched.keys() >= set(means.candidates()[: means.leading]):
        heads = means.candidates()[: means.leading + _SPARE_HEADS]
        _patch(means, [head for head in heads if head not in means.patched])


def _follow(means: Means, leaders: Leaders) -> None:
    passes = means.passes
    if leaders.heads:
        passes.run("Following the leading heads", means.chosen, partial(follow_routes, passes, leaders))
        passes.run("Finding QK pairs", means.chosen, partial(find_pairs, passes, main_looks(means, leaders)))


class Study:
    def __init__(self, passes: Passes, settings: Settings) -> None:
        self.passes = passes
        self.rows = passes.rows
        self.settings = settings

    @property
    def cases(self) -> list[Case]:
        return self.rows.cases

    def try_prompts(self) -> None:
        """Finds whether the model does the task. A prompt whose metric is not finite is passed over."""
        self.passes.run("Trying", self.cases, partial(try_prompts, self.passes))
        for case in self.cases:
            if not math.isfinite(self._value(case)):
                self.rows.skipped[case.line] = "its metric is NaN or infinite, on the prompt or on its twin"
        self.rows.cases = [case for case in self.cases if math.isfinite(self._value(case))]
        if not self.rows.chosen or (self.settings.held_out and not self.rows.held_out):
            raise ValueError("the metric is NaN or infinite on too many prompts: check it, and the model")
        self.rows.check_enough()
        self.passes.schedule.tell(
            f"The model does the task on {self._n_right:,} of {len(self.cases):,} prompts."
        )

    def example(self) -> Case:
        """Of the prompts that choose the circuit and are right, the one with the median metric."""
        right = [case for case in self.rows.chosen if self._is_right(case)] or self.rows.chosen
        return sorted(right, key=self._value)[len(right) // 2]

    def result(self, request: str) -> TaskResult:
        passes = self.passes
        example = self.example()
        has_twins = bool(example.twin)
        means = _means(passes, self.settings.leading)
        _patch_leaders(means)
        leaders = means.leaders()
        _follow(means, leaders)
        nodes, edges = mean_graph(means, leaders) if leaders.heads else ([], [])
        of_heads, of_features, all_features = self._curves(means)
        prompts = [
            PromptResult(
                case.line, self._value(case), self._baseline(case), self._is_right(case), case.held_out
            )
            for case in self.cases
        ]
        return TaskResult(
            metric=self._metric(example, prompts),
            baseline="twin" if has_twins else "mean",
            steps=max(n for (n,) in passes.sums["steps"]),
            chosen_on=means.n,
            held_out=len(self.rows.held_out),
            change=fmean(row.prompt - row.twin for row in prompts if not row.held_out),
            embedding_effect=float(means.effect[0]),
            heads=means.heads(),
            mlps=means.mlps(),
            features=means.features(),
            errors=means.errors(),
            accounts=list(leading_heads(means, leaders)),
            places=list(means.places.values()),
            nodes=nodes,
            edges=edges,
            faithfulness=of_heads,
            feature_faithfulness=of_features,
            all_features=all_features[0],
            all_features_error=all_features[1],
            kept=None,
            circuits=[],
            prompts=prompts,
            skipped=dict(sorted(self.rows.skipped.items())),
            unit=self.rows.unit,
            example_line=example.line,
            warnings=self._warnings(prompts, has_twins, of_heads),
            request=request,
            asked_steps=self.settings.steps,
            embedding_place=means.main_place(0),
            rows=[case.stored() for case in self.cases],
        )

    def with_circuit(self, result: TaskResult, names: list[str], circuit: CircuitSet) -> TaskResult:
        """The result with the faithfulness of one more named circuit."""
        measured = judged(self.passes, circuit, "Judging your circuit")
        if circuit.features:
            named = NamedCircuit(
                names, *measured("top", len(names), True), *measured("top", len(names), False)
            )
        else:
            named = NamedCircuit(names, *measured(), alone=None)
        others = [other for other in result.circuits if set(other.members) != set(names)]
        return replace(result, kept=named.value, circuits=[*others, named])

    def with_edges(self, result: TaskResult, refine: bool) -> TaskResult:
        search = EdgeSearch(self.passes, self.settings.seed)
        ranking = search.ranking(refine)
        curve, areas = search.curve(ranking)
        return replace(result, edge_ranking=ranking, edge_faithfulness=curve, edge_areas=areas)

    def _curves(self, means: Means) -> tuple[list[HeadsKept], list[FeaturesKept], WithError]:
        """Of heads and of features, and then the faithfulness of all features."""
        if not self.rows.held_out:
            return [], [], (None, None)
        features = means.feature_ranking
        counts = [count for count in _FEATURE_COUNTS if 2 * count < len(features)]
        counts += [len(features)] if features else []
        with_all = [*counts, None] if features else []
        draw = random.Random(self.settings.seed).sample
        heads = {"top": means.ranking, "random": draw(sorted(means.ranking), len(means.ranking))}
        sizes = self.settings.sizes
        curve = CircuitSet(
            "curve",
            patches={
                (name, size): without(ranked[size:]) for name, ranked in heads.items() for size in sizes
            },
            features={"top": features, "random": draw(sorted(features), len(features))} if features else {},
            feature_counts=with_all,
        )
        measured = judged(self.passes, curve, "Judging on held-out prompts")
        return (
            [HeadsKept(size, *measured("top", size), *measured("random", size)) for size in sizes],
            [
                FeaturesKept(
                    count,
                    *measured("top", count, True),
                    *measured("top", count, False),
                    *measured("random", count, True),
                    *measured("random", count, False),
                )
                for count in counts
            ],
            measured("top", None, False) if features else (None, None),
        )

    def _metric(self, example: Case, prompts: Sequence[PromptResult]) -> TaskMetric:
        has_tokens = all(case.metric.function is None for case in self.cases)
        return TaskMetric(
            description=example.branches[-1].metric.metric.description,
            prompt=fmean(row.prompt for row in prompts),
            twin=fmean(row.twin for row in prompts),
            prompts=len(prompts),
            right=self._n_right,
            rule=", or ".join(dict.fromkeys(rule_of(case.metric.metric) for case in self.cases)),
            likeliest=sum(int(self._tried(case)[2]) for case in self.cases) if has_tokens else None,
        )

    def _warnings(
        self, prompts: Sequence[PromptResult], has_twins: bool, curve: Sequence[HeadsKept]
    ) -> list[str]:
        found = list(self.rows.notes)
        if self._n_right < _DOES_THE_TASK * len(prompts):
            found.append(
                "the model fails on many of these prompts, so its circuit may not be one for the task"
            )
        changes = np.array([row.prompt - row.twin for row in prompts if row.held_out])
        n_independent = count_independent(self.rows.held_out)
        change, error = ratio_of(changes, None, n_independent) if n_independent else (None, None)
        if change is not None and error is not None and abs(change) <= 2 * error:
            remedy = "choose twins that change the answer" if has_twins else "give counterfactuals"
            found.append(
                "on the held-out prompts the metric is not clearly apart from the baseline's, so "
                f"faithfulness is a ratio of noise: {remedy}, or more prompts"
            )
        if any(not point.heads and (point.value or 0) > _WITHOUT_HEADS for point in curve):
            found.append(
                "most of the change needs no head, since MLPs and the direct path carry it at the last "
                "token, so faithfulness says little of the heads: let the prompts differ earlier"
            )
        if len({case.metric.metric.measure for case in self.cases}) > 1:
            found.append("the rows have different kinds of metric, and the means mix their units")
        if n_open := sum(int(counts[1]) for counts in self.passes.sums["steps"].values()):
            found.append(f"on {n_open:,} of the prompts {UNCLOSED}")
        return found + self._warnings_of_dictionaries()

    def _warnings_of_dictionaries(self) -> list[str]:
        """Those that a trace gives, for the first prompt that has most."""
        if (dictionaries := self.passes.dictionaries) is None:
            return []
        counts = {number: float(count) for (number,), count in self.passes.sums["warnings"].items()}
        worst = max(self.cases, key=lambda case: counts.get(case.number, 0))
        common = dictionaries.match.warning
        n_warned = sum(count > bool(common) for count in counts.values())
        where = f"{self.rows.unit} {worst.line}; {n_warned:,} of {len(counts):,} prompts have a warning"
        messages = fit.measure(self.passes.state_of(worst.tokens, ()).basis, dictionaries).warnings
        return [message if message == common else f"{message} ({where})" for message in messages]

    @property
    def _n_right(self) -> int:
        return sum(map(self._is_right, self.cases))

    def _tried(self, case: Case) -> list[float]:
        return self.passes.sums["prompts"][case.number,].tolist()

    def _value(self, case: Case) -> float:
        return self._tried(case)[0]

    def _is_right(self, case: Case) -> bool:
        return bool(self._tried(case)[1])

    def _baseline(self, case: Case) -> float:
        return float(self.passes.sums["baselines"][case.number,])
