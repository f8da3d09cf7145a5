"""A task's results with the graph of one of its prompts, as one file holds them."""

import os
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from graphs.analysis.edge_circuits import CircuitEdge, RankedEdges
from graphs.circuit_drawing import COLUMN_INCHES, plot_circuit
from graphs.exports.formats import export
from graphs.graph import Graph, data_of, load
from graphs.plots import save_figure
from graphs.schema.frames import Records
from graphs.schema.ranking import check_top
from graphs.schema.tasks import LeadingHead, TaskResult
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

    def draw(
        self,
        path: str | os.PathLike[str] | None = None,
        *,
        edges: int | None = None,
        inches: float = COLUMN_INCHES,
    ) -> "Axes":
        """Draw its leading edges, or if they were not ranked its mean graph, with each head at its place.

        `path` is a .svg, .pdf or .png file. The figure is that many `inches` wide, with text of 7 points.
        """
        ax = plot_circuit(self, data_of(self.example).extent, edges, inches)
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
