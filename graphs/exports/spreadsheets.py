"""Edges, QK terms and a task's tables as CSV.

A head is two columns, because a spreadsheet would read 5.10 as 5.1.
"""

import csv
import io
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from itertools import chain
from typing import Any

import numpy as np

from graphs.qk.contrasts import stored_terms
from graphs.schema.kinds import READOUTS
from graphs.schema.lookup import Lookup
from graphs.schema.names import Triple
from graphs.schema.patching import Patching
from graphs.schema.tables import GraphData
from graphs.schema.tasks import MeanHeadEffect, TaskResult, TaskUnit
from graphs.schema.tokens import printable


def _text(label: str) -> str:
    """A spreadsheet would run one that starts like a formula."""
    label = printable(label)
    return f"'{label}" if label.lstrip().startswith(("=", "+", "-", "@")) else label


def _table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    writer = csv.writer(file := io.StringIO(), lineterminator="\n")
    writer.writerow(header)
    writer.writerows(rows)
    return file.getvalue()


def edges_csv(data: GraphData) -> str:
    renamed = data.annotations.labels
    nodes = data.nodes
    edges = data.edges
    names = Lookup(data).names
    labels = [_text(renamed.get(name, data.component(row).label)) for row, name in enumerate(names)]
    blocks = ["" if kind in READOUTS else block for kind, block in zip(nodes.kind, nodes.block, strict=True)]
    numbers = np.column_stack([edges.weight, edges.residual, edges.mlp, edges.heads, edges.heads_direct])
    heads = [f"{part}_{head}" for part in ("head", "direct") for head in range(data.provenance.n_heads)]
    return _table(
        ["source", "target", "source_label", "target_label", "block", "weight", "residual", "mlp", *heads],
        (
            [names[source], names[target], labels[source], labels[target], blocks[target], *row]
            for source, target, row in zip(edges.source, edges.target, numbers, strict=True)
        ),
    )


def terms_csv(data: GraphData) -> str:
    renamed = data.annotations.labels
    source = stored_terms(data)
    cells = cache(lambda component: (component.name, _text(renamed.get(component.name, component.label))))
    sides = ("query", "key")
    return _table(
        [
            "layer",
            "head",
            *(f"{side}_position" for side in sides),
            *sides,
            *(f"{side}_label" for side in sides),
            "value",
            "effect",
            "attention_without",
        ],
        (
            [
                *head,
                query,
                key,
                *chain(*zip(cells(term.query), cells(term.key), strict=True)),
                term.value,
                term.effect,
                term.attention_without,
            ]
            for head, query, key in data.matrices
            for term in source.matrix(Triple(head, query, key)).terms()
        ),
    )


def _records(rows: Iterable[Mapping[str, Any]]) -> str:
    """A column for each field. A place that is counted from the end stays a number."""

    def cells(row: Mapping[str, Any]) -> dict[str, Any]:
        found = {}
        for name, value in row.items():
            if isinstance(value, TaskUnit):  # the name and the label say it
                continue
            value = ", ".join(value) if isinstance(value, list) else value
            is_text = isinstance(value, str) and not value.removeprefix("-").isdecimal()
            found[name] = _text(value) if is_text else value
        return found

    table = list(map(cells, rows))
    return _table(list(table[0]), (list(row.values()) for row in table)) if table else ""


def _head_columns(row: MeanHeadEffect) -> dict[str, Any]:
    return {"layer": row.layer, "head": row.number}


def _heads(task: TaskResult) -> str:
    figures = (
        "effect",
        "spread",
        "agreement",
        "place",
        "patched",
        "roles",
        "standard_error",
        "patched_standard_error",
    )
    return _records(_head_columns(row) | {name: getattr(row, name) for name in figures} for row in task.heads)


def _pairs(task: TaskResult) -> str:
    heads = {row.head: _head_columns(row) for row in task.heads}
    return _records(
        {
            **heads[leader.head],
            "query_place": leader.query,
            "key_place": leader.key,
            "basis": terms.basis,
            **vars(pair),
        }
        for leader in task.accounts
        for terms in leader.terms
        for pair in terms.pairs
    )


def _faithfulness(task: TaskResult) -> str:
    points = list(map(vars, (*task.faithfulness, *task.feature_faithfulness, *task.edge_faithfulness)))
    columns = dict.fromkeys(["heads", "features", "value", "error", "alone", "alone_error", *chain(*points)])
    return _records(columns | point for point in points)


def patching_csv(found: Patching) -> str:
    """A head of a sweep has its layer and its number, and so needs no name."""
    return _records({name: cell for name, cell in row.items() if name != "name"} for row in found.rows())


# By what is added to the file's name.
TASK_TABLES: dict[str, Callable[[TaskResult], str]] = {
    "": _heads,
    "-effects": lambda task: _records(map(vars, (*task.mlps, *task.features, *task.errors))),
    "-pairs": _pairs,
    "-edges": lambda task: _records(map(vars, task.edges)),
    "-faithfulness": _faithfulness,
    "-prompts": lambda task: _records(map(vars, task.prompts)),
}
