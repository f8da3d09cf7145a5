"""Edges and QK terms as CSV. A head is two columns, because a spreadsheet would read 5.10 as 5.1."""

import csv
import io
from collections.abc import Iterable, Sequence

import numpy as np

from graphs.schema.kinds import READOUTS
from graphs.schema.tables import GraphData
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
    names = [str(nodes.name(i)) for i in range(len(nodes))]
    labels = [
        _text(renamed.get(name, label)) for name, label in zip(names, nodes.label.tolist(), strict=True)
    ]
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
                *(c.name for c in pair),
                *(_text(renamed.get(c.name, c.label)) for c in pair),
                term.value,
                term.effect,
                term.attention_without,
            ]
            for (head, query, key), matrix in data.matrices.items()
            for term in matrix.terms()
            for pair in [list(filter(None, (term.query, term.key)))]
        ),
    )
