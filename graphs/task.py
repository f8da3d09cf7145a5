"""A task's results with the graph of one of its prompts, as one file holds them."""

import math
import os
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from graphs.analysis.edge_circuits import CircuitEdge, RankedEdges
from graphs.exports.formats import export
from graphs.graph import Graph, data_of, load
from graphs.plots.circuit import plot_circuit
from graphs.plots.style import COLUMN_INCHES, save_figure
from graphs.schema.frames import Records
from graphs.schema.patching import Patching, latest
from graphs.schema.ranking import check_top
from graphs.schema.tasks import BasisName, LeadingHead, TaskResult
from graphs.schema.wiring import one_wire

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@dataclass(frozen=True, repr=False)
class Task(TaskResult):
    """Get one from `Tracer.task` or `graphs.load_task`. `example` is the graph of a typical prompt."""

    example: Graph = field(compare=False, kw_only=True)

    def __repr__(self) -> str:
        leading = ", ".join(row.head for row in self.heads[:3])
        return f"<Task of {self.metric.prompts:,} prompts, {self.metric.right:,} right, led by {leading}>"

    def account(self, head: str) -> LeadingHead:
        """Where a leading head looks, what feeds it, and the QK pairs that recur."""
        name = str(data_of(self.example).extent.head(head))
        if (found := next((account for account in self.accounts if account.head == name), None)) is None:
            has = ", ".join(account.head for account in self.accounts) or "none"
            raise ValueError(
                f"head {name} is not among the task's leading heads ({has}): choose one of those, or "
                "compute it with Tracer.for_graph(task.example).account(task, head)"
            )
        return found

    def circuit(self, edges: int | None = None) -> Records[CircuitEdge]:
        """That many leading edges, or by default the fewest on the curve with a faithfulness of 0.8."""
        ranked = self._ranked
        check_top(edges)
        return ranked.records(ranked.order[: ranked.circuit_size if edges is None else edges])

    def edge(self, name: str) -> CircuitEdge:
        """The rank and the estimated effect of any edge, such as `8.6->9.9<q>`. `Tracer.edge` opens it."""
        wire = one_wire(data_of(self.example).extent, name)
        ranked = self._ranked
        return ranked.records([ranked.wiring.number(wire)])[0]

    @property
    def patchings(self) -> list[Patching]:
        """The sweeps of patches that it keeps, whose maps its page shows."""
        return list(data_of(self.example).patchings)

    def with_patching(self, found: Patching) -> "Task":
        """The task with a sweep from `Tracer.patch(task, each=...)`, which is then saved in its file."""
        if not found.sweep:
            raise ValueError("a task keeps only sweeps of patches: sweep some (--each)")
        ours, theirs = {row.line: row.prompt for row in self.prompts}, found.prompts
        rounding = 0.1 if "16" in self.example.provenance.weights_dtype else 1e-3  # between other batches
        if len(ours) != len(theirs) or not all(
            math.isclose(ours.get(row.line, math.nan), row.metric, rel_tol=rounding, abs_tol=rounding)
            for row in theirs
        ):
            raise ValueError("these patches are of other prompts or another metric: patch the task itself")
        return task_of(Graph(replace(data_of(self.example), patchings=latest([*self.patchings, found]))))

    def draw(
        self,
        path: str | os.PathLike[str] | None = None,
        *,
        edges: int | None = None,
        inches: float = COLUMN_INCHES,
        basis: BasisName | None = None,
    ) -> "Axes":
        """Draw its leading edges, or if they were not ranked its mean graph, with each head at its place.

        `path` is a .svg, .pdf or .png file. The figure is that many `inches` wide, with text of 7 points.
        With a `basis`, which is `writes` or `features`, it draws the mean graph of those.
        """
        ax = plot_circuit(self, data_of(self.example).extent, edges, basis, inches=inches)
        if path is not None:
            save_figure(ax, Path(path))
        return ax

    @property
    def _ranked(self) -> RankedEdges:
        return RankedEdges(self, data_of(self.example).extent)

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write one HDF5 file, as `Graph.save` does."""
        self.example.save(path, overwrite=overwrite)

    def export(
        self, path: str | os.PathLike[str], format: str | None = None, *, overwrite: bool = False
    ) -> list[Path]:
        """Write it as `html`, its tables as `csv`, its mean graph as `graphml`, or its edges as `mib`."""
        return export(data_of(self.example), Path(path), format, overwrite)

    def _repr_html_(self) -> str:
        return self.example._repr_html_()


def task_of(graph: Graph) -> Task:
    if (result := data_of(graph).task) is None:
        raise ValueError(
            "this is the graph of one prompt, and no task: give a file that `qktrace task` wrote"
        )
    values: dict[str, Any] = {entry.name: getattr(result, entry.name) for entry in fields(result)}
    for name, rows in values.items():
        if isinstance(rows, list) and name not in ("warnings", "rows"):
            values[name] = Records(rows)
    return Task(**values, example=graph)


def load_task(path: str | os.PathLike[str]) -> Task:
    """Read a task's file. It needs neither torch nor the model."""
    return task_of(load(path))
