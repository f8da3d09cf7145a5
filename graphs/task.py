"""A task's results with the graph of one of its prompts, as one file holds them."""

import os
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from graphs.exports.formats import export
from graphs.graph import Graph, data_of, load
from graphs.schema.frames import Records
from graphs.schema.tasks import LeadingHead, TaskResult


@dataclass(frozen=True, repr=False)
class Task(TaskResult):
    """Get one from `Tracer.task` or `graphs.load_task`. `example` is the graph of a typical prompt."""

    example: Graph = field(compare=False)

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
                "study more (--leading)"
            )
        return found

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write one HDF5 file, as `Graph.save` does."""
        self.example.save(path, overwrite=overwrite)

    def export(
        self, path: str | os.PathLike[str], format: str | None = None, *, overwrite: bool = False
    ) -> list[Path]:
        """Write it as `html`, its tables as `csv`, or its mean graph as `graphml`."""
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
        if isinstance(rows, list) and name != "warnings":
            values[name] = Records(rows)
    return Task(**values, example=graph)


def load_task(path: str | os.PathLike[str]) -> Task:
    """Read a task's file. It needs neither torch nor the model."""
    return task_of(load(path))
