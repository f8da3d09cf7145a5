"""The figures of one prompt. Each is drawn on `ax`, or on a new figure, and returns the axes."""

from typing import TYPE_CHECKING

import numpy as np

from graphs.plots.style import COLOURS, COLUMN_INCHES, Canvas, axes, in_style, legend_below, plain, set_title
from graphs.schema.ranking import largest
from graphs.schema.records import Edge
from graphs.schema.sweeps import Sweep
from graphs.schema.terms import TermMatrix
from graphs.schema.tokens import quote
from graphs.wording.reasons import named
from graphs.wording.sweeps import edits_in_words

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_LINE = 24  # characters of a row's label, on each of its lines
_SIGNED = 0.1  # of the largest term. Those above it show their sign
_MARKERS = "os^Dv*"  # so that no line is told by its colour alone


@in_style
def plot_sweep(sweep: Sweep, ax: Canvas = None) -> "Axes":
    """What the graph explains against the scale, with its controls. For logits, the likeliest tokens."""
    ax = axes(ax, 3.0)
    set_title(ax, edits_in_words(sweep))
    order = np.argsort([run.scale for run in sweep.runs])
    runs = [sweep.runs[i] for i in order]
    scales = [run.scale for run in runs]
    curves = [(quote(curve.token), np.array(curve.probabilities)[order]) for curve in sweep.curves]
    if sweep.traced:
        curves = [("value", np.array([run.value for run in runs]))]
    for i, ((label, values), colour, marker) in enumerate(zip(curves, COLOURS, _MARKERS, strict=False)):
        ax.plot(scales, values, marker=marker, color=colour, linewidth=0.8 if i else 1.8, label=plain(label))
    if runs[0].controls:
        controls = np.array([run.control_values if sweep.traced else run.controls for run in runs])
        ax.plot(
            scales,
            np.median(controls, axis=1),
            "--",
            color="0.4",
            label="random control, with range",
        )
        ax.fill_between(scales, controls.min(1), controls.max(1), color="0.4", alpha=0.15, linewidth=0)
    for of_kind, style in zip(
        zip(*(run.other_controls for run in runs), strict=True), (":", "-."), strict=False
    ):
        medians = np.array([control.value if sweep.traced else control.probability for control in of_kind])
        ax.plot(scales, medians, style, color="0.4", label=f"{of_kind[0].kind} control")
    ax.set(xlabel="scale (1 is the unmodified model)", ylabel=plain(sweep.traced or "probability", _LINE))
    if not sweep.traced:
        ax.set_ylim(bottom=0)
    legend_below(ax)
    return ax


@in_style
def plot_loadings(edge: Edge, top: int = 12, ax: Canvas = None) -> "Axes":
    """An edge's parts as bars: the residual, the MLP, and its largest head loadings."""
    heads = sorted(edge.heads.items(), key=lambda item: -abs(item[1]))
    parts = {"residual": edge.residual, "MLP": edge.mlp, **{f"head {head}": x for head, x in heads[:top]}}
    if heads[top:]:
        parts["other heads"] = sum(loading for _, loading in heads[top:])
    ax = axes(ax, 0.7 + 0.14 * len(parts))
    ax.barh(list(parts), list(parts.values()), color=[COLOURS[value < 0] for value in parts.values()])
    ax.axvline(0, color="0.2", linewidth=0.8)
    set_title(ax, f"{edge.source} to {edge.target}")
    ax.set_xlabel(f"part of the weight {edge.weight:.4g}")
    ax.invert_yaxis()
    return ax


@in_style
def plot_terms(matrix: TermMatrix, top: int = 12, ax: Canvas = None) -> "Axes":
    """A heat map of the `top` rows and columns by absolute size. The others are summed into one of each."""
    values = matrix.values
    labels = []
    for components in (matrix.queries, matrix.keys):
        order = largest(np.abs(values).sum(1), None)
        rest = [values[order[top:]].sum(0)] if len(order) > top else []
        values = np.array([*values[order[:top]], *rest]).T
        labels.append([*(named(components[i]) for i in order[:top]), *["all others"] * len(rest)])
    rows, columns = [plain(label, _LINE) for label in labels[0]], list(map(plain, labels[1]))
    lines = max(label.count("\n") + 1 for label in rows)
    # A column's label stands on end, on one line. All sizes are in inches.
    height = 1.2 + len(rows) * 0.115 * (0.3 + lines) + 0.055 * max(map(len, columns))
    ax = axes(ax, height, max(COLUMN_INCHES, 1.75 + 0.115 * len(columns)))
    limit = float(np.abs(values).max()) or 1.0
    image = ax.imshow(values, cmap="RdBu", vmin=-limit, vmax=limit, aspect="auto")
    for row, column in np.argwhere(np.abs(values) > _SIGNED * limit):
        colour = "white" if abs(values[row, column]) > 0.6 * limit else "black"
        ax.text(column, row, "+-"[int(values[row, column] < 0)], ha="center", va="center", color=colour)
    ax.set_yticks(range(len(rows)), rows)
    ax.set_xticks(range(len(columns)), columns, rotation=90)
    versus = "" if matrix.versus is None else f", less {matrix.versus}"
    twin = (
        ""
        if matrix.twin_attention is None
        else f", less its twin's terms (attention {matrix.twin_attention:.2f})"
    )
    set_title(ax, f"Head {matrix.head}, attention {matrix.attention:.2f}{twin}")
    ax.set(ylabel=f"query {matrix.query}", xlabel=f"key {matrix.key}{versus}")
    ax.figure.colorbar(image, ax=ax, location="top", aspect=15, shrink=0.9, pad=0.01, label="term")
    return ax
