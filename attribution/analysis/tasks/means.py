"""From a task's sums to its mean effects, and to the heads and nodes that lead."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from attribution.analysis.tasks.passes import Passes
from attribution.analysis.tasks.routes import Leaders
from attribution.analysis.tasks.samples import Sample
from attribution.analysis.tasks.sums import Key
from attribution.analysis.tasks.task_places import places_in
from attribution.engine.components import unit_of
from graphs import Component
from graphs.schema.kinds import FEATURES, Kind
from graphs.schema.names import Head, NodeName
from graphs.schema.ranking import largest
from graphs.schema.tasks import MeanEffect, MeanHeadEffect, Place
from graphs.wording.reasons import task_unit

_NODES = 32  # of the mean graph, in each basis
_FEATURES = 200


class Means(Sample):
    """The means over the prompts that choose the circuit, once their effects have been measured."""

    def __init__(self, passes: Passes, leading: int) -> None:
        self.chosen = passes.rows.chosen
        super().__init__(passes.sums, self.chosen)
        self.passes = passes
        self.leading = leading
        self.model = passes.model
        self.writers = passes.writers
        self._labels = passes.state_of(passes.rows.cases[0].tokens, ()).labels
        self.effect = self.sums["writers"][()] / self.n
        self.place_names = [place for (place,) in self.sums["writers by place"]]
        # Writer x place.
        self.by_place = np.stack(list(self.sums["writers by place"].values()), axis=1) / self.n
        self.patched: dict[Head, float] = {}  # the real effects of the heads that have been patched
        self.head_numbers = {
            Head(writer.layer, writer.index): i
            for i, writer in enumerate(self.writers)
            if writer.kind == Kind.HEAD
        }

    def candidates(self) -> list[Head]:
        """Every head by its claim to lead.

        A patched one counts for the geometric mean of its real effect and its estimate. The real one alone
        would leave out a head that others make up for, such as GPT-2's name mover 9.9.
        """
        estimates = {head: self.effect[i] for head, i in self.head_numbers.items()}
        return sorted(estimates, key=lambda h: -abs(estimates[h] * self.patched.get(h, estimates[h])))

    @cached_property
    def ranking(self) -> list[Head]:
        """The leaders by the size of their real effect, once they are patched. The other heads follow."""
        heads = self.candidates()
        return (
            sorted(heads[: self.leading], key=lambda head: -abs(self.patched[head])) + heads[self.leading :]
        )

    @cached_property
    def feature_ranking(self) -> list[int]:
        """The ids of the features, without the errors, by size of effect."""
        table = self.sums["features"]
        ids = [id_ for (id_,) in table if unit_of(id_).kind in FEATURES]
        return sorted(ids, key=lambda id_: (-abs(table[id_,]), id_))

    def main_place(self, writer: int) -> str:
        return self.place_names[int(np.abs(self.by_place[writer]).argmax())]

    def main_query(self, head: Head) -> str:
        """Attention is read where the target is fed, so a place that only a rival answer has will not do."""
        of_targets = {place for case in self.chosen for place in case.places}
        sizes = np.abs(self.by_place[self.head_numbers[head]])
        return self.place_names[
            int(np.where([p in of_targets for p in self.place_names], sizes, -1).argmax())
        ]

    def leaders(self) -> Leaders:
        heads = {head: self.main_query(head) for head in self.ranking[: self.leading]}
        cells = zip(
            *np.unravel_index(largest(self.by_place.ravel(), _NODES), self.by_place.shape), strict=True
        )
        nodes = [
            (int(writer), self.place_names[place]) for writer, place in cells if self.by_place[writer, place]
        ]
        nominated = self.sums["counts of features by place"]
        features = sorted(
            (key for key in nominated if nominated[key][1]), key=lambda key: -abs(nominated[key][1])
        )
        return Leaders(heads, nodes, [(unit, place) for unit, place in features[:_NODES]])

    def heads(self) -> list[MeanHeadEffect]:
        return [
            MeanHeadEffect(
                head=str(head),
                effect=float(self.effect[i]),
                spread=self.spread("writers", (), i),
                agreement=float(self.sums["signs"][()][int(self.effect[i] < 0), i]) / self.n,
                place=self.main_place(i),
                patched=self.patched.get(head),
                roles=self.model.head_roles.get(str(head), []),
                layer=head.layer,
                number=head.number,
                standard_error=self.error("writers", (), i),
                patched_standard_error=self.error("patched", head) if head in self.patched else None,
            )
            for head in self.ranking
            for i in [self.head_numbers[head]]
        ]

    def mlps(self) -> list[MeanEffect]:
        numbers = [i for i in largest(self.effect, None) if self.writers[i].kind == Kind.MLP]
        return [
            self._effect(self.writers[i], "writers", (), i, self.main_place(i))
            for i in numbers
            if self.model.n_neurons
        ]

    def features(self) -> list[MeanEffect]:
        return list(map(self._feature, self.feature_ranking[:_FEATURES]))

    def errors(self) -> list[MeanEffect]:
        return [
            self._feature(id_)
            for (id_,) in sorted(self.sums["features"])
            if unit_of(id_).kind not in FEATURES
        ]

    def component(self, unit: NodeName) -> Component:
        """It has no position, and so stands for any token."""
        return self._labels.components([replace(unit, position=-1)])[0]

    def worded(self, unit: NodeName) -> dict[str, Any]:
        """The fields that say what a row is of."""
        component = self.component(unit)
        return {"label": component.label, "unit": task_unit(component)}

    def error(self, table: str, key: Key, cell: Any = ()) -> float | None:
        return self.mean(table, key, cell)[1]

    @cached_property
    def places(self) -> dict[str, Place]:
        return places_in(self.model, self.passes.rows.cases)

    def _feature(self, id_: int) -> MeanEffect:
        return self._effect(unit_of(id_), "features", (id_,))

    def _effect(
        self, unit: NodeName, table: str, key: Key, cell: Any = (), place: str | None = None
    ) -> MeanEffect:
        effect, error = self.mean(table, key, cell)
        spread = self.spread(table, key, cell)
        return MeanEffect(
            unit.unit, effect=effect, spread=spread, standard_error=error, place=place, **self.worded(unit)
        )
