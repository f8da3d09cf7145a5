"""A model, with or without dictionaries, and all that it can be asked: of one prompt, and here of many."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from attribution.analysis.tasks.cases import read_rows, split, stored_rows
from attribution.analysis.tasks.edge_terms import edge_terms
from attribution.analysis.tasks.effects import find_mean
from attribution.analysis.tasks.head_subspace import Choice, head_subspace
from attribution.analysis.tasks.parts import Namer, Names
from attribution.analysis.tasks.passes import Passes
from attribution.analysis.tasks.patch_plan import plan_patches
from attribution.analysis.tasks.patch_study import run_patches
from attribution.analysis.tasks.results import HeadSubspace, Mean, OpenedEdge
from attribution.analysis.tasks.settings import checked_settings
from attribution.analysis.tasks.study import account
from attribution.analysis.tasks.task_file import run_task
from attribution.analysis.tasks.task_places import look_in, places_in, places_named
from attribution.inputs import defaults
from attribution.inputs.prompt_files import Chat, Prompts, entries_of, entry_of_pair
from attribution.inputs.targets import Against, AttentionScore, Estimate, Target
from attribution.models.guard import uses_model
from attribution.models.model import Prompt, unpadded
from attribution.prompt_tracer import PromptTracer
from attribution.tracing.metrics import check_measure
from attribution.tracing.twins import steps_of
from graphs import Patching, Task
from graphs.graph import data_of
from graphs.io.store import check_destination
from graphs.schema.metrics import Measure
from graphs.schema.names import Head, whole_number
from graphs.schema.patching import Donor, Each
from graphs.schema.tasks import LeadingHead
from graphs.schema.wiring import end_name, one_wire


class Tracer(PromptTracer):
    """Get one from `Tracer.load` or `Tracer.for_graph`. A model object given to it is never changed."""

    @uses_model
    def task(
        self,
        prompts: Prompts,
        out: str | os.PathLike[str] | None = None,
        *,
        target: Target = None,
        against: Against = None,
        metric: Measure | None = None,
        keep: Names = (),
        edges: bool = False,
        refine: bool = True,
        estimate: Estimate | None = None,
        steps: int | None = None,
        leading: int = defaults.LEADING_HEADS,
        sizes: Iterable[int] | None = None,
        held_out: float = defaults.HELD_OUT,
        seed: int = 0,
        chat: bool = False,
        system: str | None = None,
        prefill: str | None = None,
        twin_column: str | None = None,
        min_usable: float = defaults.MIN_USABLE,
    ) -> Task:
        """Study one behaviour over many prompts: which heads do it, why they look there, and if they suffice.

        `prompts` is a table or a list of records, each with a `prompt`, its tokens to measure and usually a
        `counterfactual`. `target`, `against` and `metric` are for rows that have none, and are as in `trace`.
        Effects are means over some prompts, and faithfulness is measured on the `held_out` share, drawn by
        `seed`: for the top heads at each of `sizes`, and for what is in `keep`: heads and MLPs, at any places
        as in `9.9@last`, or edges such as `8.6->9.9<q>`, or features.
        `edges` also ranks every edge by gradients, and unless `refine` is off, refines that by masked runs.
        The `leading` heads are really patched, and each gets an account.
        With `out` the result is saved, a stopped run resumes, and a finished one is only added to.
        `twin_column` names the counterfactuals' column, if several could be it. Rows that cannot be used are
        passed over, as long as the share `min_usable` is left.
        """
        if not (edges or refine):
            raise ValueError("only edges are refined: ask for them too (--edges)")
        settings = checked_settings(self._model, steps_of(estimate, steps), leading, sizes, held_out, seed)
        check_destination(path := None if out is None else Path(out))
        passes = self._passes(
            prompts, target, against, metric, chat, system, prefill, twin_column, min_usable
        )
        return run_task(passes, settings, keep, bool(refine) if edges else None, path, self.trace)

    @uses_model
    def patch(
        self,
        prompts: Prompts | Task,
        source: Names | None = None,
        *,
        receiver: Names | None = None,
        side: str | Sequence[str] | None = None,
        at: str | int | Sequence[str | int] | None = None,
        each: Each | None = None,
        donor: Donor | None = None,
        restore: bool = False,
        counterfactual: Prompt | None = None,
        target: Target = None,
        against: Against = None,
        metric: Measure | None = None,
        chat: bool = False,
        system: str | None = None,
        prefill: str | None = None,
        twin_column: str | None = None,
        min_usable: float = defaults.MIN_USABLE,
    ) -> Patching:
        """Give the `source` its donor's value in real runs, and measure how far the metric falls.

        `prompts` are as in `task`, or a finished task, or with a `counterfactual` one prompt.
        A source is heads such as `8.6`, or `L8:attention`, `L3:mlp`, `L2:n1331`, `L5:f732`, `L5:stream`, or a
        `Direction`. It is patched at its own place, as in `8.6@last`, or else `at` these, or everywhere.
        With a `receiver`, which is heads, MLPs or `logits`, only that reads the change: a head on its `side`,
        or on all three. A `side` with no receiver patches that input of the source heads themselves.
        `each` sweeps the sources, or with a `source` its receivers. `at="each"` sweeps the places too.
        The `donor` is the `twin` if there is one, and otherwise the `mean`, or else `zero`.
        `restore` runs the twin with the prompt as its donor, and measures how far the metric rises.
        """
        if counterfactual is not None and twin_column:
            raise ValueError("twin_column names a column of a table: leave it out for one counterfactual")
        passes = self._passes(
            prompts, target, against, metric, chat, system, prefill, twin_column, min_usable, counterfactual
        )
        places = list(places_in(self._model, passes.rows.cases))
        plan = plan_patches(Namer(self._model, self._attached), source, receiver, side, at, each, places)
        return run_patches(passes, plan, donor, restore)

    @uses_model
    def account(self, task: Task, head: str) -> LeadingHead:
        """As `Task.account`, for any head, leading or not."""
        passes = self._passes_of(task)
        named = self._model.extent().head(head)
        if (stored := _stored_account(task, named)) is not None:
            return stored
        find_mean(passes)
        return account(passes, named)

    @uses_model
    def edge(self, task: Task, name: str) -> OpenedEdge:
        """Any edge of a task, such as `8.6->9.9<q>`, with its effect by path patching.

        One into a query or a key also opens into its QK terms, and into the rules of its head's look.
        """
        wire = one_wire(self._model.extent(), name)
        passes = self._passes_of(task)
        found = self.patch(task, end_name(wire.source), receiver=end_name(wire.receiver), side=wire.side)
        ranked = task.edge(str(wire)) if task.edge_ranking else None
        opened = OpenedEdge(str(wire), Mean(found.effect, found.standard_error), ranked, None, None)
        if wire.side not in ("query", "key"):
            return opened
        head = Head(wire.receiver.layer, wire.receiver.index)
        find_mean(passes)
        looking = _stored_account(task, head) or account(passes, head)
        opened = replace(opened, terms=edge_terms(passes, wire, looking.query, looking.key))
        for case in sorted(passes.rows.cases, key=lambda case: case.line != task.example_line):
            if look := look_in(self._model, case, head, looking.query, looking.key):
                score = AttentionScore(str(head), look.query, look.key)
                return replace(opened, tests=self.why(unpadded(case.tokens), target=score, top=1))
        return opened

    @uses_model
    def subspace(
        self,
        prompts: Prompts | Task,
        head: str,
        *,
        query: str | int = "last",
        key: str | int = "target",
        versus: str | int | Sequence[str | int] | None = None,
        rank: int = defaults.RANK,
        seed: int = 0,
        target: Target = None,
        against: Against = None,
        metric: Measure | None = None,
        chat: bool = False,
        system: str | None = None,
        prefill: str | None = None,
        twin_column: str | None = None,
        min_usable: float = defaults.MIN_USABLE,
    ) -> HeadSubspace:
        """The directions of the stream by which a head, at the place `query`, chooses the place `key`.

        It does so over the places `versus`, or over all other keys. They are found on half of the prompts, or
        on those that ranked a finished task's heads. The others judge each rank up to `rank`.
        """
        named = self._model.extent().head(head)
        passes = self._passes(
            prompts, target, against, metric, chat, system, prefill, twin_column, min_usable
        )
        if not isinstance(prompts, Task):
            passes.rows.cases = split(passes.rows.cases, defaults.HELD_OUT, seed)
        choice = Choice(passes, named, str(query), str(key), places_named(versus))
        return head_subspace(choice, whole_number(rank, "a rank"), seed)

    def _passes_of(self, task: Task) -> Passes:
        if not isinstance(task, Task):
            raise ValueError(f"{task!r:.60} is no task: give what Tracer.task or graphs.load_task returns")
        self._check_graph(task.example)
        rows = stored_rows(task, data_of(task.example).function)
        return Passes(self._model, self._attached, self._pass, self._budget, rows, task.asked_steps)

    def _passes(
        self,
        prompts: Prompts | Task,
        target: Target = None,
        against: Against = None,
        metric: Measure | None = None,
        chat: bool = False,
        system: str | None = None,
        prefill: str | None = None,
        twin_column: str | None = None,
        min_usable: float = defaults.MIN_USABLE,
        twin: Prompt | None = None,
    ) -> Passes:
        shared = {"target": target, "against": against, "position": None, "metric": metric}
        as_chat = Chat.if_asked(chat, system, prefill)
        if isinstance(prompts, Task):
            if as_chat or twin_column or any(value is not None for value in (twin, *shared.values())):
                raise ValueError(
                    "a finished task has its own prompts and metric: give its table to change them"
                )
            return self._passes_of(prompts)
        check_measure(metric)
        entries = (
            entries_of(prompts, as_chat, twin_column)
            if twin is None
            else [entry_of_pair(prompts, twin, as_chat)]
        )
        rows = read_rows(self._model, entries, shared, min_usable)
        rows.check_enough()
        return Passes(self._model, self._attached, self._pass, self._budget, rows)


def _stored_account(task: Task, head: Head) -> LeadingHead | None:
    return next((own for own in task.accounts if own.head == str(head)), None)
